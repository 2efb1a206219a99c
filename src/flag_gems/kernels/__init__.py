"""Triton kernels, each with the function that plans its launch."""
