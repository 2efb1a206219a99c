"""The autograd functions of products whose weight is a sparse tensor. Their backward needs no context."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch import counts, state
from ..ops._common.combining import EXTREMES
from ..ops.sparse.products import spmm
from ..ops.sparse.tensors import sampled_values, values_in, with_values
from ..ops.sparse_mm_reduce import REDUCTIONS, gradients_of_winners, shares_of_mean
from ..runtime.arguments import ELEMENT_LAYOUTS
from ..runtime.compat.autograd import is_wanted
from ..runtime.compat.dispatcher import hide_from_compile
from ..runtime.compat.tensors import given_values, is_tracked, is_transforming, is_wrapper
from ..runtime.fallback import UnsupportedError
from .gradients import SparseGradient, for_tensor, stored_in, values_of
from .products import Form, save_spmm, scaled, sddmm_backward, spmm_backward

EDITED = "a tensor that the gradient of a sparse product needs has been modified by an inplace operation: {}"

Compute = Callable[[], Any]  # the forward, which runs without autograd


class SparseStorage(NamedTuple):
    is_leaf: bool
    is_masked: bool  # whether PyTorch's gradient for this product is sparse, and not dense

    def spmm(self, weight: Tensor, dense: Tensor, form: Form) -> Tensor:
        if is_wrapper(dense):
            return scaled(torch.matmul(*_in_order(weight, dense, form)), form.alpha)
        compute = functools.partial(_multiply, weight, dense, form)
        if is_tracked(weight) or is_tracked(dense):
            return Spmm.apply(dense, weight, None, form, self.is_masked, compute)
        return compute()

    def gradient(self, weight: Tensor, left: Tensor, right: Tensor, form: Form) -> Tensor:
        left, right = _with_batches_of(weight, *((left, right) if form.is_first else (left.mT, right.mT)))
        versions = left._version, right._version

        def whole() -> Tensor:
            if (left._version, right._version) != versions:
                raise RuntimeError(EDITED.format("its dense factor"))
            return scaled(left @ right.mT, form.alpha)

        if self.is_leaf and not self.is_masked:
            return whole()
        pattern = weight.detach()
        if is_wrapper(left) or is_wrapper(right):
            stored = values_in(whole(), pattern)
        elif is_tracked(left) or is_tracked(right):
            compute = functools.partial(_sample, pattern, left, right, form)
            stored = values_of(Sddmm.apply(left, right, pattern, form, lambda: with_values(pattern, compute())))
        else:
            stored = _sample(pattern, left, right, form)
        return (
            for_tensor(pattern, self.is_leaf, stored) if self.is_masked else SparseGradient(pattern, stored, (whole,))
        )


class Spmm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, dense: Tensor, weight: Tensor, bias: Any, form: Form, is_masked: bool, compute: Compute
    ) -> Any:
        _save(ctx, dense, weight, form, is_masked)
        out = compute()
        if is_transforming():
            ctx.save_for_forward(dense, weight)
            ctx.shape = out.shape
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 6
        dense, weight = _saved(ctx)
        wanted = ctx.needs_input_grad[0], is_wanted(ctx, 1), ctx.needs_input_grad[2]
        if not ctx.is_vector:
            return *spmm_backward(ctx.storage, ctx.form, grad, dense, weight, wanted), None, None, None
        axis = -1 if ctx.form.is_first else -2
        dense = dense if dense is None else dense.unsqueeze(axis)
        to_dense, to_weight, to_bias = spmm_backward(ctx.storage, ctx.form, grad.unsqueeze(axis), dense, weight, wanted)
        to_dense, to_bias = (found if found is None else found.squeeze(axis) for found in (to_dense, to_bias))
        return to_dense, to_weight, to_bias, None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        (dense, weight), (dense_tangent, weight_tangent, bias_tangent) = ctx.saved_tensors, tangents[:3]
        terms = [] if bias_tangent is None else [scaled(bias_tangent, ctx.form.beta)]
        for pair in (weight, dense_tangent), (weight_tangent, dense):
            if pair[0] is not None and pair[1] is not None:
                terms.append(ctx.storage.spmm(*pair, ctx.form))
        return functools.reduce(torch.add, terms).expand(ctx.shape).contiguous() if terms else None


class Sddmm(torch.autograd.Function):
    """The sparse tensor beta * sparse + alpha * left @ right.mT."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, sparse: Tensor, form: Form, compute: Compute) -> Tensor:
        out, (wants_left, wants_right, *_) = compute(), ctx.needs_input_grad
        ctx.form, ctx.is_leaf = form._replace(is_first=True), sparse.is_leaf
        ctx.save_for_backward(left if wants_right else None, right if wants_left else None, sparse.data, out.data)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (left, right, sparse, pattern), wanted = ctx.saved_tensors, ctx.needs_input_grad
        stored, to_sparse = stored_in(grad, pattern), None
        if wanted[2]:
            to_sparse = for_tensor(
                sparse, ctx.is_leaf, scaled(stored, ctx.form.beta).sum_to_size(sparse.values().shape)
            )
        storage = SparseStorage(is_leaf=False, is_masked=True)
        to_factors = sddmm_backward(storage, ctx.form, with_values(pattern, stored), left, right, wanted)
        return *to_factors, to_sparse, None, None


