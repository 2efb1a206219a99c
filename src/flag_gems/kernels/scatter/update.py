"""Writes or combines values at indices that may repeat, by the strategy that strategies.py picks."""

from typing import cast

import torch

from ...runtime.operand import Operand
from ...runtime.plan import Int64
from ...runtime.scalars import BITS
from ...runtime.tracing import forced_choice, invoke, new, note_choice
from ..common.access import Access
from ..sort.rows import Rows
from .accumulator import plan_fold, zeroed_accumulator
from .grouped_sums import plan_grouped_sums
from .key_scan import plan_key_scan, scanning_pays
from .merged_sums import tile_merged
from .private_sums import plan_private_sums, private_sums_pay
from .residues import plan_adding_residues, plan_empty_residues
from .segmented_reduce import plan_segmented_reduce
from .strategies import choose_strategy, is_crowded, shares_one_index
from .winners import plan_fill_by_index, plan_winners
from .write import may_stall, plan_write

MANY_COLUMNS = 1 << 20


def needs_no_order(access: Access) -> bool:
    """Whether it has one pick, and enough columns to repay a kernel of its own."""
    return access.picks == 1 and access.positions >= MANY_COLUMNS


def plan_update(
    access: Access, reduce: str | None, deterministic: bool, alpha: Int64 | None = None, pdl_dependent: bool = False
) -> None:
    """As `plan_write`. With `deterministic`, results repeat bit for bit and the last write wins."""
    if isinstance(access.values, Int64):
        return plan_update_with_scalar(access, reduce, deterministic)
    note_choice("strategy", strategy := choose_strategy(access, reduce, deterministic))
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
    elif strategy == "grouped":
        plan_grouped_sums(Rows.of(access), alpha)
    elif strategy == "merged":
        plan_write(access, reduce, alpha, pdl_dependent=pdl_dependent, merged=tile_merged(access))
    elif strategy == "compensated":
        plan_compensated_sums(access, alpha)
    else:
        plan_write(access, reduce, alpha, pdl_dependent=pdl_dependent)


def plan_widened_sums(access: Access, alpha: Int64 | None, fresh: bool = False) -> None:
    """Sums in a 32-bit accumulator of the destinations. Only these two kernels take values narrower than their table.

    The destinations of a `fresh` table are written, and not read.
    """
    accumulator, pairs = zeroed_accumulator(
        access, torch.float32 if access.table.dtype.is_floating_point else torch.int32
    )
    if private_sums_pay(accumulator):
        plan_private_sums(accumulator)
    else:
        plan_write(accumulator, "add", pdl_dependent=True)
    plan_fold(access.table, accumulator.table, pairs, alpha, fresh)


def plan_compensated_sums(access: Access, alpha: Int64 | None) -> None:
    """An index that columns share is counted first, since that is cheap beside its terms."""
    (index, *_), is_shared = access.indices, shares_one_index(access)
    residues = plan_empty_residues(access, index.bound if is_shared else 0)
    if residues.counts:
        picks = tuple([axis for axis in access.axes if not axis.table])
        counts = Operand((index.bound,), (1,), residues.counts)
        counting = Access(counts, None, picks, (index._replace(step=1, inner=()),), access.wraps)
        plan_write(counting.with_scalar(Int64(1)), "add", pdl_dependent=True)
    plan_write(access, "add", alpha, pdl_dependent=True, residues=residues)
    plan_adding_residues(access, residues)


def plan_in_order(rows: Rows, reduce: str | None, alpha: Int64 | None = None, mean: bool = False) -> None:
    """The "sorted" strategy, with the arguments of `plan_segmented_reduce`. Small sums get by without the sort."""
    if (
        reduce == "add"
        and rows.access.table.dtype.is_floating_point
        and scanning_pays(rows)
        and not forced_choice("sort")
    ):
        note_choice("sort", "scan")
        return plan_key_scan(rows, alpha, mean)
    return plan_segmented_reduce(rows, reduce, alpha, mean)


def plan_update_with_scalar(access: Access, reduce: str | None, deterministic: bool, round_once: bool = False) -> None:
    """Equal values give one result in any order, so only rounding is a reason for anything but atomics."""
    table, (bits,) = access.table, cast(Int64, access.values)
    if reduce is None:
        return plan_fill_by_index(access)
    round_once = table.dtype.is_floating_point and (round_once or (table.dtype.itemsize == 2 and is_crowded(access)))
    if not (round_once or (reduce == "add" and may_stall(access))):
        return plan_write(access, reduce)
    value = new((), BITS[table.dtype.itemsize], table.device)
    invoke(torch.ops.aten.fill_.Scalar, value, bits)
    plan_update(access._replace(values=value.pointer.cast(table.dtype)), reduce, deterministic or round_once)
