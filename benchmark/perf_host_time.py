"""Calls so small that the host's time is all of their cost."""

import torch

from .cases import Case, randint, randn

aten = torch.ops.aten

# Each takes a (64, 64) table, a (32, 64) index, a (32, 64) source and 32 row numbers.
CALLS = {
    "gather": lambda x, i, s, r: torch.gather(x, 0, i),
    "gather_backward": lambda x, i, s, r: aten.gather_backward(s, x, 0, i, False),
    "scatter_ of a scalar": lambda x, i, s, r: x.scatter_(0, i, 1.0),
    "scatter_add": lambda x, i, s, r: x.scatter_add(0, i, s),
    "scatter_add_": lambda x, i, s, r: x.scatter_add_(0, i, s),
    "index_select": lambda x, i, s, r: x.index_select(0, r),
    "index_add_": lambda x, i, s, r: x.index_add_(0, r, s),
    "index": lambda x, i, s, r: x[r],
    "index_put_ of a scalar": lambda x, i, s, r: x.__setitem__(r, 1.0) or x,
    "index_put_, accumulating": lambda x, i, s, r: x.index_put_((r,), s, True),
    "embedding": lambda x, i, s, r: torch.embedding(x, r),
    "embedding_backward": lambda x, i, s, r: aten.embedding_backward(s, r, 64, -1, False, False),
}


def test_host_time(bench):
    def case(dtype, name):
        return Case(
            CALLS[name],
            (randn(64, 64, dtype=dtype), randint(64, 32, 64), randn(32, 64, dtype=dtype), randint(64, 32)),
            note=name,
        )

    specs = [(name,) for name in CALLS]
    bench.run("small calls", case, {torch.float32: specs}, small=specs, mode="operator")
