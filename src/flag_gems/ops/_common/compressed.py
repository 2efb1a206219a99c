"""The planners of products with a CSR or CSC matrix, whose elements are the edges of a graph."""

from typing import cast

import torch

from ...kernels.common.access import Access, Axis, widest_vector
from ...kernels.common.dtypes import computed_in
from ...kernels.gather.row_dots import plan_row_dots
from ...kernels.scatter.edge_reduce import Edges, plan_edge_reduce
from ...kernels.scatter.write import plan_write
from ...kernels.sort.edge_lists import plan_expansion
from ...runtime.device import hardware
from ...runtime.executor import planner
from ...runtime.fallback import SlowerError, UnsupportedError, errors_are_final, insists
from ...runtime.operand import VECTOR_BYTES, Operand, SparseOperand
from ...runtime.scalars import Number
from ...runtime.tracing import as_contiguous, copied, invoke, new, reshaped, scalar_bits, zeroed
from .checks import INDEX_DTYPES, check_bias, check_factor_types, is_deterministic
from .combining import KINDS
from .edges import check_counts
from .shared_sorts import plan_shared_sort

aten = torch.ops.aten

WIDE, LONG_ROW = 64, 4
MANY_TERMS = 1 << 23  # fewer take less time than cuSPARSE's calls do on the host
SLOWER = "a CSR product on which cuSPARSE is faster"

# The planners' parameters and results, as a schema has them.
SAMPLED = "(Tensor pattern, Tensor first, Tensor second, bool may_decline) -> Tensor"
REDUCED = "(Tensor sparse, Tensor dense, str reduce, bool finds_winners) -> (Tensor, Tensor)"


def element_product(
    name: str,
    left: Operand | SparseOperand,
    right: Operand | SparseOperand,
    bias: Operand | None,
    beta: Number,
    alpha: Number,
) -> Operand:
    """alpha * left @ right + beta * bias, as a new matrix. One factor is CSR or CSC."""
    is_flipped = isinstance(right, SparseOperand)  # the result's transpose is then computed
    sparse, dense = cast(tuple[SparseOperand, Operand], (right, left) if is_flipped else (left, right))
    _check_factors(name, sparse, dense, bias)
    shape = _product_shape(name, left.shape, right.shape)
    check_bias(name, bias, shape)
    alpha_bits, beta_bits = (scalar_bits(scalar, computed_in(dense.dtype)) for scalar in (alpha, beta))
    is_by_rows = (sparse.layout == torch.sparse_csr) != is_flipped
    if is_by_rows and cusparse_wins(sparse, dense, is_flipped):
        raise SlowerError(SLOWER)
    result = new(shape, dense.dtype, dense.device, (1, shape[0]) if is_flipped else None)
    has_terms, has_bias = sparse.parts[1].numel and dense.numel and result.numel, bias and beta != 0
    if has_bias:
        invoke(aten.copy_.default, result, bias)
        if beta != 1:
            factor = new((1,), computed_in(dense.dtype), dense.device)  # a plan holds beta only as its bits
            plan_write(Access(factor, beta_bits, (Axis(1, 1, 0, ()),), ()), None)
            invoke(aten.mul_.Tensor, result, factor)
    elif not has_terms:
        zeroed(result)
    if has_terms:
        edges = _edges_of(name, sparse, transposed=is_flipped)
        table, values = _as_rows(result, is_flipped), _as_rows(dense, is_flipped)
        scale = None if alpha == 1 else alpha_bits
        plan_edge_reduce(table, values, edges, "add", alpha=scale, old="kept" if has_bias else "absent")
    return copied(result) if is_flipped else result


def cusparse_wins(sparse: SparseOperand, dense: Operand, transposed: bool, if_cached: bool = True) -> bool:
    """It takes fewer instructions for each term. That tells where we have no vectors, or `dense` stays in the cache."""
    if insists.get() or is_deterministic():
        return False
    rows, nnz = sparse.parts[0].numel - 1, sparse.parts[1].numel
    width, strides = dense.shape[not transposed], dense.strides[:: -1 if transposed else 1]
    if strides[1] != 1 or width < WIDE or nnz < LONG_ROW * rows or nnz * width < MANY_TERMS:
        return False
    is_aligned = widest_vector([dense.pointer], width, strides[0]) * dense.dtype.itemsize == VECTOR_BYTES
    return not is_aligned or (
        if_cached and dense.dtype.itemsize > 2 and dense.span_bytes <= hardware(dense.device).cache_bytes
    )


