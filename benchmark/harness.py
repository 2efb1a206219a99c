"""Checks a list of cases, times them with and without our kernels, and prints upstream's table."""

import functools
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
import yaml

import flag_gems
from flag_gems.dispatch.contexts import is_registered

from . import timers

ROUNDS = 9  # the two sides take turns, so that the host's moods reach both
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
COLUMNS = {  # a key of a row: its heading and its format
    "native_ms": ("Torch Latency (ms)", ".6f"),
    "gems_ms": ("Gems Latency (ms)", ".6f"),
    "speedup": ("Gems Speedup", ".3f"),
    "rival_ms": ("Rival Latency (ms)", ".6f"),
    "gbps": ("Gems GBPS", ".1f"),
    "copy_share": ("Share of Copy", ".0%"),
    "tflops": ("Gems TFLOPS", ".1f"),
}


@dataclass
class Settings:
    level: str
    mode: str
    warmup_ms: int
    measure_ms: int
    dtypes: list[torch.dtype]
    shapes: dict[str, list[list[int]]] = field(default_factory=dict)


@dataclass
class Case:
    function: Callable[..., torch.Tensor]
    args: tuple
    out_grad: torch.Tensor | None = None  # if given, `backward` is timed, to the first argument
    moved_bytes: int = 0  # each input read once and each output written once
    rival: "Case | None" = None  # what a user could write instead, timed natively
    note: str = ""
    flops: int = 0
    stand_in: "Case | None" = None  # what is timed as native, where native raises

    def prepare(self, dtype=None):
        """Returns the call to time, on fresh copies of the floating-point inputs."""
        args = [_fresh(arg, dtype) for arg in self.args]
        if self.out_grad is None:
            return functools.partial(self.function, *args)
        out, out_grad = self.function(args[0].requires_grad_(), *args[1:]), _fresh(self.out_grad, dtype)

        def backward():
            out.backward(out_grad, retain_graph=True)
            return args[0].grad

        return backward

    @property
    def detail(self):
        return f"{[arg.shape if isinstance(arg, torch.Tensor) else arg for arg in self.args]} {self.note}".rstrip()


def _fresh(arg, dtype):
    """A reference in another dtype is computed densely."""
    if not (isinstance(arg, torch.Tensor) and arg.is_floating_point()):
        return arg
    return arg.to_dense().to(dtype, copy=True) if dtype else arg.clone()


def randn(*shape, dtype):
    return torch.randn(shape, dtype=dtype, device=flag_gems.device)


def randint(bound, *shape):
    return torch.randint(bound, shape, device=flag_gems.device)


def zipf(bound, count):
    """Indices whose frequencies fall as those of words do."""
    ranks = (bound ** torch.rand(count, device=flag_gems.device, dtype=torch.float64)).long() - 1
    return torch.randperm(bound, device=flag_gems.device)[ranks]


def read_shapes(path):
    if path is None:
        return {}
    try:
        shapes = {name: entry["shapes"] for name, entry in yaml.safe_load(Path(path).read_bytes()).items()}
        return {name: [[int(size) for size in shape] for shape in listed] for name, listed in shapes.items()}
    except (OSError, yaml.YAMLError) as error:
        raise pytest.UsageError(f"Cannot read the shape file {path}: {error}") from None
    except (AttributeError, KeyError, TypeError, ValueError):
        raise pytest.UsageError(
            f"{path} must map each operator's name to `shapes:`, a list of lists of sizes"
        ) from None


class Benchmark:
    def __init__(self, settings, record):
        self.settings, self.record = settings, record

    @functools.cached_property
    def copy_gbps(self):
        return timers.copy_gbps()

    def run(self, name, make_case, specs, from_shape=tuple, mode=None, title=None):
        """Prints a table for each dtype in `specs`, which maps it to the further arguments of `make_case`.

        `from_shape` makes such arguments of a shape that the shape file lists under `name`.
        """
        settings, speedups = self.settings, []
        mode = mode or settings.mode
        for dtype in settings.dtypes:
            torch.manual_seed(0)
            chosen = specs.get(dtype, [])[: 3 if settings.level == "core" else None]
            if name in settings.shapes:
                chosen = [from_shape(shape) for shape in settings.shapes[name]]
            if rows := [self._measure(make_case(dtype, *spec), dtype, mode) for spec in chosen]:
                table = {"operator": title or name, "dtype": str(dtype), "mode": mode, "level": settings.level}
                text = format_table(table, rows)
                print(text)
                self.record.add({**table, "rows": rows}, text)
                speedups += [row["speedup"] for row in rows]
        if speedups:
            mean = statistics.geometric_mean(speedups)
            print(
                f"{title or name}: geometric mean speedup {mean:.3f}, worst {min(speedups):.3f}, {len(speedups)} rows"
            )

    def _measure(self, case, dtype, mode):
        def time(key, timed):
            durations = self.settings.warmup_ms / ROUNDS, self.settings.measure_ms / ROUNDS
            times.setdefault(key, []).append(getattr(timers, mode)(timed.prepare, *durations))

        _check(case, dtype)
        times = {}
        for _ in range(ROUNDS):
            assert not is_registered(), "we are still registered, which slows native: run without other threads"
            time("native_ms", case.stand_in or case)
            if case.rival:
                time("rival_ms", case.rival)
            with flag_gems.use_gems(strict=True):
                time("gems_ms", case)
        row = {"detail": case.detail} | {key: statistics.median(rounds) for key, rounds in times.items()}
        row["speedup"] = row["native_ms"] / row["gems_ms"]
        if case.moved_bytes:
            row["gbps"] = case.moved_bytes / row["gems_ms"] / 1e6
            row["copy_share"] = row["gbps"] / self.copy_gbps
        if case.flops:
            row["tflops"] = case.flops / row["gems_ms"] / 1e9
        return row


def _check(case, dtype):
    exact = case.prepare(torch.float64)()

    def error(result):
        return float((result.double() - exact).norm() / exact.norm())

    allowed = max(2 * error((case.stand_in or case).prepare()()), TOLERANCE[dtype])
    with flag_gems.use_gems(strict=True) as gems:
        result = case.prepare()()
    assert gems.report(), f"{case.detail} reaches no operator of ours"
    assert error(result) <= allowed, f"wrong result for {case.detail}"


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
