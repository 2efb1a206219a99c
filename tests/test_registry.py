"""Every row of the registry is reached by a plain PyTorch call, logs its line and launches our kernel."""

import logging

import pytest
import torch

import flag_gems
from flag_gems.registry import NAMES, REGISTRY

from .accuracy_utils import aten, data, distinct_indices, gems_assert_equal


def gradient(function, x):
    with flag_gems.use_gems(exclude=NAMES):
        result = function(x.requires_grad_())
    return torch.autograd.grad(result, x, torch.ones_like(result))[0]


# Each takes an input, an index, a source and an out tensor, all (4, 4).
PLAIN_CALLS = {
    "gather": lambda x, i, s, o: x.gather(0, i),
    "gather.out": lambda x, i, s, o: torch.gather(x, 0, i, out=o),
    "gather_backward": lambda x, i, s, o: gradient(lambda x: x.gather(0, i), x),
    "scatter.src": lambda x, i, s, o: x.scatter(0, i, s),
    "scatter.src_out": lambda x, i, s, o: torch.scatter(x, 0, i, s, out=o),
    "scatter.value": lambda x, i, s, o: x.scatter(0, i, 2),
    "scatter.value_out": lambda x, i, s, o: torch.scatter(x, 0, i, 2, out=o),
    "scatter.reduce": lambda x, i, s, o: x.scatter(0, i, s, reduce="multiply"),
    "scatter.reduce_out": lambda x, i, s, o: torch.scatter(x, 0, i, s, reduce="add", out=o),
    "scatter.value_reduce": lambda x, i, s, o: x.scatter(0, i, 2, reduce="add"),
    "scatter.value_reduce_out": lambda x, i, s, o: torch.scatter(x, 0, i, 2, reduce="multiply", out=o),
    "scatter_.src": lambda x, i, s, o: x.scatter_(0, i, s),
    "scatter_.value": lambda x, i, s, o: x.scatter_(0, i, 2),
    "scatter_.reduce": lambda x, i, s, o: x.scatter_(0, i, s, reduce="add"),
    "scatter_.value_reduce": lambda x, i, s, o: x.scatter_(0, i, 2, reduce="add"),
    "scatter_add": lambda x, i, s, o: x.scatter_add(0, i, s),
    "scatter_add.out": lambda x, i, s, o: torch.scatter_add(x, 0, i, s, out=o),
    "scatter_add_": lambda x, i, s, o: x.scatter_add_(0, i, s),
}
LOG_LINES = {
    "gather": ("gather", "GEMS GATHER"),
    "gather_backward": ("gather", "GEMS GATHER BACKWARD"),
    "scatter": ("scatter", "GEMS SCATTER"),
    "scatter_": ("scatter", "GEMS SCATTER_"),
    "scatter_add": ("scatter", "GEMS SCATTER_ADD"),
    "scatter_add_": ("scatter", "GEMS SCATTER_ADD_"),
}


def operands():
    torch.manual_seed(0)
    return data((4, 4)), distinct_indices(4, (4, 4), 0), data((4, 4)), data((4, 4))


@pytest.mark.parametrize("row", REGISTRY, ids=lambda row: row.overload)
def test_a_plain_call_reaches_our_kernel(row, launches, caplog):
    call, name = PLAIN_CALLS[row.overload], row.function.__name__
    expected, arguments = call(*operands()), operands()
    assert not launches
    with caplog.at_level(logging.DEBUG, "flag_gems"), flag_gems.use_gems(include=[name], strict=True) as gems:
        result = call(*arguments)
    file, line = LOG_LINES[name]
    assert [(r.name, r.funcName, r.message) for r in caplog.records] == [(f"flag_gems.ops.{file}", name, line)]
    assert launches
    assert gems.report() == {name: {"gems": 1, "native": 0, "reasons": {}}}
    gems_assert_equal(result, expected)


@pytest.mark.parametrize("name", NAMES)
def test_every_operator_can_be_called_by_name(name):
    assert getattr(flag_gems, name) is getattr(flag_gems.ops, name)
    assert getattr(flag_gems, name).__name__ == name
    assert name in flag_gems.__all__


@pytest.mark.parametrize("name", NAMES)
def test_no_overload_is_left_out(name):
    ours = {row.overload for row in REGISTRY if row.function.__name__ == name}
    overloads = {f"{name}.{overload}".removesuffix(".default") for overload in getattr(aten, name).overloads()}
    assert ours == {key for key in overloads if "dimname" not in key}


def test_direct_calls_take_upstreams_arguments(launches):
    x, index, src, out = operands()
    assert flag_gems.gather(inp=x, dim=0, index=index, out=out, sparse_grad=False) is out
    gems_assert_equal(out, x.gather(0, index))
    gems_assert_equal(flag_gems.scatter(x, 0, index, src, "add"), x.scatter_add(0, index, src))
    gems_assert_equal(flag_gems.gather_backward(src, x, 0, index, False), aten.gather_backward(src, x, 0, index, False))
    assert len(launches) == 3


def test_direct_calls_fall_back_and_are_counted():
    x, index, src, _ = operands()
    gems_assert_equal(flag_gems.gather(x * 1j, 0, index), (x * 1j).gather(0, index))
    with flag_gems.use_gems() as gems:
        flag_gems.scatter(x, 0, index, src, reduce="add")
    assert gems.report()["scatter"]["gems"] == 1
