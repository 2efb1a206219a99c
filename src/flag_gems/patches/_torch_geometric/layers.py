"""What the layers that are fused whole share. Dynamo traces their code, so Inductor gets the same operators."""

from typing import Any

import torch
from torch import Tensor

from ...dispatch import counts
from ...ops._common.checks import INDEX_DTYPES
from ...runtime.compat.tensors import PLAIN
from ...runtime.device import device
from .._plain_calls import is_plain
from . import reasons
from .messages import AGGREGATIONS
from .reasons import NAME, unwrapped

METHODS = "message", "aggregate", "update", "edge_update", "propagate", "edge_updater", "_index_select"
HOOKS = [
    *reasons.HOOKS,
    *[f"_{stage}_forward_{when}hooks" for stage in ("propagate", "edge_update") for when in ("pre_", "")],
]

REVERSED_PAIR = (
    "its ends have different features, with flow='target_to_source'. Flip edge_index, and keep the default flow."
)


def ends(layer: Any, edge_index: Any) -> tuple[Tensor, Tensor]:
    first, second = unwrapped(edge_index).unbind()
    return (first, second) if layer.flow == "source_to_target" else (second, first)


def what_is_unusual(
    layer: Any, methods: dict[str, Any], x: Any, edge_index: Any, dtypes: Any, known: Any
) -> str | None:
    if reason := reasons.what_watches(layer, HOOKS) or reasons.first_replaced(layer, methods):
        return reason
    aggregation = type(layer.aggr_module)
    if not (aggregation.__module__.startswith(NAME) and AGGREGATIONS.get(aggregation.__name__) in known):
        return reasons.other_aggregation(aggregation, known)
    first, *others = x if isinstance(x, tuple | list) else (x,)
    if type(first) in PLAIN and first.device.type != device:
        return reasons.elsewhere(first.device)
    if not (is_plain(first, dtypes) and all(other is None or is_plain(other, dtypes) for other in others)):
        return reasons.ODD_FEATURES
    edges = unwrapped(edge_index)
    if not (
        is_plain(edges, INDEX_DTYPES) and edges.device == first.device and edges.dim() == 2 and edges.shape[0] == 2
    ):
        return reasons.ODD_INDEX
    if layer.flow == "source_to_target":
        return None
    # Where PyTorch Geometric could not generate a class's code, it takes the two ends' features the other way round.
    is_generated = layer.propagate.__module__.endswith("_propagate") and (
        not layer._edge_user_args or layer.edge_updater.__module__.endswith("_edge_updater")
    )
    return None if is_generated and not others else REVERSED_PAIR


def is_fused(layer: Any, reason: str | None) -> bool:
    if not torch.compiler.is_compiling():
        counts.count(reasons.unfused(type(layer), reason) if reason else (NAME, None))
    return reason is None
