"""`fused.gather_reduce` with its gradients, against the calls that it stands for, eager and compiled."""

import functools

import pytest
import torch

import flag_gems
from flag_gems.dispatch.state import is_open

from .cases import Case, randint, randn, zipf
from .models import compile_without_threads, disable_tqdm_monitor
from .perf_scatter import GRAPH

SHAPES = [(*GRAPH, 128, 1, False), (*GRAPH, 128, 1, True), (*GRAPH, 256, 4, False), (5000, 60_000, 32, 1, False)]


def written_out(x, src, dst, size, weight, reduce):
    terms = x.index_select(0, src) * weight[..., None]
    index, out = dst[:, None, None].expand_as(terms), terms.new_zeros(size, *x.shape[1:])
    if reduce == "sum":
        return out.scatter_add(0, index, terms)
    return out.scatter_reduce(0, index, terms, reduce, include_self=False)


def by_side(*arguments):
    return (flag_gems.fused.gather_reduce if is_open() else written_out)(*arguments)


def step(layer, reduce, x, weight, edges, grad):
    """The edges are copied, so that every call pays for its two sorts."""
    out = layer(x.requires_grad_(), *edges.clone(), len(x), weight.requires_grad_(), reduce)
    to_x, to_weight = torch.autograd.grad(out, (x, weight), grad)
    # Which terms tie with an extreme depends on the dtype, so float64 is no reference for that gradient.
    return out.detach() if reduce == "amax" else torch.cat([to_x[:64].flatten(), to_weight[:64].flatten()])


@pytest.mark.gather_reduce
@pytest.mark.parametrize("reduce", ["sum", "mean", "amax"])
def test_gather_reduce(bench, reduce):
    disable_tqdm_monitor()

    def case(dtype, nodes, edges, width, heads=1, skewed=False):
        x, grad = randn(2, nodes, heads, width // heads, dtype=dtype)
        pairs = torch.stack([randint(nodes, edges), (zipf if skewed else randint)(nodes, edges)])
        arguments = x, randn(edges, heads, dtype=dtype), pairs, grad
        torch.compiler.reset()
        compiled = Case(functools.partial(step, compile_without_threads(written_out), reduce), arguments)
        settings = {"note": "Zipf" if skewed else "", "shows_memory": True, "forms": {"compiled": compiled}}
        return Case(functools.partial(step, by_side, reduce), arguments, **settings)

    bench.run("gather_reduce", case, SHAPES, small=[(5, 12, 4, 2)], title=f"gather_reduce {reduce}, with gradients")
