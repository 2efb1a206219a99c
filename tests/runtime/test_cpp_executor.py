"""executor.cpp runs calls of a known class without Python, and they behave as if Python had run them."""

import logging
import math
import sys
import threading

import pytest
import torch
from torch.nn import functional

import flag_gems
from flag_gems.runtime import executor, fallback
from flag_gems.runtime.compat import driver

from ..accuracy_utils import ALL_DTYPES, DEVICE, aten, data, determinism, gems_assert_equal, indices, run_python
from ..blocks import blocks
from ..calls import call_and_operands, for_overloads
from ..conftest import CPP_EXECUTOR, ON_GPU
from ..modules.layers import pruned, step

pytestmark = pytest.mark.skipif(ON_GPU and not driver.AVAILABLE, reason="needs an NVIDIA card and a known Triton")


@pytest.fixture
def python_calls(replan):
    """The overloads for which executor.cpp has called Python, be it for a plan or for a result."""
    seen = []

    class Spy(list):
        def __getitem__(self, number):
            seen.append(super().__getitem__(number).overload)
            return super().__getitem__(number)

    entries = CPP_EXECUTOR._entries
    CPP_EXECUTOR._entries = Spy(entries)
    yield seen
    CPP_EXECUTOR._entries = list(CPP_EXECUTOR._entries)


@pytest.mark.sanitize
@pytest.mark.usefixtures("with_smem")
@pytest.mark.parametrize("deterministic", [False, True])
@for_overloads(lambda row: row.is_planned)
def test_every_row_runs_new_sizes_without_python(row, deterministic, python_calls):
    (call, operands), name = call_and_operands(row), row.name

    def longer():
        """A lone value on the host stays, since plans tell 0, 1 and negative ones apart."""
        pairs = zip(operands(10), operands(14, seed=1), strict=True)
        return [first if getattr(first, "ndim", None) == 0 else second for first, second in pairs]

    expected = call(*longer())
    with determinism(deterministic), flag_gems.use_gems(include=[name], strict=True) as gems:
        call(*operands(10))
        assert python_calls
        python_calls.clear()
        found = call(*longer())
    assert not python_calls
    assert gems.report() == {name: {"gems": 2, "native": 0, "reasons": {}}}
    row.assert_agrees(found, expected)


