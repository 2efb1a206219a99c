"""What the pass of torch.compile fuses, and when it is in force."""

import functools

import pytest
import torch
import torch._inductor.compile_fx
from functorch.compile import make_boxed_func
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.utils.checkpoint import checkpoint

import flag_gems
from flag_gems.fused import _thresholds, graph_attention
from flag_gems.fused._compile import rewriting
from flag_gems.modules import BlockSparseLinear
from flag_gems.runtime.device import Hardware

from ..accuracy_utils import DEVICE, data, determinism, indices
from .graphs import written_out

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

NODES, EDGES = 7, 41


@pytest.fixture(autouse=True)
def _fresh_compiler(any_size_is_fused, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    with torch._inductor.config.patch(compile_threads=1):  # a pool's threads would keep our entries in the dispatcher
        yield


@pytest.fixture
def graphs(monkeypatch):
    """The forward and backward graphs that Inductor is given. They are interpreted, which saves seconds each."""
    seen, module = [], torch._inductor.compile_fx

    def interpreted(graph, *_, **__):
        seen.append(graph.graph)
        return make_boxed_func(graph.forward)

    monkeypatch.setattr(module, "compile_fx", functools.partial(module.compile_fx, inner_compile=interpreted))
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield seen


def count(graphs, name):
    return sum(name in str(node.target) for graph in graphs for node in graph.nodes if node.op == "call_function")


def widest_by_edge(graphs):
    """The most elements that any tensor has for each edge."""
    values = [node.meta.get("val") for graph in graphs for node in graph.nodes]
    return max(v.numel() // EDGES for v in values if torch.is_tensor(v) and v.dim() and v.shape[0] == EDGES)


def arguments(heads=1, dtype=torch.float32, nodes=NODES, edges=EDGES):
    return data((nodes, heads, 8), dtype), data((edges, heads), dtype, limit=2), indices(nodes, (2, edges))


def results(function, x, weight, edges):
    leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
    out = function(*leaves, edges)
    grad = (torch.arange(out.numel(), device=DEVICE) % 5 - 2).view(out.shape).to(out.dtype)
    return out, torch.autograd.grad(out, leaves, grad, allow_unused=True)


def assert_as_eager(function, given, compiled=None, **options):
    with flag_gems.use_gems(include=["scatter_reduce"]):  # PyTorch's own gives an excluded zero a share if it ties
        expected = results(function, *given)
    with flag_gems.use_gems() as gems:
        found = results(compiled or torch.compile(function, fullgraph=True, **options), *given)
    torch.testing.assert_close(found, expected)
    return gems.report().get("gather_reduce", {"gems": 0})["gems"]


def layer(x, weight, edges, reduce="sum"):
    return written_out(x, edges[0], edges[1], x.shape[0], weight, reduce)


def wide(index, like):
    return index.view(-1, 1, 1).expand(-1, *like.shape[1:])


FUSED = {
    "scatter_add": lambda x, w, e: torch.zeros_like(x).scatter_add_(0, wide(e[1], x), w[..., None] * x[e[0]]),
    "index_add": lambda x, w, e: torch.zeros_like(x).index_add(0, e[1], x.index_select(0, e[0]) * w[..., None]),
    "into features": lambda x, w, e: x.index_put((e[1],), x[e[0]], accumulate=True),
    "gather": lambda x, w, e: x.new_zeros(9, 2, 8).index_add(0, e[1], x.gather(0, wide(e[0], x)) * w[:, :1, None]),
    "two weights": lambda x, w, e: x.index_add(0, e[1], x[e[0]] * w[..., None].detach() * w[:, :1, None].detach()),
    "negative indices": lambda x, w, e: x.index_put((e[1] - NODES,), x[e[0] - 3] * w[..., None], accumulate=True),
    "int32": lambda x, w, e: x.index_add(0, e[1].int(), x[e[0].int()]),
    "sum": layer,
    "amax": functools.partial(layer, reduce="amax"),
    "amin without weights": lambda x, w, e: layer(x, None, e, "amin"),
}


@pytest.mark.parametrize("name", FUSED)
def test_no_term_is_written_out(name, graphs):
    assert assert_as_eager(FUSED[name], arguments(heads=2)) >= 2
    assert widest_by_edge(graphs) <= 2


PARTLY = {
    "a mean": functools.partial(layer, reduce="mean"),
    "a function of the rows": lambda x, w, e: x.index_add(0, e[1], x[e[0]].sin()),
    "both ends": lambda x, w, e: x.index_add(0, e[1], x[e[0]] * x[e[1]]),
    "a weight for each feature": lambda x, w, e: x.index_add(0, e[1], x[e[0]] * x[:1]),
    "a scalar": lambda x, w, e: x.index_add(0, e[1], x[e[0]] * 3),
    "alpha": lambda x, w, e: x.index_add(0, e[1], x[e[0]], alpha=2),
    "terms that are used twice": lambda x, w, e: x.index_add(0, e[1], (rows := x[e[0]])) + rows[:NODES],
    "an extreme with the old values": lambda x, w, e: x.scatter_reduce(0, wide(e[1], x), x[e[0]], "amax"),
    "a sum without them": lambda x, w, e: x.scatter_reduce(0, wide(e[1] % 3, x), x[e[0]], "sum", include_self=False),
    "another dim": lambda x, w, e: x.index_add(2, e[1], x.index_select(2, e[0])),
    "an index for each element": lambda x, w, e: x.scatter_add(0, wide(e[1], x).roll(1, 0) * 1 % 5, x[e[0]]),
    "part of each row": lambda x, w, e: x.scatter_add(0, wide(e[1], x)[..., :3], x.detach()[e[0]]),
    "an index along the features": lambda x, w, e: x.scatter_add(0, e[1, :8].expand(8, 2, 8), x[e[0, :8]]),
    "a transposed result": lambda x, w, e: x.mT.contiguous().mT.index_put((e[1],), x[e[0]], accumulate=True),
    "a write": lambda x, w, e: x.index_put((torch.arange(3, device=DEVICE),), x[e[0, :3]]),
    "ties of other indices": lambda x, w, e: x.index_add(0, e[1], x[e[0]] * (x[e[1]] == x[e[0].flip(0)])),
    "a mask": lambda x, w, e: x.index_add(0, e[1], x[e[0]] * (w[..., None] > 0)),
}


@pytest.mark.parametrize("name", PARTLY)
def test_look_alikes_keep_their_results(name, graphs):
    assert_as_eager(PARTLY[name], arguments(heads=2))


TABLE_READS = {
    "embedding": lambda table, index: torch.nn.functional.embedding(index, table),
    "with padding": lambda table, index: torch.nn.functional.embedding(index, table, padding_idx=1),
    "as T5 reads it": lambda table, index: torch.nn.functional.embedding(index, table).permute(2, 0, 1).contiguous(),
    "as Swin reads it": lambda table, index: table[index.view(-1)].view(*index.shape, -1).permute(2, 0, 1).contiguous(),
    "from the end": lambda table, index: table[index.int() - 2],
    "index_select": lambda table, index: table.index_select(0, index.flatten()),
}


@pytest.mark.parametrize("name", TABLE_READS)
@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, False), (torch.bfloat16, True)], ids=str)
def test_the_gradient_of_a_small_table_is_ours(name, dtype, dynamic, graphs, monkeypatch):
    monkeypatch.setattr(rewriting, "crowding_repays", lambda picks, rows, width, _: (picks, rows, width) == (60, 4, 3))
    given = data((4, 3), dtype, limit=2), data((1,)), indices(4, (6, 10))
    assert_as_eager(lambda table, _, index: TABLE_READS[name](table, index), given, dynamic=dynamic)
    assert (count(graphs, "_summed_rows"), count(graphs, "index_put")) == (1, 0)


