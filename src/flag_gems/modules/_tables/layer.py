"""The layer that users see."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime.compat.dispatcher import hide_from_compile, outside_compile
from ...runtime.compat.tensors import weights_of
from . import instances
from .inputs import checked
from .layout import Layout, layout_of
from .pooling import pooled
from .routing import routed
from .shards import local_part, mesh_of, rows_a_rank, sharded

Lists = Sequence[Tensor | None]
_options_of = operator.attrgetter("mode", "padding_idx", "max_norm", "scale_grad_by_freq")


class EmbeddingBagCollection(nn.Module):
    """Many `nn.EmbeddingBag`s in one call. Train it with an optimizer of `flag_gems.optim`.

    Args:
        sizes: the rows and the width of each table.
        mode: "sum" or "mean", for all features or for each.
        padding_idx: an id that is left out, for all features or for each.
        features: the table that each feature reads. By default, each table has one feature.
    """

    def __init__(
        self,
        sizes: Iterable[Sequence[int]],
        mode: str | Sequence[str] = "mean",
        padding_idx: int | Sequence[int | None] | None = None,
        features: Sequence[int] | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        shapes = [tuple(map(operator.index, size)) for size in sizes]
        if not shapes or any(len(shape) != 2 or min(shape) < 1 for shape in shapes):
            raise ValueError(f"sizes must list the rows and the width of each table, all positive, but is {shapes}")
        tables = list(range(len(shapes)) if features is None else map(operator.index, features))
        if set(tables) != set(range(len(shapes))):
            raise ValueError(f"features must name each of the {len(shapes)} tables and no other, but is {tables}")
        options = _for_each(tables, "mode", mode), _for_each(tables, "padding_idx", padding_idx)
        weights = [nn.Parameter(torch.empty(shape, device=device, dtype=dtype)) for shape in shapes]
        for k, (table, own_mode, padding) in enumerate(zip(tables, *options, strict=True)):
            rows, width = shapes[table]
            bag = nn.EmbeddingBag(rows, width, mode=own_mode, padding_idx=padding, sparse=True, device="meta")
            bag.weight = weights[table]
            self.add_module(str(k), bag)
        self._described()  # which checks the modes
        self.reset_parameters()
        instances.follow(self)

    @classmethod
    def from_modules(cls, bags: Iterable[nn.EmbeddingBag]) -> "EmbeddingBagCollection":
        """A copy, with a feature for each bag. Bags that have one weight still share it."""
        bags = list(bags)
        for k, bag in enumerate(bags):
            if not isinstance(bag, nn.EmbeddingBag):
                raise TypeError(f"from_modules() takes nn.EmbeddingBags, but item {k} is a {type(bag).__name__}")
        _check_options(map(_options_of, bags))
        tables, features = _distinct([bag.weight for bag in bags])
        options = [bag.mode for bag in bags], [bag.padding_idx for bag in bags]
        layer = cls([table.shape for table in tables], *options, features, device="meta")
        copies = [table.detach().clone(memory_format=torch.contiguous_format) for table in tables]
        weights = [nn.Parameter(copy, table.requires_grad) for copy, table in zip(copies, tables, strict=True)]
        for own, bag, table in zip(layer, bags, features, strict=True):
            own.weight, own.include_last_offset = weights[table], bag.include_last_offset
        layer._described()
        return layer

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws values as `nn.EmbeddingBag` does."""
        for table in self.parameters():
            if (mesh := mesh_of(table)) is None:
                table.normal_()
            else:
                table.copy_(sharded(torch.empty(table.shape, dtype=table.dtype, device="meta"), mesh))
        self._clear_padding()

    def forward(
        self,
        ids: Tensor | Lists,
        offsets: Tensor | Lists | None = None,
        per_sample_weights: Tensor | Lists | None = None,
    ) -> Tensor:
        """Returns [batch, the sum of the features' widths].

        Args:
            ids: those of all features, end to end. Or a list of each feature's, as `nn.EmbeddingBag` takes them.
            offsets: where each of the features * batch bags begins, and then the number of ids. Or such a list.
            per_sample_weights: one for each id. Or such a list.
        """
        return (_forward_outside if torch.compiler.is_compiling() else _forward)(self, ids, offsets, per_sample_weights)

    def shard(self, mesh: Any) -> "EmbeddingBagCollection":
        """Splits every table's rows over a `DeviceMesh` of one dimension, in place. Call it on all of its ranks.

        The values are the first rank's. Tables on the meta device get random ones, and no rank ever holds all of one.
        """
        if not hasattr(mesh, "get_group"):
            raise TypeError(f"shard() takes a DeviceMesh, but got {type(mesh).__name__}")
        if mesh.ndim != 1:
            raise ValueError(f"shard() takes a mesh of one dimension, but this one has {mesh.ndim}")
        if any(mesh_of(table) is not None or table.grad is not None for table in self.parameters()):
            raise RuntimeError("shard() takes tables that are not sharded yet, and that have no gradient")
        are_new = all(table.is_meta for table in self.parameters())
        tables, features = _distinct([bag.weight for bag in self])
        shards = [nn.Parameter(sharded(table, mesh), table.requires_grad) for table in tables]
        for whole in tables:
            instances.retire(whole)
        for bag, table in zip(self, features, strict=True):
            bag.weight = shards[table]
        if are_new:
            self._clear_padding()
        return self

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[nn.EmbeddingBag]:
        return iter(self._modules.values())  # type: ignore[arg-type]

    def __getitem__(self, feature: int) -> nn.EmbeddingBag:
        return list(self)[operator.index(feature)]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        instances.follow(self)

    def _described(self) -> tuple[Layout, list[Tensor]]:
        """Anew for each call, since much can replace a weight without telling the layer."""
        tables, features = _distinct(weights_of(self))
        return _layout(tables, features, list(map(_options_of, self))), tables

    @torch.no_grad()
    def _clear_padding(self) -> None:
        for bag in self:
            if bag.padding_idx is not None:
                local, mesh = local_part(bag.weight), mesh_of(bag.weight)
                row = bag.padding_idx - (
                    0 if mesh is None else mesh.get_local_rank() * rows_a_rank(len(bag.weight), mesh)
                )
                if 0 <= row < len(local):
                    local[row] = 0


