"""Lets eager calls on one index share its sort. A compiled graph does that itself.

What is kept here is only a guess, which the device checks against the index at each use: a write through `.data` or
by another library leaves no trace on the host.
"""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from ..kernels.sort.choice import suits_radix_sort
from ..runtime.compat import cuda
from ..runtime.compat.tensors import is_subclass_like
from ..runtime.device import device, hardware
from . import _primitives

MOST_STORAGES, MOST_VIEWS = 4, 4  # so that a dataset of graphs on the GPU does not keep a sort for each

_kept: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Any, Tensor]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def sorted_edges(index: Tensor, size: int) -> Tensor:
    if not _can_share(index):
        return _primitives.sorted_edges(index, size)
    storage, stream = index.untyped_storage(), cuda.current_stream(index.device.index) if index.is_cuda else 0
    view = index.storage_offset(), index.shape, index.stride(), size, stream
    with _lock:  # it is taken out, since a sort that is interrupted leaves it in disorder
        earlier = _kept.get(storage, {}).pop(view, None)
    if earlier is None:
        earlier = index.new_full((3, len(index)), -1, dtype=torch.int32)
    found = _primitives.sort(index, size, earlier)
    with _lock:
        views = _kept[storage] = _kept.pop(storage, {}) | {view: earlier}
        _drop_oldest(views, MOST_VIEWS)
        _drop_oldest(_kept, MOST_STORAGES)
    return found


def _can_share(index: Tensor) -> bool:
    """Other sorts take no more launches than the check would. A CUDA graph would outlive what is kept."""
    if index.device.type != device or is_subclass_like(index):
        return False
    is_captured = index.is_cuda and torch.cuda.is_current_stream_capturing()
    return not is_captured and suits_radix_sort(index.numel(), hardware(index.device))


def _drop_oldest(kept: Any, most: int) -> None:
    for key in list(kept)[:-most]:
        del kept[key]
