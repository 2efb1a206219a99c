"""Checks the layer's arguments, and joins those that come as a list for each feature."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...ops._common.checks import INDEX_DTYPES
from ...ops.tables import NAME
from ...runtime.compat.tensors import assert_on_device, each_added
from .layout import Layout

Inputs = tuple[Tensor, Tensor, Tensor | None]


def checked(layout: Layout, bags: Iterable[nn.EmbeddingBag], ids: Any, offsets: Any, weights: Any) -> Inputs:
    """Contiguous ids and offsets, and per-sample weights in at least fp32."""
    if isinstance(ids, list | tuple):
        ids, offsets, weights = _joined(layout, list(bags), ids, offsets, weights)
    elif weights is not None and layout.has_means:
        raise _no_weighted_means()
    _check_feature(layout, ids, offsets, weights)
    bag_count, features = offsets.shape[0] - 1, len(layout.features)
    if bag_count < 0 or bag_count % features:
        raise ValueError(f"{NAME}(): expected {features} * batch + 1 offsets, but got {bag_count + 1}")
    if not bag_count and ids.shape[0]:
        raise ValueError(f"{NAME}(): there are {ids.shape[0]} ids, but no bags")
    if weights is not None:
        weights = weights.to(layout.wide_dtype).contiguous()
    return ids.contiguous(), offsets.contiguous(), weights


def _no_weighted_means() -> Exception:
    return NotImplementedError(f"{NAME}(): per_sample_weights are only supported for mode='sum'")


def _check_feature(layout: Layout, ids: Any, offsets: Any, weights: Any) -> None:
    for name, tensor in ("ids", ids), ("offsets", offsets), *[("per_sample_weights", weights)] * (weights is not None):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{NAME}(): {name} must be a Tensor, not {type(tensor).__name__}")
        if tensor.dim() != 1 or tensor.layout != torch.strided:
            raise ValueError(f"{NAME}(): {name} must be a dense vector, but has shape {list(tensor.shape)}")
        if tensor.device != layout.device:
            found = f"{name} on {tensor.device} and tables on {layout.device}"
            raise RuntimeError(f"{NAME}(): Expected all tensors to be on the same device, but found {found}")
        if not (tensor.is_floating_point() if tensor is weights else tensor.dtype in INDEX_DTYPES):
            wanted = "a floating-point dtype" if tensor is weights else "dtype int32 or int64"
            raise RuntimeError(f"{NAME}(): expected {name} to have {wanted}, but got {tensor.dtype}")
    if weights is not None and weights.shape != ids.shape:
        raise ValueError(f"{NAME}(): there are {len(ids)} ids, but {len(weights)} per_sample_weights")


def _joined(layout: Layout, bags: Sequence[nn.EmbeddingBag], ids: Any, offsets: Any, weights: Any) -> Inputs:
    lists = [[None] * len(bags) if items is None else items for items in (ids, offsets, weights)]
    if not all(isinstance(items, list | tuple) for items in lists):
        raise TypeError(f"{NAME}(): if ids is a list, offsets and per_sample_weights must be lists or None")
    if any(len(items) != len(bags) for items in lists):
        raise ValueError(f"{NAME}(): expected lists of {len(bags)} tensors, but got {[len(items) for items in lists]}")
    regular: dict[tuple[int, ...], Tensor] = {}
    ids, offsets, ends, weights = zip(
        *[_flat(layout, regular, *own) for own in zip(bags, *lists, strict=True)], strict=True
    )
    if len(batches := {starts.shape[0] for starts in offsets}) > 1:
        raise ValueError(f"{NAME}(): all features must have equally many bags, but have {sorted(batches)}")
    firsts = [0, *itertools.accumulate(part.shape[0] for part in ids)]
    # Either fault would pass ids on to a neighbour's table, and leave the joined offsets in order.
    edges = [starts[:1] for starts in offsets]
    if closed := [(end, -part.shape[0]) for end, part in zip(ends, ids, strict=True) if end is not None]:
        edges += each_added(*zip(*closed, strict=True))
    message = f"{NAME}: each feature's offsets must start at 0, and with include_last_offset end at its number of ids"
    assert_on_device(~torch.cat(edges).any(), message)
    if firsts[-1] >= 2**31:
        offsets = [starts.long() for starts in offsets]
    joined = torch.cat([*each_added(offsets, firsts[:-1]), offsets[0].new_full((1,), firsts[-1])])
    if all(part is None for part in weights):
        return torch.cat(ids), joined, None
    one = ids[0].new_ones(1, dtype=torch.float32)
    weights = [one.expand(own.shape) if part is None else part for part, own in zip(weights, ids, strict=True)]
    return torch.cat(ids), joined, torch.cat(weights)


def _flat(
    layout: Layout, regular: dict[tuple[int, ...], Tensor], bag: nn.EmbeddingBag, ids: Any, offsets: Any, weights: Any
) -> tuple[Any, ...]:
    """One feature's ids, the offset of each bag, the last offset if it was given, and the weights."""
    if weights is not None and bag.mode != "sum":
        raise _no_weighted_means()
    if isinstance(ids, Tensor) and ids.dim() == 2:
        if offsets is not None:
            raise ValueError(f"{NAME}(): a matrix of ids has a bag in each row, so its offsets must be None")
        if isinstance(weights, Tensor) and weights.shape != ids.shape:
            raise ValueError(f"{NAME}(): ids have shape {list(ids.shape)}, but their weights {list(weights.shape)}")
        if (shape := tuple(ids.shape)) not in regular:
            regular[shape] = torch.arange(shape[0], device=ids.device) * shape[1]
        ids, weights = ids.flatten(), weights.flatten() if isinstance(weights, Tensor) else weights
        _check_feature(layout, ids, regular[shape], weights)
        return ids, regular[shape], None, weights
    if offsets is None:
        raise ValueError(f"{NAME}(): a vector of ids needs its offsets")
    _check_feature(layout, ids, offsets, weights)
    return (ids, offsets[:-1], offsets[-1:], weights) if bag.include_last_offset else (ids, offsets, None, weights)
