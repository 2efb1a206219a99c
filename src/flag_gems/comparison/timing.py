"""Times a step with and without our kernels."""

import math
import statistics
import sys
import time
from collections.abc import Callable

import torch

from ..dispatch.contexts import use_gems
from ..dispatch.filters import KNOWN, Filter, read_filter
from ..dispatch.reports import Report
from ..dispatch.state import overrides, wait_for_executor
from ..registry import NAMES
from ..runtime import device, torch_device_fn
from .profile import costs_in, device_us_in, events_of, reach_of
from .result import Comparison, Cost, Side

WARM_UP_STEPS = 3
ROUNDS, ROUND_SECONDS = 12, 0.1  # for each side
MOST_PROFILED_STEPS = 10

Step = Callable[[], object]


def compare(step: Step, *, exclude: Filter = None) -> Comparison:
    """Runs `step` many times, now on PyTorch's kernels and now on ours, and returns a result that prints as a verdict.

    `step` takes no arguments, and includes the backward pass. `exclude` is as for `use_gems`.
    """
    if not callable(step):
        raise TypeError(f"compare() takes a function that runs one step, but got {type(step).__name__}")
    excluded = read_filter(exclude, "exclude") & KNOWN
    if not device.GPU_COUNT or device.why_off():
        return Comparison(_report_of(step, excluded))
    sides = use_gems(exclude=NAMES), use_gems(exclude=excluded)

    _show("warming up")
    wait_for_executor(patience=120)
    with sides[1]:
        _seconds(step, WARM_UP_STEPS)
    with sides[0]:
        _seconds(step, WARM_UP_STEPS)
        steps = math.ceil(ROUND_SECONDS / _seconds(step, 1))
    report = _report_of(step, excluded)

    seconds: tuple[list[float], ...] = [], []
    peaks = [0, 0]
    for number in range(ROUNDS):
        _show(f"round {number + 1} of {ROUNDS}")
        for k in (0, 1) if number % 2 else (1, 0):  # so that a drift reaches both alike
            with sides[k]:
                overrides.stand_aside()
                torch.cuda.reset_peak_memory_stats()
                seconds[k].append(_seconds(step, steps))
                peaks[k] = max(peaks[k], torch.cuda.max_memory_allocated())
    ratios = [theirs / ours for theirs, ours in zip(*seconds, strict=True)]
    low, speedup, high = statistics.quantiles(ratios)
    noise = 1.58 * (high - low) / math.sqrt(ROUNDS)  # a box plot's notch
    theirs, ours = (Side(1e3 * statistics.median(seconds[k]), peaks[k] / 2**20) for k in (0, 1))

    _show("profiling")
    steps, events = min(steps, MOST_PROFILED_STEPS), []
    reached = sides[1].report()
    for side in sides:
        with side:
            overrides.stand_aside()
            events.append(events_of(lambda: _seconds(step, steps)))
    costs = [costs_in(own, reached, steps) for own in events]
    operators = {name: (costs[0].get(name, Cost()), costs[1].get(name, Cost())) for name in {**costs[0], **costs[1]}}
    reach = reach_of(events[0], events[1], [name for name, row in reached.items() if row["gems"]], steps)
    busy = min(1, device_us_in(events[0], steps) / 1e3 / theirs.milliseconds)
    _show("done", end="\n")
    return Comparison(report, theirs, ours, speedup, noise, operators, excluded, reach, busy)


def _report_of(step: Step, excluded: frozenset[str]) -> Report:
    with use_gems(exclude=excluded) as gems:
        step()
    return gems.report()


def _seconds(step: Step, steps: int) -> float:
    torch_device_fn.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    torch_device_fn.synchronize()
    return (time.perf_counter() - start) / steps


def _show(progress: str, end: str = "") -> None:
    print(f"\rflag_gems.compare: {progress:<16}", end=end, file=sys.stderr, flush=True)
