"""put."""

import logging

from torch import Tensor

from ..kernels.scatter.update import plan_update
from ..runtime.executor import planner
from ..runtime.fallback import rejected
from ..runtime.operand import Operand
from ..runtime.tracing import copied, reshaped
from ._common.aliasing import apart_from, check_disjoint, check_writable
from ._common.checks import check_operands, is_deterministic
from ._common.flat import access_flat, check_flat

logger = logging.getLogger(__name__)


def put(inp: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """A copy of `inp` with out.flatten()[index[*i]] = source[*i]; `accumulate` makes that +=."""
    out = _put(inp, index, source, accumulate, False)
    logger.debug("GEMS PUT")
    return out


def put_(inp: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """`put`, in place."""
    _put(inp, index, source, accumulate, True)
    logger.debug("GEMS PUT_")
    return inp


@planner
def _put(inp: Operand, index: Operand, source: Operand, accumulate: bool, in_place: bool) -> Operand:
    check_operands("put", inp, index, source)
    check_flat("put", inp, index)
    if source.dtype != inp.dtype:
        raise rejected(f"put(): self ({inp.dtype}) and source ({source.dtype}) must have the same dtype")
    if source.numel != index.numel:
        raise rejected(f"put(): source has {source.numel} elements, but index has {index.numel}", IndexError)
    target = inp if in_place else copied(inp, keep_order=True)
    check_writable(target)
    source = apart_from(target, source)
    check_disjoint(target, index)
    if index.numel:
        access = access_flat(target, index, reshaped(source, index.shape))
        plan_update(access, "add" if accumulate else None, is_deterministic())
    return target
