"""How an operator hands a call to PyTorch. It does so before it writes anything."""

import torch
from torch.autograd import forward_ad

# True for subclasses, functorch wrappers, sparse and meta tensors, and for every tensor under a dispatch mode.
is_wrapped = torch._C._dispatch_isTensorSubclassLike


class UnsupportedError(NotImplementedError):
    """The native kernel must run this call. The message is the reason that reports show."""


class DecomposeError(NotImplementedError):
    """PyTorch must split this composite call into its parts, which reach our kernels on their own."""


def needs_dispatcher(tensor: torch.Tensor) -> bool:
    """Whether a kernel that reads the tensor's memory would lose a derivative or misread it."""
    return (
        (tensor.requires_grad and torch.is_grad_enabled())
        or is_wrapped(tensor)
        or tensor.is_neg()
        or tensor.is_nested
        or tensor._is_zerotensor()
        or (forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None)
    )
