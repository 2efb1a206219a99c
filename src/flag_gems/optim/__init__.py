"""Optimizers for `EmbeddingBagCollection`. They update all of its tables in one pass, and need no `use_gems()`."""

from ._optimizers import SGD, Adagrad, RowwiseAdagrad, SparseAdam

for _optimizer in SGD, Adagrad, RowwiseAdagrad, SparseAdam:
    _optimizer.__module__ = __name__  # a pickled one then names nothing private

__all__ = ["SGD", "Adagrad", "RowwiseAdagrad", "SparseAdam"]
