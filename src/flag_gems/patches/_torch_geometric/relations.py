"""RGCNConv and FastRGCNConv, as one reduction over the edges and one product."""

from typing import Any

import torch
from torch import Tensor

from ...fused import _operator
from ...fused._thresholds import why_relations_are_too_few, why_relations_stay_apart
from ...ops._common.checks import FLOATS, INDEX_DTYPES
from .._plain_calls import is_on, is_plain
from .._redirection import Redirection
from . import reasons
from .layers import METHODS, ends, is_fused, what_is_unusual
from .messages import AGGREGATIONS

LAYERS = "RGCNConv", "FastRGCNConv"
USES_PYG_LIB = "it may use pyg-lib, whose results differ. Set torch_geometric.backend.use_segment_matmul = False."


def redirected(owner: Any, library: Any) -> Redirection:
    is_fast, methods = owner.__name__ == "FastRGCNConv", reasons.methods_of(owner, METHODS)

    def forward(layer: Any, x: Any, edge_index: Any, edge_type: Any) -> Any:
        if not is_on(reasons.NAME):
            return original(layer, x, edge_index, edge_type)
        features = x[0] if isinstance(x, tuple) else x
        features = torch.arange(layer.in_channels_l, device=layer.weight.device) if features is None else features
        pair = features, x[1] if isinstance(x, tuple) else features
        has_ids, choice = is_plain(features, INDEX_DTYPES) and not layer.num_blocks, library.backend.use_segment_matmul
        only_sums = is_fast or has_ids or library.typing.WITH_TORCH_SCATTER
        known, dtypes = (
            ("sum", "mean") if only_sums else tuple(AGGREGATIONS.values()),
            INDEX_DTYPES if has_ids else FLOATS,
        )
        reason = what_is_unusual(layer, methods, pair if isinstance(x, tuple) else features, edge_index, dtypes, known)
        reason = reason or _why_not(layer, pair, edge_index, edge_type, is_fast)
        if library.typing.WITH_SEGMM and choice is not False and not (is_fast or has_ids):
            reason = reason if layer.num_blocks or layer.num_bases else USES_PYG_LIB
        if not is_fused(layer, reason):
            return original(layer, x, edge_index, edge_type)
        # RGCNConv skips an edge of an unknown relation, unless it counts the relations first.
        skips = not is_fast and bool(layer.num_blocks or choice is not None)
        return _relate(layer, pair, edge_index, edge_type, skips, is_fast)

    original = (redirection := Redirection(owner.forward, forward, is_traced=True)).original
    return redirection


def _why_not(layer: Any, pair: Any, edge_index: Any, kind: Any, is_fast: bool) -> str | None:
    (sources, targets), has_ids = pair, not pair[0].is_floating_point()
    if targets is None or sources.dim() != 2 - has_ids:
        return reasons.ODD_FEATURES
    if not (is_plain(kind, INDEX_DTYPES) and kind.shape == edge_index.shape[1:]):
        return reasons.ODD_INDEX
    rows, edges = targets.shape[0] * layer.num_relations, kind.shape[0]
    theirs = edges * layer.out_channels if is_fast else rows if has_ids or torch.is_grad_enabled() else edges
    width = 1 if has_ids else sources.shape[1]
    terms = width * layer.out_channels // (layer.num_blocks or 1) if is_fast or has_ids else width
    reason = why_relations_are_too_few(edges, terms, 1 if is_fast else layer.num_relations, sources.device)
    return reason or why_relations_stay_apart(rows, theirs, width)


def _relate(layer: Any, pair: Any, edge_index: Any, kind: Tensor, skips: bool, is_fast: bool) -> Tensor:
    """Reduces each relation's neighbours into a row of its own, all at once, and then takes one product."""
    (sources, targets), (src, dst), relations = pair, ends(layer, edge_index), layer.num_relations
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