@planner
def sampled_dots(pattern: SparseOperand, first: Operand, second: Operand, may_decline: bool) -> Operand:
    """The elements of first @ second that a CSR pattern stores. Only a caller that native can serve `may_decline`."""
    _check_factors(name := "sparse_sampled_addmm", pattern, first, second, rows_only=True)
    offsets, indices, _ = pattern.parts
    if _product_shape(name, first.shape, second.shape) != pattern.shape:
        raise RuntimeError(f"{name}(): {list(first.shape)} @ {list(second.shape)} is not {list(pattern.shape)}")
    if may_decline and first.dtype.itemsize > 2 and cusparse_wins(pattern, second, True, if_cached=False):
        raise SlowerError(SLOWER)
    out = new(indices.shape, first.dtype, first.device)
    if not (out.numel and first.numel):
        return zeroed(out)
    rows = plan_expansion(as_contiguous(offsets), indices.numel, indices.dtype).pointer, as_contiguous(indices).pointer
    plan_row_dots(out, _as_rows(first, False), _as_rows(second, True), rows, -1)
    return out


@planner
def reduced_rows(sparse: SparseOperand, dense: Operand, reduce: str, finds_winners: bool) -> tuple[Operand, Operand]:
    """sparse @ dense with `reduce` in place of the sum, and perhaps the first element that equals each extreme.

    That is nnz for an empty row.
    """
    _check_factors(name := "sparse.mm", sparse, dense, rows_only=True)
    nnz = sparse.parts[1].numel
    out = new(_product_shape(name, sparse.shape, dense.shape), dense.dtype, dense.device)
    winners = new(out.shape if finds_winners else (0,), torch.int32, dense.device)
    if finds_winners:
        invoke(aten.fill_.Scalar, winners, nnz)
    if not (nnz and out.numel):
        return zeroed(out), winners
    edges, values = _edges_of(name, sparse), as_contiguous(dense) if finds_winners else _as_rows(dense, False)
    plan_edge_reduce(out, values, edges, KINDS[reduce], mean=reduce == "mean")
    if finds_winners:
        ties = (values, edges.weight), (out, None)
        plan_edge_reduce(winners, values, edges._replace(weight=None), "min", old="dropped", ties=ties)
    return out, winners


def _check_factors(
    name: str, sparse: SparseOperand, dense: Operand, *others: Operand | None, rows_only: bool = False
) -> None:
    """PyTorch builds sparse tensors unchecked, so their parts may not fit together."""
    layouts = [tensor.layout for tensor in (dense, *others) if tensor]
    if (rows_only and sparse.layout != torch.sparse_csr) or layouts.count(torch.strided) != len(layouts):
        odd = next((layout for layout in layouts if layout != torch.strided), torch.strided)
        raise UnsupportedError(f"{sparse.layout} with {odd}")
    offsets, indices, values = sparse.parts
    if len(sparse.shape) != 2:
        raise UnsupportedError("a CSR or CSC tensor with batch or dense dimensions")
    check_factor_types(name, values, (dense, *others), (offsets, indices))
    compressed = sparse.shape[sparse.layout == torch.sparse_csc]
    fits = (offsets.shape, indices.shape, offsets.dtype) == ((compressed + 1,), values.shape, indices.dtype)
    if (
        not fits
        or len(indices.shape) != 1
        or indices.dtype not in INDEX_DTYPES
        or (indices.numel and 0 in sparse.shape)
    ):
        with errors_are_final():
            parts = ", ".join(f"{list(part.shape)} of {part.dtype}" for part in sparse.parts)
            raise RuntimeError(f"{name}(): {parts} do not make a sparse matrix of shape {list(sparse.shape)}")
    check_counts(indices.numel, *sparse.shape)


def _product_shape(name: str, left: tuple[int, ...], right: tuple[int, ...]) -> tuple[int, ...]:
    if (len(left), len(right)) != (2, 2) or left[1] != right[0]:
        raise RuntimeError(f"{name}(): shapes {list(left)} and {list(right)} cannot be multiplied as matrices")
    return left[0], right[1]


def _edges_of(name: str, sparse: SparseOperand, transposed: bool = False) -> Edges:
    """From the matrix's columns to its rows. Unless those are the compressed side, only the pattern is sorted."""
    offsets, indices, values = sparse.parts
    compressed, weight = plan_expansion(as_contiguous(offsets), indices.numel), reshaped(values, (indices.numel, 1))
    if (sparse.layout == torch.sparse_csr) != transposed:
        return Edges(compressed.pointer, None, indices, weight)
    return Edges(*plan_shared_sort(name, indices, sparse.shape[transposed]), compressed, weight)


def _as_rows(matrix: Operand, transposed: bool) -> Operand:
    """The matrix or its transpose, with contiguous rows, since each is read many times."""
    along = 0 if transposed else 1
    if matrix.shape[along] != 1 and matrix.strides[along] != 1:
        source, strides = matrix, (1, matrix.shape[0]) if transposed else None
        matrix = new(source.shape, source.dtype, source.device, strides)
        invoke(aten.copy_.default, matrix, source)
    return Operand((matrix.shape[1 - along], matrix.shape[along]), (matrix.strides[1 - along], 1), matrix.pointer)
