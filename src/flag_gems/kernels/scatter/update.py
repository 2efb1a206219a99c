"""The rule that picks how values are written or combined at indices that may repeat."""

from typing import cast

import torch

from ...runtime.device import hardware
from ...runtime.operand import VECTOR_BYTES
from ...runtime.plan import Int64
from ...runtime.scalars import BITS
from ...runtime.tracing import invoke, new
from ..common.access import Access
from ..sort.choice import most_rows_by_rank
from ..sort.rows import Rows
from .dense_twin import plan_fold, zeroed_twin
from .key_scan import plan_key_scan, scanning_pays
from .private_sums import plan_private_sums, private_sums_pay
from .segmented_reduce import plan_segmented_reduce
from .winners import plan_fill_by_index, plan_winners, winners_pay
from .write import plan_write

MANY_COLUMNS = 1 << 20
CROWDED = 64  # terms for each destination, on average
WIDE_ROW_BYTES, LARGE_BYTES = 128, 32 << 20  # from here on, a sort costs less than skewed indices cost atomics
LARGE_SUM_BYTES = 128 << 20  # below, the host takes longer over a radix sort's launches than vector atomics take
MANY_SWAPS, SWAP_WIDTH = 1 << 22, 16  # terms and columns, from which it costs less than swap loops on any indices


def is_crowded(access: Access) -> bool:
    return access.positions >= CROWDED * access.destinations


def choose_strategy(access: Access, reduce: str | None, deterministic: bool) -> str:
    """One of "atomic", "winners", "private", "widened" and "sorted". docs/architecture.md explains the rule."""
    dtype = access.table.dtype
    if reduce is None:
        return "winners" if winners_pay(access) else "sorted" if deterministic else "atomic"
    if dtype == torch.bool:
        return "atomic"
    if deterministic and dtype.is_floating_point and reduce in ("add", "multiply"):  # extremes depend on no order
        return "sorted"
    if sorting_pays(access, reduce):
        return "sorted"
    if reduce == "add" and private_sums_pay(access):
        return "private"
    if reduce == "add" and dtype.itemsize <= 2:  # their atomics round at every step, or are swap loops
        widens = is_crowded(access) if dtype.is_floating_point else access.positions >= access.destinations
        return "widened" if widens else "atomic"
    return "atomic"


def sorting_pays(access: Access, reduce: str) -> bool:
    dtype = access.table.dtype
    if reduce == "multiply":  # which takes swap loops, and crowded ones starve
        return is_crowded(access) or (access.positions >= MANY_SWAPS and access.width >= SWAP_WIDTH)
    if access.positions * dtype.itemsize < LARGE_BYTES or access.row_bytes < WIDE_ROW_BYTES:
        return False
    is_short = reduce == "add" and dtype == torch.float32 and access.positions * dtype.itemsize < LARGE_SUM_BYTES
    if is_short and access.positions // access.width > most_rows_by_rank(hardware(access.table.device)):
        return False
    # Sums have vector atomics, and few rows into a larger table seldom collide.
    is_sparse = reduce == "add" and access.positions <= access.destinations
    return not is_sparse and Rows.of(access).vector * dtype.itemsize == VECTOR_BYTES


def needs_no_order(access: Access) -> bool:
    """Whether it has one pick, and enough columns to repay a kernel of its own."""
    return access.picks == 1 and access.positions >= MANY_COLUMNS


def plan_update(
    access: Access, reduce: str | None, deterministic: bool, alpha: Int64 | None = None, pdl_dependent: bool = False
) -> None:
    """As `plan_write`. With `deterministic`, results repeat bit for bit and the last write wins."""
    if isinstance(access.values, Int64):
        return plan_update_with_scalar(access, reduce)
    strategy = choose_strategy(access, reduce, deterministic)
    if strategy == "sorted" and alpha is None and needs_no_order(access):
        plan_write(access, reduce, unique=True)
    elif strategy == "sorted":
        plan_in_order(Rows.of(access), reduce, alpha)
    elif strategy == "winners":
        plan_winners(Rows.of(access))
    elif strategy == "private":
        plan_private_sums(access, alpha)
    elif strategy == "widened":
        plan_widened_sums(access, alpha)
    else:
        plan_write(access, reduce, alpha, pdl_dependent=pdl_dependent)


def plan_widened_sums(access: Access, alpha: Int64 | None) -> None:
    """Sums in a 32-bit twin of the destinations. Only these two kernels take values narrower than their table."""
    twin, pairs = zeroed_twin(access, torch.float32 if access.table.dtype.is_floating_point else torch.int32)
    if private_sums_pay(twin):
        plan_private_sums(twin)
    else:
        plan_write(twin, "add", pdl_dependent=True)
    plan_fold(access.table, twin.table, pairs, alpha)


def plan_in_order(rows: Rows, reduce: str | None, alpha: Int64 | None = None, mean: bool = False) -> None:
    """The "sorted" strategy, with the arguments of `plan_segmented_reduce`. Small sums get by without the sort."""
    if reduce == "add" and rows.access.table.dtype.is_floating_point and scanning_pays(rows):
        return plan_key_scan(rows, alpha, mean)
    return plan_segmented_reduce(rows, reduce, alpha, mean)


def plan_update_with_scalar(access: Access, reduce: str | None, round_once: bool = False) -> None:
    """Equal values give one result in any order, so only rounding is a reason to sort them."""
    table, (bits,) = access.table, cast(Int64, access.values)
    if reduce is None:
        return plan_fill_by_index(access)
    round_once = round_once or (table.dtype.itemsize == 2 and is_crowded(access))
    if not (round_once and table.dtype.is_floating_point):
        return plan_write(access, reduce)
    value = new((), BITS[table.dtype.itemsize], table.device)
    invoke(torch.ops.aten.fill_.Scalar, value, bits)
    plan_update(access._replace(values=value.pointer.cast(table.dtype)), reduce, deterministic=True)
