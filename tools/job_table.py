"""Rewrites the README's table of whole jobs, and its plot, from their record."""

import re
from pathlib import Path

from perf_report.plot import draw_jobs
from perf_report.records import Record, read_record

ROOT = Path(__file__).resolve().parents[1]
README, RECORD, PLOT = ROOT / "README.md", ROOT / "docs" / "records" / "jobs.json", ROOT / "docs" / "jobs.svg"
BASELINES = "Speed against eager PyTorch", "Speed against torch.compile"


def figures_of(record: Record) -> dict[str, tuple[float, float, float]]:
    """Each job's speed against both baselines, and its share of eager PyTorch's peak memory."""
    found = {}
    for table in record.tables:
        row = table.rows[0]
        if not (row.compiled_ms and row.gems_mb and row.native_mb):
            raise ValueError(f"{table.title} lacks its compiled time or its memory")
        found[table.title] = row.speedup, row.compiled_ms / row.gems_ms, row.gems_mb / row.native_mb
    return found


def with_current_table(readme: str, record: Record) -> str:
    lines = [f"| Job | {' | '.join(BASELINES)} | Peak memory against eager PyTorch |", "| --- | ---: | ---: | ---: |"]
    for job, (eager, compiled, memory) in figures_of(record).items():
        lines.append(f"| {job} | {eager:.1f} | {compiled:.1f} | {memory:.0%} |")
    table = "\n".join(["<!-- jobs -->", "", *lines, "", "<!-- end -->"])
    return re.sub(r"(?s)<!-- jobs -->.*?<!-- end -->", lambda _: table, readme)


if __name__ == "__main__":
    jobs = read_record(RECORD)
    README.write_text(with_current_table(README.read_text(encoding="utf-8"), jobs), encoding="utf-8")
    draw_jobs({job: figures[:2] for job, figures in figures_of(jobs).items()}, BASELINES, PLOT)
