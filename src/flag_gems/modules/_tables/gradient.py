"""A table's `.grad`. It holds terms, takes what training loops do to a gradient, and raises on the rest."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...kernels.common.dtypes import computed_in
from ...runtime.compat.tensors import without_storage
from .layout import Layout
from .shards import local_rows, mesh_of, whole_of
from .terms import Factor, Terms, joined_norms, stored_norm

aten = torch.ops.aten


@dataclass(eq=False, slots=True)
class Pending:
    """What a gradient and its aliases hold."""

    layout: Layout
    table: int
    mesh: Any
    parts: tuple[Terms, ...]  # one for each backward pass
    rest: Tensor | None = None  # what other uses of the table have added; dense or sparse, and of this rank's rows

    def terms(self) -> Terms | None:
        if len(self.parts) > 1:
            self.parts = (self.parts[-1].after(self.parts[:-1]),)
        return self.parts[0] if self.parts else None

    def local(self) -> Tensor:
        """The gradient of this rank's rows, in at least fp32. It is sparse, unless a dense one was added."""
        if terms := self.terms():
            return added(terms.of_table(self.table), self.rest)
        shape = self.layout.shapes[self.table]
        values = torch.empty(0, shape[1], dtype=self.layout.wide_dtype, device=self.layout.device)
        index = values.new_empty(1, 0, dtype=torch.int64)
        return added(torch.sparse_coo_tensor(index, values, shape, check_invariants=False), self.rest)

    def dense(self, shape: Sequence[int]) -> Tensor:
        """A DTensor of that shape, if the table is one."""
        local = self.local().to_dense().to(self.layout.dtype)
        return local if self.mesh is None else whole_of(local, self.mesh, shape)

    def real(self, shape: Sequence[int]) -> Tensor:
        """Sparse where PyTorch allows it."""
        return self.local().to(self.layout.dtype) if self.mesh is None else self.dense(shape)

    def check_replaceable(self) -> None:
        for part in self.parts:
            part.check_replaceable()

    def scale(self, factor: Factor) -> None:
        self.parts = tuple([part.scaled(factor) for part in self.parts])
        self.rest = None if self.rest is None else factor.apply(self.rest)


def added(first: Tensor, second: Tensor | None) -> Tensor:
    """A new tensor, unless there is nothing to add. PyTorch adds a sparse one only to a dense one's right."""
    total = first if second is None else second + first if first.is_sparse else first + second
    return total.coalesce() if total.is_sparse else total


def by_rows(gradient: Tensor) -> Tensor:
    """This rank's part of an ordinary gradient, in at least fp32. It is dense, or coalesced with whole rows."""
    local = local_rows(gradient).to(computed_in(gradient.dtype))
    return local.coalesce() if local.is_sparse and local.sparse_dim() == 1 else local.to_dense()


class TableGradient(Tensor):
    pending: Pending
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(like: Tensor, pending: Pending) -> "TableGradient":
        gradient = without_storage(TableGradient, like.shape, like.dtype, like.device)
        gradient.pending = pending
        return gradient

    def to_dense(self, *_: Any, **__: Any) -> Tensor:
        """A copy, which is a DTensor if the table is."""
        return self.pending.dense(self.shape)

    def to_sparse(self, *_: Any, **__: Any) -> Tensor:
        """A copy, with the rows that have a gradient."""
        if self.pending.mesh is not None:
            raise NotImplementedError("The gradient of a sharded table has no sparse form. Use to_dense().")
        local = self.pending.local()
        return (local if local.is_sparse else local.to_sparse(1)).to(self.dtype)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"TableGradient(size={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    @classmethod
    def __torch_dispatch__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, *rest = args
        if func is aten._amp_foreach_non_finite_check_and_unscale_.default:
            return _unscale(*args)
        if each := FOREACH.get(func):
            results = [each(item, *rest, **kwargs or {}) for item in first]
            return results if func is aten._foreach_norm.Scalar else None
        handler = HANDLERS.get(func) if type(first) is cls else None
        if handler and (found := handler(first, *rest, **kwargs or {})) is not NotImplemented:
            return found
        raise RuntimeError(
            f"{func} cannot take the gradient of a table of an EmbeddingBagCollection, which is kept as a list of ids. "
            "Update the tables with an optimizer of flag_gems.optim, and keep them out of DDP and FSDP by calling "
            "shard(). To read the gradient, call its to_sparse() or to_dense()."
        )


