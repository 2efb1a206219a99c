"""Sums into a new tensor in one launch: a program zeroes a slab of whole lines, and adds to it while it is cached."""

import math

import torch
import triton
import triton.language as tl

from flag_gems.runtime import torch_device_fn
from flag_gems.utils import libentry

from .scatter import add_atomically, cdiv, ceil_pow2, has_pairs

SLAB_TILE, LARGEST_SLAB, MANY_SLABS = 2048, 16384, 512
# Slabs of a few columns fill memory more slowly than one sweep. They pay where the time is that of the
# launches, and where atomics would miss the cache.
SMALL_BYTES, CACHE_BYTES = 256 << 10, 32 << 20
NARROWEST_SMALL, NARROWEST_LARGE = 4, 16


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
    BLOCK_K: tl.constexpr,
    BLOCK_W: tl.constexpr,
    PAIRS: tl.constexpr,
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
    for start in range(0, tl.where((p < P) & (first < N), K, 0), BLOCK_K):
        k = start + tl.arange(0, BLOCK_K).to(tl.int64)[:, None]
        live = (k < K) & (n < N)
        picks = tl.load(index + p * index_p + k * index_k + n * index_n, mask=live, other=0).to(tl.int64)
        values = tl.load(src + p * src_p + k * src_k + n * src_n, mask=live)
        in_range = (picks >= 0) & (picks < L)
        tl.device_assert(in_range, "index out of bounds")
        add_atomically(sums, slab + picks * W, values.to(sums.dtype.element_ty), live & in_range, PAIRS)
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
    sides = P, K, N = math.prod(index.shape[:dim]), index.size(dim), math.prod(index.shape[dim + 1 :])
    is_small = math.prod(shape) * dtype.itemsize <= SMALL_BYTES
    narrowest = NARROWEST_SMALL if is_small else NARROWEST_LARGE
    block_w = min(ceil_pow2(W), max(narrowest, SLAB_TILE // 2 // ceil_pow2(max(L, K))))
    if block_w < W and not is_small and P * L * N * dtype.itemsize <= CACHE_BYTES:
        return None
    block_l = min(ceil_pow2(L), 2 * SLAB_TILE // block_w)
    block_k = min(ceil_pow2(K), SLAB_TILE // block_w)
    programs, tile = math.prod(shape[:dim]) * cdiv(W, block_w), max(block_l, block_k) * block_w
    if programs < MANY_SLABS:  # a few programs must not have much to do
        suits = K * block_w <= SLAB_TILE and L * block_w <= LARGEST_SLAB
    else:
        suits = K * block_w <= LARGEST_SLAB and tile >= 256
    if not suits:
        return None
    index, src, out = index.reshape(sides), src.reshape(sides), src.new_empty(shape)
    sums = out if dtype == out.dtype else out.new_empty(shape, dtype=dtype)
    layout = L, W, *sides, *src.stride(), *index.stride()
    options = block_l, block_k, block_w, has_pairs(sums)
    with torch_device_fn.device(out.device):
        slab_sums_kernel[(programs,)](out, sums, src, index, *layout, *options, num_warps=min(max(tile // 64, 4), 16))
    return out
