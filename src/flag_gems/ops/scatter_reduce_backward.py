"""The gradients of scatter_reduce and index_reduce for a mean or an extreme, for which aten has no operator."""

import math
from typing import Any

from ..kernels.scatter.shares import plan_shares
from ..runtime.executor import planner
from ..runtime.operand import VECTOR_BYTES, Operand, alignment_of, strides_like
from ..runtime.tracing import as_contiguous, copied, filled, new, zeroed
from ._common.checks import check_operands, wraps_negatives
from ._common.elements import access_elements

NAME = "scatter_reduce_backward"


@planner
def shared_gradients(grad: Operand, dim: int, index: Operand, src: Any, *rest: Any) -> tuple[Operand, Operand]:
    """To the input and to the source, or else empty. The forward has checked the arguments, and wrapped `dim`.

    `index` has the source's shape. An extreme has its `src` and its result, and the input if that was a term.
    """
    extremes, own, includes_own, wants_input, wants_src = rest
    check_operands(NAME, grad, index, src, extremes, own)
    to_input = new(grad.shape if wants_input else (0,), grad.dtype, grad.device)
    strides = strides_like(src.shape, list(zip(src.strides))) if wants_src and src else None
    to_src = new(index.shape if wants_src else (0,), grad.dtype, grad.device, strides)
    if not grad.numel:
        return to_input, zeroed(to_src)
    if wants_src and not (src and src.is_dense):  # kernels need one layout for both, and can work in place
        src = filled(to_src, src) if src else to_src
    tables: Any = tuple([table and _aligned(table) for table in (grad, extremes, own)])
    access = access_elements(tables[0], dim, index, src or index._replace(pointer=tables[0].pointer))
    width = 1 if extremes else _shared_width(grad, dim, index)
    results = to_src if wants_src else None, to_input if wants_input else None
    plan_shares(access._replace(wraps=wraps_negatives(grad)), tables, width, includes_own, *results)
    return to_input, to_src


def _aligned(table: Operand) -> Operand:
    return as_contiguous(table) if alignment_of(table.pointer) == VECTOR_BYTES else copied(table)


def _shared_width(table: Operand, dim: int, index: Operand) -> int:
    """How many elements at the end of the table's axes always go together."""
    axis = len(table.shape)
    while axis - 1 > dim and index.shape[axis - 1] == table.shape[axis - 1] and not index.strides[axis - 1]:
        axis -= 1
    return math.prod(table.shape[axis:])
