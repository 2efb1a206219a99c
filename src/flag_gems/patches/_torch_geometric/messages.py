"""Sends the message passing of PyTorch Geometric's layers to `gather_reduce`.

A layer selects its neighbours' rows, scales them in `message`, and aggregates them. For the messages that we know, the
selection is put off, and the aggregation does all three. `propagate` is generated for each class, so it is no place
for a patch. Neither TorchScript nor torch.compile reaches the selection that is patched here.
"""

import functools
import math
import threading
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...dispatch import counts, state
from ...fused._operator import decomposition
from ...fused._thresholds import least_eager_edges
from ...ops._common.checks import FLOATS, INDEX_DTYPES
from ...runtime.compat.dispatcher import hide_from_compile
from ...runtime.compat.tensors import PLAIN
from ...runtime.device import device
from .._plain_calls import is_plain
from .._redirection import Redirection
from . import reasons
from .reasons import NAME, ODD_FEATURES, ODD_INDEX, ODD_WEIGHTS, own_method, unfused, unwrapped

# Their `message` takes no rows but x_j, and returns those or their product with a weight.
LAYERS = """MessagePassing APPNP ChebConv ClusterGCNConv GATConv GCN2Conv GCNConv GINConv GatedGraphConv
    GraphConv LGConv MFConv MixHopConv PDNConv SAGEConv SGConv SSGConv SignedConv SimpleConv TAGConv
    WLConvContinuous""".split()  # noqa: SIM905
METHODS = "aggregate", "update", "propagate", "_index_select"
AGGREGATIONS = {"SumAggregation": "sum", "MeanAggregation": "mean", "MaxAggregation": "amax", "MinAggregation": "amin"}


class Outlook(NamedTuple):
    """For a class of layer, and a kind of features."""

    least_edges: int | None  # None if no graph is fused
    counter: Any  # of the calls on a smaller graph


class Messages:
    """Stands for weight * x[src]."""

    def __init__(self, layer: Any, x: Tensor, src: Tensor) -> None:
        self.layer, self.x, self.src = layer, x, src
        self.weight: Tensor | None = None

    def __mul__(self, weight: Tensor) -> "Messages | Tensor":
        shapes = (len(self.src), *self.x.shape[1:-1], 1), (len(self.src), *[1] * (self.x.dim() - 1))
        if weight.shape not in shapes or not is_plain(weight, FLOATS):
            counts.count(unfused(type(self.layer), ODD_WEIGHTS))
            return weight * self.written_out()
        self.weight = weight
        return self

    __rmul__ = __mul__

    def written_out(self) -> Tensor:
        rows = self.x.index_select(0, self.src)
        return rows if self.weight is None else self.weight * rows


class Selections:
    def __init__(self, library: Any, whole: set[Any]) -> None:
        """`whole` has the `forward` of each layer that gives its own reasons for not being fused."""
        self._whole, self._several = whole, library.nn.aggr.MultiAggregation
        self._base, self._aggregation = library.nn.MessagePassing, library.nn.Aggregation
        self._messages = {getattr(library.nn.conv, name).message for name in LAYERS}
        self._methods = reasons.methods_of(self._base, METHODS)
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
                if reason := self._what_is_unusual(layer, x, src := unwrapped(index)):
                    counts.count(unfused(type(layer), reason))
                elif messages := self._put_off(layer, x, src):
                    return messages
            return self._selection.original(layer, x, index)

        def aggregate(module: Any, x: Any, *args: Any, **kwargs: Any) -> Tensor:
            if type(x) is Messages:
                return self._aggregate_messages(module, x, *args, **kwargs)
            return self._aggregate(module, x, *args, **kwargs)

        self._selection, self._patch = Redirection(self._base._index_select_safe, select), aggregate
        hide_from_compile(Selections._aggregate_messages)

    def switch(self, on: bool) -> None:
        """Another thread's messages still need their aggregation. Somebody else's patch is left alone."""
        self._is_on = on
        self._selection.switch(on)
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
            self._pending.add(messages := Messages(layer, x, index))
            return messages

    def _find_outlook(self, kind: Any, aggregation: type, features: Any, where: torch.device) -> Outlook:
        if kind.edge_update is self._attention and features is not None and len(features) == 1:
            return Outlook(None, [0])  # attention's scores are selected here too, and its rows come later
        least_edges = None
        if kind.message not in self._messages:
            reason = own_method("message")
        elif aggregation not in (*self._reductions, self._several):
            reason = reasons.other_aggregation(aggregation, self._reductions.values())
        elif where.type != device:
            reason = reasons.elsewhere(where)
        elif features is None:
            reason = ODD_FEATURES
        else:
            least_edges, reason = least_eager_edges(math.prod(features), where)
        return Outlook(least_edges, [0] if kind.forward in self._whole else counts.counter_of(unfused(kind, reason)))

    def _what_is_unusual(self, layer: Any, x: Tensor, index: Tensor) -> str | None:
        if _method(layer, "message") not in self._messages:
            return own_method("message")
        if reason := reasons.what_watches(layer) or reasons.first_replaced(layer, self._methods):
            return reason
        edge_update = _method(layer, "edge_update")
        if edge_update is not self._base.edge_update and (edge_update, x.dim()) != (self._attention, 3):
            return own_method("edge_update")
        if _method(layer, "_index_select_safe") is not self._selection.function:
            return own_method("propagate")
        for part in _parts(layer.aggr_module):
            if type(part) not in self._reductions:
                return reasons.other_aggregation(type(part), self._reductions.values())
        if layer.node_dim not in (0, -x.dim()):
            return "its features have a batch dimension before the nodes. Join the graphs into one, as DataLoader does."
        if not is_plain(x, FLOATS):
            return ODD_FEATURES
        return None if is_plain(index, INDEX_DTYPES) and index.device == x.device else ODD_INDEX

    def _aggregate_messages(
        self, module: Any, messages: Messages, index: Tensor, ptr: Any = None, dim_size: Any = None, dim: int = -2
    ) -> Tensor:
        self._pending.discard(messages)
        if type(dim_size) is not int or not is_plain(dst := unwrapped(index), INDEX_DTYPES):
            counts.count(unfused(type(messages.layer), ODD_INDEX))
            return self._aggregate(module, messages.written_out(), index, ptr, dim_size, dim)
        counts.count((NAME, None))
        edges = messages.x, messages.src, dst, dim_size, messages.weight
        outs = [decomposition(*edges, self._reductions[type(part)]) for part in _parts(module)]
        return module.combine(outs) if type(module) is self._several else outs[0]


def _parts(aggregation: Any) -> list[Any]:
    return list(aggregation._modules.get("aggrs") or [aggregation])


def _method(layer: Any, name: str) -> Any:
    return getattr(getattr(layer, name), "__func__", None)


def _exchange(owner: type, name: str, original: Any, patch: Any, on: bool) -> None:
    if vars(owner).get(name) is (original if on else patch):
        setattr(owner, name, patch if on else original)
