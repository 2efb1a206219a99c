"""Writes FOLDER/record.json for FOLDER/exported.py and samples.py, with upstream's function as the rival.

Usage: side_by_side.py FOLDER NAME FINGERPRINT DTYPE...
"""

import contextlib
import functools
import importlib
import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton

# Those of upstream's benchmarks for two dimensions, and two of its others.
SHAPES = [(64, 64), (256, 256), (1024, 1024), (4096, 4096), (1024, 65536), (10000, 1), (10000, 256), (10000, 65536)]
SHAPES += [(64, 512, 512), (2**28,)]  # type: ignore[list-item]
HEAD_START_CYCLES, ROUNDS, LONG_CALL_MS = 1_000_000, 9, 2


def on_the_device(call: Callable[[], Any]) -> float:
    """The device is kept busy until the host has made the call."""
    cache, times = torch.empty(2**28, dtype=torch.int8, device="cuda"), list[float]()
    call()
    while len(times) < (3 if times and times[0] > LONG_CALL_MS else ROUNDS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        cache.zero_()
        torch.cuda._sleep(HEAD_START_CYCLES)
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times)


def timed(function: Callable[..., Any], arguments: tuple[Any, ...]) -> dict[str, float]:
    args, kwargs = (arguments[:-1], arguments[-1]) if isinstance(arguments[-1], dict) else (arguments, {})
    device = on_the_device(call := functools.partial(function, *args, **kwargs))
    hides_the_host = device > LONG_CALL_MS
    return {
        "device": device,
        "kernel": device if hides_the_host else triton.testing.do_bench(call, 1, 5, return_mode="median"),
    }


def described(argument: Any) -> str:
    if isinstance(argument, list):
        return " and ".join(map(described, argument))
    return "x".join(map(str, argument.shape)) if isinstance(argument, torch.Tensor) else str(argument)


def main(folder: str, name: str, fingerprint: str, *dtypes: str) -> None:
    sys.path.append(folder)
    inputs_of = getattr(importlib.import_module("samples"), f"{name.strip('_')}_inputs")
    exported, package = getattr(importlib.import_module("exported"), name), importlib.import_module("flag_gems")
    rival = getattr(package.ops, name, None) if hasattr(package, "_FULL_CONFIG") else None  # which only upstream has
    tables: dict[tuple[str, str], list[dict[str, Any]]] = {}
    torch.manual_seed(0)
    for dtype, shape in ((dtype, shape) for dtype in dtypes for shape in SHAPES):
        for arguments in inputs_of(shape, getattr(torch, dtype.removeprefix("torch.")), "cuda"):
            named = zip(exported.__code__.co_varnames, arguments, strict=False)
            detail = ", ".join(
                str(value) if isinstance(value, dict) else f"{key} {described(value)}" for key, value in named
            )
            sides = {
                "native_ms": timed(getattr(torch.ops.aten, name), arguments),
                "gems_ms": timed(exported, arguments),
            }
            with contextlib.suppress(Exception):  # it refuses some calls, in several ways
                sides |= {"rival_ms": timed(rival, arguments)} if rival else {}
            for mode in sides["gems_ms"]:
                figures = {side: round(times[mode], 6) for side, times in sides.items()}
                tables.setdefault((dtype, mode), []).append({"detail": detail, **figures})
    record = {"format_version": 1, "card": torch.cuda.get_device_name(), "exported": fingerprint}
    record["versions"] = {"torch": str(torch.__version__), "triton": triton.__version__}
    record["tables"] = [
        {"operator": name, "dtype": dtype, "mode": mode, "rows": rows} for (dtype, mode), rows in tables.items()
    ]
    Path(folder, "record.json").write_text(json.dumps(record), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
