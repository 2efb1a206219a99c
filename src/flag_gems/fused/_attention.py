"""`graph_attention` as users call it, and its derivative. ops/graph/attention.py has the operators beneath it."""

from typing import Any

import torch
from torch import Tensor

from ..dispatch.own_operators import define, differentiable
from ..kernels.common.dtypes import computed_in, rounds
from ..ops.graph.attention import NAME, Call, attended, attention_gradients, result_dtype
from ..runtime.compat.tensors import is_subclass_like, is_transforming
from ..runtime.device import switched_off
from . import _thresholds, _unfused
from ._checks import check_edges, require
from ._differentiable import sorted_edges

SCORES = "dot", "gat", "gatv2"


def graph_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    src: Tensor,
    dst: Tensor,
    score: str = "dot",
    *,
    att: Tensor | None = None,
    edge: Tensor | None = None,
    negative_slope: float = 0.2,
    dropout: float = 0.0,
) -> Tensor:
    """Row d of the result sums value[src[e]] over the edges with dst[e] == d, weighted by their scores' softmax.

    With q = query[dst] and k = key[src] + edge, an edge's score for each head is, by `score`:

        "dot":   (q * k).sum(-1) / sqrt(channels), and `edge` is added to the value too
        "gat":   leaky_relu(q + k, negative_slope)
        "gatv2": (att * leaky_relu(q + k, negative_slope)).sum(-1)

    Args:
        query, key, edge: a row for each destination, source and edge. A row is [heads, channels], or [heads] for "gat".
        value: [sources, heads, width]. The result is [destinations, heads, width].
        src, dst: [edges], in int32 or int64.
        att: [heads, channels], for "gatv2".
        dropout: the probability with which each weight is dropped.
    """
    arguments = query, key, value, src, dst, score, att, edge, negative_slope, dropout
    return torch.ops.flag_gems.graph_attention.default(*arguments)


def _decomposition(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    src: Tensor,
    dst: Tensor,
    score: str,
    att: Tensor | None,
    edge: Tensor | None,
    negative_slope: float,
    dropout: float,
) -> Tensor:
    _check(query, key, value, src, dst, score, att, edge)
    if not 0 <= dropout <= 1:
        raise ValueError(f"{NAME}(): dropout probability has to be between 0 and 1, but got {dropout}")
    is_dot, own_value = score == "dot", None if value is key else value
    factor = int(key.shape[2]) ** -0.5 if is_dot else negative_slope
    return attend(dropout, *Call(query, key, own_value, att, None, edge, None, src, dst, None, is_dot, factor, None))


def attend(dropout: float, *arguments: Any) -> Tensor:
    """It checks nothing. The arguments are those of a `Call`, without a sort or `keep`. `loops` needs an edge."""
    call, keep = Call(*arguments), None
    if dropout:  # it draws what dropout on the weights themselves would
        dtype = result_dtype(call.query, call.key, call.att, call.query_att, call.edge)
        keep = torch.nn.functional.dropout(
            call.key.new_ones(call.src.shape[0], call.key.shape[1], dtype=dtype), dropout
        )
        if rounds(keep.dtype) and dropout < 1:  # or else all weights would be off by the same rounding
            keep = keep.ne(0).float() / (1 - dropout)
    if is_transforming():  # a custom operator would lose the derivative
        return _unfused.attended(*call._replace(keep=keep, by_dst=call.dst))[0]
    return _attended(*call._replace(keep=keep, by_dst=_shared_sort(call.dst, call.query), factor=float(call.factor)))[0]


def _shared_sort(index: Tensor, nodes: Tensor) -> Tensor | None:
    """None leaves the sort to the operator's own plan."""
    is_shared = is_subclass_like(index) or index.numel() >= _thresholds.LEAST_SHARED_EDGES
    return sorted_edges(index, nodes.shape[0]) if is_shared else None


