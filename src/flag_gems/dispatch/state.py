"""Who wants which operators on, and the switches that follow from that."""

import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import triton

from ..registry import OWN_NAMES
from ..runtime import cpp_executor, device
from ..runtime.build import POLL_SECONDS
from ..runtime.compat import dispatcher
from ..runtime.cpp_executor import lock
from ..runtime.fallback import warn_of_slow_path, warn_once
from .adapters import Adapters
from .filters import KNOWN
from .holds import Hold, Names
from .overrides import FallbackError, Overrides
from .recording import Recording, record_to
from .reports import Tally

NONE: Names = frozenset()


@dataclass(eq=False)
class Settings:
    """What a context asks for, and its count of calls."""

    names: Names
    strict: bool
    recording: Recording | None
    tally: Tally = field(default_factory=Tally)


class Opening:
    """One use of a context."""

    def __init__(self, settings: Settings, is_enabling: bool) -> None:
        self.settings, self.is_enabling, self.thread = settings, is_enabling, threading.get_ident()
        self.number = -1 if is_enabling else next(_numbers)  # `enable` is the outermost
        self.guard: Any = None


def is_open() -> bool:
    """Whether any context, or `enable`, is in force."""
    return bool(openings)


def is_strict() -> bool:
    """A thread answers to its own contexts. One that has none, such as autograd's, answers to all."""
    every = list(openings)
    own = [opening for opening in every if opening.thread == threading.get_ident()]
    return any(opening.settings.strict for opening in own or every)


def is_on(name: str, has_saved: bool = False) -> bool:
    """Whatever saves other tensors for the backward pass than PyTorch would must ask this first.

    It must save some if PyTorch's code does, and none otherwise. `has_saved` says that PyTorch has already done so.
    """
    return name in chosen_names(has_saved)


def chosen_names(has_saved: bool = False) -> Names:
    for hold in _holds[::-1]:
        if hold.thread == threading.get_ident():
            return hold.chosen(has_saved)
    return wanted_by_contexts


@contextmanager
def holding(names: Names, replayed: Sequence[Names] = ()) -> Iterator[Hold]:
    hold = Hold(next(_numbers), names, replayed)
    try:
        with lock:
            _holds.append(hold)
            if names or openings:
                apply()
        yield hold
    finally:
        with lock:
            if hold in _holds:
                _holds.remove(hold)
            if names or openings:
                apply()


# All else follows from the next three, so `apply` mends whatever an interrupt has left half done.
openings: list[Opening] = []  # outermost first
_holds: list[Hold] = []
standing_recordings: list[Recording] = []
wanted_by_contexts: Names = NONE
excluded_own: Names = NONE  # the operators of our own that are off
_numbers = itertools.count()  # which order a thread's contexts and holds
overrides = Overrides(is_strict, is_on)
adapters = Adapters(lock)


def slows_pytorch() -> bool:
    """Whether PyTorch's own calls pass through Python's entries, which cannot be removed while other threads run."""
    overrides.stand_aside()
    return bool(overrides.registered and not overrides.entries.executor)


def can_run_kernels() -> bool:
    if device.switched_off():
        return False
    if reason := device.why_unavailable():
        warn_once(f"flag_gems leaves PyTorch's own kernels in place: {reason}.")
    elif not device.KNOWN_TRITON:
        consequence = "it launches kernels from Python and leaves out those that use shared memory, which is slower"
        warn_of_slow_path("Triton", triton.__version__, consequence)
    return not reason


def is_closed_but_usable() -> bool:
    """Whether kernels may run, with no context to count them. A recomputation gets its forward's answer."""
    is_inside = chosen_names() if _holds else openings
    return not (is_inside or device.switched_off() or device.why_unavailable())


def is_quick_to_switch() -> bool:
    """Whether turning an operator on takes microseconds, or is not going to happen."""
    entries = overrides.entries
    return bool(entries.executor or device.switched_off() or device.why_unavailable()) or entries.are_in_cpp()


def wait_for_executor(patience: float) -> None:
    """Before timing anything: until executor.cpp is built, Python runs the calls."""
    deadline = time.monotonic() + patience
    while not overrides.entries.are_in_cpp() and cpp_executor.may_load() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)  # without the lock, which other threads' calls need


def begin(opening: Opening) -> None:
    if not can_run_kernels():
        if opening.settings.strict and device.GPU_COUNT and not device.switched_off():
            raise FallbackError(f"strict=True forbids PyTorch's kernels, but {device.why_unavailable()}")
        return
    try:
        with lock:
            opening.settings.tally.start()
            openings.insert(0 if opening.is_enabling else len(openings), opening)
            apply()
    except BaseException:
        end(opening)
        raise


def end(opening: Opening, *_: object) -> None:
    """It may be called again, and is if it was interrupted inside a `with` statement."""
    with lock:
        if opening in openings:
            openings.remove(opening)
        if not (openings and any(other.settings.tally is opening.settings.tally for other in openings)):
            opening.settings.tally.stop()
        apply()
        opening.guard = None


def _names_of_contexts() -> Names:
    """Each thread's innermost context decides for it, and an operator is on if any thread wants it."""
    innermost = {opening.thread: opening.settings for opening in openings}
    return frozenset().union(*(settings.names for settings in innermost.values()))


def _names_with_holds() -> Names:
    wishes = [(opening.number, opening.thread, opening.settings.names) for opening in openings]
    wishes += [(hold.number, hold.thread, hold.names) for hold in _holds]
    innermost = {thread: names for _, thread, names in sorted(wishes)}
    for hold in _holds:
        hold.note(innermost[hold.thread])
    return frozenset().union(*innermost.values(), *[hold.names for hold in _holds if hold.replayed])


def apply() -> None:
    global wanted_by_contexts, excluded_own
    outermost = openings[0].settings.names if openings else NONE  # a new set would add to the cost of each context
    wanted_by_contexts = _names_of_contexts() if len(openings) > 1 else outermost
    excluded_own = OWN_NAMES - wanted_by_contexts if openings and wanted_by_contexts is not KNOWN else NONE
    names, recordings, strict = _names_with_holds() if _holds else wanted_by_contexts, standing_recordings, False
    for opening in openings:
        strict |= bool(opening.settings.strict)
        if opening.settings.recording:
            recordings = [*recordings, opening.settings.recording]
    record_to(recordings)
    adapters.switch(names)
    overrides.switch(names, excluded_own, strict, bool(recordings))


# A compiled function may open a context, and then runs these as they are.
for _function in begin, end:
    dispatcher.hide_from_compile(_function)
