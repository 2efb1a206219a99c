"""The first sample of each operator, checked and timed through `use_gems()`."""

import os
import subprocess
import sys
import warnings
from typing import Any

import torch
import triton
from tabulate import tabulate

from ..dispatch.contexts import use_gems
from ..dispatch.overrides import FallbackError
from ..dispatch.state import wait_for_executor
from ..registry import NAMES
from ..runtime.device import GPU_COUNT, INTERPRETED, switched_off, why_off
from ..sample_calls import Call, agrees, calls_of


def _microseconds(call: Call) -> float:
    return 1e3 * float(triton.testing.do_bench(call.run, return_mode="median"))


def _verdict(name: str, call: Call) -> str:
    expected = call.for_native().run()
    try:
        with use_gems(strict=True) as gems:
            result = call.run()
    except FallbackError:
        return "FELL BACK"
    if name not in gems.report():
        return "NOT REACHED"
    return "ok" if agrees(name, result, expected) else "WRONG"


def main() -> int:
    if (reason := why_off()) and (GPU_COUNT or switched_off()):
        print(f"There is nothing to check: {reason}.", file=sys.stderr)
        return 1
    if reason:  # Triton chooses between compiling and interpreting when it is imported, which has already happened
        return subprocess.call([sys.executable, "-m", "flag_gems"], env={**os.environ, "TRITON_INTERPRET": "1"})
    return 0 if _check_all() else 1


def _check_all() -> bool:
    """Prints the table, and returns whether every operator ran on our kernels and matched PyTorch."""
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", ".* is in beta")
    shape = (24, 40) if INTERPRETED else (2048, 16384)
    where = "Triton's interpreter, which shows no speed" if INTERPRETED else torch.cuda.get_device_name()
    print(f"flag_gems on {where} (torch {torch.__version__}, Triton {triton.__version__})", flush=True)
    # Timed first, so that nothing of ours is registered yet.
    native = {} if INTERPRETED else {name: _microseconds(next(calls_of(name, shape)).for_native()) for name in NAMES}
    if native:
        wait_for_executor(patience=120)
    rows: list[list[Any]] = []
    for number, name in enumerate(NAMES, 1):
        print(f"[{number}/{len(NAMES)}] {name}", file=sys.stderr, flush=True)
        call = next(calls_of(name, shape))
        rows.append([name, _verdict(name, call)])
        if native and rows[-1][1] == "ok":
            with use_gems():
                ours = _microseconds(call)
            rows[-1] += native[name], ours, native[name] / ours
    headers = ["operator", "result"] + (["PyTorch (us)", "flag_gems (us)", "speedup"] if native else [])
    print(f"\nfloat32 table of {shape[0]} x {shape[1]}")
    print("Products take a matrix with about a fifth of its blocks stored, which PyTorch multiplies as a dense one.")
    print(tabulate(rows, headers, floatfmt=("", "", ".1f", ".1f", ".2f")))
    return all(row[1] == "ok" for row in rows)
