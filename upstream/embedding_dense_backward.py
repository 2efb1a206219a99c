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

TILE, WIDEST_ROW = 1024, 128
# With this many terms for each row, a tile is taller, and finds more rows to combine.
CROWDED, WIDEST_CROWDED_ROW = 64, 32
SPARSE = 2  # with this many rows for each term, only those that it reaches are widened


@triton.jit
def add_equal_rows(out, terms, rows, live, in_width, row):
    """Adds the terms for `row` in one step, if they are many. Returns who is left."""
    is_equal = live & (rows == row)
    if tl.sum(is_equal.to(tl.int64)) * 4 >= rows.shape[0]:
        total = tl.sum(tl.where(is_equal, terms, 0), 0, keep_dims=True)
        tl.atomic_add(out + row, total, in_width, sem="relaxed")
        live = live & (rows != row)
    return live


@libentry()
@triton.jit(debug=True)  # which keeps the assert
def embedding_rows_kernel(
    out,
    src,
    indices,
    counts,
    padding_idx,
    L,
    K,
    N,
    src_k,
    src_n,
    ACTION: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """For a contiguous out of [L, N], and each row r = indices[k] but the padding:

    "add" is out[r] += src[k] / counts[r], and "combine" the same for rows that often
    repeat. "count" is out[r] += 1, "zero" is out[r] = 0, and "copy" is out[r] = src[r].
    No indices stand for every row. VECTOR divides N and src_k.
    """
    tile, column = tl.program_id(0) // tl.cdiv(N, BLOCK_N), tl.program_id(0) % tl.cdiv(
        N, BLOCK_N
    )
    k = tile.to(tl.int64) * BLOCK_K + tl.arange(0, BLOCK_K)[:, None]
    n = column.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    live, picks = k < K, k
    if indices is not None:
        picks = tl.load(indices + k, live, 0).to(tl.int64)
        live &= picks != padding_idx
        in_range = (picks >= 0) & (picks < L)
        tl.device_assert(in_range | ~live, "index out of bounds")
        live &= in_range
    # Triton itself notices only multiples of 16.
    rows, in_width = picks * (N // VECTOR) * VECTOR, n < N // VECTOR * VECTOR
    if ACTION == "count":
        tl.atomic_add(out + rows, 1, live, sem="relaxed")
    elif ACTION == "zero":
        tl.store(out + rows + n, 0, live & in_width)
    elif ACTION == "copy":
        tl.store(
            out + rows + n, tl.load(src + rows + n, live & in_width), live & in_width
        )
    else:
        src += k * (src_k // VECTOR) * VECTOR + n * src_n
        terms = tl.load(src, live & in_width, 0, eviction_policy="evict_first")
        terms = terms.to(out.dtype.element_ty)
        if counts is not None:
            terms /= tl.load(counts + picks, live, 1)
        if ACTION == "combine":  # both ends of a sorted run, or both rows of a table
            live = add_equal_rows(out + n, terms, rows, live, in_width, tl.min(rows))
            live = add_equal_rows(out + n, terms, rows, live, in_width, tl.max(rows))
        tl.atomic_add(out + rows + n, terms, live & in_width, sem="relaxed")


def launch(action, out, src, indices, padding_idx, counts=None):
    (L, N), K = out.shape, len(out if indices is None else indices)
    is_crowded = action == "combine" and CROWDED * L <= K
    block_n = min(
        1 << (N - 1).bit_length(), WIDEST_CROWDED_ROW if is_crowded else WIDEST_ROW
    )
    block_k, vector = TILE // block_n, math.gcd(8, N, src.stride(0))
    grid = (triton.cdiv(K, block_k) * triton.cdiv(N, block_n),)
    layout = padding_idx, L, K, N, *src.stride()
    with torch_device_fn.device(out.device):
        embedding_rows_kernel[grid](
            out, src, indices, counts, *layout, action, vector, block_k, block_n
        )


def embedding_dense_backward(
    grad_output, indices, num_weights, padding_idx, scale_grad_by_freq
):
    """Zeros of [num_weights, width], with out[indices[j]] += grad_output[j]."""
    logger.debug("GEMS: embedding_dense_backward")
    if indices.dtype not in (torch.int32, torch.int64):
        raise RuntimeError("embedding_backward(): Expected int32 or int64 indices")
    if indices.device != grad_output.device:
        raise RuntimeError("embedding_backward(): Expected all tensors on one device")
    if not grad_output.is_floating_point():
        raise NotImplementedError(f"embedding_backward() of {grad_output.dtype} data")
    shape = num_weights, grad_output.size(-1)
    grad = grad_output.reshape(indices.numel(), shape[1])
    if grad.numel() == 0:
        return grad.new_zeros(shape)
    picks, counts = (indices.contiguous().view(-1), padding_idx), None
    if scale_grad_by_freq:
        counts = grad.new_zeros(num_weights, 1, dtype=torch.int32)
        launch("count", counts, counts, *picks)
    # A 16-bit sum stalls: 256 + 1 is 256 in bf16.
    wide = torch.promote_types(grad.dtype, torch.float32)
    is_sparse = wide != grad.dtype and SPARSE * len(grad) < num_weights
    sums = (grad.new_empty if is_sparse else grad.new_zeros)(shape, dtype=wide)
    if is_sparse:
        launch("zero", sums, sums, *picks)
    launch(
        "combine" if 2 * num_weights <= len(grad) else "add", sums, grad, *picks, counts
    )
    if wide == grad.dtype:
        return sums
    out = (grad.new_zeros if is_sparse else grad.new_empty)(shape)
    launch("copy", out, sums, picks[0] if is_sparse else None, padding_idx)
    return out
