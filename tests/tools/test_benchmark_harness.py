"""The harness's checks, table and record, with a timer that measures nothing."""

import importlib.util
import itertools
import json
import re

import pytest
import torch

import flag_gems
from benchmark import (
    cases,
    harness,
    labels,
    perf_bsr,
    perf_first_call,
    perf_gather,
    perf_jobs,
    perf_models,
    perf_switching,
    perf_tables,
    records,
    shape_files,
    timers,
)
from flag_gems.dispatch import state
from flag_gems.dispatch.state import is_open
from flag_gems.registry import NAMES
from perf_report.records import read_record

from ..accuracy_utils import UNMEASURED, run_python


@pytest.fixture
def bench(tmp_path, monkeypatch):
    ours = itertools.cycle([0.5, 0.4, 0.6])
    for timer in ("kernel", "operator"):
        monkeypatch.setattr(timers, timer, lambda *_: next(ours) if is_open() else 1.0)
    monkeypatch.setattr(timers, "peak_megabytes", lambda _: 30 if is_open() else 40)
    monkeypatch.setattr(timers, "copy_gbps", lambda: 1.0)
    monkeypatch.setattr(timers, "AVAILABLE", True)
    monkeypatch.setattr(harness, "slows_pytorch", is_open)  # pytest-xdist's thread keeps us registered
    shape_file = tmp_path / "shapes.yaml"
    shape_file.write_text("gather_backward:\n  shapes:\n    - [6, 5]\n  shape_desc: M, N\n")
    settings = harness.Settings("core", "kernel", 1, 1, [torch.float32], shape_files.read_shapes(shape_file))
    return harness.Benchmark(settings, records.Record("json", tmp_path / "out" / "record.json"))


def test_table_and_record(bench, capsys):
    perf_gather.test_gather_backward_as_in_pr_363(bench)
    title, header, _, row = capsys.readouterr().out.strip().splitlines()[:4]
    assert (
        title == "Operator: gather_backward backward  Performance Test (dtype=torch.float32, mode=kernel, level=core)"
    )
    assert " ".join(header.split()) == (
        "Status Torch Latency (ms) Gems Latency (ms) Gems Speedup Gems GBPS Share of Copy Size Detail"
    )
    assert " ".join(row.split()).startswith("SUCCESS 1.000000 0.500000 2.000 0.0 0% [torch.Size([6, 5]), ")
    bench.record.save()
    record = json.loads(bench.record.path.read_text())
    assert (record["format_version"], record["versions"]["flag_gems"]) == (1, flag_gems.__version__)
    assert record["tables"][0]["rows"][0]["speedup"] == 2
    assert re.fullmatch(r"shape 6x5, dim \d, index shape \dx\d", record["tables"][0]["rows"][0]["label"])
    assert read_record(bench.record.path).tables[0].rows[0].noise == pytest.approx(0.4)


def test_block_sparse_cases(bench, capsys):
    bench.settings.shapes = {"linear": [[32, 64, 8, 16, 32, 25]], "bsr": [[32, 64, 8, 16, 25]]}
    perf_bsr.test_bsr_by_block_size_and_sparsity(bench)
    perf_bsr.test_linear(bench)
    perf_bsr.test_the_input_gradient_of_linear(bench)
    assert capsys.readouterr().out.count("Gems TFLOPS") == 3
    assert ["rival_ms" in table["rows"][0] for table in bench.record.tables] == [True, False, False]


def test_a_model_shows_its_peak_memory(bench, capsys):
    bench.settings.shapes = {"DLRM": [[2, 9, 4, 3, 2]]}
    perf_models.test_recommender(bench)
    assert "Gems Peak (MB)" in capsys.readouterr().out
    row = bench.record.tables[0]["rows"][0]
    assert (row["native_mb"], row["gems_mb"]) == (40, 30)
    assert row["gems_ms"] == 0.5


