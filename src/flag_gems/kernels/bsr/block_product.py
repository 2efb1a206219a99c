"""out = alpha * sparse @ dense + beta * bias, where the sparse factor consists of blocks.

A program computes a tile: part of a block row by a strip of dense columns. It walks the row's stored blocks as if they
lay side by side, so one step may take part of a large block or several small ones.

A pattern is checked while its product runs, by further programs of this kernel or by a launch beside it. So the
product keeps inside its operands whatever the pattern holds.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from ...runtime.device import hardware
from ...runtime.operand import VECTOR_BYTES, Operand, Pointer
from ...runtime.plan import Int64, TmaOperand
from ...runtime.sizes import maximum
from ...runtime.tracing import launch
from ..common.access import Axis, merge_neighbours, offset_of, strides_of, unravel
from ..common.dtypes import from_bits
from ..common.pdl import wait_for_primary
from .block_pattern import Pattern, check_pattern, plan_check
from .block_tiles import Shape, bears_asserts, choose_tile, strips_in_a_group
from .matrix_tiles import Run, add_product, clamp, load_tile, run_of, tile_places, tma_load

LONGEST_TMA_SIDE = 2**30  # coordinates have 32 bits


class Product(NamedTuple):
    """All four operands have the same batch dimensions, with stride 0 where they are broadcast."""

    out: Operand  # (*batch, m, n)
    dense: Operand  # (*batch, k, n)
    bias: Operand | None  # (*batch, m, n)
    values: Operand  # (*batch, nnz, block height, block width)
    pattern: Pattern
    pattern_strides: tuple[int, ...]  # of the batch dimensions, in whole patterns
    by_column: bool  # whether `pattern` is that of the sparse factor's transpose
    alpha: Int64
    beta: Int64
    tf32: bool


class _Strides(NamedTuple):
    """Of each operand, along some axes."""

    out: tuple[int, ...]
    dense: tuple[int, ...]
    bias: tuple[int, ...]
    blocks: tuple[int, ...] = ()
    pattern: tuple[int, ...] = ()

    @classmethod
    def of(cls, axes: list[Axis]) -> "_Strides":
        out, dense, others = strides_of(axes)
        return cls(out, dense, *others)


class _Runs(NamedTuple):
    out: Run
    dense: Run
    bias: Run
    blocks: Run


def plan_by_row(product: Product) -> None:
    """For a product that is not `by_column`."""
    out, dense, values, pattern, dtype = product.out, product.dense, product.values, product.pattern, product.out.dtype
    bias, (block_height, block_width) = product.bias or out, map(int, values.shape[-2:])
    batches, columns = batches_and_columns(product)
    batch_count, width = math.prod([axis.size for axis in batches]), math.prod([axis.size for axis in columns])
    in_batches, in_columns = _Strides.of(batches), _Strides.of(columns)
    out_run, dense_run, bias_run = (
        run_of(item.pointer, (rows, item.strides[-2]), (columns[0].size, across[0]), (*across[1:], *in_batch))
        for item, rows, across, in_batch in zip(
            (out, dense, bias), (block_height, block_width, block_height), in_columns, in_batches, strict=False
        )
    )
    block_stride, row_stride, term_stride = values.strides[-3:]
    sides = (block_height, row_stride), (block_width, term_stride)
    values_run = run_of(values.pointer, *sides, (block_stride, *in_batches.blocks))

    card = hardware(out.device)
    tf32, is_one_matrix = product.tf32 and card.has_tf32, batch_count == len(columns) == 1
    matrices = _as_matrices(product, columns[0], dense_run.down, values_run.down) if is_one_matrix else None
    shape = Shape(
        dtype,
        block=(block_height, block_width),
        block_rows=batch_count * pattern.rows,
        width=width,
        nnz=batch_count * pattern.nnz,
        on_tensor_cores=tf32 or dtype.itemsize == 2,
        in_vectors=min(dense_run.vector, values_run.vector) * dtype.itemsize == VECTOR_BYTES,
        is_plain=bool(matrices),
        dense_down=dense_run.down,
    )
    tile = choose_tile(shape, card)
    checks = pattern.order is None and pattern.nnz > 0 and bears_asserts(shape, tile, card)
    if pattern.order is None and pattern.nnz > 0 and not checks:
        plan_check(pattern)
    pdl = card.has_pdl and pattern.nnz > 0 and not checks  # a check or a transposition comes before

    right: Pointer | TmaOperand = dense.pointer
    left: Pointer | TmaOperand = values.pointer
    if matrices and tile.uses_tma:
        right = matrices[0]._replace(tile=_as_stored((tile.depth, tile.width), dense_run.down))
        left = matrices[1]._replace(tile=_as_stored((tile.height, tile.depth), values_run.down))
    spans = [item.span for item in (out, dense, bias, values)]
    launch(
        gems_bsr_product_kernel,
        tile.programs(shape) + checks * pattern.checkers,
        max_offset=maximum(*spans, pattern.max_offset * block_width, out.numel),
        num_warps=tile.warps,
        num_stages=tile.stages,
        launch_pdl=pdl,
        out=out.pointer,
        dense=right,
        bias=product.bias and product.bias.pointer,
        values=left,
        alpha=product.alpha,
        beta=product.beta,
        pattern=pattern,
        batches=(tuple([axis.size for axis in batches]), in_batches),
        columns=(
            width,
            strips_in_a_group(shape, tile, dense.shape[-2], card),
            tuple([axis.size for axis in columns]),
            _Strides(*in_columns[:3]),
        ),
        strides=(out.strides[-2], dense.strides[-2], bias.strides[-2], block_stride, row_stride, term_stride),
        BLOCK_HEIGHT=block_height,
        BLOCK_WIDTH=block_width,
        TILE=tile,
        CHECKS=checks,
        USE_PDL=pdl,
        PRECISION="tf32" if tf32 else "ieee",
        USE_CVT=tf32 and card.is_hopper,
        ACROSS=max([1 if run.down else run.vector for run in (out_run, dense_run, bias_run)]),
        RUNS=_Runs(out_run, dense_run, bias_run, values_run),
    )


def _as_stored(sides: Sequence[int], down: bool) -> tuple[int, int]:
    """A matrix's two sizes or strides, with its contiguous axis last."""
    return sides[down], sides[not down]


