"""Spares `sparse_add` a sort of ids that PyTorch's Adagrad and SparseAdam have made unique already."""

from ..dispatch import state
from ..runtime.compat.optimizers import keep_coalesced


def install() -> None:
    """For good, since switching would add to the cost of every context."""
    keep_coalesced(lambda: "sparse_add" in state.wanted_by_contexts)
