"""Prints the path of a Python that can run a make target, and first sets one up in .venv if need be."""

from __future__ import annotations  # so that an old Python gets as far as the message

import os
import platform
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV_PYTHON = ROOT / ".venv" / "bin" / "python"

PINNED_PYTHONS = (3, 10), (3, 14)  # those for which all of constraints.txt has wheels

RUN = ["torch", "triton", "numpy", "yaml", "tabulate", "tqdm"]
TEST = [  # a module of each package in pyproject.toml's `test` extra
    *("pytest", "pytest_cov", "xdist", "hypothesis", "expecttest", "coverage", "diff_cover"),
    *("transformers", "accelerate", "safetensors", "torch_geometric", "matplotlib"),
    *("ruff", "mypy", "black", "isort", "yaml-stubs", "tabulate-stubs"),
]
MODULES = {"run": RUN, "test": [*RUN, *TEST]}


def has(python: str | Path, modules: list[str]) -> bool:
    probe = "import importlib.util, sys; sys.exit(not all(map(importlib.util.find_spec, sys.argv[1:])))"
    return os.path.exists(python) and subprocess.run([python, "-c", probe, *modules]).returncode == 0


def set_up(extra: str) -> None:
    borrows_torch = has(sys.executable, ["torch", "triton"])
    oldest, newest = (".".join(map(str, version)) for version in PINNED_PYTHONS)
    if sys.version_info < PINNED_PYTHONS[0] or (sys.version_info[:2] > PINNED_PYTHONS[1] and not borrows_torch):
        sys.exit(
            f"Python {platform.python_version()} is too {'old' if sys.version_info < PINNED_PYTHONS[0] else 'new'}: "
            f"the pinned torch and triton are for {oldest} to {newest}. "
            f"Name another, as in `make test PYTHON=python{newest}`."
        )
    print(f"Setting up .venv with {'your' if borrows_torch else 'pinned'} torch and triton", file=sys.stderr)
    venv.create(ROOT / ".venv", with_pip=True, symlinks=True)
    if borrows_torch:  # --system-site-packages would miss them if this Python is itself in a venv
        packages = Path(sysconfig.get_path("purelib", "posix_prefix", vars={"base": ROOT / ".venv"}))
        (packages / "borrowed.pth").write_text("\n".join(path for path in sys.path if path.endswith("-packages")))
    pins = [] if borrows_torch else ["--constraint", "constraints.txt"]
    project = "." if extra == "run" else f".[{extra}]"
    # Most of these libraries' modules are never imported, so compile them at first use, if Python will keep that.
    install = "-m", "pip", "install", "--compile" if sys.dont_write_bytecode else "--no-compile"
    subprocess.run([VENV_PYTHON, *install, *pins, "-e", project], cwd=ROOT, stdout=sys.stderr, check=True)


def main(extra: str) -> None:
    if has(sys.executable, MODULES[extra]):
        print(sys.executable)
        return
    if not has(VENV_PYTHON, MODULES[extra]):
        set_up(extra)
    print(VENV_PYTHON)


if __name__ == "__main__":
    main(sys.argv[1])
