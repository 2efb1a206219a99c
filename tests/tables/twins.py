"""A collection beside the `nn.EmbeddingBag`s that it was made from, which are the reference."""

import contextlib
import copy
import itertools
from typing import NamedTuple

import pytest
import torch
from torch import nn

import flag_gems
from flag_gems.modules import EmbeddingBagCollection

from ..accuracy_utils import DEVICE

NAME = "embedding_bag_collection"


@pytest.fixture(params=["kernels", "plain"])
def engine(request):
    """The layer's own calls run in our kernels, or in the operators that the CPU gets. PyTorch's stay PyTorch's."""
    with contextlib.ExitStack() as stack:
        excluded = [*flag_gems.registry.NAMES] if request.param == "kernels" else [*flag_gems.registry.NAMES, NAME]
        gems = stack.enter_context(flag_gems.use_gems(exclude=excluded, strict=True))
        yield request.param
    assert (NAME in gems.report()) == (request.param == "kernels")


def bag(rows, width, mode="sum", **options):
    return nn.EmbeddingBag(rows, width, mode=mode, sparse=True, device=DEVICE, **options)


def mixed_bags():
    """Of three widths, with a mean, padding, and a table that two features read in different ways."""
    bags = [bag(9, 8), bag(3, 4, "mean", padding_idx=1), bag(20, 12, padding_idx=0), bag(9, 8, "mean")]
    bags[3].weight = bags[0].weight
    return bags


class Batch(NamedTuple):
    """As lists, with an entry for each feature."""

    ids: list
    offsets: list
    weights: list

    @classmethod
    def drawn(cls, bags, size=4, longest=3, dtype=torch.int64, weighted=False):
        lengths = [torch.randint(longest + 1, (size,)) for _ in bags]
        ids = [torch.randint(len(own.weight), (int(n.sum()),)) for own, n in zip(bags, lengths, strict=True)]
        weights = [
            torch.rand(len(part), device=DEVICE) if weighted and own.mode == "sum" else None
            for own, part in zip(bags, ids, strict=True)
        ]
        offsets = [(n.cumsum(0) - n).to(DEVICE, dtype) for n in lengths]
        return cls([part.to(DEVICE, dtype) for part in ids], offsets, weights)

    def joined(self):
        """The ids and the offsets."""
        starts = [0, *itertools.accumulate(map(len, self.ids))]
        offsets = [part + start for part, start in zip(self.offsets, starts, strict=False)]
        return torch.cat(self.ids), torch.cat([*offsets, offsets[0].new_tensor(starts[-1:])])


def one_by_one(bags, batch):
    parts = [
        own(ids, offsets, None if weights is None else weights.to(own.weight.dtype))
        for own, ids, offsets, weights in zip(bags, *batch, strict=True)
    ]
    return torch.cat(parts, 1)


def close(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found.double(), expected.double(), atol=tolerance, rtol=tolerance)


class Twins:
    """The reference is in float64."""

    def __init__(self, bags=None, optimizer=None, **options):
        self.layer = EmbeddingBagCollection.from_modules(bags := bags or mixed_bags())
        self.bags = copy.deepcopy(nn.ModuleList(bags)).double()
        if optimizer:
            self.ours = getattr(flag_gems.optim, optimizer)(self.layer.parameters(), **options)
            options.pop("fused", None)
            self.theirs = getattr(torch.optim, optimizer)(self.bags.parameters(), **options)

    def backward(self, batch=None, tolerance=1e-5):
        batch = batch or Batch.drawn(self.bags)
        found, expected = self.layer(*batch), one_by_one(self.bags, batch)
        close(found, expected, tolerance)
        found.backward(grad := torch.randn_like(found))
        expected.backward(grad.double())

    def step(self):
        with torch.sparse.check_sparse_tensor_invariants(False):
            for optimizer in self.ours, self.theirs:
                optimizer.step()
                optimizer.zero_grad()

    def pairs(self):
        return zip(self.layer.parameters(), self.bags.parameters(), strict=True)

    def assert_same_weights(self, tolerance=1e-5):
        for ours, theirs in self.pairs():
            close(ours, theirs, tolerance)

    def assert_same_gradients(self, tolerance=1e-5):
        for ours, theirs in self.pairs():
            assert (ours.grad is None) == (theirs.grad is None)
            if ours.grad is not None:
                close(ours.grad.to_dense(), theirs.grad.to_dense(), tolerance)
