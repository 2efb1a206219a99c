"""Sums by index into a new tensor in one launch: each program zeroes a tile of it and adds what falls there.

The output is [line, bound, column], contiguous. A tile is some lines by a segment of the bound by a strip
of columns. Where the card allows, it is summed in fp32 in shared memory and written once.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...runtime.compat import smem
from ...runtime.device import Hardware
from ...runtime.operand import VECTOR_BYTES, Pointer
from ...runtime.sizes import ceil_div, ceil_pow2, maximum, minimum
from ...runtime.tracing import launch, note_choice
from ..common.access import Access, Axis, vectors
from ..common.atomics import add_atomically
from ..common.dtypes import widen
from ..common.tiling import SECTOR_BYTES
from .private_sums import RESIDENT, fills_card, is_contended

WIDEST_STRIP = 32
DEPTH = 2  # indices that a thread loads ahead; 4 and 8 were slower, since they cost registers
SMALL_BYTES = 1 << 20  # up to here the time is latency, not traffic
LEAST_FILL = 4  # elements of a tile for each thread
MOST_SEGMENTS = 4  # each reads the indices again; beyond this, atomics in the L2 cache are cheaper


class Sums(NamedTuple):
    """An access with one index, which moves along `dim` of a contiguous result in place of the access's own table."""

    access: Access
    dim: int
    shape: tuple[int, ...]  # of the result; each other axis of the access covers the start of one of these
    dtype: torch.dtype

    @property
    def lines(self) -> int:
        return math.prod(self.shape[: self.dim])

    @property
    def bound(self) -> int:
        return self.shape[self.dim]

    @property
    def columns(self) -> int:
        return math.prod(self.shape[self.dim + 1 :])

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def picks(self) -> int:
        """How many indices each line and column has."""
        return self.access.axes[self.dim].size

    @property
    def is_small(self) -> bool:
        return self.numel * self.dtype.itemsize <= SMALL_BYTES


class Tile(NamedTuple):
    lines: int
    segment: int
    strip: int
    threads: int
    shared: bool

    def programs(self, sums: Sums) -> int:
        segments = ceil_div(sums.bound, self.segment)
        return ceil_div(sums.lines, self.lines) * segments * ceil_div(sums.columns, self.strip)


