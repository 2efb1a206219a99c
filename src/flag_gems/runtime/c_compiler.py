"""Whether Triton has the C compiler with which it builds its link to the GPU."""

import functools
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import triton

REMEDY = "as with `apt install g++ python3-dev`"


@functools.cache
def why_triton_cannot_start() -> str | None:
    if (lack := _what_is_lacking()) is None:
        return None
    try:  # its cache may hold what it needs. Asking takes time and initialises CUDA, so that comes last.
        triton.runtime.driver.active.get_current_target()
    except Exception:  # of another type for each thing that it lacks
        return f"Triton needs {lack}. Install a compiler and Python's headers, {REMEDY}"
    return None


def _what_is_lacking() -> str | None:
    compiler = os.environ.get("CC") or shutil.which("gcc") or "clang"  # as Triton chooses
    try:
        subprocess.run([compiler, "--version"], capture_output=True, check=True)
    except (OSError, subprocess.SubprocessError):
        return "a C compiler, and there is none that runs"
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        return "Python.h, which is missing"
    return None
