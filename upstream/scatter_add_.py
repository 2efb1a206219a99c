# Copyright 2026 FlagOS Contributors
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
#
# Unless required by applicable law or agreed to in writing, software
# distributed under the License is distributed on an "AS IS" BASIS,
# WITHOUT WARRANTIES OR CONDITIONS OF ANY KIND, either express or implied.
# See the License for the specific language governing permissions and
# limitations under the License.

import logging
import math

import torch
import triton
import triton.language as tl

from flag_gems.runtime import torch_device_fn
from flag_gems.utils import libentry

logger = logging.getLogger(__name__)

TILE = 256  # terms that a program takes at once, for each 4 warps
STRIP = 32  # adjacent lines that are finished before the next, so that they stay cached
SMALL_SLAB, LARGE_SLAB, MANY_SLABS = 2048, 16384, 256
SPARSE = (
    16  # with a line this many times as long as its index, most of it is left alone
)
# Few backends have atomics for narrow types, and a 16-bit sum stalls: 256 + 1 is 256
# in bf16. So these are summed in a wider copy.
WIDER = {
    **dict.fromkeys((torch.float16, torch.bfloat16), torch.float32),
    **dict.fromkeys((torch.bool, torch.uint8, torch.int8, torch.int16), torch.int32),
}


@triton.jit
def load_picks(index, index_k, start, K, L, live, BLOCK_K: tl.constexpr):
    """A tile's positions along the index, their entries, and which are valid."""
    k = start + tl.arange(0, BLOCK_K).to(tl.int64)[:, None]
    live = live & (k < K)
    picks = tl.load(index + k * index_k, live, 0, eviction_policy="evict_first")
    picks = picks.to(tl.int64)
    in_range = (picks >= 0) & (picks < L)
    tl.device_assert(in_range, "index out of bounds")
    return k, picks, live & in_range


