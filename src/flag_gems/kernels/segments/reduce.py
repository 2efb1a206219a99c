"""Reduces each segment of a matrix's rows to one row. A thread takes one vector of columns through a piece."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...runtime.device import hardware
from ...runtime.operand import Operand, Pointer
from ...runtime.plan import Int64
from ...runtime.sizes import ceil_div, ceil_pow2, maximum, minimum
from ...runtime.tracing import invoke, new, workspace
from ..common.access import widest_vector
from ..common.columns import parts_for
from ..common.dtypes import computed_in, from_bits
from ..common.pdl import follow_primary
from ..common.reductions import combine, divide
from ..common.tiling import SECTOR_BYTES
from .blocks import Block, Split, load_block
from .pieces import CHUNKS_A_MERGE, Cuts, Segments, Walk, cut, find_piece, launch_walk, leave, merged, merging, owner_at
from .totals import collapsed, joined, no_totals

UNROLL = 8
WARPS = 1  # with more, all wait for the longest segment of any, which took up to 40% longer
MERGED_COLUMNS = 512
LEAST_SHARED_LENGTH = 8  # the mean length of segments from which several threads share one of narrow rows

# What each job adds up. The last four serve spread.py and softmax.py.
RULES = {
    "sum": ("add",),
    "mean": ("add",),
    "prod": ("multiply",),
    "max": ("max",),
    "min": ("min",),
    "ties": ("add",),  # how many elements equal their segment's row of `other`, or are NaN
    "factors": ("multiply", "add", "add"),  # the product of all but zeros and NaNs, and the count of each of those
    "softmax": ("peak", "add"),
    "dots": ("add",),  # of the elements and those of `other`
}


class Terms(NamedTuple):
    """All are contiguous. Place p of the segments stands for row order[p] of the data, or for row p."""

    data: Pointer
    other: Pointer | None
    order: Pointer | None
    JOB: str
    DEPTH: int = 1  # threads that take a segment's rows in turns, so that together they read whole sectors
    LANES: int = 1  # threads across a row, if DEPTH is over 1
    EVICTION: str = ""  # the cache's policy for the data


class Division(NamedTuple):
    terms: Terms
    cuts: Cuts
    walk: Walk
    max_offset: int


def divide_work(segments: Segments, terms: Terms, width: int, *also_read: Operand) -> Division:
    pointers = [terms.data, *[terms.other] * bool(terms.other), *[operand.pointer for operand in also_read]]
    vector = min(widest_vector([pointer], width) for pointer in pointers if pointer)
    parts, depth, itemsize = width // vector, 1, terms.data.dtype.itemsize
    if 2 * width * itemsize <= SECTOR_BYTES and segments.length >= LEAST_SHARED_LENGTH * segments.rows:
        lanes = int(ceil_pow2(parts))
        depth = SECTOR_BYTES // (lanes * vector * itemsize)
        terms, parts = terms._replace(DEPTH=depth, LANES=lanes), lanes * depth
    split = Split(vector, 1 if depth > 1 else parts_for(parts, vector * itemsize))
    if split.parts == 1 and not terms.order:  # no later load wants the rest of a sector
        terms = terms._replace(EVICTION="evict_first")
    columns, parts = split.vector * split.parts, ceil_div(parts, split.parts)
    threads = WARPS * hardware(terms.data.buffer.device).warp_size
    walk = Walk(parts, (Block(width, columns, 1, split),) * len(RULES[terms.JOB]), threads, 1)
    cuts = cut(segments, parts // depth, depth)
    places = segments.batches * maximum(segments.length + 2 * cuts.size, segments.rows + 1)
    return Division(terms, cuts, walk, places * maximum(width, parts))


def plan_totals(work: Division, results: tuple[Pointer, ...], initial: Int64 | None = None) -> None:
    """There is a contiguous result for each of the job's rules. `initial` is in the dtype that sums are computed in."""
    width, elements, _, split = work.walk.blocks[0]
    columns = int(minimum(ceil_pow2(width), MERGED_COLUMNS))
    block = Block(width, columns, columns // elements, split)
    merge = merging(ceil_div(width, columns), [block] * len(results), block.LANES)
    dtype: torch.dtype = computed_in(work.terms.data.dtype)
    arguments: dict[str, Any] = {"results": results, "terms": work.terms, "initial": initial, "UNROLL": UNROLL}
    arguments |= {"max_offset": work.max_offset, "RULES": RULES[work.terms.JOB]}
    launch_walk(gems_segment_reduce_kernel, work.cuts, work.walk, merge, dtype, num_warps=WARPS, **arguments)


def plan_totals_in_workspace(work: Division, initial: Int64 | None = None) -> tuple[Pointer, ...]:
    segments, data = work.cuts.segments, work.terms.data
    elements = segments.batches * segments.rows * work.walk.blocks[0].width
    totals = tuple([workspace(elements, computed_in(data.dtype), data.buffer.device) for _ in work.walk.blocks])
    plan_totals(work, totals, initial)
    return totals


def plan_column_sums(matrix: Operand, width: int, out: Pointer) -> None:
    """Of a contiguous matrix. PyTorch takes several times as long over many rows."""
    rows, offsets = matrix.shape[0], new((2,), torch.int64, matrix.device)
    invoke(torch.ops.aten.arange.start_out, 0, 2 * rows, rows, out=offsets)
    terms = Terms(matrix.pointer, None, None, "sum")
    plan_totals(divide_work(Segments(offsets.pointer, 1, 1, rows), terms, width), (out,))


@triton.jit
def gems_segment_reduce_kernel(
    results: tl.tuple,
    terms: tl.tuple,
    initial: tl.tensor,
    cuts: tl.tuple,
    walk: tl.tuple,
    partials: tl.tuple,
    RULES: tl.tuple,
    UNROLL: tl.constexpr,
    USE_PDL: tl.constexpr,
    OPERATOR: tl.constexpr,
) -> None:
    """results[k][r, :] = the k-th total of the job over segment r. pieces.py describes the two launches."""
    DTYPE: tl.constexpr = partials[0].dtype.element_ty
    follow_primary(USE_PDL)
    if walk.MERGES:
        for turn in range(CHUNKS_A_MERGE):
            chunk, owner = owner_at(cuts, walk, turn)
            if owner >= 0:
                whole, place, length = merged(cuts, walk, partials, chunk, owner, RULES)
                _finish(results, place, walk.blocks, whole, length, initial, terms.JOB, RULES)
    else:
        at, span, count, chunk, has_chunks = find_piece(cuts, walk, OPERATOR)
        at, depth = in_depth(at, terms)
        nothing = no_totals(walk.UNITS, walk.blocks, DTYPE, RULES)
        totals = nothing
        if terms.JOB == "ties":
            extreme = load_block(terms.other, at, walk.blocks[0], DTYPE)
        for step in range(0, tl.max(span[1] - span[0]), UNROLL * terms.DEPTH):
            loaded = load_terms(terms, at, (span[0] + depth + step, span[1]), walk.blocks[0], DTYPE, UNROLL)
            for ahead in tl.static_range(UNROLL):
                item, other, source = loaded[ahead]
                if terms.JOB == "ties":
                    found = (((item == extreme) | (item != item)).to(DTYPE),)
                elif terms.JOB == "factors":
                    is_special = (item == 0) | (item != item)
                    found = tl.where(is_special, 1, item), (item == 0).to(DTYPE), (item != item).to(DTYPE)  # type: ignore[assignment]
                elif terms.JOB == "softmax":
                    found = item, nothing[1] + 1  # type: ignore[assignment]
                else:
                    found = (item * other if terms.JOB == "dots" else item,)
                counted = ()  # type: tl.tuple
                for k in tl.static_range(len(totals)):
                    counted += (tl.where(source[2][:, None], found[k], nothing[k]),)
                totals = joined(totals, counted, RULES)
        if terms.DEPTH > 1:
            totals = collapsed(totals, terms.DEPTH, terms.LANES, RULES)
        if has_chunks:
            leave(partials, (chunk, at[1], at[2] & (depth == 0)), walk.blocks, totals)
        else:
            _finish(
                results,
                (at[0], at[1], at[2] & (depth == 0)),
                walk.blocks,
                totals,
                count[:, None],
                initial,
                terms.JOB,
                RULES,
            )


@triton.jit
def in_depth(at: tl.tuple, terms: tl.tuple) -> tl.tuple:
    """`at` with each thread's part of a row, and the thread's turn among those that share the part."""
    row, part, live = at
    depth = tl.zeros_like(part)
    if terms.DEPTH > 1:
        part, depth = part % terms.LANES, part // terms.LANES
    return (row, part, live), depth


@triton.jit
def load_terms(
    terms: tl.tuple, at: tl.tuple, span: tl.tuple, block: tl.tuple, DTYPE: tl.constexpr, UNROLL: tl.constexpr
) -> tl.tuple:
    """For each of a thread's next steps: its data, the same elements of `other` for "dots", and their `at`."""
    sources = ()  # type: tl.tuple
    for ahead in tl.static_range(UNROLL):
        row = span[0] + ahead * terms.DEPTH
        wanted = row < span[1]
        if terms.order is not None:
            row = tl.load(terms.order + row, mask=wanted, other=0).to(row.dtype)
        sources += ((row, at[1], wanted),)
    loaded = ()  # type: tl.tuple
    for ahead in tl.static_range(UNROLL):
        item = load_block(terms.data, sources[ahead], block, DTYPE, terms.EVICTION)
        other = load_block(terms.other, sources[ahead], block, DTYPE) if terms.JOB == "dots" else item
        loaded += ((item, other, sources[ahead]),)
    return loaded


@triton.jit
def _finish(
    results: tl.tuple,
    at: tl.tuple,
    blocks: tl.tuple,
    totals: tl.tuple,
    count: tl.tensor,
    initial: tl.tensor,
    JOB: tl.constexpr,
    RULES: tl.tuple,
) -> None:
    total = totals[0]
    if initial is not None:
        total = combine(tl.broadcast_to(from_bits(initial, total.dtype), total.shape), total, RULES[0])
    if JOB == "mean":
        total = divide(total, tl.maximum(count, 1))
        if initial is None:
            total = tl.where(count == 0, math.nan, total)
    leave(results, at, blocks, (total,) + totals[1:])  # noqa: RUF005 (Triton has no starred expressions)
