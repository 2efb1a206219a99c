"""The planners of products with a CSR or CSC matrix, whose elements are the edges of a graph."""

import math
from collections.abc import Sequence
from typing import cast

import torch

from ...kernels.common.access import Access, Axis
from ...kernels.common.dtypes import Bias, computed_in, rounds
from ...kernels.gather.bags import BagResults, Bags, plan_bags
from ...kernels.gather.row_dots import plan_row_dots
from ...kernels.scatter.edge_reduce import Edges, plan_edge_reduce
from ...kernels.scatter.write import plan_write
from ...kernels.sort.edge_lists import plan_expansion
from ...kernels.sort.joined_batches import plan_joined_batches
from ...runtime.arguments import ELEMENT_LAYOUTS
from ...runtime.executor import planner
from ...runtime.fallback import UnsupportedError, final
from ...runtime.operand import Operand, SparseOperand, dense_strides
from ...runtime.plan import Int64
from ...runtime.scalars import Number
from ...runtime.tracing import as_contiguous, copied, expanded_copy, filled, invoke, new, reshaped, scalar_bits, zeroed
from .._common.checks import INDEX_DTYPES, check_bias, check_factor_types, is_deterministic
from .._common.combining import KINDS
from ..graph.edges import check_counts
from ..graph.shared_sorts import plan_shared_sort
from .shapes import check_sampled_shapes, product_shape

aten = torch.ops.aten

LONG_ROW = 4  # elements on average, from which rows are summed as bags, and not in equal chunks of elements
SLOWER = "a CSR product on which cuSPARSE is faster"


def element_product(
    name: str,
    left: Operand | SparseOperand,
    right: Operand | SparseOperand,
    bias: Operand | None,
    beta: Number,
    alpha: Number,
) -> Operand:
    """alpha * left @ right + beta * bias, as a new tensor. One factor is CSR or CSC. "linear" transposes `right`.

    It becomes one sparse matrix times rows: the dense factor's other batches are further columns.
    """
    is_flipped = isinstance(right, SparseOperand)  # the result's transpose is then computed
    sparse, dense = cast(tuple[SparseOperand, Operand], (right, left) if is_flipped else (left, right))
    _check_factors(name, sparse, dense, bias)
    shape = product_shape(name, left.shape, right.shape)
    check_bias(name, bias, shape)
    alpha_bits, beta_bits = (scalar_bits(scalar, computed_in(dense.dtype)) for scalar in (alpha, beta))
    is_transposed = is_flipped and name != "linear"
    is_by_rows = (sparse.layout == torch.sparse_csr) != is_transposed
    is_vector, sums_columns = len(dense.shape) == 1, is_flipped or name == "linear"
    # cuSPARSE has a kernel of its own for vectors. Only ours is known to round a 16-bit sum once.
    is_its_case = is_vector and is_by_rows and len(sparse.shape) == 2 and not rounds(dense.dtype)
    if is_its_case and not is_deterministic():
        raise UnsupportedError(SLOWER)

    batch = shape[: len(shape) - (1 if is_vector else 2)]
    own_axes = [axis for axis, size in enumerate(sparse.shape[:-2], len(batch) + 2 - len(sparse.shape)) if size != 1]
    row_axes = [*own_axes, len(batch) + (is_flipped and not is_vector)]
    result = new(shape, dense.dtype, dense.device, _strides_of_rows(shape, row_axes))
    added = (bias, None if beta == 1 else beta_bits) if bias and beta != 0 else None
    if sparse.parts[1].numel and dense.numel and result.numel:
        summed_axes = [*own_axes, len(batch) + (sums_columns and not is_vector)]
        values = _as_rows(dense, summed_axes, (*batch, *dense.shape[-2:]))
        sparse, scale = _joined(sparse, math.prod(sparse.shape[:-2])), None if alpha == 1 else alpha_bits
        offsets, indices, _ = sparse.parts
        if is_by_rows and indices.numel >= LONG_ROW * (offsets.numel - 1):
            if added:
                filled(result, added[0])
            outputs = BagResults(result.pointer, alpha=scale, bias=added and Bias(result.pointer, beta_bits))
            plan_bags(_as_bags(sparse, values), outputs)
        else:
            unscaled = added and _start_from(result, *added)
            edges, old = _edges_of(name, sparse, is_transposed), "kept" if added else "absent"
            start = unscaled and Bias(unscaled.pointer, beta_bits)
            plan_edge_reduce(_as_rows(result, row_axes), values, edges, "add", alpha=scale, old=old, bias=start)
    elif added:
        _start_from(result, *added)
    else:
        zeroed(result)
    return result if row_axes == list(range(len(row_axes))) else copied(result)


