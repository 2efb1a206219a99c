"""Segmented reduce: combines the runs of equal keys among sorted rows, in an order that the keys alone decide.

A program takes an equal chunk of the sorted rows and a strip of columns, and divides the chunk among thread groups.
A group finishes the runs that lie inside its share. The program then joins runs across its groups, and leaves the
chunk's first and last run in the workspace. Those are sorted rows again, so the same kernel finishes them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...runtime.device import Hardware, hardware
from ...runtime.operand import Pointer, contiguous_strides
from ...runtime.plan import Int64
from ...runtime.scalars import BITS
from ...runtime.sizes import ceil_div, ceil_pow2, maximum, minimum
from ...runtime.tracing import launch, workspace
from ..common.access import offset_of, strides_of, unravel
from ..common.columns import Columns, load_columns, parts_for, store_columns
from ..common.dtypes import Bias, computed_in, scaled, widen
from ..common.pdl import follow_primary
from ..common.reductions import combine, divide, identity
from ..common.tiling import SECTOR_BYTES
from ..sort.choice import plan_sort
from ..sort.rows import Rows
from .row_gather import RowGather, gather_rows

THREADS = 256
UNROLL = 4
SHORT_UNROLL = 2  # where a row takes more registers for each byte; with 4, such sums took a tenth longer
FAR_BEYOND_CACHE = 8  # times its size, from which gathered rows mostly miss it; SHORT_UNROLL then took a quarter longer
STRIP_BYTES = (512, 256, 128)
GATHERED_STRIP_BYTES = (256, 128)  # with 512, less of a strip stayed cached, and graphs took a tenth longer
FINAL_STRIP_BYTES = 32  # the workspace is in the cache, and narrow strips finish it in few steps
MOST_STEPS = 64  # 16 took a tenth longer on large sums
MOST_LANES = 64  # to which a strip may grow, to take in a ragged one
STEPS_A_LANE = 4  # a narrow thread group uses its cache lines over several steps, so they must be few to stay
FINAL_STEPS = 16  # up to here, one chunk takes less time than a second launch
RESIDENT = 3  # programs whose registers fit an SM
WAVES = 4  # of programs, from which the last one's idle SMs cost little
WORKSPACE_BYTES_A_ROW = 24  # with the sort's 16, no more than PyTorch's sort takes


class Split(NamedTuple):
    lanes: int  # threads of a thread group, each with one vector of columns
    steps: int  # rows of a thread group
    chunks: int
    strips: int


class _Rule(NamedTuple):
    reduce: str  # as in reductions.py
    mean: bool  # whether a sum is divided by its terms
    fresh: bool  # whether the old value is no term


def has_ragged_rows(rows: Rows) -> bool:
    """Whether they are wide, yet have no vectors. Neighbouring strips then share sectors."""
    return rows.vector == 1 and rows.access.row_bytes >= 2 * STRIP_BYTES[-1]


def choose_parts(rows: Rows, gather: RowGather | None) -> int:
    """As columns.py describes them."""
    if not rows.are_contiguous or (gather and (gather.ties or gather.heads != 1)):
        return 1
    return parts_for(rows.width // rows.vector, rows.vector * rows.access.table.dtype.itemsize)


def choose_split(
    length: int, rows: Rows, card: Hardware, strips_bytes: tuple[int, ...], unroll: int, first: bool, parts: int = 1
) -> Split:
    """Wide strips read memory best, and narrow ones need less workspace to fill the card."""
    dtype, threads_a_row = rows.access.table.dtype, ceil_div(rows.width // rows.vector, parts)
    fewest_rows = ceil_div(2 * rows.width * computed_in(dtype).itemsize, WORKSPACE_BYTES_A_ROW) if first else 0
    # Where adjacent columns alone fill the card, few rows are better walked by one group than joined across many.
    is_wide = threads_a_row >= WAVES * RESIDENT * THREADS * card.sms
    is_wide = is_wide and rows.access.row_bytes >= SECTOR_BYTES and rows.columns[0].values <= rows.vector
    most_groups = ceil_pow2(ceil_div(length, MOST_STEPS if is_wide else UNROLL))
    for strip_bytes in strips_bytes if first else (FINAL_STRIP_BYTES,):
        lanes = minimum(strip_bytes // (parts * rows.vector * dtype.itemsize), 32)
        lanes = minimum(maximum(lanes, THREADS // most_groups), ceil_pow2(threads_a_row))
        if parts > 1:  # equal strips, so that none is mostly empty
            strips = maximum(threads_a_row // lanes, ceil_div(threads_a_row, maximum(lanes, MOST_LANES)))
            lanes = ceil_div(threads_a_row, strips)
        groups, strips = THREADS // lanes, ceil_div(threads_a_row, lanes)
        steps = ceil_div(length, groups)
        if steps > FINAL_STEPS:
            to_fill_the_card = minimum(ceil_div(steps * strips, RESIDENT * card.sms), MOST_STEPS, STEPS_A_LANE * lanes)
            steps = minimum(steps, maximum(to_fill_the_card, ceil_div(fewest_rows, groups)))
        steps = ceil_div(steps, unroll) * unroll
        chunks = ceil_div(length, groups * steps)
        if chunks * strips >= 2 * card.sms:
            break
    return Split(lanes, steps, chunks, strips)


def plan_segmented_reduce(
    rows: Rows,
    reduce: str | None,
    alpha: Int64 | None = None,
    mean: bool = False,
    include_self: bool = True,
    gather: RowGather | None = None,
    sorted_keys: Pointer | None = None,
    order: Pointer | None = None,
    bias: Bias | None = None,
) -> None:
    """With `mean` each sum is divided by the number of its terms. Without `include_self`, the table's value is none.

    Given the `sorted_keys`, no sort runs, so a fresh table must be zero already.
    The rows are then in order, or in `order`.
    `bias` is a tensor like the table, and a factor. Their unrounded product then stands for the table's value.
    """
    access, width, where = rows.access, rows.width, rows.access.table.device
    table, values = access.cast(access.table.dtype if reduce else BITS[access.table.dtype.itemsize])
    vectors_a_row, sizes, in_table, in_values = rows.column_axes
    sources = (tuple([axis.size for axis in rows.axes]), strides_of(rows.axes).in_values, in_values)
    max_offset = maximum(access.max_offset, gather.max_offset if gather else 0)
    if gather:
        sources = (gather.values.shape[:1], gather.values.strides[:1], in_values)

    keys, order = (sorted_keys, order) if sorted_keys else plan_sort(rows)
    length, first, strips_bytes = rows.length, True, STRIP_BYTES if order else GATHERED_STRIP_BYTES
    shares_sectors = access.row_bytes < SECTOR_BYTES or has_ragged_rows(rows)
    while length:
        parts = choose_parts(rows, gather) if first else 1
        unroll = SHORT_UNROLL if gather or parts > 1 or has_ragged_rows(rows) else UNROLL
        if gather and not gather.ties and gather.values.span_bytes > FAR_BEYOND_CACHE * hardware(where).cache_bytes:
            unroll = UNROLL if parts == 1 else unroll
        split = choose_split(length, rows, hardware(where), strips_bytes, unroll, first, parts)
        left = 2 * split.chunks if split.chunks > 1 else 0
        partials = workspace(left * width, computed_in(table.dtype), where)
        partial_keys = workspace((1 + mean) * left, keys.dtype, where)
        launch(
            gems_segmented_reduce_kernel,
            split.chunks * split.strips,
            max_offset=maximum(max_offset, length + THREADS * split.steps),
            launch_pdl=True,
            table=table,
            values=values,
            sorted_keys=(keys, length, rows.no_key),
            order=order,
            gather=gather.arguments(vectors_a_row) if gather else (None,),
            partials=partials,
            partial_keys=partial_keys,
            alpha=alpha,
            bias=bias,
            steps=split.steps,
            unit=rows.unit,
            columns=(vectors_a_row, split.lanes, sizes, in_table),
            sources=sources,
            RULE=_Rule(reduce or "last", mean, rows.fresh or not include_self),
            THREADS=THREADS,
            UNROLL=unroll,
            SPLIT=Columns(rows.vector, parts, "" if shares_sectors or parts > 1 else "evict_first"),
        )
        values, keys, order, gather, length, first = partials, partial_keys, None, None, left, False
        sources = ((length,), (width,), contiguous_strides((*reversed(sizes), rows.vector))[-2::-1])


@triton.jit
def gems_segmented_reduce_kernel(
    table: tl.tensor,
    values: tl.tensor,
    sorted_keys: tl.tuple,
    order: tl.tensor,
    gather: tl.tuple,
    partials: tl.tensor,
    partial_keys: tl.tensor,
    alpha: tl.tensor,
    bias: tl.tuple,
    steps: tl.tensor,
    unit: tl.tensor,
    columns: tl.tuple,
    sources: tl.tuple,
    RULE: tl.tuple,
    THREADS: tl.constexpr,
    UNROLL: tl.constexpr,
    SPLIT: tl.tuple,
    USE_PDL: tl.constexpr,
) -> None:
    """table[key, :] = reduce(itself, alpha * the reduction of values[order[i], :] over the i with keys[i] == key).

    keys, order: [length], sorted by key; without `order`, the rows are in order. A key's row starts at key * unit.
    gather: see `RowGather`.
    partials: [2 * chunks, width], and partial_keys: [2 * chunks], followed for a mean by as many counts of terms.
    A group of `lanes` threads takes `steps` rows.
    """
    HAS_COUNTS: tl.constexpr = RULE.mean and order is None and gather[0] is None
    keys, length, no_key = sorted_keys
    vectors_a_row, lanes, column_sizes, columns_in_table = columns
    row_sizes, rows_in_values, columns_in_values = sources
    strips, groups = tl.cdiv(vectors_a_row, lanes * SPLIT.parts), THREADS // lanes
    thread = tl.arange(0, THREADS)
    chunk, strip, group = tl.program_id(0) // strips, tl.program_id(0) % strips, thread // lanes
    if order is None and gather[0] is not None:  # one strip of the values at a time, so that more of it stays cached
        chunks = tl.cdiv(length, groups * steps)
        chunk, strip = tl.program_id(0) % chunks, tl.program_id(0) // chunks
    column = strip * lanes * SPLIT.parts + thread - group * lanes
    in_row, spread = (
        (column < vectors_a_row) & (group < groups),
        ((vectors_a_row - column) * SPLIT.vector, lanes * SPLIT.vector, 1),
    )
    in_table = offset_of(unravel(column, column_sizes), columns_in_table)
    table += in_table
    olds = table if bias is None else bias.matrix + in_table
    values += offset_of(unravel(column, column_sizes), columns_in_values)
    chunk_start = chunk * groups * steps
    start = chunk_start + group * steps
    follow_primary(USE_PDL)
    first_key, last_key = _key_at(sorted_keys, start), _key_at(sorted_keys, start + steps - 1)

    nothing = identity([THREADS, SPLIT.parts * SPLIT.vector], partials.dtype.element_ty, RULE.reduce)
    head, total, key = nothing, nothing, first_key
    # How many terms those two hold. The compiler drops the counting unless a mean needs it.
    head_terms, terms = tl.zeros([THREADS], length.dtype), tl.zeros([THREADS], length.dtype)
    for step in range(0, steps, UNROLL):
        # All loads come first: the compiler cannot move one above a store that might alias it.
        loaded = ()  # type: tl.tuple
        for ahead in tl.static_range(UNROLL):
            place = start + step + ahead
            row = place if order is None else tl.load(order + place, mask=place < length, other=0).to(length.dtype)
            next_key = _key_at(sorted_keys, tl.minimum(place + 1, start + steps - 1))
            wanted = in_row & (key != no_key)
            if gather[0] is None:
                source = values + offset_of(unravel(row, row_sizes), rows_in_values)
                item = load_columns(source, spread, wanted, SPLIT, SPLIT.eviction)
            else:
                matrix = row_sizes[0], rows_in_values[0]
                item = gather_rows(values, matrix, gather, (row, key, unit, column), spread, wanted, SPLIT)
            held = tl.load(keys + length + place, mask=wanted).to(length.dtype) if HAS_COUNTS else 1
            finishes = wanted & (key != next_key) & (key != first_key)
            old = _load_old(olds + key * unit, spread, bias, finishes, RULE, SPLIT)
            loaded += ((item, terms * 0 + held, old, key, key != next_key, finishes),)
            key = next_key
        for ahead in tl.static_range(UNROLL):
            item, item_terms, old, item_key, ends, finishes = loaded[ahead]
            total, terms = combine(total, widen(item), RULE.reduce), terms + item_terms
            if RULE.mean and RULE.fresh and gather[0] is not None:  # a division for each column took half as long again
                average = total * divide(tl.full([THREADS], 1, total.dtype), terms)[:, None]
                result = _new_value(old, average, terms, finishes, alpha, RULE, False)
            else:
                result = _new_value(old, total, terms, finishes, alpha, RULE, RULE.mean)
            store_columns(table + item_key * unit, result, spread, finishes, SPLIT)
            ends_head = ends & (item_key == first_key)
            head, head_terms = tl.where(ends_head[:, None], total, head), tl.where(ends_head, terms, head_terms)
            total, terms = tl.where(ends[:, None], nothing, total), tl.where(ends, 0, terms)

    # Each thread group's last run takes in the earlier thread groups' parts of that run, by doubling.
    distance = tl.cast(1, lanes.dtype)
    while distance < groups:
        joins = (group >= distance) & (_key_at(sorted_keys, start + steps - 1 - distance * steps) == last_key)
        total = tl.where(joins[:, None], combine(_from_earlier(total, distance * lanes), total, RULE.reduce), total)
        if RULE.mean:
            terms += tl.where(joins, _from_earlier(terms, distance * lanes), 0)
        distance *= 2
    joins = (group > 0) & (_key_at(sorted_keys, start - 1) == first_key)
    head = tl.where(joins[:, None], combine(_from_earlier(total, lanes), head, RULE.reduce), head)
    if RULE.mean:
        head_terms += tl.where(joins, _from_earlier(terms, lanes), 0)

    has_neighbours = groups * steps < length
    chunk_first = _key_at(sorted_keys, chunk_start)
    chunk_last = _key_at(sorted_keys, chunk_start + groups * steps - 1)
    is_last = group == groups - 1
    last_ends = is_last | (_key_at(sorted_keys, start + steps) != last_key)
    ends_here = in_row & (first_key != last_key), in_row & last_ends
    partials += (2 * chunk * vectors_a_row + column) * SPLIT.vector
    partial_terms = partial_keys + 2 * (tl.cdiv(length, groups * steps) + chunk)
    for side in tl.static_range(2):
        run, run_terms, run_key = (head, total)[side], (head_terms, terms)[side], (first_key, last_key)[side]
        is_partial = has_neighbours & ((run_key == chunk_first) | (run_key == chunk_last))
        complete = ends_here[side] & ~is_partial & (run_key != no_key)
        earlier = _load_old(olds + run_key * unit, spread, bias, complete, RULE, SPLIT)
        finished = _new_value(earlier, run, run_terms, complete, alpha, RULE, RULE.mean)
        store_columns(table + run_key * unit, finished, spread, complete, SPLIT)
        slot = partials + tl.where(run_key == chunk_last, vectors_a_row * SPLIT.vector, 0)
        store_columns(slot, run, spread, ends_here[side] & is_partial, SPLIT)
        if RULE.mean:
            counts = ends_here[side] & is_partial & (column == 0)
            tl.store(partial_terms + tl.where(run_key == chunk_last, 1, 0), run_terms, mask=counts)
    if has_neighbours:
        store_columns(partials, nothing, spread, in_row & is_last & (chunk_first == chunk_last), SPLIT)
        tl.store(partial_keys + 2 * chunk, chunk_first)
        tl.store(partial_keys + 2 * chunk + 1, chunk_last)
        if RULE.mean:
            tl.store(partial_terms, 0, mask=chunk_first == chunk_last)


@triton.jit
def _key_at(sorted_keys: tl.tuple, place: tl.tensor) -> tl.tensor:
    keys, length, no_key = sorted_keys
    return tl.load(keys + place, mask=(place >= 0) & (place < length), other=no_key).to(no_key.dtype)


@triton.jit
def _from_earlier(totals: tl.tensor, threads: tl.tensor) -> tl.tensor:
    # Flat, because Triton turns a gather of higher rank into hundreds of shuffles.
    SIZE: tl.constexpr = totals.numel
    source = tl.maximum(tl.arange(0, SIZE) - threads.to(tl.int32) * (SIZE // totals.shape[0]), 0)
    return tl.reshape(tl.gather(tl.reshape(totals, [SIZE]), source, axis=0), totals.shape)


@triton.jit
def _load_old(
    starts: tl.tensor, spread: tl.tuple, bias: tl.tuple, mask: tl.tensor, RULE: tl.tuple, SPLIT: tl.tuple
) -> tl.tensor:
    if RULE.fresh or RULE.reduce == "last":
        old = tl.zeros([starts.shape[0], SPLIT.parts * SPLIT.vector], starts.dtype.element_ty)
    else:
        old = load_columns(starts, spread, mask, SPLIT)
    if bias is not None:
        old = scaled(widen(old), bias.factor)
    return old


@triton.jit
def _new_value(
    old: tl.tensor,
    total: tl.tensor,
    terms: tl.tensor,
    mask: tl.tensor,
    alpha: tl.tensor,
    RULE: tl.tuple,
    MEAN: tl.constexpr,
) -> tl.tensor:
    total = scaled(total, alpha)
    if not RULE.fresh or RULE.reduce == "add":  # a sum starts at 0.0, as in PyTorch
        total = combine(widen(old), total, RULE.reduce)
    if MEAN:  # dividing 0 takes a slow path, which unfinished sums are spared
        total = divide(tl.where(mask[:, None], total, 1), (terms if RULE.fresh else terms + 1)[:, None])
    return total