def _forward(layer: EmbeddingBagCollection, *arguments: Any) -> Tensor:
    layout, tables = layer._described()
    return (pooled if mesh_of(tables[0]) is None else routed)(layout, tables, *checked(layout, layer, *arguments))


# The backward pass sets `.grad` itself, which no compiled graph can do.
_forward_outside = outside_compile(_forward)
hide_from_compile(_forward)


def _layout(tables: Sequence[Tensor], features: Sequence[int], options: Sequence[Any]) -> Layout:
    _check_options(options)
    described = [
        (k, tables[k].shape, tables[k].dtype, tables[k].device, mode, padding)
        for k, (mode, padding, *_) in zip(features, options, strict=True)
    ]
    return layout_of(tuple(described))


def _check_options(options: Iterable[Any]) -> None:
    for k, (*_, max_norm, scales_by_frequency) in enumerate(options):
        if max_norm is not None or scales_by_frequency:
            raise ValueError(f"Bag {k} has max_norm or scale_grad_by_freq, and EmbeddingBagCollection supports neither")


def _distinct(weights: Sequence[Tensor]) -> tuple[list[Tensor], list[int]]:
    """The tables, and the number of each weight's."""
    if len(set(map(id, weights))) == len(weights):
        return list(weights), list(range(len(weights)))
    numbers: dict[int, int] = {}
    features = [numbers.setdefault(id(weight), len(numbers)) for weight in weights]
    return list(dict(zip(features, weights, strict=True)).values()), features


def _for_each(tables: Sequence[int], name: str, option: Any) -> Sequence[Any]:
    if not isinstance(option, list | tuple):
        return [option] * len(tables)
    if len(option) != len(tables):
        raise ValueError(f"{name} must have an entry for each of the {len(tables)} features, but has {len(option)}")
    return option
