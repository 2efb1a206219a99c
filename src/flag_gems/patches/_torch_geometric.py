"""Sends PyTorch Geometric's message passing to `gather_reduce`.

A layer selects its neighbours' rows, scales them in `message`, and aggregates them. For the messages that we know, the
selection is put off, and the aggregation does all three. `propagate` is generated for each class, so it is no place
for a patch. Neither TorchScript nor torch.compile reaches the selection that is patched here.
"""

import functools
import sys
import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from ..dispatch import counts, state
from ..fused._operator import decomposition
from ..fused._thresholds import eager_fusing_pays
from ..ops._common.checks import FLOATS, INDEX_DTYPES
from ..runtime.compat.dispatcher import hide_from_compile
from ..runtime.compat.tensors import has_hooks, is_subclass_like, is_transforming
from ..runtime.device import device
from ..runtime.fallback import warn_of_slow_path

NAME = "torch_geometric"
RELEASES = ("2.6.", "2.7.", "2.8.")
# Their `message` takes no rows but x_j, and returns those or their product with a weight.
LAYERS = """MessagePassing APPNP ChebConv ClusterGCNConv GATConv GCN2Conv GCNConv GINConv GatedGraphConv
    GraphConv GravNetConv LGConv MFConv MixHopConv PANConv PDNConv SAGEConv SGConv SSGConv SignedConv SimpleConv TAGConv
    WLConvContinuous""".split()  # noqa: SIM905
AGGREGATIONS = {"SumAggregation": "sum", "MeanAggregation": "mean", "MaxAggregation": "amax", "MinAggregation": "amin"}
HOOKS = [f"_{stage}_forward_{when}hooks" for stage in ("message", "aggregate") for when in ("pre_", "")]


class Messages:
    """Stands for weight * x[src]."""

    def __init__(self, x: Tensor, src: Tensor, reduce: str) -> None:
        self.x, self.src, self.reduce = x, src, reduce
        self.weight: Tensor | None = None

    def __mul__(self, weight: Tensor) -> "Messages | Tensor":
        shapes = (len(self.src), *self.x.shape[1:-1], 1), (len(self.src), *[1] * (self.x.dim() - 1))
        if weight.shape not in shapes or not _is_plain(weight, FLOATS):
            return weight * self.written_out()
        self.weight = weight
        return self

    __rmul__ = __mul__

    def written_out(self) -> Tensor:
        rows = self.x.index_select(0, self.src)
        return rows if self.weight is None else self.weight * rows


class _Adapter:
    def __init__(self, library: Any) -> None:
        self._base, self._aggregation = library.nn.MessagePassing, library.nn.Aggregation
        self._messages = {getattr(library.nn.conv, name).message for name in LAYERS}
        self._attention = library.nn.GATConv.edge_update
        self._reductions = {getattr(library.nn.aggr, name): reduce for name, reduce in AGGREGATIONS.items()}
        if library.typing.WITH_TORCH_SCATTER:  # which gives an extreme's whole gradient to one of its ties
            self._reductions = {kind: reduce for kind, reduce in self._reductions.items() if reduce in ("sum", "mean")}
        self._select, self._aggregate = self._base._index_select_safe, self._aggregation.__call__
        self._is_on, self._lock = False, threading.RLock()
        self._pending: weakref.WeakSet[Messages] = weakref.WeakSet()

        def select(layer: Any, x: Tensor, index: Tensor) -> Any:
            if x.device.type == device and eager_fusing_pays(x, index.numel()) and self._knows(layer, x, index):
                with self._lock:
                    if self._is_on and state.is_on(NAME):
                        self._pending.add(messages := Messages(x, index, self._reductions[type(layer.aggr_module)]))
                        return messages
            return self._select(layer, x, index)

        def aggregate(module: Any, x: Any, *args: Any, **kwargs: Any) -> Tensor:
            if type(x) is Messages:
                return self._aggregate_messages(module, x, *args, **kwargs)
            return self._aggregate(module, x, *args, **kwargs)

        self._patches = select, aggregate
        for function in select, _Adapter._aggregate_messages:
            hide_from_compile(function)

    def switch(self, on: bool) -> None:
        """Another thread's messages still need their aggregation. Somebody else's patch is left alone."""
        with self._lock:
            _exchange(self._aggregation, "__call__", self._aggregate, self._patches[1], on or bool(self._pending))
            _exchange(self._base, "_index_select_safe", self._select, self._patches[0], on)
            self._is_on = on and self._aggregation.__call__ is self._patches[1]

    def _knows(self, layer: Any, x: Tensor, index: Tensor) -> bool:
        def method(name: str) -> Any:
            return getattr(getattr(layer, name), "__func__", None)

        if method("message") not in self._messages or type(layer.aggr_module) not in self._reductions:
            return False
        if any(method(name) is not getattr(self._base, name) for name in ("aggregate", "update", "_index_select")):
            return False
        is_attention = (method("edge_update"), x.dim()) == (self._attention, 3)
        if method("edge_update") is not self._base.edge_update and not is_attention:
            return False  # its rows are selected here too; attention's own have two dimensions
        if method("propagate") is not self._base.propagate and not layer.propagate.__module__.endswith("_propagate"):
            return False  # it is neither the library's own nor generated from that
        if layer.explain or layer.decomposed_layers > 1 or layer.node_dim not in (0, -x.dim()):
            return False
        if any(getattr(layer, name) for name in HOOKS) or has_hooks(layer.aggr_module):
            return False
        is_watched = torch.jit.is_tracing() or is_transforming()
        return _is_plain(x, FLOATS) and _is_plain(index, INDEX_DTYPES) and index.device == x.device and not is_watched

    def _aggregate_messages(
        self, module: Any, messages: Messages, index: Tensor, ptr: Any = None, dim_size: Any = None, dim: int = -2
    ) -> Tensor:
        self._pending.discard(messages)
        if ptr is not None or type(dim_size) is not int or not _is_plain(index, INDEX_DTYPES):
            return self._aggregate(module, messages.written_out(), index, ptr, dim_size, dim)
        counts.count((NAME, None))
        return decomposition(messages.x, messages.src, index, dim_size, messages.weight, messages.reduce)


def _is_plain(tensor: Any, dtypes: tuple[torch.dtype, ...]) -> bool:
    is_dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_dense and tensor.dtype in dtypes and not is_subclass_like(tensor)


def _exchange(owner: type, name: str, original: Any, patch: Any, on: bool) -> None:
    if vars(owner).get(name) is (original if on else patch):
        setattr(owner, name, patch if on else original)


@functools.cache
def _adapter() -> _Adapter | None:
    library = sys.modules[NAME]
    return _Adapter(library) if library.__version__.startswith(RELEASES) else None


def switch(on: bool) -> None:
    if adapter := _adapter():
        adapter.switch(on)
    elif on:
        warn_of_slow_path("PyTorch Geometric", sys.modules[NAME].__version__, "its layers are not fused")
