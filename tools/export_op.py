"""Writes one operator as a pull request for upstream FlagGems: into a folder, or into a checkout of it."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from files import write_all
from op_export import ExportError
from perf_report.records import RecordError

ROOT = Path(__file__).resolve().parents[1]
MOST_LINES = 300  # upstream's median operator has about a hundred


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="export_op.py", description=__doc__)
    add = parser.add_argument
    add("operator", help="a function's name, such as gather_backward or scatter_add_")
    add("--into", type=Path, metavar="CHECKOUT", help="upstream's, in which to add or replace the operator")
    add("--out", type=Path, metavar="DIR", help="a folder for the files; with --into, for PR.md alone")
    add("--record", type=Path, metavar="record.json", help="the timings that an export of the same file left")
    add("--untimed", action="store_true", help="leave the Performance section empty, even with a GPU")
    add("--issue", help="fills the Issue section")
    options = parser.parse_args(arguments)
    if not (options.into or options.out):
        parser.error("give --into or --out")
    try:
        written = _export(options)  # imports torch, which --help need not wait for
    except ModuleNotFoundError as error:
        parser.exit(2, f"{parser.prog}: this Python lacks {error.name}; `make export` sets up one that has it\n")
    except (ExportError, RecordError, OSError, SyntaxError, UnicodeDecodeError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    print(*written, sep="\n")
    return 0


def _export(options: argparse.Namespace) -> list[Path]:
    import flag_gems
    from op_export import timing
    from op_export.checkout import Checkout
    from op_export.offer import offer_of
    from op_export.pull_request import dtypes_of, export

    offer, checkout, notes = offer_of(options.operator), options.into and Checkout(options.into), {}
    if (lines := offer.code.count("\n")) > MOST_LINES:
        print(f"warning: it has {lines} lines, and upstream seldom takes over {MOST_LINES}", file=sys.stderr)
    record = options.record and timing.record_of(offer, options.record)
    if not (record or options.untimed) and flag_gems.device == "cuda":
        print(f"Timing {offer.name}, which takes about a minute", file=sys.stderr)
        record, notes["record.json"] = timing.measure(offer, dtypes_of(offer.name), (options.into or ROOT) / "src")
    files, notes["PR.md"] = export(offer, checkout, record, options.issue)
    in_upstream = {(options.into or options.out) / path: text for path, text in files.items()}
    beside = {(options.out or ROOT / "build" / "export" / offer.name) / name: text for name, text in notes.items()}
    # Git can undo an edit of the checkout, and the default folder holds only earlier exports.
    new = (beside if options.out else {}) | ({} if checkout else in_upstream)
    write_all(new, in_upstream | beside)
    return [*in_upstream, *beside]


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT / "src"))  # this checkout's package, even where upstream's is installed
    sys.exit(main())
