"""The operators of ops/graph in plain PyTorch, for where no kernel can run. These write out every term."""

from typing import Any

import torch
from torch import Tensor

from ..kernels.common.dtypes import computed_in
from ..ops._common.combining import EXTREMES
from ..ops.graph.attention import Call, result_dtype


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


def summed_rows(terms: Tensor, index: Tensor, size: int, wraps: bool) -> Tensor:
    index = index.where(index >= 0, index + size) if wraps else index
    return _sums(terms.flatten(0, index.dim() - 1).to(computed_in(terms.dtype)), index.flatten(), size).to(terms.dtype)


def softmax_of(x: Tensor, grad: Tensor | None, index: Tensor, _by_index: Tensor | None, size: int) -> Tensor:
    wide = x.to(computed_in(x.dtype))
    if grad is None:
        return _softmax(wide, index, size)[0].to(x.dtype).contiguous()
    return (wide * (grad - _sums(wide * grad, index, size).index_select(0, index))).to(x.dtype).contiguous()


def attended(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = Call(*arguments)
    features, keep, size = call.features, call.keep, call.query.shape[0]
    sort = sorted_edges(call.dst if call.by_dst is None else call.dst[:0], size)
    _, dst, scores, messages, *_ = _scored(features, call.src, call.dst, call.is_dot, call.factor, call.loops)
    weights, *saved = _softmax(scores, dst, size)
    out = _sums((weights if keep is None else weights * keep)[..., None] * messages, dst, size)
    saved += [] if call.query_att is None else [(call.query.to(scores.dtype) * call.query_att).sum(-1)]
    return out.to(result_dtype(*features)), torch.stack(saved).detach(), sort


def attention_gradients(
    grad: Tensor, _saved: Tensor, _by_src: Any, trains_edge: bool, *arguments: Any
) -> tuple[Tensor, ...]:
    """They are differentiable, since the weights are computed again."""
    call = Call(*arguments)
    query, key, keep = call.query, call.key, call.keep
    src, dst, scores, messages, *slopes = _scored(
        call.features, call.src, call.dst, call.is_dot, call.factor, call.loops
    )
    weights, to_messages = _softmax(scores, dst, query.shape[0])[0], grad.index_select(0, dst).to(scores.dtype)
    to_messages = to_messages if keep is None else to_messages * keep[..., None]
    to_scores = softmax_of(weights, (to_messages * messages).sum(-1), dst, None, query.shape[0])[..., None]
    to_queries, to_keys, to_att, to_query_att, to_edge = (
        to_scores * by.where(weights[..., None] != 0, 0) for by in slopes
    )
    to_values = weights[..., None] * to_messages
    found = (
        _sums(to_queries, dst, query.shape[0]),
        _sums(to_keys + to_values if call.value is None else to_keys, src, key.shape[0]),
        _sums(to_values, src, key.shape[0]),
        to_att.sum(0),
        to_query_att.sum(0),
        to_edge + to_values if call.is_dot and call.edge is not None else to_edge,
    )
    return tuple(
        grad.new_empty(0) if like is None else total.reshape(like.shape).to(like.dtype).contiguous()
        for total, like in zip(found, call.trained(trains_edge), strict=True)
    )


def _scored(
    features: Any, src: Tensor, dst: Tensor, is_dot: bool, factor: float, loops: int | None
) -> tuple[Tensor, ...]:
    """Each edge's ends, score and message, and the score's derivatives by query, key, `att`, `query_att` and edge."""
    if loops is not None:
        is_loop, nodes = src == dst, torch.arange(loops, device=src.device)
        _, _, scores, *rest = _scored(
            features, src := torch.cat([src, nodes]), dst := torch.cat([dst, nodes]), is_dot, factor, None
        )
        return src, dst, scores.masked_fill(torch.cat([is_loop, is_loop.new_zeros(loops)])[:, None], -torch.inf), *rest
    dtype = computed_in(result_dtype(*features))
    widened: list[Any] = [item if item is None else item.to(dtype) for item in features]
    query, key, value, att, query_att, edge = widened
    queries, keys = torch.atleast_3d(query).index_select(0, dst), torch.atleast_3d(key).index_select(0, src)
    messages, edge = (
        keys if value is None else value.index_select(0, src),
        0 if edge is None else torch.atleast_3d(edge),
    )
    if is_dot:
        by_query, by_key = (keys + edge) * factor, queries * factor
        return src, dst, (queries * by_query).sum(-1), messages + edge, by_query, by_key, keys, keys, by_key
    inner = edge + (queries + keys if query_att is None else (queries * query_att + keys * att).sum(-1, keepdim=True))
    slopes = torch.full_like(inner, factor).masked_fill(inner > 0, 1)
    if query_att is not None:
        by_features = slopes * query_att, slopes * att, slopes * keys, slopes * queries
        return src, dst, (inner * slopes).sum(-1), messages, *by_features, slopes
    by_inner = slopes if att is None else slopes * att
    return src, dst, (inner * by_inner).sum(-1), messages, by_inner, by_inner, inner * slopes, keys, by_inner


def _softmax(scores: Tensor, index: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The weights, and for each segment its maximum and 1 over its sum. Both are 0 if it has no score but -inf."""
    wide = index.long().view(-1, *[1] * (scores.dim() - 1)).expand_as(scores)
    peaks = scores.new_full((size, *scores.shape[1:]), -torch.inf).scatter_reduce(0, wide, scores.detach(), "amax")
    peaks = peaks.masked_fill(peaks == -torch.inf, 0)
    terms = (scores - peaks.index_select(0, index)).exp()
    sums = _sums(terms, index, size)
    reciprocals = (sums != 0) / sums.masked_fill(sums == 0, 1)
    return terms * reciprocals.index_select(0, index), peaks, reciprocals


def _sums(terms: Tensor, index: Tensor, size: int) -> Tensor:
    return terms.new_zeros(size, *terms.shape[1:]).index_add(0, index, terms)


def _terms(x: Tensor, index: Tensor, weight: Tensor | None) -> Tensor:
    return x.index_select(0, index) if weight is None else x.index_select(0, index) * weight[..., None]


def _where_tied(terms: Tensor, src: Tensor, dst: Tensor, *ties: Tensor | None) -> Tensor:
    at_src, src_weight, at_dst, dst_weight = ties
    if at_src is None or at_dst is None:
        return terms
    return terms * (_terms(at_src, src, src_weight) == _terms(at_dst, dst, dst_weight))
