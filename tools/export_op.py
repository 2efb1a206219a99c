"""Writes one operator as a pull request for upstream FlagGems: into a folder, or into a checkout of it."""

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from op_export.package import ExportError
from perf_report import markdown
from perf_report.comparison import compare
from perf_report.records import RecordError, read_record

ROOT = Path(__file__).resolve().parents[1]


def write_all(new: dict[Path, str], edited: dict[Path, str]) -> None:
    """Or else none."""
    if existing := [str(path) for path in new if os.path.lexists(path)]:
        raise ExportError(f"nothing was written, because these exist: {', '.join(existing)}")
    with contextlib.ExitStack() as undo:
        for path, text in (new | edited).items():
            path.parent.mkdir(parents=True, exist_ok=True)
            earlier = path.read_bytes() if os.path.lexists(path) else None
            with path.open("w", encoding="utf-8") as file:
                undo.callback(path.unlink) if earlier is None else undo.callback(path.write_bytes, earlier)
                file.write(text)
        undo.pop_all()


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="export_op.py", description=__doc__)
    add = parser.add_argument
    add("operator", help="a function's name, such as gather_backward or scatter_add_")
    add("--into", type=Path, metavar="CHECKOUT", help="upstream's, in which to add or replace the operator")
    add("--out", type=Path, metavar="DIR", help="a folder for the files; with --into, for PR.md alone")
    add("--record", type=Path, metavar="AFTER.json", help="fills the Performance section")
    add("--issue", help="fills the Issue section")
    options = parser.parse_args(arguments)
    if not (options.into or options.out):
        parser.error("give --into or --out")
    try:
        from op_export.checkout import Checkout
        from op_export.pull_request import export  # imports torch, which --help need not wait for
    except ModuleNotFoundError as error:
        parser.exit(2, f"{parser.prog}: this Python lacks {error.name}; `make export` sets up one that has it\n")
    try:
        performance = markdown.report(compare(read_record(options.record))) if options.record else None
        found = export(options.operator, options.issue, performance, options.into and Checkout(options.into))
        root = options.into or options.out
        new, edited = ({root / path: text for path, text in files.items()} for files in (found.new, found.edited))
        if options.out:
            new[options.out / "PR.md"] = found.text
        else:
            edited[ROOT / "build" / "export" / options.operator / "PR.md"] = found.text
        write_all(new, edited)
    except (ExportError, RecordError, OSError, SyntaxError, UnicodeDecodeError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    print(*new, *edited, sep="\n")
    print(f"{options.operator} has {found.lines} lines", file=sys.stderr)
    for warning in found.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT / "src"))  # this checkout's package, even where upstream's is installed
    sys.exit(main())
