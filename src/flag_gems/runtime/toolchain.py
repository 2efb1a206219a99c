"""Sends a plan's calls to native where its kernels cannot be compiled or loaded, before anything is written."""

import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import triton

from .fallback import UnsupportedError
from .plan import Plan

T = TypeVar("T")

LONGEST_CAUSE = 120

_reasons: dict[Any, str] = {}  # by a plan's device and kernels, so that no other class of sizes tries them again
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
            is_first, cause = not _reasons, " ".join(str(error).split())[:LONGEST_CAUSE]
            _reasons[kernels] = f"a kernel cannot be built: {type(error).__name__}: {cause}"
            if is_first:
                warnings.warn(
                    f"flag_gems leaves some calls to native, because {_reasons[kernels]}. "
                    f"It needs a C compiler, and a sound, writable kernel cache at {triton.knobs.cache.dir}.",
                    stacklevel=2,
                )
    refused = Plan(plan.constants, plan.code, refusal=UnsupportedError(_reasons[kernels]))
    return refused, load(refused)
