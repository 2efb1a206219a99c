"""Lists a graph's edges in the order in which a segmented reduce takes them, so that it reads them in sequence."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ...runtime.operand import Operand, Pointer
from ...runtime.sizes import ceil_div, floor_pow2, maximum
from ...runtime.tracing import launch, workspace
from ..common.access import assert_in_bounds
from ..common.clear import Zeros, clear
from ..common.pdl import follow_primary, launch_dependents
from ..common.search import count_below, row_start

BLOCK, EXPANSION_BLOCK = tl.constexpr(512), tl.constexpr(1024)


def plan_edge_list(
    sources: Operand, nodes: int, order: Pointer | None, weights: Sequence[Operand], fresh: Operand | None
) -> tuple[Pointer, list[Pointer]]:
    """The sources in int32, checked against `nodes`, and the weights, all in `order`. It also zeroes `fresh`.

    The weights are contiguous, and [edges, heads].
    """
    edges, where, zeros = sources.numel, sources.device, fresh and Zeros.of(fresh)
    via, moved = workspace(edges, torch.int32, where), weights if order else ()
    copies = [workspace(weight.numel, weight.dtype, where) for weight in moved]
    heads = weights[0].shape[1] if moved else 1
    launch(
        gems_list_edges_kernel,
        ceil_div(edges * heads, BLOCK.value) + (zeros.programs if zeros else 0),
        max_offset=sources.span,
        launch_pdl=True,
        via=via,
        sources=sources,
        stride=sources.strides[0],
        nodes=nodes,
        order=order,
        weights=tuple(zip(copies, moved, strict=True)),
        zeros=zeros,
        length=edges * heads,
        heads=None if heads == 1 else heads,
    )
    return via, copies or [weight.pointer for weight in weights]


@triton.jit
def gems_list_edges_kernel(
    via: tl.tensor,
    sources: tl.tensor,
    stride: tl.tensor,
    nodes: tl.tensor,
    order: tl.tensor,
    weights: tl.tuple,
    zeros: tl.tuple,
    length: tl.tensor,
    heads: tl.tensor,
    USE_PDL: tl.constexpr,
    OPERATOR: tl.constexpr,
) -> None:
    """via[i] = sources[order[i]], and copy[i, h] = weight[order[i], h] for each (copy, weight) in `weights`.

    There are `length` pairs (i, h). A source outside `nodes` becomes -1. The programs after those write the `zeros`.
    """
    follow_primary(USE_PDL)
    beyond = tl.program_id(0) - tl.cdiv(length, BLOCK)
    if beyond >= 0:
        clear(zeros, beyond)
        return
    item = tl.program_id(0).to(length.dtype) * BLOCK + tl.arange(0, BLOCK)
    live = item < length
    place = item if heads is None else item // heads
    leads = live if heads is None else live & (item == place * heads)
    edge = place if order is None else tl.load(order + place, mask=live, other=0).to(length.dtype)
    source = tl.load(sources + edge * stride, mask=leads, other=0)
    for k in tl.static_range(len(weights)):
        own = edge if heads is None else item + (edge - place) * heads
        copy, weight = weights[k]
        tl.store(copy + item, tl.load(weight + own, mask=live), mask=live)
    valid = leads & (source >= 0) & (source < nodes)
    tl.store(via + place, tl.where(valid, source, -1), mask=leads)
    assert_in_bounds(leads, valid, OPERATOR)


def plan_expansion(offsets: Operand, nnz: int, dtype: torch.dtype = torch.int32) -> Operand:
    """The row of each element of a compressed matrix, in the workspace. Its `offsets` are contiguous, and checked."""
    rows, keys = offsets.numel - 1, workspace(nnz, dtype, offsets.device)
    programs, most = ceil_div(maximum(nnz, rows), EXPANSION_BLOCK.value), 2 * maximum(nnz, rows)
    matrix = offsets, rows, nnz, floor_pow2(rows)
    launch(gems_expand_offsets_kernel, programs, max_offset=most, num_warps=8, keys=keys, matrix=matrix)
    return Operand((nnz,), (1,), keys)


@triton.jit
def gems_expand_offsets_kernel(
    keys: tl.tensor, matrix: tl.tuple, USE_PDL: tl.constexpr, OPERATOR: tl.constexpr
) -> None:
    """keys[i] = the row r with offsets[r] <= i < offsets[r + 1], for each i < nnz. offsets: [rows + 1].

    Even from bad offsets, the keys are sorted and below `rows`.
    """
    offsets, rows, nnz, top = matrix
    launch_dependents(USE_PDL)
    place = tl.program_id(0).to(nnz.dtype) * EXPANSION_BLOCK + tl.arange(0, EXPANSION_BLOCK)
    # The block's rows are found first, so that each element takes few steps.
    ends = count_below(
        offsets + 1, rows - 1, (tl.program_id(0).to(nnz.dtype) + tl.arange(0, 2)) * EXPANSION_BLOCK + 1, top
    )
    first, spanned = tl.min(ends), tl.max(ends) - tl.min(ends)
    while top > spanned:
        top //= 2
    tl.store(keys + place, first + count_below(offsets + 1 + first, spanned, place + 1, top), mask=place < nnz)
    _start, valid = row_start(offsets + place, place, rows, nnz, place < rows)
    tl.device_assert(valid, OPERATOR + ": compressed indices must rise from 0 to nnz")
