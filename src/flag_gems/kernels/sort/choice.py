"""Sorts rows by key, stably. Which sort does it follows from the number of rows and the card."""

import torch

from ...runtime.device import Hardware, hardware
from ...runtime.fallback import final
from ...runtime.operand import Operand
from ...runtime.tracing import forced_choice, invoke, new, note_choice
from .radix_sort import SMEM_BYTES, plan_radix_sort
from .rank_sort import plan_rank_sort
from .rows import Rows, Sorted, plan_keys


def most_rows_by_rank(card: Hardware) -> int:
    """The work of ranking grows with the square of the length, and is spread over the card."""
    return 192 * card.sms


def suits_radix_sort(length: int, card: Hardware) -> bool:
    """For keys of 32 bits."""
    return length > most_rows_by_rank(card) and card.smem_bytes >= SMEM_BYTES


def plan_sort(rows: Rows, into: Operand | None = None) -> Sorted:
    """The result lies in the workspace, or in `into`, which is as `Sorted.of` takes it."""
    card = hardware(rows.access.table.device)
    has_radix_sort = card.smem_bytes >= SMEM_BYTES
    if not (sort := forced_choice("sort")):
        is_short = rows.length <= most_rows_by_rank(card)
        sort = "rank" if is_short else "radix" if rows.key_dtype == torch.int32 and has_radix_sort else "torch"
    elif sort == "radix" and not (rows.key_dtype == torch.int32 and has_radix_sort):
        raise final("The sort 'radix' needs keys of 32 bits, and an NVIDIA card's shared memory", ValueError)
    note_choice("sort", sort)
    return SORTS[sort](rows, into)


def plan_torch_sort(rows: Rows, into: Operand | None = None) -> Sorted:
    shape, dtype, where = (rows.length,), rows.key_dtype, rows.access.table.device
    unsorted, keys, order = new(shape, dtype, where), new(shape, dtype, where), new(shape, torch.int64, where)
    plan_keys(rows, unsorted.pointer)
    invoke(torch.ops.aten.sort.values_stable, unsorted, stable=True, values=keys, indices=order)
    if into is not None:
        for place, part in enumerate((keys, order)):
            invoke(torch.ops.aten.copy_.default, invoke(torch.ops.aten.select.int, into, 0, place), part)
        return Sorted.of(into)
    if dtype != torch.int64:
        invoke(torch.ops.aten.copy_.default, unsorted, order)
    return Sorted(keys.pointer, (order if dtype == torch.int64 else unsorted).pointer)


SORTS = {"rank": plan_rank_sort, "radix": plan_radix_sort, "torch": plan_torch_sort}
