"""Upstream's benchmark flags, and a marker for each operator. With no GPU, small cases are checked but not timed."""

import os

import pytest
import torch

if not torch.cuda.device_count():
    os.environ.setdefault("TRITON_INTERPRET", "1")

from flag_gems.dispatch.state import wait_for_executor
from flag_gems.registry import NAMES

from .harness import Benchmark, Settings
from .records import Record
from .shape_files import read_shapes, warn_of_unused

MODES = ("kernel", "device", "operator", "cudagraph")
EARLIER_MODES = {"cuda": "kernel", "cpu": "operator"}
DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in (torch.float16, torch.float32, torch.bfloat16)}


def pytest_addoption(parser):
    add = parser.addoption
    add("--level", default="comprehensive", choices=["core", "comprehensive"], help="core runs fewer shapes")
    add("--mode", default="kernel", choices=[*MODES, *EARLIER_MODES], help="what is timed")
    add("--warmup", default=1000, type=int, help="milliseconds of warm-up for each timing")
    add("--iter", default=100, type=int, help="milliseconds of measurement for each timing")
    add("--dtypes", action="append", choices=[*DTYPES, *map(str, DTYPES.values())], help="repeatable")
    add("--shape_file", help="YAML file that maps an operator's name to its `shapes`")
    add("--seed", default=0, type=int, help="the first seed of the random calls")
    add("--arch", choices=["sm80"], help="run the code and the rules of an A100 on a newer card")
    add("--record", default="none", choices=["none", "log", "json"], help="also write the results to --output")
    add("--output", help="by default benchmark_result.log or benchmark_result.json")


def pytest_configure(config):
    if arch := config.getoption("--arch"):
        os.environ["TRITON_OVERRIDE_ARCH"] = arch
    for marker in {name.strip("_") for name in NAMES} | {"gather_reduce"}:
        config.addinivalue_line("markers", f"{marker}: benchmarks of {marker}, in place or not")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    def markers(item):
        return {mark.name for mark in item.iter_markers()} - {"parametrize"}

    covered = {marker for item in items if item.path.stem != "perf_samples" for marker in markers(item)}
    items[:] = [item for item in items if item.path.stem != "perf_samples" or not markers(item) & covered]


@pytest.fixture(scope="session")
def bench(request):
    option = request.config.getoption
    settings = Settings(
        level=option("--level"),
        mode=EARLIER_MODES.get(option("--mode"), option("--mode")),
        warmup_ms=option("--warmup"),
        measure_ms=option("--iter"),
        dtypes=[DTYPES[name.removeprefix("torch.")] for name in option("--dtypes") or DTYPES],
        shapes=read_shapes(option("--shape_file")),
    )
    wait_for_executor(patience=120)
    record = Record(option("--record"), option("--output"))
    benchmark = Benchmark(settings, record)
    yield benchmark
    record.save()
    warn_of_unused(settings.shapes, benchmark.names)


@pytest.fixture
def deterministic_mode(monkeypatch):
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def _show_tables(capsys):
    """Tables reach the terminal without -s."""
    yield
    with capsys.disabled():
        print(capsys.readouterr().out, end="")
