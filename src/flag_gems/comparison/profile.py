"""Each operator's calls and times, from PyTorch's profiler."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch.autograd import DeviceType

from ..dispatch import shortcuts
from ..dispatch.own_operators import NAME_OF
from ..registry import ALL_NAMES, PUBLIC, SPARSE
from .result import Cost

# The profiler does not tell dense products from sparse ones, and the two sides differentiate by different operators.
PRODUCTS = "matrix products"
_PRODUCT_NAMES = {name for name, row in PUBLIC.items() if row.keys == SPARSE}
_INDEXING = PUBLIC.keys() - _PRODUCT_NAMES
_FUNCTIONS = {f"aten::{name}": name for name in ALL_NAMES}
_PRODUCT_SHORTCUTS = {overload.name() for overload in shortcuts.PRODUCTS}


def events_of(run: Callable[[], object]) -> list[Any]:
    with torch.profiler.profile(acc_events=True) as profile:  # or else torch 2.11 warns
        run()
    return list(profile.events() or ())


def costs_in(events: Iterable[Any], reached: Collection[str], steps: int) -> dict[str, Cost]:
    """Of the `reached` functions, and of the other indexing on the GPU, which we may have fused away.

    One inside another counts as part of that, since the sides nest them differently.
    """
    rows = {f"aten::{name}": name for name in (*reached, *_INDEXING)}
    rows |= {key: name for key, name in NAME_OF.items() if name in reached}
    if _PRODUCT_NAMES.intersection(reached):
        rows |= dict.fromkeys([*[f"aten::{name}" for name in _PRODUCT_NAMES], *_PRODUCT_SHORTCUTS], PRODUCTS)
    costs: dict[str, Cost] = defaultdict(Cost)
    for event in events:
        if event.name in rows and not any(outer.name in rows for outer in _enclosing(event)):
            cost = costs[rows[event.name]]
            cost.calls += 1 / steps
            cost.device_us += event.device_time_total / steps
            cost.host_us += event.cpu_time_total / steps
            cost.names |= {_FUNCTIONS[part.name] for part in _parts(event) if part.name in _FUNCTIONS}
    return {name: cost for name, cost in costs.items() if cost.device_us or name in (*reached, PRODUCTS)}


def device_us_in(events: Iterable[Any], steps: int, prefix: str = "") -> float:
    """Of a step's kernels and copies whose names begin so."""
    on_device = [event for event in events if event.device_type != DeviceType.CPU and not event.is_user_annotation]
    return sum(event.device_time_total for event in on_device if event.name.startswith(prefix)) / steps


def reach_of(theirs: list[Any], ours: list[Any], reached: Collection[str], steps: int) -> float:
    """The share of PyTorch's device time that goes to work which we can take over."""
    costs, total = costs_in(theirs, reached, steps), device_us_in(theirs, steps)
    reachable = sum(cost.device_us for name, cost in costs.items() if name != PRODUCTS)
    if not costs.keys() >= set(reached):  # what we fuse has no operator of its own there, so take what is not left
        left = device_us_in(ours, steps) - device_us_in(ours, steps, "gems_")
        reachable = max(reachable, total - left)
    return min(1, reachable / total) if total else 0


def _enclosing(event: Any) -> Iterator[Any]:
    while event := event.cpu_parent:
        yield event


def _parts(event: Any) -> Iterator[Any]:
    yield event
    for child in event.cpu_children:
        yield from _parts(child)
