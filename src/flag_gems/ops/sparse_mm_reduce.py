"""A product of a CSR matrix and a dense one, with a reduction other than the sum, and its gradients."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.common.dtypes import computed_in, divided_in
from ..runtime.fallback import rejected
from ._common.combining import EXTREMES
from .sparse.csr_products import reduced_rows
from .sparse.tensors import sampled_values, with_values

logger = logging.getLogger(__name__)

REDUCTIONS = {"sum": "sum", "mean": "mean", "amax": "amax", "max": "amax", "amin": "amin", "min": "amin"}


def _sparse_mm_reduce_impl(sparse: Tensor, dense: Tensor, reduce: str) -> tuple[Tensor, Tensor]:
    """`torch.sparse.mm(sparse, dense, reduce)`, and for the gradient of an extreme, the elements that won."""
    if reduce not in REDUCTIONS:
        raise rejected(f"sparse.mm(): reduce must be one of {', '.join(REDUCTIONS)}, but is {reduce!r}")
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
    if REDUCTIONS[reduce] in EXTREMES:
        to_values, to_dense = gradients_of_winners(sparse, grad, dense, winners, wanted)
    else:
        shares = shares_of_mean(sparse, grad) if reduce == "mean" else grad
        matrix, dense = sparse.to(shares.dtype), dense.to(shares.dtype)
        to_values = sampled_values(matrix, shares, dense.t(), 0, 1).to(grad.dtype) if wanted[0] else None
        to_dense = matrix.t().mm(shares).to(grad.dtype) if wanted[1] else None
    logger.debug("GEMS _SPARSE_MM_REDUCE_IMPL_BACKWARD")
    to_sparse = grad.new_empty(0) if to_values is None else with_values(sparse, to_values, copies_pattern=True)
    return to_sparse, grad.new_empty(0) if to_dense is None else to_dense


def shares_of_mean(sparse: Tensor, grad: Tensor) -> Tensor:
    """What each term of a row's mean gets of its gradient."""
    terms = sparse.crow_indices().diff().clamp_(min=1).to(computed_in(grad.dtype))
    return (grad / terms[:, None]).to(divided_in(grad.dtype))


def gradients_of_winners(
    sparse: Tensor, grad: Tensor, dense: Tensor, winners: Tensor, wanted: Sequence[bool], values: Tensor | None = None
) -> tuple[Tensor | None, Tensor | None]:
    """To the values and to `dense`. They are differentiable, given the `values` of `sparse` with their history.

    Each element of the result has one term. An empty row's is a further element, in a further column.
    """
    (rows, width), wide, winners = dense.shape, grad.to(computed_in(grad.dtype)), winners.long()
    columns = torch.nn.functional.pad(sparse.col_indices(), (0, 1), value=rows).take(winners).long()
    values = torch.nn.functional.pad(sparse.values() if values is None else values, (0, 1))
    to_values = to_dense = None
    if wanted[0]:
        terms = wide * torch.nn.functional.pad(dense, (0, 0, 0, 1)).gather(0, columns)
        to_values = wide.new_zeros(values.shape).index_add_(0, winners.flatten(), terms.flatten())[:-1].to(grad.dtype)
    if wanted[1]:
        terms = wide * values.take(winners)
        to_dense = wide.new_zeros(rows + 1, width).scatter_add_(0, columns, terms)[:-1].to(grad.dtype)
    return to_values, to_dense
