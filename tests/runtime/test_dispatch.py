"""Contexts, reports and logs."""

import io
import json
import logging
import pickle
import threading

import pytest
import torch
import yaml

import flag_gems
from flag_gems import use_gems
from flag_gems.dispatch import counts, reports, state
from flag_gems.registry import NAMES

from ..accuracy_utils import UNMEASURED, aten, data, indices, run_python
from ..calls import OVERLOADS

GATHER_LINE = "[DEBUG] flag_gems.ops.gather.gather: GEMS GATHER"


def gather(dtype=torch.float32):
    return data((4,), dtype).gather(0, indices(4, (3,)))


@pytest.fixture
def ours(launches):
    """Runs a gather and says whether our kernel did it."""

    def probe():
        launches.clear()
        gather()
        return bool(launches)

    yield probe
    flag_gems.disable()


def test_contexts_nest_and_the_innermost_filter_decides(ours):
    with use_gems() as outer:
        with use_gems(exclude=["gather"]):
            assert not ours()
            with use_gems(include=["gather"]) as inner:
                assert ours()
        assert ours()
    assert not ours()
    assert (outer.report()["gather"]["gems"], inner.report()["gather"]["gems"]) == (2, 1)


def test_a_context_can_be_reused_and_reentered(ours):
    gems = use_gems()
    for _ in range(2):
        with gems:
            with gems:
                assert ours()
            assert ours()
        assert not ours()
    assert gems.report()["gather"]["gems"] == 4


def test_decorator(ours):
    assert use_gems()(ours)()
    assert not ours()
    with pytest.raises(TypeError, match="parentheses"):
        use_gems(ours)


def test_an_exception_closes_the_context(ours):
    with pytest.raises(ZeroDivisionError), use_gems():
        raise ZeroDivisionError
    assert not ours()


def test_enable_only_enable_and_disable(ours):
    flag_gems.enable()
    flag_gems.enable()
    assert ours()
    with use_gems(unused=["gather"]):
        assert not ours()
    flag_gems.enable(unused=["gather"])
    assert not ours()
    flag_gems.only_enable(include=["gather"])
    assert ours()
    assert (flag_gems.all_registered_ops(), flag_gems.all_registered_keys()) == (["gather"], ["gather", "gather.out"])
    with use_gems():
        flag_gems.disable()
        assert ours()
    assert not ours()
    with pytest.warns(UserWarning, match="enables none"):
        flag_gems.only_enable()
    assert not ours()


def test_everything_is_listed_while_nothing_is_enabled():
    assert flag_gems.all_registered_ops() == list(NAMES)
    assert flag_gems.all_registered_keys() == [row.overload for row in OVERLOADS]


def test_the_environment_turns_everything_off(ours, launches, monkeypatch):
    monkeypatch.setenv("FLAG_GEMS_DISABLE", "1")
    flag_gems.enable()
    with use_gems() as gems:
        assert not ours()
    flag_gems.gather(data((4,)), 0, indices(4, (3,)))
    assert not launches
    assert gems.report() == {}


def test_fallbacks_are_right_and_reported():
    x, index = data((4,), torch.complex64), indices(4, (3,))
    with use_gems() as gems:
        found = x.gather(0, index)
        gather()
    assert torch.equal(found, x[index])
    assert gems.report() == {"gather": {"gems": 1, "native": 1, "reasons": {"torch.complex64 data": 1}}}


def test_a_report_prints_as_a_table_and_is_saved_as_a_dict():
    with use_gems() as gems:
        assert str(gems.report()) == "No call reached an operator of flag_gems."
        gather(), gather(), gather(torch.complex64)
    report, saved = gems.report(), io.BytesIO()
    assert str(report).splitlines()[2].split() == ["gather", "2", "1"]
    assert str(report).splitlines()[-1] == "gather: PyTorch ran 1 call. Reason: torch.complex64 data"
    torch.save(report, saved)
    assert b"flag_gems" not in pickle.dumps(report)
    assert torch.load(io.BytesIO(saved.getvalue())) == json.loads(json.dumps(report)) == eval(repr(report)) == report
    assert yaml.safe_load(yaml.safe_dump(report)) == yaml.safe_load(yaml.dump(report)) == report


