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
# Few backends have atomics for narrow types, and a 16-bit sum stalls: 256 + 1 is 256
# in bf16. So these are summed in a wider copy.
WIDER = {
    **dict.fromkeys((torch.float16, torch.bfloat16), torch.float32),
    **dict.fromkeys((torch.bool, torch.uint8, torch.int8, torch.int16), torch.int32),
}


@libentry()
@triton.jit(debug=True)  # which keeps the assert
def gather_backward_kernel(
    out,
    sums,
    src,
    index,
    L,
    N,
    P,
    K,
    Q,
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
    BLOCK_L: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """out[a, index[a, k, n], n] += src[a, k, n], from zeros of [A, L, N].

    The index is [P, K, Q]. Each of `parts` programs takes a share of a slab of BLOCK_N
    lines. PHASES has a bit for each of: zero sums, add to them, and copy them to out.
    """
    slab, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    a = (slab // tl.cdiv(N, BLOCK_N)).to(tl.int64)
    n = (slab % tl.cdiv(N, BLOCK_N)).to(tl.int64) * BLOCK_N
    n += tl.arange(0, BLOCK_N)[None, :]
    out += a * out_a + n * out_n
    sums += a * out_a + n * out_n
    index += a * index_a + n * index_n
    src += a * src_a + n * src_n
    if PHASES & 1:
        for step in range(part, tl.cdiv(L, BLOCK_L), parts):
            row = tl.cast(step, tl.int64) * BLOCK_L + tl.arange(0, BLOCK_L)[:, None]
            tl.store(sums + row * out_l, 0, (row < L) & (n < N))
        tl.debug_barrier()
    if PHASES & 2:
        for step in range(part, tl.where(a < P, tl.cdiv(K, BLOCK_K), 0), parts):
            k = tl.cast(step, tl.int64) * BLOCK_K + tl.arange(0, BLOCK_K)[:, None]
            live = (k < K) & (n < Q)
            picks = tl.load(index + k * index_k, live, 0, eviction_policy="evict_first")
            terms = tl.load(src + k * src_k, live, eviction_policy="evict_first")
            picks, terms = picks.to(tl.int64), terms.to(sums.dtype.element_ty)
            in_range = (picks >= 0) & (picks < L)
            tl.atomic_add(sums + picks * out_l, terms, live & in_range, sem="relaxed")
            tl.device_assert(in_range, "index out of bounds")
    if PHASES & 4:
        tl.debug_barrier()
        for step in range(part, tl.cdiv(L, BLOCK_L), parts):
            row = tl.cast(step, tl.int64) * BLOCK_L + tl.arange(0, BLOCK_L)[:, None]
            inside = (row < L) & (n < N)
            # Atomics go past the L1 cache.
            totals = tl.load(sums + row * out_l, inside, cache_modifier=".cg")
            tl.store(out + row * out_l, totals.to(out.dtype.element_ty), inside)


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
        raise NotImplementedError("gather_backward(): complex data is not supported")
    if not -out.ndim <= dim < out.ndim:
        raise IndexError(f"Dimension out of range: {dim} of {out.ndim} dimensions")
    if not out.device == index.device == src.device:
        raise RuntimeError("gather_backward(): Expected all tensors on one device")
    if index.numel() == 0:
        return
    if index.dtype not in (torch.int32, torch.int64):
        raise RuntimeError("gather_backward(): Expected dtype int32 or int64 for index")
    if not out.ndim == index.ndim == src.ndim:
        raise RuntimeError(
            "gather_backward(): Index must have the rank of self and src"
        )
    for axis, size in enumerate(index.shape):
        limit = size if axis == dim % out.ndim and out.size(axis) else out.size(axis)
        if size > min(limit, src.size(axis)):
            raise RuntimeError("gather_backward(): Index is larger than self or src")


def sum_lines(out, index, src):
    if index.size(1) * index.size(2) < TILE and index.size(0) > index.size(2):
        out, index, src = (item.transpose(0, 2) for item in (out, index, src))
    (A, L, N), K, sums = out.shape, index.size(1), out
    if out.dtype in WIDER:
        sums = out.new_empty_strided(out.shape, out.stride(), dtype=WIDER[out.dtype])
    warps, parts, *blocks = choose_blocks(out, index, src, True)
    strides = *out.stride(), *src.stride(), *index.stride()
    needed = (1, 2) if sums is out else (1, 2, 4)
    for phases in (sum(needed),) if parts else needed:
        split = parts or (
            triton.cdiv(K, blocks[1]) if phases == 2 else triton.cdiv(L, blocks[0])
        )
        grid = (A * triton.cdiv(N, blocks[2]) * split,)
        with torch_device_fn.device(out.device):
            gather_backward_kernel[grid](
                out,
                sums,
                src,
                index,
                L,
                N,
                *index.shape,
                split,
                *strides,
                phases,
                *blocks,
                num_warps=warps,
            )


def gather_backward(grad, self, dim, index, sparse_grad):
    """Zeros of the shape of self, with out[i, index[i, j, k], k] += grad[i, j, k]."""
    logger.debug("GEMS GATHER BACKWARD")
    if grad.requires_grad and torch.is_grad_enabled():  # a second derivative needs it
        return grad.new_zeros(self.shape).scatter_add(dim, index, grad)
    result = grad.new_empty(self.shape)
    out, index, src = (
        item if item.ndim else item[None] for item in (result, index, grad)
    )
    check(out, dim, index, src)
    if index.numel() == 0:
        return result.zero_()
    dim %= out.ndim
    sizes = *index.shape[:dim], out.size(dim), *index.shape[dim + 1 :]
    if out.ndim > 3 and sizes != out.shape:  # then their axes do not join alike
        out = grad.new_empty(sizes)
    src = src.as_strided(index.shape, src.stride())
    sum_lines(*[as_lines(item, dim) for item in (out, index, src)])
    if out.numel() != result.numel():
        result.zero_().as_strided(sizes, result.stride()).copy_(out)
    return result
