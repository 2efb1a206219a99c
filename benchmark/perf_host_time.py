"""Calls so small that the host's time is all of their cost."""

import torch

from .harness import Case, randint, randn

aten = torch.ops.aten

# Each takes a (64, 64) table, a (32, 64) index and a (32, 64) source.
CALLS = {
    "gather": lambda x, i, s: torch.gather(x, 0, i),
    "gather_backward": lambda x, i, s: aten.gather_backward(s, x, 0, i, False),
    "scatter_ of a scalar": lambda x, i, s: x.scatter_(0, i, 1.0),
    "scatter_add": lambda x, i, s: x.scatter_add(0, i, s),
    "scatter_add_": lambda x, i, s: x.scatter_add_(0, i, s),
}


def test_host_time(bench):
    def case(dtype, name):
        return Case(
            CALLS[name], (randn(64, 64, dtype=dtype), randint(64, 32, 64), randn(32, 64, dtype=dtype)), note=name
        )

    bench.run("small calls", case, {torch.float32: [(name,) for name in CALLS]}, mode="operator")
