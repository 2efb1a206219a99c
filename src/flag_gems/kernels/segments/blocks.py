"""Moves one part of a row, such as an attention head, of a contiguous matrix.

A tile has a row for each thread, and neighbouring threads share a part. With a row for each part, Triton would load
every index several times over, once for each layout.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.columns import load_columns, store_columns


class Split(NamedTuple):
    """As `Columns`, without its string: Triton 3.6 fails on one that lies this deep in a kernel's constants."""

    vector: int
    parts: int


class Block(NamedTuple):
    width: int  # of the matrix
    columns: int  # of each part; the last may have fewer
    LANES: int  # threads across a part. With 1, all that have the same part hold the same columns.
    SPLIT: Split

    @property
    def elements(self) -> int:
        """Of a thread."""
        return self.SPLIT.vector * self.SPLIT.parts


@triton.jit
def load_block(
    matrix: tl.tensor, at: tl.tuple, block: tl.tuple, DTYPE: tl.constexpr, EVICTION: tl.constexpr = None
) -> tl.tensor:
    """[threads, elements]. `at` has each thread's row, part and mask. What is masked or beyond a part reads as 0."""
    starts, spread, mask = _places(matrix, at, block)
    return load_columns(starts, spread, mask, block.SPLIT, EVICTION).to(DTYPE)


@triton.jit
def store_block(matrix: tl.tensor, at: tl.tuple, block: tl.tuple, items: tl.tensor) -> None:
    starts, spread, mask = _places(matrix, at, block)
    store_columns(starts, items, spread, mask, block.SPLIT)


@triton.jit
def sum_block(items: tl.tensor, block: tl.tuple) -> tl.tensor:
    """[threads, 1]: the sum of each thread's whole part."""
    SHAPE: tl.constexpr = (items.shape[0] // block.LANES, block.LANES)
    sums = tl.sum(tl.reshape(tl.sum(items, 1), SHAPE), 1, keep_dims=True)
    return tl.reshape(tl.broadcast_to(sums, SHAPE), [items.shape[0]])[:, None]


@triton.jit
def _places(matrix: tl.tensor, at: tl.tuple, block: tl.tuple) -> tl.tuple:
    row, part, live = at
    first, column = part * block.columns, tl.arange(0, live.shape[0]) % block.LANES * block.SPLIT.vector
    left = tl.minimum(block.columns, block.width - first) - column
    return matrix + (row * block.width + first + column), (left, block.LANES * block.SPLIT.vector, 1), live & (left > 0)
