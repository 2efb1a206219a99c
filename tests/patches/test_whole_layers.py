"""The layers of PyTorch Geometric that are fused whole: those with attention, and the relational ones."""

import contextlib
import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import flag_gems
from flag_gems.fused import _thresholds
from flag_gems.kernels.segments import pieces
from flag_gems.ops.graph import attention

from ..accuracy_utils import DEVICE, indices
from ..fused.test_compile_pass import graphs  # noqa: F401 (a fixture)
from .test_torch_geometric import (
    NODES,
    WIDTH,
    fused_calls,
    graph,
    pyg,
    reason_for,
    reported,
    results,
    small_card,  # noqa: F401 (a fixture)
)

pytestmark = [pytest.mark.filterwarnings("ignore:The usage of `scatter"), pytest.mark.usefixtures("any_size_is_fused")]

ATTENTION, RELATIONAL = ["GATConv", "GATv2Conv", "TransformerConv"], ["RGCNConv", "FastRGCNConv"]
with_attention, relational = pytest.mark.parametrize("name", ATTENTION), pytest.mark.parametrize("name", RELATIONAL)


def made(name, features=WIDTH, **options):
    first = {"num_relations": 3} if name in RELATIONAL else {"heads": 2}
    layer = getattr(pyg, name)(features, 6, **first | options).to(DEVICE, torch.float64)
    for parameter in layer.parameters():
        parameter.detach().normal_()
    return layer


def inputs(name):
    return (*graph(), indices(3, (30,))) if name in RELATIONAL else graph()


class Calling(torch.nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, *arguments):
        return self.call(self.layer, *arguments)


@with_attention
@pytest.mark.parametrize(
    "options", [{"concat": False, "bias": False}, {"dropout": 0.4}, {"flow": "target_to_source"}], ids=str
)
def test_options_of_all(name, options):
    assert fused_calls(made(name, **options), *graph(), strict=True) == 1


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GATConv", {"add_self_loops": False, "residual": True, "negative_slope": 0.5}),
        ("GATv2Conv", {"share_weights": True, "residual": True, "negative_slope": 0}),
        ("TransformerConv", {"beta": True}),
        ("TransformerConv", {"root_weight": False, "heads": 1}),
    ],
)
def test_options_of_each(name, options):
    assert fused_calls(made(name, **options), *graph()) == 1


@with_attention
@pytest.mark.parametrize("edge_dim", [1, 3])
def test_edge_features(name, edge_dim):
    x, edges = graph()
    features = x.new_empty(30, edge_dim).normal_()
    features = features if name == "TransformerConv" else features.squeeze(1)
    assert fused_calls(made(name, edge_dim=edge_dim, dropout=0.2), x, edges, features) == 1


@pytest.mark.parametrize("name", ATTENTION + RELATIONAL)
@pytest.mark.parametrize("count", [0, 30])
def test_a_sampled_batch(name, count):
    x, edges, *kinds = inputs(name)
    edges[1] %= 3
    layer = Calling(made(name, (WIDTH, 2)), lambda layer, x, *rest: layer((x, x[:3, :2]), *rest))
    assert fused_calls(layer, x, edges[:, :count], *[kind[:count] for kind in kinds]) == 1


@pytest.mark.parametrize("name", ATTENTION[:2])
@pytest.mark.parametrize("way", ["hubs", "second derivative", "without kernels"])
def test_self_loops_are_added_without_a_wait_for_the_host(name, way, replan):
    def first_derivative(layer, x, edges):
        return torch.autograd.grad(layer(x, edges).square().sum(), x, create_graph=True)[0]

    (x, edges), layer = graph(), made(name)
    edges[1, :12], edges[0, 8:20] = 2, 2
    replan.setattr(pieces, "MOST_STEPS", 4)
    replan.setattr(attention, "MOST_COLUMNS", 1 if way == "without kernels" else 99)
    assert fused_calls(Calling(layer, first_derivative) if way == "second derivative" else layer, x, edges) == 1
    with flag_gems.use_gems() as gems:
        layer(x, edges)
    assert "index" not in gems.report()


