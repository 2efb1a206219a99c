"""Runs kernels in Triton's interpreter, repaired where it disagrees with a GPU.

The repairs hold only while one of our kernels runs, so other Triton code sees no change. They have run with Triton
3.6, 3.7 and 3.9. A release that lacks one of the repaired names raises AttributeError.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle, interpreter_builder

from ..plan import Int64, TmaOperand, Variant, is_group, regrouped

# The interpreter keeps the running program's id in a global.
_one_at_a_time = threading.RLock()
_patch_language, _patch_tensor_methods = interpreter._patch_lang, interpreter._patch_lang_tensor
_convert = interpreter._implicit_cvt
_launch, _reduce_or_scan = InterpretedFunction.run, interpreter.ReduceScanOpInterface.apply


class OutOfBoundsError(IndexError, RuntimeError):
    """Stands for a device-side assert. PyTorch's CPU kernels raise now one of these types, now the other."""


def repair_kernels_of(package: str) -> None:
    """Wherever one of them is launched as `kernel[grid](...)`."""
    earlier = InterpretedFunction.run

    def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_ours = kernel.fn.__module__.partition(".")[0] == package
        return (_launch_repaired if is_ours else earlier)(kernel, *args, **kwargs)

    InterpretedFunction.run = run


def interpret(variant: Variant, programs: int, _extra_smem: int, *values: Any) -> None:
    with np.errstate(over="ignore"):
        arguments = _argument(values, variant.kinds, tl.int64 if variant.wide else tl.int32)
    _launch_repaired(variant.kernel, *arguments, grid=(programs,), warmup=False)


def _launch_repaired(kernel: Any, /, *args: Any, **kwargs: Any) -> None:
    with _one_at_a_time, _repairs(), np.errstate(all="ignore"):
        try:
            _launch(kernel, *args, **kwargs)
        except InterpreterError as error:
            cause: BaseException = error
            while cause.__cause__ is not None:
                cause = cause.__cause__
            if isinstance(cause, OutOfBoundsError):
                raise cause from None
            raise


