"""Whole training steps and decoding at realistic sizes: wall time, and peak memory."""

from dataclasses import dataclass, replace

import pytest
import torch

from . import models
from .cases import Case, Series, randint, relative_error
from .perf_scatter import GRAPH

TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2}  # of all gradients together, or all logits
# Vocabulary, width, layers, batch, length.
LANGUAGE_MODELS = {"gpt2": (50_257, 768, 12, 8, 512), "mixtral": (32_000, 1024, 8, 8, 512)}
SMALL_LANGUAGE_MODEL = (50, 16, 1, 2, 4)


@dataclass
class ModelCase(Case):
    """Its function takes no arguments, and returns the tensors to compare."""

    args: tuple = ()
    shows_memory: bool = True

    def check(self, dtype):
        def joined(tensors):
            return torch.cat([tensor.to_dense().flatten() for tensor in tensors])

        torch.manual_seed(0)
        expected = joined((self.stand_in or self).function())
        torch.manual_seed(0)
        error = relative_error(joined(self.run_on_our_kernels()), expected)
        assert error <= TOLERANCE[dtype], f"wrong result for {self.detail}"
        for name, form in self.forms.items():
            assert relative_error(joined(form.function()), expected) <= TOLERANCE[dtype], f"the {name} form differs"

    @property
    def detail(self):
        return self.note


def training(task, note):
    def step(*batch):
        task.step(*batch, rate=0.0)  # costs the same, and leaves both sides the same weights
        return task.gradients()

    forms = {name: training(replace(task, loss=loss, forms={}), name) for name, loss in task.forms.items()}
    return ModelCase(step, note=note, forms={name: replace(form, shows_memory=False) for name, form in forms.items()})


def with_new_lengths(task, typical, note):
    """Each step has a number of indices that no earlier one had, within a tenth of `typical`."""
    lengths = range(typical * 9 // 10, typical * 11 // 10)

    def in_series(case):
        forms = {name: in_series(form) for name, form in case.forms.items()}
        return replace(case, series=Series(task.new_batch, lengths, calls_a_round=8), forms=forms)

    return in_series(training(task, note))


def run_graph_network(bench, kind, title, has_forms=True, form=None):
    models.disable_tqdm_monitor()

    def case(dtype, nodes, edges, width):
        task = models.graph_network(kind, nodes, edges, width)
        task = replace(task, loss=task.forms[form]) if form else task
        return training(task if has_forms else replace(task, forms={}), f"{nodes} nodes, {edges} edges, width {width}")

    bench.run(kind, case, {torch.float32: [(*GRAPH, 128)]}, small=[(8, 12, 4)], mode="operator", title=title)


@pytest.mark.parametrize(
    ("kind", "form"),
    [("GCN", "compiled"), ("GraphSAGE", "compiled"), ("GCN", "csr"), ("GraphSAGE", "csr")],
)
def test_graph_network_in_another_form(bench, kind, form):
    """Both sides run the compiled model, or take a CSR adjacency."""
    run_graph_network(bench, kind, f"{kind} training, {form}", has_forms=False, form=form)


@pytest.mark.usefixtures("deterministic_mode")
def test_graph_network_in_deterministic_mode(bench):
    run_graph_network(bench, "GraphSAGE", "GraphSAGE training, deterministic", has_forms=False)


def test_sampled_graph_network(bench):
    run_sampled_network(bench, "GraphSAGE")


def run_sampled_network(bench, kind):
    def case(dtype, seeds, edges, width):
        task = models.sampled_network(kind, seeds, edges, width)
        return with_new_lengths(task, edges, f"{seeds} seeds, about {edges} edges, width {width}")

    specs, title = {torch.float32: [(1024, 60_000, 256), (1024, 600_000, 128)]}, f"sampled {kind}, new lengths"
    bench.run(f"sampled {kind}", case, specs, small=[(2, 12, 4)], mode="operator", title=title)


def test_recommender(bench):
    def case(dtype, tables, rows, width, batch, bag_length):
        note = f"{tables} tables of {rows}x{width}, {batch} bags of {bag_length}"
        return training(models.recommender(tables, rows, width, batch, bag_length), note)

    specs = {torch.float32: [(26, 200_000, 128, 16_384, 20)]}
    bench.run("DLRM", case, specs, small=[(2, 9, 4, 3, 2)], mode="operator", title="DLRM training")


@pytest.mark.parametrize("optimizer", ["SGD", "Adagrad", "SparseAdam"])
def test_recommender_with_sparse_gradients(bench, optimizer):
    def case(dtype, tables, rows, width, batch, bag_length):
        note = f"{tables} tables of {rows}x{width}, {batch} bags of about {bag_length}"
        task = models.recommender(tables, rows, width, batch, bag_length, optimizer)
        return with_new_lengths(task, batch * bag_length, note)

    specs = {torch.float32: [(4, 1_000_000, 128, 16_384, 20), (8, 100_000, 16, 2048, 20)]}
    bench.run("DLRM", case, specs, small=[(2, 9, 4, 3, 2)], mode="operator", title=f"DLRM with {optimizer}")


def decoding(task, vocabulary, batch, length, note):
    model, prompt = task.model.eval(), randint(vocabulary, batch, length)
    search = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": min(length, 16), "num_beams": 4}
    search |= {"output_logits": True, "return_dict_in_generate": True}
    # Only the first logits can be compared, since a rounding may change a token and all that follows it.
    return ModelCase(lambda: model.generate(prompt, **search).logits[:1], note=f"{note}, 4 beams")


@pytest.mark.parametrize(("kind", "work"), [("gpt2", "decoding"), ("mixtral", "training"), ("mixtral", "decoding")])
def test_language_model(bench, kind, work):
    def case(dtype, vocabulary, width, layers, batch, length):
        task = models.language_model(kind, vocabulary, width, layers, batch, length, dtype)
        note = f"{layers} layers of width {width}, {batch}x{length} tokens"
        return training(task, note) if work == "training" else decoding(task, vocabulary, batch, length, note)

    specs = {torch.bfloat16: [LANGUAGE_MODELS[kind]]}
    bench.run(kind, case, specs, small=[SMALL_LANGUAGE_MODEL], mode="operator", title=f"{kind} {work}")
