"""Writes one operator as a pull request for upstream FlagGems: its code, test and benchmark, and PR.md."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from op_export.package import ExportError
from perf_report import markdown
from perf_report.comparison import compare
from perf_report.records import RecordError, read_record

SOURCE = Path(__file__).resolve().parents[1] / "src"


def write_new(files: dict[Path, str]) -> None:
    if existing := [str(path) for path in files if os.path.lexists(path)]:
        raise ExportError(f"nothing was written, because these exist: {', '.join(existing)}")
    for path in files:
        path.parent.mkdir(parents=True, exist_ok=True)
    for path, text in files.items():
        with path.open("x", encoding="utf-8") as file:
            file.write(text)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="export_op.py", description=__doc__)
    parser.add_argument("operator", help="a function's name, such as gather_backward or scatter_add_")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder, or upstream's checkout")
    parser.add_argument("--record", type=Path, metavar="AFTER.json", help="fills the Performance section")
    parser.add_argument("--issue", help="fills the Issue section")
    options = parser.parse_args(arguments)
    try:
        from op_export.pull_request import export  # imports torch, which --help need not wait for
    except ModuleNotFoundError as error:
        parser.exit(2, f"{parser.prog}: this Python lacks {error.name}; `make export` sets up one that has it\n")
    try:
        performance = markdown.report(compare(read_record(options.record))) if options.record else None
        files, warnings = export(options.operator, options.issue, performance)
        write_new({options.out / path: text for path, text in files.items()})
    except (ExportError, RecordError, OSError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    print(*[options.out / path for path in files], sep="\n")
    return 0


if __name__ == "__main__":
    sys.path.insert(0, str(SOURCE))  # this checkout's package, even where upstream's is installed
    sys.exit(main())
