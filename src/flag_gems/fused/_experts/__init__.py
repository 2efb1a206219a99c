"""The operators for a mixture of experts, as users call them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...dispatch.own_operators import define
from ...ops._common.checks import FLOATS, check_index_dtype, check_same_device
from ...ops.experts import COMBINE, DISPATCH, LINEAR
from ...runtime.tracing import INT32_LIMIT
from .._checks import require
from .differentiable import combine, multiply, route, spread


class Routing(NamedTuple):
    """Where `dispatch_tokens` has put each token's copies. All are in int32."""

    offsets: Tensor  # [experts]: where each expert's rows end, as `grouped_mm` takes them
    experts: Tensor  # [tokens * k]: each row's expert, or the number of experts for a row beyond the last offset
    places: Tensor  # [tokens, k], for `combine_tokens`


def dispatch_tokens(x: Tensor, ids: Tensor, experts: int) -> tuple[Tensor, Routing]:
    """Copies each token once for each of its experts. Returns [tokens * k, width], sorted by expert, and the routing.

    Args:
        x: [tokens, width].
        ids: [tokens, k], in int32 or int64. An id of `experts` or more is another rank's, and gets zeros at the end.
        experts: how many there are on this rank.
    """
    rows, *routing = torch.ops.flag_gems.dispatch_tokens.default(x, ids, experts)
    return rows, Routing(*routing)


def combine_tokens(rows: Tensor, weights: Tensor, routing: Routing | None = None) -> Tensor:
    """Sums each token's k rows with its weights, in at least fp32. Returns [tokens, width] in the rows' dtype.

    Args:
        rows: [tokens * k, width], in the order of the routing. Without one, they are [tokens, k, width].
        weights: [tokens, k].
        routing: as `dispatch_tokens` returned it. The rows of other ranks' experts are not read.
    """
    if not (routing is None or isinstance(routing, Routing)):
        raise TypeError(f"{COMBINE}(): routing must come from {DISPATCH}(), but is a {type(routing).__name__}")
    return torch.ops.flag_gems.combine_tokens.default(rows, weights, None if routing is None else routing.places)


def expert_linear(x: Tensor, weight: Tensor, ids: Tensor, bias: Tensor | None = None) -> Tensor:
    """weight[ids] @ x + bias[ids] for a few tokens, without copying the weights. Returns [tokens, k, outputs].

    Args:
        x: [tokens, inputs], or [tokens, k, inputs] for an input for each expert. It is cast to the weight's dtype.
        weight: [experts, outputs, inputs], which may be a transposed view.
        ids: [tokens, k], in int32 or int64. An id of `experts` or more is another rank's, and gets zeros.
        bias: [experts, outputs].
    """
    return torch.ops.flag_gems.expert_linear.default(x, weight, ids, bias)


def _dispatch_decomposition(x: Tensor, ids: Tensor, experts: int) -> tuple[Tensor, ...]:
    _check(DISPATCH, (x,), ids)
    message = "x must be [tokens, width] and ids [tokens, k], but they are {} and {}"
    require(DISPATCH, x.dim() == 2 and x.shape[0] == ids.shape[0], message, x, ids)
    require(DISPATCH, experts > 0, "there must be at least one expert")
    for count in ids.numel(), experts + 2:
        require(DISPATCH, count < INT32_LIMIT, "the routing is in int32, so it takes under 2^31 ids and experts")
    routing = Routing(*route(ids, experts))
    return spread(x, None, routing.places), *routing


def combine_decomposition(rows: Tensor, weights: Tensor, places: Tensor | None) -> Tensor:
    _check(COMBINE, (rows, weights), places)
    if places is None:
        message = "without a routing, rows must be [tokens, k, width] and weights [tokens, k], but they are {} and {}"
        require(COMBINE, rows.dim() == 3 and rows.shape[:2] == weights.shape, message, rows, weights)
        return combine(rows.flatten(0, 1), weights, None)
    message = "rows must be [tokens * k, width] and weights [tokens, k], but they are {} and {}, and the routing {}"
    require(COMBINE, rows.dim() == 2 and rows.shape[0] == places.numel(), message, rows, weights, places)
    require(COMBINE, weights.shape == places.shape, message, rows, weights, places)
    return combine(rows, weights, places)


def linear_decomposition(x: Tensor, weight: Tensor, ids: Tensor, bias: Tensor | None) -> Tensor:
    _check(LINEAR, (x, weight, bias), ids)
    message = "x must be [tokens, inputs] or [tokens, k, inputs], and ids [tokens, k], but they are {} and {}"
    require(LINEAR, x.dim() in (2, 3) and x.shape[:-1] == ids.shape[: x.dim() - 1], message, x, ids)
    message = "weight must be [experts, outputs, inputs] with an expert, but weight and x are {} and {}"
    require(LINEAR, weight.dim() == 3 and weight.shape[0] > 0 and weight.shape[2] == x.shape[-1], message, weight, x)
    if bias is not None:
        message = "bias must be [experts, outputs], but bias and weight are {} and {}"
        require(LINEAR, bias.shape == weight.shape[:2], message, bias, weight)
    return multiply(x if x.dtype == weight.dtype else x.to(weight.dtype), weight, bias, ids)


def _check(name: str, data: Sequence[Tensor | None], ids: Tensor | None) -> None:
    check_same_device(name, *data, ids)
    for tensor in data:
        if tensor is not None and (tensor.layout != torch.strided or tensor.dtype not in FLOATS):
            raise RuntimeError(f"{name}(): expected dense floating-point data, but got {tensor.layout} {tensor.dtype}")
    if ids is not None:
        check_index_dtype(name, ids)
        if ids.dim() != 2 or ids.layout != torch.strided:
            raise IndexError(f"{name}(): ids must be a dense [tokens, k], but have shape {list(ids.shape)}")


define(f"{DISPATCH}(Tensor x, Tensor ids, SymInt experts) -> (Tensor, Tensor, Tensor, Tensor)", _dispatch_decomposition)
define(f"{COMBINE}(Tensor rows, Tensor weights, Tensor? places) -> Tensor", combine_decomposition)
define(f"{LINEAR}(Tensor x, Tensor weight, Tensor ids, Tensor? bias) -> Tensor", linear_decomposition)
