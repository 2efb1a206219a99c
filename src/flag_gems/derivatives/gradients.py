"""The gradient of a sparse tensor that is no leaf, on its way through PyTorch's own nodes.

PyTorch gives such a tensor a dense gradient, and a hook or a dense tensor further up must get just that. A constructor
only takes the stored elements out of it. A product cannot tell who will ask, so it returns a stand-in that has those
elements, and computes the rest on demand. Casts, transpositions, scalings and sums of it are stand-ins again.
"""

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..ops.sparse.tensors import values_in, with_values
from ..runtime.arguments import compressed_pattern
from ..runtime.compat import autograd
from ..runtime.compat.dispatcher import hide_from_compile
from ..runtime.compat.tensors import given_values, is_tracked

Term = Callable[[], Tensor]

METADATA = {"shape", "dtype", "device", "ndim", "size", "dim"}


class SparseGradient(Tensor):
    """The sum of `terms`, which are dense. Without any, it is the sparse tensor of `stored`.

    Args:
        pattern: a sparse tensor, whose values don't matter.
        stored: what the gradient has at that pattern.
        is_of_a_copy: whether the tensor that this is for has other index tensors with the same contents.
    """

    def __new__(cls, pattern: Tensor, stored: Tensor, terms: tuple[Term, ...] = (), is_of_a_copy: bool = False) -> Any:
        return autograd.new_without_autograd(cls, stored, pattern.shape)

    def __init__(
        self, pattern: Tensor, stored: Tensor, terms: tuple[Term, ...] = (), is_of_a_copy: bool = False
    ) -> None:
        self.pattern, self.stored, self.terms, self.is_of_a_copy = pattern, stored, terms, is_of_a_copy
        self.computed: Tensor | None = None  # from then on only this counts, since a hook may edit it
        self.has_history = torch.is_grad_enabled()
        if terms:  # whoever keeps it may go on to change the tensors that it is made of
            autograd.after_backward(functools.partial(_compute_if_kept, weakref.ref(self)))

    def whole(self) -> Tensor:
        if self.computed is None:
            with torch.set_grad_enabled(self.has_history):
                terms = [term() for term in self.terms] or [with_values(self.pattern, self.stored)]
                self.computed, self.terms = functools.reduce(operator.add, terms).to(self.stored.dtype), ()
        return self.computed

    def mapped(self, function: Callable[[Tensor], Tensor], pattern: Tensor | None = None) -> "SparseGradient":
        """Under a linear function of each element, as the backward of an operator that copies a sparse tensor."""
        terms = tuple([functools.partial(_apply, function, term) for term in self.terms])
        return SparseGradient(self.pattern if pattern is None else pattern, function(self.stored), terms, True)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """A call of the user's, as in a hook. What it computes from a gradient must reach the constructor too."""
        if function is torch.ops.aten.to_dense.default:  # from 2.14 on, a node's call passes through Python
            return _run(function, "to_dense", args, kwargs or {}, stays_wrapped=False)
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name in METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        return _run(function, name if name == "mul" else "", args, kwargs or {}, stays_wrapped=True)

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """A call of PyTorch's nodes, or of its engine."""
        name = function.overloadpacket.__name__
        with torch.overrides.enable_reentrant_dispatch():
            return _run(function, name, args, kwargs or {}, stays_wrapped=name in ("mul", "add"))


def for_tensor(sparse: Tensor, is_leaf: bool, stored: Tensor) -> Tensor:
    """The sparse gradient of these values."""
    if is_leaf and sparse.layout == torch.sparse_csr:
        return with_values(sparse, stored)
    return SparseGradient(sparse.detach(), stored)


def stored_in(grad: Tensor, sparse: Tensor) -> Tensor:
    """What a gradient of any layout has at the pattern of `sparse`."""
    if isinstance(grad, SparseGradient):
        if grad.computed is None and _have_one_pattern(grad.pattern, sparse, grad.is_of_a_copy):
            return grad.stored
        grad = grad.whole()
    if _have_one_pattern(grad, sparse):
        # The backward of `values()` builds a tensor without history, around values that have theirs.
        return values_of(grad) if grad.requires_grad else given_values(grad)
    return values_in(grad.to_dense(), sparse)


def values_of(sparse: Tensor) -> Tensor:
    return _Values.apply(sparse) if sparse.requires_grad and torch.is_grad_enabled() else sparse.values()


class _Values(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sparse: Tensor) -> Tensor:
        ctx.is_leaf = sparse.is_leaf
        ctx.save_for_backward(sparse.data)
        return sparse.values()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return for_tensor(ctx.saved_tensors[0], ctx.is_leaf, grad)


def _have_one_pattern(first: Tensor, second: Tensor, is_a_copy: bool = False) -> bool:
    """The host waits only for patterns that no operator of ours has followed."""
    if (first.layout, first.shape) != (second.layout, second.shape):
        return False
    pairs = zip(compressed_pattern(first), compressed_pattern(second), strict=True)
    return all(a.shape == b.shape and (is_a_copy or a.is_set_to(b) or torch.equal(a, b)) for a, b in pairs)


