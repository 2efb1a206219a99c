"""Sends a method's calls elsewhere for a while, without touching its class."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from ..runtime.compat.dispatcher import hide_from_compile


def _relay(*args: Any, flag_gems_target: Any) -> Any:
    return flag_gems_target(*args)


hide_from_compile(_relay)


class Redirection:
    """Give `function` the second of `codes`, and its calls go to `target`. It may have no closure, and no keywords.

    `setattr` would empty Python's attribute caches for every subclass, which costs a small step tens of microseconds.
    """

    def __init__(self, function: Any, target: Callable[..., Any]) -> None:
        self.function, self.codes = function, (function.__code__, _relay.__code__)
        self.original = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
        function.__kwdefaults__ = {"flag_gems_target": target}
