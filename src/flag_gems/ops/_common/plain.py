"""What is done for an operator that launches its own kernels, so that its file needs nothing that upstream lacks."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...runtime.compat.tensors import is_tracked
from ...runtime.fallback import DecomposeError, UnsupportedError, decompose_if_subclass_like
from .checks import check_tensors


def guarded(function: Callable[..., Any], is_composite: bool) -> Callable[..., Any]:
    """It then sees only devices and dtypes that we cover, and its NotImplementedError hands a call to PyTorch."""

    def call(*args: Any, **kwargs: Any) -> Any:
        first, *others = tensors = [item for item in (*args, *kwargs.values()) if isinstance(item, Tensor)]
        if is_composite:  # it has no derivative of its own
            if any(map(is_tracked, tensors)):
                raise DecomposeError
            decompose_if_subclass_like(*tensors)
        check_tensors(function.__name__, first, *[tensor for tensor in others if tensor.dim()])
        try:
            return function(*args, **kwargs)
        except (DecomposeError, UnsupportedError):
            raise
        except NotImplementedError as form:
            raise UnsupportedError(*form.args) from None

    return call