def _start_from(result: Operand, bias: Operand, beta: Int64 | None) -> Operand | None:
    """Writes beta * bias. If that rounds it, this returns the bias itself in the same layout, for the sums to use."""
    filled(result, bias)
    if beta is None:
        return None
    wide = computed_in(result.dtype)
    unscaled = None if result.dtype == wide else copied(result, keep_order=True)
    factor = new((1,), wide, result.device)  # a plan holds beta only as its bits
    plan_write(Access(factor, beta, (Axis(1, 1, 0, ()),), ()), None)
    invoke(aten.mul_.Tensor, result, factor)
    return unscaled


@planner
def sampled_dots(sparse: SparseOperand, left: Operand, right: Operand, beta: Number, alpha: Number) -> Operand:
    """As `sampled_blocks`, for CSR or CSC."""
    _check_factors(name := "sparse_sampled_addmm", sparse, left, right)
    check_sampled_shapes(name, sparse.shape, left.shape, right.shape)
    batch, values, is_csr = left.shape[:-2], sparse.parts[2], sparse.layout == torch.sparse_csr
    alpha_bits, beta_bits = (scalar_bits(scalar, computed_in(left.dtype)) for scalar in (alpha, beta))
    out = new((*batch, values.shape[-1]), left.dtype, left.device)
    if not out.numel or (beta == 0 and not left.numel):
        return zeroed(out)
    if not left.numel:
        _start_from(out, values, beta_bits)
        return out
    offsets, indices, _ = _joined(sparse, math.prod(batch)).parts
    lists = plan_expansion(as_contiguous(offsets), indices.numel, indices.dtype).pointer, as_contiguous(indices).pointer
    axes = list(range(len(batch)))
    rows = _as_rows(left, [*axes, len(batch)]), _as_rows(right, [*axes, len(batch) + 1])
    bias = None if beta == 0 else Bias(expanded_copy(values, out.shape).pointer, beta_bits)
    plan_row_dots(out, rows[not is_csr], rows[is_csr], lists, -1, alpha=None if alpha == 1 else alpha_bits, bias=bias)
    return out


@planner
def reduced_rows(sparse: SparseOperand, dense: Operand, reduce: str, finds_winners: bool) -> tuple[Operand, Operand]:
    """sparse @ dense with `reduce` in place of the sum, and perhaps the first element that equals each extreme.

    That is nnz for an empty row.
    """
    if sparse.layout != torch.sparse_csr or len(sparse.shape) != 2:
        raise UnsupportedError(f"a reduction of {sparse.layout} with {len(sparse.shape)} dimensions")
    _check_factors(name := "sparse.mm", sparse, dense)
    nnz = sparse.parts[1].numel
    out = new(product_shape(name, sparse.shape, dense.shape), dense.dtype, dense.device)
    winners = new(out.shape if finds_winners else (0,), torch.int32, dense.device)
    if finds_winners:
        invoke(aten.fill_.Scalar, winners, nnz)
    if not (nnz and out.numel):
        return zeroed(out), winners
    edges, values = _edges_of(name, sparse), as_contiguous(dense) if finds_winners else _as_rows(dense, [0])
    plan_edge_reduce(out, values, edges, KINDS[reduce], mean=reduce == "mean")
    if finds_winners:
        ties = (values, edges.weight), (out, None)
        plan_edge_reduce(winners, values, edges._replace(weight=None), "min", old="dropped", ties=ties)
    return out, winners