def _run(function: Any, name: str, args: Any, kwargs: dict[str, Any], stays_wrapped: bool) -> Any:
    first = next(item for item in tree_leaves((args, kwargs)) if isinstance(item, SparseGradient))
    if name in _SHORTCUTS and autograd.is_in_backward():
        result = _SHORTCUTS[name](*args, **kwargs)
        if result is not None:
            return result
    unwrapped = _as_grad_attribute if name in ("clone", "detach", "add_") else SparseGradient.whole
    args, kwargs = tree_map_only(SparseGradient, unwrapped, (args, kwargs))
    if name == "clone" and args[0].layout != torch.strided:  # its caller took it to be dense
        kwargs.pop("memory_format", None)
    result = function(*args, **kwargs)
    is_alike = type(result) is Tensor and (result.shape, result.device) == (first.shape, first.device)
    if not (stays_wrapped and is_alike and result.is_floating_point() and autograd.is_in_backward()):
        return result
    if name == "mul" and result.layout != torch.strided and first.whole().layout == torch.strided:
        return result  # the gradient of a dense factor
    return _wrapped(first.pattern, result)


def _as_grad_attribute(gradient: SparseGradient) -> Tensor:
    """In a layout to which PyTorch can add the next pass's gradient."""
    whole = gradient.whole()
    return whole if whole.layout in (torch.strided, torch.sparse_csr) else whole.to_sparse()


def _wrapped(pattern: Tensor, computed: Tensor) -> SparseGradient:
    gradient = SparseGradient(pattern, computed)
    gradient.computed = computed
    return gradient


def _pending(item: Any) -> TypeGuard[SparseGradient]:
    return isinstance(item, SparseGradient) and item.computed is None


def _apply(function: Callable[[Tensor], Tensor], term: Term) -> Tensor:
    return function(term())


def _compute_if_kept(reference: Callable[[], SparseGradient | None]) -> None:
    if (gradient := reference()) is not None:
        gradient.whole()


# Each of the rest returns None for a call that needs the whole gradient.


def _transposed(grad: SparseGradient, first: int = -2, second: int = -1) -> Tensor | None:
    rank = grad.pattern.dim()
    if {first % rank, second % rank} != {rank - 2, rank - 1}:
        return None
    if grad.computed is not None:
        return _wrapped(grad.pattern.mT, grad.computed.mT)
    terms = tuple([functools.partial(_apply, operator.attrgetter("mT"), term) for term in grad.terms])
    stored = grad.stored.mT if grad.stored.dim() > rank else grad.stored
    return SparseGradient(grad.pattern.mT, stored, terms, grad.is_of_a_copy)


def _cast(grad: SparseGradient, dtype: Any = None, *_: Any, device: Any = None, **__: Any) -> Tensor | None:
    """PyTorch also asks for the layout of the cast's input, which a dense gradient cannot have."""
    if not isinstance(dtype, torch.dtype):
        return None
    pattern = grad.pattern.to(device or grad.pattern.device)
    if grad.computed is not None:
        return _wrapped(pattern, grad.computed.to(pattern.device, dtype))
    return grad.mapped(lambda tensor: tensor.to(pattern.device, dtype), pattern)


def _scaled(grad: Any, factor: Any) -> Tensor | None:
    if not _pending(grad):
        return None
    if not isinstance(factor, Tensor) or (factor.dim() == 0 and not is_tracked(factor)):
        return grad.mapped(lambda tensor: tensor * factor)
    if _have_one_pattern(factor, grad.pattern):  # for the gradient of a number that scaled the tensor
        return with_values(factor, grad.stored * values_of(factor))
    return None


def _summed(first: Any, second: Any, alpha: Any = 1) -> Tensor | None:
    """Of two gradients for one tensor."""
    if not _pending(first):
        first, second = second, first
    if alpha != 1 or not _pending(first) or getattr(second, "shape", None) != first.shape:
        return None
    if _pending(second):
        is_alike = _have_one_pattern(first.pattern, second.pattern, first.is_of_a_copy or second.is_of_a_copy)
        stored, others = second.stored, second.terms
    elif second.layout == torch.sparse_coo and not first.terms:  # a leaf's `grad` from an earlier pass
        return second + first.whole().to_sparse()
    else:
        second = second.whole() if isinstance(second, SparseGradient) else second
        is_alike = second.layout == torch.strided or _have_one_pattern(first.pattern, second)
        stored, others = stored_in(second, first.pattern), (second.to_dense,) * (second.layout == torch.strided)
    if not is_alike:
        return _wrapped(first.pattern, first.whole().to_dense() + second.to_dense())
    terms = (
        *(first.terms or [_densified(first.pattern, first.stored)]),
        *(others or [_densified(first.pattern, stored)]),
    )
    return SparseGradient(
        first.pattern, first.stored + stored, terms if first.terms or others else (), first.is_of_a_copy
    )


def _densified(pattern: Tensor, stored: Tensor) -> Term:
    return lambda: with_values(pattern, stored).to_dense()


def _to_dense(grad: SparseGradient, *_: Any, **__: Any) -> Tensor | None:
    return grad if autograd.is_in_constructors_backward() else None


def _masked(grad: Any, sparse: Tensor) -> Tensor | None:
    return SparseGradient(sparse.detach(), stored_in(grad, sparse)) if autograd.is_in_constructors_backward() else None


def _values(grad: SparseGradient) -> Tensor | None:
    return grad.stored.contiguous() if _pending(grad) and not grad.terms else None


_SHORTCUTS: dict[str, Callable[..., Tensor | None]] = {
    "t": _transposed,
    "transpose": _transposed,
    "to": _cast,
    "_to_copy": _cast,
    "mul": _scaled,
    "add": _summed,
    # A constructor's backward makes these three calls.
    "to_dense": _to_dense,
    "sparse_mask": _masked,
    "values": _values,
}

hide_from_compile(_run)
