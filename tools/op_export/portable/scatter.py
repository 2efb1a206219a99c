"""One strided kernel that adds values into a tensor at an index."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.runtime import torch_device_fn
from flag_gems.utils import libentry

KERNEL_RANK = 4
# Where a width allows no vectors, each element of a tile takes its own pointers. More than 8 for a thread spill.
ELEMENTS_TILE, ROWS_TILE, WARPS = 128, 1024, 4
WIDEST_ROW, WIDEST_CROWDED_ROW = 128, 32  # a taller tile finds more rows to combine
CROWDED = 64  # terms for each row of the result
MOST_ROUNDINGS = 8
# Narrow types are summed in a wider copy: few backends have their atomics, and a 16-bit sum stalls.
SUM_DTYPES = {
    **dict.fromkeys((torch.float16, torch.bfloat16), torch.float32),
    **dict.fromkeys((torch.bool, torch.uint8, torch.int8, torch.int16), torch.int32),
}


def cdiv(size: int, block: int) -> int:
    """Triton's own take microseconds on the host."""
    return -(-size // block)


def ceil_pow2(size: int) -> int:
    return 1 << (size - 1).bit_length()


@triton.jit
def add_equal_rows(
    out: tl.tensor, values: tl.tensor, row: tl.tensor, live: tl.tensor, in_width: tl.tensor, pick: tl.tensor
) -> tl.tensor:
    """Adds the rows that go to `pick` in one step, if they are many. Returns the rows that are left."""
    equal = live & (row == pick)
    if tl.sum(equal.to(tl.int64)) * 4 >= row.shape[0]:
        total = tl.sum(tl.where(equal[:, None], values, 0), 0)
        tl.atomic_add(out + pick, total, mask=in_width, sem="relaxed")
        live = live & (row != pick)
    return live


@triton.jit
def add_atomically(out: tl.tensor, offsets: tl.tensor, values: tl.tensor, mask: tl.tensor, PAIRS: tl.constexpr) -> None:
    """A lone fp16 add is a compare-and-swap loop. With PAIRS it goes to the aligned pair, beside -0.0."""
    if PAIRS:
        half = tl.arange(0, 2)[None, None, :]
        bits = values.to(tl.int16, bitcast=True)[:, :, None]
        bits = tl.where((offsets & 1)[:, :, None] == half, bits, -0x8000).to(tl.int16)
        places = out + (offsets >> 1)[:, :, None] * 2 + half
        tl.atomic_add(places, bits.to(tl.float16, bitcast=True), mask=mask[:, :, None], sem="relaxed")
    else:
        tl.atomic_add(out + offsets, values, mask=mask, sem="relaxed")


def has_pairs(out: torch.Tensor) -> bool:
    return out.dtype == torch.float16 and out.is_contiguous() and out.numel() % 2 == out.data_ptr() % 16 == 0


# `debug` keeps the assert. Offsets have 64 bits, so it adds no overflow checks to them.
@libentry()
@triton.jit(debug=True)
def indexed_update_kernel(
    out: tl.tensor,
    src: tl.tensor,
    index: tl.tensor,
    alpha: tl.tensor,
    counts: tl.tensor,
    padding_idx: tl.tensor,
    bound: tl.tensor,
    dim_stride: tl.tensor,
    B: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    out_a: tl.tensor,
    out_b: tl.tensor,
    out_m: tl.tensor,
    out_n: tl.tensor,
    src_a: tl.tensor,
    src_b: tl.tensor,
    src_m: tl.tensor,
    src_n: tl.tensor,
    index_a: tl.tensor,
    index_b: tl.tensor,
    index_m: tl.tensor,
    index_n: tl.tensor,
    COPY: tl.constexpr,
    BY_ROW: tl.constexpr,
    COMBINE: tl.constexpr,
    PAIRS: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """out[p + index[p] * dim_stride] += alpha * src[p] / counts[index[p]], for each p of [A, B, M, N].

    `out_a` and the like are strides. With COPY, out takes what src holds at the same offsets. With BY_ROW, the
    index is constant along N. With COMBINE, M is the indexed axis, and its indices are likely to repeat.
    VECTOR divides N and the data's other strides. Triton itself notices only multiples of 16.
    """
    tile = tl.program_id(0) // tl.cdiv(N, BLOCK_N)
    batch = tile // tl.cdiv(M, BLOCK_M)
    a, b = (batch // B).to(tl.int64), (batch % B).to(tl.int64)
    m = (tile % tl.cdiv(M, BLOCK_M)).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = (tl.program_id(0) % tl.cdiv(N, BLOCK_N)).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    N = N // VECTOR * VECTOR

    places = index + a * index_a + b * index_b + m[:, None] * index_m
    live = m[:, None] < M
    if not BY_ROW:
        places = places + n[None, :] * index_n
        live = live & (n[None, :] < N)
    picks = tl.load(places, mask=live, other=0).to(tl.int64)
    if padding_idx is not None:
        live = live & (picks != padding_idx)
    in_range = (picks >= 0) & (picks < bound)
    tl.device_assert(in_range | ~live, "index out of bounds")
    live = live & in_range
    rows = (picks * (dim_stride // VECTOR) + m[:, None] * (out_m // VECTOR)) * VECTOR
    columns = (a * out_a + b * out_b) // VECTOR * VECTOR + n * out_n
    mask = live & (n[None, :] < N)

    if COPY:
        offsets = rows + columns[None, :]
        values = tl.load(src + offsets, mask=mask)
        tl.store(out + offsets, values.to(out.dtype.element_ty), mask=mask)
    else:
        src += (a * src_a + b * src_b) // VECTOR * VECTOR
        src_m = src_m // VECTOR * VECTOR
        values = tl.load(src + m[:, None] * src_m + n[None, :] * src_n, mask=mask, other=0)
        values = values.to(out.dtype.element_ty)
        if alpha is not None:
            values *= tl.load(alpha)
        if counts is not None:
            values /= tl.load(counts + picks, mask=live, other=1)
        if COMBINE:  # both ends of a sorted run, or both rows of a tiny table
            row, left = tl.reshape(rows, [BLOCK_M]), tl.reshape(live, [BLOCK_M])
            left = add_equal_rows(out + columns, values, row, left, n < N, tl.min(row))
            left = add_equal_rows(out + columns, values, row, left, n < N, tl.max(row))
            mask = left[:, None] & (n[None, :] < N)
        add_atomically(out, rows + columns[None, :], values, mask, PAIRS)


@libentry()
@triton.jit
def convert_kernel(out: tl.tensor, src: tl.tensor, numel: tl.tensor, BLOCK: tl.constexpr) -> None:
    """out[:numel] = src[:numel], in the dtype of out."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(src + offsets, mask=offsets < numel)
    tl.store(out + offsets, values.to(out.dtype.element_ty), mask=offsets < numel)


class Axis(NamedTuple):
    """Its size, and its stride in each operand."""

    size: int
    out: int
    src: int
    picks: int


def merged_axes(out: torch.Tensor, dim: int, index: torch.Tensor, src: torch.Tensor) -> list[Axis]:
    """The axes of `index`, slowest first. Those that continue one another in every operand are joined."""
    strides = [0 if axis == dim else stride for axis, stride in enumerate(out.stride())]
    found = map(Axis, index.shape, strides, src.stride(), index.stride())
    axes: list[Axis] = []
    for axis in sorted(found, key=lambda axis: max(axis.src, axis.picks)):
        if axes and axis[1:] == tuple(axes[0].size * step for step in axes[0][1:]):
            axes[0] = axes[0]._replace(size=axes[0].size * axis.size)
        elif axis.size > 1:
            axes.insert(0, axis)
    return [Axis(1, 0, 0, 0)] * (KERNEL_RANK - len(axes)) + axes


def update_at_index(
    out: torch.Tensor,
    dim: int,
    index: torch.Tensor,
    src: torch.Tensor,
    factors: tuple = (None, None),
    padding_idx: int | None = None,
    copy: bool = False,
) -> None:
    """Launches `indexed_update_kernel`, whose alpha and counts are `factors`."""
    axes = merged_axes(out, dim, index, src)
    if len(axes) > KERNEL_RANK:
        axis = min((k for k in range(out.ndim) if k != dim), key=lambda k: (index.size(k) == 1, index.size(k)))
        for k in range(index.size(axis)):
            line, picks, values = (item.narrow(axis, k, 1) for item in (out, index, src))
            update_at_index(line, dim, picks, values, factors, padding_idx, copy)
        return
    (A, B, M, N), *strides = zip(*axes, strict=True)
    by_row = axes[-1].picks == 0
    combine = by_row and not copy and axes[-2].out == 0 and 2 * out.size(dim) <= M
    widest = WIDEST_CROWDED_ROW if combine and CROWDED * out.size(dim) <= M else WIDEST_ROW
    block_n = min(ceil_pow2(N), widest if by_row else ELEMENTS_TILE)
    block_m = (min(ROWS_TILE, ELEMENTS_TILE * block_n) if by_row else ELEMENTS_TILE) // block_n
    vector = 4 if by_row and math.gcd(N, out.stride(dim), *strides[0][:-1], *strides[1][:-1]) % 4 == 0 else 1
    options = copy, by_row, combine, has_pairs(out) and not by_row, vector, block_m, block_n
    grid = (A * B * cdiv(M, block_m) * cdiv(N, block_n),)
    operands = out, src, index, *factors, padding_idx
    layout = out.size(dim), out.stride(dim), B, M, N, *sum(strides, ())
    with torch_device_fn.device(out.device):
        indexed_update_kernel[grid](*operands, *layout, *options, num_warps=WARPS)


def convert(out: torch.Tensor, src: torch.Tensor) -> None:
    with torch_device_fn.device(out.device):
        convert_kernel[(cdiv(out.numel(), 2048),)](out, src, out.numel(), 2048)


def sum_dtype(out: torch.Tensor, dim: int, index: torch.Tensor) -> torch.dtype:
    """fp16 has atomics, which will do where no element can be rounded often."""
    if out.dtype == torch.float16 and index.size(dim) <= MOST_ROUNDINGS:
        return out.dtype
    return SUM_DTYPES.get(out.dtype, out.dtype)


def sum_at_index(
    shape: tuple, dim: int, index: torch.Tensor, src: torch.Tensor, dtype: torch.dtype, *options: Any
) -> torch.Tensor:
    """Into zeros of `shape`, summed in `dtype`. The options are those of `update_at_index`."""
    sums = src.new_zeros(shape, dtype=dtype)
    if index.numel():
        update_at_index(sums, dim, index, src, *options)
    if dtype == src.dtype:
        return sums
    convert(out := src.new_empty(shape), sums)
    return out


def add_at_index(
    out: torch.Tensor,
    dim: int,
    index: torch.Tensor,
    src: torch.Tensor,
    dtype: torch.dtype,
    factors: tuple = (None, None),
    padding_idx: int | None = None,
) -> torch.Tensor:
    """`scatter_add_`, summed in `dtype`."""
    if index.numel() == 0:
        return out
    if dtype == out.dtype:
        update_at_index(out, dim, index, src, factors, padding_idx)
        return out
    sums = out.new_empty_strided(out.shape, out.stride(), dtype=dtype)

    def copy(target: torch.Tensor, source: torch.Tensor) -> None:
        if out.is_contiguous() and 2 * index.numel() >= out.numel():
            convert(target, source)
        else:  # only what the index reaches
            update_at_index(target, dim, index, source, padding_idx=padding_idx, copy=True)

    copy(sums, out)
    update_at_index(sums, dim, index, src, factors, padding_idx)
    copy(out, sums)
    return out
