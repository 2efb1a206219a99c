"""Products with a BSR or BSC factor: matmul's broadcasting, and the transposition that puts the sparse factor first."""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch

from ...kernels.bsr.block_pattern import Pattern
from ...kernels.bsr.block_product import Product
from ...kernels.bsr.block_steps import plan_block_product
from ...kernels.common.dtypes import computed_in
from ...runtime.arguments import allows_tf32
from ...runtime.fallback import UnsupportedError, rejected, rejections_are_final
from ...runtime.operand import Operand, SparseOperand, contiguous_strides, is_same_tensor, may_overlap
from ...runtime.scalars import Number
from ...runtime.tracing import as_contiguous, new, scalar_bits
from .._common.aliasing import check_out, prepare_out
from .._common.checks import INDEX_DTYPES, check_bias, check_factor_types
from .shapes import product_shape

Factor = Operand | SparseOperand


@rejections_are_final()  # PyTorch lacks most of these products, and trusts a pattern
def block_product(name: str, left: Factor, right: Factor, bias: Any, beta: Number, alpha: Number, out: Any) -> Operand:
    sparse_first = isinstance(left, SparseOperand)
    sparse, dense = cast(tuple[SparseOperand, Operand], (left, right) if sparse_first else (right, left))
    offsets, indices, values = sparse.parts
    check_factor_types(name, values, (dense, bias), (offsets, indices))
    pattern = pattern_of(name, sparse)
    # The sparse factor as a dense one would be, but with its batch strides in whole patterns.
    patterns = Operand(sparse.shape, contiguous_strides((*sparse.shape[:-2], 1, 1)), values.pointer)
    first, second = (patterns, dense) if sparse_first else (dense, patterns)
    shape = product_shape(name, first.shape, second.shape)
    if name == "linear":
        second = transposed(second)
    check_bias(name, bias, shape)
    alpha_bits, beta_bits = (scalar_bits(scalar, computed_in(dense.dtype)) for scalar in (alpha, beta))
    result = _destination(name, shape, out, dense, [*sparse.parts, dense], bias)

    def oriented(operand: Operand) -> Operand:
        """As it takes part in sparse @ dense, with a vector made a column."""
        if len(dense.shape) == 1:
            return operand._replace(shape=(*operand.shape, 1), strides=(*operand.strides, 0))
        return operand if sparse_first else transposed(operand)

    if result.numel:
        batch, factor = oriented(result).shape[:-2], oriented(second if sparse_first else first)
        is_flipped = not sparse_first and name != "linear"
        blocks = transposed(values) if is_flipped else values
        # A term whose factor is 0 is left out, and its NaNs with it.
        product = Product(
            out=oriented(result),
            dense=_expanded(factor, (*batch, *factor.shape[-2:])),
            bias=oriented(_expanded(bias, shape)) if bias and beta != 0 else None,
            values=_expanded(blocks, (*batch, *blocks.shape[-3:])),
            pattern=pattern if alpha != 0 else pattern._replace(nnz=0),
            pattern_strides=_expanded(patterns, (*batch, *patterns.shape[-2:])).strides[:-2],
            by_column=(sparse.layout == torch.sparse_bsr) == is_flipped,
            alpha=alpha_bits,
            beta=beta_bits,
            tf32=dense.dtype == torch.float32 and allows_tf32(),
        )
        plan_block_product(product)
    return result


def _destination(
    name: str, shape: tuple[int, ...], out: Operand | None, like: Operand, factors: list[Operand], bias: Operand | None
) -> Operand:
    """PyTorch lets `out` overlap the inputs, so then the product goes to new memory first."""
    if out is None:
        return new(shape, like.dtype, like.device)
    check_destination(name, shape, out, like)
    is_in_place = bias is not None and is_same_tensor(bias, out) and out.shape == shape
    if any(may_overlap(out, source) for source in ([*factors, bias] if bias and not is_in_place else factors)):
        return new(shape, like.dtype, like.device)
    return prepare_out(name, out, shape, like, inputs=())


def check_destination(name: str, shape: tuple[int, ...], out: Operand, like: Operand) -> None:
    if name.endswith("_") and out.shape != shape:
        raise rejected(f"{name}(): self of shape {list(out.shape)} cannot hold a {list(shape)} product")
    check_out(name, out, like)


def pattern_of(name: str, sparse: SparseOperand) -> Pattern:
    """PyTorch builds sparse tensors unchecked, so their parts may not fit together."""
    offsets, indices, values = sparse.parts
    batch = indices.shape[:-1]
    if len(sparse.shape) > len(batch) + 2:
        raise UnsupportedError("a sparse tensor with dense dimensions")
    if values.shape[:-2] == indices.shape and 0 not in values.shape[-2:] and offsets.dtype in INDEX_DTYPES:
        counts = [size // side for size, side in zip(sparse.shape[-2:], values.shape[-2:], strict=True)]
        covered = (*batch, counts[0] * values.shape[-2], counts[1] * values.shape[-1])
        rows, columns = counts if sparse.layout == torch.sparse_bsr else counts[::-1]
        if (covered, offsets.shape, offsets.dtype) == (sparse.shape, (*batch, rows + 1), indices.dtype):
            if indices.shape[-1] and not rows * columns:
                raise rejected(f"{name}(): every block is out of bounds for shape {list(covered)}")
            lists = as_contiguous(offsets).pointer, as_contiguous(indices).pointer
            return Pattern(math.prod(batch), rows, columns, indices.shape[-1], *lists)
    parts = ", ".join(f"{list(part.shape)} of {part.dtype}" for part in sparse.parts)
    raise rejected(f"{name}(): {parts} do not make a block-sparse tensor of shape {list(sparse.shape)}")


def _expanded(operand: Operand, shape: Sequence[int]) -> Operand:
    """With stride 0 wherever the operand has no extent of its own."""
    strides = [0 if size == 1 else stride for size, stride in zip(operand.shape, operand.strides, strict=True)]
    return operand._replace(shape=tuple(shape), strides=(*[0] * (len(shape) - len(strides)), *strides))


def transposed(operand: Operand) -> Operand:
    shape, strides = [(*sizes[:-2], *sizes[-2:][::-1]) for sizes in operand[:2]]
    return operand._replace(shape=shape, strides=strides)
