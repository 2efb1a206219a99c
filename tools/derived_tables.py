"""Rewrites the tables that are computed from the manual's records, and the plot of the README's jobs."""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import geometric_mean

from perf_report.markdown import as_text, lines, microseconds, run_of
from perf_report.plot import draw_jobs
from perf_report.records import Record, RecordError, read_publishable

ROOT = Path(__file__).resolve().parents[1]
RECORDS, PLOT = ROOT / "docs" / "records", ROOT / "docs" / "jobs.svg"
BASELINES = "Speed against eager PyTorch", "Speed against torch.compile"

Records = Mapping[str, Record]

# Device microseconds on an H200, by the dtype and the case. They are from runs in environments of their own.
FBGEMM = {
    ("float32", "4 tables of 1000000x128, 16384 bags of 20"): 688.5,
    ("float32", "4 tables of 1000000x128, 16384 bags of 20, evenly spread"): 1117.7,
    ("float32", "26 tables of 200000x128, 2048 bags of 20"): 600.4,
    ("float32", "26 tables of 200000x128, 16384 bags of 1"): 591.4,
    ("float32", "26 tables of 200000x128, 16384 bags of 20"): 3389.9,
    ("float32", "8 tables of 100000x16, 2048 bags of 20"): 172.2,
}
PYTORCH_2_14 = {
    ("float32", "1632960 rows, width 128, 507967 indices"): 239,
    ("float32", "16384 rows, width 4096, 4096 indices"): 64.2,
    ("float32", "8192 rows, width 1024, 16384 indices"): 50.1,
    ("float32", "50000 rows, width 256, 50000 indices"): 46.5,
    ("float32", "169343 rows, width 128, 2315598 indices"): 1000,
    ("bfloat16", "1632960 rows, width 128, 507967 indices"): 162,
    ("bfloat16", "16384 rows, width 4096, 4096 indices"): 35.7,
    ("bfloat16", "8192 rows, width 1024, 16384 indices"): 29.8,
    ("bfloat16", "4096 rows, width 2048, 32768 indices"): 86.5,
}
CUEMBED = {
    ("float32", "1000000 rows, width 128, 16384 bags, bag length 40, skewed"): 43.3,
    ("float32", "1000000 rows, width 128, 16384 bags, bag length 40, not skewed"): 88.8,
    ("float32", "1000000 rows, width 32, 65536 bags, bag length 20, skewed"): 29.5,
    ("float32", "1000000 rows, width 64, 262144 bags, bag length 1, skewed"): 45.2,
    ("float16", "2000000 rows, width 256, 65536 bags, bag length 64, skewed"): 237,
}


def figures_of(record: Record) -> dict[str, tuple[float, float, float]]:
    """Each job's speed against both baselines, and its share of eager PyTorch's peak memory."""
    found = {}
    for table in record.tables:
        row = table.rows[0]
        if not (row.compiled_ms and row.gems_mb and row.native_mb):
            raise RecordError(f"{table.title} lacks its compiled time or its memory")
        found[table.title] = row.speedup, row.compiled_ms / row.gems_ms, row.gems_mb / row.native_mb
    return found


def jobs(records: Records) -> str:
    rows = [
        (job, f"{eager:.1f}", f"{compiled:.1f}", f"{memory:.0%}")
        for job, (eager, compiled, memory) in figures_of(records["jobs"]).items()
    ]
    return lines(("Job", *BASELINES, "Peak memory against eager PyTorch"), ("---", *["---:"] * 3), *rows)


def against(library: str, theirs: Mapping[tuple[str, str], float], record: Record) -> str:
    """Our device times beside another library's."""
    if "H200" not in record.card:
        raise RecordError(f"the times of {library} are from an H200, and ours from {record.card}")
    ours = {
        (table.dtype, row.label or row.detail): row.gems_ms
        for table in record.tables
        for row in table.rows
        if table.mode == "device"
    }
    times = {case: (theirs[case] / 1e3, ours[case]) for case in theirs if case in ours}
    rows = [(*map(as_text, case), *map(microseconds, pair), f"{pair[0] / pair[1]:.2f}") for case, pair in times.items()]
    mean = "", "Geometric mean", "", "", f"{geometric_mean([their / our for their, our in times.values()]):.2f}"
    return lines(("dtype", "Case", library, "Ours", "Speedup"), ("---", "---", *["---:"] * 3), *rows, mean)


def break_even(records: Records) -> str:
    (table,) = [table for table in records["sparse"].tables if table.title.startswith("BlockSparseLinear")]
    speedups: defaultdict[str, dict[int, float]] = defaultdict(dict)
    for row in table.rows:
        ((side, percent),) = re.findall(r"block side (\d+), (\d+)% empty", row.label)
        speedups[f"{side}\N{MULTIPLICATION SIGN}{side}"][int(percent)] = row.speedup
    rows = []
    for block, by_percent in speedups.items():
        faster = [f"{percent}%" for percent, speedup in sorted(by_percent.items()) if speedup > 1]
        rows.append((block, [*faster, "never"][0], f"{by_percent[95]:.1f}"))
    return lines(("Block size", "Faster from this sparsity", "Speedup at 95% sparsity"), ("---", "---:", "---:"), *rows)


def sources(records: Records) -> str:
    by_run = defaultdict(list)
    for name, record in records.items():
        by_run[run_of(record)].append(f"[{name}](records/{name}.json)")
    return lines(("Measured on", "Records"), ("---", "---"), *[(run, ", ".join(own)) for run, own in by_run.items()])


# For each page, what writes the table between each `<!-- MARKER -->` and the next `<!-- end -->`.
TABLES: dict[str, dict[str, Callable[[Records], str]]] = {
    "README.md": {"jobs": jobs},
    "docs/pruned-layers.md": {"break-even": break_even},
    "docs/performance.md": {
        "FBGEMM": lambda records: against("FBGEMM", FBGEMM, records["tables"]),
        "PyTorch 2.14": lambda records: against("PyTorch 2.14", PYTORCH_2_14, records["specialists"]),
        "cuEmbed": lambda records: against("cuEmbed", CUEMBED, records["specialists"]),
        "records": sources,
    },
}


def with_current_tables(page: str, records: Records) -> str:
    def filled(region: re.Match[str]) -> str:
        return f"<!-- {region[1]} -->\n\n{TABLES[page][region[1]](records)}\n\n<!-- end -->"

    pattern = rf"(?ms)^<!-- ({'|'.join(map(re.escape, TABLES[page]))}) -->.*?^<!-- end -->"
    return re.sub(pattern, filled, (ROOT / page).read_text(encoding="utf-8"))


def main() -> None:
    try:
        records = {path.stem: read_publishable(path) for path in sorted(RECORDS.glob("*.json"))}
        pages = {page: with_current_tables(page, records) for page in TABLES}
    except RecordError as error:
        sys.exit(f"derived_tables.py: {error}")
    for page, text in pages.items():
        (ROOT / page).write_text(text, encoding="utf-8")
    draw_jobs({job: figures[:2] for job, figures in figures_of(records["jobs"]).items()}, BASELINES, PLOT)


if __name__ == "__main__":
    main()
