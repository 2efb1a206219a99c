"""out = alpha * left @ right + beta * bias, at the blocks of a pattern alone.

A program computes a tile: part of a block row by a strip of that row's stored blocks, as if they lay side by side.
So small blocks share their reads of `left`. Where tiles are too few for the card, each sum is split among
several programs (split-K), and a second launch adds their shares in order. So results repeat bit for bit.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...runtime.device import hardware
from ...runtime.operand import VECTOR_BYTES, Operand, Pointer
from ...runtime.plan import Int64
from ...runtime.sizes import ceil_div, maximum
from ...runtime.tracing import launch, workspace
from ..common.access import unravel
from ..common.dtypes import computed_in, from_bits
from ..common.pdl import follow_primary
from .block_pattern import Pattern, plan_check
from .block_tiles import Shape
from .matrix_tiles import Run, add_product, clamp, load_tile, run_of, store_tile
from .sampled_tiles import choose_sampled_tile

PROBES = tl.constexpr(128)  # offsets that each step of the search for a row reads
JOIN_BLOCK = tl.constexpr(512)


class SampledProduct(NamedTuple):
    out: Operand  # (batches, nnz, block height, block width)
    left: Operand  # (batches, m, k)
    right: Operand  # (batches, k, n)
    bias: Pointer | None  # laid out as `out`
    pattern: Pattern  # for each batch, or one for all
    alpha: Int64
    beta: Int64
    tf32: bool


class _Runs(NamedTuple):
    left: Run
    right: Run
    out: Run
    bias: Run
    shares: Run


def plan_sampled_product(product: SampledProduct) -> None:
    out, left, right, bias, pattern = product[:5]
    batches, terms, dtype = out.shape[0], left.shape[2], out.dtype
    block_height, block_width = map(int, out.shape[2:])
    left_run = run_of(left.pointer, (block_height, left.strides[1]), (terms, left.strides[2]), left.strides[:1])
    right_run = run_of(right.pointer, (terms, right.strides[1]), (block_width, right.strides[2]), right.strides[:1])

    card = hardware(out.device)
    tf32 = product.tf32 and card.has_tf32
    shape = Shape(
        dtype,
        block=(block_height, block_width),
        block_rows=batches * pattern.rows,
        width=ceil_div(pattern.nnz, pattern.rows) * block_width,
        nnz=batches * pattern.nnz,
        on_tensor_cores=tf32 or dtype.itemsize == 2,
        in_vectors=min(left_run.vector, right_run.vector) * dtype.itemsize == VECTOR_BYTES,
    )
    tile, split = choose_sampled_tile(shape, terms, pattern.columns, batches, card)
    whole_strips, in_whole = split.whole * block_width // tile.width, split.whole * block_height * block_width
    length = out.numel - in_whole  # of a share
    shares = workspace(split.shares * length, computed_in(dtype), out.device) if split.shares > 1 else None
    sides = (block_height, out.strides[2]), (block_width, out.strides[3])
    starts = out.pointer, bias or out.pointer, shares or out.pointer
    out_run, bias_run, shares_run = (run_of(start, *sides, out.strides[:2]) for start in starts)
    strips = pattern.nnz * block_width // tile.width + (pattern.rows if block_width % tile.width else 0)
    programs = (whole_strips + split.shares * (batches * strips - whole_strips)) * ceil_div(block_height, tile.height)
    plan_check(pattern)  # an assert would slow the tensor cores, as `bears_asserts` says
    launch(
        gems_bsr_sampled_kernel,
        programs,
        max_offset=maximum(split.shares * out.span, left.span, right.span, pattern.max_offset * block_width, programs),
        num_warps=tile.warps,
        num_stages=tile.stages,
        out=out.pointer,
        shares=shares,
        left=left.pointer,
        right=right.pointer,
        bias=bias,
        alpha=product.alpha,
        beta=product.beta,
        pattern=pattern,
        strips=strips,
        terms=terms,
        split=(whole_strips, batches, ceil_div(terms, split.shares * tile.depth), length, in_whole),
        strides=(out.strides, left.strides, right.strides),
        BLOCK_HEIGHT=block_height,
        BLOCK_WIDTH=block_width,
        TILE=tile,
        PRECISION="tf32" if tf32 else "ieee",
        USE_CVT=tf32 and card.is_hopper,
        ALONG=max(1 if left_run.down else left_run.vector, right_run.vector if right_run.down else 1),
        RUNS=_Runs(left_run, right_run, out_run, bias_run, shares_run),
    )
    if shares:
        launch(
            gems_bsr_join_kernel,
            ceil_div(length, JOIN_BLOCK.value),
            max_offset=split.shares * length + JOIN_BLOCK.value,
            out=out.pointer + in_whole,
            shares=shares,
            splits=split.shares,
            length=length,
            launch_pdl=True,
        )


@triton.jit
def gems_bsr_sampled_kernel(
    out: tl.tensor,
    shares: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    bias: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    pattern: tl.tuple,
    strips: tl.tensor,
    terms: tl.tensor,
    split: tl.tuple,
    strides: tl.tuple,
    BLOCK_HEIGHT: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    TILE: tl.tuple,
    PRECISION: tl.constexpr,
    USE_CVT: tl.constexpr,
    ALONG: tl.constexpr,
    RUNS: tl.tuple,
) -> None:
    """out[b, j] = alpha * (left[b] @ right[b])[the pattern's j-th block] + beta * bias[b, j].

    out and bias: [batches, nnz, BLOCK_HEIGHT, BLOCK_WIDTH]; left: [batches, m, terms]; right: [batches, terms, n].
    A batch has `strips` strips of stored columns, some of them empty. After the first `whole` strips, a program
    takes `steps` steps of its sums. Given `shares`, it writes there: each has the `length` elements of out that follow
    the first `in_whole`. ALONG divides `terms`. The other constants are those of `gems_bsr_product_kernel`.
    Whatever the pattern holds, no access leaves its operand.
    """
    patterns, block_rows, block_columns, nnz = pattern.batches, pattern.rows, pattern.columns, pattern.nnz
    out_strides, left_strides, right_strides = strides
    PARTS: tl.constexpr = (BLOCK_HEIGHT + TILE.height - 1) // TILE.height
    program = tl.program_id(0).to(nnz.dtype)
    whole, batches, steps, length, in_whole = split
    is_whole = program // PARTS < whole
    strip, batch, share = unravel(tl.maximum(program // PARTS - whole, 0), (strips - whole, batches, batches))
    strip = tl.where(is_whole, program // PARTS, whole + strip)
    steps = tl.where(is_whole, tl.cdiv(terms, TILE.depth), steps)
    offsets = pattern.offsets + batch % patterns * (block_rows + 1)
    block_row = _row_of_strip(offsets, pattern, strip, BLOCK_WIDTH, TILE.width)
    start = clamp(tl.load(offsets + block_row), nnz).to(nnz.dtype)
    width = (clamp(tl.load(offsets + block_row + 1), nnz).to(nnz.dtype) - start) * BLOCK_WIDTH
    first = (strip - _first_strip(start, block_row, BLOCK_WIDTH, TILE.width)) * TILE.width
    if (first < 0) | (first >= width):
        return
    row = program % PARTS * TILE.height + tl.arange(0, TILE.height)
    in_block = tl.full([TILE.height], True, tl.int1) if BLOCK_HEIGHT % TILE.height == 0 else row < BLOCK_HEIGHT
    stored = first + tl.arange(0, TILE.width)
    in_row = tl.full([TILE.width], True, tl.int1) if BLOCK_WIDTH % TILE.width == 0 else stored < width
    block, column = start + stored // BLOCK_WIDTH, stored % BLOCK_WIDTH
    index = tl.load(pattern.indices + batch % patterns * nnz + block, mask=in_row, other=0)
    left += batch * left_strides[0]
    right += batch * right_strides[0]
    rows = (block_row * BLOCK_HEIGHT + row) * left_strides[1]
    columns = (clamp(index, block_columns - 1).to(nnz.dtype) * BLOCK_WIDTH + column) * right_strides[2]

    SUM: tl.constexpr = tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32
    total = tl.zeros([TILE.width, TILE.height] if TILE.swapped else [TILE.height, TILE.width], SUM)
    for step in range(share * steps * TILE.depth, tl.minimum((share + 1) * steps * TILE.depth, terms), TILE.depth):
        term = step + tl.arange(0, TILE.depth)
        live = term < terms // ALONG * ALONG
        a = load_tile(left, (rows, in_block), (term * left_strides[2], live), RUNS.left)
        b = load_tile(right, (term * right_strides[1], live), (columns, in_row), RUNS.right)
        total = add_product(total, a, b, TILE, PRECISION, USE_CVT)

    result = (tl.trans(total) if TILE.swapped else total) * from_bits(alpha, SUM)
    rows = batch * out_strides[0] + row * out_strides[2]
    columns = block * out_strides[1] + column * out_strides[3]
    if bias is not None:
        added = load_tile(bias, (rows, in_block), (columns, in_row), RUNS.bias).to(SUM) * from_bits(beta, SUM)
        result = tl.where(share == 0, result + added, result)
    if shares is not None:  # noqa: SIM102 (the first condition is the compiler's)
        if not is_whole:
            shares += share * length - in_whole
            store_tile(shares, result, (rows, in_block), (columns, in_row), RUNS.shares)
            return
    store_tile(out, result, (rows, in_block), (columns, in_row), RUNS.out)


@triton.jit
def gems_bsr_join_kernel(
    out: tl.tensor, shares: tl.tensor, splits: tl.tensor, length: tl.tensor, USE_PDL: tl.constexpr
) -> None:
    """out[i] = the sum of shares[:, i], in order. out: [length]; shares: [splits, length]."""
    place = tl.program_id(0).to(length.dtype) * JOIN_BLOCK + tl.arange(0, JOIN_BLOCK)
    follow_primary(USE_PDL)
    total = tl.zeros([JOIN_BLOCK], shares.dtype.element_ty)
    for share in tl.range(splits, loop_unroll_factor=4):
        total += tl.load(shares + share * length + place, mask=place < length)
    tl.store(out + place, total.to(out.dtype.element_ty), mask=place < length)


@triton.jit
def _first_strip(start: tl.tensor, row: tl.tensor, BLOCK_WIDTH: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    """Of the row whose blocks begin at `start`. Where rows may end within a strip, each has one to spare."""
    return start * BLOCK_WIDTH // BLOCK_N + (row if BLOCK_WIDTH % BLOCK_N else 0)


@triton.jit
def _row_of_strip(
    offsets: tl.tensor, pattern: tl.tuple, strip: tl.tensor, BLOCK_WIDTH: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """The last row whose first strip is not beyond `strip`. A binary search would wait for many more reads."""
    found, span = tl.cast(0, pattern.rows.dtype), pattern.rows
    while span > 1:
        stride = tl.cdiv(span, PROBES)
        ahead = tl.arange(0, PROBES) * stride
        live = (ahead > 0) & (ahead < span)
        start = clamp(tl.load(offsets + found + ahead, mask=live, other=0), pattern.nnz).to(pattern.nnz.dtype)
        is_passed = live & (_first_strip(start, found + ahead, BLOCK_WIDTH, BLOCK_N) <= strip)
        found += tl.sum(is_passed.to(pattern.rows.dtype)) * stride
        span = tl.minimum(stride, pattern.rows - found)
    return found
