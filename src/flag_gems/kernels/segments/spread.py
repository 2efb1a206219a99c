"""The gradient of a reduction of segments: each row's follows from its own values and from its segment's totals."""

import math

import triton
import triton.language as tl

from ...runtime.operand import Pointer
from ...runtime.plan import Int64
from ...runtime.tracing import launch
from ..common.dtypes import widen
from ..common.pdl import follow_primary
from ..common.reductions import divide
from .blocks import load_block, store_block
from .pieces import find_piece
from .reduce import WARPS, Division, in_depth, load_terms, plan_totals_in_workspace

UNROLL = 4


def plan_spread(work: Division, out: Pointer, grad: Pointer, initial: Int64 | None = None) -> None:
    """`out` is like the data, and `grad` has a row for each segment. Rows that are in no segment become 0."""
    totals = None if work.terms.JOB in ("sum", "mean") else plan_totals_in_workspace(work, initial)
    launch(
        gems_segment_spread_kernel,
        work.cuts.programs(work.walk),
        max_offset=work.max_offset,
        num_warps=WARPS,
        launch_pdl=True,
        out=out,
        grad=grad,
        totals=totals,
        terms=work.terms,
        cuts=work.cuts,
        walk=work.walk,
        UNROLL=UNROLL,
    )


@triton.jit
def gems_segment_spread_kernel(
    out: tl.tensor,
    grad: tl.tensor,
    totals: tl.tuple,
    terms: tl.tuple,
    cuts: tl.tuple,
    walk: tl.tuple,
    UNROLL: tl.constexpr,
    USE_PDL: tl.constexpr,
    OPERATOR: tl.constexpr,
) -> None:
    """out = the gradient of the reduction whose `totals` the job has found."""
    DTYPE: tl.constexpr = widen(tl.zeros([1], out.dtype.element_ty)).dtype
    follow_primary(USE_PDL)
    at, span, count, chunk, has_chunks = find_piece(cuts, walk, OPERATOR)
    at, depth = in_depth(at, terms)
    own = ()  # type: tl.tuple
    if totals is not None:
        for k in tl.static_range(len(totals)):
            own += (load_block(totals[k], at, walk.blocks[0], DTYPE),)
    share = load_block(grad, at, walk.blocks[0], DTYPE)
    if terms.JOB == "mean":
        share = divide(share, tl.maximum(count, 1)[:, None])
    elif terms.JOB == "ties":
        share, extreme = divide(share, tl.maximum(own[0], 1)), load_block(terms.other, at, walk.blocks[0], DTYPE)
    for step in range(0, tl.max(span[1] - span[0]), UNROLL * terms.DEPTH):
        loaded = load_terms(terms, at, (span[0] + depth + step, span[1]), walk.blocks[0], DTYPE, UNROLL)
        for ahead in tl.static_range(UNROLL):
            item, _other, source = loaded[ahead]
            if terms.JOB == "ties":
                found = tl.where((item == extreme) | (item != item), share, 0)
            elif terms.JOB == "factors":
                found = share * _product_without(item, own)
            else:
                found = share
            store_block(out, source, walk.blocks[0], found)
    if has_chunks:
        _clear_ends(out, cuts, chunk, (at[1], depth), walk.blocks[0], terms.DEPTH)


@triton.jit
def _product_without(item: tl.tensor, factors: tl.tuple) -> tl.tensor:
    product, zeros, nans = factors
    product = divide(product, tl.where((item == 0) | (item != item), 1, item))
    product = tl.where(zeros > (item == 0).to(zeros.dtype), product * 0, product)
    return tl.where(nans > (item != item).to(nans.dtype), math.nan, product)


@triton.jit
def _clear_ends(
    out: tl.tensor, cuts: tl.tuple, chunk: tl.tensor, thread: tl.tuple, block: tl.tuple, DEPTH: tl.constexpr
) -> None:
    """Zeroes the chunk's rows that lie before the first segment or after the last."""
    rows, length = cuts.segments.rows, cuts.segments.length
    batch, first = chunk // cuts.chunks, chunk % cuts.chunks * cuts.size
    offsets, exists = cuts.segments.offsets + batch * (rows + 1), batch < cuts.segments.batches
    start, stop = tl.load(offsets, mask=exists, other=0), tl.load(offsets + rows, mask=exists, other=0)
    has_ends = exists & ((first < start) | (tl.minimum(first + cuts.size, length) > stop))
    for step in range(0, tl.max(tl.where(has_ends, cuts.size, 0)), DEPTH):
        place = first + step + thread[1]
        is_outside = has_ends & (place < length) & ((place < start) | (place >= stop))
        store_block(
            out,
            (batch * length + place, thread[0], is_outside),
            block,
            tl.zeros([chunk.shape[0], block.SPLIT.vector * block.SPLIT.parts], out.dtype.element_ty),
        )
