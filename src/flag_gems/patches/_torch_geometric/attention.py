"""GATConv, GATv2Conv and TransformerConv, as a table of their formulas."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...fused import _attention
from ...kernels.common.dtypes import rounds
from ...ops._common.checks import FLOATS
from ...ops.graph.attention import result_dtype
from .._plain_calls import is_on
from .._redirection import Redirection
from . import reasons
from .layers import METHODS, ends, is_fused, what_is_unusual

WANTS_WEIGHTS = "it was asked for its attention weights. Leave out return_attention_weights where you don't need them."
ODD_EDGE_FEATURES = "its edge_attr does not go with its edge_dim. Give it both, with a row for each edge, or neither."


class Attention(NamedTuple):
    """As kernels/segments/attention.py describes its inputs."""

    query: Any  # only a GAT can do without
    key: Tensor
    value: Tensor | None
    att: Tensor | None
    query_att: Tensor | None
    edge: Tensor | None


class _LeftToTheKernel:
    """Stands for a GAT's `att_src` or `att_dst`, and for the sum of its product with the features."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> "_LeftToTheKernel":
        return cls()

    def sum(self, dim: int) -> None:
        return None


def _gat(layer: Any, x: Any, alpha: dict[str, Any]) -> Attention:
    edge, (key, query) = _edge_features(layer, alpha["edge_attr"]), alpha["alpha"]
    edge = edge if edge is None else (edge * layer.att_edge).sum(-1)
    if key is None:
        return Attention(x[1], x[0], None, _whole(layer.att_src, x[0]), _whole(layer.att_dst, x[0]), edge)
    return Attention(query, key, x[0], None, None, edge)


def _gatv2(layer: Any, x: Any, alpha: dict[str, Any]) -> Attention:
    return Attention(x[1], x[0], None, _whole(layer.att, x[0]), None, _edge_features(layer, alpha["edge_attr"]))


def _transformer(layer: Any, query: Tensor, key: Tensor, value: Tensor, edge_attr: Tensor | None) -> Attention:
    return Attention(query, key, value, None, None, _edge_features(layer, edge_attr))


FORMULAS: dict[str, Callable[..., Attention]] = {"GATConv": _gat, "GATv2Conv": _gatv2, "TransformerConv": _transformer}


def _whole(att: Tensor, features: Tensor) -> Tensor:
    """The layer's own code would broadcast one that heads share."""
    return att if att.shape[1:] == features.shape[1:] and att.shape[0] == 1 else att.expand(1, *features.shape[1:])


def _edge_features(layer: Any, edge_attr: Tensor | None) -> Tensor | None:
    if edge_attr is None or layer.lin_edge is None:
        return None
    columns = edge_attr[:, None] if edge_attr.dim() == 1 else edge_attr
    return layer.lin_edge(columns).view(columns.shape[0], layer.heads, layer.out_channels)


class _Attending:
    """Stands for the layer in its own `forward`, which then does all but the work along the edges."""

    def __init__(self, layer: Any, formula: Callable[..., Attention], x: Any, edge_index: Any, edge_attr: Any) -> None:
        if not torch.compiler.is_compiling():  # small steps wait for the host, which then finds these sooner
            vars(self).update(vars(layer), **layer._modules, **layer._parameters)
            if formula is _gat and (isinstance(x, Tensor) or x[1] is not None):
                self.att_src = self.att_dst = _LeftToTheKernel()
        self.layer, self.formula, self.dropout = layer, formula, layer.dropout if layer.training else 0.0
        # Dropout and edge features need the edges listed as the layer lists them, for which the host waits.
        has_loops = formula is not _transformer and layer.add_self_loops
        self.loops_itself = has_loops and not self.dropout and edge_attr is None and edge_index.shape[1] > 0
        self.add_self_loops = has_loops and not self.loops_itself

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)

    def edge_updater(self, _edge_index: Any, **given: Any) -> dict[str, Any]:
        return given

    def propagate(self, edge_index: Any, size: Any = None, **given: Any) -> Tensor:
        layer, is_dot = self.layer, self.formula is _transformer
        sizes, (src, dst) = layer._check_input(edge_index, size), ends(layer, edge_index)
        query, key, *features = self.formula(layer, **given)
        layer._set_size(sizes, 0, key)
        if query is None:
            query = key.new_zeros(sizes[0] if sizes[1] is None else sizes[1], key.shape[1])
        layer._set_size(sizes, 1, query)
        if key.is_cuda and torch.is_autocast_enabled("cuda") and rounds(result_dtype(query, key, *features)):
            query = query.float()  # the layer's own sums would be autocast, and make the result fp32
        factor = layer.out_channels**-0.5 if is_dot else layer.negative_slope
        loops = min(sizes[0], sizes[1]) if self.loops_itself else None
        attend = _attention.traced_attend if torch.compiler.is_compiling() else _attention.attend
        return attend(self.dropout, query, key, *features, None, src, dst, None, is_dot, factor, loops)


def redirected(owner: Any) -> Redirection:
    formula, code, methods = FORMULAS[owner.__name__], owner.forward.__code__, reasons.methods_of(owner, METHODS)
    takes_false_for_true = "bool" in code.co_names  # as some releases do

    def forward(layer: Any, x: Any, edge_index: Any, edge_attr: Any, *rest: Any) -> Any:
        if is_on(reasons.NAME):
            reason = what_is_unusual(layer, methods, x, edge_index, FLOATS, ("sum",))
            if rest[-1] or (takes_false_for_true and rest[-1] is not None):
                reason = WANTS_WEIGHTS
            elif not (reason or _suits(layer, edge_attr, edge_index, formula is _gat)):
                reason = ODD_EDGE_FEATURES
            layer = _Attending(layer, formula, x, edge_index, edge_attr) if is_fused(layer, reason) else layer
        return original(layer, x, edge_index, edge_attr, *rest)

    original = (redirection := Redirection(owner.forward, forward, is_traced=True)).original
    return redirection


def _suits(layer: Any, edge_attr: Any, edge_index: Tensor, may_ignore: bool) -> bool:
    if edge_attr is None or layer.lin_edge is None:
        return may_ignore or (edge_attr is None and layer.lin_edge is None)
    return isinstance(edge_attr, Tensor) and edge_attr.dim() in (1, 2) and edge_attr.shape[0] == edge_index.shape[1]
