"""The buffers of a pattern, which travel as buffers do, but which nobody may take for numbers."""

import copy
from typing import Any

import torch
from torch import Tensor

_ALIASING = Tensor.detach, Tensor.data.__get__  # type: ignore[attr-defined]
_REPOINTING = Tensor.set_, Tensor.data.__set__  # type: ignore[attr-defined]
_AVERAGING_LISTS = torch._foreach_add_, torch._foreach_addcdiv_


class Indices(Tensor):
    """Ignores an average that is written into it: in floats, an average of equal indices can be less than they are.

    It is saved and copied as a plain tensor.
    """

    plain: Tensor  # the same memory, for kernels and tracers

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.copy_ and isinstance(args[0], cls) and _is_floating(args[-1]):
            return args[0]
        if function in _AVERAGING_LISTS and all(isinstance(item, cls) for item in args[0]):
            return args[0]
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
            if function in _REPOINTING and isinstance(args[0], cls):
                args[0].plain = args[0].detach()
        return guarded(result) if function in _ALIASING else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.plain, memo)


def guarded(buffer: Any) -> Any:
    """A tracer's stand-in stays as it is."""
    if type(buffer) is not Tensor:
        return buffer
    indices = buffer.as_subclass(Indices)
    indices.plain = buffer
    return indices


def unguarded(buffer: Tensor) -> Tensor:
    return buffer.plain if isinstance(buffer, Indices) else buffer


def _is_floating(source: Any) -> bool:
    return isinstance(source, Tensor) and source.is_floating_point()
