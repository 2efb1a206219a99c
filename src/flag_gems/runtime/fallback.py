"""Where our work ends and PyTorch's begins. An operator hands a call over before it writes anything."""

import contextlib
import functools
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

from .compat.tensors import is_subclass_like

REJECTED = "arguments that our checks reject"
LONGEST_CAUSE = 120


class UnsupportedError(NotImplementedError):
    """PyTorch's kernel must run this call. The message is the reason that reports show."""


class PlannerError(UnsupportedError):
    """A planner has failed in a way that no check of ours intended. That failure is the `__cause__`."""


class DecomposeError(NotImplementedError):
    """PyTorch must split this composite call into its parts, which reach our kernels on their own."""

    def __str__(self) -> str:
        return "this kernel takes only plain tensors, through which no derivative is being recorded"


def decompose_if_subclass_like(*tensors: Any) -> None:
    if any(map(is_subclass_like, tensors)):
        raise DecomposeError


def rejected(message: str, kind: type[Exception] = RuntimeError) -> Exception:
    """For a check to raise. What PyTorch accepts depends on the device and the release, so it gets the last word."""
    return _judged(kind(message), "rejected")


def final(message: str, kind: type[Exception] = RuntimeError) -> Exception:
    """For a check of a call that would make PyTorch lose data, read out of bounds or stop at a device-side assert."""
    return _judged(kind(message), "final")


def _judged(error: Exception, verdict: str) -> Exception:
    vars(error)["flag_gems_verdict"] = verdict
    return error


def is_deliberate(error: Exception) -> bool:
    return hasattr(error, "flag_gems_verdict")


def is_rejection(error: Exception) -> bool:
    return getattr(error, "flag_gems_verdict", None) == "rejected"


@contextlib.contextmanager
def rejections_are_final() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_rejection(error):
            _judged(error, "final")
        raise


def reason_of(refusal: Exception) -> str:
    return REJECTED if is_rejection(refusal) else str(refusal)


def cause_of(error: Exception) -> str:
    """On one short line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:LONGEST_CAUSE]}"


_bugs: set[tuple[str, int | None]] = set()  # where each was raised


def note_bug(error: Exception) -> PlannerError:
    """Warns of it once."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    if (place := (frame.filename, frame.lineno)) not in _bugs:
        trace = "".join(traceback.format_exception(error))
        warnings.warn(f"flag_gems has a bug, so PyTorch runs such calls. Please report this:\n{trace}", stacklevel=1)
        _bugs.add(place)
    bug = PlannerError(f"a bug in flag_gems: {cause_of(error)}")
    bug.__cause__ = error
    return bug


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def warn_of_slow_path(library: str, release: str, consequence: str) -> None:
    """Private API changes between releases, and we use it only where we know it."""
    warn_once(f"flag_gems does not know {library} {release}, so {consequence}.")
