"""Calls that PyTorch gets wrong or refuses. Each is put in terms of other calls, or returns NotImplemented.

They serve a sparse tensor whose products have PyTorch's derivatives: under a dispatch mode, or because the
forward ran outside a context.
"""

from typing import Any

import torch
from torch import Tensor

from ...runtime.compat.autograd import is_in_backward, is_in_constructors_backward
from .tensors import places_of, values_in, with_values


def dense_gradient_of_a_cast(grad: Tensor, *, layout: object = None, **options: Any) -> Any:
    """A cast's backward asks for its gradient in the layout of its input, which `to` refuses."""
    if grad.layout != torch.strided or not is_in_backward():
        return NotImplemented
    return torch.ops.aten._to_copy(grad, **options)


def gradient_in_stored_order(grad: Tensor, sparse: Tensor) -> Any:
    """PyTorch sorts the columns. It raises for repeated ones, whose gradients it may have added up by now."""
    if grad.layout != torch.strided or not is_in_constructors_backward() or sparse.dense_dim():
        return NotImplemented
    places = places_of(sparse)
    return with_values(sparse, values_in(grad, sparse)) if len(places.unique()) == places.numel() else NotImplemented
