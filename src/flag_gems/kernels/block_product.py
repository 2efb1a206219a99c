"""out = alpha * sparse @ dense + beta * bias, where the sparse factor consists of blocks.

A program computes a tile: part of a block row by a strip of dense columns. It walks the row's stored blocks as if they
lay side by side, so one step may take part of a large block or several small ones.

The kernel trusts the pattern, which an earlier launch has checked: beside a device-side assert, the assembler makes
Hopper's matrix instructions wait for one another.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..runtime.device import hardware
from ..runtime.launch import Call, Launch, bind
from ..runtime.layout import Layout, ceil_div
from .access import VECTOR_BYTES, Axis, alignment_of, dot, merge_neighbours, strides_of, unravel
from .atomics import from_bits
from .block_pattern import Pattern, plan_check, plan_transposition
from .block_tiles import Shape, choose_tile

CACHE_SHARE = 3  # the dense strips in use get a third of the L2 cache


class Product(NamedTuple):
    """All four layouts have the same batch dimensions, with stride 0 where they are broadcast."""

    out: Layout  # (*batch, m, n)
    dense: Layout  # (*batch, k, n)
    bias: Layout | None  # (*batch, m, n)
    values: Layout  # (*batch, stored, block height, block width)
    pattern: Pattern
    pattern_strides: tuple[int, ...]  # of the batch dimensions, in whole patterns
    by_column: bool  # whether `pattern` is that of the sparse factor's transpose
    low_address_bits: tuple[int, ...]  # of the four


def plan_block_product(product: Product, tf32: bool) -> Launch:
    """The launch takes the addresses of the four layouts, alpha's and beta's bits, and the pattern's two addresses."""
    pattern = product.pattern
    if product.by_column and pattern.stored:
        pattern, prepare = plan_transposition(pattern)
        multiply = _plan_by_row(product, pattern, pattern.dtype, tf32)
    else:
        if product.by_column:  # the offsets of a pattern without blocks are never read
            pattern = pattern._replace(rows=pattern.columns, columns=pattern.rows)
        prepare, multiply = plan_check(pattern), _plan_by_row(product, pattern, None, tf32)

    def launch(*operands: int) -> None:
        _memory, *by_row = prepare(*operands[-2:])
        multiply(*operands[:-2], *by_row)

    return launch


