"""`use_gems`, `enable` and their friends, as users call them."""

import functools
import os
import threading
import warnings
from collections.abc import Iterable
from contextlib import ContextDecorator

from ..registry import NAMES, PUBLIC
from ..runtime.compat import dispatcher
from ..runtime.cpp_executor import lock
from . import state
from .filters import KNOWN, Filter, read_filter, select
from .guarded_exit import GuardedExit, end_with
from .recording import Recording
from .reports import Report, Tally
from .state import Opening, Settings

LogPath = str | os.PathLike[str] | None

_enabled_tally = Tally()


class use_gems(ContextDecorator):  # noqa: N801 (upstream's name)
    """Runs our kernels in place of PyTorch's, in every thread, while the block or the decorated function runs.

    Args:
        exclude: names of functions to leave to PyTorch, or the path of a YAML file that lists them.
        include: likewise, the only functions to replace. If it is not empty, `exclude` is ignored.
        record: write each operator's log line to `path`.
        once: record only the first line of each operator.
        path: the file for `record`, by default ~/.flaggems/oplist.log.
        strict: raise FallbackError instead of running PyTorch's kernel for a form that we don't cover.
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
            raise TypeError("Give `exclude` or its earlier name `unused`, not both")
        exclude = unused if exclude is None else exclude
        names = KNOWN if include is None and exclude is None else select(include, exclude)
        self._settings = Settings(names, strict, Recording(path, once) if record else None)

    def __enter__(self) -> "use_gems":
        opening = Opening(self._settings, is_enabling=False)
        opening.guard = end_with(self, functools.partial(state.end, opening))
        state.begin(opening)
        return self

    @GuardedExit
    def __exit__(self, *exception: object) -> None:
        with lock:
            own = [opening for opening in state.openings if opening.settings is self._settings]
            if own := [opening for opening in own if opening.thread == threading.get_ident()] or own:
                state.end(own[-1])

    def report(self) -> Report:
        """For each operator that was called while this context was open: who ran the calls, and why not we."""
        with lock:
            return self._settings.tally.report()


def enable(
    lib: object = None,
    unused: Filter = None,
    registrar: object = None,
    record: bool = False,
    once: bool = False,
    path: LogPath = None,
    *,
    exclude: Filter = None,
    include: Filter = None,
    strict: bool = False,
) -> None:
    """As `use_gems`, until `disable()`. Give its arguments by name. Upstream's `lib` and `registrar` have no effect."""
    _refuse_a_filter(lib, "enable(exclude=...) or enable(include=...)")
    _replace_enabled(use_gems(exclude, include, record, once, path, strict=strict, unused=unused))


def only_enable(
    lib: object = None,
    include: Filter = None,
    registrar: object = None,
    record: bool = False,
    once: bool = False,
    path: LogPath = None,
    *,
    strict: bool = False,
) -> None:
    """As `enable`, for the operators in `include` alone."""
    _refuse_a_filter(lib, "only_enable(include=...)")
    names = read_filter(include, "include")
    if not names:
        warnings.warn("only_enable() was given no operators, so it enables none.", stacklevel=2)
    _replace_enabled(use_gems(NAMES, names & KNOWN, record, once, path, strict=strict))


def _refuse_a_filter(lib: object, advice: str) -> None:
    if isinstance(lib, Iterable | os.PathLike):
        raise TypeError(f"The first argument is a torch.library.Library, but got {lib!r:.80}. Write {advice}.")


def disable() -> None:
    """Undoes `enable` or `only_enable`. Open `use_gems` contexts stay in force."""
    _replace_enabled(None)
    state.overrides.stand_aside()


def report() -> Report:
    """As `use_gems.report`, for the calls since `enable` turned the operators on. `disable` ends the count.

    Inside a context with no `enable` in force, it is that context's report.
    """
    with lock:
        if state.openings and not any(opening.is_enabling for opening in state.openings):
            return state.openings[-1].settings.tally.report()
        return _enabled_tally.report()


def setup_flaggems_logging(path: LogPath = None, record: bool = True, once: bool = False) -> None:
    """Records log lines from now on, those of calls by name too. A later call replaces the file."""
    if record:
        with lock:
            recording = Recording(path, once)
            recording.new_handler().close()  # so that a bad path changes nothing
            state.standing_recordings.clear()
            state.apply()
            state.standing_recordings.append(recording)
            state.apply()


def all_registered_ops() -> list[str]:
    """The names of the functions in force, or of all of them while nothing is enabled."""
    with lock:
        in_force = state.wanted_by_contexts if state.openings else NAMES
    return [name for name in NAMES if name in in_force]


def all_registered_keys() -> list[str]:
    """The aten overloads of `all_registered_ops()`, without "aten::"."""
    return [overload for name in all_registered_ops() for overload in PUBLIC[name].overloads]


def _replace_enabled(context: use_gems | None) -> None:
    global _enabled_tally
    with lock:
        earlier = [opening for opening in state.openings if opening.is_enabling]
        if context:  # opened first, so that a failure leaves the earlier setting in force
            settings = context._settings
            settings.tally = _enabled_tally if earlier else settings.tally
            state.begin(Opening(settings, is_enabling=True))
            _enabled_tally = settings.tally
        for opening in earlier:
            state.end(opening)
        state.apply()


# A compiled function may open a context, and then runs these as they are.
for _function in (use_gems.__init__, use_gems.__enter__, use_gems.__exit__, _replace_enabled):
    dispatcher.hide_from_compile(_function)