@pytest.mark.parametrize(
    ("name", "is_taken"), [("as T5 reads it", True), ("as Swin reads it", True), ("embedding", False)]
)
def test_a_transposed_gradient_crowds_a_table_sooner(name, is_taken, graphs, monkeypatch):
    monkeypatch.setattr(_thresholds, "LONG_QUEUE", 30)
    monkeypatch.setattr(_thresholds, "LEAST_REQUESTS", 1)
    given = data((4, 3)), data((1,)), indices(4, (6, 10))
    assert_as_eager(lambda table, _, index: TABLE_READS[name](table, index), given)
    assert count(graphs, "_summed_rows") == is_taken


def test_which_tables_are_crowded():
    assert _thresholds.crowding_repays(512 * 512, 32, 12, True)  # T5's position bias
    assert not _thresholds.crowding_repays(256 * 256, 32, 12, True)
    assert _thresholds.crowding_repays(1024 * 1024, 63 * 63, 16, True)  # Swin's, with windows of 32x32
    assert not _thresholds.crowding_repays(2**15, 256, 64, True)  # whose atomics spread over many sectors
    assert not _thresholds.crowding_repays(49 * 49, 169, 24, True)  # and with small ones
    assert not _thresholds.crowding_repays(2**20, 32, 768, False)
    assert not _thresholds.crowding_repays(2**20, 32, 12, False)
    assert _thresholds.crowding_repays(2**21, 32, 12, False)
    with determinism(True):
        assert not _thresholds.crowding_repays(2**21, 32, 12, False)


