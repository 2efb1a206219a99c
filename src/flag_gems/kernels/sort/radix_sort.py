"""A stable radix sort of just the bits that the keys have, with 32-bit row numbers. It needs shared memory.

Each pass counts every block's digits, sums the counts over the blocks, and moves the rows. With few blocks, the
launches would take longer than their work, so the move does its own sums, and counts for the next pass.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...runtime.compat import smem
from ...runtime.operand import Operand, Pointer
from ...runtime.plan import Int64
from ...runtime.sizes import ceil_div, maximum
from ...runtime.tracing import launch, workspace
from ..common.clear import zeroed_workspace
from ..common.pdl import follow_primary
from .rows import Rows, Sorted, plan_keys

MOST_BITS = 9
ITEMS = 8
LEAST_ROWS_TO_CHECK = 1 << 20  # from which the check for sorted keys adds little to a sort
FEW_BLOCKS = 32  # beyond, the atomics that count skewed keys take longer than the launches that they save
BLOCKS_A_STEP = tl.constexpr(16)  # whose counts a move loads at once
SCAN_BLOCKS, SCAN_DIGITS = tl.constexpr(256), tl.constexpr(8)
SMEM_BYTES = 36 * 1024  # the most that a pass asks for


class _Pass(NamedTuple):
    """It sorts by the digit (key >> shift) % 2**BITS, in blocks of ITEMS * 2**BITS keys."""

    counts: Pointer
    keys: Pointer
    shift: Int64
    length: int
    stale: Pointer | None
    BITS: int
    ITEMS: int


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
        stale = zeroed_workspace(1, torch.int32, where).pointer
        plan_keys(rows, found.keys, stale, presorted=spare if passes % 2 else found)
    else:
        plan_keys(rows, found.keys, stale)
    launch_pass: Any = functools.partial(launch, max_offset=length, num_warps=warps, launch_pdl=True)
    for shift in range(0, passes * bits, bits):
        step, later = _Pass(counts, found.keys, Int64(shift), length, stale, bits, items), passes - 1 - shift // bits
        if not (is_fused and shift):
            launch_pass(gems_radix_count_kernel, blocks, extra_smem=4 * digits, step=step, later=is_fused * later)
        if not is_fused:
            launch_pass(gems_radix_scan_kernel, digits // SCAN_DIGITS.value, num_warps=8, step=step, blocks=blocks)
        moved = {"out": spare, "order": found.order, "smem_bytes": smem_bytes, "later": later if is_fused else None}
        launch_pass(gems_radix_move_kernel, blocks, extra_smem=smem_bytes, step=step, **moved)
        found, spare = spare, found
        if is_fused:
            counts += blocks * digits
    return found


@triton.jit
def gems_radix_count_kernel(step: tl.tuple, later: tl.tensor, USE_PDL: tl.constexpr) -> None:
    """counts[block, d] = how many of the block's keys have the digit d. Those of `later` passes follow, and are zeroed.

    The last block is padded with keys whose bits are all ones, which sort last.
    """
    DIGITS: tl.constexpr = 2**step.BITS
    thread = tl.arange(0, DIGITS)
    place = tl.program_id(0) * DIGITS * step.ITEMS + tl.arange(0, DIGITS * step.ITEMS)
    follow_primary(USE_PDL)
    if step.stale is not None and tl.load(step.stale) == 0:
        return
    key = tl.load(step.keys + place, mask=place < step.length, other=-1)
    shared = smem.base(tl.cast(4 * DIGITS, tl.int32))
    smem.store_int(shared, thread, tl.zeros_like(thread))
    tl.debug_barrier()
    smem.increment(shared, (key >> step.shift.to(tl.int32)) & (DIGITS - 1))
    tl.debug_barrier()
    found = smem.load_int(shared, thread)
    tl.store(step.counts + tl.program_id(0) * DIGITS + thread, found)
    for ahead in range(1, later + 1):
        tl.store(step.counts + (ahead * tl.num_programs(0) + tl.program_id(0)) * DIGITS + thread, 0)
    # This is also the reduction that `smem` asks for.
    tl.device_assert(tl.sum(found) == DIGITS * step.ITEMS, "shared memory lost a count")


@triton.jit
def gems_radix_scan_kernel(step: tl.tuple, blocks: tl.tensor, USE_PDL: tl.constexpr) -> None:
    """counts[b, d] = the sum of counts[:b, d]: an exclusive scan, in place.

    counts: [blocks + 1, 2**BITS], whose last row gets the totals. A program takes SCAN_DIGITS columns.
    """
    digit = tl.program_id(0) * SCAN_DIGITS + tl.arange(0, SCAN_DIGITS)[None, :]
    follow_primary(USE_PDL)
    if step.stale is not None and tl.load(step.stale) == 0:
        return
    earlier = tl.zeros([1, SCAN_DIGITS], tl.int32)
    for first in range(0, blocks + 1, SCAN_BLOCKS):
        block = first + tl.arange(0, SCAN_BLOCKS)[:, None]
        places = step.counts + (block << step.BITS) + digit
        found = tl.load(places, mask=block < blocks, other=0)
        tl.store(places, earlier + tl.cumsum(found, axis=0) - found, mask=block <= blocks)
        earlier += tl.sum(found, axis=0, keep_dims=True)


@triton.jit
def gems_radix_move_kernel(
    out: tl.tuple, order: tl.tensor, step: tl.tuple, smem_bytes: tl.tensor, later: tl.tensor, USE_PDL: tl.constexpr
) -> None:
    """out = (keys, order), sorted stably by the pass's digit. All four are [length].

    At shift 0, order[i] is taken to be i. A block is sorted in shared memory first, so that it goes out in runs of
    neighbours. `counts` is scanned, unless the number of `later` passes is given: then the next one's are made here.
    """
    DIGITS: tl.constexpr = 2**step.BITS
    BLOCK: tl.constexpr = DIGITS * step.ITEMS
    counts, keys, shift, length = step.counts, step.keys, step.shift.to(tl.int32), step.length
    thread = smem.thread_ids(DIGITS)
    # Shared memory holds each digit's offset, and behind that first each warp's counters, then the sorted block.
    shared = smem.base(smem_bytes)
    counters = DIGITS + thread // 32 * DIGITS
    first = tl.program_id(0) * BLOCK + thread // 32 * 32 * step.ITEMS + thread % 32
    follow_primary(USE_PDL)
    if step.stale is not None and tl.load(step.stale) == 0:
        return
    held, places = (), ()  # type: tl.tuple, tl.tuple
    for item in tl.static_range(step.ITEMS):
        held += (tl.load(keys + first + 32 * item, mask=first + 32 * item < length, other=-1),)
    if later is None:
        total = tl.load(counts + tl.num_programs(0) * DIGITS + thread)
        in_earlier_blocks = tl.load(counts + tl.program_id(0) * DIGITS + thread)
    else:
        total, in_earlier_blocks = _sum_counts(counts + thread, DIGITS)
    for warp in tl.static_range(DIGITS // 32):
        smem.store_int(shared, DIGITS + warp * DIGITS + thread, tl.zeros_like(thread))
    tl.debug_barrier()
    for item in tl.static_range(step.ITEMS):
        places += (smem.take_turns(shared, counters + ((held[item] >> shift) & (DIGITS - 1)), step.BITS),)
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
    for item in tl.static_range(step.ITEMS):
        place = first + 32 * item
        rows += (tl.load(order + place, mask=(place < length) & (shift > 0), other=place),)
        slots += (places[item] + smem.load_int(shared, counters + ((held[item] >> shift) & (DIGITS - 1))),)
    tl.debug_barrier()
    for item in tl.static_range(step.ITEMS):
        smem.store_int(shared, DIGITS + slots[item], held[item])
        smem.store_int(shared, DIGITS + BLOCK + slots[item], rows[item])
    tl.debug_barrier()
    for item in tl.static_range(step.ITEMS):
        slot = item * DIGITS + thread
        key = smem.load_int(shared, DIGITS + slot)
        place = slot + smem.load_int(shared, (key >> shift) & (DIGITS - 1))
        tl.store(out.keys + place, key, mask=key >= 0)
        tl.store(out.order + place, smem.load_int(shared, DIGITS + BLOCK + slot), mask=key >= 0)
        if later is not None:
            counter = (tl.num_programs(0) + place // BLOCK) * DIGITS + ((key >> shift >> step.BITS) & (DIGITS - 1))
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
