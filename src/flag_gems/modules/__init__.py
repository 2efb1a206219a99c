"""Layers that `torch.nn` lacks. They need no `use_gems()`."""

from ._block_sparse_linear import BlockSparseLinear
from ._tables.layer import EmbeddingBagCollection

BlockSparseLinear.__module__ = EmbeddingBagCollection.__module__ = (
    __name__  # a pickled model then names nothing private
)

__all__ = ["BlockSparseLinear", "EmbeddingBagCollection"]
