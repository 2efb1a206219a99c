"""Which of PyTorch's calls get our derivatives. Each function is that of a `Derivative`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..dispatch import state
from ..dispatch.overrides import Derivative
from ..ops._common.checks import FLOATS
from ..ops.sparse_mm_reduce import REDUCTIONS
from ..registry import AUTOGRAD, SPARSE
from ..runtime.arguments import COMPRESSED_LAYOUTS, ELEMENT_LAYOUTS
from ..runtime.compat import dispatcher
from ..runtime.compat.autograd import with_own_derivative
from ..runtime.compat.tensors import PLAIN, is_subclass_like, is_tracked, is_transforming
from ..runtime.device import device
from ..runtime.scalars import Number
from .gradients import values_of
from .products import Form, autocast_like_mm
from .reductions import reduction
from .tensors import ReducedRows, Sddmm, Spmm, ToDense

Operator = Callable[..., Any]


def _are_covered(sparse: Tensor, *dense: Tensor | None) -> bool:
    if sparse.layout not in COMPRESSED_LAYOUTS or sparse.dtype not in FLOATS or sparse.device.type != device:
        return False
    if type(sparse) not in PLAIN or dispatcher.is_intercepted() or sparse.dense_dim():
        return False
    return all(item is None or (item.layout == torch.strided and not is_subclass_like(item)) for item in dense)


def _has_trained_factor(left: Tensor, right: Tensor) -> bool:
    """PyTorch's gradient for a bias alone needs no help."""
    return is_tracked(left) or is_tracked(right)


def _split(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor, bool]:
    """The sparse factor, the dense one, and whether the sparse one is first."""
    return (right, left, False) if left.layout == torch.strided else (left, right, True)


def composite(operator: Operator, left: Tensor, right: Tensor, bias: Any = None, *, is_linear: bool = False) -> Any:
    """`matmul` and `linear`, which reach the sparse backend whole, with autograd still on."""
    weight, dense, is_first = _split(left, right)
    if not _are_covered(weight, dense, bias) or (weight.layout in ELEMENT_LAYOUTS and not state.is_on("mm")):
        return NotImplemented
    compute = functools.partial(operator, left, right, *[bias] * is_linear)
    dense = dense.mT if is_linear and is_first and dense.dim() > 1 else dense
    return Spmm.apply(dense, weight, bias, Form(is_first, is_linear and not is_first), False, compute)


def product(operator: Any, *tensors: Tensor, **factors: Number) -> Any:
    """`mm`, `addmm` and their kin, at the sparse backend, so that dense calls never come here."""
    *bias, left, right = tensors
    weight, dense, is_first = _split(left, right)
    if not _are_covered(weight, dense, *bias) or is_transforming() or not _has_trained_factor(left, right):
        return NotImplemented
    form, compute = Form(is_first, False, **factors), functools.partial(operator, *tensors, **factors)
    differentiated = functools.partial(Spmm.apply, dense, weight, bias[0] if bias else None, form, False, compute)
    return with_own_derivative(operator.overloadpacket.__name__, differentiated)


def product_in_place(operator: Operator, target: Tensor, left: Tensor, right: Tensor, **factors: Number) -> Any:
    weight, dense, is_first = _split(left, right)
    if not _are_covered(weight, dense, target) or is_transforming() or not _has_trained_factor(left, right):
        return NotImplemented
    form = Form(is_first, False, **factors)
    return target.copy_(
        Spmm.apply(dense, weight, target, form, False, lambda: operator(target.clone(), left, right, **factors))
    )


def sparse_addmm(_: Operator, bias: Tensor, left: Tensor, right: Tensor, **factors: Number) -> Any:
    """`torch.sparse.addmm` and `torch.sparse.mm`. PyTorch's autocast reaches their forward, but not their backward."""
    if not _are_covered(*_split(left, right)[:2], bias) or not _has_trained_factor(left, right):
        return NotImplemented
    bias, left, right = autocast_like_mm(bias, left, right)
    weight, dense, is_first = _split(left, right)
    compute = functools.partial(torch.addmm, bias, left, right, **factors)
    is_masked = is_first and weight.layout in ELEMENT_LAYOUTS
    return Spmm.apply(dense, weight, bias, Form(is_first, False, **factors), is_masked, compute)


def sampled_addmm(operator: Operator, sparse: Tensor, left: Tensor, right: Tensor, **factors: Number) -> Any:
    if not _are_covered(sparse, left, right) or is_transforming() or right.dim() < 2:
        return NotImplemented
    compute = functools.partial(operator, sparse, left, right, **factors)
    return Sddmm.apply(left, right.mT, sparse, Form(True, False, **factors), compute)


def reduced_rows(operator: Operator, sparse: Tensor, dense: Tensor, reduce: str) -> Any:
    if not _are_covered(sparse, dense) or is_transforming() or reduce not in REDUCTIONS:
        return NotImplemented

    def compute() -> Any:
        with torch.enable_grad(), dispatcher.below_autograd():  # it finds the winners only for a gradient
            return operator(sparse, dense, reduce)

    return ReducedRows.apply(dense, sparse, reduce, compute)


def values(_: Operator, sparse: Tensor) -> Any:
    return values_of(sparse) if _are_covered(sparse) and not is_transforming() else NotImplemented


def to_dense(operator: Operator, sparse: Tensor, dtype: Any = None, masked_grad: bool | None = None) -> Any:
    if not _are_covered(sparse) or is_transforming() or sparse.is_leaf:
        return NotImplemented
    return ToDense.apply(sparse, masked_grad is not False, functools.partial(operator, sparse, dtype, masked_grad))


# By the name that turns each on. Apart from the in-place products, no dense call reaches one.
DERIVATIVES: list[tuple[str, str, tuple[str], Operator]] = [
    ("matmul", "matmul", SPARSE, composite),
    ("linear", "linear", SPARSE, functools.partial(composite, is_linear=True)),
    *[(name, name, SPARSE, product) for name in ("mm", "addmm", "bmm", "baddbmm", "addmv")],
    ("addmv", "mv", SPARSE, product),
    ("addmm_", "addmm_", AUTOGRAD, product_in_place),
    ("baddbmm_", "baddbmm_", AUTOGRAD, product_in_place),
    ("addmv", "addmv_", AUTOGRAD, product_in_place),
    ("addmm", "_sparse_addmm", AUTOGRAD, sparse_addmm),
    ("sparse_sampled_addmm", "sparse_sampled_addmm", AUTOGRAD, sampled_addmm),
    ("_sparse_mm_reduce_impl", "_sparse_mm_reduce_impl", AUTOGRAD, reduced_rows),
    ("mm", "values", AUTOGRAD, values),
    ("mm", "_to_dense", AUTOGRAD, to_dense),
]
REDUCTIONS_BY_INDEX = {
    "scatter_reduce": "scatter_reduce.two",
    "scatter_reduce_": "scatter_reduce_.two",
    "index_reduce": "index_reduce",
    "index_reduce_": "index_reduce_",
}


def install() -> None:
    for name, overload, (key,), function in DERIVATIVES:
        derivative = Derivative(name, dispatcher.overload_named(overload), key, function, has_saved=function is product)
        state.overrides.derivatives.append(derivative)
    for name, overload in REDUCTIONS_BY_INDEX.items():
        function = functools.partial(reduction, dispatcher.overload_named(overload.replace("reduce_", "reduce")))
        state.overrides.derivatives.append(
            Derivative(name, dispatcher.overload_named(overload), *AUTOGRAD, function, layouts=())
        )
