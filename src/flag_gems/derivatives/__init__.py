"""The derivatives of sparse products: of sparse tensors inside a context, and of `BlockSparseLinear`."""

from . import aten

aten.install()
