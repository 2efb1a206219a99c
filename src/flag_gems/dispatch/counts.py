"""How many calls each operator has run, or sent to PyTorch, since the process began. A report is a difference."""

import ctypes
import functools
import threading
from array import array
from collections import Counter
from collections.abc import Iterable
from typing import Any

Outcome = tuple[str, str | None]  # an operator's name, and why a call went to PyTorch or None if we ran it

COUNTERS_IN_A_BLOCK = 32

# Python adds to the first of each pair and executor.cpp to the second, so neither loses the other's counts.
_Pair = ctypes.c_int64 * 2
_counters: dict[Outcome, Any] = {}  # in the order in which they lie in the blocks
_blocks: list[bytearray] = []
_adding = threading.RLock()


def counter_of(outcome: Outcome) -> Any:
    """Python adds to its first element."""
    if outcome not in _counters:
        with _adding:
            block, place = divmod(len(_counters), COUNTERS_IN_A_BLOCK)
            if block == len(_blocks):
                _blocks.append(bytearray(COUNTERS_IN_A_BLOCK * ctypes.sizeof(_Pair)))
            _counters.setdefault(outcome, _Pair.from_buffer(_blocks[block], place * ctypes.sizeof(_Pair)))
    return _counters[outcome]


def count(outcome: Outcome) -> None:
    counter_of(outcome)[0] += 1


def cpp_counter(outcome: Outcome) -> ctypes.c_int64:
    return ctypes.c_int64.from_buffer(counter_of(outcome), ctypes.sizeof(ctypes.c_int64))


# All counters as they are now. Each context takes two of these, and only a report looks into them.
snapshot = functools.partial(b"".join, _blocks)


def added_in(periods: Iterable[tuple[bytes, bytes]]) -> Counter[Outcome]:
    """Each period is two snapshots. Counters only rise, so all of them can be subtracted as one long number."""
    added = sum(int.from_bytes(end, "little") - int.from_bytes(start, "little") for start, end in periods)
    outcomes = list(_counters)
    words = array("q", added.to_bytes(len(outcomes) * ctypes.sizeof(_Pair), "little"))
    return +Counter({outcome: words[2 * k] + words[2 * k + 1] for k, outcome in enumerate(outcomes)})
