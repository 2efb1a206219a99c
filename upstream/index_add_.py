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
from torch.utils.weak import WeakIdKeyDictionary

from flag_gems.runtime import torch_device_fn
from flag_gems.utils import libentry

logger = logging.getLogger(__name__)

ELEMENTS_TILE, ROWS_TILE, WIDEST_ROW, SURVEY_TILE = 256, 1024, 256, 1024
MOST_ROUNDINGS = 8  # that one element of a 16-bit sum may take
# Few backends have atomics for narrow types, and a 16-bit sum stalls: 256 + 1 is 256
# in bf16. So these are summed in a wider copy.
WIDER = {
    **dict.fromkeys((torch.float16, torch.bfloat16), torch.float32),
    **dict.fromkeys((torch.bool, torch.uint8, torch.int8, torch.int16), torch.int32),
}
HAS_BF16_ATOMICS = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 4)
HALVES = (torch.float16, torch.bfloat16) if HAS_BF16_ATOMICS else (torch.float16,)

# What the latest survey of each index found. Kernels check the bounds all the same,
# since a write through `.data` leaves the version as it was.
surveys = WeakIdKeyDictionary()


@libentry()
@triton.jit
def survey_kernel(
    found, counts, index, K, L, index_k, MOST: tl.constexpr, BLOCK: tl.constexpr
):
    """Sets found[0] for an entry outside [0, L), and found[1] for a frequent one."""
    k = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    picks = tl.load(index + k * index_k, k < K, 0)
    in_range = (picks >= 0) & (picks < L)
    tl.store(found, 1, tl.min(in_range.to(tl.int32)) == 0)
    if counts is not None:
        live = (k < K) & in_range
        earlier = tl.atomic_add(counts + picks, 1, live, sem="relaxed")
        tl.store(found + 1, 1, tl.max(tl.where(live, earlier, 0)) >= MOST)


