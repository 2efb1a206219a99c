"""The wall time of each operator's first call, in a new process with an empty kernel cache."""

import multiprocessing
import os
import time

import pytest
import torch

import flag_gems
from flag_gems.registry import NAMES
from flag_gems.sample_calls import agrees, calls_of

from . import timers

CORES_FOR_EACH = 4  # a plan compiles its kernels side by side


def time_first_call(name, cache, shape):
    os.environ["TRITON_CACHE_DIR"] = cache
    call = next(calls_of(name, shape))
    native, _ = call.for_native(), call.tensors[-1].cpu()  # PyTorch's own start-up is not counted
    native_start = time.perf_counter()
    expected = native.run().cpu()
    start = time.perf_counter()
    with flag_gems.use_gems(strict=True):
        result = call.run().cpu()
        seconds = time.perf_counter() - start
    assert agrees(name, result, expected), f"wrong result for {name}"
    return {"detail": name, "native_ms": 1e3 * (start - native_start), "gems_ms": 1e3 * seconds}


def first_calls(names, caches, shape):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["flag_gems"])
    with context.Pool(max(os.cpu_count() // CORES_FOR_EACH, 1), maxtasksperchild=1) as pool:
        return pool.starmap(time_first_call, [(name, str(caches / name), shape) for name in names], 1)


@pytest.mark.skipif(not timers.AVAILABLE, reason="the interpreter compiles nothing")
def test_first_calls(bench, tmp_path):
    bench.add_table("first calls", torch.float32, "operator", first_calls(NAMES, tmp_path, (2048, 1024)))
