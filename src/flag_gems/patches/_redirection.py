"""Sends a function's calls elsewhere for a while, without touching its class or the modules that have imported it."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from ..runtime.compat.dispatcher import hide_from_compile


class Redirection:
    """While it is on, `target` gets every argument by position. The function may have no closure, and no `*`.

    `setattr` would empty Python's attribute caches for every subclass, which costs a small step tens of microseconds.
    """

    def __init__(self, function: Any, target: Callable[..., Any], is_traced: bool = False) -> None:
        code, name = function.__code__, "_flag_gems_" + function.__qualname__.replace(".", "_")
        self.function, self.original = function, FunctionType(code, function.__globals__, None, function.__defaults__)
        functools.update_wrapper(self.original, function)
        del self.original.__wrapped__  # type: ignore[attr-defined]
        # The relay keeps the parameters, which Dynamo remembers for each function.
        parameters, scope = ", ".join(code.co_varnames[: code.co_argcount]), dict[str, Any]()
        source = f"def {code.co_name}({parameters}): return {name}({parameters})"
        exec(compile(source, f"<flag_gems: {function.__qualname__}>", "exec"), scope)
        function.__globals__[name], self._codes = target, (code, scope[code.co_name].__code__)
        if is_traced:
            function.__wrapped__ = self.original  # whose source TorchScript then reads
        else:
            hide_from_compile(scope[code.co_name])

    def switch(self, on: bool) -> None:
        self.function.__code__ = self._codes[on]


def can_redirect(function: Any) -> bool:
    """Somebody else's wrapper has a closure."""
    return getattr(function, "__closure__", ()) is None
