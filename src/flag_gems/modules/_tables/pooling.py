"""The layer's node in autograd's graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops.tables import NAME
from ...runtime.compat.autograd import direct_apply, has_gradient_hooks, is_plain_backward, is_wanted
from ...runtime.compat.tensors import is_transforming
from . import operators, plain
from .gradient import Pending, TableGradient
from .layout import Layout
from .shards import local_part, mesh_of
from .terms import Factor, Terms


def pooled(layout: Layout, tables: Sequence[Tensor], ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
    """The layout describes this rank's rows of the tables."""
    if layout.device.type == "meta":
        return _without_values(layout, tables, offsets, weights)
    if is_transforming():  # our node has no rules for `torch.func`, nor a tangent
        if mesh_of(tables[0]) is None:
            return plain.pool(layout, tables, ids, offsets, weights, False)[0]
        return EmbeddingBagCollection.apply(*tables, weights, ids, offsets, layout)  # which raises
    differentiable = [*tables] if weights is None else [*tables, weights]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in differentiable):
        return _apply(*tables, weights, ids, offsets, layout)
    with torch.no_grad():
        return operators.pool(layout, _local(tables), ids, offsets, weights, False)[0]


def _without_values(layout: Layout, tables: Sequence[Tensor], offsets: Tensor, weights: Tensor | None) -> Tensor:
    """Has the result's shape, and depends on the same tensors."""
    total = torch.stack([tensor.sum().to(layout.dtype) for tensor in (*tables, weights) if tensor is not None]).sum()
    return total.repeat((len(offsets) - 1) // len(layout.features), layout.extents.width)


def _local(tables: Sequence[Tensor]) -> Sequence[Tensor]:
    return tables if mesh_of(tables[0]) is None else [local_part(table) for table in tables]


class EmbeddingBagCollection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *tables, weights, ids, offsets, layout = inputs
        out, bag_of, sizes = operators.pool(layout, _local(tables), ids, offsets, weights, True)
        ctx.layout, ctx.mesh = layout, mesh_of(tables[0])
        ctx.tables = [table if table.is_leaf else torch.empty_like(table, device="meta") for table in tables]
        ctx.save_for_backward(ids, bag_of, weights, sizes, *(tables if ctx.needs_input_grad[-4] else ()))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            return _Once.apply(lambda: _gradients(ctx, grad, saved, False), grad, *saved, *ctx.tables)
        return _gradients(ctx, grad, saved, is_plain_backward())


_apply = direct_apply(EmbeddingBagCollection)


class _Once(torch.autograd.Function):
    """Unlike `once_differentiable`, it also raises if the incoming gradient is a constant."""

    @staticmethod
    def forward(_ctx: Any, gradients: Callable[[], Any], *_inputs: Any) -> Any:
        return gradients()

    @staticmethod
    def backward(_ctx: Any, *_: Any) -> Any:
        raise NotImplementedError(f"the derivative for '{NAME}_backward' is not implemented")


def _gradients(ctx: Any, grad: Tensor, saved: Sequence[Any], deposits: bool) -> tuple[Tensor | None, ...]:
    """Autograd would copy a `TableGradient`, and hooks expect a tensor. So one that `deposits` sets `.grad` itself."""
    (ids, bag_of, weights, sizes, *tables), layout, mesh = saved, ctx.layout, ctx.mesh
    # Its owner may overwrite it before the step, and a collective or a CUDA graph would do so unseen.
    grad = grad.clone(memory_format=torch.contiguous_format)
    of_weights = operators.dots(layout, _local(tables), ids, bag_of, grad) if ctx.needs_input_grad[-4] else None
    found: list[Tensor | None] = [None] * len(ctx.tables)
    needed = ctx.needs_input_grad[:-4] if deposits else [is_wanted(ctx, k) for k in range(len(found))]
    if any(needed):
        parts = (_terms(layout, mesh, grad, ids, bag_of, weights, sizes),)
        for k, table in enumerate(ctx.tables):
            if needed[k]:
                pending = Pending(layout, k, mesh, parts)
                if not (deposits and _deposit(table, pending)):
                    found[k] = pending.real(table.shape)
    return *found, of_weights, None, None, None


def _terms(layout: Layout, mesh: Any, grad: Tensor, *lookups: Any) -> Terms:
    listed, scales = operators.list_terms(layout, grad, *lookups)
    terms = Terms(layout, listed, scales if scales.numel() else None, grad, mesh, layout.is_capturing())
    return terms if mesh is None else terms.scaled(Factor(1 / mesh.size()))  # a mean over the ranks, as in DDP


def _deposit(table: Tensor, pending: Pending) -> bool:
    if table.is_meta or has_gradient_hooks(table):
        return False
    if (earlier := table.grad) is None:
        if table.requires_grad:  # or else it has been frozen since the forward pass
            table.grad = TableGradient.of(table, pending)
        return True
    if type(earlier) is not TableGradient:
        return False
    if fits := (held := earlier.pending).layout is pending.layout and held.table == pending.table:
        held.parts += pending.parts
    return fits
