"""Operators of our own, in the namespace `torch.ops.flag_gems`. They need no context."""

import ctypes
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..registry import BACKEND
from ..runtime.compat import dispatcher
from ..runtime.compat.autograd import direct_apply
from ..runtime.compat.tensors import is_subclass_like
from ..runtime.cpp_executor import LIBRARY, Planned, lock
from ..runtime.device import switched_off
from ..runtime.entries import Entry
from ..runtime.executor import Planner
from ..runtime.fallback import PlannerError, UnsupportedError
from . import counts, state
from .overrides import count_fallback

Kernel = Callable[..., Any]

NAME_OF: dict[str, str] = {}  # the name in reports, for that in a profile
_SILENT = logging.Logger("", logging.INFO)
_stand_ins: dict[Any, tuple[Kernel, Kernel]] = {}  # each operator's `plain` and `fake`


def define(
    schema: str,
    plain: Kernel | None = None,
    *,
    fake: Kernel | None = None,
    planner: Planner | None = None,
    keys: tuple[str, ...] = BACKEND,
    name: str | None = None,
    is_counted: bool = True,
) -> Any:
    """Returns the new operator's overload.

    Args:
        plain: the operator in terms of others. It stands in wherever the planner's kernels cannot run.
        fake: the shape of the result. With it, tracers keep the operator whole, and without it they look into `plain`.
        planner: takes the calls at `keys`, without Python once the C++ executor is built. If there is no `plain`, its
            refusals are raised, and its callers in Python reach it through this operator.
        name: of the row in the registry that it belongs to. Filters, reports and the log of `plain`'s package use it.
        is_counted: false for a step that only prepares for another.
    """
    LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    overload = getattr(torch.ops.flag_gems, schema.partition("(")[0]).default
    general: Any = plain or (planner and planner.run_in_python)
    dispatcher.hide_from_compile(general)
    split = "CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"
    for key in ("CompositeExplicitAutograd",) if fake or planner else split:
        LIBRARY.impl(overload, general, key)
    if fake:
        torch.library.register_fake(overload, fake, lib=LIBRARY)
        _stand_ins[overload] = general, fake
    if planner is None:
        return overload
    counted_as = name if is_counted else None
    if name:
        NAME_OF[overload.name()] = name

    def counter_of(refusal: Exception | None) -> ctypes.c_int64 | None:
        """A refused call passes beneath, to `kernel`, which counts it."""
        return counts.cpp_counter((counted_as, None)) if counted_as and not refusal else None

    (key,), kernel = keys, general
    if plain:
        LIBRARY.impl(overload, kernel := with_fallback(planner.run_in_python, plain, name, is_counted), key)
    else:
        planner.run = overload
    planned = Planned(planner.function, _logger_of(general, counted_as), counter_of, ctypes.c_int64(0))
    with lock:
        entry = Entry(overload, key, lambda _, *args: kernel(*args), state.overrides.switches[name], planned)
        state.overrides.entries.attach_in_cpp(entry)
    return overload


def _logger_of(plain: Kernel, name: str | None) -> logging.Logger:
    return logging.getLogger(plain.__module__.rpartition(".")[0]) if name else _SILENT


def with_fallback(ours: Kernel, plain: Kernel, name: Any, is_counted: bool) -> Kernel:
    """Calls `ours`, or `plain` where that refuses or is excluded."""
    line, logger = f"GEMS {name}".upper(), _logger_of(plain, name)

    def kernel(*arguments: Any) -> Tensor:
        if name not in state.excluded_own and state.can_run_kernels():
            state.is_quick_to_switch()  # which hands the planners to the C++ executor, once that is built
            try:
                result = ours(*arguments)
            except UnsupportedError as reason:
                if is_counted or isinstance(reason, PlannerError):
                    count_fallback(name, reason, state.is_strict())
            else:
                if is_counted:
                    counts.count((name, None))
                    logger.debug(line)
                return result
        return plain(*arguments)

    kernel.__code__ = kernel.__code__.replace(co_name=name)  # which a recorded line shows
    dispatcher.hide_from_compile(kernel)
    return kernel


def differentiable(node: str, no_grad: Any, save: Callable[..., None], backward: Any, inputs: int = 2) -> Kernel:
    """Gives the operator `no_grad` a derivative, for its first `inputs` arguments. `node` names it in autograd's graph.

    A registered derivative puts Python on each call, even without gradients. So only tracers get an operator that has
    one, and plain calls go through an autograd function, which halves their cost. `torch.func` may not call it.
    """
    plain, fake = _stand_ins[no_grad]

    def passed_on(*arguments: Any) -> Tensor:
        return (plain if switched_off() else no_grad)(*arguments)

    schema = dispatcher.schema_of(no_grad).replace("_no_grad(", "(", 1)
    torch.library.register_autograd(
        traced := define(schema, passed_on, fake=fake), backward, setup_context=save, lib=LIBRARY
    )

    def forward(ctx: Any, *arguments: Any) -> Tensor:
        save(ctx, arguments, output := no_grad(*arguments))
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    apply = direct_apply(type(node, (torch.autograd.Function,), methods))

    def call(*arguments: Any) -> Tensor:
        if is_subclass_like(arguments[0]) or switched_off():
            return traced(*arguments)
        if torch.is_grad_enabled():
            for tensor in arguments[:inputs]:
                if tensor is not None and tensor.requires_grad:
                    return apply(*arguments)
        return no_grad(*arguments)

    return call
