"""embedding_bag and its backward, on bags of one length and of very unequal ones."""

import pytest
import torch
from torch.nn import functional

from .cases import Case, randn, zipf

# Rows, width, bags, mean length of a bag, and whether lengths are unequal.
SHAPES = [(10**6, 128, 16_384, 40), (10**6, 128, 16_384, 40, True), (10**6, 64, 262_144, 1), (1000, 64, 128, 10)]
WITHOUT_BF16 = dict.fromkeys((torch.float16, torch.float32), SHAPES[::3])  # which native lacks for two gradients
SMALL = [(6, 4, 3, 2, True)]


def forward(dtype, mode, rows, width, bags, length, unequal=False):
    index = zipf(rows, bags * length)
    sizes = zipf(bags, len(index)).bincount(minlength=bags) if unequal else torch.full_like(index[:bags], length)
    return Case(
        lambda weight, index, offsets: functional.embedding_bag(index, weight, offsets, mode=mode),
        (randn(rows, width, dtype=dtype), index, sizes.cumsum(0) - sizes),
        moved_bytes=index.nbytes + (len(index.unique()) + bags) * width * dtype.itemsize,
        note=f"longest bag {int(sizes.max())}",
    )


@pytest.mark.embedding_bag
@pytest.mark.embedding_bag_forward_only
@pytest.mark.parametrize("mode", ["sum", "max"])
def test_embedding_bag(bench, mode):
    def case(dtype, rows, width, bags, bag_length, unequal=False):
        return forward(dtype, mode, rows, width, bags, bag_length, unequal)

    bench.run("embedding_bag", case, SHAPES, small=SMALL, title=f"embedding_bag {mode}")


@pytest.mark.embedding_bag_dense_backward
@pytest.mark.parametrize("mode", ["mean", "max"])
def test_embedding_bag_backward(bench, mode):
    def case(dtype, rows, width, bags, bag_length, unequal=False):
        weight, index, offsets = forward(dtype, mode, rows, width, bags, bag_length, unequal).args
        number = ("sum", "mean", "max").index(mode)
        _, *saved = torch.ops.aten._embedding_bag(weight, index, offsets, False, number)
        arguments = randn(bags, width, dtype=dtype), index, *saved, rows, False, number, None
        return Case(torch.ops.aten._embedding_bag_dense_backward, arguments)

    specs = WITHOUT_BF16 if mode == "max" else SHAPES[::3]
    bench.run("embedding_bag", case, specs, small=SMALL, title=f"embedding_bag {mode} backward")


@pytest.mark.embedding_bag_per_sample_weights_backward
def test_per_sample_weights_backward(bench):
    def case(dtype, rows, width, bags, bag_length, unequal=False):
        weight, index, offsets = forward(dtype, "sum", rows, width, bags, bag_length, unequal).args
        bag_of = torch.ops.aten._embedding_bag(weight, index, offsets)[1]
        arguments = randn(bags, width, dtype=dtype), weight, index, offsets, bag_of, 0
        return Case(torch.ops.aten._embedding_bag_per_sample_weights_backward, arguments)

    bench.run("embedding_bag", case, WITHOUT_BF16, small=SMALL, title="embedding_bag per-sample weights backward")
