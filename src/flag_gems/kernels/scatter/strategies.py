"""The rule that picks how values are written or combined at indices that may repeat.

docs/architecture.md explains it.
"""

import torch

from ...runtime.device import hardware
from ...runtime.fallback import final
from ...runtime.operand import VECTOR_BYTES
from ...runtime.sizes import maximum
from ...runtime.tracing import forced_choice
from ..common.access import Access
from ..common.dtypes import MOST_ROUNDINGS, rounds
from ..common.tiling import THREADS
from ..sort.choice import most_rows_by_rank
from ..sort.rows import Rows
from .grouped_sums import bytes_for_keys
from .merged_sums import MANY_TERMS, is_small, tile_merged
from .private_sums import choose_tile, private_sums_pay
from .residues import MOST_TERMS
from .winners import winners_pay
from .write import has_atomic_add, has_vector_atomics, may_stall

# "tiles" serves only sums into a new tensor, and fresh_sums.py chooses it.
STRATEGIES = "atomic", "winners", "sorted", "grouped", "private", "widened", "merged", "compensated", "tiles"

CROWDED = 64  # terms for each destination, on average
WIDE_ROW_BYTES, LARGE_BYTES = 128, 32 << 20  # from here on, a sort costs less than skewed indices cost atomics
LARGE_SUM_BYTES = 128 << 20  # below, the host takes longer over a radix sort's launches than vector atomics take
MANY_SWAPS, SWAP_WIDTH = 1 << 22, 16  # terms and columns, from which it costs less than swap loops on any indices
FEW_REPEATS = 8  # up to here, owners can sum nearly all evenly spread rows
GROUPED_ROW_BYTES = 64, 64 << 10  # narrower rows do not repay a ticket, and one program must zero a busy row's sums
LONG_ROW_BYTES = 1024  # from here on, the queue at a busy row ends about when the other rows do
LARGE_GROUPED_BYTES = 256 << 20  # beyond, a sort adds little, and bears skew better
SMALL_ACCUMULATOR = 16  # an accumulator of up to this share of the L2 cache costs little more than its launches
MOST_LISTED = 1 << 25  # terms with a shared index, each of which needs room in the list of residues


def is_crowded(access: Access) -> bool:
    return access.positions >= CROWDED * access.destinations


def shares_one_index(access: Access) -> bool:
    is_one_list = len(access.indices) == 1 and not any(axis.has_own_indices and axis.size > 1 for axis in access.axes)
    return is_one_list and access.width > 1


def choose_strategy(access: Access, reduce: str | None, deterministic: bool) -> str:
    """One of STRATEGIES."""
    if forced := forced_choice("strategy"):
        return check_possible(forced, access, reduce)
    dtype = access.table.dtype
    if reduce is None:
        return "winners" if winners_pay(access) else "sorted" if deterministic else "atomic"
    if dtype == torch.bool:
        return "atomic"
    if deterministic and dtype.is_floating_point and reduce in ("add", "multiply"):  # extremes depend on no order
        return "sorted"
    if reduce == "add" and _groups_beat_atomics(access):
        return "grouped"
    if sorting_pays(access, reduce):
        return "sorted"
    if reduce != "add":
        return "atomic"
    if private_sums_pay(access):
        return "private"
    if may_stall(access):
        return _choose_without_stalls(access)
    has_swap_loops = not dtype.is_floating_point and dtype.itemsize <= 2
    return "widened" if has_swap_loops and access.positions >= access.destinations else "atomic"


