"""Adds in shared memory: a program sums its terms into a private copy of their destinations, and then updates those.

The table is seen as [line, bound, column], with any strides. A tile is some lines by the whole bound by a strip of
columns. Where tiles are too few for the card, several copies of each share its picks.

A mean of 16-bit floats must repeat bit for bit. A first pass finds each destination's largest term, and the second
rounds the terms to a grid so far below it that every partial sum is exact in fp64. Their order then cannot matter.
"""

import math
from typing import NamedTuple, cast

import triton
import triton.language as tl

from ...runtime.compat import smem
from ...runtime.device import Hardware, hardware
from ...runtime.operand import VECTOR_BYTES
from ...runtime.plan import Int64
from ...runtime.sizes import ceil_div, floor_pow2, maximum, minimum
from ...runtime.tracing import launch
from ..common.access import Access, Axis, coalesce, offset_of, strides_of, vectorize
from ..common.dtypes import computed_in, scaled
from ..common.pdl import follow_primary
from ..common.reductions import divide
from ..common.tiling import SECTOR_BYTES, Side, digits_of, radices
from .write import has_vector_atomics, may_stall

DEPTH = 2  # terms that a thread loads ahead
RESIDENT = 2048  # threads of an SM
FEWEST_THREADS, MOST_THREADS = 256, 1024
MOST_TERMS = 16  # for a thread; more would save little of the work that its start takes
WIDEST_STRIP, NARROWEST_STRIP = 32, 4
SHORT_RUN = 8  # neighbouring terms that one thread may take, so that fewer threads collide
TERMS_A_SLOT = 2  # that each copy should take in
TERMS_A_COPY = 4  # for each slot, from which copies rather than narrower strips are to fill the card
LAUNCH_TERMS = 8  # that a thread adds in the time of a second launch
SPEEDUP = 4  # of adds in shared memory over atomics in the L2 cache
MANY_REPEATS = 16
FEW_PICKS, FEW_WAVES = 16, 3
SPARSEST = 8  # destinations for each term, where atomics would take more passes over memory


class Tile(NamedTuple):
    outer: list[Axis]  # the axes of a line's number; this and `inner` come fastest first
    along: Axis
    inner: list[Axis]  # and of a column's
    lines: int
    lanes: int  # threads that share a line and a column
    strip: int
    threads: int
    copies: int = 1

    @property
    def shape(self) -> tuple[int, int]:
        """The lines and the columns of the whole table."""
        return math.prod([axis.size for axis in self.outer]), math.prod([axis.size for axis in self.inner])

    @property
    def grid(self) -> tuple[int, int, int]:
        return ceil_div(self.shape[1], self.strip), ceil_div(self.shape[0], self.lines), self.copies


def is_exact(access: Access, mean: bool) -> bool:
    return mean and access.table.dtype.is_floating_point and access.table.dtype.itemsize == 2


def fills_card(terms: int, access: Access, card: Hardware) -> bool:
    """Whether threads that each take `terms` in turn are done before the whole card's atomics would be."""
    return terms <= LAUNCH_TERMS + SPEEDUP * access.positions // (card.sms * RESIDENT)


def rereads_memory(access: Access, tile: Tile, card: Hardware) -> bool:
    """Whether the values or the index are fast along an axis that a tile leaves out, and too large for the cache."""
    spanned = [tile.along, *_leading(tile.inner, tile.strip), *_leading(tile.outer, tile.lines)]
    whole = [tile.along, *tile.inner, *tile.outer]
    of_whole, of_tile = strides_of(whole), strides_of(spanned)
    for dtype, strides, in_spanned in (
        (access.table.dtype, of_whole.in_values, of_tile.in_values),
        (access.indices[0].pointer.dtype, of_whole.in_indices[0], of_tile.in_indices[0]),
    ):
        in_tile = [stride for stride in in_spanned if stride]
        elements = math.prod([axis.size for axis, stride in zip(whole, strides, strict=True) if stride])
        is_large = elements * dtype.itemsize > card.cache_bytes
        if is_large and in_tile and minimum(*in_tile) > minimum(*filter(None, strides)):
            return True
    return False


def _leading(axes: list[Axis], extent: int) -> list[Axis]:
    """The axes that move within the first `extent` positions."""
    return [axis for k, axis in enumerate(axes) if math.prod([faster.size for faster in axes[:k]]) < extent]


