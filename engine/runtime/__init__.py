"""Devices, precision, compilation, CUDA graphs and ranks."""
