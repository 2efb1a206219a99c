"""Spares `sparse_add` a sort of ids that PyTorch's Adagrad and SparseAdam have made unique already."""

from ..dispatch import state
from ..kernels.common.dtypes import rounds
from ..runtime.compat.optimizers import keep_coalesced


def install() -> None:
    """For good, since switching would add to the cost of every context."""
    # The sorted sum rounds a 16-bit update once, where the atomic add of marked rows would round it twice.
    keep_coalesced(lambda grad: "sparse_add" in state.wanted_by_contexts and not rounds(grad.dtype))
