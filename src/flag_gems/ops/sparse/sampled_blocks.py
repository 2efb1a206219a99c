"""The planners of the product that is sampled at a block pattern, and of a layer that keeps a pattern's parts apart."""

import math

import torch

from ...kernels.bsr.sampled_product import SampledProduct, plan_sampled_product
from ...kernels.common.dtypes import computed_in
from ...runtime.arguments import allows_tf32
from ...runtime.executor import planner
from ...runtime.fallback import UnsupportedError, rejections_are_final
from ...runtime.operand import Operand, SparseOperand
from ...runtime.scalars import Number
from ...runtime.tracing import expanded_copy, new, reshaped, scalar_bits
from .._common.checks import check_factor_types
from .bsr_products import pattern_of, transposed
from .products import multiply
from .shapes import check_sampled_shapes

LAYER = "block_sparse_linear"


@planner
@rejections_are_final()  # PyTorch has no such product
def sampled_blocks(sparse: SparseOperand, left: Operand, right: Operand, beta: Number, alpha: Number) -> Operand:
    """The values of beta * sparse + alpha * left @ right, at the blocks that `sparse` stores.

    The factors have the same batch dimensions. `sparse` has them too, or none.
    """
    name, (offsets, indices, values) = "sparse_sampled_addmm", sparse.parts
    for factor in (left, right):
        if factor.layout != torch.strided:
            raise UnsupportedError(f"{sparse.layout} with {factor.layout}")
    check_factor_types(name, values, (left, right), (offsets, indices))
    pattern, batch = pattern_of(name, sparse), left.shape[:-2]
    check_sampled_shapes(name, sparse.shape, left.shape, right.shape)
    alpha_bits, beta_bits = (scalar_bits(scalar, computed_in(left.dtype)) for scalar in (alpha, beta))
    result = new((*batch, *values.shape[-3:]), left.dtype, left.device)
    if not result.numel:
        return result
    batches = math.prod(batch)
    out, left, right = _in_one_batch(result, batches, 3), _in_one_batch(left, batches), _in_one_batch(right, batches)
    if sparse.layout == torch.sparse_bsc:
        out, left, right = transposed(out), transposed(right), transposed(left)
    if alpha == 0:  # a term whose factor is 0 is left out, and its NaNs with it
        left = left._replace(shape=(*left.shape[:2], 0))
    bias = None if beta == 0 else expanded_copy(values, result.shape).pointer
    tf32 = left.dtype == torch.float32 and allows_tf32()
    plan_sampled_product(SampledProduct(out, left, right, bias, pattern, alpha_bits, beta_bits, tf32))
    return result


def _in_one_batch(operand: Operand, batches: int, rank: int = 2) -> Operand:
    if len(operand.shape) == rank:
        return Operand((1, *operand.shape), (0, *operand.strides), operand.pointer)
    return reshaped(operand, (batches, *operand.shape[-rank:]))


@planner
def layer_spmm(
    x: Operand, values: Operand, bias: Operand | None, offsets: Operand, indices: Operand, size: int, transposes: bool
) -> Operand:
    """x @ weight + bias, or with the weight's transpose, of [tokens, size]. The weight is BSR of these parts."""
    shape = (size, x.shape[1]) if transposes else (x.shape[1], size)
    weight = SparseOperand(torch.sparse_bsr, shape, (offsets, indices, values))
    return multiply("linear" if transposes else "matmul", x, weight, bias)


@planner
def layer_sddmm(left: Operand, right: Operand, offsets: Operand, indices: Operand, height: int, width: int) -> Operand:
    """The blocks of left.T @ right that a BSR pattern stores."""
    unread = Operand((*indices.shape, height, width), (0, 0, 0), left.pointer)
    pattern = SparseOperand(torch.sparse_bsr, (left.shape[1], right.shape[1]), (offsets, indices, unread))
    return sampled_blocks(pattern, transposed(left), right, 0, 1)
