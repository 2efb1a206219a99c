"""The rule that picks how values are written or combined at indices that may repeat."""

from typing import cast

import torch

from ...runtime.plan import Int64
from ...runtime.scalars import BITS
from ...runtime.tracing import invoke, new
from ..common.access import Access
from ..sort.rows import Rows
from .key_scan import plan_key_scan, scanning_pays
from .private_sums import fits_private_sums, plan_private_sums
from .segmented_reduce import plan_segmented_reduce
from .write import plan_write

CROWDED = 64  # terms for each destination, on average
FEW_DESTINATIONS, MANY_TERMS = 1 << 14, 1 << 18  # where fp32 atomics queue for longer than a second launch takes
NARROW_ROW_BYTES = 32  # from here on, vector atomics beat private sums
WIDE_ROW_BYTES, LARGE_BYTES = 128, 32 << 20  # from here on, a sort costs less than skewed indices cost atomics
FEW_ROWS = 1 << 15


def is_crowded(access: Access) -> bool:
    return access.positions >= CROWDED * access.destinations


def choose_strategy(access: Access, reduce: str | None, deterministic: bool) -> str:
    """One of "atomic", "private" and "sorted". docs/architecture.md explains the rule."""
    dtype, terms = access.table.dtype, access.positions
    if reduce is None:
        return "sorted" if deterministic else "atomic"
    if dtype == torch.bool:
        return "atomic"
    if deterministic and dtype.is_floating_point and reduce in ("add", "multiply"):  # extremes depend on no order
        return "sorted"
    crowded, large = is_crowded(access), terms * dtype.itemsize >= LARGE_BYTES
    if not crowded and not large:
        return "atomic"
    row_bytes = access.row_bytes
    # Few rows into a larger table cannot collide for long, and sums have vector atomics.
    is_sparse = reduce == "add" and terms * dtype.itemsize <= FEW_ROWS * row_bytes and terms <= access.destinations
    if large and row_bytes >= WIDE_ROW_BYTES and not is_sparse:
        return "sorted"
    if not crowded:
        return "atomic"
    can_be_private = reduce == "add" and dtype.is_floating_point and fits_private_sums(access)
    # 16-bit atomics round at every step, and swap loops starve.
    if dtype.itemsize <= 2 or reduce == "multiply":
        return "private" if can_be_private else "sorted"
    is_contended = access.destinations <= FEW_DESTINATIONS and terms >= MANY_TERMS and row_bytes < NARROW_ROW_BYTES
    return "private" if can_be_private and is_contended else "atomic"


def plan_update(
    access: Access, reduce: str | None, deterministic: bool, alpha: Int64 | None = None, pdl_dependent: bool = False
) -> None:
    """As `plan_write`. With `deterministic`, results repeat bit for bit and the last write wins."""
    if isinstance(access.values, Int64):
        return plan_update_with_scalar(access, reduce)
    strategy = choose_strategy(access, reduce, deterministic)
    if strategy == "sorted":
        plan_in_order(Rows.of(access), reduce, alpha)
    elif strategy == "private":
        plan_private_sums(access, alpha)
    else:
        plan_write(access, reduce, alpha, pdl_dependent=pdl_dependent)


def plan_in_order(rows: Rows, reduce: str | None, alpha: Int64 | None = None, mean: bool = False) -> None:
    """The "sorted" strategy, with the arguments of `plan_segmented_reduce`. Small sums get by without the sort."""
    if reduce == "add" and rows.access.table.dtype.is_floating_point and scanning_pays(rows):
        return plan_key_scan(rows, alpha, mean)
    return plan_segmented_reduce(rows, reduce, alpha, mean)


def plan_update_with_scalar(access: Access, reduce: str | None, round_once: bool = False) -> None:
    """Equal values give one result in any order, so only rounding is a reason to sort them."""
    table, (bits,) = access.table, cast(Int64, access.values)
    round_once = round_once or (table.dtype.itemsize == 2 and is_crowded(access))
    if not (reduce and round_once and table.dtype.is_floating_point):
        return plan_write(access, reduce)
    value = new((), BITS[table.dtype.itemsize], table.device)
    invoke(torch.ops.aten.fill_.Scalar, value, bits)
    plan_update(access._replace(values=value.pointer.cast(table.dtype)), reduce, deterministic=True)