@pytest.mark.usefixtures("ours")
def test_the_packages_report_covers_enable():
    for _ in range(2):
        flag_gems.enable()
        gather()
        flag_gems.only_enable(include=["gather"])
        with use_gems():
            gather()
            assert flag_gems.report()["gather"]["gems"] == 2
        flag_gems.disable()
        with use_gems():
            gather()
            assert flag_gems.report()["gather"]["gems"] == 1
        assert flag_gems.report() == {"gather": {"gems": 2, "native": 0, "reasons": {}}}


def test_strict_raises_even_through_an_inner_context_or_a_backward():
    with use_gems(strict=True), use_gems(), pytest.raises(flag_gems.FallbackError, match=r"gather .*complex64"):
        gather(torch.complex64)
    loss = data((4,)).requires_grad_().gather(0, indices(4, (3,)), sparse_grad=True).sum()
    with use_gems(strict=True), pytest.raises(flag_gems.FallbackError, match="sparse_grad"):
        loss.backward()


def test_another_threads_context_changes_neither_our_filter_nor_our_strictness(ours):
    entered, finished = threading.Event(), threading.Event()

    def hold():
        with use_gems(include=["scatter"], strict=True):
            entered.set()
            finished.wait(60)

    thread = threading.Thread(target=hold)
    with use_gems():
        thread.start()
        entered.wait(60)
        try:
            assert ours()
            gather(torch.complex64)
        finally:
            finished.set()
            thread.join()


def test_an_excluded_backward_is_composed_of_our_scatter_add():
    with use_gems(exclude=["gather_backward"]) as gems:
        aten.gather_backward(data((3,)), data((4,)), 0, indices(4, (3,)), False)
    assert list(gems.report()) == ["scatter_add_"]


@pytest.mark.parametrize("executor", ["", "python"])
def test_entering_and_leaving_while_other_threads_run_operators(executor):
    script = """
        import os, threading, time, torch, flag_gems
        x = torch.arange(8.0, device=flag_gems.device)
        index, done, failures = x.long().flip(0), threading.Event(), []

        def work():
            try:
                while not done.is_set():
                    assert torch.equal(x.gather(0, index), x.flip(0))
                    assert torch.equal(torch.ops.aten.gather_backward(x, x, 0, index, False), x.flip(0))
            except BaseException as failure:
                failures.append(failure)

        with flag_gems.use_gems():  # compiles, which would outlast the loop below
            torch.ops.aten.gather_backward(x.gather(0, index), x, 0, index, False)
        flag_gems.disable()
        before = torch._C._dispatch_dump("aten::gather")
        threads = [threading.Thread(target=work) for _ in range(3)]
        for thread in threads:
            thread.start()
        gems = flag_gems.use_gems()
        for _ in range(200):
            with gems:
                time.sleep(0.001)
            flag_gems.disable()  # which must not remove an entry that a thread may be inside
        done.set()
        for thread in threads:
            thread.join()
        assert not failures, failures
        assert gems.report()["gather"]["gems"]
        with gems:
            inside = torch._C._dispatch_dump("aten::gather")
        flag_gems.disable()
        assert torch._C._dispatch_dump("aten::gather") == before, "Python's entries are still registered"
        assert (inside != before) == bool(os.environ["FLAG_GEMS_EXECUTOR"])
    """
    assert "Warning" not in run_python(script=script, FLAG_GEMS_EXECUTOR=executor).stderr


def test_without_a_gpu_or_the_interpreter_it_warns_once_and_leaves_native_alone():
    script = """
        import torch, flag_gems
        for _ in range(2):
            with flag_gems.use_gems(strict=True) as gems:
                assert torch.ones(2).gather(0, torch.tensor([1])) == 1
        assert flag_gems.gather(torch.ones(2), 0, torch.tensor([1])) == 1
        assert gems.report() == {}
    """
    done = run_python(
        script=script, TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES="", PYTHONWARNINGS="always", fresh=True
    )
    assert done.stderr.count("TRITON_INTERPRET=1 was not set") == 1


