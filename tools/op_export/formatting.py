"""Leaves code as upstream's pre-commit checks want it."""

import re
import subprocess
import sys

import black
import isort

from .package import ExportError
from .templates import LICENCE


def new_file(code: str) -> str:
    return formatted(f"{LICENCE}\n{code}")


def for_upstream(code: str) -> str:
    """Without notes to our own checkers, and without kernels' annotations: an older Triton lacks `tl.tuple`."""
    code = re.sub(r"  # (type:|noqa: RUF|pragma:).*", "", code)
    return re.sub(r"(?:(?<=\w):| ->) tl\.(?:tensor|tuple)\b(?! \|)", "", code)


def without_unused_imports(code: str) -> str:
    command = sys.executable, "-m", "ruff", "check", "--isolated", "--select=F401", "--fix-only", "-"
    done = subprocess.run(command, input=code, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise ExportError(f"ruff could not remove unused imports: {done.stderr.strip()}")
    return done.stdout


def formatted(code: str) -> str:
    ordered = isort.code(code, profile="black", known_first_party=["flag_gems"])
    try:
        return black.format_str(ordered, mode=black.Mode())
    except black.InvalidInput as error:
        raise ExportError(f"black, with which upstream formats, stops at this: {error}") from None
