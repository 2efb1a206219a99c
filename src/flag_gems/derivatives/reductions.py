"""The derivative of scatter_reduce and index_reduce for a mean or an extreme.

PyTorch's writes several tensors of the source's size, and gives an excluded value a share if it ties with the extreme.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..dispatch import state
from ..dispatch.own_operators import define
from ..kernels.common.dtypes import computed_in
from ..ops._common.checks import FLOATS, INDEX_DTYPES
from ..ops._common.combining import EXTREMES
from ..ops.scatter_reduce_backward import NAME, shared_gradients
from ..runtime.compat.autograd import direct_apply
from ..runtime.compat.tensors import is_subclass_like, is_transforming, is_view

Operator = Callable[..., Tensor]

_masking = threading.local()


def reduction(
    functional: Operator,
    operator: Operator,
    inp: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    include_self: bool = True,
) -> Any:
    """`operator` is in place unless it is the `functional` one."""
    is_extreme = reduce in EXTREMES
    if not (is_extreme or reduce == "mean") or not _is_covered(inp, dim, index, src):
        return NotImplemented
    is_plain = not (is_transforming() or any(map(is_subclass_like, (inp, index, src))))
    if not is_plain and (include_self or not is_extreme or vars(_masking)):  # where PyTorch's is right
        return NotImplemented
    if functional is torch.ops.aten.scatter_reduce.two and index.shape != src.shape:
        if index.dim() != src.dim() or any(size > most for size, most in zip(index.shape, src.shape, strict=True)):
            return NotImplemented
        src = src[tuple(map(slice, index.shape))]
    arguments = dim % max(inp.dim(), 1), index, src, reduce, include_self
    if is_transforming():
        result = _with_masked_input(functional, inp, *arguments)
    elif operator is functional:
        return _apply(inp, *arguments, operator, False)
    elif is_view(inp) or (inp.is_leaf and inp.requires_grad):  # autograd may refuse to edit it, and must do so first
        result = _apply(inp.clone(), *arguments, operator, True)
    else:
        return _apply(inp, *arguments, operator, True)
    return result if operator is functional else inp.copy_(result)


def _is_covered(inp: Tensor, dim: int, index: Tensor, src: Tensor) -> bool:
    rank = max(inp.dim(), 1)
    are_dense = inp.layout == index.layout == src.layout == torch.strided
    return (
        are_dense and inp.dtype in FLOATS and index.dtype in INDEX_DTYPES and -rank <= dim < rank and index.numel() > 0
    )


def _like_source(index: Tensor, dim: int, shape: torch.Size) -> Tensor:
    """index_reduce's vector, as scatter_reduce would take it."""
    if index.shape == shape:
        return index
    return index.reshape([-1 if axis == dim else 1 for axis in range(len(shape))]).expand(shape)


def _with_masked_input(operator: Operator, inp: Tensor, dim: int, index: Tensor, src: Tensor, *rest: Any) -> Tensor:
    """For `torch.func`, which cannot take a function of autograd's from here. NaN ties with nothing."""
    _masking.is_on = True
    try:
        masked = inp.scatter(dim, _like_source(index, dim, src.shape).long(), torch.nan)
        return operator(masked, dim, index, src, rest[0], include_self=False)
    finally:
        del _masking.is_on


class ScatterReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inp: Tensor, dim: int, index: Tensor, src: Tensor, *rest: Any) -> Tensor:
        reduce, include_self, operator, is_in_place = rest
        is_extreme = reduce != "mean"
        own = (inp.clone() if is_in_place else inp) if is_extreme and include_self else None
        result = operator(inp, dim, index, src, reduce, include_self=include_self)
        if is_in_place:
            ctx.mark_dirty(inp)
        ctx.settings = dim, include_self, src.shape
        ctx.like = torch.empty_like(inp, device="meta") if is_extreme and ctx.needs_input_grad[0] else None
        ctx.save_for_backward(index, *([src, result, own] if is_extreme else [None] * 3))
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (index, *saved), (dim, include_self, shape) = ctx.saved_tensors, ctx.settings
        wants_input, _, _, wants_src, *_ = ctx.needs_input_grad
        is_plain = state.is_on(NAME) and not (torch.is_grad_enabled() or is_subclass_like(grad) or is_transforming())
        arguments: Any = grad, dim, _like_source(index, dim, shape), *saved, include_self, wants_input, wants_src
        to_input, to_src = (_shared_gradients if is_plain else _written_out)(*arguments)
        if is_plain and wants_input and not (like := grad if ctx.like is None else ctx.like).is_contiguous():
            to_input = torch.empty_like(like, device=grad.device).copy_(to_input)  # with the strides of PyTorch's
        return to_input if wants_input else None, None, None, to_src if wants_src else None, *[None] * 4


_apply = direct_apply(ScatterReduce)


def _written_out(grad: Tensor, dim: int, index: Tensor, src: Any, *rest: Any) -> tuple[Tensor, Tensor]:
    """As `shared_gradients`, and differentiable. The pass of torch.compile knows this form of the ties."""
    extremes, own, includes_own, *_ = rest
    dtype, index = computed_in(grad.dtype), index.long()
    counts_for: Any = grad.new_ones((), dtype=dtype).expand(index.shape)
    if extremes is not None:
        counts_for = (src == extremes.gather(dim, index)).to(dtype)
    counts = torch.zeros_like(grad, dtype=dtype).scatter_add(dim, index, counts_for)
    is_alone = counts == 0 if extremes is None else (counts == 0) & (extremes == extremes)
    own_counts = is_alone if not includes_own else 1 if own is None else own == extremes
    shares = grad / (counts + own_counts)
    to_input = own_counts * shares if includes_own else grad.where(is_alone, 0)
    return to_input.to(grad.dtype), (counts_for * shares.gather(dim, index)).to(grad.dtype)


_shared_gradients = define(
    "_shared_gradients(Tensor grad, int dim, Tensor index, Tensor? src, Tensor? extremes, Tensor? own, "
    "bool includes_own, bool wants_input, bool wants_src) -> (Tensor, Tensor)",
    _written_out,
    planner=shared_gradients,
    name=NAME,
)
