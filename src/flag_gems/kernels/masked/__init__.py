"""Kernels that move data between the places where a mask is set and a vector."""
