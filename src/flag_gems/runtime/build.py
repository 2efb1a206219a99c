"""Builds executor.cpp in the background, once for each torch and Python, and keeps it in Triton's cache."""

import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path

import torch
import triton

from .c_compiler import REMEDY
from .fallback import warn_once

SOURCE = Path(__file__).with_name("compat") / "executor.cpp"
POLL_SECONDS = 0.05
# The shell leaves the compiler running on its own, so that a short program still fills the cache for the next.
# The library ends in its own checksum, because loading a damaged one can kill the process.
SCRIPT = """{
    { "$@" -o built && sum=$(sha256sum <built) && printf %.64s "$sum" >>built && mv built "$0"; } >log 2>&1 &&
    rm -r "$PWD" || mv log failed
} </dev/null >/dev/null 2>&1 &"""
CHECKSUM_BYTES = 64
COST_OF_PYTHON = "Small calls then take 50 to 100 microseconds each, which is up to 9 times as long as PyTorch's"


class Build:
    """`library` stays None while the compiler runs, and for good if anything fails."""

    def __init__(self) -> None:
        self.library: ctypes.CDLL | None = None
        self.is_running = True
        self.failure: Exception | None = None  # until `warn` has named it
        self._folder: Path | None = None
        self._next_poll = 0.0

    def poll(self) -> None:
        """The first call starts the build, or loads an earlier one. None waits."""
        if not self.is_running or time.monotonic() < self._next_poll:
            return
        self._next_poll = time.monotonic() + POLL_SECONDS
        try:
            self._advance()
        except (OSError, subprocess.SubprocessError) as error:
            self.is_running, self.failure = False, error

    def warn(self) -> None:
        error, self.failure = self.failure, None
        if error:
            warn_once(
                f"flag_gems could not build its C++ executor for torch {torch.__version__}: {error}. "
                f"{COST_OF_PYTHON}. The build needs a C++20 compiler and Python's headers. Install them, {REMEDY}."
            )

    def _advance(self) -> None:
        if self._folder is None:
            self._target = _target()
        if _is_whole(self._target):
            try:
                self.library, self.is_running = ctypes.PyDLL(str(self._target)), False
            except OSError:
                self._target.unlink()  # the next process builds it again
                raise
        elif self._folder is None:
            self._target.parent.mkdir(parents=True, exist_ok=True)
            command = ["sh", "-c", SCRIPT, str(self._target), *_compiler(), str(SOURCE), *_flags()]
            self._folder = Path(tempfile.mkdtemp(dir=self._target.parent))
            subprocess.run(command, cwd=self._folder, check=True, start_new_session=True)
        elif (self._folder / "failed").exists():
            lines = (self._folder / "failed").read_text(errors="replace").splitlines()
            shutil.rmtree(self._folder)
            raise OSError(
                next((line for line in lines if "error" in line), lines[-1] if lines else "the compiler failed")
            )
        elif not (self._folder.exists() or _is_whole(self._target)):
            raise OSError(f"{self._target} was damaged or removed as soon as it was built")


def why_not_built() -> str | None:
    """It starts no build."""
    if _is_whole(_target()):
        return None
    try:
        _compiler()
    except OSError as error:
        return f"{error}. {COST_OF_PYTHON}"
    return "it has not been built. The first context starts that, and `python -m flag_gems warmup` waits for it"


def _is_whole(library: Path) -> bool:
    content = library.read_bytes() if library.exists() else b""
    return hashlib.sha256(content[:-CHECKSUM_BYTES]).hexdigest().encode() == content[-CHECKSUM_BYTES:]


def _compiler() -> list[str]:
    found = os.environ.get("CXX") or next(filter(shutil.which, ("c++", "g++", "clang++")), None)
    if not found:
        raise OSError("there is no C++ compiler on PATH or in CXX")
    return shlex.split(found)


def _flags() -> list[str]:
    root, abi = Path(torch.__file__).parent, int(torch.compiled_with_cxx11_abi())
    return [
        *("-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-w"),
        *("-DNDEBUG", f"-D_GLIBCXX_USE_CXX11_ABI={abi}"),
        *(f"-I{root / 'include'}", f"-I{sysconfig.get_path('include', 'posix_prefix')}"),
        *(f"-L{root / 'lib'}", "-ltorch_cpu", "-lc10"),
    ]


def _target() -> Path:
    releases = torch.__version__, torch.version.git_version, sysconfig.get_config_var("SOABI")
    made_from = SOURCE.read_bytes(), _flags(), *releases
    name = f"executor-{hashlib.sha256(repr(made_from).encode()).hexdigest()[:20]}.so"
    return Path(triton.knobs.cache.dir).absolute() / "flag_gems" / name
