"""Every row of the registry is reached by a plain PyTorch call, logs its line and launches our kernel."""

import logging
import re

import pytest
import torch

import flag_gems
from flag_gems.registry import NAMES, REGISTRY
from flag_gems.runtime.compat import dispatcher
from flag_gems.sample_calls import call_of

from ..accuracy_utils import aten, gems_assert_equal
from ..calls import SPELLINGS, square_operands

RELEASED_LOG_LINES = {
    "gather": ("gather", "GEMS GATHER"),
    "gather_backward": ("gather", "GEMS GATHER BACKWARD"),
    "scatter": ("scatter", "GEMS SCATTER"),
    "scatter_": ("scatter", "GEMS SCATTER_"),
    "scatter_add": ("scatter", "GEMS SCATTER_ADD"),
    "scatter_add_": ("scatter", "GEMS SCATTER_ADD_"),
    "index": ("index", "GEMS INDEX"),
    "index_put": ("index_put", "GEMS INDEX PUT"),
    "index_put_": ("index_put", "GEMS INDEX PUT_"),
    "_index_put_impl_": ("index_put", "GEMS _INDEX_PUT_IMPL_"),
    "index_add": ("index_add", "GEMS INDEX ADD"),
    "index_add_": ("index_add", "GEMS INDEX ADD_"),
    "index_select": ("index_select", "GEMS INDEX SELECT"),
    "embedding": ("embedding", "GEMS EMBEDDING FORWARD"),
    "embedding_backward": ("embedding", "GEMS EMBEDDING BACKWARD"),
    "embedding_dense_backward": ("embedding", "GEMS: embedding_dense_backward"),
    "scatter_reduce": ("scatter_reduce", "GEMS SCATTER_REDUCE_TWO"),
    "scatter_reduce_": ("scatter_reduce", "GEMS SCATTER_REDUCE_TWO_"),
    "index_reduce": ("index_reduce", "GEMS INDEX_REDUCE"),
    "index_reduce_": ("index_reduce", "GEMS INDEX_REDUCE_"),
    "index_copy": ("index_copy", "GEMS INDEX_COPY"),
    "index_copy_": ("index_copy", "GEMS INDEX_COPY_"),
    "index_fill": ("index_fill", "GEMS INDEX_FILL"),
    "index_fill_": ("index_fill", "GEMS INDEX_FILL_"),
    "take": ("take", "GEMS TAKE"),
    "put": ("put", "GEMS PUT"),
    "put_": ("put", "GEMS PUT_"),
    "_embedding_bag": ("embedding_bag", "GEMS _EMBEDDING_BAG"),
    "_embedding_bag_forward_only": ("embedding_bag", "GEMS _EMBEDDING_BAG_FORWARD_ONLY"),
    "_embedding_bag_dense_backward": ("embedding_bag", "GEMS _EMBEDDING_BAG_DENSE_BACKWARD"),
    "_embedding_bag_per_sample_weights_backward": ("embedding_bag", "GEMS _EMBEDDING_BAG_PER_SAMPLE_WEIGHTS_BACKWARD"),
    "mm": ("bsr", "GEMS BSR MM"),
    "addmm": ("bsr", "GEMS BSR ADDMM"),
    "addmm_": ("bsr", "GEMS BSR ADDMM_"),
    "bmm": ("bsr", "GEMS BSR BMM"),
    "baddbmm": ("bsr", "GEMS BSR BADDBMM"),
    "baddbmm_": ("bsr", "GEMS BSR BADDBMM_"),
    "matmul": ("bsr", "GEMS BSR MATMUL"),
    "linear": ("bsr", "GEMS BSR LINEAR"),
}


def assert_reaches(row, run, expected, launches, caplog):
    name = row.function.__name__
    assert not launches
    with caplog.at_level(logging.DEBUG, "flag_gems"), flag_gems.use_gems(include=[name], strict=True) as gems:
        result = run()
    lines = [(record.name, record.message) for record in caplog.records if record.funcName == name]
    if name in RELEASED_LOG_LINES:
        file, line = RELEASED_LOG_LINES[name]
        assert lines == [(f"flag_gems.ops.{file}", line)]
    else:  # upstream has now a space, now an underscore
        assert [logger for logger, _ in lines] == [row.function.__module__]
        assert re.fullmatch(f"GEMS {name.upper().replace('_', '[_ ]')}", lines[0][1])
    assert launches, f"{name} launched no kernel"
    assert gems.report() == {name: {"gems": 1, "native": 0, "reasons": {}}}
    gems_assert_equal(result, expected)


@pytest.mark.parametrize("row", REGISTRY, ids=lambda row: row.overload)
def test_a_sample_reaches_our_kernel(row, launches, caplog):
    call = call_of(row.overload, (4, 4))
    assert_reaches(row, call.run, call.for_native().run(), launches, caplog)


@pytest.mark.parametrize("row", [row for row in REGISTRY if row.overload in SPELLINGS], ids=lambda row: row.overload)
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
    for key in known - {row.overload for row in REGISTRY}:
        if "dimname" in key.lower() or ".dtype" in key:  # `out_dtype` is for dense tensors
            continue
        assert dispatcher.out_names(dispatcher.overload_named(key)), f"{key} needs a row"
        call = call_of(key, (4, 4))
        expected = call.for_native().run()
        with flag_gems.use_gems(strict=True) as gems:
            gems_assert_equal(call.run(), expected)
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
