"""embedding_renorm_, which applies the `max_norm` of an embedding."""

import logging
import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..kernels.common.access import assert_in_bounds
from ..kernels.common.dtypes import from_bits, widen
from ..runtime.executor import planner
from ..runtime.fallback import UnsupportedError, rejected
from ..runtime.operand import Operand
from ..runtime.sizes import ceil_div, ceil_pow2, maximum, minimum
from ..runtime.tracing import as_contiguous, launch, scalar_bits, workspace
from ._common.aliasing import check_writable
from ._common.checks import FLOATS, check_index_dtype, check_indexable, check_operands

logger = logging.getLogger(__name__)

BLOCK = 512  # ids, or elements of their rows
NORMS = 0, 1, 2, math.inf, -math.inf  # which need no powers


def embedding_renorm_(inp: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    """Scales each row of inp[indices] whose norm is over `max_norm` down to that, once however often it is named."""
    _renorm(inp, indices, max_norm, norm_type)
    logger.debug("GEMS EMBEDDING_RENORM_")
    return inp


@planner
def _renorm(table: Operand, indices: Operand, max_norm: float, norm_type: float) -> Operand:
    check_operands(name := "embedding_renorm_", table, indices)
    if len(table.shape) != 2:
        raise rejected(f"{name}(): expected a matrix, but got shape {list(table.shape)}")
    check_index_dtype(name, indices)
    if table.dtype not in FLOATS:
        raise UnsupportedError(f"{table.dtype} data")
    check_indexable(name, table, 0, indices, IndexError)
    check_writable(table)
    (rows, width), length = table.shape, indices.numel
    if not (length and width):
        return table
    # Where PyTorch sorts the ids, each here claims its row. Only claimed entries are read, so none needs clearing.
    owners = workspace(rows, torch.int32 if length < 2**31 else torch.int64, table.device)
    shared: dict[str, Any] = {"owners": owners, "indices": as_contiguous(indices), "length": length, "rows": rows}
    shared["max_offset"] = maximum(table.span, length)
    launch(gems_claim_rows_kernel, ceil_div(length, BLOCK), BLOCK=BLOCK, **shared)
    columns = int(minimum(ceil_pow2(width), BLOCK))
    launch(
        gems_renorm_rows_kernel,
        ceil_div(length, BLOCK // columns),
        table=table,
        width=width,
        row_stride=table.strides[0],
        column_stride=table.strides[1],
        max_norm=scalar_bits(max_norm, torch.float64),
        power=scalar_bits(norm_type, torch.float64),
        NORM=next((str(known) for known in NORMS if norm_type == known), "power"),
        ROWS=BLOCK // columns,
        COLUMNS=columns,
        **shared,
    )
    return table


@triton.jit
def _load_ids(indices: tl.tensor, length: tl.tensor, rows: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's positions, their rows, and which are valid. A negative id counts from the end."""
    position = tl.program_id(0).to(length.dtype) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(indices + position, mask=position < length, other=0)
    row = tl.where(row < 0, row + rows, row)
    return position, row.to(rows.dtype), (position < length) & (row >= 0) & (row < rows)


@triton.jit
def gems_claim_rows_kernel(
    owners: tl.tensor,
    indices: tl.tensor,
    length: tl.tensor,
    rows: tl.tensor,
    BLOCK: tl.constexpr,
    OPERATOR: tl.constexpr,
) -> None:
    """owners[indices[p]] = any one of the positions p, of `length`, that name that row."""
    position, row, valid = _load_ids(indices, length, rows, BLOCK)
    tl.store(owners + row, position, mask=valid)
    assert_in_bounds(position < length, valid, OPERATOR)


@triton.jit
def gems_renorm_rows_kernel(
    table: tl.tensor,
    owners: tl.tensor,
    indices: tl.tensor,
    length: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    max_norm: tl.tensor,
    power: tl.tensor,
    NORM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """table[r] *= max_norm / (its norm + 1e-7), if that norm is larger, where r = indices[p] and owners[r] = p.

    table: [rows, width]. `max_norm` and `power` are the bits of doubles. NORM names the power, if it is a usual one.
    """
    position, row, valid = _load_ids(indices, length, rows, ROWS)
    owns = valid & (tl.load(owners + row, mask=valid, other=-1) == position)
    starts, column = (table + row * row_stride)[:, None], tl.arange(0, COLUMNS)[None, :]
    total = widen(tl.zeros([ROWS, COLUMNS], table.dtype.element_ty))
    exponent = from_bits(power, tl.float64)
    if NORM == "power":  # in which fp32 would overflow early
        total = total.to(tl.float64)
    if NORM == "-inf":
        total += float("inf")
    for first in range(0, width, COLUMNS):
        live = owns[:, None] & (first + column < width)
        size = tl.abs(tl.load(starts + (first + column) * column_stride, mask=live, other=0).to(total.dtype))
        total = tl.where(live, _with_element(total, size, exponent, NORM), total)
    norm = _norm_of(total, exponent, NORM)[:, None]
    limit = from_bits(max_norm, tl.float64).to(norm.dtype)
    for first in range(0, width, COLUMNS):
        live = owns[:, None] & (norm > limit) & (first + column < width)
        places = starts + (first + column) * column_stride
        scaled = tl.load(places, mask=live).to(norm.dtype) * (limit / (norm + tl.full([], 1e-7, norm.dtype)))
        tl.store(places, scaled.to(widen(tl.zeros([], table.dtype.element_ty)).dtype), mask=live)


@triton.jit
def _with_element(total: tl.tensor, size: tl.tensor, exponent: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    if NORM == "inf":
        total = tl.maximum(total, size, propagate_nan=tl.PropagateNan.ALL)
    elif NORM == "-inf":
        total = tl.minimum(total, size, propagate_nan=tl.PropagateNan.ALL)
    elif NORM == "0":
        total += (size != 0).to(total.dtype)
    elif NORM == "power":
        total += tl.exp(exponent * tl.log(size))
    else:
        total += size if NORM == "1" else size * size
    return total


@triton.jit
def _norm_of(total: tl.tensor, exponent: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    norm = tl.sum(total, axis=1)
    if NORM == "inf" or NORM == "-inf":  # Triton's extremes pass over a NaN
        norm = tl.where(norm == norm, tl.max(total, axis=1) if NORM == "inf" else tl.min(total, axis=1), norm)
    elif NORM == "power":
        norm = tl.exp(tl.log(norm) / exponent)
    elif NORM == "2":
        norm = tl.sqrt(norm)
    return norm
