"""Products with an adjacency for which PyTorch Geometric has no GPU kernel, and refuses or writes out the terms."""

from typing import Any

import torch
from torch import Tensor

from ...dispatch import counts, state
from ...fused._operator import decomposition
from ...fused._thresholds import least_eager_edges
from ...ops._common.checks import FLOATS
from ...ops.sparse_mm_reduce import REDUCTIONS as PYTORCHS_REDUCTIONS
from ...runtime.device import device
from .._plain_calls import is_plain
from .._redirection import Redirection
from . import reasons
from .reasons import NAME

REDUCTIONS = PYTORCHS_REDUCTIONS | {"add": "sum"}


def redirected(spmm: Any) -> Redirection:
    def ours(src: Any, other: Tensor, reduce: str) -> Tensor:
        is_refused = reduce in ("min", "max") and isinstance(src, Tensor) and src.layout != torch.strided
        if is_refused and src.device.type == device and state.is_on("_sparse_mm_reduce_impl"):
            return torch.sparse.mm(src.to_sparse_csr(), other, reduce)
        return original(src, other, reduce)

    original = (redirection := Redirection(spmm, ours, is_traced=True)).original
    return redirection


def redirected_for_edge_index(product: Any) -> Redirection:
    """A sorted `EdgeIndex` comes here for an extreme, or with trained weights. Otherwise it is a CSR matrix."""

    def ours(edges: Any, x: Tensor, weight: Tensor | None, reduce: str, transpose: bool) -> Tensor:
        if not torch.compiler.is_compiling() and state.is_on(NAME):
            reason = _what_is_unusual(edges, x, weight, reduce, size := edges.get_sparse_size(int(transpose)))
            counts.count(reasons.unfused(type(edges), reason) if reason else (NAME, None))
            if not reason:
                src, dst = edges.as_tensor().unbind()[:: 1 if transpose else -1]
                return decomposition(x, src, dst, size, weight, REDUCTIONS[reduce])
        return original(edges, x, weight, reduce, transpose)

    original = (redirection := Redirection(product, ours, is_traced=True)).original
    return redirection


def _what_is_unusual(edges: Any, x: Tensor, weight: Tensor | None, reduce: str, size: Any) -> str | None:
    if not (is_plain(x, FLOATS) and x.dim() == 2 and type(size) is int and reduce in REDUCTIONS):
        return reasons.ODD_FEATURES
    if x.device.type != device or edges.device != x.device:
        return reasons.elsewhere(x.device)
    if weight is not None and not (is_plain(weight, FLOATS) and weight.shape == edges.shape[1:]):
        return reasons.ODD_WEIGHTS
    least, reason = least_eager_edges(x.shape[1], x.device)
    return reason if least is None or edges.shape[1] < least else None
