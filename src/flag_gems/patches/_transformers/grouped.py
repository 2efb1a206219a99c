"""PyTorch's grouped product, which takes the large products of the experts."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...dispatch.own_operators import define
from ...runtime.compat import cuda
from ...runtime.cpp_executor import LIBRARY
from ...runtime.device import hardware
from ...runtime.operand import VECTOR_BYTES


def grouped_product(rows: Tensor, matrices: Tensor, offsets: Tensor) -> Tensor:
    """It leaves the rows beyond the last offset unwritten, in the result and in the gradient of `rows`."""
    rows = rows.to(matrices.dtype)  # autocast does not reach it
    if torch.compiler.is_compiling() and matrices.dtype != torch.bfloat16:  # which alone it can be traced in
        return _opaque(rows, matrices, offsets)
    return functional.grouped_mm(rows, matrices, offs=offsets)


def can_group(matrices: Tensor, may_wait: bool) -> bool:
    is_aligned = not any(size * matrices.dtype.itemsize % VECTOR_BYTES for size in matrices.shape[1:])
    if not (
        is_aligned and matrices.dtype != torch.float64 and (matrices.is_contiguous() or matrices.mT.is_contiguous())
    ):
        return False
    is_captured = not torch.compiler.is_compiling() and cuda.is_capturing(matrices.device)
    return (may_wait and not is_captured) or has_one_kernel(matrices.device, matrices.dtype)


def has_one_kernel(where: torch.device, dtype: torch.dtype) -> bool:
    """Otherwise the host waits for the offsets, and loops over the experts."""
    return dtype == torch.bfloat16 and hardware(where).is_hopper


def _product(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    return functional.grouped_mm(left, right, offs=offsets)


def _fake(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    return left.new_empty(*offsets.shape[: 3 - right.dim()], left.shape[0], right.shape[-1])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (rows, matrices, offsets), grad = ctx.saved_tensors, grad.contiguous()
    to_rows = _opaque(grad, matrices.mT, offsets) if ctx.needs_input_grad[0] else None
    return to_rows, _opaque(rows.mT, grad, offsets) if ctx.needs_input_grad[1] else None, None


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


_opaque = define("_grouped_product(Tensor left, Tensor right, Tensor offsets) -> Tensor", _product, fake=_fake)
torch.library.register_autograd(_opaque, _backward, setup_context=_save, lib=LIBRARY)
