"""Shares work within the trace of a compiled graph.

From torch 2.14, the partitioner merges two equal calls only if the backward pass depends on both or on neither.
Has run with torch 2.11 to 2.14.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.weak import WeakIdKeyDictionary

_results: Any = WeakIdKeyDictionary()  # by the traced tensor of which the argument is a view


def once_in_a_trace(operator: Callable[..., Tensor], tensor: Tensor, size: int) -> Tensor:
    """operator(tensor, size), or its earlier result for the same view. Outside such a trace it is always called."""
    # Each trace wraps its inputs anew in this class, and sees every write to them.
    if not isinstance(tensor, torch._subclasses.functional_tensor.FunctionalTensor) or tensor.is_inference():
        return operator(tensor, size)
    view = str((tensor.storage_offset(), tensor.shape, tensor.stride(), size))  # symbolic sizes have no hash
    key = operator, view, tensor._version, *_get_current_dispatch_mode_stack()
    known = _results.setdefault(tensor if tensor._base is None else tensor._base, {})
    if key not in known:
        known[key] = operator(tensor, size)
    return known[key]
