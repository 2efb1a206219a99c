"""What index_add, index_reduce and index_copy share: slices of a source go to the slices that an index picks."""

from ...kernels.common.dtypes import computed_in
from ...runtime.fallback import rejected
from ...runtime.operand import Operand
from ...runtime.scalars import Number
from ...runtime.tracing import scalar_bits
from .aliasing import apart_from, check_disjoint, check_writable, copy_for_update
from .checks import check_index_dtype, check_indexable, check_long_index, check_operands, wrap_dim, wraps_negatives
from .combining import Reduce, plan_combining
from .slices import access_slices


def update_slices(
    name: str,
    inp: Operand,
    dim: int,
    index: Operand,
    src: Operand,
    reduce: Reduce,
    in_place: bool,
    out: Operand | None,
    alpha: Number = 1,
) -> Operand:
    dim = _check(name, inp, dim, index, src)
    alpha_bits = scalar_bits(alpha, computed_in(inp.dtype)) if alpha != 1 and src.numel else None
    target = inp if in_place else copy_for_update(name, inp, out, inputs=[index, src])
    check_writable(target)
    src = apart_from(target, src)
    check_disjoint(target, index)
    if src.numel:
        access = access_slices(target.at_least_1d(), dim, index.at_least_1d(), src.at_least_1d())
        plan_combining(access._replace(wraps=wraps_negatives(target)), reduce, alpha_bits)
    return target


def _check(name: str, inp: Operand, dim: int, index: Operand, src: Operand) -> int:
    """Returns `dim`, wrapped."""
    check_operands(name, inp, index, src)
    dim, copies = wrap_dim(dim, inp), name == "index_copy"
    if len(index.shape) > 1:
        raise rejected(IndexError(f"{name}(): Index is supposed to be a vector, but has shape {list(index.shape)}"))
    (check_long_index if copies else check_index_dtype)(name, index)
    if src.dtype != inp.dtype:
        raise rejected(RuntimeError(f"{name}(): self ({inp.dtype}) and source ({src.dtype}) must have the same dtype"))
    if copies:  # it alone lets a scalar stand for a vector
        inp, src = inp.at_least_1d(), src.at_least_1d()
    expected = (*inp.shape[:dim], index.numel, *inp.shape[dim + 1 :]) if inp.shape else ()
    if src.shape != expected or (not inp.shape and index.numel != 1):
        slices_fit = (*src.shape[:dim], index.numel, *src.shape[dim + 1 :]) == expected
        error = IndexError if copies and (slices_fit or len(src.shape) != len(expected)) else RuntimeError
        raise rejected(
            error(
                f"{name}(): source tensor shape must match self tensor shape, excluding the specified dimension. "
                f"Got self.shape = {list(inp.shape)} source.shape = {list(src.shape)}, "
                f"and the number of indices, for dimension {dim}, is {index.numel}"
            )
        )
    check_indexable(name, inp, dim, index)
    return dim
