"""Sums into a new tensor in one launch: a program zeroes a slab of whole lines, and adds to it while it is cached."""

import math

import torch
import triton
import triton.language as tl

from flag_gems.runtime import torch_device_fn
from flag_gems.utils import libentry

SLAB_TILE, NARROWEST_SLAB = 2048, 16
LARGEST_SLAB, MANY_SLABS = 16384, 512


@libentry()
@triton.jit(debug=True)
def slab_sums_kernel(
    out: tl.tensor,
    sums: tl.tensor,
    src: tl.tensor,
    index: tl.tensor,
    L: tl.tensor,
    W: tl.tensor,
    P: tl.tensor,
    K: tl.tensor,
    N: tl.tensor,
    src_p: tl.tensor,
    src_k: tl.tensor,
    src_n: tl.tensor,
    index_p: tl.tensor,
    index_k: tl.tensor,
    index_n: tl.tensor,
    BLOCK_L: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    """out[p, index[p, k, n], n] += src[p, k, n], from zeros of [*, L, W], for an index of [P, K, N].

    `sums` is `out`, or like it but of a wider dtype.
    """
    p = (tl.program_id(0) // tl.cdiv(W, BLOCK_W)).to(tl.int64)
    first = (tl.program_id(0) % tl.cdiv(W, BLOCK_W)).to(tl.int64) * BLOCK_W
    n = first + tl.arange(0, BLOCK_W)[None, :]
    step = tl.arange(0, BLOCK_L).to(tl.int64)[:, None]
    slab = p * L * W + n
    for start in range(0, L, BLOCK_L):
        line = start + step
        tl.store(sums + slab + line * W, 0, mask=(line < L) & (n < W))
    tl.debug_barrier()
    for start in range(0, tl.where((p < P) & (first < N), K, 0), BLOCK_L):
        k = start + step
        live = (k < K) & (n < N)
        picks = tl.load(index + p * index_p + k * index_k + n * index_n, mask=live, other=0).to(tl.int64)
        values = tl.load(src + p * src_p + k * src_k + n * src_n, mask=live)
        in_range = (picks >= 0) & (picks < L)
        tl.device_assert(in_range, "index out of bounds")
        values = values.to(sums.dtype.element_ty)
        tl.atomic_add(sums + slab + picks * W, values, mask=live & in_range, sem="relaxed")
    if sums.dtype != out.dtype:
        tl.debug_barrier()
        for start in range(0, L, BLOCK_L):
            line = start + step
            mask = (line < L) & (n < W)
            totals = tl.load(sums + slab + line * W, mask=mask, cache_modifier=".cg")
            tl.store(out + slab + line * W, totals.to(out.dtype.element_ty), mask=mask)


def sum_in_slabs(
    shape: torch.Size, dim: int, index: torch.Tensor, src: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor | None:
    """None where the shapes do not suit it."""
    is_whole = [index.size(k) == size or k in (0, dim, dim + 1) for k, size in enumerate(shape)]
    L, W = shape[dim], math.prod(shape[dim + 1 :])
    if not (all(is_whole) and index.numel() and index.shape == src.shape):
        return None
    longest = triton.next_power_of_2(max(L, index.size(dim)))
    block_w = min(triton.next_power_of_2(W), max(NARROWEST_SLAB, SLAB_TILE // longest))
    block_l = min(longest, SLAB_TILE // block_w)
    programs = math.prod(shape[:dim]) * triton.cdiv(W, block_w)
    if programs < MANY_SLABS:  # a few programs must not have much to do
        suits = index.size(dim) * block_w <= SLAB_TILE and L * block_w <= LARGEST_SLAB
    else:
        suits = index.size(dim) * block_w <= LARGEST_SLAB and block_l * block_w >= 256
    if not suits:
        return None
    sides = math.prod(index.shape[:dim]), index.size(dim), -1
    index, src = index.reshape(sides), src.reshape(sides)
    out = src.new_empty(shape)
    sums = out if dtype == out.dtype else out.new_empty(shape, dtype=dtype)
    layout = L, W, *index.shape, *src.stride(), *index.stride()
    with torch_device_fn.device(out.device):
        slab_sums_kernel[(programs,)](out, sums, src, index, *layout, block_l, block_w, num_warps=8)
    return out
