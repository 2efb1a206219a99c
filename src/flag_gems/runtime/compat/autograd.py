"""Autograd's graph, and what a running backward pass has been asked for.

Has run with torch 2.11 and 2.13. Where a release names its nodes otherwise, `origin_of` finds nothing, and a weight's
gradient is computed densely.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Origin(NamedTuple):
    """What a compressed tensor comes from, through nothing but casts and transpositions."""

    node: Any  # which the gradient of that tensor goes to
    is_values: bool  # whether it is the values that a constructor took, or else a sparse leaf
    is_cast: bool
    is_transposed: bool

    @property
    def leaf(self) -> Tensor | None:
        """None for values that were computed."""
        return getattr(self.node, "variable", None)

    def is_wanted(self) -> bool:
        """By the running backward pass."""
        try:
            return torch._C._will_engine_execute_node(self.node)
        except RuntimeError:  # its answer for a leaf that `autograd.grad` was asked for
            return True


def origin_of(sparse: Tensor) -> Origin | None:
    node: Any = sparse.grad_fn
    is_cast = is_transposed = False
    while node is not None:
        name = node.name()
        if name == "SparseCompressedTensorBackward0":
            return Origin(node.next_functions[0][0], True, is_cast, is_transposed)
        if hasattr(node, "variable"):
            return Origin(node, False, is_cast, is_transposed) if is_cast else None
        if name == "ToCopyBackward0":
            is_cast = True
        elif name in ("TBackward0", "TransposeBackward0") and sparse.dim() == 2:
            is_transposed ^= name == "TBackward0" or (node._saved_dim0 - node._saved_dim1) % 2 == 1
        else:
            break
        node = node.next_functions[0][0]
    return None


def is_observed(tensor: Tensor) -> bool:
    """Whether a hook or `retain_grad` waits for the gradient of this tensor, or of the one that it is a view of."""
    tensors = (tensor,) if tensor._base is None else (tensor, tensor._base)
    return any(item.retains_grad or item._backward_hooks for item in tensors)


def is_whole_backward() -> bool:
    """Whether the running pass is a `backward()` without `inputs`, which takes no gradient out on the way."""
    return torch.autograd._is_checkpoint_valid()


def is_undoing_a_cast() -> bool:
    node = torch._C._current_autograd_node()
    return node is not None and node.name() == "ToCopyBackward0"
