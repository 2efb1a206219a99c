"""What an optimizer does with a sparse embedding gradient: a COO tensor that stores whole rows.

Other COO tensors go to PyTorch.
"""

import logging
from typing import Any

import torch
from torch import Tensor

from ..kernels.common.dtypes import computed_in, rounds
from ..kernels.gather.read import plan_read
from ..kernels.scatter.segmented_reduce import plan_segmented_reduce
from ..kernels.scatter.update import plan_in_order
from ..kernels.scatter.write import plan_write
from ..kernels.sort.choice import plan_sort
from ..kernels.sort.rows import Rows, rows_of_index
from ..kernels.sort.runs import plan_runs
from ..runtime.executor import planner
from ..runtime.fallback import DecomposeError, UnsupportedError, rejected
from ..runtime.operand import Operand, SparseOperand, contiguous_strides, is_same_tensor
from ..runtime.plan import Slot
from ..runtime.scalars import Number
from ..runtime.tracing import copied, invoke, new, resize_to_count, scalar_bits
from ._common.aliasing import apart_from, check_disjoint, check_writable, target_of
from ._common.checks import FLOATS, check_operands
from ._common.slices import access_slices

logger = logging.getLogger(__name__)

aten = torch.ops.aten


def coalesce(sparse: Tensor) -> Tensor:
    """Sorts the rows, and sums those of one index in their order. The host waits once, for their number."""
    out = _coalesce(sparse)
    logger.debug("GEMS COALESCE")
    return out


def sparse_mask(inp: Tensor, mask: Tensor) -> Tensor:
    """The rows of `inp` at the indices of `mask`."""
    out = _sparse_mask(inp, mask)
    logger.debug("GEMS SPARSE_MASK")
    return out


def sparse_add(inp: Tensor, other: Tensor, *, alpha: Number = 1, out: Tensor) -> Tensor:
    """inp + alpha * other, for a dense `inp`. Every form of `add` and `sub` comes down to this one."""
    _sparse_add(inp, other, alpha, out)
    logger.debug("GEMS SPARSE_ADD")
    return out


def _rows_of(name: str, sparse: Any, *dense: Any) -> tuple[Operand, Operand]:
    """The index and the values of a COO tensor that we cover, beside dense tensors of its shape."""
    layouts = [getattr(item, "layout", None) for item in (sparse, *dense)]  # a number may stand for a tensor
    if layouts != [torch.sparse_coo, *[torch.strided] * len(dense)]:
        raise DecomposeError  # another operation than ours
    indices, values = sparse.parts
    if not values.numel:
        raise DecomposeError  # nothing is indexed
    if indices.shape[0] != 1 or len(values.shape) < 2:
        raise UnsupportedError("a COO tensor that does not store whole rows")
    data = dense[0] if dense else values
    if data.dtype not in FLOATS:
        raise UnsupportedError(f"{data.dtype} data")
    check_operands(name, data, indices, values, *dense)
    if dense and data.shape != sparse.shape:
        raise rejected(f"{name}(): expected equal shapes, but got {list(data.shape)} and {list(sparse.shape)}")
    if values.shape != (indices.shape[1], *sparse.shape[1:]) or not sparse.shape[0]:  # PyTorch does not check them
        raise rejected(f"{name}(): the indices and values do not make a tensor of shape {list(sparse.shape)}")
    return Operand(indices.shape[1:], indices.strides[1:], indices.pointer), values


def _as_coo(indices: Operand | Slot, values: Operand, shape: tuple[int, ...], is_coalesced: bool) -> Slot:
    return invoke(aten._sparse_coo_tensor_unsafe.default, indices, values, list(shape), is_coalesced=is_coalesced)


@planner
def _coalesce(sparse: SparseOperand) -> Slot:
    if sparse.is_coalesced:
        raise DecomposeError
    index, values = _rows_of("coalesce", sparse)
    (length, *row), size, where = values.shape, sparse.shape[0], values.device
    keys, order = plan_sort(rows_of_index(index, size))
    distinct, count = new((length,), torch.int64, where), new((), torch.int64, where)
    runs = plan_runs(keys, length, distinct.pointer, count.pointer)

    resize_to_count(distinct, count)
    sums, column = new((0,), values.dtype, where), invoke(aten.view.default, distinct, [-1, *[1] * len(row)])
    invoke(aten.resize_as_.default, sums, invoke(aten.expand.default, column, [-1, *row]))
    at_most = Operand(values.shape, contiguous_strides(values.shape), sums.pointer)
    rows = Rows.of(access_slices(at_most, 0, Operand((length,), (1,), runs), values))
    plan_segmented_reduce(rows, "add", include_self=False, sorted_keys=runs, order=order)
    return _as_coo(invoke(aten.unsqueeze.default, distinct, 0), sums, sparse.shape, True)


@planner
def _sparse_mask(inp: Operand, mask: SparseOperand) -> Slot:
    index, values = _rows_of("sparse_mask", mask, inp)
    found = new(values.shape, inp.dtype, inp.device)
    plan_read(access_slices(inp, 0, index, found))
    return _as_coo(copied(mask.parts[0]), found, mask.shape, mask.is_coalesced)


@planner
def _sparse_add(inp: Operand, other: SparseOperand, alpha: Number, out: Operand) -> Operand:
    index, values = _rows_of(name := "sparse_add", other, inp, out)
    if not inp.dtype == values.dtype == out.dtype or isinstance(alpha, complex):
        raise UnsupportedError("operands of different dtypes")
    alpha_bits = None if alpha == 1 else scalar_bits(alpha, computed_in(inp.dtype))
    if not is_same_tensor(inp, out):
        target_of(name, inp, out, inputs=other.parts)
    check_writable(out)
    check_disjoint(out, index)
    access = access_slices(out, 0, index, apart_from(out, values))
    if other.is_coalesced:
        plan_write(access, "add", alpha_bits, unique=rounds(out.dtype))  # an atomic would round the term first
    else:  # other libraries' optimizers pass coalesced rows without the mark
        plan_in_order(Rows.of(access)._replace(is_often_sorted=True), "add", alpha_bits)
    return out
