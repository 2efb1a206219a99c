"""Interrupts, tracing, and other overrides of the same operators, under either kind of dispatcher entry."""

import textwrap

import pytest
import torch

from ..accuracy_utils import UNMEASURED, run_python

PROGRAM = """
    import sys, torch, flag_gems
    from flag_gems.dispatch import state
    from flag_gems.runtime import cpp_executor

    in_python = sys.argv[1] == "python"
    assert in_python != bool(cpp_executor.load(600))
    key = flag_gems.device.upper()
    x, index = torch.ones(1, device=flag_gems.device), torch.zeros(1, dtype=torch.int64, device=flag_gems.device)

    def both_forms():  # one that we run, and one that we pass on
        return [int(data.scatter_add(0, index, data).real) for data in (x, x.cfloat())]
"""
either_entries = pytest.mark.parametrize("entries", ["C++", "python"])


def run(script, entries, *arguments, **environment):
    environment["FLAG_GEMS_EXECUTOR"] = "python" if entries == "python" else None
    return run_python(entries, *arguments, script=textwrap.dedent(PROGRAM) + textwrap.dedent(script), **environment)


@either_entries
def test_an_interrupt_at_any_line_leaves_nothing_on(entries, tmp_path):
    script = """
        import gc, itertools
        from flag_gems.dispatch import counts

        def with_statement():
            with flag_gems.use_gems(include=names, record=True, path=sys.argv[2]):
                pass

        def enable_and_disable():
            flag_gems.only_enable(include=names)
            flag_gems.disable()

        def interrupt_at(step, program):
            steps = itertools.count()

            def trace(frame, event, _):
                if event in ("call", "line") and next(steps) == step:
                    raise KeyboardInterrupt
                return trace if "flag_gems" in frame.f_code.co_filename else None

            sys.settrace(trace)
            try:
                program()
            except KeyboardInterrupt as interrupt:
                return interrupt  # which keeps its frames alive, as a notebook does
            finally:
                sys.settrace(None)

        names = ["scatter_add"]
        enable_and_disable()
        before = torch._C._dispatch_dump_table("aten::scatter_add")
        for program in (with_statement, enable_and_disable):
            program()
            for step in itertools.count():
                if not (interrupt := interrupt_at(step, program)):
                    break
                if program is enable_and_disable:
                    flag_gems.disable()
                totals = counts.snapshot()
                assert both_forms() == [2, 2] and counts.snapshot() == totals and not state.openings, step
                with flag_gems.use_gems(include=names) as gems:
                    del interrupt
                    assert both_forms() == [2, 2]
                assert gems.report()["scatter_add"]["gems"] == 1, step
            assert step > 100
        gc.collect()
        flag_gems.disable()
        assert torch._C._dispatch_dump_table("aten::scatter_add") == before
    """
    run(script, entries, str(tmp_path / "log"), **UNMEASURED)


def test_a_context_that_is_entered_without_a_with_statement_stays_open():
    script = """
        import contextlib
        gems = flag_gems.use_gems()
        assert hasattr(gems, "__exit__")
        gems.__enter__()
        assert state.openings
        gems.__exit__(None, None, None)
        with contextlib.ExitStack() as stack:
            with gems:
                stack.enter_context(gems)
            assert state.openings
        assert not state.openings
    """
    run(script, "C++")


def test_a_compiled_function_may_open_a_context():
    script = """
        def inside(x):
            with flag_gems.use_gems():
                return x.gather(0, index) + 1

        for function in (inside, flag_gems.use_gems()(lambda x: x.gather(0, index) + 1)):
            compiled = torch.compile(function, backend="eager")
            assert compiled(x) == compiled(x) == 2 and not state.openings
    """
    run(script, "C++", **UNMEASURED)


@either_entries
def test_tracing_inside_a_context_leaves_no_route_to_its_entries(entries):
    script = """
        import tqdm
        from torch.nn import functional
        from flag_gems.registry import NAMES

        tqdm.tqdm.monitor_interval = 0  # its thread would keep the entries

        def loss(a, b, index):
            terms = a.mm(b), a.addmm(a, b), a[None].bmm(b[None]), a.baddbmm(a[None], b[None]), a.mv(b[0]), a @ b
            terms += a[0].addmv(a, b[0]), (a * 2).addmm_(a, b), functional.linear(a, b, b[0])
            terms += a.gather(0, index), functional.embedding(index, b), a[index]
            return sum(term.square().sum() for term in terms)

        def check_compiled_gradients():
            torch.compiler.reset()
            compiled = torch.compile(loss, dynamic=True, backend="aot_eager", fullgraph=True)
            torch.testing.assert_close(torch.autograd.grad(compiled(a, b, index), (a, b)), wanted)

        torch.manual_seed(0)
        a, b = (torch.randn(3, 3, device=x.device, dtype=torch.float64, requires_grad=True) for _ in range(2))
        index = torch.randint(3, (3, 3), device=x.device)
        wanted = torch.autograd.grad(loss(a, b, index), (a, b))
        with flag_gems.use_gems():
            check_compiled_gradients()
            attached = list(state.overrides.entries._in_python)
            for entry in attached:  # as a trace that met each of them would
                key = torch._C._dispatch_key_parse(entry.key)
                entry.overload._dispatch_cache.setdefault(key, key)
        if in_python:
            overloads = {entry.overload for entry in attached}
            assert not state.slows_pytorch() and len(overloads) > len(NAMES)
            assert not any(overload._dispatch_cache for overload in overloads)
        check_compiled_gradients()
    """
    run(script, entries, **UNMEASURED)


@either_entries
def test_another_override_may_come_and_go(entries):
    script = """
        def override(added):
            theirs, beneath = torch.library.Library("aten", "IMPL"), torch.library.get_kernel("aten::scatter_add", key)
            kernel = lambda keys, *arguments: beneath.call_boxed(keys, *arguments) + added
            theirs.impl("scatter_add", kernel, key, with_keyset=True, allow_override=True)
            return theirs

        before, below = torch._C._dispatch_dump("aten::scatter_add"), override(10)
        with flag_gems.use_gems():
            assert both_forms() == [2, 12]
        flag_gems.disable()
        assert both_forms() == [12, 12]
        with flag_gems.use_gems() as gems:
            below._destroy()
            assert both_forms() == both_forms() == [2, 2]
            above = override(100)
            assert both_forms() == [102, 102]
        flag_gems.disable()
        assert both_forms() == [102, 102]
        with gems:
            assert both_forms() == [102, 102]
            above._destroy()
        assert gems.report()["scatter_add"]["gems"] == gems.report()["scatter_add"]["native"] == 4
        flag_gems.disable()
        assert both_forms() == [2, 2] and (torch._C._dispatch_dump("aten::scatter_add") == before) == in_python
    """
    run(script, entries)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch has no such routers")
@either_entries
def test_torchs_own_router_may_be_switched_off_and_on(entries):
    script = """
        from torch._native import registry

        registry.register_op_override("triton", "aten", "scatter_add", key, lambda *_: False, lambda *_: None)
        registry._register_all_overrides()
        for calls_inside in (False, True):
            with flag_gems.use_gems():
                registry.deregister_op_overrides(disable_op_symbols="scatter_add")
                registry.reenable_op_overrides(enable_op_symbols="scatter_add")
                assert not calls_inside or both_forms() == [2, 2]
            assert both_forms() == [2, 2]
            with flag_gems.use_gems() as gems:
                assert both_forms() == [2, 2]
            assert gems.report()["scatter_add"]["gems"] == 1
            assert both_forms() == [2, 2]
    """
    run(script, entries)