class ReducedRows(torch.autograd.Function):
    """`torch.sparse.mm(sparse, dense, reduce)`, and the elements that won an extreme."""

    @staticmethod
    def forward(ctx: Any, dense: Tensor, sparse: Tensor, reduce: str, compute: Compute) -> tuple[Tensor, Tensor]:
        out, winners = compute()
        ctx.mark_non_differentiable(winners)
        ctx.reduce = REDUCTIONS[reduce]
        _save(ctx, dense, sparse, Form(is_first=True), is_masked=True)
        if ctx.reduce in EXTREMES:
            ctx.save_for_backward(dense if ctx.needs_input_grad[1] else None, sparse, winners)
            ctx.dense_shape = dense.shape
        return out, winners

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 4
        (dense, sparse, *winners), wanted = _saved(ctx), ctx.needs_input_grad
        counts.count(("_sparse_mm_reduce_impl_backward", None))
        if winners:
            dense = grad.new_empty(()).expand(ctx.dense_shape) if dense is None else dense
            stored, to_dense = gradients_of_winners(sparse, grad, dense, winners[0], wanted[1::-1], values_of(sparse))
            return to_dense, stored if stored is None else for_tensor(sparse, ctx.storage.is_leaf, stored), None, None
        if ctx.reduce == "mean":
            grad = shares_of_mean(sparse, grad)
            dense, sparse = (factor if factor is None else factor.to(grad.dtype) for factor in (dense, sparse))
        return *spmm_backward(ctx.storage, ctx.form, grad, dense, sparse, (*wanted[:2], False)), None


class ToDense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sparse: Tensor, is_masked: bool, compute: Compute) -> Tensor:
        ctx.is_masked = is_masked
        ctx.save_for_backward(sparse.data)
        return compute()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (pattern,) = ctx.saved_tensors
        return SparseGradient(pattern, values_in(grad, pattern), () if ctx.is_masked else (grad.clone,)), None, None


def _save(ctx: Any, dense: Tensor, weight: Tensor, form: Form, is_masked: bool) -> None:
    """Unless the dense factor is trained, only the weight's pattern matters, and its values may change."""
    (wants_dense, wants_weight, *_), ctx.is_vector, ctx.values = ctx.needs_input_grad, dense.dim() == 1, None
    saved = weight if wants_dense else weight.data if wants_weight else None
    save_spmm(ctx, SparseStorage(weight.is_leaf, is_masked), form, dense, saved)
    ctx.set_materialize_grads(False)
    # A sparse tensor shares the memory of the values that it was built from, but not their version.
    if wants_dense and (values := given_values(weight if weight._base is None else weight._base)._base) is not None:
        ctx.values, ctx.version = weakref.ref(values), values._version


def _saved(ctx: Any) -> tuple[Any, ...]:
    if ctx.values and (values := ctx.values()) is not None and values._version != ctx.version:
        raise RuntimeError(EDITED.format("the values of its sparse factor"))
    return ctx.saved_tensors


def _in_order(weight: Tensor, dense: Tensor, form: Form) -> tuple[Tensor, Tensor]:
    matrix = weight.mT if form.is_transposed else weight
    return (matrix, dense) if form.is_first else (dense, matrix)


def _multiply(weight: Tensor, dense: Tensor, form: Form) -> Tensor:
    left, right = _in_order(weight, dense, form)
    # `mm` counts the call.
    if weight.layout in ELEMENT_LAYOUTS and (left.dim(), right.dim(), form.alpha) == (2, 2, 1) and state.is_on("mm"):
        return left.mm(right)
    with contextlib.suppress(UnsupportedError):
        return spmm(left, right, form.alpha)
    return scaled(left @ right, form.alpha)


def _sample(pattern: Tensor, left: Tensor, right: Tensor, form: Form) -> Tensor:
    with contextlib.suppress(UnsupportedError):
        return sampled_values(pattern, left, right.mT, 0, form.alpha)
    return values_in(scaled(left @ right.mT, form.alpha), pattern)


def _with_batches_of(weight: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """For left @ right.mT. The batches along which the weight was broadcast become further terms of each sum."""
    if left.dim() == right.dim() == 2:
        return left, right
    batch, own = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2]), weight.shape[:-2]
    shared = [axis for axis, size in enumerate((1,) * (len(batch) - len(own)) + own) if size == 1]
    terms = math.prod([batch[axis] for axis in shared]) * left.shape[-1]

    def folded(factor: Tensor) -> Tensor:
        moved = factor.expand(*batch, *factor.shape[-2:]).movedim(shared, list(range(-len(shared) - 1, -1)))
        return moved.reshape(*own, factor.shape[-2], terms)

    return folded(left), folded(right)


for _function in Spmm, Sddmm, ReducedRows, ToDense:  # a compiled function may call `backward()`
    hide_from_compile(_function.backward)
