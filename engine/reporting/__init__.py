"""Runs compared on one page. Nothing here needs PyTorch."""
