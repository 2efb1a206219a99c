"""The layers that are fused whole: those with attention, and the relational ones. Also min and max over a CSR matrix.

Dynamo traces this code, so a layer that Inductor compiles gets the same operators.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...dispatch import counts, state
from ...fused import _attention, _compile, _operator
from ...fused._thresholds import why_relations_stay_apart
from ...kernels.common.dtypes import rounds
from ...ops._common.checks import FLOATS, INDEX_DTYPES
from ...ops.graph.attention import result_dtype
from ...runtime.compat.tensors import PLAIN
from ...runtime.device import device
from .._redirection import Redirection, can_redirect
from . import reasons
from .messages import AGGREGATIONS
from .reasons import NAME, is_plain, unwrapped

METHODS = "message", "aggregate", "update", "edge_update", "propagate", "edge_updater", "_index_select"
HOOKS = [
    *reasons.HOOKS,
    *[f"_{stage}_forward_{when}hooks" for stage in ("propagate", "edge_update") for when in ("pre_", "")],
]

WANTS_WEIGHTS = "it was asked for its attention weights. Leave out return_attention_weights where you don't need them."
ODD_EDGE_FEATURES = "its edge_attr does not go with its edge_dim. Give it both, with a row for each edge, or neither."
REVERSED_PAIR = (
    "its ends have different features, with flow='target_to_source'. Flip edge_index, and keep the default flow."
)
USES_PYG_LIB = "it may use pyg-lib, whose results differ. Set torch_geometric.backend.use_segment_matmul = False."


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
        return Attention(x[1], x[0], None, layer.att_src, layer.att_dst, edge)
    return Attention(query, key, x[0], None, None, edge)


def _gatv2(layer: Any, x: Any, alpha: dict[str, Any]) -> Attention:
    return Attention(x[1], x[0], None, layer.att, None, _edge_features(layer, alpha["edge_attr"]))


def _transformer(layer: Any, query: Tensor, key: Tensor, value: Tensor, edge_attr: Tensor | None) -> Attention:
    return Attention(query, key, value, None, None, _edge_features(layer, edge_attr))


FORMULAS: dict[str, Callable[..., Attention]] = {"GATConv": _gat, "GATv2Conv": _gatv2, "TransformerConv": _transformer}
RELATIONAL = "RGCNConv", "FastRGCNConv"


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
        sizes, (src, dst) = layer._check_input(edge_index, size), _ends(layer, edge_index)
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
        return attend(query, key, *features, src, dst, is_dot, factor, loops, self.dropout)


def _attention_forward(owner: Any) -> Redirection:
    formula, code = FORMULAS[owner.__name__], owner.forward.__code__
    takes_false_for_true = "bool" in code.co_names  # as some releases do

    def forward(layer: Any, x: Any, edge_index: Any, edge_attr: Any, *rest: Any) -> Any:
        if _is_on():
            reason = _what_is_unusual(layer, owner, x, edge_index, FLOATS, ("sum",))
            if rest[-1] or (takes_false_for_true and rest[-1] is not None):
                reason = WANTS_WEIGHTS
            elif not (reason or _suits(layer, edge_attr, edge_index, formula is _gat)):
                reason = ODD_EDGE_FEATURES
            layer = _Attending(layer, formula, x, edge_index, edge_attr) if _is_fused(layer, reason) else layer
        return original(layer, x, edge_index, edge_attr, *rest)

    original = (redirection := Redirection(owner.forward, forward, is_traced=True)).original
    return redirection


def _suits(layer: Any, edge_attr: Any, edge_index: Tensor, may_ignore: bool) -> bool:
    if edge_attr is None or layer.lin_edge is None:
        return may_ignore or (edge_attr is None and layer.lin_edge is None)
    return isinstance(edge_attr, Tensor) and edge_attr.dim() in (1, 2) and edge_attr.shape[0] == edge_index.shape[1]


def _relational_forward(owner: Any, library: Any) -> Redirection:
    is_fast = owner.__name__ == "FastRGCNConv"

    def forward(layer: Any, x: Any, edge_index: Any, edge_type: Any) -> Any:
        if not _is_on():
            return original(layer, x, edge_index, edge_type)
        pair = x if isinstance(x, tuple) else (x, x)
        if pair[0] is None:
            nodes = torch.arange(layer.in_channels_l, device=layer.weight.device)
            pair = nodes, pair[1] if isinstance(x, tuple) else nodes
        has_ids, choice = is_plain(pair[0], INDEX_DTYPES) and not layer.num_blocks, library.backend.use_segment_matmul
        known = (
            ("sum", "mean") if is_fast or has_ids or library.typing.WITH_TORCH_SCATTER else tuple(AGGREGATIONS.values())
        )
        features = pair if isinstance(x, tuple) else pair[0]
        reason = _what_is_unusual(layer, owner, features, edge_index, INDEX_DTYPES if has_ids else FLOATS, known)
        if not reason and (pair[1] is None or pair[0].dim() != 2 - has_ids):
            reason = reasons.ODD_FEATURES
        elif not (reason or (is_plain(edge_type, INDEX_DTYPES) and edge_type.shape == edge_index.shape[1:])):
            reason = reasons.ODD_INDEX
        elif not (reason or is_fast or has_ids or layer.num_blocks or layer.num_bases):
            reason = USES_PYG_LIB if library.typing.WITH_SEGMM and choice is not False else None
        if not reason:
            width, edges = 1 if has_ids else pair[0].shape[1], edge_type.shape[0]
            rows, is_training = pair[1].shape[0] * layer.num_relations, torch.is_grad_enabled()
            theirs = edges * layer.out_channels if is_fast else rows if is_training or has_ids else edges
            reason = why_relations_stay_apart(rows, theirs, width)
        if not _is_fused(layer, reason):
            return original(layer, x, edge_index, edge_type)
        # RGCNConv skips an edge of an unknown relation, unless it counts the relations first.
        skips = not is_fast and bool(layer.num_blocks or choice is not None)
        return _relate(layer, pair, edge_index, edge_type, skips, is_fast)

    original = (redirection := Redirection(owner.forward, forward, is_traced=True)).original
    return redirection


def _relate(layer: Any, pair: Any, edge_index: Any, kind: Tensor, skips: bool, is_fast: bool) -> Tensor:
    """Reduces each relation's neighbours into a row of its own, all at once, and then takes one product."""
    (sources, targets), (src, dst), relations = pair, _ends(layer, edge_index), layer.num_relations
    layer._set_size(sizes := layer._check_input(edge_index, None), 0, sources)
    layer._set_size(sizes, 1, targets)
    nodes, reduce, weight = targets.shape[0], AGGREGATIONS[type(layer.aggr_module).__name__], layer.weight
    if layer.num_bases is not None:
        weight = (layer.comp @ weight.flatten(1)).view(relations, *weight.shape[1:])
    is_known, slots = (kind >= 0) & (kind < relations), relations + skips
    rows = (
        dst.long() * slots + kind.where(is_known, relations)
        if skips
        else (dst.long() * slots + kind).where(is_known, -1)
    )
    if sources.is_floating_point():
        found = _gather_reduce(sources, src, rows, nodes * slots, None, reduce).view(nodes, slots, sources.shape[1])
        found = found[:, :relations] if skips else found
        if layer.num_blocks is None:
            out = found.flatten(1) @ weight.flatten(0, 1)
        else:
            out = torch.einsum("nrbc,rbcd->nbd", found.unflatten(2, weight.shape[1:3]), weight).flatten(1)
    else:  # each node has a row of weights for each relation
        ids, share = src if is_fast else sources.index_select(0, src), is_known.float()
        picks = (kind.where(is_known, 0).long() * weight.shape[1] + ids).where((ids >= 0) & (ids < weight.shape[1]), -1)
        terms = share.new_zeros(nodes * slots).index_add_(0, rows, share).clamp_(min=1).index_select(0, rows)
        share = share.to(weight.dtype) / terms if reduce == "mean" else share
        out = _gather_reduce(weight.flatten(0, 1), picks, dst, nodes, share.to(weight.dtype), "sum")
    if is_fast and reduce == "mean" and out.is_cuda and torch.is_autocast_enabled("cuda"):  # as its division is cast
        out = out.to(torch.promote_types(out.dtype, torch.float32))
    elif not is_fast:  # which adds its products to zeros of the default dtype
        out = out.to(torch.promote_types(out.dtype, torch.get_default_dtype()))
    if layer.root is not None:
        out = out + (targets @ layer.root if targets.is_floating_point() else layer.root[targets])
    return out if layer.bias is None else out + layer.bias


