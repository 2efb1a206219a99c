"""Rewrites the first table of docs/operators.md from the registry and the table of samples."""

import inspect
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MANUAL = ROOT / "docs" / "operators.md"


def with_current_table(manual: str) -> str:
    from flag_gems.registry import NAMES
    from flag_gems.sample_calls import entry_of

    rows = [
        f"| {', '.join(f'`{name}`' for name in NAMES if entry_of(name) is entry)} | {inspect.getdoc(entry) or ''} |"
        for entry in dict.fromkeys(map(entry_of, NAMES))
    ]
    table = "".join(" ".join(row.split()) + "\n" for row in ["| Functions | Reached by |", "| --- | --- |", *rows])
    return re.sub(r"(?m)(^\|.*\n)+", lambda _: table, manual, count=1)


def update() -> None:
    before = MANUAL.read_text(encoding="utf-8")
    if (after := with_current_table(before)) != before:
        MANUAL.write_text(after, encoding="utf-8")
        print(f"Rewrote the table in {MANUAL.relative_to(ROOT)}.", flush=True)


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT / "src"))
    update()