@pytest.mark.parametrize("size", [None, (NODES, 9)])
def test_a_gat_without_features_at_its_destinations(size):
    layer = Calling(made("GATConv"), lambda layer, x, edges: layer((x, None), edges, size=size))
    assert fused_calls(layer, *graph()) == 1
    with flag_gems.use_gems(), pytest.raises(ValueError, match="expected size 5"):
        layer.layer(*graph(), size=(5, 5))


@with_attention
def test_attention_weights_come_from_the_layers_own_code(name):
    layer = Calling(made(name), lambda layer, *given: layer(*given, return_attention_weights=True)[1][1])
    (reason,) = reported(layer, *graph())["reasons"]
    assert reason.startswith(f"{name} was not fused, because it was asked for its attention weights")


def test_hooks_on_the_layer_itself_see_a_fused_call():
    layer, seen = made("GATv2Conv"), []
    layer.register_forward_hook(lambda module, *_: seen.append(module))
    assert (fused_calls(layer, *graph()), seen) == (1, [layer] * 2)


class Squared(pyg.GATv2Conv):
    def message(self, x_j, alpha):
        return x_j * alpha.unsqueeze(-1) ** 2


def hooked(stage):
    layer = made("GATv2Conv")
    getattr(layer, f"register_{stage}_forward_hook")(lambda _layer, _inputs, out: out * 2)
    return layer


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: Squared(WIDTH, WIDTH), "its message()"),
        (lambda: hooked("edge_update"), "a hook"),
        (lambda: hooked("propagate"), "a hook"),
        (lambda: made("GATv2Conv", aggr="mean"), "MeanAggregation. We fuse aggr='sum'."),
        (lambda: made("GATv2Conv", edge_dim=2), "its edge_attr does not go with its edge_dim"),
    ],
)
def test_what_is_not_recognised_runs_as_before(make, why):
    assert why in reason_for(make(), *graph())


@pytest.mark.parametrize("name", ["GATv2Conv", "GCNConv"])
def test_a_method_that_is_replaced_on_the_librarys_own_class_is_run(name, monkeypatch):
    layer, aggregate = getattr(pyg, name)(WIDTH, WIDTH), pyg.MessagePassing.aggregate
    monkeypatch.setattr(pyg.MessagePassing, "aggregate", lambda *given, **named: 2 * aggregate(*given, **named))
    assert "its own aggregate()" in reason_for(layer, *graph())


@pytest.mark.parametrize(("name", "att"), [("GATConv", "att_src"), ("GATv2Conv", "att")])
def test_heads_may_share_their_att(name, att):
    layer = made(name)
    setattr(layer, att, torch.nn.Parameter(torch.randn(1, 1, 6)))
    assert fused_calls(layer, *graph()) == 1


def test_other_adjacencies_devices_and_transforms_run_as_before():
    from torch_geometric.utils import to_torch_csr_tensor

    (x, edges), layer = graph(), made("TransformerConv")
    assert "Pass a [2, edges] tensor" in reason_for(layer, x, to_torch_csr_tensor(edges, size=NODES))
    expected = torch.func.grad(lambda x: layer(x, edges).sum())(x)
    with flag_gems.use_gems() as gems:
        torch.testing.assert_close(torch.func.grad(lambda x: layer(x, edges).sum())(x), expected)
        copy.deepcopy(layer).to("meta")(x.to("meta"), edges.to("meta"))
    reasons = " ".join(gems.report()["torch_geometric"]["reasons"])
    assert "are being traced" in reasons
    assert "are on meta" in reasons


@pytest.mark.parametrize("name", ATTENTION + RELATIONAL)
def test_autocast_keeps_its_dtypes(name):
    (x, *rest), layer = inputs(name), made(name, bias=False).float()
    with torch.autocast(DEVICE, torch.bfloat16):
        expected = layer(x.float() / 4, *rest)
        with flag_gems.use_gems():
            torch.testing.assert_close(layer(x.float() / 4, *rest), expected, atol=0.15, rtol=0.03)


