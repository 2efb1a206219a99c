"""The adapter of PyTorch Geometric: which layers it fuses, and that every layer computes what it did."""

import contextlib
import copy
import inspect
import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import flag_gems
from flag_gems.fused import _thresholds
from flag_gems.patches import _torch_geometric as adapter
from flag_gems.runtime.device import Hardware

from ..accuracy_utils import DEVICE, indices, run_python

pyg = pytest.importorskip("torch_geometric.nn")
pytestmark = pytest.mark.filterwarnings("ignore:The usage of `scatter")

NODES, WIDTH, FUSING_PAYS = 7, 4, adapter.eager_fusing_pays


@pytest.fixture(autouse=True)
def _any_size_is_fused(monkeypatch):
    monkeypatch.setattr(adapter, "eager_fusing_pays", lambda *_: True)


def graph():
    return torch.randn(NODES, WIDTH, device=DEVICE, dtype=torch.float64), indices(NODES, (2, 30))


def results(layer, x, *rest):
    leaves = [x.detach().requires_grad_(), *[own for own in layer.parameters() if own.requires_grad]]
    torch.manual_seed(0)
    out = layer(leaves[0], *rest)
    out = out[0] if isinstance(out, tuple) else out
    return out, torch.autograd.grad(out.square().sum(), leaves, allow_unused=True)


def fused_calls(layer, x, *rest, **settings):
    """Also checks the result and all gradients."""
    layer = layer.to(DEVICE, x.dtype)
    expected = results(layer, x, *rest)
    with flag_gems.use_gems(**settings) as gems:
        found = results(layer, x, *rest)
    torch.testing.assert_close(found, expected)
    return gems.report().get("torch_geometric", {"gems": 0})["gems"]


def linear(inputs=WIDTH):
    return torch.nn.Linear(inputs, WIDTH)


ARGUMENTS = {
    **dict.fromkeys(["in_channels", "out_channels", "channels"], WIDTH),
    **{"K": 2, "alpha": 0.1, "num_layers": 2, "filter_size": 2, "first_aggr": True, "heads": 2, "num_heads": 2},
    **{"aggregators": ["sum", "max"], "scalers": ["identity"], "deg": torch.ones(5), "num_bases": 2, "conv": None},
}
SPECIAL = {
    "GINConv": lambda: pyg.GINConv(linear()),
    "EGConv": lambda: pyg.EGConv(WIDTH, WIDTH, num_heads=2),
    "EdgeConv": lambda: pyg.EdgeConv(linear(2 * WIDTH)),
    "GATConv": lambda: pyg.GATConv(WIDTH, WIDTH, heads=2, dropout=0.3),
    "GPSConv": lambda: pyg.GPSConv(WIDTH, pyg.GCNConv(WIDTH, WIDTH)),
    "DirGNNConv": lambda: pyg.DirGNNConv(pyg.SAGEConv(WIDTH, WIDTH)),
}
# These need more than features and edges, or another library.
OTHERS = """CuGraphGATConv CuGraphRGCNConv CuGraphSAGEConv DNAConv FastRGCNConv GINEConv MeshCNNConv MessagePassing
    NNConv PANConv PDNConv RGATConv RGCNConv SplineConv GMMConv WLConv""".split()  # noqa: SIM905


def takes_features_and_edges(name):
    parameters = list(inspect.signature(getattr(pyg.conv, name).forward).parameters.values())[1:]
    return [own.name for own in parameters if own.default is own.empty and own.name != "kwargs"] == ["x", "edge_index"]


@pytest.mark.parametrize("name", [n for n in pyg.conv.__all__ if n not in OTHERS and takes_features_and_edges(n)])
def test_every_convolution(name):
    kind = getattr(pyg.conv, name)
    needed = [own.name for own in inspect.signature(kind).parameters.values() if own.default is own.empty]
    layer = SPECIAL[name]() if name in SPECIAL else kind(**{key: ARGUMENTS[key] for key in needed if key != "kwargs"})
    is_known = any(type(part).__name__ in adapter.LAYERS for part in layer.modules())
    assert bool(fused_calls(layer, *graph())) == is_known


@pytest.mark.parametrize("aggr", ["sum", "mean", "max", "min", "softmax", ["sum", "max"]], ids=str)
@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_aggregations_and_trained_edge_weights(aggr, flow):
    class Weighted(pyg.SimpleConv):
        def forward(self, x, edges):
            return super().forward(x, edges, self.weight)

    layer = Weighted(aggr, flow=flow)
    layer.weight = torch.nn.Parameter(torch.randn(30))
    assert fused_calls(layer, *graph()) == (aggr in ("sum", "mean", "max", "min"))


