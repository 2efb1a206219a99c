"""embedding_bag, and its gradients to the table and to the per-sample weights."""

import logging

import torch
from torch import Tensor

from ..kernels.common.clear import plan_clear
from ..kernels.gather.bags import BagResults, Bags, plan_bags
from ..kernels.gather.row_dots import plan_row_dots
from ..kernels.scatter.row_gather import RowGather
from ..kernels.scatter.segmented_reduce import plan_segmented_reduce
from ..kernels.scatter.update import plan_update
from ..kernels.sort.rows import Rows
from ..runtime.executor import planner
from ..runtime.fallback import final, rejected
from ..runtime.operand import Operand
from ..runtime.sizes import maximum
from ..runtime.tracing import as_contiguous, copied, invoke, new, zeroed
from ._common.checks import (
    FLOATS,
    INDEX_DTYPES,
    check_index_dtype,
    check_indexable,
    check_operands,
    is_deterministic,
    is_gpu,
)
from ._common.elements import access_elements
from ._common.slices import access_slices
from .embedding import new_gradient

logger = logging.getLogger(__name__)

SUM, MEAN, MAX = range(3)
MODES = ("sum", "mean", "max")

Results = tuple[Tensor, Tensor, Tensor, Tensor]


def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Results:
    """Reduces the rows weight[indices[offsets[b] : offsets[b + 1]]] of each bag b.

    Also returns each index's bag, each bag's size, and the index of each maximum.
    """
    results = _forward(weight, indices, offsets, mode, per_sample_weights, include_last_offset, padding_idx, True)
    logger.debug("GEMS _EMBEDDING_BAG")
    return results


