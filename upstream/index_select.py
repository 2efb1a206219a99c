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

TILE_BYTES, ELEMENTS_TILE = 4096, 512
SMALL_TILE, FEW_ELEMENTS = 256, 1 << 18  # these leave most of the card idle


@libentry()
@triton.jit(debug=True)  # which keeps the assert
def index_select_kernel(
    out,
    inp,
    index,
    L,
    K,
    N,
    out_a,
    out_k,
    out_n,
    inp_a,
    inp_l,
    inp_n,
    index_k,
    VECTOR: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """out[a, k, n] = inp[a, index[k], n], for inp of [A, L, N].

    VECTOR divides N and all other strides of the data.
    """
    tile, column = tl.program_id(0) // tl.cdiv(N, BLOCK_N), tl.program_id(0) % tl.cdiv(
        N, BLOCK_N
    )
    a = (tile // tl.cdiv(K, BLOCK_K)).to(tl.int64)
    k = (tile % tl.cdiv(K, BLOCK_K)).to(tl.int64) * BLOCK_K + tl.arange(0, BLOCK_K)[
        :, None
    ]
    n = column.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    picks = tl.load(index + k * index_k, k < K, 0).to(tl.int64)
    in_range = (picks >= 0) & (picks < L)
    # Triton itself notices only multiples of 16.
    live = (k < K) & in_range & (n < N // VECTOR * VECTOR)
    inp += (a * (inp_a // VECTOR) + picks * (inp_l // VECTOR)) * VECTOR + n * inp_n
    out += (a * (out_a // VECTOR) + k * (out_k // VECTOR)) * VECTOR + n * out_n
    tl.store(out, tl.load(inp, live), live)
    tl.device_assert(in_range, "index out of bounds")


def ceil_pow2(size):
    return 1 << (size - 1).bit_length()


def select_rows(out, inp, index):
    if out.size(1) * out.size(2) < SMALL_TILE and out.size(0) > out.size(2):
        out, inp = out.transpose(0, 2), inp.transpose(0, 2)
    (A, K, N), vector = out.shape, 1
    if out.stride(2) == inp.stride(2) == 1:
        vector = math.gcd(16, N, *out.stride()[:2], *inp.stride()[:2])
    tile = TILE_BYTES // out.element_size() if vector > 1 else ELEMENTS_TILE
    tile = SMALL_TILE if out.numel() <= FEW_ELEMENTS else tile
    block_n = min(
        ceil_pow2(N), tile if out.stride(2) == 1 else max(tile // ceil_pow2(K), 1)
    )
    block_k = tile // block_n
    layout = inp.size(1), K, N, *out.stride(), *inp.stride(), index.stride(0)
    grid = (A * triton.cdiv(K, block_k) * triton.cdiv(N, block_n),)
    with torch_device_fn.device(out.device):
        index_select_kernel[grid](out, inp, index, *layout, vector, block_k, block_n)


def index_select(inp, dim, index):
    """out[i, j, k] = inp[i, index[j], k], for dim 1."""
    logger.debug("GEMS INDEX SELECT")
    table = inp if inp.ndim else inp[None]
    if not -table.ndim <= dim < table.ndim:
        raise IndexError(f"Dimension out of range: {dim} of {table.ndim} dimensions")
    if index.ndim > 1:
        raise IndexError("index_select(): Index is supposed to be a vector")
    if index.dtype not in (torch.int32, torch.int64):
        raise RuntimeError("index_select(): Expected dtype int32 or int64 for index")
    if index.device != inp.device:
        raise RuntimeError("index_select(): Expected all tensors on one device")
    dim, index = dim % table.ndim, index.view(-1)
    if (len(index) and not table.size(dim)) or (not inp.ndim and len(index) != 1):
        raise RuntimeError(f"index_select(): cannot pick from shape {list(inp.shape)}")
    out = inp.new_empty(*table.shape[:dim], len(index), *table.shape[dim + 1 :])
    if out.numel():
        both = (
            map(torch.view_as_real, (out, table)) if inp.is_complex() else (out, table)
        )
        before = math.prod(table.shape[:dim])
        select_rows(*[item.reshape(before, item.size(dim), -1) for item in both], index)
    return out if inp.ndim else out[0]
