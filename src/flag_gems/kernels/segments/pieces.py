"""Cuts long segments into pieces, so that a hub does not keep the card waiting. The host learns no length.

A short segment is walked whole. The list is also cut into equal chunks, and the chunks that start inside a long segment
share it equally. They leave their totals in the workspace. A second launch of the same kernel then merges those, in an
order that the offsets alone decide.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...runtime.device import hardware
from ...runtime.operand import Pointer
from ...runtime.sizes import ceil_div, floor_pow2, isqrt, less, maximum, minimum, where
from ...runtime.tracing import INT32_LIMIT, launch, workspace
from ..common.pdl import follow_primary
from ..common.search import count_below
from .blocks import Block, load_block, store_block
from .totals import collapsed, joined, no_totals

FEWEST_STEPS, MOST_STEPS = 32, 256  # of a thread through a chunk
BUSY_THREADS = 1024  # for each SM, from which the card is full
CHUNKS_A_MERGE = tl.constexpr(4)  # few have anything to merge, so a program looks at several, one after another
MERGED_ELEMENTS, MOST_MERGED_CHUNKS = 6144, 64  # in one step of a merge
OFFSETS_BLOCK = tl.constexpr(256)


class Segments(NamedTuple):
    """Each batch is a list of `length` places, of which segment r has those from offsets[r] to offsets[r + 1]."""

    offsets: Pointer  # [batches, rows + 1]
    batches: int
    rows: int
    length: int
    keys: Pointer | None = None  # the segment of each place, which spares a search


class Cuts(NamedTuple):
    segments: Segments
    size: int  # of a chunk; a segment is long if it is longer
    chunks: int  # of each batch
    top: int  # for `count_below`
    owners: Pointer | None = None  # for each chunk, the segment whose first piece it takes, or -1

    def programs(self, walk: "Walk") -> int:
        counts = self.chunks, self.segments.rows
        return sum([ceil_div(self.segments.batches * count * walk.parts, walk.UNITS) for count in counts])


class Walk(NamedTuple):
    """How one launch divides its work. A unit is one part of one segment's rows, or of one chunk's."""

    parts: int
    blocks: tuple[Block, ...]  # of each of the totals
    UNITS: int  # of a program; in a merge, the chunks of a step
    LANES: int  # threads of a unit
    MERGES: bool = False


def cut(segments: Segments, threads_a_place: int, depth: int = 1) -> Cuts:
    """`depth` threads share the steps of a walk."""
    busy, threads = BUSY_THREADS * hardware(segments.offsets.buffer.device).sms, segments.batches * threads_a_place
    to_fill_the_card = segments.length * threads // busy
    to_match_the_merge = isqrt(segments.length // (segments.rows * depth))
    steps = minimum(maximum(floor_pow2(maximum(to_fill_the_card, to_match_the_merge)), FEWEST_STEPS), MOST_STEPS)
    if not segments.keys:  # each chunk then searches for its segment, which is wasted if short ones fill the card
        steps = where(less(segments.rows * threads * depth, busy), steps, MOST_STEPS)
    size = depth * steps
    return Cuts(segments, size, ceil_div(segments.length, size), floor_pow2(segments.rows))


def merging(parts: int, blocks: Sequence[Block], lanes: int) -> Walk:
    chunks = floor_pow2(MERGED_ELEMENTS // (lanes * sum(block.elements for block in blocks)))
    return Walk(parts, tuple(blocks), min(chunks, MOST_MERGED_CHUNKS), lanes, True)


def launch_walk(
    kernel: Any, cuts: Cuts, walk: Walk, merge: Walk, dtype: torch.dtype, /, num_warps: int, **arguments: Any
) -> None:
    """Launches the walk and its merge. The totals have that dtype."""
    chunks, device = cuts.segments.batches * cuts.chunks, cuts.segments.offsets.buffer.device
    is_wide = cuts.segments.batches * cuts.segments.rows >= INT32_LIMIT
    cuts = cuts._replace(owners=workspace(chunks, torch.int64 if is_wide else torch.int32, device))
    partials = tuple([workspace(chunks * block.width, dtype, device) for block in walk.blocks])
    arguments |= {"launch_pdl": True, "cuts": cuts, "partials": partials}
    launch(kernel, cuts.programs(walk), num_warps=num_warps, walk=walk, **arguments)
    merges = ceil_div(chunks, CHUNKS_A_MERGE.value) * merge.parts
    launch(kernel, merges, num_warps=max(num_warps, 4), walk=merge, **arguments)


def plan_segments(keys: Pointer, length: int, rows: int) -> Segments:
    """Of sorted keys."""
    offsets = workspace(rows + 1, torch.int32, keys.buffer.device)
    arguments: dict[str, Any] = {"offsets": offsets, "rows": rows, "sorted_keys": (keys, length, floor_pow2(length))}
    programs = ceil_div(rows + 1, OFFSETS_BLOCK.value)
    launch(gems_segment_offsets_kernel, programs, max_offset=2 * length, launch_pdl=True, **arguments)
    return Segments(offsets, 1, rows, length, keys)


@triton.jit
def gems_segment_offsets_kernel(
    offsets: tl.tensor, rows: tl.tensor, sorted_keys: tl.tuple, USE_PDL: tl.constexpr
) -> None:
    """offsets[r] = how many keys are below r, for each r up to `rows`."""
    keys, length, top = sorted_keys
    row = tl.program_id(0).to(rows.dtype) * OFFSETS_BLOCK + tl.arange(0, OFFSETS_BLOCK)
    follow_primary(USE_PDL)
    tl.store(offsets + row, count_below(keys, length, row, top), mask=row <= rows)


@triton.jit
def find_piece(cuts: tl.tuple, walk: tl.tuple, OPERATOR: tl.constexpr) -> tl.tuple:
    """What each thread walks. Rows, chunks and places are counted through all batches.

    Returns `at` as `load_block` takes it, the places from which and up to which to walk, the segment's length, the
    chunk, and whether the program has chunks and not whole segments.
    """
    offsets, batches, rows, length = cuts.segments[0], cuts.segments[1], cuts.segments[2], cuts.segments[3]
    first_programs = tl.cdiv(batches * cuts.chunks * walk.parts, walk.UNITS)
    has_chunks = tl.program_id(0) < first_programs
    program = tl.program_id(0) - tl.where(has_chunks, 0, first_programs)
    unit = program * walk.UNITS + tl.arange(0, walk.UNITS * walk.LANES) // walk.LANES
    item, part, each = unit // walk.parts, unit % walk.parts, tl.where(has_chunks, cuts.chunks, rows)
    exists, batch, row = item < batches * each, tl.minimum(item // each, batches - 1), item % each
    place = row * cuts.size
    offsets += batch * (rows + 1)
    if has_chunks:
        if cuts.segments.keys is None:
            row = count_below(offsets + 1, rows - 1, place + 1, cuts.top)
        else:
            row = tl.minimum(tl.load(cuts.segments.keys + place).to(rows.dtype), rows - 1)
    start, stop = tl.load(offsets + row), tl.load(offsets + row + 1)
    is_valid = (start >= 0) & (start <= stop) & (stop <= length)
    if cuts.segments.keys is None:
        tl.device_assert(is_valid, OPERATOR + ": segments must have no negative length, and lie inside the data")
    start, stop, row = start.to(rows.dtype), stop.to(rows.dtype), batch * rows + row
    count = stop - start
    live = exists & is_valid & ((count > cuts.size) == has_chunks)
    if has_chunks:
        live &= (start <= place) & (place < stop)
        piece = tl.where(live, place - start, 0) // cuts.size
        share = tl.cdiv(count, tl.maximum(tl.cdiv(stop, cuts.size) - tl.cdiv(start, cuts.size), 1))
        start, stop = start + piece * share, tl.minimum(start + (piece + 1) * share, stop)
        if cuts.owners is not None:
            tl.store(cuts.owners + item, tl.where(live & (piece == 0), row, -1), mask=exists & (part == 0))
    start, stop = batch * length + start, batch * length + tl.where(live, stop, start)
    return (row, part, live), (start, stop), count, item, has_chunks


@triton.jit
def leave(partials: tl.tuple, at: tl.tuple, blocks: tl.tuple, totals: tl.tuple) -> None:
    """Each of the totals goes to a matrix of its own."""
    for k in tl.static_range(len(totals)):
        store_block(partials[k], at, blocks[k], totals[k])


@triton.jit
def owner_at(cuts: tl.tuple, walk: tl.tuple, turn: tl.tensor) -> tl.tuple:
    """In a merge: this program's chunk of that turn, and the segment that it is to finish, or -1."""
    chunk = tl.program_id(0) // walk.parts * CHUNKS_A_MERGE + turn
    owner = tl.load(cuts.owners + chunk, mask=chunk < cuts.segments.batches * cuts.chunks, other=-1)
    return chunk, owner.to(chunk.dtype)


