"""Sends calls to PyTorch where their kernels cannot be compiled or loaded, before anything is written."""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import triton

from .compat.compiler import is_build_failure
from .fallback import UnsupportedError, cause_of
from .plan import Plan

T = TypeVar("T")

_reasons: dict[Any, str] = {}  # by a plan's device and kernels, or by a plain function, so that none is tried again
_works = threading.Event()


def has_loaded_a_kernel() -> bool:
    return _works.is_set()


def loaded(plan: Plan, load: Callable[[Plan], T]) -> tuple[Plan, T]:
    """The plan and what `load` makes of it. If that fails, a plan with the same guards that refuses takes its place."""
    kernels = plan.device, *[step.variant for step in plan.launches]
    if kernels not in _reasons:
        try:
            ready = load(plan)
            if plan.launches:
                _works.set()
            return plan, ready
        except Exception as error:
            if not plan.launches:
                raise
            _note_failure(kernels, error)
    refused = Plan(plan.constants, plan.code, refusal=UnsupportedError(_reasons[kernels]))
    return refused, load(refused)


def refusing_failed_builds(function: Callable[..., T]) -> Callable[..., T]:
    """For an operator that launches its own kernels."""
    is_in_place = function.__name__.endswith("_")

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> T:
        if function not in _reasons:
            try:
                result = function(*args, **kwargs)
            except Exception as error:
                may_have_written = is_in_place and has_loaded_a_kernel()
                if may_have_written or not is_build_failure(error):
                    raise
                _note_failure(function, error)
            else:
                if not _works.is_set():
                    _works.set()
                return result
        raise UnsupportedError(_reasons[function])

    return call


def _note_failure(key: Any, error: Exception) -> None:
    is_first = not _reasons
    _reasons[key] = f"a kernel cannot be built: {cause_of(error)}"
    if is_first:
        warnings.warn(
            f"flag_gems leaves some calls to PyTorch, because {_reasons[key]}. "
            f"It needs a C compiler, and a sound, writable kernel cache at {triton.knobs.cache.dir}.",
            stacklevel=3,
        )
