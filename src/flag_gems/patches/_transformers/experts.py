"""A module of experts, as transformers describes it by its attributes, in our operators."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...fused import combine_tokens, dispatch_tokens, expert_linear
from ...fused._experts import combine_decomposition, linear_decomposition
from ...kernels.common.dtypes import rounds
from ...kernels.experts.linear import CHUNK
from ...ops._common.checks import FLOATS, INDEX_DTYPES
from ...runtime.device import device
from .._plain_calls import is_plain
from .grouped import can_group, grouped_product

PARAMETERS = "hidden_states", "top_k_index", "top_k_weights"
FEW_PAIRS: int = CHUNK.value  # up to here, `expert_linear` reads each expert's weights once

ODD_CALL = "it was not given [tokens, width] features with [tokens, k] ids and weights, all plain tensors."
ODD_WEIGHTS = "its weights are not plain floats with a matrix for each expert. They may be quantized, or sharded."

Projection = tuple[Tensor, Any]  # a weight as the module holds it, and a bias or None


def what_is_unusual(module: Any, x: Any, ids: Any, weights: Any) -> str | None:
    """Of the call. `projections_of` checks the module's weights."""
    if getattr(module, "has_post_expert_norm", False):
        return "it has a norm after each expert, which we do not know."
    if not (is_plain(x, FLOATS) and is_plain(ids, INDEX_DTYPES) and is_plain(weights, FLOATS)):
        return ODD_CALL
    if x.device.type != device:
        return f"its features are on {x.device}. Move the model to the GPU."
    if not (x.dim() == ids.dim() == 2 and ids.shape == weights.shape and ids.shape[0] == x.shape[0]):
        return ODD_CALL
    return None


def projections_of(module: Any) -> list[Projection] | None:
    """None if they are unusual. Each is read once, since a parametrization computes it at every read."""
    names = _names(module)
    found = [(getattr(module, name), getattr(module, name + "_bias") if module.has_bias else None) for name in names]
    for weight, bias in found:
        is_whole = is_plain(weight, FLOATS) and weight.dim() == 3 and weight.shape[0] == module.num_experts
        if not (is_whole and (bias is None or is_plain(bias, FLOATS))):
            return None
    return found


def mixture(module: Any, x: Tensor, ids: Tensor, weights: Tensor, projections: Any, may_wait: bool) -> Tensor:
    """`may_wait` allows a grouped product for which the host waits."""
    up, down = projections
    trains = torch.is_grad_enabled() and (x.requires_grad or up[0].requires_grad or down[0].requires_grad)
    is_large = ids.numel() > FEW_PAIRS or not rounds(up[0].dtype)  # in fp32, `expert_linear` has no tensor cores
    if (trains or is_large) and can_group(up[0], may_wait) and can_group(down[0], may_wait):
        out = _in_groups(module, x, ids, weights, projections)
    else:
        out = _in_place(module, x, ids, weights, projections)
    return out if out.dtype == x.dtype else out.to(x.dtype)


def _names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _may_learn_its_gate(module: Any) -> bool:
    """Only a module whose parameters are exactly its projections is known not to."""
    ends = ("", "_bias") if module.has_bias else ("",)
    return {name for name, _ in module.named_parameters()} != {name + end for name in _names(module) for end in ends}


def _gate(module: Any, projected: Tensor) -> Tensor:
    return module._apply_gate(projected) if module.has_gate else module.act_fn(projected)


def _in_place(module: Any, x: Tensor, ids: Tensor, weights: Tensor, projections: Any) -> Tensor:
    """Decoding waits for the host, so only Dynamo goes through the operators' entries in the dispatcher."""
    is_compiling = torch.compiler.is_compiling()

    def project(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        matrices = weight.mT if module.is_transposed else weight
        return (expert_linear if is_compiling else linear_decomposition)(rows, matrices, ids, bias)

    inner = _gate(module, project(x, *projections[0]).flatten(0, 1))
    rows = project(inner.view(*ids.shape, inner.shape[1]), *projections[1])
    return (combine_tokens if is_compiling else combine_decomposition)(rows, weights, None)


def _in_groups(module: Any, x: Tensor, ids: Tensor, weights: Tensor, projections: Any) -> Tensor:
    """The rows of other ranks' experts hold anything, forward and backward, so nothing may sum them."""
    rows, routing = dispatch_tokens(x, ids, module.num_experts)

    def project(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        out = grouped_product(rows, weight if module.is_transposed else weight.mT, routing.offsets)
        if bias is None:
            return out
        return out.add_(functional.embedding(routing.experts, functional.pad(bias, (0, 0, 0, 1)), module.num_experts))

    inner = project(rows, *projections[0])
    del rows
    if _may_learn_its_gate(module):  # whose gradient would sum them
        is_taken = routing.experts[:, None] < module.num_experts
        inner = _gate(module, inner.where(is_taken, 0)).where(is_taken, 0)
    else:
        inner = _gate(module, inner)
    return combine_tokens(project(inner, *projections[1]), weights, routing)