def check_possible(strategy: str, access: Access, reduce: str | None) -> str:
    """For a forced one, which may be slow, or round more often than the rule would allow."""
    dtype = access.table.dtype
    adds = reduce == "add" and dtype != torch.bool
    possible = {
        "atomic": True,
        "winners": reduce is None,
        "sorted": reduce is None or dtype != torch.bool,
        "grouped": adds and _can_group(access),
        "private": adds and choose_tile(access, False, "kept") is not None,
        "widened": adds and dtype.itemsize <= 2,
        "merged": adds and rounds(dtype) and tile_merged(access) is not None,
        "compensated": adds and rounds(dtype) and _can_list(access),
    }
    if not possible.get(strategy):
        others = ", ".join(filter(possible.get, possible))
        raise final(f"The strategy {strategy!r} cannot run this call on this device. These can: {others}", ValueError)
    return strategy


def _can_list(access: Access) -> bool:
    return has_atomic_add(access) and access.positions <= (MOST_TERMS if access.width == 1 else MOST_LISTED)


def _choose_without_stalls(access: Access) -> str:
    """The least costly way to keep a 16-bit sum's roundings few."""
    merged = tile_merged(access)
    cached = hardware(access.table.device).cache_bytes // torch.float32.itemsize
    if merged and merged.steps == 1 and is_small(access):
        return "merged"
    if access.destinations <= cached // SMALL_ACCUMULATOR or access.positions >= FEW_REPEATS * access.destinations:
        return "widened"
    if _can_group(access):
        return "grouped"
    if merged and merged.THREADS == THREADS:
        return "merged"
    can_list = _can_list(access) and not _has_rows(access)
    if can_list and shares_one_index(access) and access.positions >= MANY_TERMS:
        return "compensated"
    if merged:
        return "merged"
    if 2 * access.destinations <= cached or access.positions >= 2 * access.destinations:
        return "widened"
    return "compensated" if can_list else "sorted"


def _has_rows(access: Access) -> bool:
    """Whether they are contiguous, and wide enough to repay work on each."""
    return access.row_bytes >= GROUPED_ROW_BYTES[0] and Rows.of(access).are_contiguous


def _can_group(access: Access) -> bool:
    """Late rows take vector atomics. Without those, skewed indices made it five times slower than a sort."""
    if not (has_vector_atomics(access) and _has_rows(access) and access.row_bytes <= GROUPED_ROW_BYTES[1]):
        return False
    rows = Rows.of(access)
    room = maximum(access.positions * access.table.dtype.itemsize, hardware(access.table.device).cache_bytes)
    return rows.key_dtype == torch.int32 and bytes_for_keys(rows) <= room


def _groups_beat_atomics(access: Access) -> bool:
    size = access.positions * access.table.dtype.itemsize
    if size < LARGE_BYTES or access.row_bytes < LONG_ROW_BYTES or access.picks <= MOST_ROUNDINGS:
        return False
    repeats = FEW_REPEATS if size < LARGE_GROUPED_BYTES else 1
    return access.positions <= repeats * access.destinations and _can_group(access)


def sorting_pays(access: Access, reduce: str) -> bool:
    dtype = access.table.dtype
    if reduce == "multiply":  # which takes swap loops, and crowded ones starve
        return is_crowded(access) or (access.positions >= MANY_SWAPS and access.width >= SWAP_WIDTH)
    if access.positions * dtype.itemsize < LARGE_BYTES or access.row_bytes < WIDE_ROW_BYTES:
        return False
    rows, is_short = Rows.of(access), access.positions * dtype.itemsize < LARGE_SUM_BYTES
    is_aligned = rows.vector * dtype.itemsize == VECTOR_BYTES
    if reduce != "add":
        return is_aligned
    if is_short and dtype == torch.float32 and rows.length > most_rows_by_rank(hardware(access.table.device)):
        return False
    # Few rows into a larger table seldom collide.
    return access.positions > access.destinations and (is_aligned or (rows.are_contiguous and not is_short))


def sorting_pays_for_means(access: Access) -> bool:
    """With atomics, a mean also resets, counts and divides, and the rows of a long group queue."""
    size = access.positions * access.table.dtype.itemsize
    return 2 * size >= LARGE_BYTES and access.row_bytes >= WIDE_ROW_BYTES and is_crowded(access) and _has_rows(access)