@pytest.mark.parametrize(("once", "lines"), [(False, 4), (True, 1)])
def test_record(tmp_path, once, lines):
    path = tmp_path / "new folder" / "ops.log"
    gems = use_gems(record=True, once=once, path=str(path))
    for _ in range(2):
        with gems:
            gather()
            gather(torch.complex64)  # native calls are not ours to log
            with use_gems(record=True, path=path):
                gather()
    with use_gems():
        gather()
    assert path.read_text().splitlines() == [GATHER_LINE] * lines
    logger = logging.getLogger("flag_gems")
    assert (logger.level, logger.propagate, logger.handlers) == (logging.NOTSET, True, [])


@pytest.mark.parametrize(
    "setting_up",
    [
        "logging.config.dictConfig({'version': 1})",
        "logging.config.dictConfig({'version': 1, 'root': {'level': 'DEBUG'}})",
        "logging.basicConfig(level='DEBUG'); logging.disable()",
    ],
)
def test_however_logging_is_set_up_records_are_whole_and_other_calls_skip_python(tmp_path, setting_up):
    script = f"""
        import logging.config, sys, torch, tests.conftest, flag_gems
        from flag_gems.runtime import executor
        x = torch.zeros(3, dtype=torch.int64, device=flag_gems.device)
        {setting_up}
        with flag_gems.use_gems():
            x.gather(0, x)
        assert not any(cache.plans for cache in executor._caches)
        with flag_gems.use_gems(record=True, path=sys.argv[1]):
            x.gather(0, x)
            {setting_up}
            x.gather(0, x)
    """
    assert "GEMS" not in run_python(str(tmp_path / "log"), script=script, **UNMEASURED).stderr
    assert (tmp_path / "log").read_text().splitlines() == [GATHER_LINE] * 2


def test_the_applications_own_handlers_still_get_the_lines_they_ask_for(tmp_path, caplog):
    with use_gems(record=True, path=tmp_path / "log"):
        gather()
        with caplog.at_level(logging.DEBUG):
            gather()
    assert [(record.funcName, record.message) for record in caplog.records] == [("gather", "GEMS GATHER")]


def test_logging_that_is_set_up_for_good_covers_calls_by_name(tmp_path, request):
    request.addfinalizer(lambda: state.standing_recordings.clear() or flag_gems.disable())
    for name, once in (("first", False), ("second", True)):
        flag_gems.setup_flaggems_logging(tmp_path / name, once=once)
        flag_gems.setup_flaggems_logging(tmp_path / "unused", record=False)
        with pytest.raises(IsADirectoryError):
            flag_gems.setup_flaggems_logging(tmp_path)
        for _ in range(2):
            flag_gems.gather(data((4,)), 0, indices(4, (3,)))
    assert {path.name: path.read_text().count(GATHER_LINE) for path in tmp_path.iterdir()} == {"first": 2, "second": 1}


@pytest.mark.usefixtures("ours")
def test_record_starts_the_default_file_afresh(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for _ in range(2):
        flag_gems.enable(record=True)
        gather()
        flag_gems.disable()
    assert (tmp_path / ".flaggems" / "oplist.log").read_text() == GATHER_LINE + "\n"


def test_an_unwritable_log_leaves_nothing_enabled(tmp_path, ours):
    with pytest.raises(IsADirectoryError), use_gems(record=True, path=tmp_path):
        pass
    assert not ours()


def test_a_context_counts_over_many_uses_and_many_reasons():
    gems, uses = use_gems(), 2 * reports.MOST_PERIODS + 3
    for number in range(uses):
        counts.count(("take", "between the uses"))
        with gems:
            counts.count(("take", None)), counts.count(("take", f"reason {number}"))
    reasons = {f"reason {number}": 1 for number in range(uses)}
    assert gems.report() == {"take": {"gems": uses, "native": uses, "reasons": reasons}}