def has_few_terms(access: Access, card: Hardware) -> bool:
    """A lone term has nothing to join, and a few waves of atomics within sectors end before the tiles would."""
    is_short = access.indices[0].bound * access.step * access.table.dtype.itemsize <= SECTOR_BYTES
    is_small = access.picks < FEW_PICKS and access.positions <= FEW_WAVES * RESIDENT * card.sms
    return access.picks == 1 or (is_short and is_small and not may_stall(access))


def private_sums_pay(access: Access, mean: bool = False, old: str = "kept") -> bool:
    """The arguments are those of `plan_private_sums`."""
    if (tile := choose_tile(access, mean, old)) is None:
        return False
    (index,), picks, card = access.indices, tile.along.size, hardware(access.table.device)
    if not is_exact(access, mean) and rereads_memory(access, tile, card):  # an exact mean would be sorted instead
        return False
    vector = vectorize(access, coalesce(access.axes)) if has_vector_atomics(access) else 1
    if access.row_bytes >= SECTOR_BYTES:  # atomics then fill their sectors
        repeats_enough = vector == 1 and picks >= MANY_REPEATS * index.bound
    elif mean or old == "dropped" or (old == "absent" and 2 * access.table.span_bytes > card.cache_bytes):
        repeats_enough = SPARSEST * picks >= index.bound
    else:
        is_transposed = index.step > 1 and not tile.inner  # so that the tile goes out no faster than atomics do
        repeats_enough = picks >= (MANY_REPEATS if is_transposed else vector) * index.bound
        repeats_enough = repeats_enough and (old == "absent" or not has_few_terms(access, card))
    terms = maximum(picks // tile.copies, index.bound) // tile.lanes
    return repeats_enough and fills_card(terms // (2 if mean else 1), access, card)  # a mean has two kinds of atomics


def choose_tile(access: Access, mean: bool, old: str) -> Tile | None:
    """None if the access has another form, or no tile fits shared memory."""
    card, dtype, axes = hardware(access.table.device), computed_in(access.table.dtype), coalesce(access.axes)
    index, picks = access.indices[0], [k for k, axis in enumerate(axes) if not axis.table]
    if len(access.indices) > 1 or index.inner or len(picks) > 1 or dtype.itemsize < 4:
        return None
    place = picks[0] if picks else sum([axis.table < index.step for axis in axes])
    along = axes.pop(place) if picks else Axis(1, 0, 0, (0,))
    tile = Tile(axes[place:], along, axes[:place], 1, 1, 1, FEWEST_THREADS)
    (lines, columns), room = tile.shape, card.smem_bytes - VECTOR_BYTES
    column_bytes = index.bound * _slot_bytes(access, mean, old)
    if column_bytes * minimum(columns, NARROWEST_STRIP) > room:
        return None

    # A strip is as wide as leaves room for a full SM, and enough tiles for the card; but it should fill a sector.
    has_copies = not mean and old == "kept" and dtype == access.table.dtype  # only those can finish with atomics
    copies = maximum(along.size // (TERMS_A_COPY * index.bound), 1) if has_copies and columns > WIDEST_STRIP else 1
    wanted = minimum(room // 2 // column_bytes, copies * lines * columns // card.sms, WIDEST_STRIP)
    strip = floor_pow2(minimum(maximum(wanted, SECTOR_BYTES // access.table.dtype.itemsize), room // column_bytes))
    if columns < 2 * strip and columns * column_bytes <= room:
        strip = columns
    threads, share = FEWEST_THREADS, room // RESIDENT
    while threads < MOST_THREADS and threads * share < strip * column_bytes:
        threads *= 2
    terms = minimum(maximum(access.positions // (card.sms * RESIDENT), DEPTH), MOST_TERMS)
    to_coalesce = minimum(ceil_div(along.size, SHORT_RUN), 8 // strip)
    lanes = maximum(ceil_div(maximum(along.size, index.bound), terms), to_coalesce)
    spare = floor_pow2(minimum(threads // (strip * lanes), threads * share // (strip * column_bytes)))
    if columns > strip:
        tile = tile._replace(strip=minimum(strip * spare, columns))
        tile = tile._replace(lines=minimum(strip * spare // tile.strip, lines))
    else:
        tile = tile._replace(lines=minimum(spare, lines), strip=strip)
    tile = tile._replace(lanes=threads // (tile.lines * tile.strip), threads=threads)
    if not has_copies:
        return tile
    resident = minimum(RESIDENT // threads, room // (tile.lines * tile.strip * column_bytes))
    most = along.size // maximum(TERMS_A_SLOT * index.bound, 2 * DEPTH * tile.lanes)
    return tile._replace(copies=maximum(minimum(resident * card.sms // math.prod(tile.grid), most), 1))


def _slot_bytes(access: Access, mean: bool, old: str) -> int:
    """A sum, perhaps a count of terms, and for an exact sum the largest term."""
    sum_bytes = 8 + 4 if is_exact(access, mean) else computed_in(access.table.dtype).itemsize
    return sum_bytes + 4 * (mean or old == "dropped")


def plan_private_sums(access: Access, alpha: Int64 | None = None, mean: bool = False, old: str = "kept") -> None:
    """A destination's `old` value is "kept" as a term, "dropped" if it gets others, or "absent", as in new memory."""
    (index,), tile = access.indices, cast(Tile, choose_tile(access, mean, old))
    slots, slot_bytes = tile.lines * tile.strip * index.bound, _slot_bytes(access, mean, old)
    smem_bytes = ceil_div(slots * slot_bytes, VECTOR_BYTES) * VECTOR_BYTES
    launch(
        gems_private_sums_kernel,
        math.prod(tile.grid),
        max_offset=maximum(access.max_offset, tile.along.size + tile.copies + 2 * DEPTH * tile.threads),
        launch_pdl=True,
        extra_smem=smem_bytes,
        table=access.table.pointer,
        values=access.values,
        alpha=alpha,
        grid=radices(tile.grid),
        tile=radices((tile.strip, tile.lanes, tile.lines)),
        outer=Side.of(tile.outer),
        inner=Side.of(tile.inner),
        along=(tile.along.size, ceil_div(tile.along.size, tile.copies), tile.along.values, *tile.along.indices),
        lookup=index,
        smem_bytes=smem_bytes,
        headroom=(tile.along.size + 1).bit_length() if is_exact(access, mean) else None,
        MEAN=mean,
        OLD=old,
        WRAP=access.wraps,
        THREADS=tile.threads,
        DEPTH=DEPTH,
    )


@triton.jit
def gems_private_sums_kernel(
    table: tl.tensor,
    values: tl.tensor,
    alpha: tl.tensor,
    grid: tl.tuple,
    tile: tl.tuple,
    outer: tl.tuple,
    inner: tl.tuple,
    along: tl.tuple,
    lookup: tl.tuple,
    smem_bytes: tl.tensor,
    headroom: tl.tensor,
    MEAN: tl.constexpr,
    OLD: tl.constexpr,
    WRAP: tl.constexpr,
    THREADS: tl.constexpr,
    DEPTH: tl.constexpr,
    USE_PDL: tl.constexpr,
    OPERATOR: tl.constexpr,
) -> None:
    """table[line, b, column] += alpha * the sum of values[line, j, column] over the j with index[line, j, column] == b.

    With MEAN it is then divided by its terms. `plan_private_sums` describes OLD. `grid` has the radices of a program's
    (strip, lines, copy), and `tile` those of a thread's (column, lane, line). `outer` numbers the lines, and `inner`
    the columns. A copy takes a `share` of `count` j.
    With `headroom`, the bits that a sum may outgrow its largest term by, sums are exact.
    """
    SUM: tl.constexpr = tl.float32 if table.dtype.element_ty.primitive_bitwidth == 16 else table.dtype.element_ty
    SLOT: tl.constexpr = SUM if headroom is None else tl.float64
    COUNTS: tl.constexpr = MEAN or OLD == "dropped"
    count, share, values_step, index_step = along
    index, bound, table_step = lookup.pointer, lookup.bound, lookup.step
    strip, lanes, lines = tile.leading[0].size, tile.leading[1].size, tile.last
    # A thread keeps one line and one column, so that it finds their offsets once.
    item = tl.arange(0, THREADS * DEPTH)
    program, _in_grid = digits_of(tl.program_id(0).to(count.dtype), grid)
    thread, live = digits_of((item % THREADS).to(count.dtype), tile)
    column, in_columns = digits_of(program[0] * strip + thread[0], inner.radices)
    line, in_lines = digits_of(program[1] * lines + thread[2], outer.radices)
    live &= in_columns & in_lines
    table += offset_of(line, outer.strides.in_table) + offset_of(column, inner.strides.in_table)
    values += offset_of(line, outer.strides.in_values) + offset_of(column, inner.strides.in_values)
    index += offset_of(line, outer.strides.in_indices[0]) + offset_of(column, inner.strides.in_indices[0])
    lane, first_slot = thread[1] + item // THREADS * lanes, thread[2] * bound * strip + thread[0]
    first_j, last_j = program[2] * share, tl.minimum(count, (program[2] + 1) * share)
    shared, slots = smem.base(smem_bytes), lines * bound * strip
    first_count = slots * (SLOT.primitive_bitwidth // 32)
    faults, contended = tl.zeros_like(item), is_contended(lanes, share)

    follow_primary(USE_PDL)
    for PASS in tl.static_range(1 if headroom is None else 2):
        j = first_j + lane
        pending = live & (j < last_j)
        place = tl.load(index + j * index_step, mask=pending, other=0)
        addend = tl.load(values + j * values_step, mask=pending, other=0)
        if PASS == 0:
            for cleared in range(0, smem_bytes // 4, 4 * THREADS):
                words = cleared + 4 * tl.arange(0, THREADS)
                smem.clear_four(shared, words, words < smem_bytes // 4)
        tl.debug_barrier()
        for _ in range(first_j, last_j, DEPTH * lanes):
            j += DEPTH * lanes
            upcoming = live & (j < last_j)
            next_place = tl.load(index + j * index_step, mask=upcoming, other=0)
            next_addend = tl.load(values + j * values_step, mask=upcoming, other=0)
            if WRAP:
                place = tl.where(place < 0, place + bound, place).to(place.dtype)
            valid = (place >= 0) & (place < bound)
            faults |= (~valid).to(tl.int32)
            slot, adds = tl.where(pending & valid, first_slot + place.to(bound.dtype) * strip, 0), pending & valid
            if headroom is None:
                smem.add(shared, slot, addend.to(SUM), adds, contended)
            elif PASS == 0:
                smem.keep_largest(shared, first_count + slots + slot, _exponent(addend.to(SUM)), adds)
            else:
                largest = smem.load_sum(shared, first_count + slots + slot, tl.int32)
                smem.add(shared, slot, _on_grid(addend.to(SUM), largest + headroom), adds, contended)
            if COUNTS and PASS == 0:
                smem.add(shared, first_count + slot, tl.full(item.shape, 1, tl.int32), adds, contended)
            place, addend, pending = next_place, next_addend, upcoming
    in_bounds = tl.max(faults) == 0  # this is also the reduction that `smem` asks for
    tl.debug_barrier()

    for first in range(0, bound, DEPTH * lanes):
        wanted = live & (first + lane < bound)
        places, own = table + (first + lane) * table_step, tl.where(wanted, first_slot + (first + lane) * strip, 0)
        total = smem.load_sum(shared, own, SLOT).to(SUM)
        terms = smem.load_sum(shared, first_count + own, tl.int32) if COUNTS else (total != 0).to(tl.int32)
        total = scaled(total, alpha)
        if OLD != "absent":
            wanted &= terms > 0
        if OLD == "kept" and not MEAN and table.dtype.element_ty == SUM:
            tl.atomic_add(places, total, mask=wanted, sem="relaxed")
        else:
            if OLD == "kept":
                total, terms = total + tl.load(places, mask=wanted).to(SUM), terms + 1
            tl.store(places, divide(tl.where(wanted, total, 1), tl.maximum(terms, 1)) if MEAN else total, mask=wanted)
    tl.device_assert(in_bounds, OPERATOR + ": index out of bounds")


@triton.jit
def is_contended(lanes: tl.tensor, terms: tl.tensor) -> tl.tensor:
    """For that many threads on one line and column. Joining failed adds halved the time of skewed indices there, and
    elsewhere added up to a half."""
    return (lanes >= 128) & (terms >= 8 * lanes)


@triton.jit
def _exponent(terms: tl.tensor) -> tl.tensor:
    """Of fp32 values, with its bias of 127."""
    return (terms.to(tl.int32, bitcast=True) >> 23) & 0xFF


@triton.jit
def _on_grid(terms: tl.tensor, top: tl.tensor) -> tl.tensor:
    """The terms in fp64, rounded so that all sums whose `_exponent` is at most `top` are exact."""
    shifter = (((top.to(tl.int64) + (1023 - 127 + 2)) << 52) | (1 << 51)).to(tl.float64, bitcast=True)
    return (terms.to(tl.float64) + shifter) - shifter
