"""The rule that divides a block-sparse product into tiles."""

from typing import NamedTuple

import torch

from ...runtime.device import Hardware
from ...runtime.sizes import ceil_div, ceil_pow2, maximum, minimum

SHORTEST_SIDE = 16  # of a `tl.dot`
WGMMA_ROWS = 64  # Hopper's wgmma instruction takes no fewer
TMA_STAGES, MOST_STAGES = 4, 8
LONG_ROW = 768  # terms in each sum, on average, from which a program's start and end hardly count
FEW_COLUMNS = 8  # up to here, a `tl.dot` without tensor cores or vectors is slower than plain sums
THIN_ROWS, THIN_COLUMNS, THIN_BYTES = 8, 4, 8192
CACHE_SHARE = 3  # the dense strips in use get a third of the L2 cache, and so may the blocks


class Shape(NamedTuple):
    """What the rule knows of a product."""

    dtype: torch.dtype
    block: tuple[int, int]
    block_rows: int  # over all batches
    width: int  # dense columns
    nnz: int  # blocks, over all batches
    on_tensor_cores: bool
    in_vectors: bool  # whether both factors can be read 16 bytes at a time
    is_plain: bool = False  # whether descriptors can hold both factors
    dense_down: bool = False  # whether the terms of a sum are neighbours in the dense factor, as in a layer's input


class Tile(NamedTuple):
    height: int
    width: int
    depth: int  # terms of each sum in one step
    swapped: bool  # whether the transposed tile is computed, so that dense columns fill the tensor cores' long side
    warps: int
    stages: int
    uses_tma: bool = False  # whether TMA reads the factors

    @property
    def is_small(self) -> bool:
        """Such a tile waits for its reads, not for its arithmetic."""
        return self.height + self.width <= 128

    def stage_bytes(self, dtype: torch.dtype) -> int:
        return (self.height + self.width) * self.depth * dtype.itemsize

    def programs(self, shape: Shape) -> int:
        return shape.block_rows * ceil_div(shape.block[0], self.height) * ceil_div(shape.width, self.width)


# For each height, the tile of a large 16-bit product. A lower tile does less work on each dense value that it reads,
# so it waits for the L2 cache, and gains from shallow steps that let it share its SM with others.
FULL_TILES = {
    16: Tile(height=16, width=256, depth=16, swapped=False, warps=2, stages=3),
    32: Tile(height=32, width=256, depth=32, swapped=True, warps=4, stages=3),
    64: Tile(height=64, width=256, depth=32, swapped=False, warps=4, stages=3),
    128: Tile(height=128, width=256, depth=64, swapped=False, warps=8, stages=4),
}


