"""Tells the shared sorts which graph a layer's own index was made from. Without gradients, it dies with the layer."""

from typing import Any

import torch
from torch import Tensor

from ...fused import _thresholds
from ...ops.graph.shared_sorts import note_origin
from ...runtime.compat.tensors import PLAIN, is_subclass_like
from .._redirection import Redirection
from .reasons import unwrapped

FUNCTIONS = "add_self_loops", "add_remaining_self_loops", "remove_self_loops"


def redirected(function: Any) -> Redirection:
    def ours(edge_index: Any, *rest: Any) -> Any:
        made = original(edge_index, *rest)
        if not torch.compiler.is_compiling() and _is_long(origin := unwrapped(edge_index)):
            note_origin(unwrapped(made[0]), origin)
        return made

    original = (redirection := Redirection(function, ours, is_traced=True)).original
    return redirection


def _is_long(edges: Tensor) -> bool:
    is_dense = type(edges) in PLAIN and edges.layout == torch.strided and not torch.jit.is_tracing()
    return is_dense and edges.numel() >= _thresholds.LEAST_SHARED_EDGES and not is_subclass_like(edges)
