"""The operators of operators.py in PyTorch's own, for the CPU and wherever else our kernels do not run."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...kernels.common.features import Feature
from ...ops.tables import NAME
from ...runtime.compat.tensors import assert_on_device
from .layout import Layout

BAD_OFFSETS = f"{NAME}: offsets must rise from 0 to the number of ids"


def pool(
    layout: Layout, tables: Sequence[Tensor], ids: Tensor, offsets: Tensor, weights: Tensor | None, trains: bool
) -> tuple[Tensor, Tensor, Tensor]:
    batch, parts = (offsets.shape[0] - 1) // len(layout.features), []
    assert_on_device(are_in_order(offsets, ids), BAD_OFFSETS)
    bounds: Any = offsets[:: batch or 1].cpu().unbind()  # as tensors, or a tracer would take them for constants
    for k, feature in enumerate(layout.features if batch else ()):
        own = slice(bounds[k], bounds[k + 1])
        options = {
            "mode": "mean" if feature.is_mean else "sum",
            "per_sample_weights": None if weights is None or feature.is_mean else weights[own].to(layout.dtype),
            "padding_idx": None if feature.padding < 0 else feature.padding,
        }
        starts = (offsets[k * batch : (k + 1) * batch] - bounds[k]).to(ids.dtype)
        parts.append(functional.embedding_bag(ids[own], tables[feature.table], starts, **options))  # type: ignore[arg-type]
    out = torch.cat(parts, 1) if batch else tables[0].new_empty(0, layout.extents.width)
    bag_of, sizes = ids.new_empty(0, dtype=torch.int32), ids.new_empty(0, dtype=torch.int64)
    if trains:
        bag_of = bags_of(offsets, ids).int()
    if trains and layout.has_means:
        sizes = sizes_of(offsets, ids != facts_of(layout.features, bag_of, batch).padding)
    return out, bag_of, sizes


def list_terms(
    layout: Layout, gradient: Tensor, ids: Tensor, bag_of: Tensor, weights: Tensor | None, sizes: Tensor
) -> tuple[Tensor, Tensor]:
    feature, (batch, width) = facts_of(layout.features, bag_of, len(gradient)), gradient.shape
    counts = ids != feature.padding
    keys = torch.where(counts, ids + feature.first_key, layout.extents.keys)
    tables = torch.where(counts, feature.table, layout.extents.tables)
    order, scales = keys.argsort(stable=True), weights
    if len(sizes):
        scales = shares_of(layout, feature, sizes[bag_of], weights)
    listed = torch.stack([keys, bag_of.long() % (batch or 1) * width + feature.start, tables])[:, order]
    return listed, ids.new_empty(0, dtype=torch.float32) if scales is None else scales[order]


def dots(layout: Layout, tables: Sequence[Tensor], ids: Tensor, bag_of: Tensor, gradient: Tensor) -> Tensor:
    dtype, batch = layout.wide_dtype, len(gradient)
    out = ids.new_zeros(len(ids), dtype=dtype)
    for k, feature in enumerate(layout.features if batch else ()):
        own = ((bag_of // batch == k) & (ids != feature.padding)).nonzero()[:, 0]
        bags = gradient[bag_of[own] % batch, feature.start : feature.start + feature.width]
        out[own] = (tables[feature.table][ids[own]].to(dtype) * bags).sum(1)
    return out


def are_in_order(offsets: Tensor, ids: Tensor) -> Tensor:
    return (offsets[0] == 0) & (offsets[-1] == ids.shape[0]) & (offsets[:-1] <= offsets[1:]).all()


def bags_of(offsets: Tensor, ids: Tensor) -> Tensor:
    """The bag of each id. Whatever the offsets hold, it is one that exists."""
    return torch.searchsorted(offsets[1:-1], torch.arange(ids.shape[0], device=ids.device), right=True)


def facts_of(features: Sequence[Feature], bag_of: Tensor, batch: int) -> Feature:
    """Each field is a tensor, with an element for each id."""
    return Feature(*torch.tensor(features, device=bag_of.device).t()[:, bag_of // (batch or 1)])


def sizes_of(offsets: Tensor, counts: Tensor) -> Tensor:
    """How many ids count in each bag, followed by a 0."""
    before = functional.pad(counts.cumsum(0), (1, 0))
    return functional.pad(before[offsets].diff(), (0, 1))


def shares_of(layout: Layout, feature: Feature, sizes: Tensor, weights: Tensor | None) -> Tensor:
    """The weight of each id in its bag's result. `sizes` are those of each id's bag."""
    divisors = torch.where(feature.is_mean > 0, sizes.clamp(min=1), 1)  # type: ignore[call-overload]
    return divisors.to(layout.wide_dtype).reciprocal() if weights is None else weights / divisors
