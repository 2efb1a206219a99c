"""What only torch's private API can tell about a tensor or a module. A planner's stand-in is always a plain one.

Has run with torch 2.11 and 2.13. A release that lacks one of these names raises AttributeError, and computes nothing.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

from .dispatcher import is_autograd_excluded

PLAIN = {Tensor, torch.nn.Parameter}  # the types that override nothing
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


def is_tracked(tensor: Any) -> bool:
    """Whether a kernel that reads the tensor's memory would lose a derivative."""
    if not isinstance(tensor, Tensor):
        return False
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    if forward_ad._current_level < 0 or not torch._C._is_fwd_grad_enabled() or is_autograd_excluded():
        return False
    return is_subclass_like(tensor) or forward_ad.unpack_dual(tensor).tangent is not None


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def is_subclass_like(tensor: Any) -> bool:
    """Whether its memory does not simply hold its values: a subclass, a wrapper, or anything under a dispatch mode."""
    return isinstance(tensor, Tensor) and (
        torch._C._dispatch_isTensorSubclassLike(tensor)
        or tensor.is_neg()
        or tensor.is_nested
        or tensor._is_zerotensor()
    )


def is_wrapper(tensor: Tensor) -> bool:
    """As `is_subclass_like`, for a dense tensor, whether or not a dispatch mode is on."""
    if not is_subclass_like(tensor):
        return False
    with _disable_current_modes():
        return is_subclass_like(tensor)


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def given_values(sparse: Tensor) -> Tensor:
    """A view of the very tensor that a compressed one was built from. `values()` hides its version and its history."""
    below_autograd = torch._C.DispatchKeySet(torch._C.DispatchKey.SparseCsrCPU)  # every device has the same kernel
    return torch.ops.aten.values.default.redispatch(below_autograd, sparse)


def coo_parts(sparse: Tensor) -> tuple[Tensor, ...]:
    """Its indices and values, also if it is not coalesced."""
    return sparse._indices(), sparse._values()


def version_of(tensor: Tensor) -> int:
    """It rises with each write in place. A tensor that was made in inference mode has none."""
    return 0 if tensor.is_inference() else tensor._version


def without_storage(kind: type, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    return Tensor._make_wrapper_subclass(kind, shape, None, None, None, dtype, torch.strided, device)


def weights_of(modules: Iterable[Any]) -> list[Tensor]:
    """`module.weight` takes twenty times as long, on its way through `__getattr__`."""
    return [module.weight if (own := module._parameters.get("weight")) is None else own for module in modules]


def each_added(tensors: Sequence[Tensor], numbers: Sequence[int]) -> Sequence[Tensor]:
    """In one launch."""
    return torch._foreach_add(list(tensors), list(numbers))


def increment_each(tensors: list[Tensor]) -> None:
    torch._foreach_add_(tensors, _ONE, alpha=1)  # a number would be made a tensor for each


def assert_on_device(condition: Tensor, message: str) -> None:
    """The host does not wait for it."""
    torch._assert_async(condition, message)


def has_autograd_key(tensor: Tensor) -> bool:
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.AutogradFunctionality)


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether any hook would see its arguments or their gradients."""
    every = torch.nn.modules.module
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    ) or bool(
        every._global_forward_hooks
        or every._global_forward_pre_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
    )
