"""Sums and bags that have a specialist to compare with, and those whose indices or widths are hard on atomics."""

import pytest
import torch
from torch.nn import functional

import flag_gems

from .cases import Case, randint, randn, zipf

f16, bf16, f32 = torch.float16, torch.bfloat16, torch.float32

# Rows, width, indices. docs/performance.md has the times of PyTorch 2.14's kernel for these.
ROWS = {
    f32: [
        (1_632_960, 128, 507_967),
        (16_384, 4096, 4096),
        (8192, 1024, 16_384),
        (50_000, 256, 50_000),
        (169_343, 128, 2_315_598),
    ],
    bf16: [(1_632_960, 128, 507_967), (16_384, 4096, 4096), (8192, 1024, 16_384), (4096, 2048, 32_768)],
}
# Rows, width, bags, a bag's length, and whether the indices are skewed. It also has cuEmbed's times for these.
BAGS = {
    f32: [
        (10**6, 128, 16_384, 40, True),
        (10**6, 128, 16_384, 40, False),
        (10**6, 32, 65_536, 20, True),
        (10**6, 64, 262_144, 1, True),
    ],
    f16: [(2 * 10**6, 256, 65_536, 64, True)],
}
# One for each strategy that keeps 16-bit sums from stalling, and odd widths.
HARD = [
    (4096, 1024, 500),
    (500_000, 128, 200_000),
    (100_000, 301, 800_000),
    (169_343, 1, 2_315_598),
    (3 * 10**7, 1, 10**6),
]


def harmonic(bound, count):
    """Zipf's law to the letter, as cuEmbed was given it: the k-th most frequent index has a weight of 1/k."""
    weights = 1 / (1 + torch.randperm(bound, device=flag_gems.device).double())
    return torch.multinomial(weights, count, replacement=True)


def add_rows(dtype, rows, width, indices, draw=randint):
    arguments = randn(rows, width, dtype=dtype), 0, draw(rows, indices), randn(indices, width, dtype=dtype)
    return Case(torch.Tensor.index_add_, arguments)


@pytest.mark.index_add
def test_rows(bench):
    bench.run("index_add_", add_rows, ROWS, small=[(6, 4, 9)], title="index_add_ of rows")


@pytest.mark.index_add
@pytest.mark.parametrize("law", ["even", "Zipf"])
def test_hard_sums(bench, law):
    def case(dtype, rows, width, indices):
        return add_rows(dtype, rows, width, indices, zipf if law == "Zipf" else randint)

    bench.run(
        "index_add_", case, dict.fromkeys((bf16, f32), HARD), small=[(6, 3, 9)], title=f"index_add_, {law} indices"
    )


@pytest.mark.embedding_bag
def test_bags(bench):
    def case(dtype, rows, width, bags, bag_length, skewed=True):
        index = (harmonic if skewed else randint)(rows, bags * bag_length)
        return Case(
            lambda weight, index, offsets: functional.embedding_bag(index, weight, offsets, mode="sum"),
            (randn(rows, width, dtype=dtype), index, torch.arange(bags, device=index.device) * bag_length),
            note="Zipf" if skewed else "",
        )

    bench.run("embedding_bag", case, BAGS, small=[(6, 4, 3, 2)], title="embedding_bag of equal bags")