def test_dot_products_alone_stay_with_inductor(graphs):
    with flag_gems.use_gems():
        torch.compile(lambda x, w, e: (x[e[0]] * x[e[1]]).sum(-1))(*arguments())
    assert len(graphs) == 1
    assert not count(graphs, "flag_gems")


def test_a_failure_of_the_pass_is_only_a_warning(graphs, monkeypatch):
    monkeypatch.setattr(rewriting, "_reduce", None)
    with pytest.warns(UserWarning, match="leaves aten.* to Inductor"):
        assert assert_as_eager(FUSED["into features"], arguments()) == 0


def test_a_checkpointed_layer(graphs):
    def function(*given):
        return checkpoint(lambda *inner: layer(*inner).square(), *given, use_reentrant=False)

    assert assert_as_eager(function, arguments(heads=2)) == 4
    assert widest_by_edge(graphs) <= 2


def test_layers_share_their_sorts(graphs):
    assert assert_as_eager(lambda x, w, e: layer(layer(x, w, e), w, e), arguments()) == 6
    assert count(graphs, "_sorted_edges") == 2


def test_mixed_dtypes(graphs):
    x, weight, edges = arguments()
    assert assert_as_eager(layer, (x.bfloat16(), weight, edges)) == 3
    assert widest_by_edge(graphs) == 1


def test_other_sums_are_ours_only_in_deterministic_mode(graphs):
    def function(x, w, e):
        return x.detach().index_add(0, e[1], w[..., None].sin().expand(-1, -1, 8))

    for on in False, True:
        with determinism(on):
            assert assert_as_eager(function, arguments()) == on


def test_dynamic_shapes_compile_once(graphs):
    compiled = torch.compile(layer, dynamic=True, fullgraph=True)
    for nodes, edges in (7, 41), (12, 50):
        assert assert_as_eager(layer, arguments(3, nodes=nodes, edges=edges), compiled) == 3
    assert len(graphs) == 2


def test_each_state_has_its_own_code(graphs):
    compiled, given = torch.compile(layer), arguments()
    for _ in range(2):
        compiled(*given)
        with flag_gems.use_gems():
            compiled(*given)
        with flag_gems.use_gems(exclude=["torch_compile"]) as gems:
            compiled(*given)
        assert "gather_reduce" not in gems.report()
    assert [count([graph], "_reduced_edges") for graph in graphs] == [0, 1]


def test_a_backward_may_run_after_the_context(graphs):
    x, weight, edges = arguments()
    with flag_gems.use_gems():
        out = torch.compile(layer)(x.requires_grad_(), weight, edges)
    torch.testing.assert_close(*[torch.autograd.grad(y.sum(), x) for y in (out, layer(x, weight, edges))])
    assert count(graphs, "_reduced_edges") == 2


def test_other_backends_are_left_alone():
    assert assert_as_eager(layer, arguments(), backend="aot_eager") == 0


def test_the_backend_needs_no_context(graphs):
    given = arguments()
    compiled = torch.compile(layer, backend="flag_gems", options={"pattern_matcher": False})
    torch.testing.assert_close(results(compiled, *given), results(layer, *given))
    assert count(graphs, "_reduced_edges") == 2


class Users(CustomGraphPass):
    runs = 0

    def __call__(self, graph):
        Users.runs += 1

    def uuid(self):
        return "users"


@pytest.mark.parametrize("way", ["config", "options"])
@pytest.mark.parametrize("own", [Users(), lambda graph: Users()(graph)], ids=["with a uuid", "a function"])
def test_a_users_pass_still_runs(way, own, graphs):
    Users.runs, setting = 0, {"joint_custom_post_pass": own}
    with torch._inductor.config.patch(setting if way == "config" else {}):
        assert assert_as_eager(layer, arguments(), options=setting if way == "options" else None) == 3
    assert Users.runs == 1


def test_inductor_builds_it_and_its_caches_keep_the_states_apart():
    given = arguments(heads=2)
    for hits in 0, 1:
        counters.clear()
        torch.compiler.reset()
        assert assert_as_eager(layer, given, dynamic=True) == 3
        assert counters["aot_autograd"]["autograd_cache_hit"] == hits
    with flag_gems.use_gems(exclude=["torch_compile"]) as gems:
        torch.compile(layer, dynamic=True, fullgraph=True)(
            given[0].requires_grad_(), given[1].requires_grad_(), given[2]
        )
    assert "gather_reduce" not in gems.report()


@pytest.mark.gpu
def test_cuda_graphs():
    compiled = torch.compile(layer, mode="reduce-overhead")
    counters.clear()
    calls = [assert_as_eager(layer, arguments(edges=30_000), compiled) for _ in range(4)]
    assert calls[0] == 3
    assert calls[-1] == counters["inductor"]["cudagraph_skips"] == 0  # a replay runs no Python