def _plan_by_row(product: Product, pattern: Pattern, order: torch.dtype | None, tf32: bool) -> Launch:
    out, dense, values, dtype = product.out, product.dense, product.values, product.out.dtype
    layouts, block = (out, dense, product.bias or out, values), values.shape[-2:]
    batches, columns = _batches_and_columns(product)
    batch_count, width = math.prod([axis.size for axis in batches]), math.prod([axis.size for axis in columns])

    in_batches, in_columns = strides_of(batches), strides_of(columns)
    rows = [(block[0], out.strides[-2]), (block[1], dense.strides[-2]), (block[0], layouts[2].strides[-2])]
    sides = [(row, (columns[0].size, in_columns[k][0]), in_columns[k][1:]) for k, row in enumerate(rows)]
    sides.append(((block[0], values.strides[-2]), (block[1], values.strides[-1]), values.strides[-3:-2]))
    runs = [
        _run(row, column, (*others, *in_batches[k]), alignment_of(product.low_address_bits[k]) // dtype.itemsize)
        for k, (row, column, others) in enumerate(sides)
    ]

    across = max([1 if downwards else vector for downwards, vector in runs[:3]])  # divides the width

    card = hardware(out.device)
    tf32 = tf32 and card.has_ptx
    in_vectors = min(runs[1][1], runs[3][1]) * dtype.itemsize == VECTOR_BYTES
    shape = Shape(
        dtype, (block[0], block[1]), batch_count * pattern.rows, width, tf32 or dtype.itemsize == 2, in_vectors
    )
    tile = choose_tile(shape, card)
    strip_bytes = dense.shape[-2] * tile.width * dtype.itemsize
    group = max(1, min(card.cache_bytes // CACHE_SHARE // (strip_bytes or 1), ceil_div(width, tile.width)))

    operands = (dtype, dtype, product.bias and dtype, dtype, int, int, pattern.dtype, pattern.dtype, order)
    scalars = (
        (pattern.rows, pattern.stored),
        (tuple([axis.size for axis in batches]), in_batches),
        (width, group, tuple([axis.size for axis in columns]), in_columns[:3]),
        (*[stride for _, stride in rows], *values.strides[-3:]),
    )
    constants = (*block, *tile[:4], "tf32" if tf32 else "ieee", across, *[item for run in runs for item in run])
    in_pattern = pattern.batches * max(pattern.rows + 1, pattern.stored * block[1])
    reach = max(*[layout.span for layout in layouts], in_pattern, out.numel)
    call = Call(block_product_kernel, tile.programs(shape), operands, scalars, constants, reach, tile.warps)
    return bind(call._replace(stages=tile.stages), out.device)


def _batches_and_columns(product: Product) -> tuple[list[Axis], list[Axis]]:
    """Axes with the strides of out, dense, bias, values and pattern. Batches that share a sparse factor are columns."""
    out, dense, bias = product.out, product.dense, product.bias or product.out
    columns = [Axis(out.shape[-1], out.strides[-1], dense.strides[-1], (bias.strides[-1], 0, 0))]
    batches: list[Axis] = []
    for k, in_patterns in reversed(list(enumerate(product.pattern_strides))):
        strides = (bias.strides[k], product.values.strides[k], in_patterns)
        (batches if in_patterns else columns).append(Axis(out.shape[k], out.strides[k], dense.strides[k], strides))
    padding = [Axis(1, 0, 0, (0, 0, 0))]
    return merge_neighbours(batches) or padding, merge_neighbours(columns) or padding


def _run(row: tuple[int, int], column: tuple[int, int], others: Sequence[int], aligned: int) -> tuple[bool, int]:
    """Whether neighbours in memory lie down a column, and how many move at once. Axes come as (size, stride)."""
    downwards = row[1] == 1 and (column[1] != 1 or column[0] == 1)
    (size, stride), (_, across) = (row, column) if downwards else (column, row)
    return downwards, math.gcd(aligned or 1, size, across, *others) if stride == 1 else 1


@triton.jit
def block_product_kernel(
    out: tl.tensor,
    dense: tl.tensor,
    bias: tl.tensor,
    values: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    offsets: tl.tensor,
    indices: tl.tensor,
    order: tl.tensor,
    pattern: tl.tuple,
    batches: tl.tuple,
    columns: tl.tuple,
    strides: tl.tuple,
    BLOCK_HEIGHT: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    SWAPPED: tl.constexpr,
    PRECISION: tl.constexpr,
    ACROSS: tl.constexpr,
    OUT_DOWN: tl.constexpr,
    OUT_VECTOR: tl.constexpr,
    DENSE_DOWN: tl.constexpr,
    DENSE_VECTOR: tl.constexpr,
    BIAS_DOWN: tl.constexpr,
    BIAS_VECTOR: tl.constexpr,
    VALUES_DOWN: tl.constexpr,
    VALUES_VECTOR: tl.constexpr,
) -> None:
    block_rows, stored = pattern
    batch_sizes, in_batches = batches
    width, group, column_sizes, in_columns = columns
    out_stride, dense_stride, bias_stride, block_stride, row_stride, term_stride = strides
    PARTS: tl.constexpr = (BLOCK_HEIGHT + HEIGHT - 1) // HEIGHT
    batch_number, part, strip = _find_tile(block_rows * PARTS, tl.cdiv(width, WIDTH), group)
    batch, block_row = unravel(batch_number, batch_sizes), part // PARTS
    row = part % PARTS * HEIGHT + tl.arange(0, HEIGHT)
    in_block = tl.full([HEIGHT], True, tl.int1) if BLOCK_HEIGHT % HEIGHT == 0 else row < BLOCK_HEIGHT
    column_number = strip * WIDTH + tl.arange(0, WIDTH)
    column, in_width = unravel(column_number, column_sizes), column_number < width // ACROSS * ACROSS

    pattern_number = dot(batch, in_batches[4])
    offsets += pattern_number * (block_rows + 1) + block_row
    start = tl.load(offsets, mask=stored > 0, other=0).to(stored.dtype)
    count = tl.load(offsets + 1, mask=stored > 0, other=0).to(stored.dtype) - start
    indices += pattern_number * stored + start
    if order is not None:
        order += pattern_number * stored + start
    values += dot(batch, in_batches[3])
    dense += dot(batch, in_batches[1])
    dense_columns = dot(column, in_columns[1])

    SUM: tl.constexpr = tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32
    total = tl.zeros([WIDTH, HEIGHT] if SWAPPED else [HEIGHT, WIDTH], SUM)
    index, place = _find_blocks(indices, order, start, count, 0, BLOCK_WIDTH, DEPTH)
    for step in range(0, count * BLOCK_WIDTH, DEPTH):
        term = tl.arange(0, DEPTH)
        live = tl.full([DEPTH], True, tl.int1) if BLOCK_WIDTH % DEPTH == 0 else step + term < count * BLOCK_WIDTH
        if BLOCK_WIDTH % DEPTH == 0:
            term += step % BLOCK_WIDTH
        else:
            term = (term if DEPTH % BLOCK_WIDTH == 0 else step + term) % BLOCK_WIDTH
        terms = place * block_stride + term * term_stride
        left = _load(values, row * row_stride, terms, in_block, live, VALUES_DOWN, VALUES_VECTOR)
        terms = (index * BLOCK_WIDTH + term) * dense_stride
        right = _load(dense, terms, dense_columns, live, in_width, DENSE_DOWN, DENSE_VECTOR)
        if SWAPPED:
            total = tl.dot(tl.trans(right), tl.trans(left), total, input_precision=PRECISION, out_dtype=SUM)
        else:
            total = tl.dot(left, right, total, input_precision=PRECISION, out_dtype=SUM)
        # Read a step ahead, or else Triton spends half of the pipeline's stages on the indices.
        index, place = _find_blocks(indices, order, start, count, step + DEPTH, BLOCK_WIDTH, DEPTH)

    result = (tl.trans(total) if SWAPPED else total) * from_bits(alpha, SUM)
    row += block_row * BLOCK_HEIGHT
    if bias is not None:
        bias += dot(batch, in_batches[2])
        added = _load(bias, row * bias_stride, dot(column, in_columns[2]), in_block, in_width, BIAS_DOWN, BIAS_VECTOR)
        result += added.to(SUM) * from_bits(beta, SUM)
    out += dot(batch, in_batches[0])
    places, mask = _places(out, row * out_stride, dot(column, in_columns[0]), in_block, in_width, OUT_DOWN, OUT_VECTOR)
    rounded = result.to(out.dtype.element_ty)
    tl.store(places, tl.trans(rounded) if OUT_DOWN else rounded, mask=mask)


@triton.jit
def _find_tile(parts: tl.tensor, strips: tl.tensor, group: tl.tensor) -> tl.tuple:
    """This program's batch, part and strip. A group of strips stays in the cache until every part has met it."""
    batch, number = tl.program_id(0) // (parts * strips), tl.program_id(0) % (parts * strips)
    first_strip = number // (parts * group) * group
    number -= first_strip * parts
    size = tl.minimum(strips - first_strip, group)
    return batch, number // size, first_strip + number % size


@triton.jit
def _find_blocks(
    indices: tl.tensor,
    order: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    step: tl.tensor,
    BLOCK_WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tuple:
    """The block column of a step's terms, and where their block is stored: scalars, if the terms share a block."""
    block = (step if BLOCK_WIDTH % DEPTH == 0 else step + tl.arange(0, DEPTH)) // BLOCK_WIDTH
    place = start + block if order is None else tl.load(order + block, mask=block < count, other=0)
    return tl.load(indices + block, mask=block < count, other=0).to(count.dtype), place.to(count.dtype)


@triton.jit
def _places(
    base: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    live_rows: tl.tensor,
    live_columns: tl.tensor,
    DOWN: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tuple:
    """Pointers to a tile and their mask, transposed if DOWN, so that vectors lie along the last axis."""
    if DOWN:
        offsets, mask = columns[:, None] + rows[None, :], live_columns[:, None] & live_rows[None, :]
    else:
        offsets, mask = rows[:, None] + columns[None, :], live_rows[:, None] & live_columns[None, :]
    BYTES: tl.constexpr = VECTOR * base.dtype.element_ty.primitive_bitwidth // 8
    return tl.max_contiguous(tl.multiple_of(base + offsets, [1, BYTES]), [1, VECTOR]), mask


@triton.jit
def _load(
    base: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    live_rows: tl.tensor,
    live_columns: tl.tensor,
    DOWN: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    places, mask = _places(base, rows, columns, live_rows, live_columns, DOWN, VECTOR)
    tile = tl.load(places, mask=mask, other=0)
    return tl.trans(tile) if DOWN else tile
