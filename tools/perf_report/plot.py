"""A comparison as a picture, with a panel for each table."""

import itertools
import textwrap
from pathlib import Path

import matplotlib
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .comparison import Comparison, Pair
from .sweeps import break_even, curves

ROW_INCHES, MARGIN_INCHES, SWEEP_INCHES = 0.32, 1.3, 4


def draw(comparison: Comparison, path: Path) -> None:
    sections = comparison.sections
    # Bars mark a regression, and curves cannot.
    sweeps = [not comparison.before and bool(curves(section.table.rows)) for section in sections]
    heights = [
        SWEEP_INCHES if is_sweep else MARGIN_INCHES + ROW_INCHES * len(section.pairs)
        for section, is_sweep in zip(sections, sweeps, strict=True)
    ]
    # Labels stay text, and the same record gives the same file.
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "flag_gems"}):
        figure = Figure(figsize=(8, sum(heights)), layout="constrained")
        panels = figure.subplots(len(sections), squeeze=False, height_ratios=heights)[:, 0]
        for axes, section, is_sweep in zip(panels, sections, sweeps, strict=True):
            (_draw_sweep if is_sweep else _draw_bars)(axes, section.pairs)
            axes.set_title(f"{section.table.operator}, {section.table.dtype}, {comparison.after.card}", fontsize=10)
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _draw_bars(axes: Axes, pairs: list[Pair]) -> None:
    """Both bars of a case are relative to the same native time, so that they differ only as our times do."""
    earlier = {n: pair.after.native_ms / pair.before.gems_ms for n, pair in enumerate(pairs) if pair.before}
    height, shift = (0.4, 0.2) if earlier else (0.7, 0.0)
    if earlier:
        axes.barh([n - shift for n in earlier], list(earlier.values()), height, color="silver", label="Before")
    for regressed, color, label in ((False, "tab:blue", "After"), (True, "tab:red", "Regression")):
        if later := {n + shift: pair.after.speedup for n, pair in enumerate(pairs) if pair.regressed == regressed}:
            bars = axes.barh(list(later), list(later.values()), height, color=color, label=label)
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.axvline(1, color="gray", linestyle="--")
    axes.set_yticks(range(len(pairs)), [textwrap.fill(pair.label, 50) for pair in pairs], fontsize=8)
    axes.set(xlabel="Speed over native", ylim=(len(pairs) - 0.5, -0.5), xmargin=0.1)
    if earlier:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)


def _draw_sweep(axes: Axes, pairs: list[Pair]) -> None:
    for (block, curve), marker in zip(curves(pair.after for pair in pairs).items(), itertools.cycle("os^D")):
        crossing = break_even(curve)
        label = block if crossing is None else f"{block}, ahead from {crossing:.0f}%"
        axes.plot([percent for percent, _ in curve], [1 / ratio for _, ratio in curve], marker=marker, label=label)
    axes.axhline(1, color="gray", linestyle="--")
    axes.set(xlabel="Empty blocks (%)", ylabel="Speed over the dense product", yscale="log")
    axes.yaxis.set(major_locator=ticker.LogLocator(2), major_formatter="{x:g}", minor_locator=ticker.NullLocator())
    axes.legend(title="Block size")
