"""Derivatives that replace PyTorch's inside a context, and those of `BlockSparseLinear`."""

from . import aten

aten.install()
