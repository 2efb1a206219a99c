"""No call waits for executor.cpp to be built, and none needs it."""

import hashlib

import pytest

from flag_gems.runtime import build, cpp_executor

from ..accuracy_utils import UNMEASURED, run_python

PROGRAM = """
    import pathlib, sys, time, torch, flag_gems
    from flag_gems.dispatch import state
    from flag_gems.runtime import cpp_executor
    from flag_gems.runtime import build

    build._target = lambda: pathlib.Path(sys.argv[1]) / "executor.so"
    x = torch.arange(4.0, device=flag_gems.device).requires_grad_()
    index, sparse = torch.tensor([3, 3, 0], device=x.device), torch.eye(4, device=x.device).to_sparse_bsr(2)

    def step():
        assert torch.autograd.grad(x.gather(0, index).sum(), x)[0].tolist() == [1, 0, 0, 2]
        assert (sparse @ x).tolist() == (sparse.to_dense() @ x).tolist() == [0, 1, 2, 3]
        assert x.cfloat().take(index).real.tolist() == [3, 3, 0]

    def by_name():
        y, ones = x.detach().clone(), torch.ones(3, device=x.device)
        assert flag_gems.index_add_(y, 0, index, ones, alpha=2).tolist() == [2, 1, 2, 7] and y._version == 1
        assert flag_gems.take(y.cfloat(), index).real.tolist() == [7, 7, 2]
        assert torch.autograd.grad(flag_gems.gather(x, 0, index).sum(), x)[0].tolist() == [1, 0, 0, 2]
"""


def test_python_runs_every_call_with_one_warning_if_the_build_fails(tmp_path):
    script = """
    for _ in range(2):
        with flag_gems.use_gems() as gems:
            step()
            assert cpp_executor.load(60) is None
            values = sparse.values().clone().requires_grad_()
            trained = torch.sparse_bsr_tensor(sparse.crow_indices(), sparse.col_indices(), values, sparse.shape)
            torch.mm(trained, x.detach()[:, None]).sum().backward()
            assert values.grad.tolist() == [[[0, 1]] * 2, [[2, 3]] * 2]
        by_name()
    assert gems.report()["gather_backward"]["gems"] == 1 and not state.slows_pytorch()
    """
    done = run_python(str(tmp_path), script=PROGRAM + script, CXX="sh -c 'echo a fatal error; exit 1'")
    assert done.stderr.count("could not build its C++ executor") == done.stderr.count("a fatal error") == 1
    assert "up to 9 times as long as PyTorch's" in done.stderr
    assert "apt install g++" in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_cause_that_stops_the_kernels_too_gets_their_warning_alone(tmp_path):
    script = """
    from flag_gems.runtime import executor

    executor.launchers_of = lambda plan: [open(f"{sys.argv[1]}/cc") for _ in plan.launches]
    assert cpp_executor.load(60) is None
    with flag_gems.use_gems():
        step(), step()
    """
    stderr = run_python(str(tmp_path), script=PROGRAM + script, CXX="false", **UNMEASURED).stderr
    assert (stderr.count("flag_gems leaves some calls"), stderr.count("could not build")) == (1, 0)


def test_calls_run_during_a_slow_build_and_move_to_its_result(tmp_path):
    script = """
    by_name()
    with flag_gems.use_gems() as gems:
        step()
        assert not state.overrides.entries.executor
        (pathlib.Path(sys.argv[1]) / "go").touch()
        assert cpp_executor.load(60)
        step(), step()
        assert cpp_executor.forget_plans()
    assert gems.report()["gather_backward"]["gems"] == gems.report()["take"]["native"] == 3
    assert not state.overrides.entries._in_python
    """
    slow_compiler = f"sh -c 'for _ in $(seq 3000); do [ -e ../go ] || sleep 0.1; done; cp {build._target()} built'"
    assert "could not build" not in run_python(str(tmp_path), script=PROGRAM + script, CXX=slow_compiler).stderr


DAMAGES = {
    "cut in half": lambda whole: whole[: len(whole) // 2],
    "zeros inside": lambda whole: whole[:4096] + bytes(4096) + whole[8192:],
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_executor_is_built_again(damage, tmp_path):
    (tmp_path / "executor.so").write_bytes(DAMAGES[damage](build._target().read_bytes()))
    script = """
    assert cpp_executor.load(60)
    with flag_gems.use_gems():
        step()
    """
    done = run_python(str(tmp_path), script=PROGRAM + script, CXX=f"sh -c 'cp {build._target()} built'", **UNMEASURED)
    assert "could not build" not in done.stderr


@pytest.mark.parametrize("fault", ["no compiler", "a foreign library", "an unwritable cache"])
def test_a_warning_names_what_is_in_the_way(fault, tmp_path, monkeypatch):
    target = tmp_path / "cache" / "executor.so"
    monkeypatch.setattr(build, "_target", lambda: target)
    if fault == "no compiler":
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CXX", raising=False)
    elif fault == "a foreign library":
        target.parent.mkdir()
        target.write_text("whole" + hashlib.sha256(b"whole").hexdigest())
    else:
        target.parent.touch()
    attempt = build.Build()
    with pytest.warns(match="no C.. compiler" if fault == "no compiler" else str(target.parent)) as caught:
        attempt.poll(), attempt.warn(), attempt.poll(), attempt.warn()
    assert (attempt.library, attempt.is_running, target.exists()) == (None, False, False)
    assert len(caught) == 1


def test_the_environment_turns_the_cpp_executor_off(tmp_path):
    script = """
    with flag_gems.use_gems() as gems:
        step()
    assert gems.report()["gather"]["gems"] == 1 and cpp_executor.load(60) is None and not state.slows_pytorch()
    """
    done = run_python(str(tmp_path), script=PROGRAM + script, FLAG_GEMS_EXECUTOR="python", **UNMEASURED)
    assert "flag_gems" not in done.stderr
    assert not list(tmp_path.iterdir())


def test_pythons_entries_outlive_a_context_until_they_have_cost_as_much_as_registering_them(tmp_path):
    script = """
    from flag_gems.dispatch.overrides import MOST_IDLE_CALLS

    def registrations():
        return list(state.overrides.entries._in_python.values())

    for _ in range(3):
        with flag_gems.use_gems() as gems:
            step()
            attached = registrations()
        assert gems.report()["gather_backward"]["gems"] == 1
        for _ in range(2):  # a context for each step registers nothing, even if calls lie between the steps
            for _ in range(MOST_IDLE_CALLS - 1):
                x.take(index)
            with flag_gems.use_gems():
                assert registrations() == attached != []
        for _ in range(2 * MOST_IDLE_CALLS):
            assert x.take(index).tolist() == [3, 3, 0]
        assert not registrations()
    flag_gems.enable(), flag_gems.disable()
    assert not registrations()

    # PyTorch's backward of gather calls scatter_add_, and the outer entry must not be removed from under it.
    with flag_gems.use_gems():
        pass
    for _ in range(MOST_IDLE_CALLS):
        assert torch.ops.aten.gather_backward(x.detach()[:3], x.detach(), 0, index, False).tolist() == [2, 0, 0, 1]
    """
    run_python(str(tmp_path), script=PROGRAM + script, FLAG_GEMS_EXECUTOR="python")


def test_any_other_executor_is_refused(monkeypatch):
    monkeypatch.setenv("FLAG_GEMS_EXECUTOR", "pyton")
    with pytest.raises(ValueError, match="'python' or unset"):
        cpp_executor.is_wanted()
