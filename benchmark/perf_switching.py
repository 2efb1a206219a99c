"""The host's time for turning operators on and off, and for passing through entries that are off."""

import statistics
import threading

import pytest
import torch

import flag_gems

from . import timers
from .cases import randint, randn
from .harness import ROUNDS


def enter_and_leave():
    with flag_gems.use_gems():
        pass


def milliseconds(call):
    return timers.operator(lambda: call, 2, 15)


def beside_a_thread(call):
    """Our entries then outlive the context."""
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    enter_and_leave()
    try:
        return milliseconds(call)
    finally:
        done.set()
        thread.join()
        enter_and_leave()


@pytest.mark.skipif(not timers.AVAILABLE, reason="times a GPU's host")
def test_switching(bench):
    x, index = randn(64, 64, dtype=torch.float32).requires_grad_(), randint(64, 32, 64)

    def native():
        torch.gather(x, 0, index)

    def in_a_context():
        with flag_gems.use_gems():
            torch.gather(x, 0, index)

    timings = {
        "native": lambda: milliseconds(native),
        "past entries that have outlived their context": lambda: beside_a_thread(native),
        "flag_gems.gather, with no context open": lambda: milliseconds(lambda: flag_gems.gather(x, 0, index)),
        "entering a context, the call, and leaving": lambda: milliseconds(in_a_context),
        "the same beside another thread, so that entries stay": lambda: beside_a_thread(in_a_context),
    }
    rounds = [[time() for time in timings.values()] for _ in range(ROUNDS)]
    medians = dict(zip(timings, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    native_ms = medians.pop("native")
    rows = [{"detail": detail, "native_ms": native_ms, "gems_ms": ours} for detail, ours in medians.items()]
    bench.add_table("switching", x.dtype, "operator", rows)
