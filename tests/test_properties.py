"""Drawn shapes and strides, against native."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from .accuracy_utils import assert_like_native, aten, data, distinct_indices, indices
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
