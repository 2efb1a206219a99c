"""The files of one operator's pull request."""

import difflib
import inspect
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import torch
import yaml

import flag_gems
from flag_gems.registry import NAMES, REGISTRY, SPARSE, Row

from . import review, templates
from .bundle import Bundle
from .package import ExportError, Package, Symbol

SOURCE, TOOL = Package(Path(flag_gems.__file__).parent), Package(Path(__file__).parent)
RUFF_SETTINGS = ("--isolated", "--config=line-length=120", "--config=lint.isort.known-first-party=['flag_gems']")


class Export(NamedTuple):
    files: dict[str, str]  # by their path in upstream's repository
    warnings: list[str]


def export(name: str, issue: str | None = None, performance: str | None = None) -> Export:
    rows = _rows_of(name)
    operator = Bundle(SOURCE, Symbol(SOURCE.module(rows[0].function.__module__), name))
    summary = " ".join((inspect.getdoc(rows[0].function) or "").partition("\n\n")[0].split())
    files = {f"src/flag_gems/ops/{name}.py": operator.import_lines() + operator.code(), **_test_and_benchmark(rows[0])}
    compute_ops = review.compute_ops(SOURCE, operator)
    warnings = [
        f"{op.path}:{op.line}: host code calls PyTorch's `{op.name}`, and upstream allows no compute op"
        for op in compute_ops
    ]
    try:
        files = {path: _formatted(code) for path, code in files.items()}
    except subprocess.CalledProcessError as error:
        warnings.append(f"the files are not formatted, because ruff failed: {error.stderr.strip()}")
    entry = {"id": name, "description": summary, "for": [row.overload for row in rows]}
    entry |= {"labels": ["aten"], "kind": ["Tensor"], "stages": ["alpha"]}
    files["PR.md"] = templates.PULL_REQUEST.format(
        name=name,
        description=_description(name, summary, review.refused_forms(operator), compute_ops),
        issue=issue or "None.",
        answers_issue="x" if issue else " ",
        performance=performance or templates.NOT_MEASURED.format(name=name),
        rows="\n".join(f'    ("{row.overload}", {name}),' for row in rows),
        entry=textwrap.indent(yaml.safe_dump([entry], sort_keys=False, allow_unicode=True), "  ").rstrip(),
    )
    return Export(files, warnings)


def _rows_of(name: str) -> list[Row]:
    rows = [row for row in REGISTRY if row.function.__name__ == name]
    if not rows:
        nearest = difflib.get_close_matches(name, NAMES, n=1, cutoff=0)[0]
        raise ExportError(f"there is no operator {name!r}; the nearest is {nearest!r}")
    if rows[0].dispatch_keys == SPARSE:
        raise ExportError(
            f"upstream's layout cannot hold {name}: its registry rows name no dispatch key, "
            f"so our block-sparse {name} would replace the dense one"
        )
    return rows


def _test_and_benchmark(row: Row) -> dict[str, str]:
    name, module = row.function.__name__, TOOL.module(f"{__package__}.inputs")
    input_fn = f"{name.strip('_')}_inputs"
    if input_fn not in module.definitions:
        raise ExportError(f"add `{input_fn}` to {module.path}: the exported test and benchmark need its arguments")
    inputs = Bundle(TOOL, Symbol(module, input_fn))
    results = torch._C._get_schema(f"aten::{name}", row.overload.partition(".")[2]).returns
    fields = {
        "name": name,
        "marker": name.lstrip("_"),
        "imports": inputs.import_lines(),
        "inputs": inputs.code(with_headings=False),
        "input_fn": input_fn,
        "first": "[0]" if len(results) > 1 else "",  # native's further results depend on the device
    }
    return {
        f"tests/test_{name}.py": templates.TEST.format(**fields),
        f"benchmark/test_{name}.py": templates.BENCHMARK.format(**fields),
    }


def _description(name: str, summary: str, refused: list[str], compute_ops: list[review.ComputeOp]) -> str:
    parts = [f"Adds `{name}`, for torch 2.11 and Triton 3.6 or later.", f"```\n{summary}\n```"]
    if refused:
        parts += ["It raises `NotImplementedError` for:", "\n".join(f"- {form}" for form in refused)]
    if compute_ops:
        listed = dict.fromkeys(f"- `{op.name}`, in `{op.function}`" for op in compute_ops)
        parts += ["Host code calls these PyTorch compute ops:", "\n".join(listed)]
    return "\n\n".join(parts)


def _formatted(code: str) -> str:
    """As isort and black would leave it."""
    for step in (("check", "--select=I", "--fix-only"), ("format",)):
        command = sys.executable, "-m", "ruff", *step, *RUFF_SETTINGS, "-"
        code = subprocess.run(command, input=code, capture_output=True, encoding="utf-8", check=True).stdout
    return code
