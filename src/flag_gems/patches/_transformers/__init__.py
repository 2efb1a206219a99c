"""Puts our experts into transformers' own table: as "flag_gems" for good, and for its defaults inside a context."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from ...dispatch import counts
from ...runtime.device import switched_off
from ...runtime.fallback import warn_of_slow_path
from .. import _plain_calls
from . import experts, grouped

NAME, MODULE = "transformers", "transformers.integrations.moe"
OWN, REPLACED = "flag_gems", ("grouped_mm", "batched_mm", "auto")
FIRST_RELEASE, LAST_RELEASE = 7, 27  # of transformers 5


def is_known(release: str) -> bool:
    return release.startswith(tuple([f"5.{minor}." for minor in range(FIRST_RELEASE, LAST_RELEASE + 1)]))


def new_switch() -> Callable[[bool], None]:
    table = getattr(sys.modules[MODULE], "ALL_EXPERTS_FUNCTIONS", None)
    if not (hasattr(table, "register") and "grouped_mm" in table):  # type: ignore[operator]
        return _warn
    for function in _plain_calls.is_on_for_compile, grouped.has_one_kernel, _why_unknown, _is_off:
        torch.compiler.assume_constant_result(function)
    return _Adapter(table).switch


def _warn(on: bool) -> None:
    if on:
        warn_of_slow_path(NAME, sys.modules[NAME].__version__, "its experts are not fused")


class _Adapter:
    """An entry that is set on the table hides the one that is registered with its class."""

    def __init__(self, table: Any) -> None:
        self._table, self._registered, self._is_on = table, type(table)(), False
        self._ours = {key: _implementation(self._registered, key) for key in REPLACED if key in table}
        table.register(OWN, _implementation(self._registered, OWN))

    def switch(self, on: bool) -> None:
        """Somebody else's entry is left alone."""
        for key, ours in self._ours.items() if on != self._is_on else ():
            if on and self._table[key] is self._registered[key]:
                self._table[key] = ours
            elif not on and self._table[key] is ours:
                del self._table[key]
        self._is_on = on


def _implementation(registered: Any, key: str) -> Callable[..., Any]:
    library, stand_in = sys.modules[MODULE], "grouped_mm" if key == OWN else key

    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        theirs = registered[stand_in]
        if not (_plain_calls.is_on(NAME) if key != OWN else not _is_off()):
            return theirs(module, *args, **kwargs)
        x, ids, weights, *_ = list(args) + [kwargs.get(name) for name in experts.PARAMETERS[len(args) :]]
        reason = _why_unknown()
        if key != OWN and theirs is not getattr(library, f"{key}_experts_forward", None):
            reason = f"another implementation has been registered as {key!r}."
        elif len(args) + len(kwargs) != len(experts.PARAMETERS):
            reason = experts.ODD_CALL
        reason = reason or experts.what_is_unusual(module, x, ids, weights)
        projections = None if reason else experts.projections_of(module)
        if projections is None:
            reason = reason or experts.ODD_WEIGHTS
        if not torch.compiler.is_compiling():
            counts.count((NAME, reason and f"{type(module).__name__} was not fused, because {reason}"))
        if reason:
            return theirs(module, *args, **kwargs)
        their_choice = library.get_best_experts_implementation(module, x, ids) if key == "auto" else key
        return experts.mixture(module, x, ids, weights, projections, may_wait=their_choice != "batched_mm")

    return forward


def _is_off() -> bool:
    return switched_off()


def _why_unknown() -> str | None:
    if is_known(release := sys.modules[NAME].__version__):
        return None
    return f"we do not know transformers {release}. Use a release from 5.{FIRST_RELEASE} to 5.{LAST_RELEASE}."
