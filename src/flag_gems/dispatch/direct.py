"""The operators as users call them by name, as in `flag_gems.gather(...)`."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from .. import ops
from ..registry import SPARSE, Row
from ..runtime import device
from ..runtime.arguments import BLOCK_LAYOUTS
from ..runtime.compat import dispatcher
from ..runtime.compat.tensors import is_subclass_like, is_tracked
from ..runtime.fallback import DecomposeError, UnsupportedError, is_rejection
from . import state

R = TypeVar("R")


class _Route(NamedTuple):
    """How calls with the same types in the same places reach aten."""

    overload: Any  # None if aten has none for them
    positional: list[tuple[int, str, Any]]  # the place, name and default of each of our parameters that it takes so
    keywords: list[tuple[int, str, Any]]
    has_autocast: bool = False

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        given = len(args)
        return (
            [args[place] if place < given else kwargs.get(name, default) for place, name, default in self.positional],
            {name: args[place] if place < given else kwargs[name] for place, name, _ in self.keywords},
        )


def publish(row: Row) -> Callable[..., Any]:
    """Returns the row's function made safe for any tensor, and puts it at `flag_gems.ops.<name>` as upstream has it.

    An operator expects the dispatcher to have dealt with autograd, subclasses, tracers and fallback, so a call goes
    through it with the operator turned on. That is cheap once executor.cpp holds our entries. Until then, and
    where autocast would change their dtypes, plain calls outside a context go straight to the function.
    """
    name, function, implementation = row.name, row.function, row.implementation
    routes: dict[tuple[Any, ...], _Route] = {}
    packet, keywords = getattr(torch.ops.aten, name), _keywords_of(name)
    defaults = {key: parameter.default for key, parameter in inspect.signature(function).parameters.items()}

    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # the compiler then treats it as it does PyTorch's own call
            given = dict(zip(defaults, args, strict=False)) | kwargs
            positional = [given.get(key, default) for key, default in defaults.items() if key not in keywords]
            return packet(*positional, **{key: given[key] for key in keywords if given.get(key) is not None})
        form = (*map(type, args), *kwargs, *map(type, kwargs.values()))
        route = routes.get(form) or _route_of(function, args, kwargs)
        if route.overload:
            routes[form] = route
        would_be_cast = route.has_autocast and torch.is_autocast_enabled(device.device)
        is_quick = route.overload and state.is_quick_to_switch()
        if (would_be_cast or not is_quick) and state.is_closed_but_usable():
            tensors = list(_tensors((*args, *kwargs.values())))
            if _are_plain(tensors, row):
                try:
                    if not (row.skips_autograd and any(map(is_tracked, tensors))):
                        return _noting_writes(implementation(*args, **kwargs), tensors)
                    if route.overload is packet.default:
                        positional, _ = route.arguments(args, kwargs)
                        result = _derivative_of(route.overload)(implementation, *positional)
                        if result is not NotImplemented:
                            return result
                except Exception as error:
                    if not (isinstance(error, UnsupportedError | DecomposeError) or is_rejection(error)):
                        raise
        positional, named = route.arguments(args, kwargs)
        with state.holding(state.chosen_names() | {name}) if state.can_run_kernels() else contextlib.nullcontext():
            return (route.overload or packet)(*positional, **named)

    dispatcher.hide_from_compile(public)
    setattr(ops, name, public)
    return public


def bsr_dense_mm(bsr: Tensor, dense: Tensor, out: Tensor | None = None) -> Tensor:
    """bsr @ dense, with batch dimensions broadcast. It is differentiable, and needs no `use_gems()`."""
    if (bsr.layout, dense.layout) != (torch.sparse_bsr, torch.strided):
        raise RuntimeError(f"bsr_dense_mm(): expected BSR @ dense, but got {bsr.layout} @ {dense.layout}")
    return ops.matmul(bsr, dense, out=out)  # type: ignore[attr-defined]


ops.bsr_dense_mm = bsr_dense_mm  # type: ignore[attr-defined]


def _derivative_of(overload: Any) -> Callable[..., Any]:
    return next(found.function for found in state.overrides.derivatives if found.overload == overload)


def _keywords_of(name: str) -> tuple[str, ...]:
    """The parameters that some overload takes only by name."""
    packet = getattr(torch.ops.aten, name)
    return tuple(
        {key: 0 for overload in packet.overloads() for key in dispatcher.keyword_names(getattr(packet, overload))}
    )


def _route_of(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Route:
    signature, keywords = inspect.signature(function), _keywords_of(function.__name__)
    given = signature.bind(*args, **kwargs).arguments
    places = [(place, name, item.default) for place, (name, item) in enumerate(signature.parameters.items())]
    route = _Route(
        None,
        [parameter for parameter in places if parameter[1] not in keywords],
        [parameter for parameter in places if parameter[1] in keywords and given.get(parameter[1]) is not None],
    )
    overload = dispatcher.overload_for(function.__name__, *route.arguments(args, kwargs))
    has_autocast = overload is not None and dispatcher.has_kernel(overload, f"Autocast{device.device.upper()}")
    return route._replace(overload=overload, has_autocast=has_autocast)


def _noting_writes(result: R, tensors: list[Tensor]) -> R:
    if any(result is tensor for tensor in tensors):  # autograd must learn that it was written
        torch.autograd.graph.increment_version(cast(Tensor, result))
    return result


def _are_plain(tensors: list[Tensor], row: Row) -> bool:
    has_blocks = any(tensor.layout in BLOCK_LAYOUTS and tensor.device.type == device.device for tensor in tensors)
    if dispatcher.is_watched() or (row.keys == SPARSE and not has_blocks):
        return False
    return all(_is_plain(tensor, row) for tensor in tensors)


def _is_plain(tensor: Tensor, row: Row) -> bool:
    if torch.overrides.has_torch_function((tensor,)) or (not row.skips_autograd and is_tracked(tensor)):
        return False
    is_factor = row.keys == SPARSE and tensor.layout in BLOCK_LAYOUTS
    return not is_subclass_like(tensor.values() if is_factor else tensor)


def _tensors(arguments: Iterable[Any]) -> Iterator[Tensor]:
    for argument in arguments:
        if isinstance(argument, Tensor):
            yield argument
        elif isinstance(argument, list | tuple):
            yield from _tensors(argument)
