"""The rule that picks how values are added at indices that may repeat."""

import torch

from ..runtime.launch import Launch
from .access import Access
from .private_sums import fits_private_sums, plan_private_sums
from .write import plan_write

CROWDED = 64  # terms for each destination, on average
FEW_DESTINATIONS = 1 << 14
MANY_TERMS = 1 << 18


def is_crowded(access: Access) -> bool:
    return access.positions >= CROWDED * access.destinations


def plan_accumulate(access: Access) -> Launch:
    """The launch takes what `plan_write`'s does."""
    dtype, terms, destinations = access.table.dtype, access.positions, access.destinations
    # 16-bit atomics round at every step, and atomics on few addresses wait for each other.
    atomics_suffer = dtype.itemsize == 2 or (destinations <= FEW_DESTINATIONS and terms >= MANY_TERMS)
    if dtype.is_floating_point and is_crowded(access) and atomics_suffer and fits_private_sums(access):
        return plan_private_sums(access)
    return plan_write(access, "add")


def plan_accumulate_scalar(access: Access, ordered: bool) -> Launch:
    """The launch takes the scalar's bits in place of the values' address."""
    table = access.table
    if ordered or table.dtype not in (torch.float16, torch.bfloat16) or not is_crowded(access):
        return plan_write(access, "add", from_scalar=True)
    add = plan_accumulate(access)

    def launch(address: int, bits: int, indices: tuple[int, ...]) -> None:
        value = torch.full((), bits, dtype=torch.int16, device=table.device)
        add(address, value.data_ptr(), indices)

    return launch
