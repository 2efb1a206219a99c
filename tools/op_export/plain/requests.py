"""What a planner can ask for."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from flag_gems.runtime import torch_device_fn
from flag_gems.runtime.compat.compiler import ANY_INT32, ANY_INT64, parameters_of
from flag_gems.runtime.operand import Operand, Pointer, contiguous_strides
from flag_gems.runtime.plan import Int64
from flag_gems.runtime.scalars import Number, bits_as
from flag_gems.runtime.tracing import INT32_LIMIT, leaves_of

from .facts import Buffer
from .planner import operand_of, with_tensors

_operator = ContextVar("operator", default="flag_gems")


def name_operator(name: str) -> None:
    """For the messages of device-side asserts."""
    _operator.set(name.removesuffix("_"))


def new(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, strides: Sequence[int] | None = None
) -> Operand:
    tensor = torch.empty_strided(tuple(shape), strides or contiguous_strides(shape), dtype=dtype, device=device)
    return operand_of(Buffer(tensor))


def workspace(elements: int, dtype: torch.dtype, device: torch.device) -> Pointer:
    return new((elements,), dtype, device).pointer


def invoke(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*with_tensors(args), **{name: with_tensors(item) for name, item in kwargs.items()})


def resize_to_count(vector: Operand, count: Operand) -> None:
    with_tensors(vector).resize_(with_tensors(count).item())


def scalar_bits(value: Number, dtype: torch.dtype) -> Int64:
    return Int64(bits_as(value, dtype))


def launch(kernel: Any, programs: int, /, *, max_offset: int, num_warps: int = 4, **given: Any) -> None:
    """`max_offset`, the largest offset that the kernel computes, decides between 32-bit and 64-bit integers."""
    given["OPERATOR"], grid = _operator.get(), (programs, 1, 1)
    arguments = [(_at_start(given[name]), is_constexpr) for name, is_constexpr in parameters_of(kernel).items()]
    leaves = list(leaves_of([item for item, is_constexpr in arguments if not is_constexpr]))
    is_wide = max(max_offset, *[leaf for leaf in leaves if isinstance(leaf, int)]) >= INT32_LIMIT

    def each(item: Any, integer: int | None) -> Any:
        """With `integer`, that in place of every value."""
        if type(item) is tuple:
            return tuple([each(member, integer) for member in item])
        if isinstance(item, Int64):
            return ANY_INT64 if integer else item.value
        return integer if integer and isinstance(item, int) else item

    examples = [item if fixed else each(item, ANY_INT64 if is_wide else ANY_INT32) for item, fixed in arguments]
    with torch_device_fn.device(next(leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor))):
        # `debug` keeps the asserts. Triton's interpreter compiles nothing.
        kernel = kernel.warmup(*examples, grid=grid, num_warps=num_warps, debug=True, sanitize_overflow=False) or kernel
        kernel[grid](*[each(item, None) for item, _ in arguments])


def _at_start(item: Any) -> Any:
    """A pointer becomes a tensor that starts there."""
    if type(item) is tuple:
        return tuple(map(_at_start, item))
    if not isinstance(item, Pointer):
        return item
    tensor = item.buffer.tensor  # type: ignore[attr-defined]
    storage, start = tensor.untyped_storage(), tensor.storage_offset() * tensor.itemsize + item.offset
    length = int(start < storage.nbytes())
    return tensor.new_empty(0, dtype=item.dtype).set_(storage, start // item.dtype.itemsize, (length,))
