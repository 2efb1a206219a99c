"""Drawn shapes and strides, against native."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import flag_gems

from ..accuracy_utils import assert_like_native, assert_same_strides, aten, data, determinism, distinct_indices, indices
from .strategies import DTYPES, INDEX_DTYPES, relaid, shapes


@st.composite
def along_dim(draw):
    """An input, a dim, an index with duplicates, and a source of the index's shape."""
    torch.manual_seed(draw(st.integers(0, 99)))
    shape, dtype = draw(shapes()), draw(DTYPES)
    dim = draw(st.integers(-len(shape), len(shape) - 1))
    index_shape = [draw(st.sampled_from([size, size, 1, (size + 1) // 2])) for size in shape]
    index_shape[dim] = draw(st.integers(1, 20))
    index = indices(shape[dim], index_shape, draw(INDEX_DTYPES))
    src = draw(relaid(data(index_shape, dtype), may_expand=True))
    return data(shape, dtype), dim, draw(relaid(index, may_expand=True)), src


@given(along_dim(), st.data())
def test_gather(case, draws):
    inp, dim, index, _ = case
    assert_like_native(torch.gather, draws.draw(relaid(inp, may_expand=True)), dim, index)


@given(along_dim())
def test_gather_backward(case):
    inp, dim, index, grad = case
    assert_like_native(aten.gather_backward, grad, inp, dim, index.long(), False)


@given(along_dim(), st.data())
def test_scatter_add(case, draws):
    inp, dim, index, src = case
    assert_like_native(torch.Tensor.scatter_add_, draws.draw(relaid(inp)), dim, index, src)


@given(along_dim(), st.data())
def test_scatter(case, draws):
    inp, dim, index, src = case
    shape = index.narrow(dim, 0, min(index.shape[dim], inp.shape[dim])).shape
    index = draws.draw(relaid(distinct_indices(inp.shape[dim], shape, dim)))
    assert_like_native(torch.Tensor.scatter_, draws.draw(relaid(inp)), dim, index, src)


@st.composite
def advanced(draw):
    """An input, and indices for it: gaps, broadcasting, negatives, both dtypes and perhaps a mask."""
    torch.manual_seed(draw(st.integers(0, 99)))
    shape = draw(shapes(max_rank=4))
    common = draw(st.lists(st.integers(1, 4), max_size=2))
    indexed = draw(st.lists(st.booleans(), min_size=1, max_size=len(shape)).filter(any))
    chosen = []
    for size, is_indexed in zip(shape, indexed, strict=False):
        own_shape = [draw(st.sampled_from([n, n, 1])) for n in common[draw(st.integers(0, len(common))) :]]
        index = indices(2 * size, own_shape, draw(INDEX_DTYPES)) - size
        chosen.append(draw(relaid(index)) if is_indexed else None)
    if sum(indexed) == 1 and draw(st.booleans()):
        chosen = [*chosen[: indexed.index(True)], data(shape[indexed.index(True) :][: draw(st.integers(1, 2))]) > 0]
    return draw(relaid(data(shape, draw(DTYPES)))), chosen


@given(advanced())
def test_index(case):
    inp, chosen = case
    result = assert_like_native(lambda x, *i: aten.index(x, i), inp, *chosen)
    assert_same_strides(result, aten.index(inp, chosen))


@pytest.mark.gather
@pytest.mark.index
@pytest.mark.index_add
@pytest.mark.index_fill
@pytest.mark.index_put
@pytest.mark.index_select
@pytest.mark.put
@pytest.mark.scatter_add
@pytest.mark.take
@pytest.mark.usefixtures("unmeasured")
@settings(max_examples=150)
@given(advanced(), along_dim(), st.data())
def test_results_have_natives_strides(selection, case, draws):
    (x, chosen), (inp, dim, index, src) = selection, case
    inp, index, vector = draws.draw(relaid(inp, may_expand=True)), index.long(), index.flatten()[:1].long()
    call = draws.draw(
        st.sampled_from(
            [
                lambda: aten.index(x, chosen),
                lambda: aten.index(x, chosen, out=x.new_empty(0)),
                lambda: aten.index_put(x, chosen, x.new_ones(())),
                lambda: inp.gather(dim, index),
                lambda: inp.scatter_add(dim, index, src),
                lambda: inp.index_fill(dim, vector, 1),
                lambda: inp.index_add(dim, vector, inp.index_select(dim, vector)),
                lambda: inp.take(index),
                lambda: torch.take(inp, index, out=inp.new_empty(0)),
                lambda: inp.put(index, src, accumulate=True),
            ]
        )
    )
    with flag_gems.use_gems(strict=True):
        ours = call()
    assert_same_strides(ours, call())


@given(advanced(), st.data())
def test_accumulating_index_put(case, draws):
    inp, chosen = case
    shape = aten.index(inp, chosen).shape
    values = draws.draw(relaid(data(shape[draws.draw(st.integers(0, len(shape))) :], inp.dtype), may_expand=True))
    assert_like_native(lambda x, v, *i: aten.index_put_(x, i, v, True), inp, values, *chosen)


@given(along_dim(), st.booleans(), st.data())
def test_index_add_and_index_select(case, ordered, draws):
    inp, dim, index, _ = case
    index = index.movedim(dim, -1)[(0,) * (index.dim() - 1)]
    picked = assert_like_native(torch.index_select, draws.draw(relaid(inp, may_expand=True)), dim, index)
    src = draws.draw(relaid(data(picked.shape, inp.dtype), may_expand=True))
    with determinism(ordered):
        assert_like_native(torch.Tensor.index_add_, draws.draw(relaid(inp)), dim, index, src)


@given(along_dim(), st.sampled_from(["scatter_", "scatter_add_"]), st.data())
@pytest.mark.scatter
def test_deterministic_scatter_is_sequential(case, name, draws):
    inp, dim, index, src = case
    with determinism(True):
        assert_like_native(getattr(torch.Tensor, name), draws.draw(relaid(inp)), dim, index, src)
