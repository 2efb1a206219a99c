"""Divides an access among threads.

A thread's number, written in a mixed radix, is its position. Each digit counts along one axis, so no lane idles on an
odd size. In a large access a thread also takes several steps, over which it shares the work of finding its position.
Kernels take this as `Tiles`.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...runtime.device import hardware
from ...runtime.sizes import ceil_div, floor_pow2, maximum, minimum
from ...runtime.tracing import launch
from .access import Access, Axis, Index, Strides, offset_of, strides_of, vectorize, vectors, walking_order

THREADS = 256
STEPS = 4
SMALL = 1024  # positions for each SM; up to here, the time is one thread's latency
SECTOR_BYTES = 32
SHORTEST_RUN = 8  # of a read's result, whose rows need not start at a sector
LONG_LINE = 16  # tiles
MOST_LINES = 8
LONG_STRIP_BYTES = 16 << 10  # at least
LONG_ROW = 8  # strips, so that a ragged last one idles few threads
REVISITS = 2  # picks for each sector of a line, from which keeping it cached repays reading the values in pieces
CACHE_SHARE = 3  # with lines that filled half of the L2 cache, scattered indices took 30% longer
# Up to this rank, axes that vanish are replaced by padding, so that a length of 1 needs no kernel of its own.
STEADY_RANK = 4

Patch = tuple[tuple[int, int], ...]  # some axes, each with its extent


class Radix(NamedTuple):
    size: int
    multiplier: int  # with the shift, it divides 31 bits by the size
    shift: int


class Radices(NamedTuple):
    """Of a number's digits, fastest first."""

    leading: tuple[Radix, ...]
    last: int  # nothing is divided by this one


class Side(NamedTuple):
    """Some axes, whose coordinates are the digits of one number."""

    radices: Radices
    strides: Strides

    @classmethod
    def of(cls, axes: list[Axis]) -> "Side":
        axes = axes or [Axis(1, 0, 0, (0,))]
        return cls(radices([axis.size for axis in axes]), strides_of(axes))


class Limit(NamedTuple):
    """For an axis that was split unevenly. A position lies inside if its weighted coordinates sum to under the size."""

    size: int
    weights: tuple[int, ...]


class Tiles(NamedTuple):
    """A position's first coordinate is the thread's step, and the others are the digits of its number."""

    radices: Radices
    limits: tuple[Limit, ...]
    strides: Strides
    indices: tuple[Index, ...]
    WRAP: bool  # as `Access.wraps`
    THREADS: int
    BLOCK: int  # a program's positions
    VECTOR: int  # neighbours at each position
    REREADS: bool = False  # whether a read goes over all indices again later

    @property
    def steps(self) -> int:
        return self.BLOCK // self.THREADS

    @property
    def programs(self) -> int:
        return ceil_div(math.prod([radix.size for radix in self.radices.leading]) * self.radices.last, self.THREADS)


class _Digit(NamedTuple):
    size: int
    axis: int
    weight: int = 1  # its unit, in positions along the axis


def launch_tiled(kernel: Any, tiles: Tiles, access: Access, /, **arguments: Any) -> None:
    warps = tiles.THREADS // hardware(access.table.device).warp_size
    launch(kernel, tiles.programs, max_offset=access.max_offset, num_warps=warps, tiles=tiles, **arguments)


def tile(
    access: Access, steps: int = STEPS, reads: bool = False, strip: int = 0, lines: int = 1, band: int = 0
) -> Tiles:
    """The table is written, unless the kernel `reads` it.

    Where each column has its own indices, `strip` columns are finished before the next, unless that is 0. Where each
    line has, `lines` are worked on at once. Where columns share an index, `band` of them are finished before the next.
    """
    card, axes = hardware(access.table.device), walking_order(access)
    vector = vectorize(access, axes)
    is_large = math.prod([axis.size for axis in axes]) > SMALL * card.sms
    steps = steps if is_large else 1
    patch = _choose_patch(access, axes, reads, strip, lines, steps * THREADS) if is_large and vector == 1 else None
    if is_large and reads:
        patch = _patch_of_long_rows(access, axes, vector, band) or patch
    rereads = reads and is_large and axes[-1].is_column
    axes = _padded(access, axes)

    extents = dict(patch or ())
    digits, step, limits = _digits(axes, extents), _Digit(1, 0, 0), []
    if steps > 1:
        place, share = _choose_steps([digit.size for digit in digits], steps)
        size, axis, weight = digits[place]
        step, digits[place] = _Digit(steps, axis, weight * share), _Digit(share, axis, weight)
        limits.append(Limit(size, (share, *[int(k == place) for k in range(len(digits))])))
    return _assemble(access, axes, extents, [step, *digits], limits, vector, THREADS)._replace(REREADS=rereads)


