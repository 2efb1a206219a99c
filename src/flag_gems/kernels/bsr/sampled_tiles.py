"""The rule that divides a sampled product into tiles, and its sums into shares."""

from typing import NamedTuple

from ...runtime.device import Hardware
from ...runtime.sizes import ceil_div, maximum, minimum
from .block_tiles import FULL_TILES, SHORTEST_SIDE, Shape, Tile, choose_tile

SHORTEST_SHARE = 1024  # terms; shorter ones do not repay the second launch
MOST_RESIDENT = 6  # programs of an SM, beyond which a split only added traffic

# Its sums are long and its programs few, so its steps are deeper.
TILES = FULL_TILES | {
    32: Tile(height=32, width=256, depth=64, swapped=True, warps=4, stages=3),
    64: Tile(height=64, width=256, depth=64, swapped=False, warps=8, stages=4),
    128: Tile(height=128, width=128, depth=64, swapped=False, warps=4, stages=4),
}


class Split(NamedTuple):
    shares: int  # of each sum, each with a program of its own
    whole: int = 0  # how many of the first blocks are not split


def choose_sampled_tile(
    shape: Shape, terms: int, block_columns: int, batches: int, card: Hardware
) -> tuple[Tile, Split]:
    """The `width` of `shape` is the stored columns of an average block row.

    Sums are split to fill the card, or a last wave that would leave most SMs idle. Their shares hold about as many
    elements as the dense result would, or fewer.
    """

    def most_shares(blocks: int) -> int:
        return maximum(minimum(terms // SHORTEST_SHARE, ceil_div(shape.block_rows * block_columns, blocks)), 1)

    rows = most_shares(shape.nnz) * shape.block_rows
    tile = choose_tile(shape._replace(block_rows=rows, width=maximum(shape.width, SHORTEST_SIDE)), card, TILES)
    strips, is_ragged = ceil_div(shape.nnz * shape.block[1], tile.width), shape.block[1] % tile.width
    if is_ragged:  # a row's last strip is half empty on average
        strips = maximum(strips + shape.block_rows // 2, minimum(shape.block_rows, shape.nnz))
    programs = strips * ceil_div(shape.block[0], tile.height)
    if tile[:2] == TILES[128][:2] and programs > card.sms:
        tile = tile._replace(stages=min(tile.stages, 3))  # which lets two programs share an SM
    wave = card.sms * min(card.shared_bytes // (tile.stages * tile.stage_bytes(shape.dtype)), MOST_RESIDENT)
    if is_ragged or batches > 1 or programs <= wave:
        return tile, Split(maximum(minimum(wave // programs, most_shares(shape.nnz)), 1))

    a_block = programs // shape.nnz
    last = ceil_div((programs - 1) % wave + 1, a_block)
    return tile, Split(maximum(minimum(card.sms // (last * a_block), most_shares(last)), 1), shape.nnz - last)
