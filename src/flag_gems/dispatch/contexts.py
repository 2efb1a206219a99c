"""`use_gems`, `enable` and their friends: who wants which operators, and for how long."""

import functools
import itertools
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ContextDecorator, contextmanager
from typing import Any

from ..registry import NAMES, REGISTRY
from ..runtime import device, native
from ..runtime.build import POLL_SECONDS
from ..runtime.compat import dispatcher
from .adapters import Adapters
from .filters import KNOWN, Filter, read_filter, select
from .guarded_exit import GuardedExit, end_with
from .holds import Hold, Names
from .overrides import Derivative, Overrides
from .recording import Recording, record_to
from .reports import Report, Tally

LogPath = str | os.PathLike[str] | None


class use_gems(ContextDecorator):  # noqa: N801 (upstream's name)
    """Runs our kernels in place of PyTorch's, in every thread, while the block or the decorated function runs.

    Args:
        exclude: names of functions to leave native, or the path of a YAML file that lists them.
        include: likewise, the only functions to replace. If it is not empty, `exclude` is ignored.
        record: write each operator's log line to `path`.
        once: record only the first line of each operator.
        path: the file for `record`, by default ~/.flaggems/oplist.log.
        strict: raise FallbackError instead of running a native kernel for a form that we don't cover.
        unused: the earlier name of `exclude`.
    """

    def __init__(
        self,
        exclude: Filter = None,
        include: Filter = None,
        record: bool = False,
        once: bool = False,
        path: LogPath = None,
        *,
        strict: bool = False,
        unused: Filter = None,
    ) -> None:
        if exclude is not None and unused is not None:
            raise TypeError("use_gems() takes `exclude` or its earlier name `unused`, not both")
        self._names = select(include, unused if exclude is None else exclude)
        self._strict = strict
        self._recording = Recording(path, once) if record else None
        self._tally = Tally()

    def __enter__(self) -> "use_gems":
        opening = _Opening(self, is_enabling=False)
        opening.guard = end_with(self, lambda *_: _close(opening))
        _open(opening)
        return self

    @GuardedExit
    def __exit__(self, *exception: object) -> None:
        with _lock:
            own = [opening for opening in _openings if opening.context is self]
            if own := [opening for opening in own if opening.thread == threading.get_ident()] or own:
                _close(own[-1])

    def report(self) -> Report:
        """For each operator that was called while this context was open: who ran the calls, and why not we."""
        with _lock:
            return self._tally.report()


def enable(
    lib: object = None,
    unused: Filter = None,
    registrar: object = None,
    record: bool = False,
    once: bool = False,
    path: LogPath = None,
) -> None:
    """Replaces all operators but `unused` until `disable()`. Upstream's `lib` and `registrar` have no effect."""
    _replace_enabled(use_gems(exclude=unused, record=record, once=once, path=path))


def only_enable(
    lib: object = None,
    include: Filter = None,
    registrar: object = None,
    record: bool = False,
    once: bool = False,
    path: LogPath = None,
) -> None:
    """As `enable`, for the operators in `include` alone."""
    names = read_filter(include, "include")
    if not names:
        warnings.warn("only_enable() was given no operators, so it enables none.", stacklevel=2)
    _replace_enabled(use_gems(exclude=NAMES, include=names & KNOWN, record=record, once=once, path=path))


def disable() -> None:
    """Undoes `enable` or `only_enable`. Open `use_gems` contexts stay in force."""
    _replace_enabled(None)


def report() -> Report:
    """As `use_gems.report`, for the calls since `enable` turned the operators on. `disable` ends the count.

    Inside a context with no `enable` in force, it is that context's report.
    """
    with _lock:
        if _openings and not any(opening.is_enabling for opening in _openings):
            return _openings[-1].context.report()
        return _enabled_tally.report()


def setup_flaggems_logging(path: LogPath = None, record: bool = True, once: bool = False) -> None:
    """Records log lines from now on, those of calls by name too. A later call replaces the file."""
    if record:
        with _lock:
            recording = Recording(path, once)
            recording.new_handler().close()  # so that a bad path changes nothing
            _standing_recordings.clear()
            _apply()
            _standing_recordings.append(recording)
            _apply()


def all_registered_ops() -> list[str]:
    """The names of the functions in force, or of all of them while nothing is enabled."""
    with _lock:
        in_force = _wanted_by_contexts if _openings else NAMES
    return [name for name in NAMES if name in in_force]


def all_registered_keys() -> list[str]:
    """The aten overloads of `all_registered_ops()`, without "aten::"."""
    names = all_registered_ops()
    return [row.overload for row in REGISTRY if row.function.__name__ in names]


def is_open() -> bool:
    """Whether any context, or `enable`, is in force."""
    return bool(_openings)


def is_registered() -> bool:
    """Whether native calls pass through our dispatcher entries, which can outlive the last context."""
    return bool(_overrides.registered)


def is_closed_but_usable() -> bool:
    """Whether kernels may run, with no context to count them. A recomputation gets its forward's answer."""
    is_inside = chosen_names() if _holds else _openings
    return not (is_inside or device.switched_off() or device.why_unavailable())


def is_quick_to_switch() -> bool:
    """Whether turning an operator on takes microseconds, or is not going to happen."""
    entries = _overrides.entries
    return bool(entries.executor or device.switched_off() or device.why_unavailable()) or entries.is_native()


def add_primitive(overload: Any, kernel: Callable[..., Any], planned: native.Planned) -> None:
    with _lock:
        _overrides.add_primitive(overload, kernel, planned)


