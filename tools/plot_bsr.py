"""Plots the speed of `bsr @ dense` against the dense product, from a JSON record of benchmark/perf_bsr.py.

python tools/plot_bsr.py docs/bsr.json docs/bsr.svg    # needs matplotlib
"""

import argparse
import itertools
import json
import re
from pathlib import Path
from typing import Any

Curve = list[tuple[int, float]]  # percent of blocks that are empty, and our time over the dense product's


def read_curves(record: dict[str, Any]) -> dict[str, Curve]:
    """For each block size, in the record's first sweep."""
    curves: dict[str, Curve] = {}
    for row in next((table["rows"] for table in record["tables"] if table["operator"] == "bsr @ dense"), []):
        block, percent = re.findall(r"(\d+x\d+) blocks, (\d+)% empty", row["detail"])[0]
        curves.setdefault(block, []).append((int(percent), row["gems_ms"] / row["rival_ms"]))
    return {block: sorted(curve) for block, curve in curves.items()}


def break_even(curve: Curve) -> float | None:
    """Time falls about linearly with sparsity, so the crossing is interpolated. None if it lies outside the sweep."""
    for (before, slower), (after, faster) in itertools.pairwise(curve):
        if slower >= 1 > faster:
            return before + (after - before) * (slower - 1) / (slower - faster)
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("record", type=Path)
    parser.add_argument("plot", type=Path)
    options = parser.parse_args()
    try:
        curves = read_curves(record := json.loads(options.record.read_bytes()))
    except (OSError, ValueError, LookupError, TypeError) as error:
        parser.error(f"{options.record} is no benchmark record: {error!r}")
    if not curves:
        parser.error(f"{options.record} has no table of bsr @ dense")

    from matplotlib import pyplot, ticker

    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    for block, curve in curves.items():
        crossing = break_even(curve)
        label = block if crossing is None else f"{block}, ahead from {crossing:.0f}%"
        axes.plot([percent for percent, _ in curve], [1 / ratio for _, ratio in curve], marker="o", label=label)
    axes.axhline(1, color="gray", linestyle="--")
    axes.set(xlabel="Empty blocks (%)", ylabel="Speed over the dense product", yscale="log", title=record["card"])
    axes.yaxis.set(major_locator=ticker.LogLocator(2), major_formatter="{x:g}", minor_locator=ticker.NullLocator())
    axes.legend(title="Block size")
    with pyplot.rc_context({"svg.fonttype": "none", "svg.hashsalt": "bsr"}):
        figure.savefig(options.plot, metadata={"Date": None})


if __name__ == "__main__":
    main()
