"""Advanced assignment, inp[indices] = values, and with `accumulate` the gradient of advanced indexing."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.scatter.masked_fill import plan_fill
from ..kernels.scatter.update import plan_update, plan_update_with_scalar
from ..runtime.executor import planner
from ..runtime.fallback import UnsupportedError, rejected
from ..runtime.operand import Operand
from ..runtime.scalars import Number
from ..runtime.tracing import copied, scalar_bits
from ._common.advanced import Selection, as_positions, broadcast_strides, check_indices
from ._common.aliasing import apart_from, check_disjoint, is_expanded
from ._common.checks import check_operands, is_deterministic

logger = logging.getLogger(__name__)

Indices = Sequence[Tensor | None]


def index_put(inp: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    """A copy of `inp` with out[indices] = values. With `accumulate`, repeated indices all add, in a fixed order."""
    out = _index_put(inp, indices, values, accumulate, False)
    logger.debug("GEMS INDEX PUT")
    return out


def index_put_(inp: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    """`index_put`, in place."""
    _index_put(inp, indices, values, accumulate, True)
    logger.debug("GEMS INDEX PUT_")
    return inp


def _index_put_impl_(
    inp: Tensor, indices: Indices, values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Tensor:
    """`index_put_` as autograd calls it. Indices are checked even if `unsafe`, since that costs nothing."""
    _index_put(inp, indices, values, accumulate, True)
    logger.debug("GEMS _INDEX_PUT_IMPL_")
    return inp


@planner
def _index_put(
    inp: Operand, indices: list[Operand | None], values: Operand, accumulate: bool, in_place: bool
) -> Operand:
    check_indices(inp, indices, "index_put")
    if in_place and is_expanded(inp):
        raise UnsupportedError("an expanded destination")
    given, scalar = list(filter(None, indices)), values.pointer.buffer.scalar
    is_one_mask = len(given) == 1 and given[0].dtype == torch.bool and given[0].device == inp.device
    if scalar is not None and is_one_mask and not accumulate:
        dim = [index is None for index in indices].index(False)
        return _fill(inp if in_place else copied(inp, keep_order=True), dim, given[0], scalar)
    is_scalar = scalar is not None and not values.shape
    if not is_scalar:
        check_operands("index_put", inp, values)
    if values.dtype != inp.dtype:
        raise rejected(
            f"Index put requires the source and destination dtypes match, got {inp.dtype} for the destination "
            f"and {values.dtype} for the source."
        )
    for other in (values, *given) if in_place else ():
        check_disjoint(inp, other)
    indices = as_positions(indices, inp.device)
    target = inp if in_place else copied(inp, keep_order=True)
    selection, values = Selection.of(target, indices), apart_from(target, values)
    shape, reduce = selection.shape, "add" if accumulate else None
    trailing = zip(reversed(values.shape), reversed(shape), strict=False)
    if len(values.shape) > len(shape) or any(size not in (1, wanted) for size, wanted in trailing):
        raise rejected(
            f"shape mismatch: value tensor of shape {list(values.shape)} cannot be broadcast to indexing result "
            f"of shape {list(shape)}"
        )
    if 0 in shape:
        return target
    source = scalar_bits(scalar, target.dtype) if is_scalar else values.pointer
    access = selection.access(source, broadcast_strides(values, shape))
    if is_scalar:
        plan_update_with_scalar(access, reduce, is_deterministic(), round_once=bool(accumulate))
    else:
        plan_update(access, reduce, is_deterministic() or bool(accumulate))
    return target


def _fill(target: Operand, dim: int, mask: Operand, value: Number) -> Operand:
    check_disjoint(target, mask, may_coincide=True)  # each entry is read before it is written
    strides = (*[0] * dim, *mask.strides, *[0] * (len(target.shape) - dim - len(mask.shape)))
    bits = scalar_bits(value, target.dtype)
    if target.numel:
        plan_fill(target, Operand(target.shape, strides, mask.pointer), bits)
    return target
