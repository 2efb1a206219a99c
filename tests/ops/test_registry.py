"""Every row of the registry is reached by a plain PyTorch call, logs its line and launches our kernel."""

import logging

import pytest
import torch

import flag_gems
from flag_gems.registry import NAMES, PUBLIC
from flag_gems.runtime.compat import dispatcher
from flag_gems.sample_calls import agrees, call_of

from ..accuracy_utils import aten, gems_assert_equal
from ..calls import SPELLINGS, for_overloads, square_operands

# Upstream's lines, where they are not just the operator's name. An in-place form adds "_".
UPSTREAMS_LINES = {
    "gather_backward": "GEMS GATHER BACKWARD",
    "index_put": "GEMS INDEX PUT",
    "index_add": "GEMS INDEX ADD",
    "index_select": "GEMS INDEX SELECT",
    "embedding": "GEMS EMBEDDING FORWARD",
    "embedding_backward": "GEMS EMBEDDING BACKWARD",
    "embedding_dense_backward": "GEMS: embedding_dense_backward",
    "scatter_reduce": "GEMS SCATTER_REDUCE_TWO",
    "masked_scatter": "GEMS MASKED SCATTER",
    "masked_select": "GEMS MASKED SELECT",
}


def assert_reaches(row, run, expected, launches, caplog):
    name = row.name
    assert not launches
    with caplog.at_level(logging.DEBUG, "flag_gems"), flag_gems.use_gems(include=[name], strict=True) as gems:
        result = run()
    lines = [(record.name, record.message) for record in caplog.records if record.funcName == name]
    stem = name.removesuffix("_")
    line = UPSTREAMS_LINES.get(stem, f"GEMS {'BSR ' * row.is_sparse}{stem.upper()}") + name.removeprefix(stem)
    assert lines == [(PUBLIC[name].function.__module__, line)]
    assert launches, f"{name} launched no kernel"
    assert gems.report() == {name: {"gems": 1, "native": 0, "reasons": {}}}
    row.assert_agrees(result, expected)


@for_overloads()
def test_a_sample_reaches_our_kernel(row, launches, caplog):
    call = call_of(row.overload, (4, 4))
    assert_reaches(row, call.run, call.for_native().run(), launches, caplog)


@for_overloads(lambda row: row.overload in SPELLINGS)
def test_a_users_spelling_reaches_our_kernel(row, launches, caplog):
    call, arguments = SPELLINGS[row.overload], square_operands()
    assert_reaches(row, lambda: call(*arguments), call(*square_operands()), launches, caplog)


@pytest.mark.parametrize("name", NAMES)
def test_every_operator_can_be_called_by_name(name):
    assert getattr(flag_gems, name) is getattr(flag_gems.ops, name)
    assert getattr(flag_gems, name).__name__ == name
    assert name in flag_gems.__all__


@pytest.mark.parametrize("name", NAMES)
def test_no_overload_is_left_out(name):
    """PyTorch computes some `out=` overloads with the functional one, and copies the result."""
    overloads = {f"{name}.{overload}".removesuffix(".default") for overload in getattr(aten, name).overloads()}
    known = {key for key in overloads if torch._C._dispatch_has_kernel(f"aten::{key}")}
    for key in known - set(PUBLIC[name].overloads):
        if "dimname" in key.lower() or ".dtype" in key:  # `out_dtype` is for dense tensors
            continue
        assert dispatcher.out_names(dispatcher.overload_named(key)), f"{key} needs a row"
        call = call_of(key, (4, 4))
        expected = call.for_native().run()
        with flag_gems.use_gems(strict=True) as gems:
            assert agrees(name, call.run(), expected)
        assert gems.report(), f"{key} needs a row"


def test_direct_calls_take_upstreams_arguments(launches):
    x, index, src, out = square_operands()
    assert flag_gems.gather(inp=x, dim=0, index=index, out=out, sparse_grad=False) is out
    gems_assert_equal(out, x.gather(0, index))
    gems_assert_equal(flag_gems.scatter(x, 0, index, src, "add"), x.scatter_add(0, index, src))
    gems_assert_equal(flag_gems.gather_backward(src, x, 0, index, False), aten.gather_backward(src, x, 0, index, False))
    assert len(launches) == 3


def test_direct_calls_fall_back_and_are_counted():
    x, index, src, _ = square_operands()
    gems_assert_equal(flag_gems.gather(x * 1j, 0, index), (x * 1j).gather(0, index))
    with flag_gems.use_gems() as gems:
        flag_gems.scatter(x, 0, index, src, reduce="add")
    assert gems.report()["scatter"]["gems"] == 1