def _zero(gradient: TableGradient) -> Tensor:
    gradient.pending.check_replaceable()
    gradient.pending.parts, gradient.pending.rest = (), None
    return gradient


def _scaling(divides: bool) -> Callable[..., Any]:
    def scale(gradient: TableGradient, factor: Any) -> Any:
        if isinstance(factor, Tensor) and factor.dim():
            return NotImplemented
        gradient.pending.scale(Factor(factor, divides))
        return gradient

    return scale


def _add(gradient: TableGradient, other: Any, alpha: Any = 1) -> Any:
    """Autograd does this for a table that is also used outside its collection."""
    pending = gradient.pending
    if type(other) is TableGradient or not isinstance(other, Tensor) or other.shape != gradient.shape:
        return NotImplemented
    if (mesh_of(other) is None) != (pending.mesh is None):
        return NotImplemented
    pending.check_replaceable()
    pending.rest = added(by_rows(other) * alpha, pending.rest)
    return gradient


def _norm(gradient: TableGradient, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    pending = gradient.pending
    if dim is not None or keepdim or order <= 0:
        return NotImplemented
    if dtype is None and pending.rest is None and (terms := pending.terms()):
        return terms.norm_of(pending.table, float(order))
    return joined_norms(stored_norm(pending.local(), order), order, pending.mesh).to(dtype or gradient.dtype)


def _unscale(gradients: Sequence[Tensor], found_inf: Tensor, factor: Tensor) -> None:
    """What `GradScaler` does before a step."""
    if others := [gradient for gradient in gradients if type(gradient) is not TableGradient]:
        aten._amp_foreach_non_finite_check_and_unscale_(others, found_inf, factor)
    ours, scaling = [gradient.pending for gradient in gradients if type(gradient) is TableGradient], Factor(factor)
    finite = [terms.is_finite() for terms in dict.fromkeys(map(Pending.terms, ours)) if terms]
    for pending in ours:
        if (rest := pending.rest) is not None:
            finite.append((rest.values() if rest.is_sparse else rest).isfinite().all())
        pending.scale(scaling)
    if finite:
        found_inf.masked_fill_(~torch.stack(finite).all(), 1)
    for mesh in dict.fromkeys(pending.mesh for pending in ours if pending.mesh is not None):
        torch.distributed.all_reduce(found_inf, torch.distributed.ReduceOp.MAX, mesh.get_group())


HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.detach.default: lambda gradient: TableGradient.of(gradient, gradient.pending),
    aten.clone.default: lambda gradient, **_: TableGradient.of(gradient, copy.copy(gradient.pending)),
    aten._to_copy.default: lambda gradient, dtype=None, device=None, **_: gradient.to_sparse().to(device, dtype),
    aten.zero_.default: _zero,
    aten.mul_.Tensor: _scaling(divides=False),
    aten.div_.Tensor: _scaling(divides=True),
    aten.add_.Tensor: _add,
    aten.linalg_vector_norm.default: _norm,
}
FOREACH: dict[Any, Callable[..., Any]] = {
    aten._foreach_zero_.default: Tensor.zero_,
    aten._foreach_mul_.Tensor: Tensor.mul_,
    aten._foreach_mul_.Scalar: Tensor.mul_,
    aten._foreach_div_.Scalar: Tensor.div_,
    aten._foreach_norm.Scalar: torch.linalg.vector_norm,
}
