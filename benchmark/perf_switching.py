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

from . import models, timers
from .cases import randint, randn

ROUNDS, PAIRS, STEPS = 15, 500, 2


def milliseconds(call):
    return statistics.median(timers.operator(lambda: call, 2, 15) for _ in range(ROUNDS))


def rows():
    """Only a new process has a dispatcher without our entries."""
    x, index = randn(64, 64, dtype=torch.float32).requires_grad_(), randint(64, 32, 64)

    def call():
        torch.gather(x, 0, index)

    wait_for_executor(patience=120)
    native_ms = milliseconds(call)
    with flag_gems.use_gems():
        call()
    timings = {
        "torch.gather, after a context has closed": milliseconds(call),
        "flag_gems.gather, with no context open": milliseconds(lambda: flag_gems.gather(x, 0, index)),
    }
    return [{"detail": detail, "native_ms": native_ms, "gems_ms": ours} for detail, ours in timings.items()]


@pytest.mark.skipif(not timers.AVAILABLE, reason="times a GPU's host")
def test_switching(bench):
    package = str(Path(flag_gems.__file__).parents[1])
    script = f"import sys, json; sys.path.insert(0, {package!r}); import {__name__} as b; print(json.dumps(b.rows()))"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[1])
    bench.add_table("switching", torch.float32, "operator", json.loads(printed.splitlines()[-1]))


def one_context_and_many(step):
    """A small step's milliseconds in each way. The host drifts by more than their difference, so they alternate."""

    def with_a_new_one():
        with flag_gems.use_gems():
            step()

    with_a_new_one()
    pairs = []
    for _ in range(PAIRS):
        with flag_gems.use_gems():
            shared = timers.each_once([step] * STEPS)
        pairs.append((shared, timers.each_once([with_a_new_one] * STEPS)))
    shared = statistics.median(shared for shared, _ in pairs)
    return shared, shared + statistics.median(own - shared for shared, own in pairs)


@pytest.mark.skipif(not timers.AVAILABLE, reason="times a GPU's host")
def test_a_context_for_each_step(bench):
    """Both sides run our kernels. The baseline has one context for all of its steps."""
    tasks = {
        "GraphSAGE, 2000 nodes, 10000 edges, width 64": models.graph_network("GraphSAGE", 2000, 10_000, 64),
        "DLRM, 4 tables of 10000x32, 256 bags of 10": models.recommender(4, 10_000, 32, 256, 10),
    }
    found = [(detail, *one_context_and_many(task.step)) for detail, task in tasks.items()]
    rows = [{"detail": detail, "native_ms": shared, "gems_ms": own} for detail, shared, own in found]
    bench.add_table("a context for each step", torch.float32, "operator", rows)
