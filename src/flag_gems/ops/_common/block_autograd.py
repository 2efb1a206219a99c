"""The derivatives of block-sparse products, which are made of the same products, so any order works."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.arguments import BLOCK_LAYOUTS, compressed_pattern
from ...runtime.compat.autograd import Origin, is_observed, is_whole_backward, origin_of
from ...runtime.compat.tensors import is_subclass_like, is_tracked
from ...runtime.fallback import DecomposeError, UnsupportedError
from ...runtime.scalars import Number
from .factors import multiply, new_product
from .sampled_blocks import sampled_blocks


class Form(NamedTuple):
    """A way to write beta * bias + alpha * left @ right."""

    name: str
    beta: Number = 1
    alpha: Number = 1

    def compute(self, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
        """Into a new tensor. All but the composites go on to their operator, which checks and counts the call."""
        if self.name in ("matmul", "linear"):
            return new_product(self.name, left, right, bias)
        method = getattr(Tensor, self.name)
        if bias is None:
            return method(left, right)
        return method(bias.clone() if self.name.endswith("_") else bias, left, right, beta=self.beta, alpha=self.alpha)


def with_autograd(
    name: str, left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """Composites have no derivative of their own, and PyTorch cannot split them up for a batch of blocks."""
    tracked = any(tensor is not None and is_tracked(tensor) for tensor in (left, right, bias, out))
    if tracked and out is not None:
        raise RuntimeError(
            f"{name}(): functions with out=... arguments don't support automatic differentiation, "
            "but one of the arguments requires grad."
        )
    try:
        if tracked:
            return tracked_product(Form(name), left, right, bias)
        return new_product(name, left, right, bias) if out is None else multiply(name, left, right, bias, 1, 1, out)
    except UnsupportedError:
        raise DecomposeError from None  # its parts report the reason


def tracked_product(form: Form, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    sparse = right if left.layout == torch.strided else left
    origin = origin_of(sparse) if sparse.layout in BLOCK_LAYOUTS else None
    leaf = origin.leaf if origin else None
    if leaf is not None and leaf.device != sparse.device:
        leaf = None
    return _Product.apply(form, left, right, bias, leaf, origin)


class _Product(torch.autograd.Function):
    """`leaf` is what the sparse factor comes from. It is an input so that a gradient can go straight to it."""

    @staticmethod
    def forward(
        ctx: Any, form: Form, left: Tensor, right: Tensor, bias: Tensor | None, leaf: Any, origin: Origin | None
    ) -> Tensor:
        _, left_wanted, right_wanted, *_ = ctx.needs_input_grad
        # Under a frozen weight, the input need not be kept.
        ctx.save_for_backward(left if right_wanted else None, right if left_wanted else None)
        ctx.save_for_forward(left, right)
        ctx.form, ctx.ranks, ctx.sparse_side = form, (left.dim(), right.dim()), int(left.layout == torch.strided)
        ctx.origin, ctx.sparse = origin, (left, right)[ctx.sparse_side] if origin else None
        ctx.set_materialize_grads(False)
        out = form.compute(left, right, bias)
        ctx.shape = out.shape
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        """Autograd sums each gradient over the dimensions along which its operand was broadcast."""
        if grad is None:
            return (None,) * 6
        (left, right), (left_rank, right_rank) = ctx.saved_tensors, ctx.ranks
        is_linear = ctx.form.name == "linear"
        factors: dict[int, tuple[Tensor, Tensor]] = {}  # of the gradient to each side
        matrix = grad.unsqueeze(-2) if left_rank == 1 else grad.unsqueeze(-1) if right_rank == 1 else grad
        if right is not None:
            factors[0] = matrix, right.unsqueeze(0) if right_rank == 1 else right if is_linear else right.mT
        if left is not None:
            left = left.unsqueeze(0) if left_rank == 1 else left
            if left.layout == torch.strided and right_rank == 2:  # one product, not one for each batch
                left, matrix = left.flatten(0, -2), matrix.flatten(0, -2)
            factors[1] = (matrix.mT, left) if is_linear or right_rank == 1 else (left.mT, matrix)
        found: list[Tensor | None] = [None, None]
        to_leaf = None
        for side, pair in factors.items():
            if ctx.origin and side == ctx.sparse_side:
                found[side], to_leaf = _weight_gradient(ctx.sparse, ctx.origin, ctx.needs_input_grad[4], *pair)
            else:
                found[side] = _product(*pair)
        to_left, to_right, to_leaf = (_scaled(gradient, ctx.form.alpha) for gradient in (*found, to_leaf))
        return None, to_left, to_right, _scaled(grad, ctx.form.beta) if ctx.needs_input_grad[3] else None, to_leaf, None

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        """Only composites come here."""
        (left, right), (left_tangent, right_tangent, total) = ctx.saved_tensors, tangents[:3]
        for pair in ((left_tangent, right), (left, right_tangent)):
            if pair[0] is not None and pair[1] is not None:
                term = with_autograd(ctx.form.name, pair[0], pair[1])
                total = term if total is None else total + term
        return total if total is None else total.expand(ctx.shape).contiguous()


def _scaled(gradient: Tensor | None, factor: Number) -> Tensor | None:
    return gradient if gradient is None or factor == 1 else gradient * factor


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Stays on our kernels after the context has closed, as native has none for most of these."""
    if left.layout == right.layout or is_subclass_like(left if left.layout == torch.strided else right):
        return left @ right
    try:
        return with_autograd("matmul", left, right)
    except DecomposeError:  # its kernel cannot be built
        return left @ right