@libentry()
@triton.jit(debug=True)  # which keeps the assert
def index_add_kernel(
    out,
    src,
    index,
    alpha,
    L,
    K,
    N,
    out_a,
    out_l,
    out_n,
    src_a,
    src_k,
    src_n,
    index_k,
    COPY: tl.constexpr,
    PAIRS: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """out[a, index[k], n] += alpha * src[a, k, n], for out of [A, L, N].

    With COPY, those elements are copied from a src of the same strides, and no index
    stands for every row. VECTOR divides N and the strides of a, k and the index.
    """
    tile, column = tl.program_id(0) // tl.cdiv(N, BLOCK_N), tl.program_id(0) % tl.cdiv(
        N, BLOCK_N
    )
    a = (tile // tl.cdiv(K, BLOCK_K)).to(tl.int64)
    k = (tile % tl.cdiv(K, BLOCK_K)).to(tl.int64) * BLOCK_K + tl.arange(0, BLOCK_K)[
        :, None
    ]
    n = column.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    live, picks = k < K, k
    if index is not None:
        picks = tl.load(index + k * index_k, live, 0).to(tl.int64)
        in_range = (picks >= 0) & (picks < L)
        tl.device_assert(in_range, "0 <= index < self.size(dim)")
        live &= in_range
    # Triton itself notices only multiples of 16.
    live = live & (n < N // VECTOR * VECTOR)
    places = (a * (out_a // VECTOR) + picks * (out_l // VECTOR)) * VECTOR + n * out_n
    if COPY:
        tl.store(
            out + places, tl.load(src + places, live).to(out.dtype.element_ty), live
        )
    else:
        src += (a * (src_a // VECTOR) + k * (src_k // VECTOR)) * VECTOR + n * src_n
        terms = tl.load(src, live, eviction_policy="evict_first")
        if alpha is not None:
            terms = terms.to(alpha.dtype.element_ty) * tl.load(alpha)
        terms = terms.to(out.dtype.element_ty)
        if PAIRS:  # a lone 16-bit add is a swap loop, so its neighbour gets -0.0
            half = tl.arange(0, 2)[None, None, :]
            bits = terms.to(tl.int16, bitcast=True)[:, :, None]
            bits = tl.where((places & 1)[:, :, None] == half, bits, -0x8000)
            terms = bits.to(tl.int16).to(terms.dtype, bitcast=True)
            places, live = (places >> 1)[:, :, None] * 2 + half, live[:, :, None]
        tl.atomic_add(out + places, terms, live, sem="relaxed")


def ceil_pow2(size):
    return 1 << (size - 1).bit_length()


def may_stall(index, bound, dtype):
    """Whether `dtype` cannot take the sums as they come. Asserts that index < bound.

    The host waits for that once for each index tensor, and again after a write to it.
    """
    if getattr(torch_device_fn, "is_current_stream_capturing", bool)():
        return dtype in WIDER
    state = not index.is_inference() and (index._version, bound, dtype)
    known, is_crowded = surveys.get(index, (None, False))
    if not state or known != state:
        length, counts_repeats = index.numel(), dtype in HALVES
        found = index.new_zeros(2 + bound * counts_repeats, dtype=torch.int32)
        counts, step = found[2:] if counts_repeats and bound else None, index.view(
            -1
        ).stride(0)
        with torch_device_fn.device(index.device):
            survey_kernel[(triton.cdiv(length, SURVEY_TILE),)](
                found, counts, index, length, bound, step, MOST_ROUNDINGS, SURVEY_TILE
            )
        is_outside, is_crowded = found[:2].tolist()
        assert not is_outside, "0 <= index < self.size(dim)"
        surveys[index] = state, is_crowded
    return is_crowded if dtype in HALVES else dtype in WIDER


def launch(out, src, index, alpha=None, copy=False):
    (A, L, N), K = out.shape, out.size(1) if index is None else len(index)
    vector = 1
    if out.stride(2) == src.stride(2) == 1:
        vector = math.gcd(8, N, *out.stride()[:2], *src.stride()[:2])
    tile = ROWS_TILE if vector > 1 else ELEMENTS_TILE
    width = WIDEST_ROW if src.stride(1) != 1 else 1
    block_n = min(ceil_pow2(N), max(width, tile // ceil_pow2(K)))
    block_k = tile // block_n
    is_aligned = (out.data_ptr() | src.data_ptr()) % 16 == 0
    has_pairs = out.numel() % 2 == out.data_ptr() % 16 == 0 and is_dense(out)
    pairs = out.dtype in HALVES and has_pairs and not (vector > 1 and is_aligned)
    layout = (
        L,
        K,
        N,
        *out.stride(),
        *src.stride(),
        0 if index is None else index.stride(0),
    )
    grid = (A * triton.cdiv(K, block_k) * triton.cdiv(N, block_n),)
    with torch_device_fn.device(out.device):
        index_add_kernel[grid](
            out, src, index, alpha, *layout, copy, pairs, vector, block_k, block_n
        )


def is_dense(tensor):
    return tensor.is_contiguous() or tensor.transpose(0, 2).is_contiguous()


def check(out, dim, index, src):
    if out.is_complex():
        raise NotImplementedError("index_add_(): complex data is not supported")
    if not -out.ndim <= dim < out.ndim:
        raise IndexError(f"Dimension out of range: {dim} of {out.ndim} dimensions")
    if index.ndim > 1:
        raise IndexError("index_add_(): Index is supposed to be a vector")
    if index.dtype not in (torch.int32, torch.int64):
        raise RuntimeError("index_add_(): Expected dtype int32 or int64 for index")
    if out.dtype != src.dtype or not out.device == index.device == src.device:
        raise RuntimeError("index_add_(): Expected one device, and one dtype of data")
    sizes = list(out.shape)
    sizes[dim] = index.numel()
    if list(src.shape) != sizes:
        raise RuntimeError(f"index_add_(): Expected a source of shape {sizes}")
    is_expanded = any(n > 1 and not step for n, step in zip(out.shape, out.stride()))
    if src.numel() and (is_expanded or out.data_ptr() == src.data_ptr()):
        raise RuntimeError("index_add_(): elements share a single memory location")


def index_add_(inp, dim, index, src, alpha=1):
    """inp[i, index[j], k] += alpha * src[i, j, k], for dim 1."""
    logger.debug("GEMS INDEX ADD_")
    whole, src = (item if item.ndim else item[None] for item in (inp, src))
    check(whole, dim, index, src)
    if src.numel() == 0:
        return inp
    dim %= whole.ndim
    widens, index = may_stall(index, whole.size(dim), inp.dtype), index.view(-1)
    before = math.prod(whole.shape[:dim])
    lines = whole.reshape(before, whole.size(dim), -1)
    out, src = lines, src.reshape(before, len(index), -1)
    if len(index) * src.size(2) < ELEMENTS_TILE and before > src.size(2):
        out, src = out.transpose(0, 2), src.transpose(0, 2)
    wide = WIDER.get(inp.dtype, inp.dtype)
    factor = None if alpha == 1 else inp.new_full((), alpha, dtype=wide)
    if widens:
        sums = out.new_empty_strided(out.shape, out.stride(), dtype=wide)
        rows = index if 4 * len(index) < out.size(1) else None
        launch(sums, out, rows, copy=True)
        launch(sums, src, index, factor)
        launch(out, sums, rows, copy=True)
    else:
        launch(out, src, index, factor)
    if lines.data_ptr() != inp.data_ptr():  # its axes could not be joined in place
        whole.copy_(lines.view(whole.shape))
    return inp
