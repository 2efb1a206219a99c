"""What a running backward pass is doing, and how a kernel beneath autograd gives its result a derivative.

Has run with torch 2.11 to 2.14. On a release that renames its nodes, or frees them later, PyTorch's own derivatives
stay in force, and tests/integration/test_seams.py fails.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .dispatcher import hide_from_compile

_Key = torch._C.DispatchKey


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_in_constructors_backward() -> bool:
    """Whether PyTorch is taking the gradient of a compressed tensor's values out of that of the whole matrix."""
    node = torch._C._current_autograd_node()
    return node is not None and node.name() == "SparseCompressedTensorBackward0"


def is_plain_backward() -> bool:
    """Whether the running pass accumulates into every leaf, unlike `autograd.grad` and `backward(inputs=...)`."""
    return torch.autograd._is_checkpoint_valid()


def has_gradient_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def is_wanted(ctx: Any, place: int) -> bool:
    """Whether the running pass needs the gradient of that input. `needs_input_grad` speaks of any pass.

    All inputs before it must be tensors.
    """
    try:
        return ctx.needs_input_grad[place] and torch._C._will_engine_execute_node(ctx.next_functions[place][0])
    except RuntimeError:  # its answer for a leaf that `autograd.grad` was asked for
        return True


def direct_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` outside `torch.func`, without the Python that looks at each argument for its sake."""
    return super(torch.autograd.Function, function).apply


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def new_without_autograd(kind: type, like: Tensor, shape: torch.Size) -> Any:
    """A tensor of a subclass, with no memory. Having no autograd key, its class sees composites whole."""
    with torch.inference_mode():
        return Tensor._make_wrapper_subclass(kind, shape, dtype=like.dtype, device=like.device)


def with_own_derivative(name: str, compute: Callable[[], Tensor]) -> Tensor:
    """For the backend kernel of the operator `name`: runs `compute` under autograd, and keeps its derivative.

    A kernel at the autograd key would be simpler, but dense tensors share that key, and would pay on every product.
    On the way back, PyTorch puts its own node on the result, which frees a placeholder that we have left there. At that
    moment we replace PyTorch's node in turn.
    """
    if torch._C._dispatch_tls_is_dispatch_key_excluded(_Key.PythonTLSSnapshot):  # a dispatch mode may keep the result
        return NotImplemented
    with _including(_Key.AutogradFunctionality), _including(_Key.ADInplaceOrView):
        result = _Placeholder.apply(computed := compute())
    weakref.finalize(result.grad_fn, _replace_node, weakref.ref(result), computed, name).atexit = False
    return result


def _including(key: Any) -> Any:
    return torch._C._SetExcludeDispatchKeyGuard(key, False)


def _replace_node(reference: Callable[[], Any], computed: Tensor, name: str) -> None:
    result = reference()
    # Another operator's kernel may have made the call, and then gone on to change the result.
    if result is not None and result.grad_fn is not None and result.grad_fn.name() == f"{name.title()}Backward0":
        _SameAs.apply(result.detach_(), computed)


hide_from_compile(_replace_node)


class _Placeholder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, computed: Tensor) -> Tensor:
        return computed.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _SameAs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, computed: Tensor) -> Tensor:
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad
