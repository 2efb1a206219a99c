"""Writes after.json for FOLDER/exported.py and samples.py, and before.json for upstream's function.

Usage: side_by_side.py NAME FOLDER, with upstream's `flag_gems` on the path.
"""

import contextlib
import functools
import importlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton

SHAPES = [(64, 64), (1024, 1024), (4096, 4096), (200_000, 128), (64, 512, 512)]
DTYPES = (torch.float16, torch.float32, torch.bfloat16)


def milliseconds(function: Callable[..., Any], arguments: tuple[Any, ...]) -> float:
    args, kwargs = (arguments[:-1], arguments[-1]) if isinstance(arguments[-1], dict) else (arguments, {})
    call = functools.partial(function, *args, **kwargs)
    return triton.testing.do_bench(call, warmup=5, rep=20, return_mode="median")


def described(argument: Any) -> str:
    if isinstance(argument, list):
        return " and ".join(map(described, argument))
    return "x".join(map(str, argument.shape)) if isinstance(argument, torch.Tensor) else str(argument)


def main(name: str, folder: Path) -> None:
    sys.path.append(str(folder))
    inputs_of = getattr(importlib.import_module("samples"), f"{name.strip('_')}_inputs")
    exported, native = getattr(importlib.import_module("exported"), name), getattr(torch.ops.aten, name)
    upstream = getattr(importlib.import_module("flag_gems.ops"), name, None)
    parameters = exported.__code__.co_varnames
    tables: dict[str, list[dict[str, Any]]] = {"after": [], "before": []}
    torch.manual_seed(0)
    for dtype in DTYPES:
        rows: dict[str, list[dict[str, Any]]] = {"after": [], "before": []}
        for arguments in (case for shape in SHAPES for case in inputs_of(shape, dtype, "cuda")):
            detail = ", ".join(f"{key} {described(value)}" for key, value in zip(parameters, arguments, strict=False))
            row = {"detail": detail, "native_ms": milliseconds(native, arguments)}
            rows["after"].append(row | {"gems_ms": milliseconds(exported, arguments)})
            with contextlib.suppress(AssertionError):  # which is how upstream refuses a call
                rows["before"] += [row | {"gems_ms": milliseconds(upstream, arguments)}] if upstream else []
        for side in filter(rows.get, rows):
            tables[side].append({"operator": name, "dtype": str(dtype), "mode": "kernel", "rows": rows[side]})
    versions = {"torch": str(torch.__version__), "triton": triton.__version__}
    head = {"format_version": 1, "card": torch.cuda.get_device_name(), "versions": versions}
    for side in filter(tables.get, tables):
        (folder / f"{side}.json").write_text(json.dumps(head | {"tables": tables[side]}), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
