"""The gradient of all tables, left as its terms: the gradient of the result, and a sorted list of the ids."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...kernels.tables.rules import Rule
from ...ops.tables import NAME
from ...runtime.compat.tensors import version_of
from ...runtime.tracing import INT32_LIMIT
from .layout import Layout
from .operators import apply_rule, either, sort
from .shards import local_part, mesh_of, whole_of


@dataclasses.dataclass(eq=False)
class Terms:
    """Nothing edits them, so the gradients of many tables can share them."""

    layout: Layout
    listed: Tensor  # this and the next are as `list_terms` returns them
    scales: Tensor | None
    gradient: Tensor  # of the result
    mesh: Any  # if the rows are sharded
    is_captured: bool  # by a CUDA graph, each replay of which refills them

    def __post_init__(self) -> None:
        # Each table's gradient asks for these in turn, and all must get the same object.
        self._scaled: tuple[Any, Terms] | None = None
        self._joined: tuple[Sequence[Terms], Terms] | None = None
        self._norms: dict[tuple[int, float], Tensor] = {}
        self._bounds: list[int] = []

    @property
    def arguments(self) -> tuple[Tensor, Tensor | None, Tensor]:
        return self.listed, self.scales, self.gradient

    def check(self, numbers: Sequence[int], tables: Sequence[Tensor]) -> None:
        """That they can be applied to the tables of these numbers. Kernels would write past a smaller one."""
        layout = self.layout
        for number, table in zip(numbers, map(local_part, tables), strict=True):
            if (table.shape, table.dtype, table.device) != (layout.shapes[number], layout.dtype, layout.device):
                raise RuntimeError("A table has changed its dtype, shape or device since its gradient was computed.")

    def check_replaceable(self) -> None:
        """Other terms in their place would not follow a graph's replays."""
        if self.is_captured != self.layout.is_capturing():
            raise RuntimeError(
                f"{NAME}: a gradient can be scaled, clipped, accumulated or zeroed in place only inside the CUDA graph "
                "that computes it. Capture those calls with backward(), and start from gradients that are None."
            )

    def scaled(self, factor: "Factor") -> "Terms":
        self.check_replaceable()
        if not (self._scaled and self._scaled[0] == factor):
            self._scaled = factor, dataclasses.replace(self, scales=factor.apply(self._all_scales()))
        return self._scaled[1]

    def after(self, earlier: Sequence["Terms"]) -> "Terms":
        """Their sum."""
        for part in *earlier, self:
            part.check_replaceable()
        if not (self._joined and self._joined[0] == earlier):
            self._joined = earlier, self._join([*earlier, self])
        return self._joined[1]

    def of_table(self, table: int) -> Tensor:
        """As a coalesced sparse tensor of at least fp32. The host waits for its length."""
        if self.is_captured or not self._bounds:
            self._bounds = self.table_starts().tolist()
        (rows, width), own = self.layout.shapes[table], slice(*self._bounds[table : table + 2])
        keys, sources = self.listed[:2, own].long()
        flat = self.gradient.flatten()
        values = flat.unfold(0, width, 1)[sources] if len(keys) else flat.new_empty(0, width)
        values = values.to(self.layout.wide_dtype)
        if self.scales is not None:
            values *= self.scales[own, None]
        index = (keys - self.layout.first_keys[table])[None]
        return torch.sparse_coo_tensor(index, values, (rows, width), check_invariants=False).coalesce()

    def norm_of(self, table: int, order: float) -> Tensor:
        """Over all ranks. One pass finds those of all tables, and each is handed out once."""
        self.check_replaceable()
        if (table, order) not in self._norms:
            norms = joined_norms(_norms(self.layout, self, order), order, self.mesh).to(self.layout.dtype)
            self._norms = {(number, order): norm for number, norm in enumerate(norms.unbind())}
        return self._norms.pop((table, order))

    def is_finite(self) -> Tensor:
        parts = [part for part in (self.gradient, self.scales) if part is not None and part.numel()]
        extremes = [extreme.to(self.layout.wide_dtype) for part in parts for extreme in torch.aminmax(part)]
        return torch.stack(extremes or [self.listed.new_zeros(())]).isfinite().all()

    def table_starts(self) -> Tensor:
        tables, count = self.listed[2].contiguous(), len(self.layout.shapes) + 1
        return torch.searchsorted(tables, torch.arange(count, dtype=tables.dtype, device=tables.device))

    def _all_scales(self) -> Tensor:
        return torch.ones_like(self.listed[0], dtype=self.layout.wide_dtype) if self.scales is None else self.scales

    def _join(self, parts: Sequence["Terms"]) -> "Terms":
        gradients, listed = [part.gradient for part in parts], torch.cat([part.listed for part in parts], 1)
        starts = [0, *itertools.accumulate(gradient.numel() for gradient in gradients)]
        if starts[-1] >= INT32_LIMIT:
            listed = listed.long()
        for sources, start in zip(listed[1].split([part.listed.shape[1] for part in parts]), starts, strict=False):
            sources += start
        order, scales = sort(self.layout, listed[0], self.layout.extents.keys + 1)[1], None
        if any(part.scales is not None for part in parts):
            scales = torch.cat([part._all_scales() for part in parts])[order]
        listed, gradient = listed[:, order].contiguous(), torch.cat(gradients)
        return dataclasses.replace(self, listed=listed, scales=scales, gradient=gradient)


class Factor:
    """A number or a 0-dim tensor to multiply or divide by. Equal ones give equal results."""

    def __init__(self, value: Any, divides: bool = False) -> None:
        self.value, self.divides = value, divides
        self._identity = ((id(value), version_of(value)) if isinstance(value, Tensor) else value), divides

    def __eq__(self, other: Any) -> bool:
        return self._identity == other._identity

    def apply(self, tensor: Tensor) -> Tensor:
        value = self.value if mesh_of(self.value) is None else self.value.full_tensor()
        return tensor / value if self.divides else tensor * value


def stored_norm(gradient: Tensor, order: float) -> Tensor:
    """Of a dense or a coalesced one, which may be empty."""
    values = (gradient.values() if gradient.is_sparse else gradient).flatten()
    return torch.linalg.vector_norm(torch.cat([values, values.new_zeros(1)]), order)


def joined_norms(local: Tensor, order: float, mesh: Any) -> Tensor:
    """Of whole tables, from those of this rank's rows."""
    if mesh is None:
        return local
    every = whole_of(local[None], mesh, [mesh.size(), *local.shape]).full_tensor()
    return torch.linalg.vector_norm(every, order, dim=0)


def _norms_by_kernels(layout: Layout, terms: Terms, order: float) -> Tensor:
    every_table = layout.targets_of(range(len(layout.shapes)))
    by_row = apply_rule(layout, terms.gradient, every_table, terms.arguments, Rule("norm", first=order))
    reduce, root = ("max", 1) if order == math.inf else ("sum", 1 / order)
    return torch.segment_reduce(by_row, reduce, offsets=terms.table_starts(), unsafe=True, initial=0) ** root


def _norms_one_by_one(layout: Layout, terms: Terms, order: float) -> Tensor:
    return torch.stack([stored_norm(terms.of_table(table), order) for table in range(len(layout.shapes))])


_norms = either(_norms_by_kernels, _norms_one_by_one)