def choose_tile(sums: Sums, card: Hardware) -> Tile:
    """A tile that fits shared memory, and is small enough to occupy the card."""
    bound, columns, itemsize, small = sums.bound, sums.columns, sums.dtype.itemsize, sums.is_small
    # With few indices, clearing and copying shared memory costs more than their atomics do.
    sparse = not small and 32 * sums.picks <= bound
    shared = bool(card.smem_bytes) and itemsize <= 4 and not sparse
    capacity = card.smem_bytes // 4 - 2 * VECTOR_BYTES if shared else 16384
    live = [axis.size for axis in sums.access.axes]
    live_lines, live_columns = math.prod(live[: sums.dim]), math.prod(live[sums.dim + 1 :])

    strip = minimum(ceil_pow2(columns), WIDEST_STRIP)
    if columns > WIDEST_STRIP:
        narrowest = (VECTOR_BYTES if small else SECTOR_BYTES) // itemsize
        while strip > narrowest and (
            bound * strip > capacity or 2 * live_lines * ceil_div(live_columns, strip) < card.sms
        ):
            strip //= 2
    width = minimum(strip, columns)
    segment = ceil_div(bound, ceil_div(bound, capacity // width))
    threads = 1024 if shared and segment * width >= 16384 else 512 if columns > strip else 256

    lines, strips = 1, ceil_div(columns, strip)
    lanes_a_line = minimum(strip * ceil_pow2(ceil_div(sums.picks, DEPTH)), 32)
    while (
        lines < sums.lines
        and 2 * lines * maximum(lanes_a_line, strip) <= threads
        and 2 * lines * bound * width <= 16 * threads
        and sums.lines * strips >= 4 * lines * card.sms
    ):
        lines *= 2
    return Tile(lines, segment, strip, threads, shared)


def wastes_sectors(sums: Sums, tile: Tile) -> bool:
    itemsize = sums.dtype.itemsize
    if tile.lines * tile.strip == 1:  # it may use one value of each sector that it reads
        return sums.access.axes[sums.dim].values * itemsize >= SECTOR_BYTES
    # Two programs may write each sector, which few terms don't make up for.
    is_ragged = sums.columns > tile.strip and sums.columns * itemsize % SECTOR_BYTES > 0
    return is_ragged and tile.strip * itemsize <= SECTOR_BYTES and 4 * sums.picks <= sums.bound


def fusing_pays(sums: Sums, tile: Tile, card: Hardware) -> bool:
    """Whether one launch beats a zero fill followed by atomics, which any number of programs can share."""
    bound, count = sums.bound, sums.picks
    segments = ceil_div(bound, tile.segment)
    if not tile.shared and sums.columns > tile.strip and not sums.is_small:
        return False  # strips fill memory more slowly than one sweep does
    if not sums.is_small and wastes_sectors(sums, tile):
        return False
    is_thin = tile.lines * tile.segment * minimum(tile.strip, sums.columns) < LEAST_FILL * tile.threads
    if is_thin and tile.programs(sums) * tile.threads > RESIDENT * card.sms:
        return False  # most threads would have nothing to write
    if segments > (MOST_SEGMENTS if tile.shared else 1) and 4 * segments * count > bound:
        return False
    if sums.access.row_bytes >= SECTOR_BYTES and not sums.is_small:
        return False  # atomics then fill their sectors
    # An SM alone adds about four times its share of what all can add in the L2 cache,
    # and some 4096 indices in the time that a second launch takes.
    terms = count * tile.lines * minimum(tile.strip, sums.columns)
    is_balanced = terms <= 4096 + 4 * sums.access.positions // card.sms
    return is_balanced and fills_card(terms // tile.threads, sums.access, card)


def plan_tile_sums(sums: Sums, tile: Tile, out: Pointer) -> None:
    """`out` must be aligned."""
    note_choice("strategy", "tiles")
    access, dim, columns = sums.access, sums.dim, sums.columns
    along, vector, in_strips = access.axes[dim], VECTOR_BYTES // sums.dtype.itemsize, columns > tile.strip
    strip_bits = tile.strip.bit_length() - 1
    step_bits = (tile.threads // tile.lines).bit_length() - 1 - strip_bits
    slots = tile.lines * tile.segment * minimum(tile.strip, columns) + vector
    smem_bytes = ceil_div(4 * slots, VECTOR_BYTES) * VECTOR_BYTES if tile.shared else 0
    launch(
        gems_scatter_add_tiles_kernel,
        tile.programs(sums),
        max_offset=maximum(access.max_offset, sums.numel),
        extra_smem=smem_bytes,
        out=out,
        values=access.values,
        index=access.indices[0].pointer,
        outer=_merge(sums.shape[:dim], access.axes[:dim]),
        inner=_merge(sums.shape[dim + 1 :], access.axes[dim + 1 :]),
        along=(along.size, along.values, *along.indices),
        shape=(sums.lines, sums.bound, columns),
        tile=(tile.lines, tile.segment, tile.strip),
        bits=(strip_bits, step_bits, strip_bits if in_strips else 30),
        smem_bytes=smem_bytes,
        span=sums.numel,
        THREADS=tile.threads,
        DEPTH=DEPTH,
        VECTOR=1 if in_strips and columns % vector else vector,
        SHARED=tile.shared,
    )


def _merge(extents: Sequence[int], axes: Sequence[Axis]) -> tuple[tuple[int, ...], ...]:
    """The kernel's `outer` or `inner`: the same places on as few axes as possible."""
    merged: list[tuple[int, ...]] = []
    for extent, axis in zip(reversed(extents), reversed(axes), strict=True):
        if extent == 1:
            continue
        if merged:
            faster, live, values, index = merged[-1]
            if faster == live and (axis.values, *axis.indices) == (values * faster, index * faster):
                merged[-1] = (faster * extent, faster * axis.size, values, index)
                continue
        merged.append((extent, axis.size, axis.values, *axis.indices))
    return tuple(merged) or ((1, 1, 0, 0),)


@triton.jit
def gems_scatter_add_tiles_kernel(
    out: tl.tensor,
    values: tl.tensor,
    index: tl.tensor,
    outer: tl.tuple,
    inner: tl.tuple,
    along: tl.tuple,
    shape: tl.tuple,
    tile: tl.tuple,
    bits: tl.tuple,
    smem_bytes: tl.tensor,
    span: tl.tensor,
    THREADS: tl.constexpr,
    DEPTH: tl.constexpr,
    VECTOR: tl.constexpr,
    SHARED: tl.constexpr,
    OPERATOR: tl.constexpr,
) -> None:
    """out = 0, then out[line, index[line, j, column], column] += values[line, j, column].

    out: [lines, bound, columns], contiguous, of `span` elements. There are `count` of j.
    `outer` and `inner` unravel a line's and a column's number: for each axis, fastest first, its extent in out, its
    extent in the index, and the strides of values and index. `tile` is a program's part of (lines, bound, columns).
    With SHARED it is summed in `smem_bytes` of shared memory, and otherwise with atomics in place.
    """
    count, values_step, index_step = along
    lines, bound, columns = shape
    tile_lines, segment, strip = tile
    strip_bits, step_bits, run_bits = bits
    program, first_slot = _take_digit(tl.program_id(0), bound, segment)
    program, first_column = _take_digit(program, columns, strip)
    first_line = program * tile_lines

    # A thread keeps one line and one column, so that it finds their offsets once.
    lane = tl.arange(0, THREADS * DEPTH)
    thread = lane % THREADS
    column, line = thread & (strip - 1), thread >> (strip_bits + step_bits)
    j = tl.cast(0, count.dtype) + ((thread >> strip_bits) & ((1 << step_bits) - 1)) + ((lane // THREADS) << step_bits)
    line_live, line_values, line_index = _unravel(first_line + line, outer)
    column_live, column_values, column_index = _unravel(first_column + column, inner)
    live = line_live & column_live
    values += line_values + column_values
    index += line_index + column_index
    pending = live & (j < count)
    slot = tl.load(index + j * index_step, mask=pending, other=0, eviction_policy="evict_first")
    addend = tl.load(values + j * values_step, mask=pending, other=0, eviction_policy="evict_first")

    width = tl.minimum(strip, columns)
    start = (first_line * bound + first_slot) * columns + first_column
    size = tl.minimum(tile_lines, lines - first_line) * tl.minimum(segment, bound - first_slot) * width
    region = (start, size, run_bits, columns, tl.where(columns > strip, columns - first_column, size))
    busy = tl.max(live.to(tl.int32)) > 0
    if not SHARED or not busy:
        _write_tile(out, region, None, THREADS, VECTOR)
    if busy:
        if SHARED:
            # Shared memory is offset as the tile is, so that aligned vectors in one are aligned in the other.
            shared, skew = smem.base(smem_bytes), start % VECTOR
            for cleared in range(0, skew + size, 4 * THREADS):
                slots = cleared + 4 * tl.arange(0, THREADS)
                smem.clear_four(shared, slots, slots < skew + size)
        tl.debug_barrier()
        in_bounds = lane >= 0
        for _ in range(0, count, DEPTH << step_bits):
            j += DEPTH << step_bits
            upcoming = live & (j < count)
            next_slot = tl.load(index + j * index_step, mask=upcoming, other=0, eviction_policy="evict_first")
            next_addend = tl.load(values + j * values_step, mask=upcoming, other=0, eviction_policy="evict_first")
            valid = (slot >= 0) & (slot < bound)
            in_bounds = in_bounds & valid
            place = slot.to(bound.dtype) - first_slot
            mine = pending & valid & (place >= 0) & (place < segment)
            if SHARED:
                own = skew + (line * segment + place) * width + column
                smem.add(shared, own, widen(addend), mine, is_contended(1 << step_bits, count))
            else:
                offsets = start + (line * bound + place) * columns + column
                add_atomically(out, offsets, addend.to(out.dtype.element_ty), mine, span)
            slot, addend, pending = next_slot, next_addend, upcoming
        if SHARED:
            tl.debug_barrier()
            _write_tile(out, region, shared, THREADS, VECTOR)
        tl.device_assert(in_bounds, OPERATOR + ": index out of bounds")


@triton.jit
def _take_digit(number: tl.tensor, size: tl.tensor, extent: tl.tensor) -> tl.tuple:
    """Splits off the tile's place along one axis: the rest of the number, and the tile's first coordinate."""
    tiles = tl.cdiv(size, extent)
    return number // tiles, number % tiles * extent


@triton.jit
def _unravel(number: tl.tensor, sides: tl.tuple) -> tl.tuple:
    live, in_values, in_index = number >= 0, 0, 0
    for axis in tl.static_range(len(sides)):
        extent, live_extent, values_stride, index_stride = sides[axis]
        coordinate = number
        if axis < len(sides) - 1:
            coordinate = number % extent
            number = number // extent
        live = live & (coordinate < live_extent)
        in_values += coordinate * values_stride
        in_index += coordinate * index_stride
    return live, in_values, in_index


@triton.jit
def _write_tile(
    out: tl.tensor, region: tl.tuple, shared: tl.tensor, THREADS: tl.constexpr, VECTOR: tl.constexpr
) -> None:
    """Writes shared memory, or zeros if it is None, to runs of 2**run_bits elements that lie `pitch` apart."""
    start, size, run_bits, pitch, run_length = region
    skew = start % VECTOR
    thread = tl.arange(0, THREADS)
    for done in range(-skew, size, THREADS * VECTOR):
        place = done + thread * VECTOR
        in_run = place & ((1 << run_bits) - 1)
        whole = (place >= 0) & (place + VECTOR <= size) & (in_run < run_length)
        sums = 0.0 if shared is None else smem.load(shared, tl.where(whole, skew + place, 0), VECTOR)
        tl.store(vectors(out + start + (place >> run_bits) * pitch + in_run, VECTOR), sums, mask=whole[:, None])
    if ((start | size) % VECTOR) != 0:
        # Only a tile of one run can have part of a vector at either end.
        head, tail = (VECTOR - skew) % VECTOR, (skew + size) % VECTOR
        ends = tl.where(thread < head, thread, size - tail + thread - head)
        inside = (thread < head + tail) & (ends >= 0) & (ends < size)
        rest = 0.0 if shared is None else smem.load(shared, tl.where(inside, skew + ends, 0), 1)
        tl.store((out + start + ends)[:, None], rest, mask=inside[:, None])
