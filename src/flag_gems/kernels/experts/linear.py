"""Multiplies a few tokens by their experts' weights, where those lie. Reading them is all the time that it takes.

A program has some outputs of one expert, and finds that expert's pairs in a chunk of the ids. So there is no sort, and
pairs that share an expert share the read.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...runtime.device import hardware
from ...runtime.operand import Operand, alignment_of
from ...runtime.sizes import ceil_div, ceil_pow2, gcd, maximum, minimum
from ...runtime.tracing import launch
from ..common.access import assert_in_bounds

CHUNK = tl.constexpr(256)  # pairs
OUTPUTS, DEPTH_BYTES, WARPS = 64, 256, 4
STAGES, LONE_STAGES = 3, 4  # the first lets several programs share an SM; a lone one must load further ahead
FEW_ROWS, MANY_ROWS = 16, 64  # pairs of one expert in a pass over its weights


class Tile(NamedTuple):
    outputs: int
    rows: int
    depth: int


class Matrix(NamedTuple):
    """Of one expert. A model has few kinds, and with constants the compiler sees what it can move as vectors."""

    outputs: int
    inputs: int
    output_stride: int
    input_stride: int
    alignment: int  # in bytes, of its start, and then of a row of x
    x_alignment: int


def plan_expert_linear(out: Operand, x: Operand, weight: Operand, bias: Operand | None, ids: Operand) -> None:
    """All but the weight are contiguous. A row of x serves one pair, or all of a token's."""
    (experts, outputs, inputs), pairs, itemsize = weight.shape, ids.numel, x.dtype.itemsize
    in_a_chunk = minimum(pairs, CHUNK.value)
    rows = FEW_ROWS if 2 * in_a_chunk <= FEW_ROWS * experts else MANY_ROWS
    tile = Tile(OUTPUTS, rows, int(maximum(minimum(DEPTH_BYTES // itemsize, ceil_pow2(inputs)), 16)))
    card, tiles = hardware(x.device), ceil_div(outputs, tile.outputs)
    stages = LONE_STAGES if rows == FEW_ROWS and ids.shape[1] * tiles <= card.sms else STAGES
    stages = min(stages, card.shared_bytes // ((tile.outputs + tile.rows) * tile.depth * itemsize))
    starts = (weight.pointer, weight.strides[0]), (x.pointer, inputs)
    alignments = [gcd(alignment_of(pointer), stride * itemsize) for pointer, stride in starts]
    units = minimum(in_a_chunk, experts + 1)
    launch(
        gems_expert_linear_kernel,
        ceil_div(pairs, CHUNK.value) * units * tiles,
        max_offset=maximum(weight.span, x.numel, out.numel),
        num_warps=WARPS,
        num_stages=max(stages, 1),
        out=out,
        x=x,
        weight=weight,
        bias=bias,
        ids=ids,
        shape=(pairs, pairs // x.shape[0], experts, weight.strides[0], units),
        MATRIX=Matrix(outputs, inputs, *weight.strides[1:], *alignments),
        TILE=tile,
    )


@triton.jit
def gems_expert_linear_kernel(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    shape: tl.tuple,
    MATRIX: tl.tuple,
    TILE: tl.tuple,
    OPERATOR: tl.constexpr,
) -> None:
    """out[p] = weight[ids[p]] @ x[p // sharing] + bias[ids[p]], or 0 where the id is `experts` or more.

    A chunk's units are the experts and that of the other ids. If it has fewer pairs, they are its pairs instead, and
    the first of an expert's does the work of all.
    """
    pairs, sharing, experts, expert_stride, units = shape
    program, tiles = tl.program_id(0).to(pairs.dtype), tl.cdiv(MATRIX.outputs, TILE.outputs)
    output = program % tiles * TILE.outputs + tl.arange(0, TILE.outputs)
    unit, first_pair, slot = program // tiles % units, program // tiles // units * CHUNK, tl.arange(0, CHUNK)
    live = first_pair + slot < pairs
    given = tl.load(ids + first_pair + slot, mask=live, other=0)
    keys = tl.where(live, tl.where((given >= 0) & (given < experts), given, experts), -1).to(pairs.dtype)
    expert = tl.where(units > experts, unit, tl.sum(tl.where(slot == unit, keys, 0)))
    up_to = tl.cumsum((live & (keys == expert)).to(tl.int32), 0)
    is_repeat = (units <= experts) & (tl.sum(tl.where(slot == unit, up_to, 0)) != 1)
    count, is_taken = tl.where(is_repeat, 0, tl.max(up_to)), expert < experts

    matrix = tl.multiple_of(weight + expert * expert_stride, MATRIX.alignment)
    for done in range(0, count, TILE.rows):
        number = done + tl.arange(0, TILE.rows)
        pair = first_pair + tl.sum((up_to[:, None] <= number[None, :]).to(tl.int32), axis=0)
        starts = tl.multiple_of(x + pair // sharing * MATRIX.inputs, MATRIX.x_alignment)
        total = tl.zeros([TILE.outputs, TILE.rows], tl.float32)
        for step in range(0, tl.where(is_taken, tl.cdiv(MATRIX.inputs, TILE.depth), 0)):
            inner = step * TILE.depth + tl.arange(0, TILE.depth)
            places = output[:, None] * MATRIX.output_stride + inner.to(pairs.dtype)[None, :] * MATRIX.input_stride
            inside = (output < MATRIX.outputs)[:, None] & (inner < MATRIX.inputs)[None, :]
            left = tl.load(matrix + places, mask=inside, other=0)
            wanted = (inner < MATRIX.inputs)[:, None] & (number < count)[None, :]
            right = tl.load(starts[None, :] + inner[:, None], mask=wanted, other=0)
            total = tl.dot(left, right, total, input_precision="ieee")
        if bias is not None:
            own = tl.load(bias + expert * MATRIX.outputs + output, mask=is_taken & (output < MATRIX.outputs), other=0)
            total += own.to(tl.float32)[:, None]
        written = (output < MATRIX.outputs)[:, None] & (number < count)[None, :]
        tl.store(out + pair[None, :] * MATRIX.outputs + output[:, None], total, mask=written)
    assert_in_bounds(live, live & (given >= 0), OPERATOR)
