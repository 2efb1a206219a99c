"""Upstream's test helpers, and ours for comparing any call with native."""

import contextlib
import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

import flag_gems

from . import conftest, forked

DEVICE = flag_gems.device
FLOAT_DTYPES = [torch.float16, torch.float32, torch.bfloat16]
ALL_FLOAT_DTYPES = [*FLOAT_DTYPES, torch.float64]
ALL_DTYPES = [*ALL_FLOAT_DTYPES, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
ROOT = Path(__file__).parents[1]
UNMEASURED = {"COVERAGE_PROCESS_CONFIG": None}  # for `run_python`, where coverage would only cost time

aten = torch.ops.aten


def to_reference(inp, upcast=False):
    if inp is None:
        return None
    ref = inp.to("cpu") if conftest.TO_CPU else inp
    return ref.to(torch.float64) if upcast else ref


def gems_assert_close(res, ref, dtype, equal_nan=False, reduce_dim=1, atol=1e-4):
    flag_gems.testing.assert_close(res.to(ref.device), ref, dtype, equal_nan, reduce_dim, atol)


def gems_assert_equal(res, ref, equal_nan=False):
    flag_gems.testing.assert_equal(res.to(ref.device), ref, equal_nan)


def data(shape, dtype=torch.float32, limit=3):
    """Small whole numbers, whose sums are exact in every dtype and in any order."""
    return torch.randint(-limit, limit + 1, shape, device=DEVICE).to(dtype)


def indices(bound, shape, dtype=torch.int64):
    return torch.randint(bound, shape, device=DEVICE, dtype=dtype)


def distinct_indices(bound, shape, dim):
    """Each line along `dim` is the start of a random permutation of range(bound)."""
    full = list(shape)
    full[dim] = bound
    return torch.rand(full, device=DEVICE).argsort(dim).narrow(dim, 0, shape[dim]).contiguous()


@contextlib.contextmanager
def determinism(on):
    was_on = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on)


def copy_with_layout(tensor, device):
    if not isinstance(tensor, torch.Tensor):
        return tensor
    memory = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())
    return memory.to(device, copy=True).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def assert_same_strides(ours, native):
    """Those of a tensor without elements mean nothing."""
    assert ours.stride() == native.stride() or not native.numel()


def assert_like_native(function, *arguments):
    """Our kernels give exactly what the CPU's native ones give, and change exactly the same memory."""
    theirs = [copy_with_layout(argument, "cpu") for argument in arguments]
    ours = [copy_with_layout(argument, getattr(argument, "device", None)) for argument in arguments]
    expected = function(*theirs)
    with flag_gems.use_gems(strict=True) as gems:
        result = function(*ours)
    assert gems.report(), "no operator of ours was reached"
    gems_assert_equal(result, expected, equal_nan=True)
    if DEVICE == "cpu":
        assert_same_strides(result, expected)
    for mine, native in zip(ours, theirs, strict=True):
        if isinstance(mine, torch.Tensor):
            whole = [t.new_empty(0).set_(t.untyped_storage()) for t in (mine, native)]
            gems_assert_equal(*whole, equal_nan=True)
    return result


def run_python(*arguments, script=None, check=True, cwd=ROOT, fresh=False, **environment):
    """Runs a program in a process of its own. A variable that is None is removed from its environment.

    One that depends on how Python starts or ends must be `fresh`.
    """
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT)]), **environment}
    if script:
        arguments = ("-c", textwrap.dedent(script), *arguments)
    env = {name: value for name, value in env.items() if value is not None}
    if fresh or DEVICE != "cpu" or "COVERAGE_PROCESS_CONFIG" in env:
        done = subprocess.run(
            [sys.executable, *arguments], env=env, cwd=cwd, capture_output=True, text=True, timeout=900
        )
    else:
        done = forked.run(arguments, env, cwd, timeout=900)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def run_ranks(ranks, *arguments, **environment):
    """Under torchrun. With too few GPUs, the ranks use the CPU and the interpreter."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    on_cpu = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""} if torch.cuda.device_count() < ranks else {}
    options = f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"
    return run_python(
        "-m", "torch.distributed.run", *options, *arguments, GLOO_SOCKET_IFNAME="lo", **on_cpu, **environment
    )
