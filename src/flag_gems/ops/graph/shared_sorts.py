"""Lets eager calls on one index share its sort. A compiled graph does that itself.

What is kept here is only a guess, which the device checks against the index at each use: a write through `.data` or
by another library leaves no trace on the host.
"""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from ...kernels.sort.choice import plan_sort, suits_radix_sort
from ...kernels.sort.rows import Sorted
from ...runtime.compat import cuda
from ...runtime.device import device, hardware
from ...runtime.operand import Buffer, Operand, Pointer
from ...runtime.tracing import invoke
from . import edges

MOST_STORAGES, MOST_VIEWS = 4, 4  # so that a dataset of graphs on the GPU does not keep a sort for each

_kept: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Any, Tensor]] = weakref.WeakKeyDictionary()
_origins: weakref.WeakKeyDictionary[torch.UntypedStorage, Any] = weakref.WeakKeyDictionary()  # weak, too
_inherited: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Any, Tensor]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def note_origin(index: Tensor, origin: Tensor) -> None:
    """The sorts of the index then last as long as its origin, as guesses for the next index that is made from that."""
    storage = origin.untyped_storage()
    with _lock:
        _origins[index.untyped_storage()] = _origins.get(storage) or weakref.ref(storage)


def shared_sort(index: Tensor, size: int) -> Tensor:
    """Its first two rows are those of `sorted_edges`."""
    if cuda.is_capturing(index.device):  # a CUDA graph would outlive what is kept
        return edges.sorted_edges(index, size)
    storage, stream = index.untyped_storage(), cuda.current_stream(index.device.index) if index.is_cuda else 0
    view = index.storage_offset(), index.shape, index.stride(), size, stream
    with _lock:  # it is taken out, since a sort that is interrupted leaves it in disorder
        earlier = _kept.get(storage, {}).pop(view, None)
        earlier = _first_guess(index, view) if earlier is None else earlier
    edges.resorted_edges(index, size, earlier)
    with _lock:
        views = _kept[storage] = _kept.pop(storage, {}) | {view: earlier}
        _drop_oldest(views, MOST_VIEWS)
        _drop_oldest(_kept, MOST_STORAGES)
        if storage in _origins and (origin := _origins[storage]()) is not None:
            _inherited.pop(origin, None)
            _inherited[origin] = views
            _drop_oldest(_inherited, 1)
    return earlier


def _first_guess(index: Tensor, view: Any) -> Tensor:
    """Layers that each add self-loops make equal indices. Their sort is copied, as another thread may be reading it."""
    known = *_inherited.values(), *_kept.values()
    alike = [views[view] for views in known if view in views and views[view].device == index.device]
    with torch.inference_mode(False):  # a later call may save it for its gradient
        return alike[-1].clone() if alike else index.new_full((3, len(index)), -1, dtype=torch.int32)


def sharing_pays(index: Tensor | Operand, length: int) -> bool:
    """Other sorts take no more launches than the check would."""
    return index.device.type == device and suits_radix_sort(length, hardware(index.device))


def plan_shared_sort(name: str, index: Operand, size: int) -> Sorted:
    """For a planner. `index` is a whole tensor."""
    if not sharing_pays(index, index.numel):
        return plan_sort(edges.rows_of(name, index, size))
    kept = Buffer(invoke(torch.ops.flag_gems._shared_sort.default, index, size), index.device)
    return Sorted.of(Operand((2, index.numel), (index.numel, 1), Pointer(kept, torch.int32)))


def _drop_oldest(kept: Any, most: int) -> None:
    for key in list(kept)[:-most]:
        del kept[key]
