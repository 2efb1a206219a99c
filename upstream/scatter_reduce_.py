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
# Few backends have atomics for narrow types, and a 16-bit sum stalls.
WIDER = {
    **dict.fromkeys((torch.float16, torch.bfloat16), torch.float32),
    **dict.fromkeys((torch.bool, torch.uint8, torch.int8, torch.int16), torch.int32),
}


@triton.jit
def combine(places, terms, live, REDUCE: tl.constexpr):
    bits = terms.to(
        tl.int32 if terms.dtype.primitive_bitwidth == 32 else tl.int64, bitcast=True
    )
    signed = places.to(tl.pointer_type(bits.dtype))
    if REDUCE == "sum" or REDUCE == "mean":
        tl.atomic_add(places, terms, live, sem="relaxed")
    elif REDUCE == "prod":
        old = tl.load(signed, volatile=True)
        while tl.max(live.to(tl.int32)) > 0:
            new = (old.to(terms.dtype, bitcast=True) * terms).to(
                old.dtype, bitcast=True
            )
            found = tl.atomic_cas(signed, old, tl.where(live, new, old), sem="relaxed")
            live, old = live & (found != old), found
    else:
        old = tl.load(places, live, cache_modifier=".cg")
        is_beaten = terms <= old if REDUCE == "amax" else terms >= old
        live = live & (old == old) & ~is_beaten
        if terms.dtype.is_floating():
            # A float's bits order it, the other way round if it is negative. A NaN
            # gets the bits that win.
            largest = ~(tl.full([], 1, bits.dtype) << (bits.dtype.int_bitwidth - 1))
            bits = tl.where(terms == terms, bits, largest if REDUCE == "amax" else -1)
            unsigned = bits.to(tl.uint32 if bits.dtype == tl.int32 else tl.uint64)
            turned = places.to(tl.pointer_type(unsigned.dtype))
            if REDUCE == "amax":
                tl.atomic_min(turned, unsigned, live & (bits < 0), sem="relaxed")
            else:
                tl.atomic_max(turned, unsigned, live & (bits < 0), sem="relaxed")
            live = live & (bits >= 0)
        if REDUCE == "amax":
            tl.atomic_max(signed, bits, live, sem="relaxed")
        else:
            tl.atomic_min(signed, bits, live, sem="relaxed")


@triton.jit
def move(out, work, counts, places, live, BACK: tl.constexpr, OWN: tl.constexpr):
    if BACK:  # atomics go past the L1 cache
        result = tl.load(work + places, live, cache_modifier=".cg")
        if counts is not None:
            count = tl.load(counts + places, live, 0, cache_modifier=".cg")
            count = tl.maximum(count + OWN, 1)
            if result.dtype.is_floating():
                result /= count
            else:  # rounded down
                result = result // count - (result % count < 0).to(result.dtype)
        tl.store(out + places, result.to(out.dtype.element_ty), live)
    else:
        tl.store(work + places, tl.load(out + places, live), live)
        if counts is not None:
            tl.store(counts + places, 0, live)


