"""The planners beneath the operators for a mixture of experts in `fused`, which have checked their arguments.

Tokens are [tokens, width], rows [tokens * k, width], and ids, weights and places [tokens, k].
"""

from typing import Any

import torch

from ..kernels.common.dtypes import computed_in
from ..kernels.experts.linear import plan_expert_linear
from ..kernels.experts.moves import plan_move
from ..kernels.experts.routing import Routes, plan_routes
from ..runtime.executor import planner
from ..runtime.fallback import UnsupportedError
from ..runtime.operand import Operand, contiguous_strides
from ..runtime.tracing import as_contiguous, invoke, new, reshaped, zeroed
from ._common.checks import check_operands

DISPATCH, COMBINE, LINEAR = "dispatch_tokens", "combine_tokens", "expert_linear"


@planner
def routes(ids: Operand, experts: int) -> tuple[Operand, ...]:
    """As `Routes` describes them."""
    check_operands(DISPATCH, ids)
    found = [new(shape, torch.int32, ids.device) for shape in ((experts,), (ids.numel,), ids.shape)]
    if not ids.numel:
        return tuple(map(zeroed, found))
    invoke(torch.ops.aten.clamp_max.out, ids, experts, out=(keys := new(ids.shape, ids.dtype, ids.device)))
    plan_routes(Routes(*[part.pointer for part in found]), reshaped(keys, (ids.numel,)), experts)
    return tuple(found)


@planner
def spread_tokens(tokens: Operand, weights: Operand | None, places: Operand | None) -> Operand:
    """Each pair's row is its weight times its token. Either the weights or the places may be missing."""
    check_operands(DISPATCH, tokens, weights, places)
    rows = new((either(weights, places).numel, tokens.shape[1]), tokens.dtype, tokens.device)
    _plan("spread", tokens, rows, weights, places)
    return rows


@planner
def combined_rows(rows: Operand, weights: Operand | None, places: Operand | None) -> Operand:
    """Each token is the weighted sum of its pairs' rows."""
    check_operands(COMBINE, rows, weights, places)
    tokens = new((either(weights, places).shape[0], rows.shape[1]), rows.dtype, rows.device)
    return tokens if _plan("combine", tokens, rows, weights, places) else zeroed(tokens)


@planner
def dotted_rows(rows: Operand, tokens: Operand, places: Operand | None, k: int) -> Operand:
    """The product of each pair's row and its token, in at least fp32."""
    check_operands(COMBINE, rows, tokens, places)
    dots = new((tokens.shape[0], k), computed_in(rows.dtype), rows.device)
    return dots if _plan("dots", tokens, rows, dots, places) else zeroed(dots)


@planner
def multiplied(x: Operand, weight: Operand, bias: Operand | None, ids: Operand) -> Operand:
    """[tokens, k, outputs]. x is [tokens, inputs] or [tokens, k, inputs]."""
    check_operands(LINEAR, x, weight, bias, ids)
    if x.dtype == torch.float64:
        raise UnsupportedError(f"{x.dtype} data")
    out = new((*ids.shape, weight.shape[1]), x.dtype, x.device)
    if out.numel and not x.numel:
        raise UnsupportedError("experts without inputs")
    if out.numel:
        x = reshaped(as_contiguous(x), (x.numel // x.shape[-1], x.shape[-1]))
        plan_expert_linear(out, x, weight, bias and as_contiguous(bias), as_contiguous(ids))
    return out


def either(weights: Any, places: Any) -> Any:
    """One that is given, as a tensor or an operand. Both are [tokens, k]."""
    return weights if places is None else places


def _plan(job: str, tokens: Operand, rows: Operand, *of_pairs: Operand | None) -> bool:
    """Whether there is anything to move."""
    if rows.numel:
        tokens, rows = [as_contiguous(own)._replace(strides=contiguous_strides(own.shape)) for own in (tokens, rows)]
        plan_move(job, tokens, rows, *[own and as_contiguous(own) for own in of_pairs])
    return bool(rows.numel)