def _check(
    query: Tensor, key: Tensor, value: Tensor, src: Tensor, dst: Tensor, score: str, att: Any, edge: Any
) -> None:
    if score not in SCORES:
        raise RuntimeError(f"{NAME}(): score must be one of {', '.join(SCORES)}, but is {score!r}")
    if (att is None) == (score == "gatv2"):
        raise RuntimeError(f"{NAME}(): att must be given for the score 'gatv2', and for no other")
    check_edges(NAME, (query, key, value, att, edge), {"src": src, "dst": dst}, only_floats=True)
    row, rank, wanted = key.shape[1:], *((2, "[heads]") if score == "gat" else (3, "[heads, channels]"))
    message = f"query and key must have rows of one shape, {wanted}, but are {{}} and {{}}"
    require(NAME, key.dim() == rank and query.shape[1:] == row and row[-1] != 0, message, query, key)
    message = "value must be [sources, heads, width], like the key, but they are {} and {}"
    require(NAME, value.dim() == 3 and value.shape[:2] == key.shape[:2], message, value, key)
    if att is not None:
        require(
            NAME, att.shape in (row, (1, *row)), "att must be like one row of the key, but they are {} and {}", att, key
        )
    if edge is not None:
        message = "edge must have a row like the key's for each edge, but edge, key and src are {}, {} and {}"
        require(NAME, edge.shape[1:] == row and edge.shape[0] == src.shape[0], message, edge, key, src)
        message = "edge is added to the value too, so they must be equally wide, but are {} and {}"
        require(NAME, score != "dot" or value.shape[1:] == row, message, edge, value)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tensors, by_dst, ctx.form = inputs[:9], inputs[9], inputs[10:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    # A shared sort is not saved, since a later call may write another index's into it.
    ctx.save_for_backward(output[1], *tensors, output[2] if by_dst is None else None)


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 13
    (saved, *tensors), wanted = ctx.saved_tensors, ctx.needs_input_grad[:6]
    call = Call(*tensors, *ctx.form)
    if torch.is_grad_enabled() or is_transforming() or switched_off():
        found = _unfused.attention_gradients(grad, saved, None, wanted[-1], *call)
    else:
        if call.by_dst is None:
            call = call._replace(by_dst=sorted_edges(call.dst, call.query.shape[0]))
        found = _gradients(grad, saved, _shared_sort(call.src, call.key), wanted[-1], *call)
    return *[gradient if wants else None for gradient, wants in zip(found, wanted, strict=True)], *[None] * 7


def _fake_result(*arguments: Any) -> tuple[Tensor, ...]:
    call = Call(*arguments)
    query, value, dtype = call.query, call.key if call.value is None else call.value, result_dtype(*call.features)
    out = value.new_empty(query.shape[0], *value.shape[1:], dtype=dtype)
    saved = value.new_empty(2 if call.query_att is None else 3, *query.shape[:2], dtype=computed_in(dtype))
    return out, saved, call.src.new_empty(2, call.src.shape[0] if call.by_dst is None else 0, dtype=torch.int32)


def _fake_gradients(grad: Tensor, _saved: Tensor, _by_src: Any, trains_edge: bool, *arguments: Any) -> Any:
    likes = Call(*arguments).trained(trains_edge)
    return tuple([grad.new_empty(0) if like is None else like.new_empty(like.shape) for like in likes])


_CALL = (
    "Tensor query, Tensor key, Tensor? value, Tensor? att, Tensor? query_att, Tensor? edge, Tensor? keep, "
    "Tensor src, Tensor dst, Tensor? by_dst, bool is_dot, float factor, SymInt? loops"
)
_no_grad = define(
    f"_attended_no_grad({_CALL}) -> (Tensor, Tensor, Tensor)",
    _unfused.attended,
    fake=_fake_result,
    planner=attended,
    name=NAME,
)
_gradients = define(
    f"_attention_gradients(Tensor grad, Tensor saved, Tensor? by_src, bool trains_edge, {_CALL}) "
    f"-> ({', '.join(['Tensor'] * 6)})",
    _unfused.attention_gradients,
    fake=_fake_gradients,
    planner=attention_gradients,
    name=NAME,
)
_attended = differentiable("GraphAttention", _no_grad, _save, _backward, 6)
traced_attend = define(f"_attend(float dropout, {_CALL}) -> Tensor", attend)
define(
    "graph_attention(Tensor query, Tensor key, Tensor value, Tensor src, Tensor dst, str score, Tensor? att, "
    "Tensor? edge, float negative_slope, float dropout) -> Tensor",
    _decomposition,
)
