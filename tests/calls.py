"""For each row of the registry, a PyTorch call that reaches it: its sample, or else what users write."""

import functools
from typing import NamedTuple

import pytest
import torch
from torch.nn import functional

import flag_gems
from flag_gems.dispatch.state import is_open
from flag_gems.registry import NAMES, PUBLIC, SPARSE
from flag_gems.sample_calls import agrees, call_of

from .accuracy_utils import data, determinism, distinct_indices


class Overload(NamedTuple):
    name: str
    overload: str
    is_planned: bool
    is_sparse: bool

    def assert_agrees(self, found, expected):
        assert agrees(self.name, found, expected), (found, expected)


OVERLOADS = [
    Overload(name, overload, row.is_planned, row.keys == SPARSE)
    for name, row in PUBLIC.items()
    for overload in row.overloads
]
DENSE_NAMES = [name for name, row in PUBLIC.items() if row.keys != SPARSE]


def for_overloads(condition=lambda _: True):
    return pytest.mark.parametrize("row", list(filter(condition, OVERLOADS)), ids=lambda row: row.overload)


def square_operands(side=4, seed=0):
    """An input, an index, a source and an out tensor."""
    torch.manual_seed(seed)
    shape = side, side
    return data(shape), distinct_indices(side, shape, 0), data(shape), data(shape)


def gradient(function, x):
    with flag_gems.use_gems(exclude=NAMES):
        result = function(x.requires_grad_())
    return torch.autograd.grad(result, x, torch.ones_like(result))[0]


def pruned(x):
    """Native lacks most block-sparse products, so the reference stays dense."""
    return x.to_sparse_bsr(2) if is_open() else x


# Where users reach a row by another spelling than aten's. Each takes `square_operands`.
SPELLINGS = {
    "gather_backward": lambda x, i, s, o: gradient(lambda x: x.gather(0, i), x),
    "index.Tensor": lambda x, i, s, o: x[i],
    "index_put_": lambda x, i, s, o: x.__setitem__(i[:, 0], s) or x,
    "_index_put_impl_": lambda x, i, s, o: gradient(lambda x: x[i], x),
    "embedding": lambda x, i, s, o: functional.embedding(i, x),
    "embedding_backward": lambda x, i, s, o: gradient(lambda x: functional.embedding(i, x), x),
    "embedding_dense_backward": lambda x, i, s, o: gradient(lambda x: functional.embedding(i, x), x),
    "_embedding_bag": lambda x, i, s, o: functional.embedding_bag(i, x.requires_grad_()).detach(),
    "_embedding_bag_forward_only": lambda x, i, s, o: functional.embedding_bag(i, x),
    "_embedding_bag_dense_backward": lambda x, i, s, o: gradient(
        lambda x: functional.embedding_bag(i, x, mode="sum"), x
    ),
    "_embedding_bag_per_sample_weights_backward": lambda x, i, s, o: gradient(
        lambda s: functional.embedding_bag(i, x, mode="sum", per_sample_weights=s), s
    ),
    "matmul": lambda x, i, s, o: pruned(x) @ s,
    "linear": lambda x, i, s, o: functional.linear(s, pruned(x), o[0]),
}


def call_and_operands(row):
    """A function of tensors, and a function that makes new ones for it from a side and a seed.

    A block-sparse tensor is made only while a context is open.
    """
    if row.overload in SPELLINGS:
        return SPELLINGS[row.overload], square_operands

    @functools.cache
    def sample(side, seed):
        torch.manual_seed(seed)
        with determinism(False), flag_gems.use_gems(exclude=NAMES):  # native sizes `out`, and may refuse the mode
            return call_of(row.overload, (side, side))

    latest = sample(4, 0)  # whose other arguments may be sizes

    def operands(side=4, seed=0):
        nonlocal latest
        latest = sample(side, seed)
        return [tensor.clone() if is_open() else tensor.to_dense().clone() for tensor in latest.tensors]

    def call(*tensors):
        left = iter(tensors)
        return latest.map(lambda _: next(left)).run()

    return call, operands
