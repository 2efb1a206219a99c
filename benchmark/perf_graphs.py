"""Graph attention, a graph that is far larger than the L2 cache, and `segment_reduce`."""

import functools

import pytest
import torch
from torch.nn import functional

import flag_gems

from . import models
from .cases import Case, randint, randn, zipf
from .perf_models import run_graph_network, run_sampled_network, training
from .perf_scatter import GRAPH

PRODUCTS = 2_449_029, 123_718_280  # the nodes and edges of ogbn-products


@pytest.mark.parametrize("kind", ["GAT", "Transformer"])
def test_attention(bench, kind):
    run_graph_network(bench, kind, f"{kind} on a whole graph")


def test_attention_on_sampled_batches(bench):
    run_sampled_network(bench, "GAT")


def test_a_graph_beyond_the_cache(bench):
    """PyTorch's side always takes a CSR adjacency, since a row for each edge would take 63 GB."""

    @functools.cache
    def tasks(nodes, edges, width):
        model = models.graph_model("GraphSAGE", width, 3, 47)
        from torch_geometric.utils import coalesce, to_torch_csr_tensor

        popular = (torch.rand(edges, device=flag_gems.device) ** 2 * nodes).long() * 7919 % nodes
        graph = coalesce(torch.stack([randint(nodes, edges), popular]))
        features, labels = randn(nodes, width, dtype=torch.float32), randint(47, nodes)
        given = {"edge_index": graph, "CSR": to_torch_csr_tensor(graph.flip(0), size=nodes)}
        return {
            form: models.Task(model, lambda edges=edges: functional.cross_entropy(model(features, edges), labels))
            for form, edges in given.items()
        }

    def case(dtype, nodes, edges, width, form):
        note, found = f"{nodes} nodes, {edges} edges, width {width}, ours with {form}", tasks(nodes, edges, width)
        ours = training(found[form], note)
        ours.stand_in = training(found["CSR"], note)
        return ours

    specs, small = ([(*sizes, form) for form in ("edge_index", "CSR")] for sizes in ((*PRODUCTS, 128), (8, 12, 4)))
    title = "GraphSAGE beyond the cache"
    bench.run("GraphSAGE", case, {torch.float32: specs}, small=small, mode="operator", title=title)


@pytest.mark.segment_reduce
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_segment_reduce(bench, reduce, backward):
    def case(dtype, segments, rows, width, skewed=False):
        lengths = (zipf if skewed else randint)(segments, rows).bincount(minlength=segments)
        offsets, data = functional.pad(lengths.cumsum(0), (1, 0)), randn(rows, width, dtype=dtype)
        grad = randn(segments, width, dtype=dtype).abs() if backward else None  # PyTorch shares no other among ties
        call = functools.partial(torch.segment_reduce, reduce=reduce, offsets=offsets, initial=0)
        return Case(call, (data,), grad, moved_bytes=data.nbytes, note="Zipf" if skewed else "")

    specs = [(*GRAPH, 128), (*GRAPH, 16), (*GRAPH, 64, True), (*GRAPH, 47), (512, 200_000, 300), (128, 3000, 128)]
    bench.run(
        "segment_reduce", case, specs, small=[(3, 12, 4)], title=f"segment_reduce {reduce}" + ", backward" * backward
    )
