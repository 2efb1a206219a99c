"""The whole jobs of the README's table. Each is also timed without us under `torch.compile`."""

from dataclasses import replace

import pytest
import torch

from . import models
from .perf_models import LANGUAGE_MODELS, SMALL_LANGUAGE_MODEL, run_graph_network, training, with_new_lengths
from .perf_sparse_training import SIDE, layer_case
from .perf_transformers import QWEN, SMALL_QWEN, qwen_task


def with_compiled_form(task, dynamic=True):
    return replace(task, forms={"compiled": models.compile_without_threads(task.loss, dynamic)})


@pytest.mark.parametrize("kind", ["GCN", "GraphSAGE", "GATv2"])
def test_whole_graph(bench, kind):
    run_graph_network(bench, kind, f"{kind} on a whole graph")


def test_sampled_batches(bench):
    def case(dtype, seeds, edges, width):
        task = with_compiled_form(models.sampled_network("GraphSAGE", seeds, edges, width))
        return with_new_lengths(task, edges, f"{seeds} seeds, about {edges} edges, width {width}")

    specs, title = {torch.float32: [(1024, 200_000, 128)]}, "GraphSAGE on sampled batches"
    bench.run("sampled GraphSAGE", case, specs, small=[(2, 12, 4)], mode="operator", title=title)


@pytest.mark.parametrize("tables_are", ["unchanged", "collected"])
def test_recommender(bench, tables_are):
    def case(dtype, tables, rows, width, batch, bag_length):
        task = models.recommender(tables, rows, width, batch, bag_length, "Adagrad")
        note = f"{tables} tables of {rows}x{width}, {batch} bags of about {bag_length}"
        plain = with_new_lengths(with_compiled_form(task), batch * bag_length, note)
        if tables_are == "unchanged":
            return plain
        ours = with_new_lengths(models.with_collection(task), batch * bag_length, note)
        return replace(ours, stand_in=plain, forms=plain.forms)

    title = "Recommender, unchanged" if tables_are == "unchanged" else "Recommender with EmbeddingBagCollection"
    specs = {torch.float32: [(26, 200_000, 128, 2048, 20)]}
    bench.run("DLRM", case, specs, small=[(2, 9, 4, 3, 2)], mode="operator", title=title)


@pytest.mark.linear
def test_pruned_layer(bench):
    def case(dtype, outputs, inputs, tokens, block_side, percent_empty):
        return layer_case(True, dtype, outputs, inputs, tokens, block_side, percent_empty)

    specs, title = {torch.bfloat16: [(SIDE, SIDE, 2 * SIDE, 64, 90)]}, "Linear layer, 90% pruned in blocks"
    bench.run("BlockSparseLinear", case, specs, small=[(32, 64, 8, 16, 25)], mode="operator", title=title)


def test_mixture_of_experts(bench):
    def case(dtype, *sizes):
        task, note = qwen_task(dtype, *sizes)
        return training(with_compiled_form(task, dynamic=False), note)

    specs, title = {torch.bfloat16: [QWEN]}, "Qwen3, a mixture of experts"
    bench.run("Qwen3", case, specs, small=[SMALL_QWEN], mode="operator", title=title)


def test_dense_transformer(bench):
    def case(dtype, vocabulary, width, layers, batch, length):
        task = models.language_model("gpt2", vocabulary, width, layers, batch, length, dtype)
        task.model.eval()  # the compiler draws other numbers for dropout
        note = f"{layers} layers of width {width}, {batch}x{length} tokens"
        return training(with_compiled_form(task, dynamic=False), note)

    specs, title = {torch.bfloat16: [LANGUAGE_MODELS["gpt2"]]}, "GPT-2, a dense transformer"
    bench.run("gpt2", case, specs, small=[SMALL_LANGUAGE_MODEL], mode="operator", title=title)
