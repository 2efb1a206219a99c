"""Kernels that walk the segments of a list, each from its offset to the next."""