@relational
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"aggr": "sum", "root_weight": False, "bias": False},
        {"num_bases": 2},
        {"num_blocks": 2},
        {"flow": "target_to_source"},
    ],
    ids=str,
)
def test_relations(name, options):
    assert fused_calls(made(name, **options), *inputs(name), strict=True) == 1


def test_the_maximum_of_each_relation():
    assert fused_calls(made("RGCNConv", aggr="max"), *inputs("RGCNConv")) == 1


@relational
@pytest.mark.parametrize("aggr", ["sum", "mean"])
@pytest.mark.parametrize("has_ids", [False, True])
def test_relations_without_features(name, aggr, has_ids):
    ids = torch.randperm(NODES, device=DEVICE) if has_ids else None
    layer = Calling(made(name, NODES, aggr=aggr, num_bases=2), lambda layer, x, *rest: layer(ids, *rest) * x[:, :1])
    assert fused_calls(layer, *inputs(name)) == 1


def test_an_unknown_relation_is_skipped_where_the_layer_skips_it():
    x, edges, kinds = inputs("RGCNConv")
    kinds[:4], kinds[4:8] = -1, 3
    assert fused_calls(made("RGCNConv", num_blocks=2), x, edges, kinds) == 1


@pytest.mark.skipif(DEVICE != "cpu", reason="a device-side assert ends the process")
@relational
@pytest.mark.usefixtures("in_python")
def test_an_unknown_relation_does_not_reach_the_next_node(name):
    x, edges, kinds = inputs(name)
    edges[1, 0], kinds[0] = 0, 3
    with flag_gems.use_gems(), pytest.raises(IndexError, match="out of bounds"):
        made(name)(x, edges, kinds)