def tile_in_patches(
    access: Access, axes: list[Axis], vector: int, extents: list[int], stepping: tuple[int, int], threads: int
) -> Tiles:
    """Each program takes one patch of these extents. `stepping` is the axis and the count of a thread's steps."""
    axes, (along, steps) = _padded(access, axes), stepping
    patch = dict(enumerate([*extents, *[1] * (len(axes) - len(extents))]))
    digits, share = _digits(axes, patch), extents[along] // steps
    digits[along] = _Digit(share, along)
    return _assemble(access, axes, patch, [_Digit(steps, along, share), *digits], [], vector, threads)


def _padded(access: Access, axes: list[Axis]) -> list[Axis]:
    return axes + [Axis(1, 0, 0, (0,) * len(access.indices))] * (max(1, min(len(access.axes), STEADY_RANK)) - len(axes))


def _digits(axes: list[Axis], extents: dict[int, int]) -> list[_Digit]:
    digits = [_Digit(extent, k) for k, extent in extents.items()]
    # Columns with indices of their own go last, so that the part of the table that is being hit stays in the cache.
    outer = sorted(extents, key=lambda k: axes[k].has_own_indices)
    digits += [_Digit(ceil_div(axes[k].size, extents[k]), k, extents[k]) for k in outer]
    return digits + [_Digit(axis.size, k) for k, axis in enumerate(axes) if k not in extents]


def _assemble(
    access: Access,
    axes: list[Axis],
    extents: dict[int, int],
    digits: list[_Digit],
    limits: list[Limit],
    vector: int,
    threads: int,
) -> Tiles:
    """The first of the digits is the step."""
    limits = limits + [Limit(axes[k].size, tuple([d.weight if d.axis == k else 0 for d in digits])) for k in extents]
    steps, *sizes = [digit.size for digit in digits]
    strides = strides_of([axes[digit.axis].in_steps_of(digit.weight) for digit in digits])
    return Tiles(radices(sizes), tuple(limits), strides, access.indices, access.wraps, threads, steps * threads, vector)