def wait_for_executor(patience: float) -> None:
    """Before timing anything: until executor.cpp is built, Python runs the calls."""
    deadline = time.monotonic() + patience
    while not _overrides.entries.is_native() and native.may_load() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)  # without the lock, which other threads' calls need


def call_turned_on(name: str, operator: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls `operator` with the function `name` on, whatever the contexts say."""
    if not can_run_kernels():
        return operator(*args, **kwargs)
    with holding(chosen_names() | {name}):
        return operator(*args, **kwargs)


def add_derivative(derivative: Derivative) -> None:
    """Before its operator is first turned on."""
    _overrides.derivatives.append(derivative)


def derivative_of(overload: Any) -> Derivative:
    return next(derivative for derivative in _overrides.derivatives if derivative.overload == overload)


def is_on(name: str, has_saved: bool = False) -> bool:
    """Whatever saves other tensors for the backward pass than PyTorch would must ask this first.

    It must save some if PyTorch's code does, and none otherwise. `has_saved` says that PyTorch has already done so.
    """
    return name in chosen_names(has_saved)


def chosen_names(has_saved: bool = False) -> Names:
    for hold in _holds[::-1]:
        if hold.thread == threading.get_ident():
            return hold.chosen(has_saved)
    return _wanted_by_contexts


@contextmanager
def holding(names: Names, replayed: Sequence[Names] = ()) -> Iterator[Hold]:
    hold = Hold(next(_numbers), names, replayed)
    try:
        with _lock:
            _holds.append(hold)
            if names or _openings:
                _apply()
        yield hold
    finally:
        with _lock:
            if hold in _holds:
                _holds.remove(hold)
            if names or _openings:
                _apply()


class _Opening:
    """One use of a context."""

    def __init__(self, context: use_gems, is_enabling: bool) -> None:
        self.context, self.is_enabling, self.thread = context, is_enabling, threading.get_ident()
        self.number = -1 if is_enabling else next(_numbers)  # `enable` is the outermost
        self.guard: Any = None


def is_strict() -> bool:
    """A thread answers to its own contexts. One that has none, such as autograd's, answers to all."""
    openings = list(_openings)
    own = [opening for opening in openings if opening.thread == threading.get_ident()]
    return any(opening.context._strict for opening in own or openings)


# All else follows from the next three, so `_apply` mends whatever an interrupt has left half done.
_openings: list[_Opening] = []  # outermost first
_holds: list[Hold] = []
_standing_recordings: list[Recording] = []
_wanted_by_contexts: Names = frozenset()
_numbers = itertools.count()  # which order a thread's contexts and holds
_enabled_tally = Tally()
_overrides = Overrides(is_strict, is_on)
_lock = _overrides.entries.lock
adapters = Adapters(_lock)


def can_run_kernels() -> bool:
    if device.switched_off():
        return False
    if reason := device.why_unavailable():
        _warn_once(f"flag_gems leaves PyTorch's own kernels in place: {reason}.")
    return not reason


def _open(opening: _Opening) -> None:
    if not can_run_kernels():
        return
    try:
        with _lock:
            opening.context._tally.start()
            _openings.insert(0 if opening.is_enabling else len(_openings), opening)
            _apply()
    except BaseException:
        _close(opening)
        raise


def _close(opening: _Opening) -> None:
    """It may be called again, and is if it was interrupted inside a `with` statement."""
    with _lock:
        if opening in _openings:
            _openings.remove(opening)
        if not any(other.context._tally is opening.context._tally for other in _openings):
            opening.context._tally.stop()
        _apply()
        opening.guard = None


def _replace_enabled(context: use_gems | None) -> None:
    global _enabled_tally
    with _lock:
        earlier = [opening for opening in _openings if opening.is_enabling]
        if context:  # opened first, so that a failure leaves the earlier setting in force
            context._tally = _enabled_tally if earlier else context._tally
            _open(_Opening(context, is_enabling=True))
            _enabled_tally = context._tally
        for opening in earlier:
            _close(opening)
        _apply()


def _names_of_contexts() -> Names:
    """Each thread's innermost context decides for it, and an operator is on if any thread wants it."""
    innermost = {opening.thread: opening.context for opening in _openings}
    return frozenset().union(*(context._names for context in innermost.values()))


def _names_with_holds() -> Names:
    wishes = [(opening.number, opening.thread, opening.context._names) for opening in _openings]
    wishes += [(hold.number, hold.thread, hold.names) for hold in _holds]
    innermost = {thread: names for _, thread, names in sorted(wishes)}
    for hold in _holds:
        hold.note(innermost[hold.thread])
    return frozenset().union(*innermost.values(), *[hold.names for hold in _holds if hold.replayed])


def _apply() -> None:
    global _wanted_by_contexts
    _wanted_by_contexts = _names_of_contexts() if _openings else frozenset()
    names, recordings, strict = _names_with_holds() if _holds else _wanted_by_contexts, _standing_recordings, False
    if _openings:
        contexts = [opening.context for opening in _openings]
        strict = any(context._strict for context in contexts)
        recordings = [*recordings, *[context._recording for context in contexts if context._recording]]
    record_to(recordings)
    adapters.switch(names)
    _overrides.switch(names, strict, in_python=bool(recordings))


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=5)


# A compiled function may open a context, and then runs this as it is.
for _function in (use_gems.__init__, use_gems.__enter__, use_gems.__exit__, _open, _close, _replace_enabled):
    dispatcher.hide_from_compile(_function)
