"""Compiling kernels. Nothing here needs a GPU."""
