"""index_add."""

import logging

from torch import Tensor

from ..kernels.atomics import computed_in
from ..kernels.update import plan_update
from ..runtime.launch import Launch, skip
from ..runtime.layout import Layout
from ..runtime.plans import planner
from .checks import (
    Number,
    check_disjoint,
    check_index_dtype,
    check_indexable,
    check_operands,
    check_writable,
    contiguous_copy,
    copy_apart,
    is_deterministic,
    prepare_out,
    scalar_bits,
    wrap_dim,
)
from .slices import access_slices

logger = logging.getLogger(__name__)


def index_add(
    inp: Tensor, dim: int, index: Tensor, src: Tensor, alpha: Number = 1, *, out: Tensor | None = None
) -> Tensor:
    """A copy of `inp` with out[i, index[j], k] += alpha * src[i, j, k], for dim 1."""
    if out is None:
        out = contiguous_copy(inp)
    else:
        _check(Layout.of(inp), dim, Layout.of(index), Layout.of(src))
        scalar_bits(alpha, computed_in(inp.dtype))  # an overflow must raise before the copy
        prepare_out("index_add", out, inp.shape, inp, inputs=[index, src], twins=[inp])
        out.copy_(inp)
    _index_add(out, dim, index, src, alpha)
    logger.debug("GEMS INDEX ADD")
    return out


def index_add_(inp: Tensor, dim: int, index: Tensor, src: Tensor, alpha: Number = 1) -> Tensor:
    """`index_add`, in place."""
    _index_add(inp, dim, index, src, alpha)
    logger.debug("GEMS INDEX ADD_")
    return inp


def _index_add(target: Tensor, dim: int, index: Tensor, src: Tensor, alpha: Number) -> None:
    table, values, indices, scaled = target.data_ptr(), src.data_ptr(), index.data_ptr(), alpha != 1
    settings = dim, scaled, (table | values) & 15, is_deterministic()
    add, table_bytes, index_bytes, src_bytes = _plan(settings, target, index, src)
    if -src_bytes < values - table < table_bytes:
        return _index_add(target, dim, index, copy_apart(target, src), alpha)
    if -index_bytes < indices - table < table_bytes:
        check_disjoint(target, index)
    add(table, values, (indices,), scalar_bits(alpha, computed_in(target.dtype)) if scaled else None)


def _check(inp: Layout, dim: int, index: Layout, src: Layout) -> int:
    """Returns `dim`, wrapped."""
    check_operands("index_add", inp, index, src)
    dim = wrap_dim(dim, inp)
    if len(index.shape) > 1:
        raise IndexError(f"index_add(): Index is supposed to be a vector, but has shape {list(index.shape)}")
    check_index_dtype("index_add", index)
    if src.dtype != inp.dtype:
        raise RuntimeError(f"index_add(): self ({inp.dtype}) and source ({src.dtype}) must have the same dtype")
    expected = (*inp.shape[:dim], index.numel, *inp.shape[dim + 1 :]) if inp.shape else ()
    if src.shape != expected or (not inp.shape and index.numel != 1):
        raise RuntimeError(
            "index_add(): source tensor shape must match self tensor shape, excluding the specified dimension. "
            f"Got self.shape = {list(inp.shape)} source.shape = {list(src.shape)}, "
            f"and the number of indices, for dimension {dim}, is {index.numel}"
        )
    check_indexable("index_add", inp, dim, index)
    return dim


@planner
def _plan(
    dim: int, scaled: bool, low_address_bits: int, ordered: bool, target: Layout, index: Layout, src: Layout
) -> tuple[Launch, int, int, int]:
    """The launch, and the bytes that the target, the index and the source span."""
    dim = _check(target, dim, index, src)
    check_writable(target)
    add = skip
    if src.numel:
        access = access_slices(target.at_least_1d(), dim, index.at_least_1d(), src.at_least_1d(), low_address_bits)
        add = plan_update(access, "add", ordered, scaled)
    return add, target.span_bytes, index.span_bytes, src.span_bytes
