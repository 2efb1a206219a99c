"""Advanced indexing: inp[indices]."""

import logging
from collections.abc import Callable, Sequence

from torch import Tensor

from ..kernels.read import plan_read
from ..runtime.launch import Launch, allocator, skip
from ..runtime.layout import Layout, describe, planner
from .advanced import Selection, as_positions, check_indices
from .checks import prepare_out

logger = logging.getLogger(__name__)


def index(inp: Tensor, indices: Sequence[Tensor | None], *, out: Tensor | None = None) -> Tensor:
    """inp[indices], where None stands for a whole dimension."""
    table, layouts = inp.data_ptr(), [None if i is None else describe(i) for i in indices]
    plan = _plan(describe(inp), None, table & 15, *layouts)
    if plan is None:
        return index(inp, as_positions(indices, inp.device), out=out)
    shape, allocate, read = plan
    if out is None:
        out = allocate()
    else:
        prepare_out("index", out, shape, inp, inputs=[inp, *[i for i in indices if i is not None]])
        table = inp.data_ptr()  # resizing a view of the same storage moves it
        _, _, read = _plan(describe(inp), describe(out), (table | out.data_ptr()) & 15, *layouts) or plan
    logger.debug("GEMS INDEX")
    read(table, out.data_ptr(), tuple([i.data_ptr() for i in indices if i is not None]))
    return out


@planner
def _plan(
    inp: Layout, out: Layout | None, low_address_bits: int, *indices: Layout | None
) -> tuple[tuple[int, ...], Callable[[], Tensor], Launch] | None:
    """None if the indices must first go through `as_positions`."""
    if not check_indices(inp, indices):
        return None
    selection = Selection.of(inp, indices)
    out = out or selection.result()
    return out.shape, allocator(out), plan_read(selection.access(out.strides, low_address_bits)) if out.numel else skip