def test_a_bipartite_graph_without_any_edge_too():
    class Bipartite(pyg.SAGEConv):
        def forward(self, x, edges):
            return super().forward((x, x[:3]), edges)

    x, edges = graph()
    for chosen in edges[:, edges[1] < 3], edges[:, :0]:
        assert fused_calls(Bipartite(WIDTH, WIDTH), x, chosen) == 1


def hooked(register):
    def change(layer):
        seen = layer.seen = []
        register(layer)(lambda *arguments: seen.append(copy.copy(arguments[1:])))

    return change


class Custom(pyg.GCNConv):
    def message(self, x_j, edge_weight):
        return x_j.relu()


class Updating(pyg.GCNConv):
    def update(self, inputs, x_j):
        return inputs + x_j.sum()


UNKNOWN = {
    "a message hook": hooked(lambda layer: layer.register_message_forward_hook),
    "an aggregation's pre-hook": hooked(lambda layer: layer.register_aggregate_forward_pre_hook),
    "a module's hook": hooked(lambda layer: layer.aggr_module.register_forward_hook),
    "explain mode": lambda layer: (
        vars(layer).update(_edge_mask=torch.ones(30, device=DEVICE), _apply_sigmoid=False)
        or setattr(layer, "explain", True)
    ),
    "decomposed layers": lambda layer: setattr(layer, "decomposed_layers", 2),
    "an instance's message": lambda layer: setattr(layer, "message", lambda x_j, edge_weight: x_j.sin()),
    "an instance's propagate": lambda layer: setattr(
        layer, "propagate", lambda *a, own=layer.propagate, **k: own(*a, **k)
    ),
}


@pytest.mark.parametrize("change", UNKNOWN)
def test_what_is_not_recognised_runs_as_before(change):
    layer = pyg.GCNConv(WIDTH, WIDTH, add_self_loops=False)
    UNKNOWN[change](layer)
    assert fused_calls(layer, *graph()) == 0


def test_subclasses_batches_and_sorted_edge_indices_run_as_before():
    from torch_geometric import EdgeIndex

    x, edges = graph()
    assert fused_calls(Custom(WIDTH, WIDTH), x, edges) == fused_calls(Updating(WIDTH, WIDTH), x, edges) == 0
    assert fused_calls(pyg.GCNConv(WIDTH, WIDTH), torch.stack([x, -x]), edges) == 0
    assert fused_calls(pyg.SimpleConv(), x, EdgeIndex(edges).sort_by("row")[0]) == 0


@pytest.mark.parametrize(
    ("settings", "calls"),
    [
        ({"include": ["torch_geometric"]}, 1),
        ({"include": ["index_select"]}, 0),
        ({"exclude": ["torch_geometric"]}, 0),
        ({"exclude": ["index_select"]}, 0),
        ({"exclude": ["gather"]}, 1),
    ],
)
def test_filters(settings, calls):
    assert fused_calls(pyg.GCNConv(WIDTH, WIDTH), *graph(), **settings) == calls


def test_under_a_function_mode():
    with torch.device(DEVICE):
        assert fused_calls(pyg.GCNConv(WIDTH, WIDTH), *graph()) == 1