def _gather_reduce(*arguments: Any) -> Tensor:
    return (_operator.gather_reduce if torch.compiler.is_compiling() else _operator.decomposition)(*arguments)


def _ends(layer: Any, edge_index: Any) -> tuple[Tensor, Tensor]:
    first, second = unwrapped(edge_index).unbind()
    return (first, second) if layer.flow == "source_to_target" else (second, first)


def _what_is_unusual(layer: Any, owner: type, x: Any, edge_index: Any, dtypes: Any, known: Any) -> str | None:
    if reason := reasons.what_watches(layer, HOOKS) or reasons.first_replaced(layer, owner, METHODS):
        return reason
    aggregation = type(layer.aggr_module)
    if not (aggregation.__module__.startswith(NAME) and AGGREGATIONS.get(aggregation.__name__) in known):
        return reasons.other_aggregation(aggregation, known)
    first, *others = x if isinstance(x, tuple | list) else (x,)
    if type(first) in PLAIN and first.device.type != device:
        return reasons.elsewhere(first.device)
    if not (is_plain(first, dtypes) and all(other is None or is_plain(other, dtypes) for other in others)):
        return reasons.ODD_FEATURES
    edges = unwrapped(edge_index)
    if not (
        is_plain(edges, INDEX_DTYPES) and edges.device == first.device and edges.dim() == 2 and edges.shape[0] == 2
    ):
        return reasons.ODD_INDEX
    if layer.flow == "source_to_target":
        return None
    # Where PyTorch Geometric could not generate a class's code, it takes the two ends' features the other way round.
    is_generated = layer.propagate.__module__.endswith("_propagate") and (
        owner.__name__ not in ("GATConv", "GATv2Conv") or layer.edge_updater.__module__.endswith("_edge_updater")
    )
    return None if is_generated and not others else REVERSED_PAIR