def _as_matrices(product: Product, column: Axis, dense_down: bool, values_down: bool) -> list[TmaOperand] | None:
    """The dense factor, and the blocks stacked on one another, if descriptors can hold them. They lack their tiles."""
    dense, values = product.dense, product.values
    rows, columns = _as_stored(values.shape[-2:], values_down)
    row_stride, _ = _as_stored(values.strides[-2:], values_down)
    dense_stride, _ = _as_stored((dense.strides[-2], column.values), dense_down)
    matrices = [
        TmaOperand(dense.pointer, *_as_stored((dense.shape[-2], column.size), dense_down), dense_stride),
        TmaOperand(values.pointer, values.shape[-3] * rows, columns, row_stride),
    ]
    fit = all(0 < m.columns <= m.row_stride < LONGEST_TMA_SIDE and 0 < m.rows < LONGEST_TMA_SIDE for m in matrices)
    return matrices if fit and values.strides[-3] == rows * row_stride else None


def batches_and_columns(product: Product) -> tuple[list[Axis], list[Axis]]:
    """Axes with the strides of out, dense, bias, values and pattern. Batches that share a sparse factor are columns."""
    out, dense, bias = product.out, product.dense, product.bias or product.out
    columns = [Axis(out.shape[-1], out.strides[-1], dense.strides[-1], (bias.strides[-1], 0, 0))]
    batches: list[Axis] = []
    for k, in_patterns in reversed(list(enumerate(product.pattern_strides))):
        strides = (bias.strides[k], product.values.strides[k], in_patterns)
        (batches if in_patterns else columns).append(Axis(out.shape[k], out.strides[k], dense.strides[k], strides))
    padding = [Axis(1, 0, 0, (0, 0, 0))]
    return merge_neighbours(batches) or padding, merge_neighbours(columns) or padding


