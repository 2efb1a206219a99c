"""The files of one operator's pull request."""

import ast
import difflib
import textwrap
from pathlib import Path
from typing import NamedTuple

import torch
import yaml

import flag_gems
from flag_gems.registry import NAMES, REGISTRY, SPARSE, Row

from . import replacement, review, templates, timing
from .bundle import Bundle
from .checkout import Checkout
from .formatting import for_upstream, new_file
from .package import ExportError, Module, Package, Symbol

PLAIN = [f"{__package__}.plain.{name}" for name in ("facts", "planner", "requests")]
SOURCE = Package(Path(flag_gems.__file__).parent, Path(__file__).parent, substitutes=PLAIN)
PORTABLE = SOURCE.module(f"{__package__}.portable.operators")
MOST_LINES = 500  # upstream's median operator has about a hundred
NEXT_RELEASE = "5.4"  # of upstream, where no checkout tells


class Export(NamedTuple):
    new: dict[str, str]  # files, by their path in upstream's repository
    edited: dict[str, str]
    text: str  # of the pull request
    lines: int  # of the operator with its helpers
    warnings: list[str]


def export(
    name: str, issue: str | None = None, performance: str | None = None, checkout: Checkout | None = None
) -> Export:
    """Without a checkout it is an addition, and its text has the lines for the registry files."""
    rows, is_portable = _rows_of(name), name in PORTABLE.definitions
    module = PORTABLE if is_portable else SOURCE.module(rows[0].function.__module__)
    operator, overloads = Bundle(SOURCE, Symbol(module, name)), [row.overload for row in rows]
    code = new_file(for_upstream(operator.import_lines() + operator.code(with_headings=not is_portable)))
    summary = " ".join(_docstring(module, name).partition("\n\n")[0].split())
    compute_ops, lines = review.compute_ops(SOURCE, operator), code.count("\n")
    warnings = [
        f"{op.path}:{op.line}: host code calls PyTorch's `{op.name}`, and upstream allows no compute op"
        for op in compute_ops
    ]
    if lines > MOST_LINES:
        warnings.append(f"{name} has {lines} lines with its helpers, and upstream will hardly take over {MOST_LINES}")

    needs = "Triton 3.1 or later" if is_portable else "torch 2.11 and Triton 3.6 or later"
    remarks, registry_lines = _limits(review.refused_forms(operator), compute_ops), ""
    if checkout and (path := checkout.file_of(name)):
        new, edited = {}, {path: replacement.replaced(checkout.read(path), name, operator)}
        change, opening = "Performance Optimization", f"Replaces the kernel of `{name}` in `{path}`, for {needs}."
        opening += " The file's other functions, the registry rows and the tests stay as they are."
        if unused := replacement.left_unused(checkout.read(path), edited[path]):
            remarks.append(f"Nothing in the file calls these any more: {', '.join(f'`{item}`' for item in unused)}.")
        if name in templates.FAILING_TESTS:
            remarks.append(templates.FAILING_TESTS[name])
    else:
        new, edited = {f"src/flag_gems/ops/{name}.py": code, **_test_and_benchmark(rows[0])}, {}
        change, opening = "New Feature", f"Adds `{name}`, for {needs}."
        entry = _entry(name, summary, overloads, (checkout and checkout.newest_release()) or NEXT_RELEASE)
        if checkout:
            edited = checkout.registering(name, overloads, entry)
        else:
            config = "\n".join(f'    ("{overload}", {name}),' for overload in overloads)
            registry_lines = templates.REGISTRY_LINES.format(name=name, rows=config, entry=entry)

    if checkout and not performance and flag_gems.device == "cuda":
        performance = timing.performance(checkout.root, name, code)
    text = templates.PULL_REQUEST.format(
        change=change,
        description="\n\n".join([opening, f"```\n{summary}\n```", *remarks]),
        issue=issue or "None.",
        answers_issue="x" if issue else " ",
        performance=performance or templates.NOT_MEASURED.format(marker=name.lstrip("_")),
    )
    return Export(new, edited, text + registry_lines, lines, warnings)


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


def _docstring(module: Module, name: str) -> str:
    function = module.definitions[name][-1]
    return (ast.get_docstring(function) if isinstance(function, ast.FunctionDef) else None) or ""


def _test_and_benchmark(row: Row) -> dict[str, str]:
    name, module = row.function.__name__, SOURCE.module("flag_gems.samples")
    input_fn = f"{name.strip('_')}_inputs"
    if input_fn not in module.definitions:
        raise ExportError(f"add `{input_fn}` to {module.path}: the exported test and benchmark need its arguments")
    inputs = Bundle(SOURCE, Symbol(module, input_fn))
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
        f"tests/test_{name}.py": new_file(templates.TEST.format(**fields)),
        f"benchmark/test_{name}.py": new_file(templates.BENCHMARK.format(**fields)),
    }


def _entry(name: str, summary: str, overloads: list[str], release: str) -> str:
    """For conf/operators.yaml, whose lists are indented."""
    entry: dict[str, object] = {"id": name.lstrip("_"), "description": summary, "for": overloads}
    entry |= {"labels": ["aten"], "kind": ["Tensor"], "stages": [{"alpha": release}]}
    text = yaml.safe_dump([entry], sort_keys=False, allow_unicode=True, width=1000)
    return textwrap.indent(text.replace("\n  - ", "\n    - "), "  ").rstrip()


def _limits(refused: list[str], compute_ops: list[review.ComputeOp]) -> list[str]:
    parts = []
    if refused:
        parts += ["It raises `NotImplementedError` for:", "\n".join(f"- {form}" for form in refused)]
    if compute_ops:
        listed = dict.fromkeys(f"- `{op.name}`, in `{op.function}`" for op in compute_ops)
        parts += ["Host code calls these PyTorch compute ops:", "\n".join(listed)]
    return parts
