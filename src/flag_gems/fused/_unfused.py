"""The operators of ops/graph/edges.py in plain PyTorch, for where no kernel can run. These write out every term."""

import torch
from torch import Tensor

from ..kernels.common.dtypes import computed_in
from ..ops._common.combining import EXTREMES


def sorted_edges(index: Tensor, size: int) -> Tensor:
    keys, order = index.sort(stable=True)
    keys.new_empty(1).expand(size).index_select(0, keys)  # checks them, since a kernel may yet write there
    return torch.stack([keys, order]).int()


def reduced_edges(
    x: Tensor,
    weight: Tensor | None,
    src: Tensor,
    dst: Tensor,
    _by_dst: Tensor | None,
    size: int,
    reduce: str,
    *ties: Tensor | None,
) -> Tensor:
    widened = x.to(computed_in(x.dtype)) if reduce in ("sum", "mean") else x
    terms = _where_tied(_terms(widened, src, weight), src, dst, *ties)
    index, out = dst.long()[:, None, None].expand_as(terms), terms.new_zeros(size, *x.shape[1:])
    if reduce in EXTREMES and x.is_floating_point():  # an excluded value that ties would take a share of the gradient
        out = out.index_fill(0, dst.long(), torch.nan)
    return out.scatter_reduce(0, index, terms, reduce, include_self=False).to(x.dtype)


def dotted_edges(
    left: Tensor, right: Tensor, src: Tensor, dst: Tensor, _by_src: Tensor | None, *ties: Tensor | None
) -> Tensor:
    terms = _where_tied(right.index_select(0, dst).to(computed_in(right.dtype)), src, dst, *ties)
    return (left.index_select(0, src) * terms).sum(-1).to(left.dtype)


def _terms(x: Tensor, index: Tensor, weight: Tensor | None) -> Tensor:
    return x.index_select(0, index) if weight is None else x.index_select(0, index) * weight[..., None]


def _where_tied(terms: Tensor, src: Tensor, dst: Tensor, *ties: Tensor | None) -> Tensor:
    at_src, src_weight, at_dst, dst_weight = ties
    if at_src is None or at_dst is None:
        return terms
    return terms * (_terms(at_src, src, src_weight) == _terms(at_dst, dst, dst_weight))
