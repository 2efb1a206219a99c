"""What the operators for a mixture of experts stand for."""

import pytest
import torch


def copied_product(x, weight, ids, bias=None):
    own = ids.clamp(max=len(weight) - 1)
    out = (weight[own] * (x[:, None] if x.dim() == 2 else x)[:, :, None]).sum(-1)
    return (out if bias is None else out + bias[own]) * (ids < len(weight))[..., None]


def module_of(implementation, experts, width, inner):
    """The experts of a Mixtral, whose weights are not set."""
    mixtral = pytest.importorskip("transformers.models.mixtral.modeling_mixtral")
    config = mixtral.MixtralConfig(num_local_experts=experts, hidden_size=width, intermediate_size=inner)
    config._experts_implementation = implementation
    return mixtral.MixtralExperts(config)


def with_gradients(function, *arguments):
    """The result, and its gradients to the floating-point arguments."""
    arguments = [own.detach().requires_grad_(own.is_floating_point()) for own in arguments]
    out = function(*arguments)
    grad = (torch.arange(out.numel(), device=out.device) % 5 - 2).view(out.shape).to(out.dtype)
    return [out, *torch.autograd.grad(out, [own for own in arguments if own.requires_grad], grad)]
