"""Sends PyTorch Geometric's message passing to `gather_reduce`.

A layer selects its neighbours' rows, scales them in `message`, and aggregates them. For the messages that we know, the
selection is put off, and the aggregation does all three. `propagate` is generated for each class, so it is no place
for a patch. Neither TorchScript nor torch.compile reaches the selection that is patched here.
"""

import functools
import math
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch import counts, state
from ..fused._operator import decomposition
from ..fused._thresholds import BY_HAND, least_eager_edges
from ..ops._common.checks import FLOATS, INDEX_DTYPES
from ..runtime.compat.dispatcher import hide_from_compile
from ..runtime.compat.tensors import PLAIN, has_hooks, is_subclass_like, is_transforming
from ..runtime.device import device
from ..runtime.fallback import warn_of_slow_path
from ._redirection import Redirection

NAME = "torch_geometric"
RELEASES = ("2.6.", "2.7.", "2.8.")
# Their `message` takes no rows but x_j, and returns those or their product with a weight.
LAYERS = """MessagePassing APPNP ChebConv ClusterGCNConv GATConv GCN2Conv GCNConv GINConv GatedGraphConv
    GraphConv LGConv MFConv MixHopConv PDNConv SAGEConv SGConv SSGConv SignedConv SimpleConv TAGConv
    WLConvContinuous""".split()  # noqa: SIM905
AGGREGATIONS = {"SumAggregation": "sum", "MeanAggregation": "mean", "MaxAggregation": "amax", "MinAggregation": "amin"}
HOOKS = [f"_{stage}_forward_{when}hooks" for stage in ("message", "aggregate") for when in ("pre_", "")]

OWN_METHOD = {
    "message": f"we have no fused kernel for its message(). Try torch.compile on the model. {BY_HAND}",
    **{name: f"it has its own {name}(). {BY_HAND}" for name in ("aggregate", "update", "edge_update", "propagate")},
}
ODD_FEATURES = "its features are not plain floats, or are being traced. Call it on ordinary tensors."
ODD_WEIGHTS = f"its weights are not one float for each edge or head. {BY_HAND}"
ODD_INDEX = "its edges are not a plain tensor on the GPU. Pass a [2, edges] tensor, as from edge_index.as_tensor()."


class Outlook(NamedTuple):
    """For a class of layer, and a kind of features."""

    least_edges: int | None  # None if no graph is fused
    counter: Any  # of the calls on a smaller graph


