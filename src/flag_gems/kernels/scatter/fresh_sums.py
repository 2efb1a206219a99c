"""The rule for sums by index into a new tensor, as gather's gradient is: one fused launch, or zeros and an update."""

from ...runtime.device import hardware
from ...runtime.tracing import forced_choice, note_choice, zeroed
from ..common.access import Access
from ..common.clear import plan_clear
from . import tile_sums
from .private_sums import plan_private_sums, private_sums_pay
from .strategies import choose_strategy, sorting_pays
from .update import plan_update, plan_widened_sums
from .write import may_stall


def plan_fresh_sums(access: Access, dim: int, deterministic: bool) -> None:
    """The table is new and contiguous, and has an axis for each of the access's. The one index moves along `dim`."""
    out, card = access.table, hardware(access.table.device)
    sums, forced = tile_sums.Sums(access, dim, out.shape, out.dtype), forced_choice("strategy")
    if forced == "tiles" and out.dtype.is_floating_point:
        return tile_sums.plan_tile_sums(sums, tile_sums.choose_tile(sums, card), out.pointer)
    strategy = choose_strategy(access, "add", deterministic)
    is_sorted = strategy == "sorted" and (deterministic or sorting_pays(access, "add"))  # and not as a last resort
    may_fuse = not (forced or is_sorted)
    if may_fuse and out.dtype.is_floating_point:
        tile = tile_sums.choose_tile(sums, card)
        # Without shared memory, the fused kernel rounds 16-bit sums at every step.
        if (tile.shared or not may_stall(access)) and tile_sums.fusing_pays(sums, tile, card):
            return tile_sums.plan_tile_sums(sums, tile, out.pointer)
    if may_fuse and access.destinations == out.numel and private_sums_pay(access, old="absent"):
        note_choice("strategy", "private")
        return plan_private_sums(access, old="absent")
    if strategy == "widened" and access.destinations == out.numel:
        note_choice("strategy", "widened")
        return plan_widened_sums(access, None, fresh=True)
    if out.dtype.itemsize == 1:
        zeroed(out)
    else:
        plan_clear(out)
    plan_update(access, "add", deterministic, pdl_dependent=True)