@triton.jit
def merged(
    cuts: tl.tuple, walk: tl.tuple, partials: tl.tuple, chunk: tl.tensor, row: tl.tensor, RULES: tl.tuple
) -> tl.tuple:
    """The totals of the segment whose first piece is that chunk's, its `at`, and its length."""
    DTYPE: tl.constexpr = partials[0].dtype.element_ty
    offset = cuts.segments.offsets + row + row // cuts.segments.rows
    start, stop = tl.load(offset).to(row.dtype), tl.load(offset + 1).to(row.dtype)
    pieces, part = tl.cdiv(stop, cuts.size) - tl.cdiv(start, cuts.size), tl.program_id(0) % walk.parts
    nothing = no_totals(walk.UNITS * walk.LANES, walk.blocks, DTYPE, RULES)
    totals, unit = nothing, tl.arange(0, walk.UNITS * walk.LANES) // walk.LANES
    for first in range(0, pieces, walk.UNITS):
        piece = first + unit
        terms = ()  # type: tl.tuple
        for k in tl.static_range(len(partials)):
            term = load_block(partials[k], (chunk + piece, part, piece < pieces), walk.blocks[k], DTYPE)
            terms += (tl.where((piece < pieces)[:, None], term, nothing[k]),)
        totals = joined(totals, terms, RULES)
    return collapsed(totals, walk.UNITS, walk.LANES, RULES), (row, part, unit == 0), stop - start