@triton.jit
def gems_bsr_product_kernel(
    out: tl.tensor,
    dense: tl.tensor,
    bias: tl.tensor,
    values: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    pattern: tl.tuple,
    batches: tl.tuple,
    columns: tl.tuple,
    strides: tl.tuple,
    BLOCK_HEIGHT: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    TILE: tl.tuple,
    CHECKS: tl.constexpr,
    USE_PDL: tl.constexpr,
    PRECISION: tl.constexpr,
    USE_CVT: tl.constexpr,
    ACROSS: tl.constexpr,
    RUNS: tl.tuple,
) -> None:
    """out = alpha * sparse @ dense + beta * bias, for out and bias of [*batch, m, n] and dense of [*batch, k, n].

    sparse has `values` of [*batch, nnz, BLOCK_HEIGHT, BLOCK_WIDTH] at a `Pattern`. alpha and beta are bits. A program
    computes one TILE of out. With CHECKS, the first programs check the pattern. ACROSS divides n.
    """
    program = check_pattern(pattern) if CHECKS else tl.program_id(0)
    if program < 0:
        return
    block_rows, nnz = pattern.rows, pattern.nnz
    batch_sizes, in_batches = batches
    width, group, column_sizes, in_columns = columns
    out_stride, dense_stride, bias_stride, block_stride, row_stride, term_stride = strides
    PARTS: tl.constexpr = (BLOCK_HEIGHT + TILE.height - 1) // TILE.height
    batch_number, part, strip = _find_tile(program, block_rows * PARTS, tl.cdiv(width, TILE.width), group)
    batch, block_row = unravel(batch_number, batch_sizes), part // PARTS
    row = part % PARTS * TILE.height + tl.arange(0, TILE.height)
    in_block = tl.full([TILE.height], True, tl.int1) if BLOCK_HEIGHT % TILE.height == 0 else row < BLOCK_HEIGHT
    column_number = strip * TILE.width + tl.arange(0, TILE.width)
    column, in_width = unravel(column_number, column_sizes), column_number < width // ACROSS * ACROSS

    wait_for_primary(USE_PDL and pattern.order is not None)
    pattern_number = offset_of(batch, in_batches.pattern)
    offsets = pattern.offsets + pattern_number * (block_rows + 1) + block_row
    start = tl.load(offsets, mask=nnz > 0, other=0).to(nnz.dtype)
    end = tl.load(offsets + 1, mask=nnz > 0, other=0).to(nnz.dtype)
    start, end = clamp(start, nnz), clamp(end, nnz)
    count = end - start
    indices = pattern.indices + pattern_number * nnz + start
    order = None if pattern.order is None else pattern.order + pattern_number * nnz + start
    if not TILE.uses_tma:
        values += offset_of(batch, in_batches.blocks)
        dense += offset_of(batch, in_batches.dense)
    dense_columns = offset_of(column, in_columns.dense)

    SUM: tl.constexpr = tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32
    THIN: tl.constexpr = TILE.width < 16
    if THIN:  # too thin for `tl.dot`: each thread keeps sums of its own, which meet at the end
        total = tl.zeros([TILE.width, TILE.height, TILE.depth], SUM)
    else:
        total = tl.zeros([TILE.width, TILE.height] if TILE.swapped else [TILE.height, TILE.width], SUM)
    index, place = _find_blocks(indices, order, start, count, 0, BLOCK_WIDTH, TILE.depth)
    for step in range(0, count * BLOCK_WIDTH, TILE.depth):
        if TILE.uses_tma:  # a descriptor keeps a bad index inside the matrix
            top, first = part % PARTS * TILE.height, step % BLOCK_WIDTH
            if RUNS.blocks.down:
                left = tma_load(values, top, place * BLOCK_WIDTH + first, RUNS.blocks.down)
            else:
                left = tma_load(values, place * BLOCK_HEIGHT + top, first, RUNS.blocks.down)
            right = tma_load(dense, index * BLOCK_WIDTH + first, strip * TILE.width, RUNS.dense.down)
        else:
            term = tl.arange(0, TILE.depth)
            if BLOCK_WIDTH % TILE.depth == 0:
                live, term = tl.full([TILE.depth], True, tl.int1), term + step % BLOCK_WIDTH
            else:
                live = step + term < count * BLOCK_WIDTH
                term = (term if TILE.depth % BLOCK_WIDTH == 0 else step + term) % BLOCK_WIDTH
            terms = place * block_stride + term * term_stride
            left = load_tile(values, (row * row_stride, in_block), (terms, live), RUNS.blocks)
            terms = (clamp(index, pattern.columns - 1) * BLOCK_WIDTH + term) * dense_stride
            right = load_tile(dense, (terms, live), (dense_columns, in_width), RUNS.dense)
        if THIN:
            total += left.to(SUM)[None, :, :] * tl.trans(right).to(SUM)[:, None, :]
        else:
            total = add_product(total, left, right, TILE, PRECISION, USE_CVT)
        # Read a step ahead, or else Triton spends half of the pipeline's stages on the indices.
        index, place = _find_blocks(indices, order, start, count, step + TILE.depth, BLOCK_WIDTH, TILE.depth)

    if THIN:
        total = tl.sum(total, axis=2)
    result = (tl.trans(total) if TILE.swapped or THIN else total) * from_bits(alpha, SUM)
    row += block_row * BLOCK_HEIGHT
    if bias is not None:
        bias += offset_of(batch, in_batches.bias)
        down, across = (row * bias_stride, in_block), (offset_of(column, in_columns.bias), in_width)
        result += load_tile(bias, down, across, RUNS.bias).to(SUM) * from_bits(beta, SUM)
    out += offset_of(batch, in_batches.out)
    down, across = (row * out_stride, in_block), (offset_of(column, in_columns.out), in_width)
    places, mask = tile_places(out, down, across, RUNS.out)
    wait_for_primary(USE_PDL and pattern.order is None)
    rounded = result.to(out.dtype.element_ty)
    tl.store(places, tl.trans(rounded) if RUNS.out.down else rounded, mask=mask)


@triton.jit
def _find_tile(program: tl.tensor, parts: tl.tensor, strips: tl.tensor, group: tl.tensor) -> tl.tuple:
    """This program's batch, part and strip. A group of strips stays in the cache until every part has met it."""
    batch, number = tl.cast(0, parts.dtype), program.to(parts.dtype)
    if program >= parts * strips:  # a large tile's program has its SM to itself, so each division shows
        batch, number = program // (parts * strips), program % (parts * strips)
    part, strip = number % parts, number // parts
    if group > 1:
        first_strip = strip // group * group
        number -= first_strip * parts
        size = tl.minimum(strips - first_strip, group)
        part, strip = number // size, first_strip + number % size
    return batch, part, strip


@triton.jit
def _find_blocks(
    indices: tl.tensor,
    order: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    step: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tuple:
    """The block column of a step's terms, and where their block is stored: scalars, if the terms share a block."""
    block = (step if WIDTH % DEPTH == 0 else step + tl.arange(0, DEPTH)) // WIDTH
    place = start + block if order is None else tl.load(order + block, mask=block < count, other=0)
    return tl.load(indices + block, mask=block < count, other=0).to(count.dtype), place.to(count.dtype)