def _weight_gradient(
    sparse: Tensor, origin: Origin, has_leaf: bool, left: Tensor, right: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """left @ right, either for the sparse factor or for its leaf.

    The way round spares native's steps in between: a cast's backward raises, and a constructor's is dense.
    """
    if is_observed(sparse) or not origin.is_wanted():
        return left @ right, None
    gradient = _sampled_gradient(sparse, left, right) if origin.is_values else left @ right
    if gradient is None:
        return left @ right, None
    if has_leaf and (origin.is_cast or is_whole_backward()):  # any other pass may have asked for the factor's too
        return None, gradient.mT if origin.is_transposed else gradient
    return with_values(sparse, gradient).to_dense() if origin.is_values else gradient, None


def _sampled_gradient(sparse: Tensor, left: Tensor, right: Tensor) -> Tensor | None:
    """None where the kernel cannot take it. `left` has the batch dimensions of the forward product."""
    batch = sparse.shape[:-2]
    if is_subclass_like(left) or is_subclass_like(right) or batch not in ((), left.shape[:-2]):
        return None
    right = right.expand(*left.shape[:-2], *right.shape[-2:])
    if not batch:  # the batches are further terms of each sum
        left, right = left.movedim(-2, 0).flatten(1), right.flatten(0, -2)
    try:
        return _sampled(sparse, left, right)
    except UnsupportedError:
        return None


def _sampled(sparse: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """The blocks of left @ right that `sparse` stores."""
    if is_tracked(left) or is_tracked(right):
        return _Sampled.apply(sparse.detach(), left, right)
    with torch.no_grad():
        return sampled_blocks(sparse, left, right, 0, 1)


class _Sampled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sparse: Tensor, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(sparse, left, right)
        return sampled_blocks(sparse, left, right, 0, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *sampled_backward(grad, ctx.saved_tensors, ctx.needs_input_grad[1:])


def sampled_backward(grad: Tensor, inputs: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    """The gradients to the factors of a sampled product, from that of its values."""
    sparse, left, right = inputs
    blocks = with_values(sparse, grad)
    return [_product(blocks, right.mT) if wanted[0] else None, _product(left.mT, blocks) if wanted[1] else None]


def with_values(sparse: Tensor, values: Tensor, copies_pattern: bool = False) -> Tensor:
    """A block-sparse tensor of the same pattern. `values` may add batch dimensions."""
    batch = values.shape[:-3]
    offsets, indices = (part.expand(*batch, -1).contiguous() for part in compressed_pattern(sparse))
    if copies_pattern:
        offsets, indices = offsets.clone(), indices.clone()
    shape = (*batch, *sparse.shape[-2:])
    return torch.sparse_compressed_tensor(
        offsets, indices, values, shape, layout=sparse.layout, device=values.device, check_invariants=False
    )
