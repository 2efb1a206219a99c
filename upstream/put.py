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

import torch
import triton
import triton.language as tl

from flag_gems.runtime import torch_device_fn
from flag_gems.utils import libentry

logger = logging.getLogger(__name__)

TILE, COPY_TILE = 128, 2048
# Scattered writes are several times faster in the L2 cache. So a destination of some
# times this size is written one window after another, for which the index is reread.
WINDOW_BYTES, MOST_WINDOWS = 22 << 20, 12
SPARSE = 16  # with this many elements for each index, most of them are left alone
# Few backends have atomics for narrow types, and a 16-bit sum stalls: 256 + 1 is 256
# in bf16. So these are summed in a wider copy.
WIDER = {
    **dict.fromkeys((torch.float16, torch.bfloat16), torch.float32),
    **dict.fromkeys((torch.bool, torch.uint8, torch.int8, torch.int16), torch.int32),
}


@libentry()
@triton.jit(debug=True)  # which keeps the assert
def put_kernel(
    out, src, index, L, K, window, ACTION: tl.constexpr, BLOCK: tl.constexpr
):
    """For an out of L elements and p = index[k], which counts from the end if negative:

    "set" is out[p] = src[k], "add" is out[p] += src[k], and "copy" is out[p] = src[p].
    The grid's second axis picks the window of out that is written.
    """
    k = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    picks = tl.load(index + k, k < K, 0, eviction_policy="evict_first")
    picks = tl.where(picks < 0, picks + L, picks)
    start = tl.program_id(1).to(tl.int64) * window
    live = (k < K) & (picks >= start) & (picks < tl.minimum(start + window, L))
    if ACTION == "copy":
        tl.store(out + picks, tl.load(src + picks, live).to(out.dtype.element_ty), live)
    else:
        values = tl.load(src + k, k < K, eviction_policy="evict_first")
        values = values.to(out.dtype.element_ty)
        if ACTION == "add":
            tl.atomic_add(out + picks, values, live, sem="relaxed")
        else:
            tl.store(out + picks, values, live)
    tl.device_assert((picks >= 0) & (picks < L), "put_(): index out of range")


@libentry()
@triton.jit
def put_convert_kernel(out, src, L, BLOCK: tl.constexpr):
    """out[:L] = src[:L]."""
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(src + places, places < L)
    tl.store(out + places, values.to(out.dtype.element_ty), places < L)


def launch(action, out, src, index):
    L, K = out.numel(), index.numel()
    windows = triton.cdiv(L * out.element_size(), WINDOW_BYTES)
    windows = windows if windows <= MOST_WINDOWS and L <= 2 * K else 1
    tile = TILE if windows == 1 else 8 * TILE
    with torch_device_fn.device(out.device):
        put_kernel[(triton.cdiv(K, tile), windows)](
            out, src, index, L, K, triton.cdiv(L, windows), action, tile
        )


def convert(out, src):
    with torch_device_fn.device(out.device):
        put_convert_kernel[(triton.cdiv(out.numel(), COPY_TILE),)](
            out, src, out.numel(), COPY_TILE
        )


def update(out, inp, index, source, accumulate):
    """Writes the result to `out`, which may be `inp`. Both are contiguous."""
    index, source = index.contiguous(), source.contiguous()
    if accumulate and inp.dtype in WIDER:
        sums = inp.new_empty(inp.shape, dtype=WIDER[inp.dtype])
        is_sparse = out is inp and SPARSE * index.numel() <= inp.numel()
        launch("copy", sums, inp, index) if is_sparse else convert(sums, inp)
        launch("add", sums, source, index)
        launch("copy", out, sums, index) if is_sparse else convert(out, sums)
        return
    if out is not inp:
        convert(out, inp)
    launch("add" if accumulate else "set", out, source, index)


def check(inp, index, source):
    if inp.is_complex():
        raise NotImplementedError("put_(): complex data is not supported")
    if index.dtype != torch.int64:
        raise RuntimeError(f"put_(): Expected a long index, but got {index.dtype}")
    if inp.dtype != source.dtype or not inp.device == index.device == source.device:
        raise RuntimeError("put_(): Expected one device, and one dtype of data")
    if index.numel() != source.numel():
        raise IndexError("put_(): Expected as many elements in source as in index")
    if index.numel() and not inp.numel():
        raise IndexError("put_(): Tried to put elements into an empty tensor")


def put_(inp, index, source, accumulate=False):
    """inp.flatten()[index] = source, in place. `accumulate` makes that +=."""
    logger.debug("GEMS PUT_")
    check(inp, index, source)
    if index.numel() == 0:
        return inp
    is_expanded = any(n > 1 and not step for n, step in zip(inp.shape, inp.stride()))
    if is_expanded or inp.data_ptr() in (index.data_ptr(), source.data_ptr()):
        raise RuntimeError("put_(): elements share a single memory location")
    flat = inp.contiguous()
    update(flat, flat, index, source, accumulate)
    return inp if flat is inp else inp.copy_(flat)


def put(inp, index, source, accumulate=False):
    """A copy of inp with out.flatten()[index] = source. `accumulate` makes that +=."""
    logger.debug("GEMS PUT")
    check(inp, index, source)
    is_sparse = SPARSE * index.numel() <= inp.numel()
    if is_sparse or not inp.is_contiguous():
        return put_(inp.clone(), index, source, accumulate)
    out = torch.empty_like(inp)
    update(out, inp, index, source, accumulate)
    return out
