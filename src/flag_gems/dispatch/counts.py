"""How many calls each operator has run, or sent to PyTorch, since the process began. A report is a difference."""

import ctypes
from typing import Any

Outcome = tuple[str, str | None]  # an operator's name, and why a call went to PyTorch or None if we ran it

# Python adds to the first of each pair and executor.cpp to the second, so neither loses the other's counts.
_counters: dict[Outcome, Any] = {}


def _counter(outcome: Outcome) -> Any:
    return _counters.get(outcome) or _counters.setdefault(outcome, (ctypes.c_int64 * 2)())


def count(outcome: Outcome) -> None:
    _counter(outcome)[0] += 1


def cpp_counter(outcome: Outcome) -> ctypes.c_int64:
    return ctypes.c_int64.from_buffer(_counter(outcome), ctypes.sizeof(ctypes.c_int64))


def totals() -> dict[Outcome, int]:
    return {outcome: counter[0] + counter[1] for outcome, counter in _counters.copy().items()}