class Messages:
    """Stands for weight * x[src]."""

    def __init__(self, layer: Any, x: Tensor, src: Tensor, reduce: str) -> None:
        self.layer, self.x, self.src, self.reduce = layer, x, src, reduce
        self.weight: Tensor | None = None

    def __mul__(self, weight: Tensor) -> "Messages | Tensor":
        shapes = (len(self.src), *self.x.shape[1:-1], 1), (len(self.src), *[1] * (self.x.dim() - 1))
        if weight.shape not in shapes or not _is_plain(weight, FLOATS):
            counts.count(_unfused(type(self.layer), ODD_WEIGHTS))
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
        self._aggregate = self._aggregation.__call__
        self._is_on, self._has_fused, self._lock = False, False, threading.RLock()
        self._pending: weakref.WeakSet[Messages] = weakref.WeakSet()

        self._outlook: Any = functools.lru_cache(self._find_outlook)  # since the host sets a small graph's pace

        def select(layer: Any, x: Tensor, index: Tensor) -> Any:
            features = x.shape[1:] if type(x) in PLAIN else None  # whose sizes may be symbols otherwise
            aggregation = type(layer._modules.get("aggr_module"))
            least_edges, counter = self._outlook(type(layer), aggregation, features, x.device)
            if least_edges is None or index.numel() < least_edges:
                counter[0] += 1
            elif state.is_on(NAME):
                if reason := self._what_is_unusual(layer, x, index):
                    counts.count(_unfused(type(layer), reason))
                elif messages := self._put_off(layer, x, index):
                    return messages
            return self._selection.original(layer, x, index)

        def aggregate(module: Any, x: Any, *args: Any, **kwargs: Any) -> Tensor:
            if type(x) is Messages:
                return self._aggregate_messages(module, x, *args, **kwargs)
            return self._aggregate(module, x, *args, **kwargs)

        self._selection, self._patch = Redirection(self._base._index_select_safe, select), aggregate
        hide_from_compile(_Adapter._aggregate_messages)

    def switch(self, on: bool) -> None:
        """Another thread's messages still need their aggregation. Somebody else's patch is left alone."""
        self._is_on = on
        self._selection.function.__code__ = self._selection.codes[on]
        if self._has_fused and not on:
            with self._lock:
                self._has_fused = bool(self._pending)
                _exchange(self._aggregation, "__call__", self._aggregate, self._patch, self._has_fused)

    def _put_off(self, layer: Any, x: Tensor, index: Tensor) -> Messages | None:
        """Only now is the aggregation patched, which would slow a small step that has a context of its own."""
        with self._lock:
            self._has_fused = True
            _exchange(self._aggregation, "__call__", self._aggregate, self._patch, self._is_on or bool(self._pending))
            if not (self._is_on and self._aggregation.__call__ is self._patch):
                return None
            self._pending.add(messages := Messages(layer, x, index, self._reductions[type(layer.aggr_module)]))
            return messages

    def _find_outlook(self, kind: Any, aggregation: type, features: Any, where: torch.device) -> Outlook:
        if kind.edge_update is self._attention and features is not None and len(features) == 1:
            return Outlook(None, [0])  # attention's scores are selected here too, and its rows come later
        least_edges = None
        if kind.message not in self._messages:
            reason = OWN_METHOD["message"]
        elif aggregation not in self._reductions:
            known = " or ".join(f"aggr={name.removeprefix('a')!r}" for name in self._reductions.values())
            reason = f"it aggregates with {aggregation.__name__}. We fuse {known}."
        elif where.type != device:
            reason = f"its features are on {where}. Move the model and the graph to the GPU."
        elif features is None:
            reason = ODD_FEATURES
        else:
            least_edges, reason = least_eager_edges(math.prod(features), where)
        return Outlook(least_edges, counts.counter_of(_unfused(kind, reason)))

    def _what_is_unusual(self, layer: Any, x: Tensor, index: Tensor) -> str | None:
        if _method(layer, "message") not in self._messages:
            return OWN_METHOD["message"]
        for name in "aggregate", "update":
            if _method(layer, name) is not getattr(self._base, name):
                return OWN_METHOD[name]
        edge_update, propagate = _method(layer, "edge_update"), _method(layer, "propagate")
        if edge_update is not self._base.edge_update and (edge_update, x.dim()) != (self._attention, 3):
            return OWN_METHOD["edge_update"]
        is_generated = propagate is self._base.propagate or layer.propagate.__module__.endswith("_propagate")
        selectors = _method(layer, "_index_select"), _method(layer, "_index_select_safe")
        if not is_generated or selectors != (self._base._index_select, self._selection.function):
            return OWN_METHOD["propagate"]
        if layer.explain or layer.decomposed_layers > 1:
            return "it is in explain mode, or has decomposed layers. Set explain=False and decomposed_layers=1."
        if layer.node_dim not in (0, -x.dim()):
            return "its features have a batch dimension before the nodes. Join the graphs into one, as DataLoader does."
        if any(getattr(layer, name) for name in HOOKS) or has_hooks(layer.aggr_module):
            return "a hook wants to see its messages. Remove the hooks on its message and its aggregation."
        if not _is_plain(x, FLOATS) or torch.jit.is_tracing() or is_transforming():
            return ODD_FEATURES
        return None if _is_plain(index, INDEX_DTYPES) and index.device == x.device else ODD_INDEX

    def _aggregate_messages(
        self, module: Any, messages: Messages, index: Tensor, ptr: Any = None, dim_size: Any = None, dim: int = -2
    ) -> Tensor:
        self._pending.discard(messages)
        if ptr is not None or type(dim_size) is not int or not _is_plain(index, INDEX_DTYPES):
            counts.count(_unfused(type(messages.layer), ODD_INDEX))
            return self._aggregate(module, messages.written_out(), index, ptr, dim_size, dim)
        counts.count((NAME, None))
        return decomposition(messages.x, messages.src, index, dim_size, messages.weight, messages.reduce)


def _method(layer: Any, name: str) -> Any:
    return getattr(getattr(layer, name), "__func__", None)


def _unfused(kind: type, reason: str) -> counts.Outcome:
    return NAME, f"{kind.__name__} was not fused, because {reason}"


def _is_plain(tensor: Any, dtypes: tuple[torch.dtype, ...]) -> bool:
    is_dense = type(tensor) in PLAIN and tensor.layout == torch.strided
    return is_dense and tensor.dtype in dtypes and not is_subclass_like(tensor)


def _exchange(owner: type, name: str, original: Any, patch: Any, on: bool) -> None:
    if vars(owner).get(name) is (original if on else patch):
        setattr(owner, name, patch if on else original)


def is_known(release: str) -> bool:
    return release.startswith(RELEASES)


@functools.cache
def _adapter() -> _Adapter | None:
    library = sys.modules[NAME]
    if not is_known(library.__version__):
        return None
    selection = library.nn.MessagePassing._index_select_safe  # which somebody else may have wrapped
    return _Adapter(library) if getattr(selection, "__closure__", ()) is None else None


def new_switch() -> Callable[[bool], None]:
    adapter = _adapter()
    return adapter.switch if adapter else _warn


def _warn(on: bool) -> None:
    if on:
        warn_of_slow_path("PyTorch Geometric", sys.modules[NAME].__version__, "its layers are not fused")
