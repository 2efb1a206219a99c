"""Lets a contributor see the plans of a call, and overrule the rules that choose their kernels."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ..kernels.scatter.strategies import STRATEGIES
from ..kernels.sort.choice import SORTS
from ..runtime import cpp_executor, executor, lowering, tracing
from ..runtime.listing import listing
from . import state
from .contexts import use_gems


def forget_plans() -> int:
    """Returns how many there were."""
    return executor.forget_plans() + cpp_executor.forget_plans()


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Runs the call on our kernels, and describes each plan that it takes: strategy, kernels, grids and guards."""
    listings: list[str] = []
    forget_plans()
    lowering.observers.append(observer := lambda *traced: listings.append(listing(*traced)))
    try:
        with contextlib.nullcontext() if state.is_open() else use_gems():
            function(*args, **kwargs)
    finally:
        lowering.observers.remove(observer)
    return "\n".join(listings) or "The call reached no planner."


@contextlib.contextmanager
def forcing(*, strategy: str | None = None, sort: str | None = None) -> Iterator[None]:
    """Inside it, every call that has such a choice takes this one, or raises ValueError if it cannot."""
    given = {}
    for question, answer, known in ("strategy", strategy, STRATEGIES), ("sort", sort, SORTS):
        if answer is not None:
            if answer not in known:
                raise ValueError(f"{question} must be one of {', '.join(known)}, but is {answer!r}")
            given[question] = answer
    before = tracing.forced_choices
    try:
        tracing.forced_choices = before | given
        forget_plans()
        yield
    finally:
        tracing.forced_choices = before
        forget_plans()
