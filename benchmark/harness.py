"""Checks a list of cases, times them with and without our kernels, and prints upstream's table."""

import functools
import statistics
from dataclasses import dataclass, field

import pytest
import torch

import flag_gems
from flag_gems.dispatch.state import slows_pytorch

from . import timers
from .labels import label_of
from .shape_files import listed_specs

ROUNDS = 9  # the two sides take turns, so that the host's moods reach both
ROUNDS_OF_ONE_CALL = 27  # where a call is so long that it is a round by itself
COLUMNS = {  # a key of a row: its heading and its format
    "native_ms": ("Torch Latency (ms)", ".6f"),
    "gems_ms": ("Gems Latency (ms)", ".6f"),
    "speedup": ("Gems Speedup", ".3f"),
    "rival_ms": ("Rival Latency (ms)", ".6f"),
    "compiled_ms": ("torch.compile (ms)", ".6f"),
    "csr_ms": ("CSR (ms)", ".6f"),
    "gbps": ("Gems GBPS", ".1f"),
    "copy_share": ("Share of Copy", ".0%"),
    "tflops": ("Gems TFLOPS", ".1f"),
    "native_mb": ("Torch Peak (MB)", ".0f"),
    "gems_mb": ("Gems Peak (MB)", ".0f"),
}


@dataclass
class Settings:
    level: str
    mode: str
    warmup_ms: int
    measure_ms: int
    dtypes: list[torch.dtype]
    shapes: dict[str, list[list[int]] | None] = field(default_factory=dict)


def marked(names):
    """Parameters of a benchmark, each with the marker of the operator that its first word names."""
    return [pytest.param(name, marks=getattr(pytest.mark, name.split()[0].strip("_"))) for name in names]


class Benchmark:
    def __init__(self, settings, record):
        self.settings, self.record = settings, record
        self.names = set()  # of the benchmarks that have run

    @functools.cached_property
    def copy_gbps(self):
        return timers.copy_gbps()

    def run(self, name, make_case, specs, *, small, from_shape=tuple, mode=None, title=None):
        """Prints a table for each dtype. A spec holds the arguments that `make_case` takes after the dtype.

        Their names label the case in reports. `specs` is a list for all dtypes, or maps some dtypes to their lists.
        `small` stands in for it in the interpreter. `from_shape` makes a spec of a shape that the shape file lists
        under `name`.
        """
        settings, speedups, title = self.settings, [], title or name
        mode = mode or settings.mode
        self.names.add(name)
        for dtype in settings.dtypes:
            torch.manual_seed(0)
            chosen = specs.get(dtype, []) if isinstance(specs, dict) else specs
            if chosen and flag_gems.device != "cuda":
                chosen = small
            chosen = chosen[: 3 if settings.level == "core" else None]
            if (listed := listed_specs(settings.shapes, name, from_shape, make_case)) is not None:
                chosen = listed
            rows = [self._check_and_measure(make_case(dtype, *spec), dtype, mode) for spec in chosen]
            if rows and not timers.AVAILABLE:
                print(f"\n{title}, {dtype}: {len(rows)} checked, and not timed for want of a GPU")
            elif rows:
                for spec, row in zip(chosen, rows, strict=True):
                    if row["detail"].startswith("["):  # upstream's list of arguments, and not words
                        row["label"] = label_of(make_case, spec)
                self.add_table(title, dtype, mode, rows)
                speedups += [row["speedup"] for row in rows]
        if speedups:
            mean = statistics.geometric_mean(speedups)
            print(f"{title}: geometric mean speedup {mean:.3f}, worst {min(speedups):.3f}, {len(speedups)} rows")

    def add_table(self, title, dtype, mode, rows):
        """Prints and records rows, each with at least a `detail`, `native_ms` and `gems_ms`."""
        table = {"operator": title, "dtype": str(dtype), "mode": mode, "level": self.settings.level}
        for row in rows:
            row["speedup"] = row["native_ms"] / row["gems_ms"]
        text = format_table(table, rows)
        print(text)
        self.record.add({**table, "rows": rows}, text)

    def _check_and_measure(self, case, dtype, mode):
        case.check(dtype)
        if not timers.AVAILABLE:
            return None
        rounds = self._take_turns(case, mode)
        row = {"detail": case.detail} | {key: statistics.median(found) for key, found in rounds.items()}
        first_quartile, _, third_quartile = statistics.quantiles(rounds["gems_ms"])
        row["noise"] = (third_quartile - first_quartile) / row["gems_ms"]
        if case.moved_bytes:
            row["gbps"] = case.moved_bytes / row["gems_ms"] / 1e6
            row["copy_share"] = row["gbps"] / self.copy_gbps
        if case.flops:
            row["tflops"] = case.flops / row["gems_ms"] / 1e9
        return row

    def _take_turns(self, case, mode):
        """Each figure of each round."""

        def measure(side, timed):
            durations = self.settings.warmup_ms / ROUNDS, self.settings.measure_ms / ROUNDS
            rounds.setdefault(f"{side}_ms", []).append(timed.time(mode, *durations))
            if timed.shows_memory and f"{side}_mb" not in rounds:
                rounds[f"{side}_mb"] = [timers.peak_megabytes(timed.prepare())]

        rounds = {}
        for done in range(ROUNDS_OF_ONE_CALL):
            if done == ROUNDS and not (mode == "operator" and min(rounds["native_ms"]) > timers.LONG_CALL_MS):
                break
            assert not slows_pytorch(), "our Python kernels would slow PyTorch's: run without other threads"
            measure("native", case.stand_in or case)
            if case.rival:
                measure("rival", case.rival)
            for name, form in case.forms.items():
                measure(name, form)
            with flag_gems.use_gems(strict=True):
                measure("gems", case)
        return rounds


def format_table(table, rows):
    columns = {key: COLUMNS[key] for key in COLUMNS if key in rows[0]}
    header = (
        f"{'Status':<10}" + "".join(f" {heading:>20}" for heading, _ in columns.values()) + " " * 10 + "Size Detail"
    )
    lines = [
        "\nOperator: {operator}  Performance Test (dtype={dtype}, mode={mode}, level={level})".format(**table),
        header,
        "-" * len(header),
    ]
    for row in rows:
        figures = "".join(f" {row[key]:>20{style}}" for key, (_, style) in columns.items())
        lines.append(f"{'SUCCESS':<10}{figures}{' ' * 10}{row['detail']}")
    return "\n".join(lines) + "\n"
