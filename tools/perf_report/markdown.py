"""A comparison as a pull request's Performance section."""

import re
from collections.abc import Callable, Sequence
from statistics import geometric_mean

from .comparison import Comparison, Pair, Section, by_title
from .records import Record

TIMERS = {"kernel": "device time", "device": "device time alone", "operator": "wall time", "cudagraph": "graph replays"}


def report(comparison: Comparison) -> str:
    after, before = comparison.after, comparison.before
    runs = f"After: {run_of(after)}. Before: {run_of(before)}." if before else f"Measured on {run_of(after)}."
    legend = "Times are in microseconds, and speedups are over PyTorch. The bandwidth limit is that of a large copy."
    parts = ["### Performance", *[f"> **Warning:** {doubt}" for doubt in doubts(comparison)], f"{runs}\n{legend}"]
    if comparison.compared:
        parts.append(f"Slower by more than the noise: {comparison.regressions} of {len(comparison.compared)} cases.")
    for section in comparison.sections:
        table = section.table
        timer = TIMERS.get(table.mode) or as_text(table.mode)
        parts += [f"#### {as_text(table.title)}, {as_text(table.dtype)}, {timer}", tabulate([section], bool(before))]
    return "\n\n".join(parts) + "\n"


def doubts(comparison: Comparison) -> list[str]:
    """Reasons not to trust the comparison."""
    after, before, found = comparison.after, comparison.before, []
    if before is None:
        return []
    if before.card != after.card:
        found.append(f"The records come from different cards: {as_text(before.card)} and {as_text(after.card)}.")
    if before.versions != after.versions:
        found.append("The records come from different versions of torch or Triton.")
    if not comparison.compared:
        found.append("The records have no case in common.")
    elif comparison.dropped:
        found.append(f"Cases that were measured before but not after: {comparison.dropped}.")
    return found


def tabulate(sections: Sequence[Section], has_before: bool = False) -> str:
    """One table. It leaves out each column that would be empty, and has a mean only for cases of one operator."""
    pairs = [pair for section in sections for pair in section.pairs]
    tables = [section.table for section in sections for _ in section.pairs]

    def if_they_differ(names: list[str]) -> list[str]:
        return [*map(as_text, names), ""] if len(set(names)) > 1 else []

    def column(figure: Callable[[Pair], float | None], style: Callable[[float], str], mean: bool = False) -> list[str]:
        figures = [figure(pair) for pair in pairs]
        known = [value for value in figures if value is not None]
        last = style(geometric_mean(known)) if mean and known else ""
        return ["" if value is None else style(value) for value in figures] + [last]

    columns = {
        "Operator": if_they_differ([table.title for table in tables]),
        "dtype": if_they_differ([table.dtype for table in tables]),
        "Case": [as_text(pair.label) for pair in pairs] + ["Geometric mean"],
        "PyTorch": column(lambda pair: pair.after.native_ms, microseconds),
        "Before": column(lambda pair: pair.before.gems_ms if pair.before else None, microseconds),
        "After" if has_before else "Ours": column(lambda pair: pair.after.gems_ms, microseconds),
        "Speedup": column(lambda pair: pair.after.speedup, _ratio, mean=True),
        "Of bandwidth limit": column(lambda pair: pair.after.copy_share, "{:.0%}".format),
        "Change in time": column(lambda pair: pair.time_ratio, lambda ratio: f"{ratio - 1:+.1%}", mean=True),
        "Noise": column(lambda pair: pair.noise if pair.before else None, "{:.1%}".format),
        "Rival": column(lambda pair: pair.after.rival_ms, microseconds),
        "torch.compile": column(lambda pair: pair.after.compiled_ms, microseconds),
        "CSR": column(lambda pair: pair.after.csr_ms, microseconds),
        "TFLOPS": column(lambda pair: pair.after.tflops, "{:.0f}".format),
        "PyTorch peak MB": column(lambda pair: pair.after.native_mb, "{:.0f}".format),
        "Our peak MB": column(lambda pair: pair.after.gems_mb, "{:.0f}".format),
        "Verdict": ["**regression**" if pair.regressed else "" for pair in pairs] + [""],
    }
    shown = {heading: cells for heading, cells in columns.items() if any(cells)}
    rule = ["---" if heading in ("Operator", "dtype", "Case", "Verdict") else "---:" for heading in shown]
    rows = list(zip(*shown.values(), strict=True))[: -1 if "Operator" in shown else None]
    return lines(list(shown), rule, *rows)


def summarise(sections: Sequence[Section]) -> str:
    """A row for each operator, over all its cases and dtypes."""
    rows = []
    for title, parts in by_title(sections).items():
        cases = [pair.after for section in parts for pair in section.pairs]
        speedups, times = [case.speedup for case in cases], [case.gems_ms for case in cases]
        figures = [_ratio(figure(speedups)) for figure in (geometric_mean, min, max)]
        span = f"{microseconds(min(times))} to {microseconds(max(times))}"
        leads = [case.rival_ms / case.gems_ms for case in cases if case.rival_ms]
        rows.append([as_text(title), str(len(cases)), span, *figures, _ratio(geometric_mean(leads)) if leads else ""])
    headings = ["Operator", "Cases", "Our times", "Speedup, geometric mean", "Worst", "Best", "Over the rival"]
    shown = len(headings) - (not any(row[-1] for row in rows))
    return lines(*[cells[:shown] for cells in (headings, ["---", *["---:"] * 6], *rows)])


def lines(*rows: Sequence[str]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


def as_text(text: str) -> str:
    """A code span, in which nothing is markup, a link or a mention. Even there, a bar would end a table's cell."""
    text = " ".join(text.split()).replace("|", "\N{BROKEN BAR}")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"


def run_of(record: Record) -> str:
    versions = f"torch {as_text(record.versions['torch'])}, Triton {as_text(record.versions['triton'])}"
    commit = record.commit and re.sub(r"^([0-9a-f]{10})[0-9a-f]+", r"\1", record.commit)
    return f"{as_text(record.card)}, {versions}" + (f", commit {as_text(commit)}" if commit else "")


def microseconds(milliseconds: float) -> str:
    return f"{1e3 * milliseconds:.{0 if milliseconds >= 0.1 else 1}f}"


def _ratio(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio >= 0.01 else "under 0.01"
