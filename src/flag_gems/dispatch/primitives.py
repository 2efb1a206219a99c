"""Operators of our own, which tracers see. They need no context, and plain PyTorch stands in where no kernel runs."""

import ctypes
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..registry import BACKEND
from ..runtime.compat import dispatcher
from ..runtime.compat.tensors import is_subclass_like
from ..runtime.device import switched_off
from ..runtime.fallback import UnsupportedError
from ..runtime.native import Planned
from . import contexts, counts
from .overrides import count_fallback

LIBRARY = torch.library.Library("flag_gems", "FRAGMENT")

Kernel = Callable[..., Tensor]


def can_plan() -> bool:
    if not contexts.can_run_kernels():
        return False
    contexts.is_quick_to_switch()  # which hands the planners to executor.cpp, once that is built
    return True


def _counted(name: str, logger: logging.Logger, planner: Kernel, plain: Kernel) -> Kernel:
    line = f"GEMS {name.upper()}"

    def kernel(*arguments: Any) -> Tensor:
        if can_plan():
            try:
                result = planner(*arguments)
            except UnsupportedError as reason:
                count_fallback(name, reason, contexts.is_strict())
            else:
                counts.count((name, None))
                logger.debug(line)
                return result
        return plain(*arguments)

    kernel.__code__ = kernel.__code__.replace(co_name=name)  # which a recorded line shows
    return kernel


def define(name: str, parameters: str, fake: Kernel, ours: Kernel, plain: Kernel) -> Any:
    dispatcher.hide_from_compile(ours)
    LIBRARY.define(f"{name}({parameters}) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
    LIBRARY.impl(name, plain, "CompositeExplicitAutograd")
    LIBRARY.impl(name, ours, *BACKEND)
    torch.library.register_fake(f"flag_gems::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.flag_gems, name).default


class Primitive(NamedTuple):
    """Two operators that compute the same. A derivative puts Python on each call, even without gradients."""

    traced: Any  # `differentiable` gives it one
    no_grad: Any  # executor.cpp runs it without Python


def primitive(
    name: str, parameters: str, fake: Kernel, planner: Kernel, plain: Kernel, counted_as: str, logger: logging.Logger
) -> Primitive:
    """Reports and logs know the calls of both by `counted_as`."""

    def counter_of(refusal: Exception | None) -> ctypes.c_int64 | None:
        return None if refusal else counts.native_counter((counted_as, None))  # Python counts the others

    ours = _counted(counted_as, logger, planner, plain)
    no_grad = define(f"_{name}_no_grad", parameters, fake, ours, plain)
    contexts.add_primitive(no_grad, ours, Planned(planner, logger, counter_of, ctypes.c_int64(0)))

    def passed_on(*arguments: Any) -> Tensor:
        return (plain if switched_off() else no_grad)(*arguments)

    return Primitive(define(f"_{name}", parameters, fake, passed_on, plain), no_grad)


def differentiable(node: str, operator: Primitive, save: Callable[..., None], backward: Any, inputs: int = 2) -> Kernel:
    """Tracers get an operator that has the derivative. Plain calls spare the host that, which halves their cost.

    Only the first `inputs` arguments have a gradient. `node` names the call in autograd's graph.
    """
    torch.library.register_autograd(operator.traced, backward, setup_context=save, lib=LIBRARY)

    def forward(ctx: Any, *arguments: Any) -> Tensor:
        save(ctx, arguments, output := operator.no_grad(*arguments))
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(node, (torch.autograd.Function,), methods)

    def call(*arguments: Any) -> Tensor:
        if is_subclass_like(arguments[0]) or switched_off():
            return operator.traced(*arguments)
        if torch.is_grad_enabled():
            for tensor in arguments[:inputs]:
                if tensor is not None and tensor.requires_grad:
                    return function.apply(*arguments)
        return operator.no_grad(*arguments)

    return call
