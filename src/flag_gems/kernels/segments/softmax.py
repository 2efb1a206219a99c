"""A softmax over the rows that have one index, and its gradient. Both first total each segment, in sorted order."""

import triton
import triton.language as tl

from ...runtime.operand import Operand, Pointer
from ...runtime.sizes import ceil_div
from ...runtime.tracing import launch
from ..common.dtypes import widen
from ..common.pdl import follow_primary
from .pieces import Segments
from .reduce import Terms, divide_work, plan_totals_in_workspace
from .totals import finite_peak, reciprocal

BLOCK = tl.constexpr(512)


def plan_softmax(
    out: Operand, x: Pointer, grad: Pointer | None, index: Operand, segments: Segments, order: Pointer
) -> None:
    """With a `grad`, x is a softmax and `out` its gradient. All three are contiguous, with a row for each index."""
    width, job = out.numel // index.numel, "dots" if grad else "softmax"
    work = divide_work(segments, Terms(x, grad, order, job), width)
    launch(
        gems_segment_softmax_kernel,
        ceil_div(out.numel, BLOCK.value),
        totals=plan_totals_in_workspace(work),
        max_offset=work.max_offset + index.span,
        launch_pdl=True,
        out=out,
        x=x,
        grad=grad,
        index=(index, index.strides[0], segments.rows),
        length=out.numel,
        width=width,
    )


@triton.jit
def gems_segment_softmax_kernel(
    out: tl.tensor,
    x: tl.tensor,
    grad: tl.tensor,
    totals: tl.tuple,
    index: tl.tuple,
    length: tl.tensor,
    width: tl.tensor,
    USE_PDL: tl.constexpr,
) -> None:
    """Each of `length` elements, from its own value and its segment's totals. The sort has checked the index."""
    indices, stride, size = index
    place = tl.program_id(0).to(length.dtype) * BLOCK + tl.arange(0, BLOCK)
    follow_primary(USE_PDL)
    segment = tl.load(indices + place // width * stride, mask=place < length, other=-1)
    live, at = (segment >= 0) & (segment < size), segment.to(length.dtype) * width + place % width
    item, total = widen(tl.load(x + place, mask=live, other=0)), tl.load(totals[0] + at, mask=live, other=0)
    if grad is None:
        found = tl.exp(item - finite_peak(total)) * reciprocal(tl.load(totals[1] + at, mask=live, other=0))
    else:
        found = item * (widen(tl.load(grad + place, mask=live, other=0)) - total)
    tl.store(out + place, found, mask=live)
