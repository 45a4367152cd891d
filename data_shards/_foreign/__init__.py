"""Tars that another tool wrote."""
