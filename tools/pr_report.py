"""Prints a pull request's Performance section in Markdown, from the benchmarks' JSON records.

Exits with 1 for a regression, if asked to, and with 2 for bad input.
"""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

from perf_report import manual, markdown
from perf_report.comparison import Comparison, compare
from perf_report.records import Record, RecordError, read_publishable, read_record


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pr_report.py", description=__doc__)
    add = parser.add_argument
    add("after", type=Path, metavar="AFTER.json", help="the record of the change")
    add("--before", type=Path, metavar="BEFORE.json", help="the record of its base")
    add("--fail-on-regression", action="store_true", help="exit with 1 if a case is slower by more than the noise")
    add("--only", action="append", metavar="OPERATOR", help="keep just the tables with this title; repeatable")
    add("--plot", type=Path, metavar="FILE", help="also draw the tables, as .svg, .png or .pdf; needs matplotlib")
    add("--update", type=Path, metavar="PAGE.md", help="rewrite the page's marked tables instead of printing")
    return parser


def narrowed(record: Record, operators: list[str] | None) -> Record:
    kept = [table for table in record.tables if not operators or {table.operator, table.title} & set(operators)]
    return dataclasses.replace(record, tables=kept)


def read_comparison(options: argparse.Namespace) -> Comparison:
    after = (read_publishable if options.update else read_record)(options.after)
    titles = dict.fromkeys(table.title for table in after.tables)
    for wanted in options.only or []:
        if not narrowed(after, [wanted]).tables:
            raise RecordError(f"{options.after} has no table of {wanted!r}, only of {', '.join(map(repr, titles))}")
    before = narrowed(read_record(options.before), options.only) if options.before else None
    comparison = compare(narrowed(after, options.only), before)
    if options.fail_on_regression and not comparison.compared:
        raise RecordError("--fail-on-regression needs a --before record with some of the same cases")
    return comparison


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser()
    options = parser.parse_args(arguments)
    if options.plot and options.plot.suffix not in (".svg", ".png", ".pdf"):
        parser.error(f"--plot takes a .svg, .png or .pdf file, not {options.plot}")
    try:
        comparison = read_comparison(options)
        for doubt in markdown.doubts(comparison):
            print(f"warning: {doubt}", file=sys.stderr)
        if options.update:
            page = manual.refill(options.update.read_text(encoding="utf-8"), options.after.name, comparison)
            options.update.write_text(page, encoding="utf-8")
        else:
            print(markdown.report(comparison), end="")
        if options.plot:
            from perf_report.plot import draw

            draw(comparison, options.plot)
    except ModuleNotFoundError as error:
        parser.exit(2, f"{parser.prog}: --plot needs {error.name}: pip install matplotlib\n")
    except (RecordError, OSError, UnicodeDecodeError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    return int(options.fail_on_regression and comparison.regressions > 0)


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # as GitHub reads it, whatever the locale
    sys.exit(main())
