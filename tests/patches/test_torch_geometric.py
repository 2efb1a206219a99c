"""The adapter of PyTorch Geometric: which layers it fuses, and that every layer computes what it did."""

import contextlib
import copy
import inspect
import re
import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import flag_gems
from flag_gems.dispatch import state
from flag_gems.fused import _thresholds
from flag_gems.patches import _torch_geometric as adapter
from flag_gems.patches._torch_geometric import attention, messages, relations
from flag_gems.runtime.device import Hardware

from ..accuracy_utils import DEVICE, ROOT, indices, run_python

pyg = pytest.importorskip("torch_geometric.nn")
pytestmark = [pytest.mark.filterwarnings("ignore:The usage of `scatter"), pytest.mark.usefixtures("any_size_is_fused")]

NODES, WIDTH = 7, 4
FUSED = {*messages.LAYERS, *attention.FORMULAS, *relations.LAYERS}


@pytest.fixture
def small_card(any_size_is_fused, monkeypatch):
    monkeypatch.setattr(_thresholds, "INTERPRETED", False)
    monkeypatch.setattr(_thresholds, "hardware", lambda _: Hardware(2, 0, 0))


def graph():
    return torch.randn(NODES, WIDTH, device=DEVICE, dtype=torch.float64), indices(NODES, (2, 30))


def results(layer, x, *rest):
    leaves = [x.detach().requires_grad_(), *[own for own in layer.parameters() if own.requires_grad]]
    torch.manual_seed(0)
    out = layer(leaves[0], *rest)
    out = out[0] if isinstance(out, tuple) else out
    return out, torch.autograd.grad(out.square().sum(), leaves, allow_unused=True)


def reported(layer, x, *rest, **settings):
    """Also checks the result and all gradients."""
    layer = layer.to(DEVICE, x.dtype)
    expected = results(layer, x, *rest)
    with flag_gems.use_gems(**settings) as gems:
        found = results(layer, x, *rest)
    torch.testing.assert_close(found, expected)
    return gems.report().get("torch_geometric", {"gems": 0, "reasons": {}})


def fused_calls(*arguments, **settings):
    return reported(*arguments, **settings)["gems"]


def reason_for(layer, *arguments):
    """Not fusing is no fallback, so a strict context allows it."""
    row = reported(layer, *arguments, strict=True)
    assert not row["gems"]
    (reason,) = row["reasons"]
    assert reason.startswith(f"{type(layer).__name__} was not fused, because ")
    return reason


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
    is_known = any(type(part).__name__ in FUSED for part in layer.modules())
    row = reported(layer, *graph())
    assert bool(row["gems"]) == is_known
    unfused = {type(part).__name__ for part in layer.modules() if isinstance(part, pyg.MessagePassing)}
    assert {reason.split()[0] for reason in row["reasons"]} == unfused - FUSED


def test_every_layer_that_the_manual_lists_is_fused():
    listed = re.search(r"APPNP, [^.]*", (ROOT / "docs" / "graphs.md").read_text(encoding="utf-8"))[0]
    assert re.findall(r"[A-Z]\w+", listed) == messages.LAYERS[1:]
    untried = [name for name in messages.LAYERS[1:] if name in OTHERS or not takes_features_and_edges(name)]
    assert untried == ["GCN2Conv", "PDNConv", "SignedConv"]
    x, edges = graph()
    assert fused_calls(pyg.SignedConv(WIDTH, WIDTH, first_aggr=True), x, edges, edges.flip(0)) == 2
    assert fused_calls(pyg.GCN2Conv(WIDTH, 0.1), x, x, edges) == 1
    assert fused_calls(pyg.PDNConv(WIDTH, WIDTH, WIDTH, WIDTH), x, edges, x[edges[0]]) == 1


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: pyg.AGNNConv(), "no fused kernel for its message.*Try torch.compile"),
        (lambda: pyg.SAGEConv(WIDTH, WIDTH, aggr="std"), "StdAggregation. We fuse aggr='sum' or "),
        (lambda: pyg.GCNConv(WIDTH, WIDTH), "rows of under 16 features.*Nothing needs changing"),
        (lambda: pyg.GCNConv(WIDTH, 32), "graphs of under 20,480 edges.*Nothing needs changing"),
    ],
)
@pytest.mark.usefixtures("small_card")
def test_the_report_names_a_layer_that_is_not_fused_with_what_to_do(make, why):
    assert re.search(why, reason_for(make(), *graph()))


