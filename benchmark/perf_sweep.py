"""A seeded search for speed cliffs, on shapes that no kernel was tuned on. Each case's result is checked too."""

import pytest

from . import timers
from .harness import marked
from .random_calls import CALLS, random_case

SEEDS = 8  # for each operator and dtype
BITS = (16, 25) if timers.AVAILABLE else (3, 8)  # the range of a call's elements, as powers of two


@pytest.mark.parametrize("name", marked(CALLS))
def test_random_calls(bench, name, request):
    def case(dtype, seed):
        return random_case(name, dtype, seed, *BITS)

    first = request.config.getoption("--seed")
    seeds = [(seed,) for seed in range(first, first + SEEDS)]
    bench.run(f"{name}, random", case, seeds, small=seeds[:1], mode="device")
