"""A layer's `weight`, for code that was written for `nn.Linear`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

READ_ONLY = (
    "BlockSparseLinear.weight is computed from the layer's blocks, so a write to it would be lost. "
    "Write to the layer's `values`, or edit `layer.to_dense()` and convert that with `from_dense`."
)
_CHEAP = {"shape", "dtype", "device", "ndim", "size", "dim", "numel", "is_cuda", "is_meta", "requires_grad"}


class DenseWeight(Tensor):
    """Stands for the dense weight, which is built only when its elements are read. `F.linear` needs none of them.

    Being a subclass, it also keeps `nn.TransformerEncoderLayer` from its fast path, which would pass the layer by.
    """

    build: Callable[[], Tensor]
    linear: Callable[..., Tensor] | None

    def __new__(cls, like: Tensor, build: Callable[[], Tensor], linear: Callable[..., Tensor] | None = None) -> Any:
        self = Tensor._make_subclass(cls, like.detach(), like.requires_grad)
        self.build, self.linear = build, linear
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, is_attribute = kwargs or {}, function.__name__ in ("__get__", "__set__")
        name = function.__self__.__name__ if is_attribute else function.__name__
        if function.__name__ == "__set__" or name in ("requires_grad_", "register_hook"):
            raise RuntimeError(READ_ONLY)
        if name in _CHEAP:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if function is torch.nn.functional.linear and len(args) > 1 and getattr(args[1], "linear", None):
            return args[1].linear(args[0], *args[2:], **kwargs)
        with torch.inference_mode(False), torch.set_grad_enabled(torch.is_grad_enabled()):
            built = {id(item): item.build() for item in tree_leaves((args, kwargs)) if isinstance(item, cls)}
        versions = [tensor._version for tensor in built.values()]
        args, kwargs = tree_map_only(cls, lambda item: built[id(item)], (args, kwargs))
        result = function(*args, **kwargs)
        if versions != [tensor._version for tensor in built.values()]:
            raise RuntimeError(READ_ONLY)
        return tree_map_only(Tensor, functools.partial(_read_only_if_a_view, list(built.values())), result)


def _read_only_if_a_view(built: list[Tensor], result: Tensor) -> Tensor:
    if result.layout == torch.strided and any(result.untyped_storage() is own.untyped_storage() for own in built):
        return DenseWeight(result, lambda: result)
    return result