def reasons_of(function, *given):
    with flag_gems.use_gems(strict=True) as gems:
        for _ in range(2):
            function(*given)
    row = gems.report()["torch_compile"]
    assert row["gems"] + row["native"] == 2
    return list(row["reasons"])


def test_of_our_own_operators_only_the_fused_ones_count_as_fusing():
    pruned, x = BlockSparseLinear(16, 16, 16, device=DEVICE), data((NODES, 16))
    edges = indices(NODES, (2, EDGES))
    (reason,) = reasons_of(torch.compile(pruned, fullgraph=True), x)
    assert rewriting.NO_SUM in reason
    assert not reasons_of(torch.compile(graph_attention, fullgraph=True), *[x[:, None]] * 3, *edges)


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (layer, None),
        (lambda x, w, e: x.sin(), "it has no sum"),
        (lambda x, w, e: x.index_add(0, e[1], x[e[0]].sin()), "what it sums is not"),
        (lambda x, w, e: x.index_add(0, (kept := e[1][e[0] > 1]), x[kept]), "depends on data"),
    ],
)
@pytest.mark.parametrize("backend", ["inductor", "flag_gems"])
def test_the_report_says_why_nothing_was_fused(function, why, backend, graphs):
    reasons = reasons_of(torch.compile(function, fullgraph=True, backend=backend), *arguments())
    assert [why in reason for reason in reasons] == [True] * bool(why)


def test_the_reason_comes_back_with_a_cached_graph(monkeypatch):
    monkeypatch.setattr(_thresholds, "INTERPRETED", False)
    for hits in 0, 1:
        counters.clear()
        torch.compiler.reset()
        (reason,) = reasons_of(torch.compile(layer), *arguments())
        assert "rows of width 8. Nothing needs changing" in reason
        assert counters["aot_autograd"]["autograd_cache_hit"] == hits


def test_both_sides_of_the_choice_to_fuse(monkeypatch):
    def pays(*sizes):
        return not _thresholds.why_compiled_fusing_loses(*sizes, 4, None)

    monkeypatch.setattr(_thresholds, "INTERPRETED", False)
    monkeypatch.setattr(_thresholds, "hardware", lambda _: Hardware(2, 8 * 65 * 50, 0))
    least = 2 * _thresholds.TERMS_AN_SM // 64
    for unfused, fused in [
        ((least + 98, 99, 64), (least + 99, 99, 64)),
        ((2 * least + 49, 50, 64), (2 * least + 50, 50, 64)),
        ((10**6, 99, 60), (10**6, 99, 64)),
        ((10**6, 50, 65), (10**6, 51, 65)),
    ]:
        assert [pays(*sizes) for sizes in (unfused, fused)] == [False, True]
    with determinism(True):
        assert [pays(_thresholds.LEAST_DETERMINISTIC_TERMS - k, 9, 1) for k in (1, 0)] == [False, True]


def test_calls_by_name_trace_without_a_break():
    def function(x, w, e):
        rows = flag_gems.index_select(x, 0, e[0]) * flag_gems.ops.gather(w, dim=0, index=e[:1].t())[..., None]
        out = flag_gems.index_add(x, 0, e[1], rows, alpha=2)
        return flag_gems.scatter_add_(x=out, dim=0, index=wide(e[1], x), src=flag_gems.index(x, [e[0]]))

    given = arguments()
    torch.testing.assert_close(
        results(torch.compile(function, backend="aot_eager", fullgraph=True), *given), results(function, *given)
    )


@pytest.mark.parametrize("inside", ["forward", "backward"])
def test_a_compiled_layer_in_a_checkpoint_across_the_contexts_edge(inside, graphs):
    def layer(x, weight, edges):
        return torch.zeros_like(x).index_add(0, edges[1], x[edges[0]] * weight[..., None])

    (x, weight, edges), compiled = arguments(), torch.compile(layer, fullgraph=True)
    leaves = x.requires_grad_(), weight.requires_grad_()
    with flag_gems.use_gems(exclude=[] if inside == "forward" else ["torch_compile"]):
        loss = checkpoint(compiled, x, weight, edges, use_reentrant=False).square().sum()
    with flag_gems.use_gems(exclude=[] if inside == "backward" else ["torch_compile"]):
        found = torch.autograd.grad(loss, leaves)
    torch.testing.assert_close(found, torch.autograd.grad(layer(x, weight, edges).square().sum(), leaves))
    assert bool(count(graphs, "reduced_edges")) == (inside == "forward")
