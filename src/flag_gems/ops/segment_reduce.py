"""segment_reduce, and its gradient."""

import logging
import math
from typing import Any

import torch
from torch import Tensor

from ..kernels.common.dtypes import computed_in
from ..kernels.segments.lengths import plan_offsets
from ..kernels.segments.pieces import Segments
from ..kernels.segments.reduce import Terms, divide_work, plan_totals
from ..kernels.segments.spread import plan_spread
from ..runtime.executor import planner
from ..runtime.fallback import UnsupportedError, final, rejected
from ..runtime.operand import Operand
from ..runtime.plan import Int64
from ..runtime.scalars import Number
from ..runtime.tracing import as_contiguous, invoke, new, scalar_bits, zeroed
from ._common.checks import FLOATS, check_index_dtype, check_operands, wrap_dim

logger = logging.getLogger(__name__)

NAME = "segment_reduce"
REDUCTIONS = {"sum": "sum", "mean": "mean", "prod": "prod", "max": "max", "amax": "max", "min": "min", "amin": "min"}
GRADIENT_JOBS = {"sum": "sum", "mean": "mean", "prod": "factors", "max": "ties", "min": "ties"}


def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Number | None = None,
) -> Tensor:
    """out[i, r, k] reduces data[i, j, k] over the j of segment r, for axis 1."""
    out = _reduce(data, reduce, lengths, indices, offsets, axis, unsafe, initial)
    logger.debug("GEMS SEGMENT_REDUCE")
    return out


def _segment_reduce_backward(
    grad: Tensor,
    output: Tensor,
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    initial: Number | None = None,
) -> Tensor:
    """The gradient to `data`. Elements that tie for an extreme share its gradient equally."""
    to_data = _spread(grad, output, data, reduce, lengths, offsets, axis, initial)
    logger.debug("GEMS _SEGMENT_REDUCE_BACKWARD")
    return to_data


def checked_lengths(faults: Tensor, total: int) -> Tensor:
    """The host waits here, as it does in PyTorch, so that a mistake is an ordinary exception."""
    is_negative, has_other_sum = faults.tolist()
    if is_negative:
        raise RuntimeError(f"{NAME}(): lengths contains negative value!")
    if has_other_sum:
        raise RuntimeError(f"{NAME}(): Expected all rows of lengths along axis to sum to data.size(axis), {total}")
    return faults.new_empty(0)


@planner
def _reduce(data: Operand, reduce: str, lengths: Any, indices: Any, offsets: Any, *options: Any) -> Operand:
    axis, unsafe, initial = options
    if indices:
        raise rejected(f"{NAME}(): indices based reduction is not supported yet.")
    shape = _shape_of_result(data, reduce, lengths, offsets, wrap_dim(axis, data))
    bits = _bits_of(initial, data.dtype)
    if not (offsets or unsafe or lengths.numel):
        raise rejected(f"{NAME}(): lengths must not be empty, unless the call is unsafe")
    out, (segments, width) = new(shape, data.dtype, data.device), _segments(data, lengths, offsets, not unsafe)
    if out.numel:
        terms = Terms(as_contiguous(data).pointer, None, None, REDUCTIONS[reduce])
        plan_totals(divide_work(segments, terms, width), (out.pointer,), bits)
    return out


@planner
def _spread(grad: Operand, output: Operand, data: Operand, reduce: str, *options: Any) -> Operand:
    lengths, offsets, axis, initial = options
    wrap_dim(axis, data)  # beyond that, PyTorch's gradient pays no heed to it
    check_operands(NAME, data, grad, output)
    shape = _shape_of_result(data, reduce, lengths, offsets, None)
    if (grad.shape, output.shape, grad.dtype, output.dtype) != (shape, shape, data.dtype, data.dtype):
        raise final(f"{NAME}(): the result and its gradient must be {data.dtype} of shape {list(shape)}")
    job, to_data = GRADIENT_JOBS[REDUCTIONS[reduce]], new(data.shape, data.dtype, data.device)
    if not (grad.numel and data.numel):
        return zeroed(to_data)
    (segments, width), grad = _segments(data, lengths, offsets), as_contiguous(grad)
    read = to_data if job in ("sum", "mean") else as_contiguous(data)
    terms = Terms(read.pointer, as_contiguous(output).pointer if job == "ties" else None, None, job)
    bits = _bits_of(initial, data.dtype) if job == "factors" else None
    plan_spread(divide_work(segments, terms, width, grad), to_data.pointer, grad.pointer, bits)
    return to_data


def _shape_of_result(data: Operand, reduce: str, lengths: Any, offsets: Any, axis: int | None) -> tuple[int, ...]:
    if not (bounds := offsets or lengths):
        raise rejected(f"{NAME}(): Either lengths or offsets must be defined.")
    if reduce not in REDUCTIONS:
        raise rejected(f"{NAME}(): reduce argument must be either sum, prod, mean, amax or amin, got {reduce}")
    check_operands(NAME, data, bounds)
    last, kind = len(bounds.shape) - 1, "offsets" if offsets else "lengths"
    if axis not in (None, last) or not 0 <= last < len(data.shape):
        raise rejected(f"{NAME}(): Expected axis to be the last dimension of {kind} but got {axis}.")
    check_index_dtype(NAME, bounds, NotImplementedError)
    if data.dtype not in FLOATS:
        raise UnsupportedError(f"{data.dtype} data")
    rows = bounds.shape[last] - bool(offsets)
    if bounds.shape[:last] != data.shape[:last] or rows < 0:
        would_overrun = math.prod(bounds.shape[:last]) < math.prod(data.shape[:last])
        message = f"{NAME}(): {kind} of shape {list(bounds.shape)} do not fit data of shape {list(data.shape)}"
        raise (final if would_overrun else rejected)(message)
    return (*data.shape[:last], rows, *data.shape[last + 1 :])


def _segments(data: Operand, lengths: Any, offsets: Any, checks_lengths: bool = False) -> tuple[Segments, int]:
    """And the width of their rows."""
    *batch, rows = (offsets or lengths).shape
    if offsets:
        pointer, rows = as_contiguous(offsets).pointer, rows - 1
    else:
        faults = zeroed(new((2,), torch.int32, data.device)) if checks_lengths else None
        pointer = plan_offsets(lengths, data.shape[len(batch)], faults)
        if faults:
            invoke(torch.ops.flag_gems._checked_lengths.default, faults, data.shape[len(batch)])
    return Segments(pointer, math.prod(batch), rows, data.shape[len(batch)]), math.prod(data.shape[len(batch) + 1 :])


def _bits_of(initial: Any, dtype: torch.dtype) -> Int64 | None:
    if initial is None:
        return None
    scalar_bits(initial, dtype)  # which refuses one that overflows
    return scalar_bits(initial, computed_in(dtype))