def _embedding_bag_forward_only(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Results:
    """`_embedding_bag`, as PyTorch calls it when nothing requires a gradient."""
    results = _forward(weight, indices, offsets, mode, per_sample_weights, include_last_offset, padding_idx, False)
    logger.debug("GEMS _EMBEDDING_BAG_FORWARD_ONLY")
    return results


@planner
def _forward(
    weight: Operand,
    indices: Operand,
    offsets: Operand,
    mode: int,
    scales: Operand | None,
    has_last_offset: bool,
    padding: int,
    trains: bool,
) -> tuple[Operand, ...]:
    indices, offsets = _promoted(indices, offsets)
    _check("embedding_bag", mode, weight, scales, indices, offsets)
    count, length, where = offsets.numel - has_last_offset, indices.numel, weight.device
    if count < 0:
        raise rejected("embedding_bag(): with include_last_offset there must be at least one offset")
    check_indexable("embedding_bag", weight, 0, indices)
    dtype, out = indices.dtype, new((count, weight.shape[1]), weight.dtype, where)
    bag_of, sizes = new((length,), dtype, where), new(offsets.shape, dtype, where)
    winners = new(out.shape if mode == MAX else (0,), dtype, where)
    if count:
        bags = Bags(
            weight,
            indices=indices.pointer,
            offsets=offsets.pointer,
            weights=as_contiguous(scales).pointer if scales else None,
            total=count,
            length=length,
            has_last_offset=has_last_offset,
            ends="ignored" if is_gpu(weight) else "within",
            mode=MODES[mode],
            padding=maximum(padding, -1),
        )
        plan_bags(bags, BagResults(out.pointer, sizes.pointer, winners.pointer, bag_of.pointer))
    else:
        zeroed(sizes), zeroed(bag_of)
    results = out, bag_of, sizes, winners
    return _as_on_the_cpu(weight, scales, mode, padding, trains, results) if where.type == "cpu" else results


def _promoted(indices: Operand, offsets: Operand) -> tuple[Operand, Operand]:
    """PyTorch checks only their common dtype, so either may be narrower than 32 bits."""
    dtype = torch.promote_types(indices.dtype, offsets.dtype)
    return as_contiguous(indices, dtype), as_contiguous(offsets, dtype)


def _as_on_the_cpu(
    weight: Operand, scales: Operand | None, mode: int, padding: int, trains: bool, results: tuple[Operand, ...]
) -> tuple[Operand, ...]:
    """The CPU's own kernels fill in the last three results otherwise, and its backward relies on that."""
    out, bag_of, sizes, winners = results
    if mode == SUM:
        is_fast = weight.dtype != torch.float64 and weight.strides[1] == 1 and padding < 0
        sizes = zeroed(new(out.shape[:1] if trains else sizes.shape, sizes.dtype, sizes.device))
        if is_fast and (scales is None or scales.strides[0] == 1):
            bag_of = new((0,), sizes.dtype, sizes.device)
    else:
        sizes = sizes._replace(shape=out.shape[:1])
        invoke(torch.ops.aten.resize_.default, sizes, list(sizes.shape))
    if mode == MAX:
        invoke(torch.ops.aten.clamp_min_.default, winners, 0)
    return out, bag_of, sizes, winners if mode == MAX else copied(sizes)


def _check(name: str, mode: int, matrix: Operand, scales: Operand | None, *lists: Operand) -> None:
    """The first of `lists` holds the indices."""
    check_operands(name, matrix, scales, *lists)
    for integers in lists:
        check_index_dtype(name, integers)
    if len(matrix.shape) != 2 or any(len(integers.shape) != 1 for integers in lists):
        shapes = ", ".join(str(list(item.shape)) for item in (matrix, *lists))
        raise rejected(f"{name}(): expected a matrix and vectors of integers, but got shapes {shapes}")
    if matrix.dtype not in FLOATS:
        error = RuntimeError if matrix.device.type == "cpu" else NotImplementedError
        raise rejected(f"{name}(): expected floating-point data, but got {matrix.dtype}", error)
    if mode not in (SUM, MEAN, MAX):
        raise rejected(f"{name}(): mode must be 0 (sum), 1 (mean) or 2 (max), but is {mode}")
    if scales and (mode, scales.dtype, scales.shape) != (SUM, matrix.dtype, lists[0].shape):
        raise rejected(
            f"{name}(): per_sample_weights need mode 'sum', dtype {matrix.dtype} and shape {list(lists[0].shape)}, "
            f"but got {MODES[mode]!r}, {scales.dtype} and {list(scales.shape)}"
        )


def _check_lengths(fit: bool, message: str) -> None:
    if not fit:
        raise final(f"embedding_bag_backward(): {message}")


def _embedding_bag_dense_backward(
    grad: Tensor,
    indices: Tensor,
    offset2bag: Tensor,
    bag_size: Tensor,
    maximum_indices: Tensor,
    num_weights: int,
    scale_grad_by_freq: bool,
    mode: int,
    per_sample_weights: Tensor | None = None,
    padding_idx: int = -1,
) -> Tensor:
    """The table's gradient: each row gets that of every bag that it went into."""
    if mode == MAX:
        out = _max_backward(grad, maximum_indices, bag_size, num_weights)
    else:
        settings = num_weights, scale_grad_by_freq, mode, padding_idx
        out = _sum_backward(grad, indices, offset2bag, bag_size, per_sample_weights, *settings)
    logger.debug("GEMS _EMBEDDING_BAG_DENSE_BACKWARD")
    return out


@planner
def _sum_backward(
    grad: Operand,
    indices: Operand,
    bag_of: Operand,
    sizes: Operand,
    scales: Operand | None,
    num_weights: int,
    by_frequency: bool,
    mode: int,
    padding: int,
) -> Operand:
    _check("embedding_bag_backward", mode, grad, scales, indices, bag_of, sizes)
    out = new_gradient("embedding_bag_backward", num_weights, grad)
    if not (grad.numel and indices.numel):
        return zeroed(out)
    is_short = bag_of.numel < indices.numel or (mode == MEAN and sizes.numel < grad.shape[0])
    _check_lengths(not is_short, "offset2bag needs an entry for each index, bag_size for each bag")
    check_indexable("embedding_bag_backward", out, 0, indices)
    grad = as_contiguous(grad)  # each row is read many times
    gather = RowGather(
        grad,
        via=as_contiguous(bag_of).pointer,
        divisors=as_contiguous(sizes).pointer if mode == MEAN else None,
        weights=as_contiguous(scales).pointer if scales else None,
    )
    access = access_slices(out, 0, indices, grad._replace(shape=(indices.numel, grad.shape[1]), strides=(0, 1)))
    plan_segmented_reduce(Rows.of(access, padding, fresh=True), "add", mean=bool(by_frequency), gather=gather)
    return out


@planner
def _max_backward(grad: Operand, winners: Operand, sizes: Operand, num_weights: int) -> Operand:
    """An empty bag's maxima have index -1, which here means a spare last row."""
    _check("embedding_bag_backward", MAX, grad, None)
    check_operands("embedding_bag_backward", grad, winners)
    check_index_dtype("embedding_bag_backward", winners)
    _check_lengths(winners.shape == grad.shape, "maximum_indices must have the shape of the gradient")
    if grad.device.type == "cpu":  # where they claim row 0 instead
        column = invoke(
            torch.ops.aten.unsqueeze.default, invoke(torch.ops.aten.slice.Tensor, sizes, 0, 0, grad.shape[0]), 1
        )
        winners = copied(winners)
        invoke(torch.ops.aten.masked_fill_.Scalar, winners, invoke(torch.ops.aten.eq.Scalar, column, 0), -1)
    out, grad = new_gradient("embedding_bag_backward", num_weights, grad, spare_rows=1), as_contiguous(grad)
    if out.numel:
        plan_clear(out)
    if grad.numel:
        access = access_elements(out, 0, winners, grad)._replace(wraps=True, vectorizes=False)
        plan_update(access, "add", is_deterministic(), pdl_dependent=True)
    invoke(torch.ops.aten.resize_.default, out, [num_weights, grad.shape[1]])
    return out


def _embedding_bag_per_sample_weights_backward(
    grad: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor, offset2bag: Tensor, mode: int, padding_idx: int = -1
) -> Tensor:
    """out[i] = weight[indices[i]] · grad[offset2bag[i]], or 0 for padding."""
    out = _dots(grad, weight, indices, offsets, offset2bag, mode, padding_idx)
    logger.debug("GEMS _EMBEDDING_BAG_PER_SAMPLE_WEIGHTS_BACKWARD")
    return out


@planner
def _dots(
    grad: Operand, weight: Operand, indices: Operand, offsets: Operand, bag_of: Operand, mode: int, padding: int
) -> Operand:
    name, out = "embedding_bag_backward", new(indices.shape, grad.dtype, grad.device)
    if indices.dtype not in INDEX_DTYPES:
        indices, offsets = _promoted(indices, offsets)
    _check(name, mode, weight, out, indices, bag_of)
    if grad.device.type == "cpu" and not bag_of.numel:  # the CPU's forward leaves it out
        bag_of, places = new(indices.shape, torch.int64, grad.device), new(indices.shape, torch.int64, grad.device)
        invoke(torch.ops.aten.arange.out, indices.numel, out=places)
        starts = invoke(torch.ops.aten.slice.Tensor, as_contiguous(offsets), 0, 1, grad.shape[0])
        invoke(torch.ops.aten.searchsorted.Tensor_out, starts, places, right=True, out=bag_of)
    fit = grad.shape[1:] == weight.shape[1:] and bag_of.numel >= indices.numel
    _check_lengths(fit, "the gradient must be as wide as the weight, and offset2bag as long as the indices")
    if not (grad.numel and out.numel):
        return zeroed(out)
    dtype = torch.promote_types(indices.dtype, bag_of.dtype)
    rows = as_contiguous(indices, dtype).pointer, as_contiguous(bag_of, dtype).pointer
    plan_row_dots(out, weight, grad, rows, maximum(padding, -1))
    return out