def _patch_of_long_rows(access: Access, axes: list[Axis], vector: int, band: int) -> Patch | None:
    """A strip of every pick at a time, so that a row that is picked twice is read from memory once."""
    if len(axes) < 2 or not axes[0].is_column or axes[1].table:
        return None
    if band >= vector and 2 * band <= axes[0].size * vector:
        return (0, band // vector), (1, axes[1].size)
    cached, itemsize = hardware(access.table.device).cache_bytes // CACHE_SHARE, access.table.dtype.itemsize
    strip_bytes = floor_pow2(maximum(cached // minimum(axes[1].size, access.line_bytes // itemsize), LONG_STRIP_BYTES))
    strip = strip_bytes // (vector * itemsize)
    return ((0, strip), (1, axes[1].size)) if axes[0].size >= LONG_ROW * strip else None


def _choose_patch(access: Access, axes: list[Axis], reads: bool, strip: int, lines: int, block: int) -> Patch | None:
    """The axes that neighbouring threads should cover together, if going along the first alone would not do."""

    def extent(axis: int, wanted: int) -> tuple[int, int]:
        return axis, axes[axis].size if axes[axis].size < 2 * wanted else wanted

    in_table = min(range(len(axes)), key=lambda k: axes[k].table or access.step)
    in_values = min(range(len(axes)), key=lambda k: axes[k].leading_stride)
    # Where either axis has indices of its own, a patch's picks are neighbours in the table only by chance.
    is_scattered = reads and axes[in_table if axes[in_table].table else in_values].has_own_indices
    if in_table != in_values and not is_scattered:
        # Writes must fill whole sectors; reads share theirs through the L1 cache.
        written, read = (in_values, in_table) if reads else (in_table, in_values)
        run = max(SECTOR_BYTES // access.table.dtype.itemsize, SHORTEST_RUN if reads else 1)
        across = THREADS // run
        if not reads and not axes[written].table:
            run, across = _patch_of_picks(access, axes[written], axes[read], run)
        return extent(written, run), extent(read, across)
    first, picks = axes[0], [k for k, axis in enumerate(axes) if not axis.table]
    if picks and first.has_own_indices and 0 < 2 * strip <= first.size:
        return (0, strip), (picks[0], axes[picks[0]].size)
    if lines > 1 and picks and picks[0] < min(2, len(axes) - 1):
        (along, *_), columns = picks, first.size if picks[0] else 1
        if columns <= THREADS // LONG_LINE and columns * axes[along].size >= LONG_LINE * block:
            line = along + 1, ceil_div(axes[along + 1].size, ceil_div(axes[along + 1].size, lines))
            return *[(0, columns)] * along, (along, block // floor_pow2(columns)), line
    return None


def _patch_of_picks(access: Access, picks: Axis, lines: Axis, run: int) -> tuple[int, int]:
    """How many of each, for a write whose index moves along the table's fast axis."""
    card = hardware(access.table.device)
    if maximum(0, *picks.indices) < maximum(0, *lines.indices):  # the index is fast along the picks too
        run = card.warp_size
    across, line_bytes = THREADS // run, access.line_bytes
    is_revisited = picks.size * SECTOR_BYTES >= REVISITS * line_bytes
    if is_revisited and minimum(across, lines.size) * line_bytes > card.cache_bytes:
        across = floor_pow2(maximum(card.cache_bytes // CACHE_SHARE // line_bytes, 1))
    return run, across


def _choose_steps(sizes: list[int], steps: int) -> tuple[int, int]:
    """The digit along which a thread steps, and how far. Few steps may be idle, and warps must stay coalesced."""
    fitting = (k for k, size in enumerate(sizes) if size >= 4 * steps and math.prod(sizes[: k + 1]) >= 64 * steps)
    if (place := next(fitting, None)) is None:
        place = max(range(len(sizes)), key=sizes.__getitem__)
    share = ceil_div(sizes[place], steps)
    unit = 1 if place else minimum(floor_pow2(share // 8), 32)  # every step then starts as aligned as the first
    return place, ceil_div(share, unit) * unit


def radices(sizes: Sequence[int]) -> Radices:
    found = []
    for size in sizes[:-1]:
        shift = minimum(maximum(size - 1, 0).bit_length(), 31)
        found.append(Radix(size, ceil_div(1 << (31 + shift), size) - (1 << 32), shift))  # signed, to fit 32 bits
    return Radices(tuple(found), sizes[-1])


@triton.jit
def digits_of(number: tl.tensor, radices: tl.tuple) -> tl.tuple:
    """A number's digits, fastest first, and whether the last lies within its radix."""
    digits = ()  # type: tl.tuple
    for place in tl.static_range(len(radices.leading)):
        size, multiplier, shift = radices.leading[place]
        if size.dtype == tl.int64:
            rest = number // size
        else:  # a division takes some 25 instructions
            high = tl.umulhi(number.to(tl.uint32) << 1, multiplier.to(tl.uint32))
            rest = (high >> shift.to(tl.uint32)).to(tl.int32)
        digits = digits + (number - rest * size,)  # noqa: RUF005 (Triton has no starred expressions)
        number = rest
    return digits + (number,), number < radices.last  # noqa: RUF005


@triton.jit
def tile_position(tiles: tl.tuple) -> tl.tuple:
    """The coordinates of this program's BLOCK positions, and whether they lie inside the iteration space."""
    lane = tl.arange(0, tiles.BLOCK)
    thread = tl.program_id(0).to(tiles.radices.last.dtype) * tiles.THREADS + lane % tiles.THREADS
    digits, live = digits_of(thread, tiles.radices)
    position = (lane // tiles.THREADS,) + digits  # noqa: RUF005
    for k in tl.static_range(len(tiles.limits)):
        live = live & (offset_of(position, tiles.limits[k].weights) < tiles.limits[k].size)
    return position, live


@triton.jit
def vectors_at(start: tl.tensor, position: tl.tuple, strides: tl.tuple, tiles: tl.tuple) -> tl.tensor:
    """[BLOCK, VECTOR] pointers into an operand that no index moves in."""
    return vectors(start + offset_of(position, strides), tiles.VECTOR)
