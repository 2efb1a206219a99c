"""Which operators are on, and the choice that each makes between our function and PyTorch."""

import ctypes
import dataclasses
import functools
import logging
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

from ..registry import OWN_NAMES, REGISTRY, Row
from ..runtime.arguments import COMPRESSED_LAYOUTS
from ..runtime.compat import dispatcher
from ..runtime.compat.tensors import is_tracked
from ..runtime.cpp_executor import Planned, lock
from ..runtime.entries import IN_PYTHON, OFF, ON, Entries, Entry
from ..runtime.fallback import DecomposeError, PlannerError, UnsupportedError, is_rejection, reason_of
from . import counts
from .composites import entries_around_autograd
from .holds import Names

NAMES = tuple(dict.fromkeys(row.name for row in REGISTRY if row.function))
SWITCHED = (*NAMES, *sorted(OWN_NAMES), None)  # None is for the operators of our own that no filter names
# Python's entries outlive their context, since registering them takes as long as passing this many calls on.
MOST_IDLE_CALLS = 300


class FallbackError(RuntimeError):
    """A call would have gone to PyTorch's kernel inside `use_gems(strict=True)`."""


def count_fallback(name: str, reason: UnsupportedError, strict: bool) -> None:
    if strict and isinstance(reason, PlannerError) and reason.__cause__:
        raise reason.__cause__
    if strict:
        message = f"{name} would run on PyTorch's kernel, which strict=True forbids. Reason: {reason}"
        raise FallbackError(message) from None
    counts.count((name, str(reason)))


class Derivative(NamedTuple):
    """Takes an overload's calls that autograd tracks, while `name` is on."""

    name: str
    overload: Any
    key: str
    # Takes what computes the result without autograd, and the arguments. NotImplemented leaves the call to PyTorch's.
    function: Callable[..., Any]
    has_saved: bool = False  # whether PyTorch's own node has been made by then
    layouts: tuple[Any, ...] = COMPRESSED_LAYOUTS  # if given, a call needs a tensor of one of these


@functools.lru_cache
def _settings_for(names: Names, excluded: Names, strict: bool, in_python: bool) -> tuple[Names, array]:
    """The operators of aten among `names`, and the value of each switch. The last says whether a call may fall back."""
    on, setting = names.union(OWN_NAMES, [None]) - excluded, IN_PYTHON if in_python else ON
    return names.intersection(NAMES), array("q", [*[setting if name in on else OFF for name in SWITCHED], not strict])


class Overrides:
    """Process-wide, since a backward pass runs on autograd's own threads. The caller holds the lock to switch."""

    def __init__(self, is_strict: Callable[[], bool], is_on: Callable[[str, bool], bool]) -> None:
        self.entries = Entries(self._note_idle_call)
        self.registered: Names = frozenset()
        self.derivatives: list[Derivative] = []
        self._is_strict, self._is_on = is_strict, is_on
        self._on: Names | None = frozenset()  # None if a change was interrupted
        self._settings = array("q", _settings_for(frozenset(), frozenset(), False, False)[1])  # one copy sets them all
        *switches, self._is_lenient = [
            ctypes.c_int64.from_buffer(self._settings, place * self._settings.itemsize)
            for place in range(len(self._settings))
        ]
        self.switches = dict(zip(SWITCHED, switches, strict=True))
        self._idle_calls = 0
        self._entries_of = functools.cache(self._new_entries)

    def switch(self, names: Names, excluded: Names, strict: bool, in_python: bool) -> None:
        """Turns on these operators, and those of our own that are not `excluded`, and turns off the rest.

        With `strict`, `is_strict` is asked at each fallback.
        """
        names, settings = _settings_for(names, excluded, strict, in_python)
        before, self._on = self._on, None
        if before is None:
            self.registered = frozenset()
        if not (names is self.registered or names <= self.registered):
            missing = names - self.registered
            self.entries.attach([entry for name in NAMES if name in missing for entry in self._entries_of(name)])
            self.registered = names if self.registered <= names else self.registered | names
        self._settings[:] = settings
        self._on, self._idle_calls = names, 0

    def stand_aside(self) -> None:
        """Removes Python's entries while all are off, since they slow down PyTorch's own calls."""
        with lock:
            # Removing a kernel that another thread is inside trips an internal assert of PyTorch's.
            if not (self._on is None or self._on or self.entries.executor) and dispatcher.is_only_thread():
                self._on = None
                self.entries.detach_all()
                self.registered = self._on = frozenset()

    def _note_idle_call(self, entry: Entry) -> None:
        self._idle_calls += 1
        if self._idle_calls % MOST_IDLE_CALLS == 0 and self.entries.survives_removal(entry):
            self.stand_aside()

    def _new_entries(self, name: str) -> list[Entry]:
        own = [
            entry
            for row in REGISTRY
            if row.name == name
            for overload in map(dispatcher.overload_named, row.overloads)
            for entry in (self._repair if row.is_repair else self._override)(row, overload)
        ]
        entries = {(entry.overload, entry.key): entry for entry in own}
        for derivative in (derivative for derivative in self.derivatives if derivative.name == name):
            place = derivative.overload, derivative.key
            passing = Entry(*place, lambda *_, **__: NotImplemented, self.switches[name], None, derivative.layouts)
            entries[place] = self._with_derivative(entries.get(place, passing), derivative)
        return list(entries.values())

    def _with_derivative(self, entry: Any, derivative: Derivative) -> Entry:
        def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            result = NotImplemented
            if any(map(is_tracked, args)) and self._is_on(derivative.name, derivative.has_saved):
                result = derivative.function(derivative.overload, *args, **kwargs)
            return entry.kernel(keyset, *args, **kwargs) if result is NotImplemented else result

        return dataclasses.replace(entry, kernel=kernel, has_derivative=True)

    def _repair(self, row: Row, overload: Any) -> list[Entry]:
        def repair(_keyset: Any, *args: Any, **kwargs: Any) -> Any:
            return row.function(*args, **kwargs)

        return [Entry(overload, key, repair, self.switches[row.name], None, row.layouts) for key in row.keys]

    def _override(self, row: Row, overload: Any) -> list[Entry]:
        function, name = row.implementation, row.name

        def override(_keyset: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                result = function(*args, **kwargs)
            except DecomposeError:
                return NotImplemented
            except UnsupportedError as reason:
                count_fallback(name, reason, self._is_strict())
                return NotImplemented
            except Exception as error:
                if not is_rejection(error) or self._is_strict():
                    raise
                counts.count((name, reason_of(error)))
                return NotImplemented
            counts.count((name, None))
            return result

        def counter_of(refusal: Exception | None) -> ctypes.c_int64 | None:
            if isinstance(refusal, DecomposeError):  # its parts are counted
                return None
            return counts.cpp_counter((name, reason_of(refusal) if refusal else None))

        logger = logging.getLogger(row.function.__module__)
        planned = Planned(function, logger, counter_of, self._is_lenient) if row.is_planned else None
        own = [Entry(overload, key, override, self.switches[name], planned, row.layouts) for key in row.keys]
        return entries_around_autograd(overload) + own if row.skips_autograd else own