def choose_tile(shape: Shape, card: Hardware, full_tiles: dict[int, Tile] = FULL_TILES) -> Tile:
    itemsize, is_fast = shape.dtype.itemsize, shape.on_tensor_cores and shape.in_vectors
    if not is_fast and shape.width <= FEW_COLUMNS:
        return _thin_tile(shape)
    if is_fast:
        tile = full_tiles[_side(shape.block[0], max(full_tiles))]
        tile = tile._replace(depth=max(tile.depth * 2 // itemsize, SHORTEST_SIDE))
    else:  # its factors pass through registers, which leaves fewer for the sums
        height = _side(shape.block[0], 64)
        tile = _resized(shape, height, 64 if height == 64 else 128, SHORTEST_SIDE, stages=3)
    if shape.width <= tile.width // 2:
        tile = _resized(shape, tile.height, _side(shape.width, tile.width), tile.depth, tile.stages)

    while 2 * tile.programs(shape) <= card.sms and (tile.height > SHORTEST_SIDE or tile.width > WGMMA_ROWS):
        narrows = tile.width > WGMMA_ROWS and tile.width >= tile.height
        sides = (tile.height, tile.width // 2) if narrows else (tile.height // 2, tile.width)
        tile = _resized(shape, *sides, tile.depth, tile.stages)
    room, resident = card.shared_bytes, ceil_div(tile.programs(shape), card.sms)
    if is_fast and resident <= 2 and tile.is_small:  # only its own loads can hide their latency
        room, tile = room // int(resident) - 1024, tile._replace(depth=256 // itemsize, stages=MOST_STAGES)
    if is_fast and card.is_hopper and shape.is_plain and itemsize == 2:
        tile = _with_tma(shape, tile, card)

    # Before sm_80, Triton may pass a whole tile of fp32 sums through shared memory to add a bias.
    while not card.has_tf32 and 4 * tile.height * tile.width > card.shared_bytes:
        tile = tile._replace(width=tile.width // 2)
    while (fitting := room // tile.stage_bytes(shape.dtype)) < min(tile.stages, 3):
        is_deep = tile.depth > SHORTEST_SIDE
        tile = tile._replace(depth=tile.depth // 2) if is_deep else tile._replace(width=tile.width // 2)
    return tile._replace(stages=min(tile.stages, fitting))


def _thin_tile(shape: Shape) -> Tile:
    """With few columns the time goes to reading the blocks, which takes many programs with many loads in flight."""
    height = int(minimum(ceil_pow2(shape.block[0]), THIN_ROWS))
    width = int(minimum(ceil_pow2(shape.width), THIN_COLUMNS))
    depth = THIN_BYTES // shape.dtype.itemsize // height // (2 if width > 2 else 1)
    return Tile(height, width, min(depth, 512), swapped=False, warps=4, stages=1)


def _with_tma(shape: Shape, tile: Tile, card: Hardware) -> Tile:
    """TMA takes one block at a time, so a tile that needs several narrow ones in a step stays as it is."""
    depth, stages = min(tile.depth, WGMMA_ROWS), max(tile.stages, TMA_STAGES)
    if shape.block[0] % tile.height or shape.block[1] % depth:
        return tile
    is_long = shape.nnz * shape.block[1] >= LONG_ROW * shape.block_rows
    may_deepen = shape.block[1] % (2 * depth) == 0
    if tile.programs(shape) <= card.sms:
        stages = MOST_STAGES
    elif tile[:2] == (WGMMA_ROWS,) * 2 and tile.programs(shape) <= 2 * card.sms:
        tile, stages = tile._replace(height=tile.height // 2), TMA_STAGES  # the longest row decides, so share it
    elif tile[:2] == FULL_TILES[64][:2] and is_long and _pairs_strips(shape, tile, card):
        tile, stages = tile._replace(width=2 * tile.width, warps=2 * tile.warps), MOST_STAGES
        depth *= 2 if may_deepen and shape.dense_down else 1  # whole cache lines
    elif tile[:2] == FULL_TILES[32][:2] and may_deepen and (is_long or shape.dense_down):
        depth, stages = 2 * depth, stages - 1
    elif card.shared_bytes // 4 // tile._replace(depth=depth).stage_bytes(shape.dtype) == stages - 1:
        stages -= 1  # which lets four programs share an SM
    return _resized(shape, tile.height, tile.width, depth, stages)._replace(warps=max(tile.warps, 4), uses_tma=True)


def _pairs_strips(shape: Shape, tile: Tile, card: Hardware) -> bool:
    """Two strips in one program share their reads of the blocks, but that program has its SM to itself."""
    return ceil_div(shape.width, tile.width) % 2 == 0 and tile.programs(shape) >= 4 * card.sms


def bears_asserts(shape: Shape, tile: Tile, card: Hardware) -> bool:
    """Beside a device-side assert, the assembler makes Hopper's wgmma instructions wait for one another."""
    uses_them = card.is_hopper and shape.on_tensor_cores and (tile.swapped or tile.height >= WGMMA_ROWS)
    return not uses_them or tile.is_small


def strips_in_a_group(shape: Shape, tile: Tile, depth: int, card: Hardware) -> int:
    """Each group reads all blocks anew. Where the cache holds those, a lone strip gets going sooner."""
    room = card.cache_bytes // CACHE_SHARE // shape.dtype.itemsize
    if shape.nnz * shape.block[0] * shape.block[1] <= room:
        return 1
    return maximum(1, minimum(room // (depth * tile.width), ceil_div(shape.width, tile.width)))


def _resized(shape: Shape, height: int, width: int, depth: int, stages: int) -> Tile:
    swapped = shape.on_tensor_cores and height < min(width, WGMMA_ROWS)
    return Tile(height, width, depth, swapped, warps=4, stages=stages)


def _side(size: int, most: int) -> int:
    return int(maximum(SHORTEST_SIDE, minimum(ceil_pow2(size), most)))