def test_autocast_keeps_its_dtypes():
    (x, edges), layer = graph(), pyg.GCNConv(WIDTH, WIDTH, bias=False).to(DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        expected = layer(x.float(), edges)
        with flag_gems.use_gems():
            torch.testing.assert_close(layer(x.float(), edges), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripting_and_compiling_inside_a_context():
    (x, edges), layer = graph(), pyg.SAGEConv(WIDTH, WIDTH).to(DEVICE, torch.float64)
    expected = layer(x, edges)
    with flag_gems.use_gems() as gems:
        for made in torch.jit.script(layer), torch.compile(layer, backend="eager", fullgraph=True):
            torch.testing.assert_close(made(x, edges), expected)
    assert "torch_geometric" not in gems.report()


def patched():
    return pyg.MessagePassing._index_select_safe, pyg.Aggregation.__call__


def test_it_is_gone_when_the_context_closes():
    before = patched()
    with flag_gems.use_gems():
        assert set(before).isdisjoint(patched())
        pyg.SimpleConv()(*graph())
    assert patched() == before


def test_a_context_may_close_in_the_middle_of_another_threads_layer(monkeypatch):
    (x, edges), layer, before = graph(), pyg.SimpleConv(), patched()
    expected, multiply = layer(x, edges, edges[0].double()), adapter.Messages.__mul__

    def interrupted(*factors):
        (other := threading.Thread(target=flag_gems.disable)).start()
        other.join()
        return multiply(*factors)

    monkeypatch.setattr(adapter.Messages, "__rmul__", interrupted)
    flag_gems.enable()
    torch.testing.assert_close(layer(x, edges, edges[0].double()), expected)
    flag_gems.disable()
    assert patched() == before


def test_another_release_is_left_alone(monkeypatch):
    before = patched()
    monkeypatch.setattr("torch_geometric.__version__", "3.0.0")
    monkeypatch.setattr(adapter, "_adapter", adapter._adapter.__wrapped__)
    with flag_gems.use_gems():
        assert patched() == before


def test_both_sides_of_the_choice_to_fuse(monkeypatch):
    monkeypatch.setattr(_thresholds, "INTERPRETED", False)
    monkeypatch.setattr(_thresholds, "hardware", lambda _: Hardware(2, 0, 0))
    least = 2 * _thresholds.TERMS_AN_SM // _thresholds.HIDDEN_WIDTH
    for sides in ((16, least - 1), (16, least)), ((15, least), (16, least)), ((255, least // 2), (256, least // 2)):
        assert [FUSING_PAYS(torch.empty(1, width), edges) for width, edges in sides] == [False, True]


def test_the_library_may_be_imported_inside_the_context():
    script = """
        import importlib.util, sys, torch, flag_gems
        flag_gems.enable()
        assert importlib.util.find_spec("torch_geometric")
        assert not {"torch_geometric", "torch._dynamo"} & set(sys.modules)
        from torch_geometric.nn import SimpleConv
        flag_gems.patches._torch_geometric.eager_fusing_pays = lambda *_: True
        with torch.device(flag_gems.device):
            x, edges = torch.ones(3, 2), torch.zeros(2, 5).long()
        print(SimpleConv()(x, edges)[0, 0].item(), flag_gems.report()["torch_geometric"]["gems"])
    """
    assert run_python(script=script).stdout.split() == ["5.0", "1"]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", ["forward", "backward"])
def test_a_checkpoint_across_the_contexts_edge(inside, reentrant, launches):
    (x, edges), layer, before = graph(), pyg.GCNConv(WIDTH, WIDTH).to(DEVICE, torch.float64), patched()
    expected = torch.autograd.grad(layer(x.requires_grad_(), edges).square().sum(), x)[0]
    with flag_gems.use_gems() if inside == "forward" else contextlib.nullcontext():
        loss = checkpoint(layer, x, edges, use_reentrant=reentrant).square().sum()
    launches.clear()
    with flag_gems.use_gems() if inside == "backward" else contextlib.nullcontext():
        loss.backward()
    torch.testing.assert_close(x.grad, expected)
    is_fused = inside == "forward" or reentrant
    assert launches.kernels.count("gems_list_edges_kernel") == 2 * is_fused  # the recomputation, and the gradient
    assert patched() == before


def test_a_checkpoint_keeps_its_choice_while_another_thread_closes_a_context():
    (x, edges), layer = graph(), pyg.GCNConv(WIDTH, WIDTH).to(DEVICE, torch.float64)
    expected = torch.autograd.grad(layer(layer(x.requires_grad_(), edges), edges).sum(), x)

    def layers(x):
        x = layer(x, edges)
        (other := threading.Thread(target=flag_gems.disable)).start()
        other.join()
        return layer(x, edges)

    flag_gems.enable()
    torch.testing.assert_close(torch.autograd.grad(checkpoint(layers, x, use_reentrant=False).sum(), x), expected)


@pytest.mark.parametrize("aggr", ["sum", "max"])
def test_a_residual_may_be_added_in_place(aggr):
    class Residual(pyg.APPNP):
        def forward(self, x, edges):
            h = x * 1
            h += super().forward(h, edges, self.weight)
            return h

    layer = Residual(2, 0.5, normalize=False, aggr=aggr)
    layer.weight = torch.nn.Parameter(torch.randn(30))
    assert fused_calls(layer, *graph()) == 2
