"""The harness's checks, table and record, with a timer that measures nothing."""

import json

import pytest
import torch

import flag_gems
from benchmark import harness, perf_bsr, perf_gather, records, timers
from flag_gems.dispatch.contexts import is_open
from tools import plot_bsr

from .accuracy_utils import ROOT


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(timers, "kernel", lambda *_: 0.5 if is_open() else 1.0)
    monkeypatch.setattr(harness, "is_registered", is_open)  # pytest-xdist's thread keeps us registered
    shape_file = tmp_path / "shapes.yaml"
    shape_file.write_text("gather_backward:\n  shapes:\n    - [6, 5]\n  shape_desc: M, N\n")
    settings = harness.Settings("core", "kernel", 1, 1, [torch.float32], harness.read_shapes(shape_file))
    return harness.Benchmark(settings, records.Record("json", tmp_path / "out" / "record.json"))


def test_table_and_record(bench, capsys):
    perf_gather.test_gather_backward_as_in_pr_363(bench)
    title, header, _, row = capsys.readouterr().out.strip().splitlines()[:4]
    assert (
        title == "Operator: gather_backward backward  Performance Test (dtype=torch.float32, mode=kernel, level=core)"
    )
    assert " ".join(header.split()) == "Status Torch Latency (ms) Gems Latency (ms) Gems Speedup Size Detail"
    assert " ".join(row.split()).startswith("SUCCESS 1.000000 0.500000 2.000 [torch.Size([6, 5]), ")
    bench.record.save()
    record = json.loads(bench.record.path.read_text())
    assert (record["format_version"], record["versions"]["flag_gems"]) == (1, flag_gems.__version__)
    assert record["tables"][0]["rows"][0]["speedup"] == 2


def test_block_sparse_cases(bench, capsys):
    bench.settings.shapes = {"linear": [[32, 64, 8, 16, 32, 25]], "bsr": [[32, 64, 8, 16, 25]]}
    perf_bsr.test_bsr_by_block_size_and_sparsity(bench)
    perf_bsr.test_linear(bench)
    perf_bsr.test_the_input_gradient_of_linear(bench)
    assert capsys.readouterr().out.count("Gems TFLOPS") == 3
    assert ["rival_ms" in table["rows"][0] for table in bench.record.tables] == [True, False, False]


def test_the_documented_break_even_points_follow_from_the_record():
    curves = plot_bsr.read_curves(json.loads((ROOT / "docs" / "bsr.json").read_text()))
    manual = (ROOT / "docs" / "performance.md").read_text(encoding="utf-8").replace("\N{MULTIPLICATION SIGN}", "x")
    assert len(curves) == len(perf_bsr.BLOCKS)
    for block, curve in curves.items():
        assert f"| {block} | {plot_bsr.break_even(curve):.0f}%" in manual


def test_a_wrong_result_is_not_timed(bench):
    def case(dtype):
        args = harness.randn(5, dtype=dtype), harness.randint(5, 3)
        return harness.Case(lambda x, index: x.gather(0, index) + is_open(), args)

    with pytest.raises(AssertionError, match="wrong result"):
        bench.run("gather", case, {torch.float32: [()]})


@pytest.mark.parametrize("content", ["gather: [", "gather: [[1, 2]]", "", "gather: {shapes: [a]}"])
def test_a_broken_shape_file_is_named(tmp_path, content):
    (tmp_path / "shapes.yaml").write_text(content)
    with pytest.raises(pytest.UsageError, match=r"shapes\.yaml"):
        harness.read_shapes(tmp_path / "shapes.yaml")
