"""PyTorch's dispatcher and its schemas.

Has run with torch 2.11 and 2.13. A release that lacks one of these names raises AttributeError before anything is
registered, except that `hide_from_compile` and `renew_router` then do nothing.
"""

import ctypes
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch


def overload_named(name: str) -> Any:
    """`name` is as in "gather.out"."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def is_overload(function: object) -> bool:
    return isinstance(function, torch._ops.OpOverload)


def names_of(overload: Any) -> tuple[str, str]:
    return overload._schema.name, overload._schema.overload_name


@functools.cache
def keyword_names(overload: Any) -> tuple[str, ...]:
    """Those of its last parameters, which cannot be given by position."""
    return tuple([parameter.name for parameter in overload._schema.arguments if parameter.kwarg_only])


def schema_of(overload: Any) -> str:
    """Without its namespace."""
    return str(overload._schema).partition("::")[2]


def parameter_names(overload: Any) -> list[str]:
    return [parameter.name for parameter in overload._schema.arguments]


def out_names(overload: Any) -> list[str]:
    return [parameter.name for parameter in overload._schema.arguments if parameter.is_out]


def in_schema_order(overload: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """An argument for each parameter."""
    rest = overload._schema.arguments[len(args) :]
    return (*args, *[kwargs.get(parameter.name, parameter.default_value) for parameter in rest])


def split_keywords(overload: Any, arguments: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """The reverse of `in_schema_order`."""
    names = keyword_names(overload)
    first = len(arguments) - len(names)
    return arguments[:first], dict(zip(names, arguments[first:], strict=True))


def call_in_schema_order(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    args, kwargs = split_keywords(function, arguments) if is_overload(function) else (arguments, {})
    return function(*args, **kwargs)


def overload_for(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The overload that `torch.ops.aten.<name>` would call, or None if it would refuse the arguments."""
    try:
        return overload_named(f"{name}.{torch._C._jit_resolve_packet(f'aten::{name}', *args, **kwargs)}")
    except RuntimeError:
        return None


def key_number(key: str) -> int:
    return torch._C._dispatch_key_parse(key).value


def keyset_of(bits: int) -> Any:
    return torch._C.DispatchKeySet.from_raw_repr(bits)


def has_kernel(overload: Any, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), torch._C._dispatch_key_parse(key))


def current_kernel(overload: Any, key: str) -> Any:
    """None if it has none. A kernel outlives its registration while this is held."""
    try:
        return torch.library.get_kernel(overload, torch._C._dispatch_key_parse(key))
    except RuntimeError:
        return None


def origin_of(overload: Any, key: str) -> str:
    """Where the current kernel was registered."""
    return repr(current_kernel(overload, key))


def was_removed(error: RuntimeError) -> bool:
    """Whether this came of calling a `current_kernel` whose registration has ended."""
    return "SafeKernelFunction has been invalidated" in str(error)


def renew_router(overload: Any, key: str) -> None:
    """Registers anew the override that torch 2.13 has for some operators, which holds the kernel beneath it."""
    routers: Any = sys.modules.get("torch._native.registry")
    place = overload.name().removeprefix("aten::"), key
    if place in getattr(routers, "_aten_override_libs", ()):
        routers._cleanup_and_reregister_graph(*place, routers._graphs[place], filter_state=routers._filter_state)


@functools.cache
def keys_below_autograd(overload: Any) -> list[str]:
    """Those at which a call can stop, read from PyTorch's table because releases add and remove them."""
    lines = iter(torch._C._dispatch_dump_table(overload.name()).splitlines())
    next(line for line in lines if line.startswith("BackendSelect:"))
    between = itertools.takewhile(lambda line: not line.startswith("Autograd"), lines)
    return [line.partition(":")[0] for line in between if ": fallthrough " not in line]


def is_autograd_excluded() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality)


def is_python_dispatcher_on() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PythonDispatcher)


def is_watched() -> bool:
    """Whether a tracer, a function mode or a transform expects to see this thread's calls."""
    return (
        torch.jit.is_tracing()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
    )


def is_intercepted() -> bool:
    """Whether a dispatch mode or a transform of `torch.func` lies between a call and its kernel."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._are_functorch_transforms_active()


def below_autograd() -> Any:
    return torch._C._AutoDispatchBelowAutograd()


def lasting_library(namespace: str) -> torch.library.Library:
    """Its operators outlive the exit handlers, in which others are removed, since a call may come later."""
    library = torch.library.Library(namespace, "FRAGMENT")
    for reference in weakref.getweakrefs(library):
        reference.__callback__.atexit = False
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    return library


def unregister(library: torch.library.Library, overload: Any) -> None:
    # The Python dispatcher, which traces symbolic shapes, remembers where it found each kernel. A route to a missing
    # autograd kernel drops gradients with only a warning. So these go first, in case of an interrupt.
    overload._dispatch_cache.clear()
    library._destroy()


def is_only_thread() -> bool:
    """Unlike `threading`, this also counts threads that Python did not start, while they are inside it."""
    return len(sys._current_frames()) == 1


def outside_compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """A graph ends where it calls the result. Unlike `torch.compiler.disable`, this does not import Dynamo yet."""
    return torch._disable_dynamo(function)


def hide_from_compile(function: Callable[..., Any]) -> None:
    """Keeps torch.compile out of the function and all that it calls. Unlike its decorator, this costs nothing."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
