"""How many calls each operator has run, or sent to PyTorch, since the process began. A report is a difference."""

import ctypes
import threading
from array import array
from typing import Any

Outcome = tuple[str, str | None]  # an operator's name, and why a call went to PyTorch or None if we ran it

COUNTERS_IN_A_BLOCK = 32

# Python adds to the first of each pair and executor.cpp to the second, so neither loses the other's counts.
_Pair = ctypes.c_int64 * 2
_counters: dict[Outcome, Any] = {}  # in the order in which they lie in the blocks
_blocks: list[bytearray] = []
_adding = threading.RLock()


def _counter(outcome: Outcome) -> Any:
    if outcome not in _counters:
        with _adding:
            block, place = divmod(len(_counters), COUNTERS_IN_A_BLOCK)
            if block == len(_blocks):
                _blocks.append(bytearray(COUNTERS_IN_A_BLOCK * ctypes.sizeof(_Pair)))
            _counters.setdefault(outcome, _Pair.from_buffer(_blocks[block], place * ctypes.sizeof(_Pair)))
    return _counters[outcome]


def count(outcome: Outcome) -> None:
    _counter(outcome)[0] += 1


def cpp_counter(outcome: Outcome) -> ctypes.c_int64:
    return ctypes.c_int64.from_buffer(_counter(outcome), ctypes.sizeof(ctypes.c_int64))


def totals() -> int:
    """All counters as the digits of one number, which a context reads at once. They only rise, so these subtract."""
    return int.from_bytes(b"".join(_blocks), "little")


def by_outcome(packed: int) -> dict[Outcome, int]:
    """The counts in `totals`, or in a difference of them, that are not 0."""
    outcomes = list(_counters)
    words = array("q", packed.to_bytes(len(outcomes) * ctypes.sizeof(_Pair), "little"))
    return {outcome: calls for k, outcome in enumerate(outcomes) if (calls := words[2 * k] + words[2 * k + 1])}
