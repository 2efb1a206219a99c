"""What index_add, index_reduce and index_copy share: slices of a source go to the slices that an index picks."""

from typing import Any

from ...kernels.common.dtypes import computed_in
from ...kernels.scatter.reduce import Reduction, plan_reduce
from ...runtime.executor import planner
from ...runtime.fallback import rejected
from ...runtime.operand import Operand
from ...runtime.tracing import scalar_bits
from .aliasing import apart_from, check_disjoint, target_of
from .checks import check_index_dtype, check_indexable, check_operands, is_deterministic, wrap_dim, wraps_negatives
from .combining import reduction_named
from .slices import access_slices

REDUCTIONS = "prod", "mean", "amax", "amin"  # the derivative of index_reduce knows no others


@planner
def update_slices(
    name: str, inp: Operand, dim: int, index: Operand, src: Operand, out: Any, alpha: Any = 1, *reduce: Any
) -> Operand:
    """Under the rules of the operator `name`, which may be in place. index_reduce adds `reduce` and `include_self`."""
    operator = name.removesuffix("_")
    reduction = Reduction("add" if operator == "index_add" else None)
    if reduce:
        reduction = reduction_named(name, REDUCTIONS, inp.dtype, *reduce)
    dim = _check(operator, inp, dim, index, src)
    alpha_bits = scalar_bits(alpha, computed_in(inp.dtype)) if alpha != 1 and src.numel else None
    target = target_of(name, inp, out, inputs=[index, src])
    src = apart_from(target, src)
    check_disjoint(target, index)
    if src.numel:
        access = access_slices(target.at_least_1d(), dim, index.at_least_1d(), src.at_least_1d())
        plan_reduce(reduction, access._replace(wraps=wraps_negatives(target)), is_deterministic(), alpha_bits)
    return target


def _check(name: str, inp: Operand, dim: int, index: Operand, src: Operand) -> int:
    """Returns `dim`, wrapped."""
    check_operands(name, inp, index, src)
    dim, copies = wrap_dim(dim, inp), name == "index_copy"
    if len(index.shape) > 1:
        raise rejected(f"{name}(): Index is supposed to be a vector, but has shape {list(index.shape)}", IndexError)
    check_index_dtype(name, index, only_long=copies)
    if src.dtype != inp.dtype:
        raise rejected(f"{name}(): self ({inp.dtype}) and source ({src.dtype}) must have the same dtype")
    if copies:  # it alone lets a scalar stand for a vector
        inp, src = inp.at_least_1d(), src.at_least_1d()
    expected = (*inp.shape[:dim], index.numel, *inp.shape[dim + 1 :]) if inp.shape else ()
    if src.shape != expected or (not inp.shape and index.numel != 1):
        slices_fit = (*src.shape[:dim], index.numel, *src.shape[dim + 1 :]) == expected
        error = IndexError if copies and (slices_fit or len(src.shape) != len(expected)) else RuntimeError
        raise rejected(
            f"{name}(): source tensor shape must match self tensor shape, excluding the specified dimension. "
            f"Got self.shape = {list(inp.shape)} source.shape = {list(src.shape)}, "
            f"and the number of indices, for dimension {dim}, is {index.numel}",
            error,
        )
    check_indexable(name, inp, dim, index)
    return dim
