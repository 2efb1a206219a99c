"""flag_gems.compare. Its clock is replaced, so that nothing depends on speed."""

from types import SimpleNamespace

import pytest
import torch
from torch.autograd import DeviceType
from torch.nn import functional

import flag_gems
from flag_gems.comparison import profile, timing
from flag_gems.comparison.result import Comparison, Cost, Side
from flag_gems.dispatch.reports import Report
from flag_gems.runtime import device

from ..accuracy_utils import DEVICE, data, indices


@pytest.fixture
def step():
    x, index = data((6, 4)).requires_grad_(), indices(6, (3, 4))

    def run():
        run.sides.append("gather" in flag_gems.all_registered_ops())
        (x.gather(0, index).sum() + functional.embedding(index, x).sum()).backward()
        x.detach().cfloat().take(index)

    run.sides = []
    return run


@pytest.fixture
def clock(step, monkeypatch):
    """A step takes a ninth of a second on native kernels, and twice that on ours."""
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: sum(1 + ours for ours in step.sides) / 9))
    monkeypatch.setattr(timing, "ROUNDS", 4)
    if DEVICE == "cpu":
        monkeypatch.setattr(device, "GPU_COUNT", 1)
        monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: (3 if step.sides[-1] else 5) * 2**20)


@pytest.mark.usefixtures("clock")
def test_the_sides_take_turns_and_each_operator_is_listed(step, capsys):
    with flag_gems.use_gems():  # which must not reach the native side
        found = flag_gems.compare(step)
    assert step.sides[-10:-2] == [True, False, False, True] * 2
    assert [*found.native, *found.gems, found.speedup, found.noise] == pytest.approx([1e3 / 9, 5, 2e3 / 9, 3, 0.5, 0])
    assert {name: (native.calls, ours.calls) for name, (native, ours) in found.operators.items()} == dict.fromkeys(
        ("gather", "gather_backward", "embedding", "embedding_backward", "take"), (1, 1)
    )
    assert found.operators["gather_backward"][0].names == {"gather_backward", "scatter_add_"}
    assert all((cost.device_us > 0) == (DEVICE == "cuda") for costs in found.operators.values() for cost in costs)
    assert (0 < found.reach <= 1, 0 < found.busy < 1) == (DEVICE == "cuda",) * 2
    verdict, _, *bars = str(found).splitlines()[:6]
    assert verdict == "Slower: with flag_gems, this step runs 0.50 times as fast as PyTorch (+- 0.00)."
    assert [line.count("#") for line in bars] == [20, 40, 40, 24]
    assert "take: PyTorch ran 1 call. Reason: torch.complex64 data" in str(found)
    assert "round 4 of 4" in capsys.readouterr().err


@pytest.mark.parametrize(("speedup", "losers"), [(1.2, ["gather_backward"]), (0.8, ["gather_backward", "take"])])
def test_losers_are_named_with_what_to_exclude(speedup, losers):
    operators = {
        "gather": (Cost(1, 10, 10, {"gather"}), Cost(1, 10.5, 5, {"gather"})),
        "embedding": (Cost(2, 5, 10, {"embedding"}), Cost(2, 6.5, 5, {"embedding"})),
        "gather_backward": (Cost(1, 10, 9, {"gather_backward", "scatter_add_"}), Cost(1, 20, 5, {"gather_backward"})),
        "take": (Cost(1, 10, 10, {"take"}), Cost(1, 5, 20, {"take"})),
    }
    found = Comparison(Report(), Side(1, 1), Side(1, 1), speedup, 0.05, operators, frozenset(["put"]))
    assert found.losers == losers
    assert set(found.exclude) == {*losers, "scatter_add_", "put"}
    assert str(found).endswith(f"{', '.join(losers)}. To turn that off: exclude={found.exclude}")


