"""A comparison as a picture: a panel for each table, or for a large record, a line for each operator."""

import itertools
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import matplotlib
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .comparison import Comparison, Pair, by_title
from .sweeps import break_even, curves

ROW_INCHES, MARGIN_INCHES, SWEEP_INCHES = 0.32, 1.3, 4
PAGE_INCHES, LINE_INCHES = 12, 0.2
MARKS: dict[str, dict[str, Any]] = {
    "Geometric mean": {"marker": "|", "color": "black", "s": 120},
    "Regression": {"marker": "x", "color": "tab:red", "s": 50},
}


# Labels stay text, and the same record gives the same file.
SETTINGS: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "flag_gems"}


def draw(comparison: Comparison, path: Path) -> None:
    with matplotlib.rc_context(SETTINGS):
        _save(_panels(comparison) or _overview(comparison), path)


def draw_jobs(speeds: Mapping[str, Sequence[float]], baselines: Sequence[str], path: Path) -> None:
    """For each job, a bar for each baseline."""
    with matplotlib.rc_context(SETTINGS):
        figure = Figure(figsize=(8, MARGIN_INCHES + ROW_INCHES * len(speeds)), layout="constrained")
        axes, height = figure.subplots(), 0.8 / len(baselines)
        for k, baseline in enumerate(baselines):
            places = [job + (k + 0.5) * height - 0.4 for job in range(len(speeds))]
            bars = axes.barh(places, [figures[k] for figures in speeds.values()], height, label=baseline)
            axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        axes.axvline(1, color="gray", linestyle="--", zorder=0)
        axes.set_yticks(range(len(speeds)), list(speeds), fontsize=9)
        axes.set(xlabel="Times as fast with flag_gems", ylim=(len(speeds) - 0.5, -0.5), xmargin=0.08)
        figure.legend(loc="outside upper right", ncols=len(baselines), fontsize=9, frameon=False)
        _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _panels(comparison: Comparison) -> Figure | None:
    """None if they would not fit on a page."""
    sections = comparison.sections
    # Bars mark a regression, and curves cannot.
    sweeps = [not comparison.before and bool(curves(section.table.rows)) for section in sections]
    heights = [
        SWEEP_INCHES if is_sweep else MARGIN_INCHES + ROW_INCHES * len(section.pairs)
        for section, is_sweep in zip(sections, sweeps, strict=True)
    ]
    if sum(heights) > PAGE_INCHES:
        return None
    figure = Figure(figsize=(8, sum(heights)), layout="constrained")
    panels = figure.subplots(len(sections), squeeze=False, height_ratios=heights)[:, 0]
    for axes, section, is_sweep in zip(panels, sections, sweeps, strict=True):
        (_draw_sweep if is_sweep else _draw_bars)(axes, section.pairs)
        axes.set_title(f"{section.table.title}, {section.table.dtype}, {comparison.after.card}", fontsize=10)
    return figure


def _overview(comparison: Comparison) -> Figure:
    """A dot for each case, coloured by its dtype."""
    operators = by_title(comparison.sections)
    dtypes = list(dict.fromkeys(section.table.dtype for section in comparison.sections))
    dots: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
    for line, sections in enumerate(operators.values()):
        for section in sections:
            height = line + 0.6 * ((dtypes.index(section.table.dtype) + 0.5) / len(dtypes) - 0.5)
            dots[section.table.dtype] += [(pair.after.speedup, height) for pair in section.pairs]
            dots["Regression"] += [(pair.after.speedup, height) for pair in section.pairs if pair.regressed]
        mean = geometric_mean(pair.after.speedup for section in sections for pair in section.pairs)
        dots["Geometric mean"].append((mean, line))

    figure = Figure(figsize=(10, MARGIN_INCHES + LINE_INCHES * len(operators)), layout="constrained")
    axes = figure.subplots()
    for name in filter(dots.get, [*dtypes, *MARKS]):
        axes.scatter(*zip(*dots[name], strict=True), label=name, **MARKS.get(name, {"s": 10}))
    axes.axvline(1, color="gray", linestyle="--")
    axes.set_yticks(range(len(operators)), list(operators), fontsize=8)
    axes.set(xlabel="Speed over PyTorch", xscale="log", ylim=(len(operators) - 0.5, -0.5), axisbelow=True)
    axes.xaxis.set(major_locator=ticker.LogLocator(2), major_formatter="{x:g}", minor_locator=ticker.NullLocator())
    axes.grid(color="gainsboro")
    axes.set_title(comparison.after.card, fontsize=10)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)
    return figure


def _draw_bars(axes: Axes, pairs: list[Pair]) -> None:
    """Both bars of a case are relative to the same time of PyTorch's, so that they differ only as our times do."""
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
    axes.set(xlabel="Speed over PyTorch", ylim=(len(pairs) - 0.5, -0.5), xmargin=0.1)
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
