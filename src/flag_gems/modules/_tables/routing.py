"""The forward pass of sharded tables. Each id goes to the rank that has its row, and the partial sums come back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from ...ops.tables import NAME
from . import operators, plain
from .layout import Layout, layout_of
from .pooling import pooled
from .shards import local_part, mesh_of, rows_a_rank


class AllToAll(torch.autograd.Function):
    """Sends `sent[r]` rows to each rank r, and gets `received[r]` from it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.reverse, out = (received, sent, group), rows.new_empty(sum(received), *rows.shape[1:])
        distributed.all_to_all_single(out, rows.contiguous(), received, sent, group)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return AllToAll.apply(grad, *ctx.reverse), None, None, None


def routed(layout: Layout, tables: Sequence[Tensor], ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
    """The layout describes the whole tables."""
    mesh, features = mesh_of(tables[0]), len(layout.features)
    if any(mesh_of(table) != mesh for table in tables):
        raise RuntimeError(f"{NAME}(): either all tables must be split by shard(), over one mesh, or none")
    ranks, rank, group, batch = mesh.size(), mesh.get_local_rank(), mesh.get_group(), (len(offsets) - 1) // features
    bag_of = plain.bags_of(offsets, ids)
    feature: Any = plain.facts_of(layout.features, bag_of, batch)
    is_valid, each = (ids >= 0) & (ids < feature.rows), rows_a_rank(feature.rows, mesh).clamp(min=1)
    counts = is_valid & (ids != feature.padding)
    owners, order = operators.sort(layout, torch.where(counts, ids // each, ranks), ranks + 1)
    lengths = torch.searchsorted(owners, torch.arange(ranks + 1, dtype=owners.dtype, device=ids.device)).diff()
    kind = 0 if weights is None else 1 + (weights.requires_grad and torch.is_grad_enabled())
    checks = torch.stack([plain.are_in_order(offsets, ids), is_valid.all()])
    batches, lengths_from = _agree(torch.cat([checks, lengths.new_tensor([kind, batch]), lengths]), mesh)

    splits = lengths_from[rank], [of_rank[rank] for of_rank in lengths_from], group
    order, total = order[: sum(splits[0])], sum(batches)
    # On its owner, a feature's bags are those of all ranks in turn.
    bags = bag_of // (batch or 1) * total + sum(batches[:rank]) + bag_of % (batch or 1)
    received = AllToAll.apply(torch.stack([bags, ids % each], 1)[order], *splits)
    bags, by_bag = operators.sort(layout, received[:, 0], features * total)
    if layout.has_means:
        weights = plain.shares_of(layout, feature, plain.sizes_of(offsets, counts)[bag_of], weights)
    if weights is not None:
        weights = AllToAll.apply(weights[order], *splits)[by_bag]
    offsets = torch.searchsorted(bags, torch.arange(features * total + 1, dtype=bags.dtype, device=ids.device))
    partial = pooled(_local_layout(layout, tables), tables, received[:, 1][by_bag], offsets, weights)
    partials = AllToAll.apply(partial, batches, [batch] * ranks, group)
    return partials.view(ranks, batch, layout.extents.width).sum(0, dtype=layout.dtype)


def _agree(own: Tensor, mesh: Any) -> tuple[list[int], list[list[int]]]:
    """Each rank's batch, and how many ids it sends to each. All raise for one's fault, or the rest would hang."""
    gathered = [torch.empty_like(own) for _ in range(mesh.size())]
    distributed.all_gather(gathered, own, mesh.get_group())
    every = torch.stack(gathered).tolist()
    for rank, (are_in_order, are_in_bounds, kind, *_) in enumerate(every):
        if not are_in_order:
            raise RuntimeError(f"{plain.BAD_OFFSETS}, and those of rank {rank} do not")
        if not are_in_bounds:
            raise IndexError(f"{NAME}: index out of bounds, among the ids of rank {rank}")
        if kind != every[0][2]:
            raise RuntimeError(f"{NAME}(): all ranks or none must pass per_sample_weights, and train them")
    return [row[3] for row in every], [row[4:] for row in every]


@torch.no_grad()
def _local_layout(layout: Layout, tables: Sequence[Tensor]) -> Layout:
    """Padding and means are the sender's business."""
    shapes, kind = [local_part(table).shape for table in tables], (layout.dtype, layout.device, "sum", None)
    return layout_of(tuple([(feature.table, shapes[feature.table], *kind) for feature in layout.features]))