@pytest.mark.parametrize(
    ("speedup", "reach", "busy", "verdict"),
    [
        (2, 0.7, 1, "Faster"),
        (1.4, 0.3, 0.2, "Faster"),
        (1.02, 0.03, 1, "There is little to gain, because indexing is a small part"),
        (1.05, 0.5, 0.3, "There is little to gain, because this step waits for the host"),
        (1.06, 0.2, 1, "A little faster"),
        (1, 0.5, 1, "No clear change"),
        (0.9, 0.03, 0.3, "Slower"),
    ],
)
def test_the_verdict_comes_first(speedup, reach, busy, verdict):
    text = str(Comparison(Report(), Side(speedup, 0), Side(1, 0), speedup, 0.01, reach=reach, busy=busy))
    assert text.startswith(verdict)
    assert f"can reach {reach:.0%} of the step's device time" in text
    assert ("waits for the host, so there is little to gain" in text) == (busy < 0.5)


def test_the_reach_has_what_fusing_removes_and_no_annotation():
    def event(name, microseconds, where=DeviceType.CUDA, is_annotation=False):
        family = {"cpu_parent": None, "cpu_children": [], "cpu_time_total": 0, "is_user_annotation": is_annotation}
        return SimpleNamespace(name=name, device_time_total=microseconds, device_type=where, **family)

    rest = [event("gemm", 20), event("Optimizer.step", 500, is_annotation=True)]
    theirs = [*rest, event("aten::index", 30, DeviceType.CPU), event("index_kernel", 30), event("mul_kernel", 50)]
    assert profile.reach_of(theirs, theirs, ["index"], steps=2) == 0.3
    assert profile.reach_of(theirs, [*rest, event("gems_a_kernel", 9)], ["index", "gather_reduce"], steps=2) == 0.8


def test_all_products_share_a_row():
    weight, x = torch.eye(4, device=DEVICE).to_sparse_bsr(2), data((3, 4)).requires_grad_()
    with flag_gems.use_gems() as gems:
        events = profile.events_of(lambda: functional.linear(x, weight).sum().backward())
    costs = profile.costs_in(events, gems.report(), steps=1)
    assert {name: cost.calls for name, cost in costs.items()} == {"matrix products": 2}


def test_a_loser_that_only_contexts_reach_can_be_excluded():
    table = data((6, 4)).requires_grad_()
    functional.embedding(indices(6, (9,)), table, sparse=True).sum().backward()
    with flag_gems.use_gems() as gems:
        events = profile.events_of(table.grad.coalesce)
    ours = profile.costs_in(events, gems.report(), steps=1)["coalesce"]
    found = Comparison(Report(), Side(1, 1), Side(2, 1), 0.5, 0, {"coalesce": (Cost(calls=1), ours)})
    assert found.exclude == ["coalesce"]
    assert not flag_gems.compare(table.grad.coalesce, exclude=found.exclude).report


def test_fused_calls_are_no_matrix_products():
    x, index = data((5, 4)), indices(5, (9,))
    events = profile.events_of(lambda: flag_gems.fused.gather_reduce(x, index, index, 5))
    assert "flag_gems::_sorted_edges" in {event.name for event in events}
    assert list(profile.costs_in(events, ["linear", "gather_reduce"], steps=1)) == ["gather_reduce"]


def test_without_a_gpu_it_says_that_it_cannot_time(step, monkeypatch):
    monkeypatch.setattr(device, "GPU_COUNT", 0)
    monkeypatch.setattr(device, "why_unavailable", lambda: None)
    found = flag_gems.compare(step, exclude=["embedding"])
    assert (found.speedup, found.losers, step.sides) == (None, [], [True])
    assert "cannot time a step without a GPU" in str(found)
    assert "gather_backward" in str(found)
    assert "embedding" not in found.report


def test_the_result_of_a_step_is_no_step():
    with pytest.raises(TypeError, match="a function that runs one step, but got Tensor"):
        flag_gems.compare(data((1,)))