@libentry()
@triton.jit(debug=True)  # which keeps the assert
def scatter_reduce_kernel(
    out,
    work,
    counts,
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
    REDUCE: tl.constexpr,
    OWN: tl.constexpr,
    IS_SPARSE: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Reduces src[a, k, n] into out[a, index[a, k, n], n], for out of [A, L, N].

    Each of `parts` programs takes a share of a slab of BLOCK_N lines. PHASES has a bit
    for each of: copy out to work, drop the values there, reduce, and copy back.
    """
    slab, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    a = (slab // tl.cdiv(N, BLOCK_N)).to(tl.int64)
    n = (slab % tl.cdiv(N, BLOCK_N)).to(tl.int64) * BLOCK_N
    n += tl.arange(0, BLOCK_N)[None, :]
    lines = a * out_a + n * out_n
    index += a * index_a + n * index_n
    src += a * src_a + n * src_n
    for phase in tl.static_range(4):
        if PHASES >> phase & 1:
            if phase == 1 or phase == 2 or IS_SPARSE:
                for step in range(part, tl.cdiv(K, BLOCK_K), parts):
                    k = tl.cast(step, tl.int64) * BLOCK_K
                    k += tl.arange(0, BLOCK_K)[:, None]
                    live = (k < K) & (n < N)
                    picks = tl.load(index + k * index_k, live, 0).to(tl.int64)
                    valid = (picks >= 0) & (picks < L)
                    tl.device_assert(valid, "index out of bounds")
                    places, live = lines + picks * out_l, live & valid
                    if REDUCE == "prod":  # a swap takes no mask
                        places = tl.where(live, places, 0)
                    terms = tl.load(src + k * src_k, live).to(work.dtype.element_ty)
                    if phase == 1:  # for an extreme, any of its terms will do
                        if REDUCE != "amax" and REDUCE != "amin":
                            terms = 1 if REDUCE == "prod" else 0
                        tl.store(work + places, terms, live)
                    elif phase == 2:
                        combine(work + places, terms, live, REDUCE)
                        if counts is not None:
                            tl.atomic_add(counts + places, 1, live, sem="relaxed")
                    else:
                        move(out, work, counts, places, live, phase == 3, OWN)
            else:
                for step in range(part, tl.cdiv(L, BLOCK_L), parts):
                    row = tl.cast(step, tl.int64) * BLOCK_L
                    row += tl.arange(0, BLOCK_L)[:, None]
                    places, live = lines + row * out_l, (row < L) & (n < N)
                    move(out, work, counts, places, live, phase == 3, OWN)
            if PHASES >> (phase + 1):
                tl.debug_barrier()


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
        raise NotImplementedError("scatter_reduce_(): complex data is not supported")
    if not -out.ndim <= dim < out.ndim:
        raise IndexError(f"Dimension out of range: {dim} of {out.ndim} dimensions")
    if not out.device == index.device == src.device:
        raise RuntimeError("scatter_reduce_(): Expected all tensors on one device")
    if index.numel() == 0:
        return
    if index.dtype not in (torch.int32, torch.int64):
        raise RuntimeError("scatter_reduce_(): Expected dtype int32 or int64 for index")
    if not out.ndim == index.ndim == src.ndim:
        raise RuntimeError(
            "scatter_reduce_(): Index must have the rank of self and src"
        )
    for axis, size in enumerate(index.shape):
        limit = size if axis == dim % out.ndim and out.size(axis) else out.size(axis)
        if size > min(limit, src.size(axis)):
            raise RuntimeError("scatter_reduce_(): Index is larger than self or src")
    is_expanded = any(n > 1 and not step for n, step in zip(out.shape, out.stride()))
    if is_expanded or out.data_ptr() in (index.data_ptr(), src.data_ptr()):
        raise RuntimeError("scatter_reduce_(): elements share a single memory location")


def reduce_lines(out, index, src, reduce, include_self):
    if index.size(1) * index.size(2) < TILE and index.size(0) > index.size(2):
        out, index, src = (item.transpose(0, 2) for item in (out, index, src))
    (A, L, N), K, layout = out.shape, index.size(1), (out.shape, out.stride())
    work, counts, needed = out, None, (4,) if include_self else (2, 4)
    if out.dtype in WIDER or reduce == "mean":
        work = out.new_empty_strided(*layout, dtype=WIDER.get(out.dtype))
        needed = 1, *needed, 8
    if reduce == "mean":
        counts = out.new_empty_strided(*layout, dtype=torch.int32)
    warps, parts, *blocks = choose_blocks(out, index, src, len(needed) > 1)
    is_sparse, strides = SPARSE * K <= L, (
        *out.stride(),
        *src.stride(),
        *index.stride(),
    )
    for phases in (sum(needed),) if parts else needed:
        by_index = phases in (2, 4) or is_sparse
        split = parts or (
            triton.cdiv(K, blocks[1]) if by_index else triton.cdiv(L, blocks[0])
        )
        grid = (A * triton.cdiv(N, blocks[2]) * split,)
        options = phases, reduce, int(include_self), is_sparse, *blocks
        with torch_device_fn.device(out.device):
            scatter_reduce_kernel[grid](
                out,
                work,
                counts,
                src,
                index,
                L,
                K,
                N,
                split,
                *strides,
                *options,
                num_warps=warps,
            )


def scatter_reduce_(inp, dim, index, src, reduce, *, include_self=True):
    """inp[i, r, k] reduces every src[i, j, k] whose index[i, j, k] is r, for dim 1."""
    logger.debug("GEMS SCATTER_REDUCE_TWO_")
    reduce = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    if reduce not in ("sum", "prod", "mean", "amax", "amin"):
        raise RuntimeError(f"reduce must be sum, prod, mean, amax or amin: {reduce}")
    if inp.dtype != src.dtype:
        raise RuntimeError("scatter_reduce_(): Expected self.dtype to equal src.dtype")
    out, index, src = (item if item.ndim else item[None] for item in (inp, index, src))
    check(out, dim, index, src)
    if index.numel() == 0:
        return inp
    dim %= out.ndim
    sizes = *index.shape[:dim], out.size(dim), *index.shape[dim + 1 :]
    out = out.as_strided(sizes, out.stride())
    src = src.as_strided(index.shape, src.stride())
    lines = as_lines(out, dim)
    reduce_lines(lines, as_lines(index, dim), as_lines(src, dim), reduce, include_self)
    if lines.data_ptr() != out.data_ptr():  # its axes could not be joined in place
        out.copy_(lines.view(sizes))
    return inp