def test_tables_are_timed_against_a_loop_of_bags(bench):
    bench.settings.shapes = {"EmbeddingBagCollection": [[2, 9, 4, 3, 2]]}
    perf_tables.test_a_step_of_all_tables(bench, "Adagrad", "operator")
    (row,) = bench.record.tables[0]["rows"]
    assert (row["detail"], row["speedup"]) == ("2 tables of 9x4, 3 bags of 2", 2)
    assert ("rival_ms" in row) == bool(importlib.util.find_spec("fbgemm_gpu"))


def test_a_recommender_with_a_collection_is_checked_against_the_plain_one(bench, monkeypatch, capsys):
    monkeypatch.setattr(timers, "AVAILABLE", False)
    bench.settings.shapes = {"DLRM": [[2, 9, 4, 3, 2]]}
    perf_jobs.test_recommender(bench, "collected")
    assert "Recommender with EmbeddingBagCollection, torch.float32: 1 checked" in capsys.readouterr().out


def test_a_graph_model_is_also_timed_compiled_and_with_csr(bench, capsys):
    bench.settings.shapes = {"GraphSAGE": [[8, 12, 4]]}
    perf_jobs.test_whole_graph(bench, "GraphSAGE")
    assert re.search(r"torch.compile \(ms\) +CSR \(ms\)", capsys.readouterr().out)
    bench.record.save()
    row = read_record(bench.record.path).tables[0].rows[0]
    assert (row.compiled_ms, row.csr_ms, row.gems_ms) == (1, 1, 0.5)


def test_no_side_meets_a_length_twice(bench, monkeypatch):
    monkeypatch.setattr(timers, "each_once", lambda calls: len([call() for call in calls]))
    seen, x, index = {False: [], True: []}, cases.randn(5, dtype=torch.float32), cases.randint(5, 3)

    def call(x, length=None):
        seen[is_open()] += [length] if length else []
        return x.gather(0, index)

    def run(lengths):
        case = cases.Case(call, (x,), series=cases.Series(lambda length: (x, length), lengths, calls_a_round=2))
        bench.run("gather", lambda dtype: case, [()], small=[()], mode="operator")

    run(range(1, 100))
    assert seen[False] == seen[True]
    assert len(set(seen[True])) == len(seen[True]) == 3 * (1 + harness.ROUNDS)
    with pytest.raises(AssertionError, match="too few lengths"):
        run(range(1, 20))


@pytest.mark.parametrize(("milliseconds", "rounds"), [(20, 9), (21, 27)])
def test_long_calls_get_more_rounds(milliseconds, rounds, bench, monkeypatch):
    sides = []
    monkeypatch.setattr(timers, "operator", lambda *_: sides.append(is_open()) or milliseconds)
    bench.settings.shapes = {"DLRM": [[2, 9, 4, 3, 2]]}
    perf_models.test_recommender(bench)
    assert sides == [False, True] * rounds


def test_a_first_call_runs_in_a_process_of_its_own(tmp_path):
    names = ["take", "mm", "embedding_renorm_"]  # the last of which differs from PyTorch by roundings
    assert [row["detail"] for row in perf_first_call.first_calls(names, tmp_path, (64, 64))] == names


def test_switching_is_recorded(bench, monkeypatch):
    monkeypatch.setattr(perf_switching.subprocess, "check_output", lambda *_, **__: json.dumps(perf_switching.rows()))
    perf_switching.test_switching(bench)
    bench.record.save()
    assert [row.native_ms for row in read_record(bench.record.path).tables[0].rows] == [1] * 2


def test_a_context_for_each_step_is_timed_against_one_for_all(monkeypatch):
    contexts = []
    monkeypatch.setattr(perf_switching, "PAIRS", 3)
    monkeypatch.setattr(timers, "each_once", lambda calls: [call() for call in calls] and (2 if is_open() else 5))
    assert perf_switching.one_context_and_many(lambda: contexts.append(state.openings[-1])) == (2, 5)
    assert len(set(contexts)) == 1 + 3 * (1 + perf_switching.STEPS)


