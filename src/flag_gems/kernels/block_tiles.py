"""The rule that divides a block-sparse product into tiles."""

from typing import NamedTuple

import torch

from ..runtime.device import Hardware
from ..runtime.layout import ceil_div, ceil_pow2

SHORTEST_SIDE = 16  # of a `tl.dot`
MATRIX_UNIT_ROWS = 64  # Hopper's matrix instruction takes no fewer
STEP_BYTES = 128  # of each row, which is the span of shared memory's swizzle
MOST_STAGES = 4


class Shape(NamedTuple):
    """What the rule knows of a product."""

    dtype: torch.dtype
    block: tuple[int, int]
    block_rows: int  # over all batches
    stored: int  # blocks, likewise
    width: int  # dense columns
    on_matrix_unit: bool
    in_vectors: bool  # whether both factors can be read 16 bytes at a time


class Tile(NamedTuple):
    height: int
    width: int
    depth: int  # terms of each sum in one step
    swapped: bool  # whether the transposed tile is computed, so that dense columns fill the matrix unit's long side
    warps: int
    stages: int

    def programs(self, shape: Shape) -> int:
        return shape.block_rows * ceil_div(shape.block[0], self.height) * ceil_div(shape.width, self.width)


def choose_tile(shape: Shape, card: Hardware) -> Tile:
    is_fast = shape.on_matrix_unit and shape.in_vectors
    tallest, widest = (128, 256) if is_fast else (64, 64)
    height = _side(shape.block[0], tallest)
    width = _side(shape.width, widest if height == tallest else 128)
    depth = STEP_BYTES // shape.dtype.itemsize if is_fast else SHORTEST_SIDE
    tile = Tile(height, width, depth, swapped=False, warps=4, stages=2)
    while tile.programs(shape) < card.processors and (tile.height > SHORTEST_SIDE or tile.width > MATRIX_UNIT_ROWS):
        narrows = tile.width > MATRIX_UNIT_ROWS and tile.width >= tile.height
        tile = tile._replace(width=tile.width // 2) if narrows else tile._replace(height=tile.height // 2)
    while (stage_bytes := (tile.height + tile.width) * tile.depth * shape.dtype.itemsize) * 3 > card.shared_bytes:
        tile = (
            tile._replace(depth=tile.depth // 2) if tile.depth > SHORTEST_SIDE else tile._replace(width=tile.width // 2)
        )
    return tile._replace(
        swapped=shape.on_matrix_unit and tile.height < min(tile.width, MATRIX_UNIT_ROWS),
        warps=8 if tile.height * tile.width > 128 * 128 else 4,
        stages=min(card.shared_bytes // stage_bytes, MOST_STAGES),
    )


def _side(size: int, most: int) -> int:
    return max(SHORTEST_SIDE, min(ceil_pow2(size), most))