def _argument(value: Any, kind: Any, integer: tl.dtype) -> Any:
    if is_group(kind):
        return regrouped(kind, [_argument(*member, integer) for member in zip(value, kind, strict=True)])
    if kind is float:
        return tl.tensor(TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
    if kind is int or kind is Int64:
        dtype = integer if kind is int else tl.int64
        return tl.tensor(TensorHandle(np.array([value], dtype.name), dtype), dtype)
    if isinstance(kind, torch.dtype):
        pointer = tl.pointer_type(tl.int1 if kind == torch.bool else getattr(tl, str(kind).removeprefix("torch.")))
        return tl.tensor(TensorHandle(np.array([value], np.uint64), pointer), pointer)
    return _convert(value) if type(kind) is TmaOperand else value


def _repairs() -> ExitStack:
    stack = ExitStack()
    options = dataclasses.replace(interpreter_builder.options, debug=True, sanitize_overflow=False)
    stack.enter_context(mock.patch.dict(vars(interpreter_builder), _builder_methods(), options=options))
    stack.enter_context(mock.patch.object(interpreter.ReduceScanOpInterface, "apply", _reduce_or_scan_widely))
    patchers: Any = {"_patch_lang": functools.partial(_patch_once, {}), "_patch_lang_tensor": _patch_tensor_with_index}
    stack.enter_context(mock.patch.multiple(interpreter, **patchers, _implicit_cvt=_convert_or_unwrap))
    return stack


@functools.cache
def _builder_methods() -> dict[str, Any]:
    computing: dict[str, Any] = {"binary_op": _binary, "create_maximumf": _maximum, "create_minimumf": _minimum}
    for name in "unary_op", "create_fma", "create_clampf":
        computing[name] = functools.partial(getattr(InterpreterBuilder, name), interpreter_builder)
    return {name: _in_float32(method) for name, method in computing.items()} | {
        "cast_impl": _cast,
        "create_assert": _assert,
        "create_atomic_rmw": _atomic,
        "create_dot": _dot,
        "get_bf16": lambda value: _cast(interpreter_builder.get_fp32(value), tl.bfloat16),
    }


def _in_float32(method: Callable[..., TensorHandle]) -> Callable[..., TensorHandle]:
    """The interpreter computes on the bits of bf16, as if they were integers."""

    def repaired(*operands: Any) -> TensorHandle:
        if not operands[0].dtype.scalar.is_bf16():
            return method(*operands)
        result = method(*[_cast(item, tl.float32) if type(item) is TensorHandle else item for item in operands])
        return result if result.dtype == tl.int1 else _cast(result, tl.bfloat16)

    return repaired


def _reduce_or_scan_widely(self: Any, operands: Any) -> Any:
    if isinstance(operands, tuple) or not operands.dtype.is_bf16():
        return _reduce_or_scan(self, operands)
    return _reduce_or_scan(self, operands.to(tl.float32)).to(tl.bfloat16)


def _patch_once(scopes: dict[frozenset[Any], Any], function: Any) -> Any:
    """The interpreter patches the language anew whenever a kernel calls a function, which takes half of its time."""
    if (languages := _languages_of(function)) not in scopes:
        scopes[languages] = _patch_language(function)
    return scopes[languages]


@functools.cache
def _languages_of(function: Any) -> frozenset[Any]:
    return frozenset([value for value in function.__globals__.values() if value is tl or value is tl.core])


def _patch_tensor_with_index(tensor: Any, scope: Any) -> None:
    """NumPy 2.4 refuses int() of a one-element array, which Triton 3.6 needs for a loop's bound."""
    _patch_tensor_methods(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _convert_or_unwrap(argument: Any) -> Any:
    """The interpreter leaves a tuple's constexpr wrapped, and its sum with a tensor would be no tensor."""
    return argument.value if type(argument) is tl.constexpr else _convert(argument)


def _assert(condition: TensorHandle, message: str) -> None:
    if not condition.data.all():
        raise OutOfBoundsError(message)


def _binary(left: TensorHandle, right: TensorHandle, operation: Any) -> TensorHandle:
    """The interpreter gives a comparison its operands' type, which makes a broadcast of it no valid mask."""
    result = InterpreterBuilder.binary_op(interpreter_builder, left, right, operation)
    return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def _widen_bfloat16(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _round_to_bfloat16(values: np.ndarray) -> np.ndarray:
    bits = values.view(np.uint32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(values), 0x7FFF, nearest_even).astype(np.uint16)


def _cast(source: TensorHandle, to: Any) -> TensorHandle:
    """The interpreter truncates to bf16, and mishandles its subnormals."""
    if source.dtype.scalar == tl.bfloat16:
        source = TensorHandle(_widen_bfloat16(source.data), tl.float32)
    if to.scalar == tl.bfloat16:
        return TensorHandle(_round_to_bfloat16(source.data.astype(np.float32)), tl.bfloat16)
    return InterpreterBuilder.cast_impl(interpreter_builder, source, to)


def _maximum(left: TensorHandle, right: TensorHandle) -> TensorHandle:
    """NumPy's result for 0.0 and -0.0 depends on their order."""
    a, b = left.data, right.data
    return TensorHandle(np.where((a == 0) & (b == 0), a + b, np.maximum(a, b)), left.dtype.scalar)


def _minimum(left: TensorHandle, right: TensorHandle) -> TensorHandle:
    negated = _maximum(*[TensorHandle(-side.data, side.dtype) for side in (left, right)])
    return TensorHandle(-negated.data, negated.dtype)


def _dot(left: TensorHandle, right: TensorHandle, total: TensorHandle, *precision: Any) -> TensorHandle:
    """The interpreter multiplies the bits of bf16."""
    left, right = _cast(left, total.dtype), _cast(right, total.dtype)
    return InterpreterBuilder.create_dot(interpreter_builder, left, right, total, *precision)


def _atomic(operation: Any, pointers: TensorHandle, values: TensorHandle, mask: TensorHandle, *order: Any) -> Any:
    """The interpreter cannot add bf16 atomically, and reads past an operand that is broadcast from one element."""
    pointers, values, mask = (TensorHandle(item.data.copy(), item.dtype) for item in (pointers, values, mask))
    dtype = values.dtype.scalar
    if dtype != tl.bfloat16:
        return InterpreterBuilder.create_atomic_rmw(interpreter_builder, operation, pointers, values, mask, *order)
    lanes, olds = np.flatnonzero(mask.data), np.zeros(values.data.shape, values.data.dtype)
    addresses, addends = pointers.data.flat[lanes], _cast(values, tl.float32).data.flat[lanes]
    while addresses.size:  # each round serves the first of the lanes that wait at an address
        distinct, first = np.unique(addresses, return_index=True)
        everywhere, blank = np.ones(distinct.shape, bool), np.zeros(distinct.shape, values.data.dtype)
        old = TensorHandle(interpreter._interpreter.load(distinct, everywhere, blank, blank.dtype), dtype)
        total = TensorHandle(_cast(old, tl.float32).data + addends[first], tl.float32)
        interpreter._interpreter.store(distinct, _cast(total, dtype).data, everywhere)
        olds.flat[lanes[first]] = old.data
        lanes, addresses, addends = (np.delete(items, first) for items in (lanes, addresses, addends))
    return TensorHandle(olds, dtype)