def _check_factors(name: str, sparse: SparseOperand, dense: Operand, *others: Operand | None) -> None:
    """PyTorch builds sparse tensors unchecked, so their parts may not fit together."""
    layouts = [tensor.layout for tensor in (dense, *others) if tensor]
    if sparse.layout not in ELEMENT_LAYOUTS or layouts.count(torch.strided) != len(layouts):
        odd = next((layout for layout in layouts if layout != torch.strided), torch.strided)
        raise UnsupportedError(f"{sparse.layout} with {odd}")
    offsets, indices, values = sparse.parts
    if len(values.shape) > len(indices.shape):
        raise UnsupportedError("a sparse tensor with dense dimensions")
    check_factor_types(name, values, (dense, *others), (offsets, indices))
    batch, compressed = sparse.shape[:-2], sparse.shape[-2 if sparse.layout == torch.sparse_csr else -1]
    found = offsets.shape, indices.shape[:-1], indices.shape, offsets.dtype
    fits = indices.shape and found == ((*batch, compressed + 1), batch, values.shape, indices.dtype)
    if not fits or indices.dtype not in INDEX_DTYPES or (indices.numel and 0 in sparse.shape):
        parts = ", ".join(f"{list(part.shape)} of {part.dtype}" for part in sparse.parts)
        raise final(f"{name}(): {parts} do not make a sparse matrix of shape {list(sparse.shape)}")
    check_counts(indices.numel, *sparse.shape[-2:])


def _joined(sparse: SparseOperand, batches: int) -> SparseOperand:
    """One matrix, with that many of a batch along its diagonal. The values stay as they are."""
    if len(sparse.shape) == 2 and batches == 1:
        return sparse
    (offsets, indices, values), (rows, columns) = sparse.parts, sparse.shape[-2:]
    check_counts(batches * indices.shape[-1], batches * rows, batches * columns)
    plain_size = columns if sparse.layout == torch.sparse_csr else rows
    pattern = plan_joined_batches(as_contiguous(offsets), as_contiguous(indices), batches, plain_size)
    return SparseOperand(sparse.layout, (batches * rows, batches * columns), (*pattern, values))


def _as_bags(sparse: SparseOperand, table: Operand) -> Bags:
    """A bag for each row of a CSR matrix, or each column of a CSC one."""
    offsets, indices, weights = [as_contiguous(part) for part in sparse.parts]
    lists = indices.pointer, offsets.pointer, weights.pointer
    return Bags(table, *lists, offsets.numel - 1, indices.numel, True, "exact", "sum", are_uneven=True)


def _edges_of(name: str, sparse: SparseOperand, transposed: bool = False) -> Edges:
    """From the matrix's columns to its rows. Unless those are the compressed side, only the pattern is sorted."""
    offsets, indices, values = sparse.parts
    compressed, weight = plan_expansion(as_contiguous(offsets), indices.numel), reshaped(values, (indices.numel, 1))
    if (sparse.layout == torch.sparse_csr) != transposed:
        return Edges(compressed.pointer, None, indices, weight)
    return Edges(*plan_shared_sort(name, indices, sparse.shape[transposed]), compressed, weight)


def _strides_of_rows(shape: Sequence[int], row_axes: list[int]) -> tuple[int, ...]:
    """Those of a contiguous matrix, whose rows these axes number."""
    return dense_strides(shape, [*row_axes, *[axis for axis in range(len(shape)) if axis not in row_axes]][::-1])


def _as_rows(tensor: Operand, row_axes: list[int], shape: tuple[int, ...] | None = None) -> Operand:
    """The tensor, broadcast to `shape`, as such a matrix. Each row is contiguous, since it is read many times."""
    shape = shape or tensor.shape
    strides, rows = _strides_of_rows(shape, row_axes), math.prod([shape[axis] for axis in row_axes])
    width = math.prod([size for axis, size in enumerate(shape) if axis not in row_axes])
    # Rows that one axis numbers may lie any distance apart.
    fixed = [axis for axis, size in enumerate(shape) if [axis] != row_axes and size != 1]
    if tensor.shape != shape or any(tensor.strides[axis] != strides[axis] for axis in fixed):
        tensor = filled(new(shape, tensor.dtype, tensor.device, strides), tensor)
    return Operand((rows, width), (tensor.strides[row_axes[0]] if len(row_axes) == 1 else width, 1), tensor.pointer)
