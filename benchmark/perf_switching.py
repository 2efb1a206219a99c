"""The host's time for turning operators on and off, and for passing through entries that are off."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import flag_gems
from flag_gems.dispatch.state import wait_for_executor

from . import timers
from .cases import randint, randn

ROUNDS = 15


def milliseconds(call):
    return statistics.median(timers.operator(lambda: call, 2, 15) for _ in range(ROUNDS))


def rows():
    """Only a new process has a dispatcher without our entries."""
    x, index = randn(64, 64, dtype=torch.float32).requires_grad_(), randint(64, 32, 64)

    def call():
        torch.gather(x, 0, index)

    def in_a_context():
        with flag_gems.use_gems():
            call()

    wait_for_executor(patience=120)
    native_ms = milliseconds(call)
    timings = {
        "entering a context, the call, and leaving": milliseconds(in_a_context),
        "the call after a context has closed": milliseconds(call),
        "flag_gems.gather, with no context open": milliseconds(lambda: flag_gems.gather(x, 0, index)),
    }
    return [{"detail": detail, "native_ms": native_ms, "gems_ms": ours} for detail, ours in timings.items()]


@pytest.mark.skipif(not timers.AVAILABLE, reason="times a GPU's host")
def test_switching(bench):
    package = str(Path(flag_gems.__file__).parents[1])
    script = f"import sys, json; sys.path.insert(0, {package!r}); import {__name__} as b; print(json.dumps(b.rows()))"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[1])
    bench.add_table("switching", torch.float32, "operator", json.loads(printed.splitlines()[-1]))
