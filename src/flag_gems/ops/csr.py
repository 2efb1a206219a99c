"""The products that only sparse matrices have: a sampled one, and for CSR, one with a reduction other than the sum."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.common.dtypes import computed_in
from ..runtime.arguments import BLOCK_LAYOUTS
from ..runtime.fallback import UnsupportedError
from ..runtime.scalars import Number
from ._common.block_autograd import with_values
from ._common.combining import EXTREMES
from ._common.compressed import reduced_rows, sampled_dots
from ._common.sampled_blocks import sampled_blocks

logger = logging.getLogger(__name__)

REDUCTIONS = {"sum": "sum", "mean": "mean", "amax": "amax", "max": "amax", "amin": "amin", "min": "amin"}


def sparse_sampled_addmm(inp: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """beta * inp + alpha * mat1 @ mat2, at the elements that `inp` stores."""
    has_blocks = inp.layout in BLOCK_LAYOUTS
    if (mat1.dim() > 2 and not has_blocks) or isinstance(alpha, complex) or isinstance(beta, complex):
        raise UnsupportedError("a batch of sampled products, or a complex factor")
    if has_blocks:
        out = with_values(inp, sampled_blocks(inp, mat1, mat2, beta, alpha), copies_pattern=True)
    else:
        values = sampled_dots(inp, mat1, mat2, True)
        if alpha != 1:
            values.mul_(alpha)
        if beta != 0:
            values.add_(inp.values(), alpha=beta)
        out = _with_values(inp, values)
    logger.debug("GEMS SPARSE_SAMPLED_ADDMM")
    return out


def _sparse_mm_reduce_impl(sparse: Tensor, dense: Tensor, reduce: str) -> tuple[Tensor, Tensor]:
    """`torch.sparse.mm(sparse, dense, reduce)`, and for the gradient of an extreme, the elements that won."""
    if reduce not in REDUCTIONS:
        raise RuntimeError(f"sparse.mm(): reduce must be one of {', '.join(REDUCTIONS)}, but is {reduce!r}")
    reduce, dtype = REDUCTIONS[reduce], dense.dtype
    finds_winners = reduce in EXTREMES and torch.is_grad_enabled() and (sparse.requires_grad or dense.requires_grad)
    if finds_winners and sparse.dtype == dtype != computed_in(dtype):  # rounded terms would tie with the winner
        sparse, dense = sparse.to(computed_in(dtype)), dense.to(computed_in(dtype))
    out, winners = reduced_rows(sparse, dense, reduce, finds_winners)
    logger.debug("GEMS _SPARSE_MM_REDUCE_IMPL")
    return out.to(dtype), winners.to(sparse.col_indices().dtype)


def _sparse_mm_reduce_impl_backward(
    sparse: Tensor, grad: Tensor, dense: Tensor, reduce: str, winners: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor]:
    """The gradients to both factors. One that is not `wanted` is empty."""
    to_values = to_dense = grad.new_empty(0)
    if REDUCTIONS[reduce] in EXTREMES:
        to_values, to_dense = _gradients_of_winners(sparse, grad, dense, winners.long(), wanted)
    else:
        if reduce == "mean":
            terms = sparse.crow_indices().diff().clamp_(min=1).to(computed_in(grad.dtype))
            grad = (grad / terms[:, None]).to(grad.dtype)
        if wanted[0]:
            to_values = sampled_dots(sparse, grad, dense.t(), False)
        if wanted[1]:
            to_dense = sparse.t().mm(grad)
    logger.debug("GEMS _SPARSE_MM_REDUCE_IMPL_BACKWARD")
    return _with_values(sparse, to_values) if wanted[0] else to_values, to_dense


def _gradients_of_winners(
    sparse: Tensor, grad: Tensor, dense: Tensor, winners: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor]:
    """Each element of the result has one term. An empty row's is a further element, in a further column."""
    (rows, width), wide = dense.shape, grad.to(computed_in(grad.dtype))
    columns = torch.nn.functional.pad(sparse.col_indices(), (0, 1), value=rows).take(winners).long()
    values = torch.nn.functional.pad(sparse.values(), (0, 1))
    to_values = to_dense = grad.new_empty(0)
    if wanted[0]:
        terms = wide * torch.nn.functional.pad(dense, (0, 0, 0, 1)).gather(0, columns)
        to_values = wide.new_zeros(values.shape).index_add_(0, winners.flatten(), terms.flatten())[:-1]
    if wanted[1]:
        to_dense = wide.new_zeros(rows + 1, width).scatter_add_(0, columns, wide * values.take(winners))[:-1]
    return to_values.to(grad.dtype), to_dense.to(grad.dtype)


def _with_values(sparse: Tensor, values: Tensor) -> Tensor:
    pattern = sparse.crow_indices().clone(), sparse.col_indices().clone()
    return torch.sparse_csr_tensor(*pattern, values, sparse.shape, check_invariants=False)