def test_relations_stay_apart_where_they_would_take_more_memory(monkeypatch):
    monkeypatch.setattr(_thresholds, "MOST_SPARE_ELEMENTS", 0)
    layer, given = made("RGCNConv", num_relations=20), inputs("RGCNConv")
    assert fused_calls(layer, *given) == 1
    with flag_gems.use_gems() as gems, torch.no_grad():
        layer(*given)
    assert "would take more memory" in " ".join(gems.report()["torch_geometric"]["reasons"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("name", "relations", "least_edges", "is_fused"),
    [
        ("RGCNConv", 2, 31, True),
        ("RGCNConv", 1, 31, False),
        ("FastRGCNConv", 4, 31, False),
        ("FastRGCNConv", 4, 30, True),
    ],
)
@pytest.mark.usefixtures("small_card")
def test_a_small_graph_is_fused_only_to_spare_a_loop(name, relations, least_edges, is_fused, monkeypatch):
    monkeypatch.setattr(_thresholds, "TERMS_AN_SM", least_edges * _thresholds.HIDDEN_WIDTH // 2)
    row = reported(getattr(pyg, name)(WIDTH, WIDTH, relations), *graph(), indices(relations, (30,)))
    assert row["gems"] == is_fused
    assert any("under 31 edges" in reason for reason in row["reasons"]) != is_fused


def test_scripting_inside_a_context():
    given, layer = inputs("FastRGCNConv"), made("FastRGCNConv")
    expected = layer(*given)
    with flag_gems.use_gems() as gems:
        torch.testing.assert_close(torch.jit.script(layer)(*given), expected)
    assert "torch_geometric" not in gems.report()


@pytest.mark.parametrize("name", ATTENTION + RELATIONAL)
@pytest.mark.usefixtures("graphs")
def test_a_compiled_layer_gets_the_same_kernels_without_a_break(name):
    torch.compiler.reset()
    given, layer = inputs(name), made(name)
    expected = results(layer, *given)
    if name in ("TransformerConv", "FastRGCNConv"):  # Dynamo then remembers the layer's own `forward`
        torch.compile(layer, backend="eager")(*given)
    with flag_gems.use_gems() as gems:
        torch.testing.assert_close(results(torch.compile(layer, fullgraph=True), *given), expected)
    assert gems.report()["gather_reduce" if name in RELATIONAL else "graph_attention"]["gems"] == 2


@pytest.mark.parametrize("name", ["GAT", "GATv2"])
@pytest.mark.parametrize("options", [{}, {"edge_dim": 2}], ids=["whole", "with a graph break"])
@pytest.mark.usefixtures("graphs")
def test_a_compiled_model_serves_every_size(name, options):
    torch.compiler.reset()
    model = pyg.GAT(WIDTH, 4, 2, heads=2, v2=name == "GATv2", **options).to(DEVICE, torch.float64)
    compiled = torch.compile(model, dynamic=True, fullgraph=not options)
    for nodes, count in (7, 30), (9, 21):
        x, edges = torch.randn(nodes, WIDTH, device=DEVICE).double(), indices(nodes, (2, count))
        given = x, edges, None, x[edges[0], :2] if options else None
        expected = results(model, *given)
        with flag_gems.use_gems() as gems:
            torch.testing.assert_close(results(compiled, *given), expected)
        assert gems.report()["graph_attention"]["gems"] == 4


@with_attention
def test_a_heterogeneous_model_may_be_built_inside_a_context(name):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = getattr(pyg, name)((-1, -1), 3, **{"add_self_loops": False} if "GAT" in name else {})

        def forward(self, x, edge_index):
            return self.layer(x, edge_index)

    x, edges = graph()
    features, kinds = (
        {"a": x.float(), "b": x[:, :2].float()},
        {("a", "to", "b"): edges, ("b", "to", "a"): edges.flip(0)},
    )
    with flag_gems.use_gems() as gems:
        model = pyg.to_hetero(Model(), (list(features), list(kinds))).to(DEVICE)
        found = model(features, kinds)
    torch.testing.assert_close(found, model(features, kinds))
    assert gems.report()["torch_geometric"] == {"gems": 2, "native": 0, "reasons": {}}


def test_a_reversed_flow_between_two_kinds_of_nodes_runs_as_before():
    layer = Calling(made("GATv2Conv", flow="target_to_source"), lambda layer, x, edges: layer((x, -x), edges))
    assert "Flip edge_index" in " ".join(reported(layer, *graph())["reasons"])


@pytest.mark.long
def test_inductor_keeps_the_states_apart():
    torch.compiler.reset()
    given, layer = graph(), made("GATv2Conv")
    compiled, expected = torch.compile(layer), results(layer, *given)
    for excluded, calls in ([], 2), (["torch_compile"], 0), ([], 2):
        with flag_gems.use_gems(exclude=excluded) as gems:
            torch.testing.assert_close(results(compiled, *given), expected)
        assert gems.report().get("graph_attention", {"gems": 0})["gems"] == calls


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize(("backend", "is_fused"), [("flag_gems", True), ("eager", False)])
def test_only_backends_that_know_our_operators_get_them(backend, is_fused):
    torch.compiler.reset()
    with flag_gems.use_gems() as gems:
        torch.compile(made("TransformerConv"), backend=backend)(*graph())
    assert ("graph_attention" in gems.report()) == is_fused


def test_an_exported_layer_needs_nothing_of_ours():
    with flag_gems.use_gems():
        exported = torch.export.export(made("TransformerConv"), graph())
    assert "flag_gems" not in str(exported.graph)


@pytest.mark.parametrize("inside", ["forward", "backward"])
def test_a_checkpoint_across_the_contexts_edge(inside):
    given, layer = graph(), made("GATv2Conv", dropout=0.3)
    expected, leaf = results(layer, *given)[1][0], given[0].requires_grad_()
    torch.manual_seed(0)
    with flag_gems.use_gems() if inside == "forward" else contextlib.nullcontext():
        loss = checkpoint(layer, *given, use_reentrant=False).square().sum()
    with flag_gems.use_gems() if inside == "backward" else contextlib.nullcontext():
        torch.testing.assert_close(torch.autograd.grad(loss, leaf)[0], expected)
