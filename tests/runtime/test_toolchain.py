"""Where a kernel cannot be built, its calls go to native."""

import warnings
from unittest import mock

import pytest
import torch
import triton

import flag_gems
from flag_gems.dispatch import state
from flag_gems.kernels.common.pdl import launch_dependents
from flag_gems.runtime import c_compiler, device, executor, fallback, toolchain
from flag_gems.runtime.compat import driver
from flag_gems.runtime.fallback import UnsupportedError

from ..accuracy_utils import UNMEASURED, data, gems_assert_equal, indices, run_python
from ..calls import OVERLOADS, call_and_operands

REASON = "a kernel cannot be built: OSError: no compiler here"


@pytest.fixture
def attempts(either_executor, replan):
    """Makes every build fail, and lists the plans for which one was tried."""
    tried = []

    def fail(plan):
        if plan.launches:
            tried.append(plan)
            raise OSError("no compiler\nhere")
        return []

    replan.setattr(toolchain, "_reasons", {})
    replan.setattr(executor, "launchers_of", fail)
    replan.setattr(driver, "kernels_of", fail)
    return tried


def test_every_call_is_natives_with_one_warning(attempts):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for row in (row for row in OVERLOADS if row.is_planned and not row.is_sparse):
            (call, operands), name = call_and_operands(row), row.name
            with flag_gems.use_gems() as gems:
                found = call(*operands())
            gems_assert_equal(found, call(*operands()))
            assert (gems.report()[name]["gems"], list(gems.report()[name]["reasons"])) == (0, [REASON])
    assert sum(REASON in str(warning.message) for warning in caught) == 1


def test_a_failed_build_is_not_tried_again_and_strict_raises(attempts):
    x = data((9,))
    with pytest.warns(UserWarning, match="no compiler here.* kernel cache at"), flag_gems.use_gems():
        x.take(indices(9, (3,)))
    for length in (1, 50, 1500):
        index = indices(9, (length,))
        gems_assert_equal(flag_gems.take(x, index), x[index])
    assert len(attempts) == 1
    with flag_gems.use_gems(strict=True), pytest.raises(flag_gems.FallbackError, match=REASON):
        x.take(index)


@pytest.mark.filterwarnings("ignore:flag_gems leaves some calls")
def test_a_block_sparse_product_is_natives_too(attempts):
    sparse, dense = torch.eye(4, device=flag_gems.device).to_sparse_bsr(2), data((4, 3))
    with flag_gems.use_gems() as gems:
        gems_assert_equal(sparse @ dense, dense)
    assert gems.report()["mm"]["reasons"] == {REASON: 1}


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["no compiler", "an unusable cache", "a corrupt cache", "an old card"])
def test_real_faults(fault, tmp_path):
    script = """
        import sys, torch, flag_gems
        if sys.argv[1] == "an old card":
            torch.cuda.init()
            torch.cuda.get_device_capability = lambda *_: (6, 1)
        x = torch.arange(3, device="cuda")
        with flag_gems.use_gems() as gems:
            assert x.take(x).tolist() == x.gather(0, x).tolist() == [0, 1, 2]
        print(gems.report()["take"]["native"] if flag_gems.dispatch.state.overrides.registered else "unregistered")
    """
    environment = {"TRITON_CACHE_DIR": str(tmp_path / "cache"), "CXX": "false", **UNMEASURED}
    if fault == "no compiler":
        environment |= {"CC": None, "PATH": str(tmp_path)}
    elif fault == "an unusable cache":
        (tmp_path / "cache").touch()
    elif fault == "a corrupt cache":
        assert run_python("none", script=script, **environment).stdout.split() == ["0"]
        for path in (*tmp_path.rglob("*.cubin"), *tmp_path.rglob("*.so")):
            path.write_text("cut short")
    done = run_python(fault, script=script, **environment)
    assert done.stderr.count("Warning: flag_gems leaves") == 1
    assert "could not build its C++ executor" not in done.stderr
    assert done.stdout.split()[-1] == ("unregistered" if fault == "no compiler" else "1")


def test_with_a_c_compiler_triton_is_not_started_to_find_that_out(monkeypatch):
    monkeypatch.setattr(triton.runtime, "driver", spy := mock.Mock())
    assert c_compiler.why_triton_cannot_start.__wrapped__() is None
    assert not spy.mock_calls


@pytest.mark.parametrize("lack", ["no compiler", "a broken compiler", "no headers"])
@pytest.mark.parametrize("is_cached", [False, True])
def test_without_a_c_compiler_nothing_is_turned_on_unless_the_cache_will_do(lack, is_cached, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", {"no compiler": "missing", "a broken compiler": "false", "no headers": "true"}[lack])
    monkeypatch.setattr(c_compiler.sysconfig, "get_path", lambda *_: str(tmp_path))
    target = mock.Mock(side_effect=None if is_cached else RuntimeError("Failed to find C compiler"))
    monkeypatch.setattr(triton.runtime, "driver", mock.Mock(active=mock.Mock(get_current_target=target)))
    monkeypatch.setattr(device, "why_triton_cannot_start", c_compiler.why_triton_cannot_start.__wrapped__)
    monkeypatch.setattr(device, "INTERPRETED", False)
    monkeypatch.setattr(device, "GPU_COUNT", 1)
    fallback.warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            with flag_gems.use_gems() as gems:
                assert state.is_open() == is_cached
    assert len(caught) == (not is_cached)
    if not is_cached:
        assert ("Python.h" if lack == "no headers" else "a C compiler") in str(caught[0].message)
        assert "apt install" in str(gems.report())
        assert "cannot time a step while it is off" in str(flag_gems.compare(lambda: None))
        with pytest.raises(flag_gems.FallbackError, match="Triton needs"), flag_gems.use_gems(strict=True):
            pass


@pytest.mark.parametrize(
    ("name", "has_worked", "refuses"), [("fill", 1, True), ("fill_", 0, True), ("fill_", 1, False)]
)
@pytest.mark.filterwarnings("ignore:flag_gems leaves some calls")
def test_a_plain_operator_is_refused_unless_it_may_have_written(name, has_worked, refuses, monkeypatch):
    monkeypatch.setattr(toolchain, "_reasons", {})
    monkeypatch.setattr(toolchain, "has_loaded_a_kernel", lambda: has_worked)
    unbuildable = mock.Mock(**{"get_current_device.side_effect": OSError("no compiler here")})
    monkeypatch.setattr(triton.runtime.jit, "driver", mock.Mock(active=unbuildable))

    def function(is_valid):
        if not is_valid:
            raise OSError("of its own")
        triton.JITFunction(launch_dependents.fn)[(1,)](False)

    function.__name__ = name
    call = toolchain.refusing_failed_builds(function)
    with pytest.raises(OSError, match="of its own"):
        call(False)
    for _ in range(2):
        with pytest.raises(UnsupportedError if refuses else OSError, match="no compiler here"):
            call(True)
    assert unbuildable.get_current_device.call_count == (1 if refuses else 2)