def _is_on() -> bool:
    if torch.compiler.is_compiling():
        return _is_on_for_compile()
    return state.is_on(NAME)


def _is_on_for_compile() -> bool:
    """Dynamo asks once. It keeps a function's code for each state of "torch_compile"."""
    return state.is_on(NAME) and _compile.takes_our_operators()


def _is_fused(layer: Any, reason: str | None) -> bool:
    if not torch.compiler.is_compiling():
        counts.count(reasons.unfused(type(layer), reason) if reason else (NAME, None))
    return reason is None


def _spmm(original: Callable[..., Tensor], src: Any, other: Tensor, reduce: str) -> Tensor:
    """PyTorch Geometric refuses these on a GPU, where PyTorch has no kernel for them."""
    is_refused = reduce in ("min", "max") and isinstance(src, Tensor) and src.layout != torch.strided
    if is_refused and src.device.type == device and state.is_on("_sparse_mm_reduce_impl"):
        return torch.sparse.mm(src.to_sparse_csr(), other, reduce)
    return original(src, other, reduce)


def redirections(library: Any) -> list[Redirection]:
    """What somebody else has wrapped is left alone."""
    torch.compiler.assume_constant_result(_is_on_for_compile)
    makers: dict[str, Callable[[Any], Redirection]] = dict.fromkeys(FORMULAS, _attention_forward)
    makers |= dict.fromkeys(RELATIONAL, functools.partial(_relational_forward, library=library))
    owners = {getattr(library.nn.conv, name): make for name, make in makers.items()}
    found = [make(owner) for owner, make in owners.items() if can_redirect(owner.forward)]
    if can_redirect(spmm := library.utils.spmm):
        found.append(redirection := Redirection(spmm, lambda *given: _spmm(redirection.original, *given), True))
    return found