@libentry()
@triton.jit(debug=True)  # which keeps the assert
def scatter_add_kernel(
    out,
    sums,
    src,
    index,
    L,
    K,
    N,
    parts,
    out_a,
    out_l,
    out_n,
    src_a,
    src_k,
    src_n,
    index_a,
    index_k,
    index_n,
    PHASES: tl.constexpr,
    IS_SPARSE: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """out[a, index[a, k, n], n] += src[a, k, n], for out of [A, L, N].

    Each of `parts` programs takes a share of a slab of BLOCK_N lines. PHASES has a bit
    for each of: copy out to sums, add to sums, and copy back. Both have out's strides.
    """
    slab, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    a = (slab // tl.cdiv(N, BLOCK_N)).to(tl.int64)
    n = (slab % tl.cdiv(N, BLOCK_N)).to(tl.int64) * BLOCK_N
    n += tl.arange(0, BLOCK_N)[None, :]
    lines = a * out_a + n * out_n
    index += a * index_a + n * index_n
    src += a * src_a + n * src_n
    for phase in tl.static_range(3):
        if PHASES >> phase & 1:
            if phase == 1 or IS_SPARSE:
                for step in range(part, tl.cdiv(K, BLOCK_K), parts):
                    start = tl.cast(step, tl.int64) * BLOCK_K
                    k, picks, live = load_picks(
                        index, index_k, start, K, L, n < N, BLOCK_K
                    )
                    places = lines + picks * out_l
                    if phase == 1:
                        terms = tl.load(
                            src + k * src_k, live, eviction_policy="evict_first"
                        )
                        terms = terms.to(sums.dtype.element_ty)
                        tl.atomic_add(sums + places, terms, live, sem="relaxed")
                    else:
                        copy(out + places, sums + places, live, phase == 2)
            else:
                for step in range(part, tl.cdiv(L, BLOCK_L), parts):
                    row = (
                        tl.cast(step, tl.int64) * BLOCK_L
                        + tl.arange(0, BLOCK_L)[:, None]
                    )
                    places = lines + row * out_l
                    copy(out + places, sums + places, (row < L) & (n < N), phase == 2)
            if PHASES >> (phase + 1):
                tl.debug_barrier()


@triton.jit
def copy(out, sums, live, BACK: tl.constexpr):
    if BACK:  # atomics go past the L1 cache
        totals = tl.load(sums, live, cache_modifier=".cg")
        tl.store(out, totals.to(out.dtype.element_ty), live)
    else:
        tl.store(sums, tl.load(out, live), live)


def ceil_pow2(size):
    return 1 << (size - 1).bit_length()


def as_lines(tensor, dim):
    """As [A, length, N], where `dim` is the middle axis."""
    if tensor.ndim > 3:
        return tensor.reshape(math.prod(tensor.shape[:dim]), tensor.size(dim), -1)
    return tensor[(None,) * (3 - tensor.ndim)].movedim(dim + 3 - tensor.ndim, 1)


def choose_blocks(out, index, src, has_phases):
    """Warps, the parts into which a slab is split, BLOCK_L, BLOCK_K and BLOCK_N."""
    (A, L, N), K = out.shape, index.size(1)
    strip = 1 if 1 in (index.stride(1), src.stride(1)) else STRIP
    block_n = min(ceil_pow2(N), max(strip, TILE // ceil_pow2(K)))
    if has_phases and A * L * N <= SMALL_SLAB * MANY_SLABS:
        block_n = min(block_n, max(1, SMALL_SLAB // 2 // ceil_pow2(max(K, L))))
    slab, slabs = max(K, L) * block_n, A * triton.cdiv(N, block_n)
    if has_phases and slab <= (LARGE_SLAB if slabs >= MANY_SLABS else SMALL_SLAB):
        # One program runs all phases on its slab, while that is in the cache.
        warps = min(max(ceil_pow2(slab) // TILE, 4), 16)
        block_k = max(min(ceil_pow2(slab), warps * TILE // 2), warps * 32) // block_n
        return warps, 1, min(ceil_pow2(L), warps * TILE // block_n), block_k, block_n
    block_k = TILE // block_n
    return 4, 0, 8 * block_k, block_k, block_n


def check(out, dim, index, src):
    if out.is_complex():
        raise NotImplementedError("scatter_add_(): complex data is not supported")
    if not -out.ndim <= dim < out.ndim:
        raise IndexError(f"Dimension out of range: {dim} of {out.ndim} dimensions")
    if not out.device == index.device == src.device:
        raise RuntimeError("scatter_add_(): Expected all tensors on one device")
    if index.numel() == 0:
        return
    if index.dtype not in (torch.int32, torch.int64):
        raise RuntimeError("scatter_add_(): Expected dtype int32 or int64 for index")
    if not out.ndim == index.ndim == src.ndim:
        raise RuntimeError("scatter_add_(): Index must have the rank of self and src")
    for axis, size in enumerate(index.shape):
        limit = size if axis == dim % out.ndim and out.size(axis) else out.size(axis)
        if size > min(limit, src.size(axis)):
            raise RuntimeError("scatter_add_(): Index is larger than self or src")
    is_expanded = any(n > 1 and not step for n, step in zip(out.shape, out.stride()))
    if is_expanded or out.data_ptr() in (index.data_ptr(), src.data_ptr()):
        raise RuntimeError("scatter_add_(): elements share a single memory location")


def add_lines(out, index, src):
    if index.size(1) * index.size(2) < TILE and index.size(0) > index.size(2):
        out, index, src = (item.transpose(0, 2) for item in (out, index, src))
    (A, L, N), K, sums = out.shape, index.size(1), out
    if out.dtype in WIDER:
        sums = out.new_empty_strided(out.shape, out.stride(), dtype=WIDER[out.dtype])
    warps, parts, *blocks = choose_blocks(out, index, src, sums is not out)
    is_sparse, strides = SPARSE * K <= L, (
        *out.stride(),
        *src.stride(),
        *index.stride(),
    )
    for phases in (2,) if sums is out else (7,) if parts else (1, 2, 4):
        by_index = phases == 2 or is_sparse
        split = parts or (
            triton.cdiv(K, blocks[1]) if by_index else triton.cdiv(L, blocks[0])
        )
        grid = (A * triton.cdiv(N, blocks[2]) * split,)
        with torch_device_fn.device(out.device):
            scatter_add_kernel[grid](
                out,
                sums,
                src,
                index,
                L,
                K,
                N,
                split,
                *strides,
                phases,
                is_sparse,
                *blocks,
                num_warps=warps,
            )


def scatter_add_(x, dim, index, src):
    """x[i, index[i, j, k], k] += src[i, j, k], for dim 1."""
    logger.debug("GEMS SCATTER_ADD_")
    if x.dtype not in (src.dtype, WIDER.get(src.dtype)):  # scatter_add may widen x
        raise RuntimeError("scatter_add_(): Expected self.dtype to equal src.dtype")
    out, index, src = (item if item.ndim else item[None] for item in (x, index, src))
    check(out, dim, index, src)
    if index.numel() == 0:
        return x
    dim %= out.ndim
    sizes = *index.shape[:dim], out.size(dim), *index.shape[dim + 1 :]
    out = out.as_strided(sizes, out.stride())
    src = src.as_strided(index.shape, src.stride())
    lines = as_lines(out, dim)
    add_lines(lines, as_lines(index, dim), as_lines(src, dim))
    if lines.data_ptr() != out.data_ptr():  # its axes could not be joined in place
        out.copy_(lines.view(sizes))
    return x