# Each takes a table, indices of its rows, a row for each, and a number that changes.
OTHER_FORMS = {
    "alpha": lambda x, i, v, k: x.index_add(0, i, v, alpha=k / 2),
    "a scalar": lambda x, i, v, k: x.index_fill(0, i, k),
    "a value on the host": lambda x, i, v, k: x.index_put((i,), torch.tensor(k / 2)),
    "an index on the host": lambda x, i, v, k: x[i.cpu()],
    "a source that must be copied": lambda x, i, v, k: x.put(i[:4], v[:2, :2], accumulate=True),
    "one tensor twice": lambda x, i, v, k: x[(i := i % 4), i],
    "a mask": lambda x, i, v, k: v[i % 2 == 0],
    "a write under a mask": lambda x, i, v, k: v.index_put((i % 2 == 0,), x[0]),
    "an out to resize": lambda x, i, v, k: torch.index_select(x, 0, i, out=x.new_empty(0)),
    "a sort and a workspace": lambda x, i, v, k: aten.embedding_dense_backward(v, i, 5001 + k, k, False),
    "bags": lambda x, i, v, k: functional.embedding_bag(i, x, torch.arange(3, device=DEVICE) * k, mode="max"),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("call", OTHER_FORMS.values(), ids=OTHER_FORMS)
def test_other_forms_run_without_python_too(call, python_calls):
    for number in (3, 5):
        arguments = data((20 + number, 8)), torch.arange(18 + number, device=DEVICE), data((18 + number, 8)), number
        expected = call(*arguments)
        python_calls.clear()
        with flag_gems.use_gems(strict=True):
            gems_assert_equal(call(*arguments), expected)
        assert bool(python_calls) == (number == 3)


def layer_step(tokens):
    return step(pruned(), data((tokens, 48), limit=1))


def graph_step(edges):
    x = data((6, 4)).requires_grad_()
    result = flag_gems.fused.gather_reduce(x, indices(6, (edges,)), indices(5, (edges,)), 5)
    return result, *torch.autograd.grad(result.sum(), x)


@pytest.mark.parametrize(
    ("name", "run", "calls"), [("block_sparse_linear", layer_step, 3), ("gather_reduce", graph_step, 2)]
)
def test_our_own_operators_are_counted_without_python_unless_it_is_needed(
    name, run, calls, python_calls, caplog, tmp_path
):
    with flag_gems.use_gems(include=["take"], strict=True) as gems:
        run(20)
        assert python_calls
        python_calls.clear()
        run(22)
        assert not python_calls
        assert not any(cache.plans for cache in executor._caches)
        with flag_gems.use_gems(include=["take"], record=True, path=tmp_path / "log"):
            run(22)
        with caplog.at_level(logging.DEBUG):
            run(22)
    assert (tmp_path / "log").read_text().count(line := f"GEMS {name.upper()}") == caplog.messages.count(line) == calls
    assert gems.report() == {name: {"gems": 4 * calls, "native": 0, "reasons": {}}}


@pytest.mark.parametrize("run", [layer_step, graph_step])
def test_the_switch_reaches_known_calls_of_our_own_operators(run, launches, replan):
    run(20)
    assert launches
    launches.clear()
    replan.setenv("FLAG_GEMS_DISABLE", "1")
    run(20)
    assert not launches


def test_a_block_sparse_layer_leaves_only_its_autograd_function_to_python(python_calls):
    weight = blocks((32, 48), (16, 16))
    for tokens in (20, 22):
        x = data((tokens, 48)).requires_grad_()
        python_calls.clear()
        with flag_gems.use_gems(strict=True):
            functional.linear(x, weight).backward(torch.ones(tokens, 32, device=DEVICE))
    assert python_calls == [aten.linear.default]
    assert not any(cache.plans for cache in executor._caches)
    gems_assert_equal(x.grad, weight.to_dense().sum(0).expand(tokens, -1))


@pytest.mark.parametrize("namespace", [torch, aten], ids=["unboxed", "boxed"])
def test_dense_products_pass_the_entries_for_trained_values(namespace, python_calls):
    def products():
        matrix = leaf * 2
        batch, vector = matrix[None], matrix[0]
        found = [namespace.mm(matrix, matrix), namespace.bmm(batch, batch), namespace.mv(matrix, vector)]
        for name, arguments in {
            "addmm": [matrix] * 3,
            "baddbmm": [batch] * 3,
            "addmv": [vector, matrix, vector],
        }.items():
            found.append(getattr(namespace, name)(*arguments, beta=2, alpha=3))
            found.append(getattr(arguments[0].clone(), f"{name}_")(*arguments[1:], beta=2, alpha=3))
        return *found, *torch.autograd.grad(sum(item.sum() for item in found), leaf)

    leaf = data((4, 4)).requires_grad_()
    expected = products()
    with flag_gems.use_gems(strict=True):
        torch.testing.assert_close(products(), expected, rtol=0, atol=0)
    assert not python_calls


@pytest.mark.gpu
def test_tma_and_pdl_launches_run_without_python(launches, python_calls):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper")
    sparse = blocks((1024, 1024), (128, 128), torch.float16)
    for columns in (4096 + 128, 4096 + 384):
        dense = data((1024, columns), torch.float16, limit=1)
        python_calls.clear()
        with flag_gems.use_gems(strict=True):
            found = sparse @ dense
        gems_assert_equal(found, sparse.to_dense() @ dense)
    assert not python_calls
    assert launches[-1].variant.launch_pdl
    assert launches[-1].arguments["TILE"][-1]  # which is whether it uses TMA


def outcome(call):
    try:
        return repr(call().tolist())
    except RuntimeError as error:
        return "overflow" if "overflow" in str(error) else error


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_scalars_are_converted_as_native_converts_them(dtype):
    x, index = data((2,), dtype), torch.ones(1, dtype=torch.int64, device=DEVICE)
    values = [2, -2, 127, 200, -200, 300, 2**31, 2**53 + 1, -(2**63), 2.5, -0.3, -1.5, 1e-9, 65504.0, 65519.0, 1e39]
    for value in (*values, 1 + 2**-8 + 2**-40, math.inf, -math.inf, math.nan, True):
        with flag_gems.use_gems(strict=True):
            found = outcome(lambda value=value: x.index_fill(0, index, value))
        assert found == outcome(lambda value=value: x.index_fill(0, index, value)), value


def test_fallbacks_are_counted_without_python_unless_they_are_forbidden(python_calls):
    x, index = data((4,), torch.complex64), indices(4, (3,))
    with flag_gems.use_gems() as gems:
        found = [x.take(index) for _ in range(3)]
        assert len(python_calls) == 1
        with flag_gems.use_gems(strict=True), pytest.raises(flag_gems.FallbackError, match="complex64"):
            x.take(index)
    assert gems.report()["take"] == {"gems": 0, "native": 3, "reasons": {"torch.complex64 data": 3}}
    assert torch.equal(found[-1], x[index])


def test_calls_too_large_to_describe_go_to_python(python_calls):
    x, index = data((2,) + (1,) * 59), indices(1, (3,))
    for _ in range(2):
        python_calls.clear()
        with flag_gems.use_gems(strict=True):
            found = x[(index.view(3, *[1] * 29),) * 40]
    assert python_calls
    gems_assert_equal(found.flatten(), x.flatten()[index])


def test_logs_and_filters_reach_a_known_call(tmp_path, python_calls, caplog):
    x, index = data((4,)).requires_grad_(), indices(4, (3,))

    def step():
        python_calls.clear()
        x.gather(0, index).sum().backward()
        return len(python_calls)

    with flag_gems.use_gems(strict=True) as gems:
        assert [step() for _ in range(3)][-1] == 0
        with flag_gems.use_gems(record=True, path=tmp_path / "log"):
            step()
        with caplog.at_level(logging.DEBUG):
            step()
        with flag_gems.use_gems(include=["take"]):
            assert step() == 0
        assert step() == 0
    assert (tmp_path / "log").read_text().count("GEMS GATHER") == 2
    assert caplog.messages == ["GEMS GATHER", "GEMS GATHER BACKWARD"]
    assert gems.report()["gather_backward"]["gems"] == 6


def test_memory_that_is_copied_on_write_is_copied_first():
    x, index, src = data((8, 8)), indices(8, (5,)), torch.ones(5, 8, device=DEVICE)
    with flag_gems.use_gems(strict=True):
        x.index_add_(0, index, src)
        before, lazy = x.tolist(), x._lazy_clone()
        lazy.index_add_(0, index, src)
    assert x.tolist() == before != lazy.tolist()


def test_no_reference_is_leaked():
    x, index, src = tensors = data((8, 8)), indices(8, (5,)), data((5, 8))
    counts = []
    with flag_gems.use_gems(strict=True):
        for _ in range(3):
            counts.append([(sys.getrefcount(tensor), tensor._use_count()) for tensor in tensors])
            assert x.index_add_(0, index, src) is x
            result, clone = x.index_add(0, index, src), x.clone()
            assert (sys.getrefcount(result), result._use_count()) == (sys.getrefcount(clone), clone._use_count())
    assert counts[0] == counts[-1]


def test_calls_work_while_python_ends():
    script = """
        import atexit, torch, flag_gems
        from flag_gems.runtime import cpp_executor

        class Late:
            def __del__(self, x=torch.arange(3, device=flag_gems.device)):
                print(x.take(x[1:]).tolist())

        atexit.register(lambda: Late() and None)
        cpp_executor.load(60)
        flag_gems.enable()
        Late.cycle = Late()
    """
    assert run_python(script=script, fresh=True).stdout.splitlines() == ["[1, 2]"] * 2


def test_torchscript_keeps_its_own_values_on_the_stack():
    script = torch.jit.CompilationUnit("def f(x, i):\n    return (x * 2) + x.take(i), x.take(i).take(i)\n")
    x, index = data((4,)), indices(4, (4,))
    expected = x * 2 + x[index], x[index][index]
    with flag_gems.use_gems(strict=True) as gems:
        found = script.f(x, index)
    assert gems.report()["take"]["gems"]
    gems_assert_equal(torch.stack(found), torch.stack(expected))


def test_a_plan_with_unknown_kernel_parameters_goes_to_python(python_calls, launches, replan):
    replan.setattr(driver, "kernels_of", lambda plan: None)
    x, index = data((4,)), indices(4, (3,))
    with flag_gems.use_gems(strict=True):
        found = [x.take(index) for _ in range(3)]
    assert (len(python_calls), len(launches)) == (4, 3)
    gems_assert_equal(found[-1], x[index])


@pytest.mark.gpu
def test_another_parameter_layout_gives_one_warning_and_right_results(python_calls, replan):
    replan.setattr(driver, "SCRATCH_POINTERS", 3)
    replan.setattr(driver, "_kernel", driver._kernel.__wrapped__)
    fallback.warn_once.cache_clear()
    x, index = data((4,)), indices(4, (3,))
    with flag_gems.use_gems(strict=True), pytest.warns(match="layout of kernel parameters") as caught:
        found = x.take(index), x.take(index), x.gather(0, index)
    assert len(python_calls) == 5
    assert len(caught) == 1
    gems_assert_equal(torch.stack(found), x[index].expand(3, -1))


MASKED = {
    "read": lambda x, m, v: x[m],
    "read of rows": lambda x, m, v: x[m[:, 0]],
    "two masks": lambda x, m, v: x[m[0], m[0]],
    "write": lambda x, m, v: x.__setitem__(m, v),
    "write of a number": lambda x, m, v: x.__setitem__(m, 2.0),
    "write of one element": lambda x, m, v: x.__setitem__(m, v[0]),
    "accumulation": lambda x, m, v: x.index_put_((m,), v, accumulate=True),
}


@pytest.mark.parametrize("call", MASKED.values(), ids=MASKED)
def test_masks_wait_for_the_host_no_more_often_than_native(call):
    x, mask, values = data((6, 6)), torch.arange(36, device=DEVICE).view(6, 6) % 4 == 0, data((9,))

    def waits():
        call(x, mask, values)
        with torch.autograd.profiler.profile(use_device="cuda" if ON_GPU else None, use_kineto=True) as profile:
            call(x, mask, values)
        return sum(event.name in ("aten::nonzero", "cudaStreamSynchronize") for event in profile.function_events)

    native = waits()
    with flag_gems.use_gems(strict=True):
        assert waits() <= native
    assert native or call in (MASKED["write of a number"], MASKED["write of one element"])


@pytest.mark.gpu
def test_launches_follow_streams_graphs_and_threads(python_calls):
    x, index, stream, graph = data((9,)), indices(9, (5,)), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with flag_gems.use_gems(strict=True):
        x.take(index)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
            found = [x.fill_(5).take(index)]
        with torch.cuda.graph(graph):
            captured = x.take(index)
        assert len(python_calls) == 1
        thread = threading.Thread(target=lambda: found.append(x.take(index)))
        thread.start()
        thread.join()
    x.fill_(6)
    graph.replay()
    gems_assert_equal(torch.stack([*found, captured]), torch.tensor([[5.0] * 5, [5.0] * 5, [6.0] * 5]))
