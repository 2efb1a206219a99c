"""Indexing calls whose rank, sizes, layouts and indices all follow from a seed."""

import math
import random

import torch

from .cases import Case, randint, randn, zipf

aten = torch.ops.aten

# Each takes a table, a dim, an index and values. The index has the values' shape here, and one dimension below.
BY_ELEMENT = {
    "gather": lambda table, dim, index, _: table.gather(dim, index),
    "gather_backward": lambda table, dim, index, values: aten.gather_backward(values, table, dim, index, False),
    "scatter_": torch.Tensor.scatter_,
    "scatter_add_": torch.Tensor.scatter_add_,
    "scatter_reduce_ mean": lambda table, *rest: table.scatter_reduce_(*rest, "mean"),
    "scatter_reduce_ amin": lambda table, *rest: table.scatter_reduce_(*rest, "amin", include_self=False),
}
BY_SLICE = {
    "index_select": lambda table, dim, index, _: table.index_select(dim, index),
    "index_add_": torch.Tensor.index_add_,
    "index_copy_": torch.Tensor.index_copy_,
    "index_fill_": lambda table, dim, index, _: table.index_fill_(dim, index, -2),
    "index_put_ accumulating": lambda table, dim, index, values: aten.index_put_(
        table, [None] * dim + [index], values, True
    ),
}
CALLS = BY_ELEMENT | BY_SLICE
OVERWRITE = "scatter_", "index_copy_"
LAWS = {
    "uniform": lambda bound, shape, dim: randint(bound, *shape),
    "sorted": lambda bound, shape, dim: randint(bound, *shape).sort(dim).values,
    "Zipf": lambda bound, shape, dim: zipf(bound, math.prod(shape)).view(shape),
}
MOST_SKEWED_PICKS = 1 << 18  # beyond, some native calls take seconds


def draw_shape(rng, bits):
    """About 2**bits elements, cut at random among up to four axes. Some sizes are powers of two."""
    cuts = sorted(rng.uniform(0, bits) for _ in range(rng.choice([0, 1, 1, 1, 2, 2, 3])))
    shares = [end - start for start, end in zip([0, *cuts], [*cuts, bits], strict=True)]
    return [2 ** round(share) if rng.random() < 0.4 else round(2**share) for share in shares]


def draw_layout(rng, rank):
    """What stores a tensor, and what views it again."""
    layouts = {
        "contiguous": (lambda x: x, lambda x: x),
        "transposed": (lambda x: x.transpose(0, -1).contiguous(), lambda x: x.transpose(0, -1)),
        "padded": (lambda x: torch.cat([x, x[..., :1]], -1), lambda x: x[..., :-1]),
    }
    (name,) = rng.choices(list(layouts), [6, 1, 1] if rank > 1 else [1, 0, 0])
    return name, *layouts[name]


def random_case(name, dtype, seed, least_bits, most_bits):
    rng = random.Random(f"{name} {dtype} {seed}")
    torch.manual_seed(rng.getrandbits(32))
    shape, law = draw_shape(rng, rng.uniform(least_bits, most_bits)), rng.choice(list(LAWS))
    dim = rng.randrange(len(shape))
    if law == "Zipf":
        shape[dim] = min(shape[dim], MOST_SKEWED_PICKS)
    bound = math.ceil(shape[dim] * 2 ** rng.uniform(-10, 2))
    own = [size if k == dim or (name in BY_ELEMENT and rng.random() < 0.7) else 1 for k, size in enumerate(shape)]
    index = LAWS[law](bound, own, dim)

    table = randn(*shape[:dim], bound, *shape[dim + 1 :], dtype=dtype)
    # Values that depend on their destination alone give one result, whichever write wins.
    values = table.gather(dim, index.expand(shape)) + 1 if name in OVERWRITE else randn(*shape, dtype=dtype)
    index = index.expand(shape) if name in BY_ELEMENT else index.flatten()
    table_layout, store_table, view_table = draw_layout(rng, len(shape))
    values_layout, store_values, view_values = draw_layout(rng, len(shape))

    def call(table, values):
        return CALLS[name](view_table(table), dim, index, view_values(values))

    note = f"{table_layout} and {values_layout}, dim {dim}, {law} index {own}"
    return Case(call, (store_table(table), store_values(values)), note=note)
