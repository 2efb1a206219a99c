"""Why a layer is not fused, in the words of a report."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ...dispatch.counts import Outcome
from ...fused._thresholds import BY_HAND
from ...runtime.compat.tensors import has_hooks
from .._redirection import can_redirect

NAME = "torch_geometric"
HOOKS = [f"_{stage}_forward_{when}hooks" for stage in ("message", "aggregate") for when in ("pre_", "")]

ODD_FEATURES = "its features are not plain floats, or are being traced. Call it on ordinary tensors."
ODD_WEIGHTS = f"its weights are not one float for each edge or head. {BY_HAND}"
ODD_INDEX = "its edges are not a plain tensor on the GPU. Pass a [2, edges] tensor or an EdgeIndex."
HOOKED = "a hook wants to see its messages. Remove the hooks on its message and its aggregation."


def unfused(kind: type, reason: str) -> Outcome:
    return NAME, f"{kind.__name__} was not fused, because {reason}"


def own_method(name: str) -> str:
    if name == "message":
        return f"we have no fused kernel for its message(). Try torch.compile on the model. {BY_HAND}"
    return f"it has its own {name}(). {BY_HAND}"


def elsewhere(where: torch.device) -> str:
    return f"its features are on {where}. Move the model and the graph to the GPU."


def other_aggregation(kind: type, known: Iterable[str]) -> str:
    choices = " or ".join(f"aggr={name.removeprefix('a')!r}" for name in known)
    return f"it aggregates with {kind.__name__}. We fuse {choices}."


def methods_of(owner: type, names: Iterable[str]) -> dict[str, Any]:
    """As the library defines them. One that somebody else has replaced already is None."""
    found = {name: getattr(owner, name) for name in names}
    return {name: own if can_redirect(own) and own.__module__.startswith(NAME) else None for name, own in found.items()}


def first_replaced(layer: Any, methods: dict[str, Any]) -> str | None:
    kind, own = type(layer), layer.__dict__
    for name, known in methods.items():
        method = getattr(kind, name)
        if name in own or not (method is known or _is_generated(method, name)):
            return own_method(name)
    return None


def _is_generated(method: Any, name: str) -> bool:
    """Each class gets its own code for these two, or keeps that of `MessagePassing`."""
    return name in ("propagate", "edge_updater") and method.__module__.endswith(("_" + name, ".conv.message_passing"))


def what_watches(layer: Any, hooks: Iterable[str] = HOOKS) -> str | None:
    if layer.explain or layer.decomposed_layers > 1:
        return "it is in explain mode, or has decomposed layers. Set explain=False and decomposed_layers=1."
    for name in hooks:
        if getattr(layer, name):
            return HOOKED
    if (aggregation := layer.aggr_module) is None:
        return None
    return HOOKED if has_hooks(aggregation) or any(map(has_hooks, aggregation._modules.get("aggrs", ()))) else None


def unwrapped(index: Any) -> Any:
    """The tensor that an EdgeIndex, or a row of one, stands for."""
    is_wrapped = isinstance(index, Tensor) and type(index).__module__.startswith(NAME)
    return index.as_tensor() if is_wrapped else index