def test_the_report_says_that_a_layer_is_on_another_device():
    with flag_gems.use_gems() as gems:
        pyg.SimpleConv()(*[tensor.to("meta") for tensor in graph()])
    assert "its features are on meta. Move" in " ".join(str(gems.report()).split())


@pytest.mark.parametrize("aggr", ["sum", "mean", "max", "min", "softmax", ["mean", "max"], ["sum", "std"]], ids=str)
@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_aggregations_and_trained_edge_weights(aggr, flow):
    class Weighted(pyg.SimpleConv):
        def forward(self, x, edges):
            return super().forward(x, edges, self.weight)

    layer = Weighted(aggr, flow=flow)
    layer.weight = torch.nn.Parameter(torch.randn(30))
    assert fused_calls(layer, *graph()) == (aggr in ("sum", "mean", "max", "min", ["mean", "max"]))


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
    assert change.split()[-1].removeprefix("pre-") in reason_for(layer, *graph())


@pytest.mark.parametrize("mode", ["cat", "sum", "proj"])
def test_several_aggregations_are_combined_as_before(mode):
    options = {"mode": mode, "mode_kwargs": {"in_channels": WIDTH, "out_channels": WIDTH} if mode == "proj" else {}}
    layer = pyg.SAGEConv(WIDTH, WIDTH, aggr=["mean", "max", "min"], aggr_kwargs=options)
    assert fused_calls(layer, *graph()) == 1
    layer.aggr_module.aggrs[1].register_forward_hook(lambda *_: None)
    assert "a hook" in reason_for(layer, *graph())


@pytest.mark.parametrize("order", [None, "row", "col"])
@pytest.mark.parametrize("name", ["SAGEConv", "GCNConv", "GATConv", "GATv2Conv", "TransformerConv"])
def test_an_edge_index(name, order):
    from torch_geometric import EdgeIndex

    x, edges = graph()
    edges = EdgeIndex(edges, sparse_size=(NODES, NODES))
    assert fused_calls(getattr(pyg, name)(WIDTH, WIDTH), x, edges.sort_by(order)[0] if order else edges) == 1


@pytest.mark.parametrize("aggr", ["min", "max"])
@pytest.mark.parametrize("layout", ["csr", "coo"])
def test_an_extreme_over_a_sparse_adjacency(aggr, layout):
    from torch_geometric import utils

    (x, edges), layer = graph(), pyg.GraphConv(WIDTH, WIDTH, aggr=aggr).to(DEVICE, torch.float64)
    edges = utils.coalesce(edges)
    adjacency = getattr(utils, f"to_torch_{layout}_tensor")(edges.flip(0), x.new_ones(edges.shape[1]), NODES)
    expected = results(layer, x, edges)
    with flag_gems.use_gems(strict=True) as gems:
        torch.testing.assert_close(results(layer, x, adjacency), expected)
        ones = utils.spmm(torch.eye(2, device=DEVICE).to_sparse_csr(), torch.ones(2, 1, device=DEVICE), aggr)
    assert (gems.report()["_sparse_mm_reduce_impl"]["gems"], ones.tolist()) == (2, [[1], [1]])


@pytest.mark.parametrize("aggr", ["sum", "mean", "min", "max"])
def test_a_sorted_edge_index_with_trained_weights(aggr, request):
    (x, edges), kind = graph(), pytest.importorskip("torch_geometric").EdgeIndex
    edges, layer = kind(edges, sparse_size=(NODES, NODES)), pyg.GraphConv(WIDTH, WIDTH, aggr)
    layer.edge_weight = torch.nn.Parameter(torch.rand(30))
    assert fused_calls(layer, x, edges.sort_by("col")[0], layer.edge_weight) == 1

    class Product(torch.nn.Module):
        def forward(self, x):
            return edges.sort_by("row")[0].matmul(x, self.weight, reduce=aggr)

    (product := Product()).weight = layer.edge_weight
    assert fused_calls(product, x) == 1
    request.getfixturevalue("small_card")
    assert "faster unfused" in next(iter(reported(product, x)["reasons"]))


