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

SUM, MEAN, MAX = range(3)
THREAD_BYTES = 16
STEPS = tl.constexpr(4)  # rows of each bag that are in flight at once


@libentry()
@triton.jit(debug=True)  # which keeps the asserts
def embedding_bag_kernel(
    out,
    offset2bag,
    bag_size,
    max_indices,
    weight,
    indices,
    offsets,
    scales,
    padding_idx,
    rows,
    width,
    bags,
    starts,
    length,
    weight_row,
    weight_column,
    MODE: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK_BAGS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
):
    """out[b] reduces scales[i] * weight[indices[i]], for i in offsets[b : b + 2].

    weight is [rows, width]. There are `starts` offsets, and without one after it the
    last bag ends at `length`. VECTOR divides width and weight_row.
    """
    tile, part = tl.program_id(0) // tl.cdiv(width, BLOCK_WIDTH), tl.program_id(
        0
    ) % tl.cdiv(width, BLOCK_WIDTH)
    bag = tile.to(tl.int64) * BLOCK_BAGS + tl.arange(0, BLOCK_BAGS)[:, None]
    column = part.to(tl.int64) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :]
    first = tl.load(offsets + bag, bag < bags, length).to(tl.int64)
    # As in PyTorch on a GPU, the first bag starts at 0 and the last takes the rest.
    first = tl.where(bag == 0, 0, first)
    end = tl.load(offsets + bag + 1, bag + 1 < bags, length).to(tl.int64)
    is_sound = (first >= 0) & (first <= end) & (end <= length)
    size = tl.where(is_sound, end - first, 0)
    # Triton itself notices only multiples of 16.
    in_width = column < width // VECTOR * VECTOR
    WIDE: tl.constexpr = (
        tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32
    )
    total = tl.zeros([BLOCK_BAGS, BLOCK_WIDTH], WIDE)
    winner = tl.full([BLOCK_BAGS, BLOCK_WIDTH], -1, indices.dtype.element_ty)
    count = tl.zeros([BLOCK_BAGS, 1], tl.int64)
    for start in range(0, tl.max(size), STEPS):
        for step in tl.static_range(STEPS):
            place, live = first + start + step, start + step < size
            row = tl.load(indices + place, live, 0)
            in_range = (row >= 0) & (row < rows)
            is_sound &= in_range | ~live
            live &= in_range & (row != padding_idx)
            source = weight + row.to(tl.int64) * (weight_row // VECTOR) * VECTOR
            item = tl.load(source + column * weight_column, live & in_width, 0).to(WIDE)
            if MODE == 2:
                wins = live & ((count == 0) | (item > total))
                total, winner = tl.where(wins, item, total), tl.where(wins, row, winner)
            elif scales is not None:
                total += item * tl.load(scales + place, live, 0).to(WIDE)
            else:
                total += item
            count += live.to(tl.int64)
    if MODE == 1:
        total /= tl.maximum(count, 1).to(WIDE)
    places, live = bag * (width // VECTOR) * VECTOR + column, (bag < bags) & in_width
    tl.store(out + places, total, live)
    if MODE == 2:
        tl.store(max_indices + places, winner, live)
    if part == 0:
        tl.store(bag_size + bag, count, bag < starts)
        lane = tl.arange(0, BLOCK_WIDTH)[None, :]
        for start in range(0, tl.max(size), BLOCK_WIDTH):
            tl.store(offset2bag + first + start + lane, bag, start + lane < size)
    tl.device_assert(is_sound, "embedding_bag(): an index or offset is out of range")


def check(weight, indices, offsets, mode, scales, include_last_offset):
    if weight.ndim != 2 or indices.ndim != 1 or offsets.ndim != 1:
        raise RuntimeError("embedding_bag(): Expected a matrix and two vectors")
    if not weight.is_floating_point():
        raise NotImplementedError(f"embedding_bag() of {weight.dtype} data")
    if torch.promote_types(indices.dtype, offsets.dtype) not in (
        torch.int32,
        torch.int64,
    ):
        raise RuntimeError("embedding_bag(): Expected int32 or int64 indices")
    if mode not in (SUM, MEAN, MAX) or len(offsets) < include_last_offset:
        raise RuntimeError("embedding_bag(): Invalid mode, or no last offset")
    if scales is not None and (mode, scales.dtype, scales.shape) != (
        SUM,
        weight.dtype,
        indices.shape,
    ):
        raise RuntimeError("embedding_bag(): per_sample_weights do not fit")
    if any(
        item is not None and item.device != weight.device
        for item in (indices, offsets, scales)
    ):
        raise RuntimeError("embedding_bag(): Expected all tensors on one device")


def _embedding_bag(
    weight,
    indices,
    offsets,
    scale_grad_by_freq=False,
    mode=SUM,
    sparse=False,
    per_sample_weights=None,
    include_last_offset=False,
    padding_idx=-1,
):
    """Reduces the rows weight[indices[offsets[b] : offsets[b + 1]]] of each bag b.

    Also returns each index's bag, each bag's size, and the index of each maximum.
    """
    logger.debug("GEMS _EMBEDDING_BAG")
    check(weight, indices, offsets, mode, per_sample_weights, include_last_offset)
    dtype = torch.promote_types(indices.dtype, offsets.dtype)
    indices, offsets = (item.to(dtype).contiguous() for item in (indices, offsets))
    scales = None if per_sample_weights is None else per_sample_weights.contiguous()
    (rows, width), bags = weight.shape, len(offsets) - include_last_offset
    out = weight.new_empty(bags, width)
    max_indices = indices.new_empty(out.shape if mode == MAX else 0)
    allocate = indices.new_empty if out.numel() else indices.new_zeros
    results = out, allocate(len(indices)), allocate(len(offsets)), max_indices
    if out.numel():
        vector = math.gcd(
            THREAD_BYTES // weight.element_size(), width, weight.stride(0)
        )
        block_width = min(1 << (width - 1).bit_length(), 32 * vector)
        block_bags = 32 * vector // block_width
        grid = (
            triton.cdiv(len(offsets), block_bags) * triton.cdiv(width, block_width),
        )
        sizes = rows, width, bags, len(offsets), len(indices), *weight.stride()
        blocks = vector, block_bags, block_width
        with torch_device_fn.device(weight.device):
            embedding_bag_kernel[grid](
                *results,
                weight,
                indices,
                offsets,
                scales,
                padding_idx,
                *sizes,
                mode,
                *blocks,
                num_warps=1,
            )
    return results
