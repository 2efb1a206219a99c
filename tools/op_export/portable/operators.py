"""The operators, and the checks of their arguments."""

import logging

import torch

from .scatter import SUM_DTYPES, add_at_index, sum_at_index, sum_dtype, update_at_index
from .slabs import sum_in_slabs

logger = logging.getLogger(__name__)


def gather_backward(
    grad: torch.Tensor, self: torch.Tensor, dim: int, index: torch.Tensor, sparse_grad: bool
) -> torch.Tensor:
    """Zeros of the shape of `self`, with out[i, index[i, j, k], k] += grad[i, j, k], for dim 1."""
    logger.debug("GEMS GATHER BACKWARD")
    if grad.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError("gather_backward(): a second derivative is not supported")
    like = self if self.dtype == grad.dtype else grad.new_empty(()).expand(self.shape)
    like, dim, index, grad = checked_elements("gather_backward", like, dim, index, grad)
    dtype = sum_dtype(like, dim, index)
    out = sum_in_slabs(like.shape, dim, index, grad, dtype)
    if out is None:
        out = sum_at_index(like.shape, dim, index, grad, dtype)
    return out if self.ndim else out.view(())


def scatter_add_(x: torch.Tensor, dim: int, index: torch.Tensor, src: torch.Tensor) -> torch.Tensor:
    """x[i, index[i, j, k], k] += src[i, j, k], for dim 1."""
    logger.debug("GEMS SCATTER_ADD_")
    check_writable("scatter_add_", x)
    out, dim, index, src = checked_elements("scatter_add_", x, dim, index, src)
    add_at_index(out, dim, index, src, sum_dtype(out, dim, index))
    return x


def index_add_(inp: torch.Tensor, dim: int, index: torch.Tensor, src: torch.Tensor, alpha: float = 1) -> torch.Tensor:
    """inp[i, index[j], k] += alpha * src[i, j, k], for dim 1."""
    logger.debug("GEMS INDEX ADD_")
    check_writable("index_add_", inp)
    out, dim, index, src = checked("index_add_", inp, dim, index, src)
    if index.ndim > 1:
        raise IndexError("index_add_(): Index is supposed to be a vector")
    if src.shape != (*out.shape[:dim], len(index), *out.shape[dim + 1 :]):
        raise RuntimeError(f"index_add_(): src of {list(src.shape)} does not match self and index")
    index = index.view(-1 if index.numel() else 0, *[1] * (out.ndim - dim - 1)).expand(src.shape)
    dtype = sum_dtype(out, dim, index)
    factor = None if alpha == 1 else out.new_full((), alpha, dtype=dtype)
    add_at_index(out, dim, index, src, dtype, (factor, None))
    return inp


def embedding_dense_backward(
    grad_output: torch.Tensor, indices: torch.Tensor, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> torch.Tensor:
    """Zeros of [num_weights, width], with out[indices[j]] += grad_output[j] for each j but the padding."""
    logger.debug("GEMS: embedding_dense_backward")
    shape = num_weights, grad_output.size(-1)
    _, _, indices, grad = checked("embedding_dense_backward", grad_output, 0, indices, grad_output)
    grad, indices = grad.reshape(indices.numel(), shape[1]), indices.reshape(-1)
    if grad.numel() == 0:
        return grad.new_zeros(shape)
    dtype, counts = SUM_DTYPES.get(grad.dtype, grad.dtype), None
    if scale_grad_by_freq:
        counts = indices.new_zeros(num_weights, dtype=torch.int32)
        update_at_index(counts, 0, indices, counts.new_ones(()).expand(indices.shape), padding_idx=padding_idx)
    index = indices[:, None].expand(grad.shape)
    if 2 * len(indices) < num_weights:  # only the rows that are reached are widened
        return add_at_index(grad.new_zeros(shape), 0, index, grad, dtype, (None, counts), padding_idx)
    return sum_at_index(shape, 0, index, grad, dtype, (None, counts), padding_idx)


def check_writable(name: str, out: torch.Tensor) -> None:
    if any(size > 1 and not step for size, step in zip(out.shape, out.stride(), strict=True)):
        raise RuntimeError(f"{name}(): more than one element of self refers to a single memory location")


def checked(name: str, out: torch.Tensor, dim: int, index: torch.Tensor, src: torch.Tensor) -> tuple:
    """The same arguments, with at least one dimension each and `dim` counted from the front."""
    if out.is_complex():
        raise NotImplementedError(f"{name}(): complex data is not supported")
    if index.dtype not in (torch.int32, torch.int64) and index.numel():
        raise RuntimeError(f"{name}(): Expected dtype int32 or int64 for index")
    is_widened = name == "scatter_add_" and out.dtype == SUM_DTYPES.get(src.dtype)  # as `scatter_add` passes it
    if not (is_widened or out.dtype == src.dtype) or not out.device == index.device == src.device:
        raise RuntimeError(f"{name}(): Expected one device, and one dtype for self and src")
    out, index, src = (item if item.ndim else item.view(1) for item in (out, index, src))
    if not -out.ndim <= dim < out.ndim:
        raise IndexError(f"{name}(): Dimension out of range, got {dim} for {out.ndim} dimensions")
    return out, dim % out.ndim, index, src


def checked_elements(name: str, out: torch.Tensor, dim: int, index: torch.Tensor, src: torch.Tensor) -> tuple:
    out, dim, index, src = checked(name, out, dim, index, src)
    if index.numel() == 0:
        return out, dim, index.view([0] * out.ndim), src
    if not out.ndim == index.ndim == src.ndim:
        raise RuntimeError(f"{name}(): Index must have as many dimensions as self and src")
    for k, size in enumerate(index.shape):
        if size > src.size(k) or (k != dim and size > out.size(k)):
            raise RuntimeError(f"{name}(): Index {list(index.shape)} is larger than self or src")
    return out, dim, index, src