def test_subclasses_and_batches_run_as_before():
    x, edges = graph()
    assert "its message()" in reason_for(Custom(WIDTH, WIDTH), x, edges)
    assert "its own update()" in reason_for(Updating(WIDTH, WIDTH), x, edges)
    assert "a batch dimension" in reason_for(pyg.GCNConv(WIDTH, WIDTH), torch.stack([x, -x]), edges)


@pytest.mark.parametrize(
    ("settings", "calls"),
    [
        ({"include": ["torch_geometric"]}, 1),
        ({"include": ["index_select"]}, 0),
        ({"exclude": ["torch_geometric"]}, 0),
        ({"exclude": ["index_select"]}, 0),
        ({"exclude": ["gather"]}, 1),
        ({"include": ["gather_reduce"]}, 1),
        ({"exclude": ["gather_reduce"]}, 0),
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
    return pyg.MessagePassing._index_select_safe.__code__, pyg.Aggregation.__call__, pyg.GATv2Conv.forward.__code__


def test_it_is_gone_when_the_context_closes():
    before = patched()
    with flag_gems.use_gems():
        pyg.SimpleConv()(*graph())
        assert set(before).isdisjoint(patched())
    assert patched() == before


def test_a_context_may_close_in_the_middle_of_another_threads_layer(monkeypatch):
    (x, edges), layer, before = graph(), pyg.SimpleConv(), patched()
    expected, multiply = layer(x, edges, edges[0].double()), messages.Messages.__mul__

    def interrupted(*factors):
        (other := threading.Thread(target=flag_gems.disable)).start()
        other.join()
        return multiply(*factors)

    monkeypatch.setattr(messages.Messages, "__rmul__", interrupted)
    flag_gems.enable()
    torch.testing.assert_close(layer(x, edges, edges[0].double()), expected)
    flag_gems.disable()
    assert patched() == before


def test_somebody_elses_wrapper_sees_only_tensors(monkeypatch):
    select = pyg.MessagePassing._index_select_safe
    monkeypatch.setattr(pyg.MessagePassing, "_index_select_safe", lambda *arguments: select(*arguments).clone())
    assert fused_calls(pyg.SimpleConv(), *graph()) == 0
    assert adapter._adapter.__wrapped__() is None


def test_another_release_is_left_alone(monkeypatch):
    before = patched()
    monkeypatch.setattr("torch_geometric.__version__", "3.0.0")
    monkeypatch.setattr(adapter, "_adapter", adapter._adapter.__wrapped__)
    monkeypatch.setitem(state.adapters._switches, "torch_geometric", adapter.new_switch())
    with flag_gems.use_gems():
        assert patched() == before


@pytest.mark.usefixtures("small_card")
def test_both_sides_of_the_choice_to_fuse():
    least = 2 * _thresholds.TERMS_AN_SM // _thresholds.HIDDEN_WIDTH
    assert [_thresholds.least_eager_edges(width, None)[0] for width in (15, 16, 256)] == [None, least, least // 2]


def test_a_graph_is_fused_from_exactly_the_least_number_of_edges(monkeypatch):
    monkeypatch.setattr(messages, "least_eager_edges", lambda *_: (30, "it is small"))
    x, edges = graph()
    assert [fused_calls(pyg.SimpleConv(), x, edges[:, :count]) for count in (29, 30)] == [0, 1]


def test_the_library_may_be_imported_inside_the_context():
    script = """
        import importlib.util, sys, torch, flag_gems
        flag_gems.enable()
        assert importlib.util.find_spec("torch_geometric")
        assert not {"torch_geometric", "torch._dynamo"} & set(sys.modules)
        from torch_geometric.nn import SimpleConv
        flag_gems.fused._thresholds.INTERPRETED = True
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
