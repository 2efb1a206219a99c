"""A plan that is reused does what a fresh one would, and there are few plans."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import flag_gems
from flag_gems import registry
from flag_gems.runtime import device, executor, lowering
from flag_gems.runtime.compat import interpreter
from flag_gems.runtime.plan import Register, is_group

from ..accuracy_utils import DEVICE, aten, data, determinism, gems_assert_equal, indices
from ..conftest import ON_GPU, forget_plans

HOPPER = device.Hardware(132, 50 << 20, 225 << 10, True, 227 << 10, is_hopper=True)
MOST_ELEMENTS = 2**23

needs_interpreter = pytest.mark.skipif(ON_GPU, reason="plans for a GPU are made, and must not run")


def block_sparse(x, index):
    rows, width = x.shape
    pattern = index.new_empty(rows // 16 + 2), index[: len(index) // 256 + 1]
    values = x.new_empty(len(pattern[1]), 16, 16)
    return torch.sparse_bsr_tensor(*pattern, values, (rows // 16 * 16 + 16, width * 16), check_invariants=False)


# Each gives an operator and its arguments, from a table, indices of its rows, and a row for each.
CALLS = {
    "gather": lambda x, i, v: ("gather", x, 0, i[:, None].expand_as(v)),
    "gather_backward": lambda x, i, v: ("gather_backward", v, x, 0, i[:, None].expand_as(v), False),
    "gather_backward by row": lambda x, i, v: ("gather_backward", v.t(), x.t(), 1, i.new_empty(v.shape[::-1]), False),
    "index": lambda x, i, v: ("index", x.t(), [None, i]),
    "index_put_": lambda x, i, v: ("index_put_", x, [i], v, True),
    "index_add_": lambda x, i, v: ("index_add_", x, 0, i, v),
    "index_fill_": lambda x, i, v: ("index_fill_", x, 0, i, len(i) / 2**12),
    "scatter": lambda x, i, v: ("scatter", x, 0, i.new_empty(v.shape), v),
    "index_reduce_": lambda x, i, v: ("index_reduce_", x, 0, i, v, "mean"),
    "take": lambda x, i, v: ("take", x, i),
    "embedding_backward": lambda x, i, v: ("embedding_dense_backward", v, i, len(x), 2, False),
    "embedding_bag": lambda x, i, v: ("_embedding_bag", x, i, i[: len(i) // 9 + 1], False, 1, False, None, False, -1),
    "mm": lambda x, i, v: ("mm", block_sparse(x, i), v.new_empty(v.shape[1] * 16, len(i) // 64 + 1)),
}


def evaluated(item, registers):
    if type(item) is dict:
        return evaluated(tuple(item.items()), registers)
    if isinstance(item, tuple | list):
        return [evaluated(member, registers) for member in item]
    return registers[item] if type(item) is Register else item


class Probe:
    """Finds the plans of calls, and launches nothing."""

    def __init__(self, patch, name, dtype):
        self._patch, self._name, self._dtype = patch, name, dtype

    def arguments(self, rows, length, width, offset):
        table = torch.empty(rows * width + offset, dtype=self._dtype)[offset:].view(rows, width)
        return CALLS[self._name](table, torch.empty(length, dtype=torch.int64), table.new_empty(length, width))

    def plan(self, call, fresh=False):
        """The plan that the Python executor would run, and what it comes to for this call."""
        found = []

        def keep(plan, launchers, registers, *_):
            steps = [step._replace(most_extra_smem=0) if step in plan.launches else step for step in plan.steps]
            found.extend((plan, evaluated((plan.allocations, steps, plan.results), registers)))

        with self._patch.context() as patch:
            patch.setattr(executor, "execute", keep)
            for cache in executor._caches if fresh else ():
                patch.setattr(cache, "plans", [])
                patch.setattr(lowering, "inputs_of", lambda _, inputs: inputs)  # ordinary integers
            getattr(registry, call[0])(*call[1:])
        return found

    def edge(self, sizes, axis, far):
        """Two neighbouring values of one size, of which only the first shares the plan of `sizes`."""
        inside, own = sizes[axis], self.plan(self.arguments(*sizes))[0]
        while abs(far - inside) > 1:
            middle = (inside + far) // 2
            shares = self.plan(self.arguments(*sizes[:axis], middle, *sizes[axis + 1 :]))[0] is own
            inside, far = (middle, far) if shares else (inside, middle)
        return inside, far


def without_addresses(launches):
    def kept(kind, value):
        if is_group(kind):
            return list(map(kept, kind, value))
        return None if isinstance(kind, torch.dtype) else getattr(value, "shape", value)

    return [(*call[:3], kept(call.variant.kinds, call.arguments.values())) for call in launches]


def of_any_magnitude(bits):
    return st.integers(0, bits).flatmap(lambda bit: st.integers(2**bit // 2 + 1, 2**bit))


@pytest.mark.usefixtures("unmeasured")
@needs_interpreter
@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=12)
@given(drawn=st.data(), dtype=st.sampled_from([torch.float32, torch.bfloat16]), deterministic=st.booleans())
def test_a_reused_plan_equals_a_fresh_one_on_both_sides_of_a_guard(name, launches, replan, drawn, dtype, deterministic):
    replan.setattr(device, "INTERPRETER", HOPPER)
    replan.setattr(interpreter, "interpret", lambda *_: None)
    replan.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    width = drawn.draw(st.sampled_from([1, 2, 3, 16, 45, 64, 256]))
    bits = int(math.log2(MOST_ELEMENTS / width))
    sizes = (drawn.draw(of_any_magnitude(bits)), drawn.draw(of_any_magnitude(bits)), width, 0)
    probe, limits = Probe(replan, name, dtype), (2**bits, 2**bits, 2 * width, 9)
    with determinism(deterministic):
        for axis, limit in enumerate(limits):
            for size in probe.edge(sizes, axis, drawn.draw(st.sampled_from([1, limit]))):
                call = probe.arguments(*sizes[:axis], size, *sizes[axis + 1 :])
                assert probe.plan(call)[1] == probe.plan(call, fresh=True)[1]
                launches.clear()
                getattr(registry, call[0])(*call[1:])
                in_python = without_addresses(launches)
                launches.clear()
                getattr(flag_gems, call[0])(*call[1:])
                assert without_addresses(launches) == in_python != []


@needs_interpreter
@pytest.mark.parametrize("name", CALLS)
def test_a_thousand_lengths_need_few_plans(name, replan):
    replan.setattr(device, "INTERPRETER", HOPPER)
    probe = Probe(replan, name, torch.float32)
    for length in range(1000, 4000, 3):
        probe.plan(probe.arguments(length // 2, length, 64, 0))
    assert 0 < sum(len(cache.plans) for cache in executor._caches) <= 16


@pytest.mark.usefixtures("either_executor")
def test_bad_calls_in_a_known_class_raise():
    memory, index = data((40, 8)), indices(20, (12,))
    x, src, halves = memory[:20], memory[20:32], data((20, 8), torch.float16)
    with flag_gems.use_gems(strict=True):
        x.index_add_(0, index, src), x.gather(0, index.view(3, 4)), halves.index_fill_(0, index, 2.5)
        memory.view(4, 10, 8).index_select(2, index % 8)
        before = memory.tolist(), halves.tolist()
        for error, message, call in (
            (RuntimeError, "shape must match", lambda: x.index_add_(0, index[:11], src)),
            (RuntimeError, "shape must match", lambda: x.index_add_(0, index, src[:, :7])),
            (RuntimeError, "single memory location", lambda: x.index_add_(0, index, memory[19:31])),
            (RuntimeError, "single memory location", lambda: memory[8:28].index_add_(0, index, memory[:12])),
            (RuntimeError, "Size does not match", lambda: x[:, :3].gather(0, index.view(3, 4))),
            (RuntimeError, "overflow", lambda: halves.index_fill_(0, index, 1e6)),
            (IndexError, "Dimension out of range", lambda: memory.view(4, 10, 8).index_select(3, index)),
        ):
            with pytest.raises(error, match=message):
                call()
    assert (memory.tolist(), halves.tolist()) == before


@needs_interpreter
@pytest.mark.usefixtures("either_executor")
def test_a_length_past_2_to_the_31_leaves_its_class(launches, replan):
    replan.setattr(interpreter, "interpret", lambda *_: None)
    x, index, lengths = data((4,), torch.int8), indices(4, (1,)), (2**30, 2**30 + 64, 2**31 + 64, 2**30 + 128)
    with flag_gems.use_gems(strict=True):
        for length in lengths:
            x.index_fill_(0, index.expand(length), 1)
    assert [call.variant.wide for call in launches] == [False, False, True, False]
    assert forget_plans() >= 2


@pytest.mark.gpu
def test_a_read_past_2_to_the_31_after_shorter_ones():
    x, index = torch.arange(4, dtype=torch.int8, device=DEVICE), torch.full((1,), 3, device=DEVICE)
    with flag_gems.use_gems(strict=True):
        for length in (2**20, 2**30, 2**31 + 64):
            found = x.gather(0, index.expand(length))
            assert (len(found), int(found.min()), int(found.max())) == (length, 3, 3)


CHANGES = {
    "length": lambda x, i: (x, 0, i[:2], 0.0),
    "shape": lambda x, i: (x[:7], 0, i, 0.0),
    "strides": lambda x, i: (x.t(), 0, i, 0.0),
    "alignment": lambda x, i: (data((65,))[1:].view(8, 8), 0, i, 0.0),
    "rank": lambda x, i: (x[..., None], 0, i, 0.0),
    "dtype of equal width": lambda x, i: (x.int(), 0, i, 0.0),
    "dim": lambda x, i: (x, -1, i, 0.0),
    "value": lambda x, i: (x, 0, i, 2.5),
    "sign of zero": lambda x, i: (x, 0, i, -0.0),
}


@pytest.mark.usefixtures("either_executor")
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_any_change_of_the_arguments_is_noticed(change):
    x, index = data((8, 8)), indices(7, (4,))
    target, *rest = change(x, index)
    with flag_gems.use_gems(strict=True):
        x.index_fill_(0, index, 0.0)
    expected = target.fill_(1).index_fill(*rest)
    with flag_gems.use_gems(strict=True):
        target.index_fill_(*rest)
    assert repr(target.tolist()) == repr(expected.tolist())


def test_the_least_recently_used_plan_is_dropped(replan):
    replan.setattr(executor, "PLANS_PER_OPERATOR", 3)
    traced = []
    call = executor.planner(lambda x: traced.append(int(x.numel)) or x)
    for length in (2, 2, 3, 4, 2, 5, 2, 3):
        call(data((length,)))
    assert traced == [2, 3, 4, 5, 3]


def test_the_native_executor_keeps_a_bounded_number_of_plans(replan):
    index = indices(1, (0,))
    with flag_gems.use_gems(strict=True):
        for number in range(300):  # a size of 1 is a class apart from larger ones
            aten.take(data([1 + (number >> bit & 1) for bit in range(9)]), index)
    assert forget_plans() == 256


def test_a_repeated_call_may_be_followed_by_one_with_out():
    x, index, out = data((4,)), indices(4, (3,)), data((3,))
    with flag_gems.use_gems(strict=True):
        results = [x.gather(0, index) for _ in range(3)]
        torch.gather(x, 0, index, out=out)
    gems_assert_equal(out, results[0])