def test_a_case_is_labelled_after_the_parameters_that_make_it():
    def case(dtype, name, rows, index_shape, percent_empty, skewed, shuffled, unused=3): ...

    label = labels.label_of(case, ("take", 10, (2, 3), 90, True, False))
    assert label == "take, 10 rows, index shape 2x3, 90% empty, skewed, not shuffled"


@pytest.mark.long
def test_without_a_gpu_every_benchmark_checks_its_small_cases():
    no_gpu = {"TRITON_INTERPRET": None, "CUDA_VISIBLE_DEVICES": ""}
    options = "-p", "no:cacheprovider", "--dtypes=float32", "--dtypes=bfloat16"
    output = run_python("-m", "pytest", "benchmark", *options, **no_gpu, **UNMEASURED).stdout
    assert "gather_backward, torch.bfloat16: 1 checked, and not timed" in output
    assert "Performance Test" not in output


def test_every_operator_has_a_benchmark():
    script = """
        import pytest

        class Markers:
            def pytest_collection_finish(self, session):
                print(*[f"<{mark.name}>" for item in session.items for mark in item.iter_markers()])

        pytest.main(["benchmark", "--collect-only", "-qq", "-p", "no:cacheprovider"], [Markers()])
    """
    marked = re.findall(r"<(\w+)>", run_python(script=script, **UNMEASURED).stdout)
    assert [name for name in NAMES if name.strip("_") not in marked] == [], "no benchmark/perf_*.py has these markers"


@pytest.mark.parametrize("is_model", [False, True])
def test_a_wrong_result_is_not_timed(bench, is_model):
    x, index = cases.randn(5, dtype=torch.float32), cases.randint(5, 3)

    def wrong(x):
        return x.gather(0, index) + is_open()

    case = perf_models.ModelCase(lambda: [wrong(x)]) if is_model else cases.Case(wrong, (x,))
    with pytest.raises(AssertionError, match="wrong result"):
        bench.run("gather", lambda dtype: case, [()], small=[()])


@pytest.mark.parametrize(
    "content",
    [
        "gather: [",
        "gather: [[1, 2]]",
        "",
        "gather: {shapes: [a]}",
        'gather: {shapes: ["128", "256"]}',
        "[" * 5000,
        "#" * 2**20,
    ],
    ids=lambda content: content[:40],
)
def test_a_broken_shape_file_is_named(tmp_path, content):
    (tmp_path / "shapes.yaml").write_text(content)
    with pytest.raises(pytest.UsageError, match=r"shapes\.yaml"):
        shape_files.read_shapes(tmp_path / "shapes.yaml")


def test_a_shape_file_with_foreign_entries_is_used_and_they_are_named(tmp_path):
    (tmp_path / "shapes.yaml").write_text(
        """
        index_add_: {shapes: [[7, 3, 5], [7, 3], [6, 2, 4]]}
        index_add: {shapes: [[7, 3, 5]]}
        IndexPutBenchmark: {shapes: [[[32, 32], [[8], [2, 8]], [8], false]]}
        embedding_dense_backward: {shapes: [[[32, 32], [[8]]]]}
        """
    )
    files = "benchmark/perf_index_add.py", "benchmark/perf_embedding.py"
    options = "-p", "no:cacheprovider", "--dtypes", "float32", f"--shape_file={tmp_path / 'shapes.yaml'}"
    output = run_python(
        "-m", "pytest", *files, *options, TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES="", **UNMEASURED
    ).stdout
    assert "index_add_, torch.float32: 2 checked" in output
    assert "[7, 3] is left out: index_add_ takes rows, width, " in output
    assert "embedding_dense_backward is left out" in output
    assert "takes the shape file's index_add (did you mean index_add_?), IndexPutBenchmark." in output
