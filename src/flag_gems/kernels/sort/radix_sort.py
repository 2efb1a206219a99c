"""A stable radix sort of just the bits that the keys have, with 32-bit row numbers. It needs shared memory.

Each pass counts every block's digits, sums the counts over the blocks, and moves the rows. With few blocks, the
launches would take longer than their work, so the move does its own sums, and counts for the next pass.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ...runtime.compat import smem
from ...runtime.operand import Operand, Pointer
from ...runtime.plan import Int64
from ...runtime.sizes import ceil_div, maximum
from ...runtime.tracing import launch, workspace
from ..common.access import assert_in_bounds
from ..common.clear import clear, zeroed_flag
from ..common.pdl import chained, follow_primary
from .rows import BLOCK as KEYS_BLOCK
from .rows import Rows, Sorted, keys_of, launch_on_rows, plan_keys

MOST_BITS = 9
ITEMS = 8
LEAST_ROWS_TO_CHECK = 1 << 20  # from which the check for sorted keys adds little to a sort
FEW_BLOCKS = 32  # beyond, the atomics that count skewed keys take longer than the launches that they save
BLOCKS_A_STEP = tl.constexpr(16)  # whose counts a move loads at once
SCAN_BLOCKS, SCAN_DIGITS = 256, 8
SMEM_BYTES = 36 * 1024  # the most that a pass asks for


def plan_radix_sort(rows: Rows, into: Operand | None = None, stale: Pointer | None = None) -> Sorted:
    """If `stale` points at 0 when they start, the launches do nothing."""
    where, length = rows.access.table.device, rows.length
    passes = int(ceil_div(rows.no_key.bit_length(), MOST_BITS))
    bits = int(maximum(ceil_div(rows.no_key.bit_length(), passes), 8))
    digits = 1 << bits  # and as many threads
    items = ITEMS * (1 << MOST_BITS) // digits
    blocks, warps = ceil_div(length, digits * items), digits // 32
    smem_bytes = 4 * digits * (max(warps, 2 * items) + 1)
    found = Sorted.of(into) if into else Sorted(*[workspace(length, torch.int32, where) for _ in range(2)])
    spare = Sorted(*[workspace(length, torch.int32, where) for _ in range(2)])
    if into and passes % 2:  # each pass exchanges them
        found, spare = spare, found
    is_fused = bool(blocks <= FEW_BLOCKS)
    counts = workspace((passes * blocks if is_fused else blocks + 1) * digits, torch.int32, where)

    if stale is None and ((rows.is_often_sorted and not is_fused) or length >= LEAST_ROWS_TO_CHECK):
        stale = _plan_keys_in_order(rows, found.keys, spare if passes % 2 else found)
    else:
        plan_keys(rows, found.keys, stale)
    for shift in range(0, passes * bits, bits):
        in_common: dict[str, Any] = {"counts": counts, "keys": found.keys, "shift": Int64(shift), "length": length}
        in_common |= {"stale": stale, "max_offset": length, "num_warps": warps, "BITS": bits, "ITEMS": items}
        in_common |= chained(where)
        later = passes - 1 - shift // bits
        if not (is_fused and shift):
            launch(gems_radix_count_kernel, blocks, extra_smem=4 * digits, later=is_fused * later, **in_common)
        if not is_fused:
            _plan_scan(counts, blocks, digits, stale, length)
        launch(
            gems_radix_move_kernel,
            blocks,
            extra_smem=smem_bytes,
            out_keys=spare.keys,
            out_order=spare.order,
            order=found.order,
            smem_bytes=smem_bytes,
            later=later if is_fused else None,
            **in_common,
        )
        found, spare = spare, found
        if is_fused:
            counts += blocks * digits
    return found


def _plan_scan(counts: Pointer, blocks: int, digits: int, stale: Pointer | None, length: int) -> None:
    launch(
        gems_radix_scan_kernel,
        digits // SCAN_DIGITS,
        max_offset=length,
        num_warps=8,
        counts=counts,
        blocks=blocks,
        digits=digits,
        stale=stale,
        BLOCKS=SCAN_BLOCKS,
        DIGITS=SCAN_DIGITS,
        **chained(counts.buffer.device),
    )


def _plan_keys_in_order(rows: Rows, keys: Pointer, result: Sorted) -> Pointer:
    """Also fills `result` as if the rows were sorted already. Returns a flag that is 0 if they are."""
    stale = zeroed_flag(rows.access.table.device)
    copy = None if result.keys is keys else result.keys
    launch_on_rows(
        gems_ordered_keys_kernel,
        ceil_div(rows.length, KEYS_BLOCK),
        rows,
        keys=keys,
        copy=copy,
        order=result.order,
        stale=stale,
        BLOCK=KEYS_BLOCK,
    )
    return stale


@triton.jit
def gems_ordered_keys_kernel(
    table: tl.tensor,
    keys: tl.tensor,
    copy: tl.tensor,
    order: tl.tensor,
    stale: tl.tensor,
    indices: tl.tuple,
    keying: tl.tuple,
    length: tl.tensor,
    words: tl.tensor,
    WRAP: tl.constexpr,
    BLOCK: tl.constexpr,
    OPERATOR: tl.constexpr,
) -> None:
    """As `gems_sort_keys_kernel`. stale[0] = 1 if any key is less than the one before it.

    Otherwise also copy[row] = keys[row], and order[row] = row. All three are [length].
    """
    beyond = tl.program_id(0) - tl.cdiv(length, BLOCK)
    if beyond >= 0:
        clear(table, words, beyond)
        return
    row = tl.program_id(0).to(length.dtype) * BLOCK + tl.arange(0, BLOCK)
    live = row < length
    key, valid = keys_of(row, live, indices, keying, WRAP)
    lane, earlier = tl.arange(0, BLOCK), tl.program_id(0).to(length.dtype) * BLOCK - 1 + tl.arange(0, 1)
    earlier_key, _valid = keys_of(tl.maximum(earlier, 0), earlier < length, indices, keying, WRAP)
    before = tl.where(lane == 0, earlier_key, tl.gather(key, tl.maximum(lane - 1, 0), axis=0))
    tl.store(keys + row, key, mask=live)
    if tl.max((key < before).to(tl.int32)) > 0:
        tl.store(stale, 1, mask=tl.load(stale, cache_modifier=".cg") == 0)
    else:
        tl.store(order + row, row, mask=live)
        if copy is not None:
            tl.store(copy + row, key, mask=live)
    assert_in_bounds(live, valid, OPERATOR)


@triton.jit
def gems_radix_count_kernel(
    counts: tl.tensor,
    keys: tl.tensor,
    shift: tl.tensor,
    length: tl.tensor,
    later: tl.tensor,
    stale: tl.tensor,
    BITS: tl.constexpr,
    ITEMS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """counts[block, d] = how many of the block's keys have (key >> shift) % 2**BITS == d.

    keys: [length], in blocks of ITEMS * 2**BITS. The last is padded with keys whose bits are all ones, which sort last.
    The counts of `later` passes lie behind, and are zeroed.
    """
    DIGITS: tl.constexpr = 1 << BITS
    thread = tl.arange(0, DIGITS)
    place = tl.program_id(0) * DIGITS * ITEMS + tl.arange(0, DIGITS * ITEMS)
    follow_primary(USE_PDL)
    if stale is not None and tl.load(stale) == 0:
        return
    key = tl.load(keys + place, mask=place < length, other=-1)
    shared = smem.base(tl.cast(4 * DIGITS, tl.int32))
    smem.store_int(shared, thread, tl.zeros_like(thread))
    tl.debug_barrier()
    smem.increment(shared, (key >> shift.to(tl.int32)) & (DIGITS - 1))
    tl.debug_barrier()
    found = smem.load_int(shared, thread)
    tl.store(counts + tl.program_id(0) * DIGITS + thread, found)
    for ahead in range(1, later + 1):
        tl.store(counts + (ahead * tl.num_programs(0) + tl.program_id(0)) * DIGITS + thread, 0)
    # This is also the reduction that `smem` asks for.
    tl.device_assert(tl.sum(found) == DIGITS * ITEMS, "shared memory lost a count")


@triton.jit
def gems_radix_scan_kernel(
    counts: tl.tensor,
    blocks: tl.tensor,
    digits: tl.tensor,
    stale: tl.tensor,
    BLOCKS: tl.constexpr,
    DIGITS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """counts[b, d] = the sum of counts[:b, d]: an exclusive scan, in place.

    counts: [blocks + 1, digits], whose last row gets the totals. A program takes DIGITS columns.
    """
    digit = tl.program_id(0) * DIGITS + tl.arange(0, DIGITS)[None, :]
    follow_primary(USE_PDL)
    if stale is not None and tl.load(stale) == 0:
        return
    earlier = tl.zeros([1, DIGITS], tl.int32)
    for first in range(0, blocks + 1, BLOCKS):
        block = first + tl.arange(0, BLOCKS)[:, None]
        found = tl.load(counts + block * digits + digit, mask=block < blocks, other=0)
        tl.store(counts + block * digits + digit, earlier + tl.cumsum(found, axis=0) - found, mask=block <= blocks)
        earlier += tl.sum(found, axis=0, keep_dims=True)


@triton.jit
def gems_radix_move_kernel(
    out_keys: tl.tensor,
    out_order: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    shift: tl.tensor,
    length: tl.tensor,
    smem_bytes: tl.tensor,
    later: tl.tensor,
    stale: tl.tensor,
    BITS: tl.constexpr,
    ITEMS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """(out_keys, out_order) = (keys, order), sorted stably by the digit at `shift`. All four are [length].

    At shift 0, order[i] is taken to be i. A block is sorted in shared memory first, so that it goes out in runs of
    neighbours. `counts` is scanned, unless the number of `later` passes is given: then the next one's are made here.
    """
    DIGITS: tl.constexpr = 1 << BITS
    BLOCK: tl.constexpr = DIGITS * ITEMS
    shift = shift.to(tl.int32)
    thread = smem.thread_ids(DIGITS)
    # Shared memory holds each digit's offset, and behind that first each warp's counters, then the sorted block.
    shared = smem.base(smem_bytes)
    counters = DIGITS + thread // 32 * DIGITS
    first = tl.program_id(0) * BLOCK + thread // 32 * 32 * ITEMS + thread % 32
    follow_primary(USE_PDL)
    if stale is not None and tl.load(stale) == 0:
        return
    held, places = (), ()  # type: tl.tuple, tl.tuple
    for item in tl.static_range(ITEMS):
        held += (tl.load(keys + first + 32 * item, mask=first + 32 * item < length, other=-1),)
    if later is None:
        total = tl.load(counts + tl.num_programs(0) * DIGITS + thread)
        in_earlier_blocks = tl.load(counts + tl.program_id(0) * DIGITS + thread)
    else:
        total, in_earlier_blocks = _sum_counts(counts + thread, DIGITS)
    for warp in tl.static_range(DIGITS // 32):
        smem.store_int(shared, DIGITS + warp * DIGITS + thread, tl.zeros_like(thread))
    tl.debug_barrier()
    for item in tl.static_range(ITEMS):
        places += (smem.take_turns(shared, counters + ((held[item] >> shift) & (DIGITS - 1)), BITS),)
    tl.debug_barrier()

    # Each thread looks after one digit.
    here = tl.zeros_like(thread)
    for warp in tl.static_range(DIGITS // 32):
        here += smem.load_int(shared, DIGITS + warp * DIGITS + thread)
    start = tl.cumsum(here, axis=0) - here
    smem.store_int(shared, thread, tl.cumsum(total, axis=0) - total + in_earlier_blocks - start)
    for warp in tl.static_range(DIGITS // 32):
        in_warp = smem.load_int(shared, DIGITS + warp * DIGITS + thread)
        smem.store_int(shared, DIGITS + warp * DIGITS + thread, start)
        start += in_warp
    tl.debug_barrier()

    slots, rows = (), ()  # type: tl.tuple, tl.tuple
    for item in tl.static_range(ITEMS):
        place = first + 32 * item
        rows += (tl.load(order + place, mask=(place < length) & (shift > 0), other=place),)
        slots += (places[item] + smem.load_int(shared, counters + ((held[item] >> shift) & (DIGITS - 1))),)
    tl.debug_barrier()
    for item in tl.static_range(ITEMS):
        smem.store_int(shared, DIGITS + slots[item], held[item])
        smem.store_int(shared, DIGITS + BLOCK + slots[item], rows[item])
    tl.debug_barrier()
    for item in tl.static_range(ITEMS):
        slot = item * DIGITS + thread
        key = smem.load_int(shared, DIGITS + slot)
        place = slot + smem.load_int(shared, (key >> shift) & (DIGITS - 1))
        tl.store(out_keys + place, key, mask=key >= 0)
        tl.store(out_order + place, smem.load_int(shared, DIGITS + BLOCK + slot), mask=key >= 0)
        if later is not None:
            counter = (tl.num_programs(0) + place // BLOCK) * DIGITS + ((key >> shift >> BITS) & (DIGITS - 1))
            tl.atomic_add(counts + counter, 1, mask=(key >= 0) & (later > 0), sem="relaxed")


@triton.jit
def _sum_counts(counts: tl.tensor, DIGITS: tl.constexpr) -> tl.tuple:
    """Over all blocks, and over those before this program's. `counts` points at each digit of the first."""
    total, earlier = tl.zeros(counts.shape, tl.int32), tl.zeros(counts.shape, tl.int32)
    for first in range(0, tl.num_programs(0), BLOCKS_A_STEP):
        for ahead in tl.static_range(BLOCKS_A_STEP):
            block = first + ahead
            found = tl.load(counts + block * DIGITS, mask=block < tl.num_programs(0), other=0)
            total, earlier = total + found, earlier + tl.where(block < tl.program_id(0), found, 0)
    return total, earlier
