"""Real models give native's losses and gradients, with no call left to native."""

import pytest
import torch

import flag_gems
from benchmark import models
from flag_gems.dispatch.state import is_open

from ..accuracy_utils import DEVICE, ROOT, UNMEASURED, determinism, gems_assert_equal, indices, run_python

STEPS = 3

# How each is made, and the operators that it must reach.
TASKS = {
    "GPT-2": (lambda: models.language_model("gpt2", 50, 16, 1, 2, 6), "embedding embedding_backward"),
    "Mixtral": (lambda: models.language_model("mixtral", 50, 16, 1, 2, 6), "dispatch_tokens combine_tokens"),
    "GCN": (lambda: models.graph_network("GCN", 12, 30, 8), "scatter_add_ index_select index_add_"),
    "GraphSAGE": (lambda: models.graph_network("GraphSAGE", 12, 30, 8), "scatter_add_ gather"),
    "GAT": (lambda: models.graph_network("GAT", 12, 30, 8), "scatter_reduce_ scatter_add_"),
    "DLRM": (lambda: models.recommender(3, 20, 8, 6, 3), "_embedding_bag _embedding_bag_dense_backward index"),
    "pruned MLP": (lambda: models.pruned_mlp((64, 96, 32), 16, (2, 4), as_bsr=is_open()), "linear"),
}


def train(make):
    """Each step's loss and gradients."""
    torch.manual_seed(0)
    task = make()
    return [[task.step(), *task.gradients()] for _ in range(STEPS)]


@pytest.mark.usefixtures("unmeasured")
@pytest.mark.parametrize(
    ("name", "deterministic"), [*[(name, False) for name in TASKS], ("GraphSAGE", True), ("GAT", True)]
)
def test_training(name, deterministic):
    make, reached = TASKS[name]
    expected = train(make)
    with flag_gems.use_gems(["torch_geometric"], strict=True) as gems, determinism(deterministic):
        found = train(make)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert set(reached.split()) <= gems.report().keys()


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
@pytest.mark.parametrize("search", [{"num_beams": 3}, {"do_sample": True, "top_p": 0.8}], ids=["beams", "top-p"])
def test_generate(kind, search):
    model, prompt = models.language_model(kind, 50, 16, 1, 2, 6).model.eval(), indices(50, (2, 3))

    def generate():
        torch.manual_seed(0)
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=3, **search)

    expected = generate()
    with flag_gems.use_gems(strict=True) as gems:
        gems_assert_equal(generate(), expected)
    assert gems.report().keys() & {"gather", "scatter"}


@pytest.mark.parametrize("script", sorted(path.name for path in (ROOT / "examples").glob("*.py")))
def test_examples(script):
    if "graph" in script:
        models.graph_models()  # which skips the test without that library
    lines = run_python(str(ROOT / "examples" / script), **UNMEASURED).stdout.splitlines()
    losses = [float(line.split()[-1]) for line in lines if line.startswith("step")]
    assert losses[-1] < losses[0]
    assert int(lines[-1].split()[1]) > 0  # the calls that we ran, in the report's last row
    assert DEVICE in lines[0]
