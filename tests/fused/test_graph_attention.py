"""`graph_attention` against its formula in float64."""

import functools

import pytest
import torch

import flag_gems
from flag_gems.fused import graph_attention
from flag_gems.kernels.segments import pieces
from flag_gems.ops.graph import attention
from flag_gems.runtime import tracing

from ..accuracy_utils import DEVICE, gems_assert_equal, indices, run_python
from .attention import SCORES, arguments, assert_as_in_float64, with_gradients, written_out

every_score = pytest.mark.parametrize("score", SCORES)


def check(given):
    with flag_gems.use_gems(include=["graph_attention"], strict=True) as gems:
        found = assert_as_in_float64(graph_attention, written_out, given)
    assert gems.report()["graph_attention"]["gems"] == 2
    return found


@pytest.fixture
def short_pieces(replan):
    replan.setattr(pieces, "FEWEST_STEPS", 4)
    replan.setattr(pieces, "MOST_STEPS", 4)
    replan.setattr(pieces, "MOST_MERGED_CHUNKS", 4)


@pytest.mark.sanitize
@every_score
@pytest.mark.parametrize("has_edge", [False, True])
def test_scores(score, has_edge):
    out, *_ = check(arguments(score, has_edge=has_edge))
    assert out.is_contiguous()
    assert not out[-2:].any()


@every_score
@pytest.mark.parametrize(("heads", "channels", "width"), [(1, 1, 1), (2, 1, 9), (2, 9, 1), (3, 8, 5), (1, 300, 300)])
def test_heads_and_widths(score, heads, channels, width):
    check(arguments(score, heads, channels, width, edges=9, nodes=(3, 4), dtype=torch.float32))


@every_score
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_data_is_rounded_once(score, dtype):
    assert check(arguments(score, channels=8, has_edge=True, dtype=dtype))[0].dtype == dtype


def test_dtypes_promote():
    given = arguments("gatv2", channels=8, dtype=torch.bfloat16)
    assert check(given | {"att": given["att"].float()[None]})[0].dtype == torch.float32


@pytest.mark.parametrize("score", ["dot", "gatv2"])
def test_the_key_may_be_the_value_and_the_query(score):
    given = arguments(score, has_edge=True, nodes=(6, 6))
    check(given | {"value": given["key"], "query": given["key"]})


@pytest.mark.sanitize
@every_score
@pytest.mark.usefixtures("short_pieces")
def test_hubs_are_cut_into_pieces(score, launches):
    given = arguments(score, has_edge=True, edges=60)
    given["src"][::2], given["dst"][10:45] = 3, 2
    check(given | {"dropout": 0.3})
    walks = [call for call in launches if call.variant.kernel.__name__ == "gems_graph_attention_kernel"]
    assert len(walks) == 6


@every_score
def test_strided_arguments_and_short_indices(score):
    given = arguments(score, channels=4, has_edge=True, dtype=torch.float32)
    strided = {name: torch.stack([item] * 2, -1)[..., 1] for name, item in given.items() if name != "score"}
    shifted = torch.cat([given["value"].new_zeros(1), given["value"].flatten()])[1:].view_as(given["value"])
    check(given | strided | {"src": given["src"].int(), "value": shifted})


@pytest.mark.usefixtures("short_pieces")
@pytest.mark.parametrize("by_kernels", [True, False])
def test_scores_of_minus_infinity_get_no_weight(by_kernels):
    given = arguments("gat", has_edge=True, edges=40)
    given["edge"][::3], given["edge"][given["dst"] == 1] = -torch.inf, -torch.inf
    with flag_gems.use_gems(exclude=[] if by_kernels else ["graph_attention"]):
        out, *_ = assert_as_in_float64(graph_attention, written_out, given)
    assert not out[1].any()


@pytest.mark.parametrize("score", ["dot", "gatv2"])
def test_an_infinite_key_masks_its_node(score):
    given = arguments(score)
    given |= {"query": given["query"].abs()} | ({"att": given["att"].abs()} if "att" in given else {})
    kept = given["src"] != 0
    expected = with_gradients(written_out, given | {"src": given["src"][kept], "dst": given["dst"][kept]})
    given["key"][0] = -torch.inf
    torch.testing.assert_close(with_gradients(graph_attention, given), expected)


def test_large_scores_do_not_overflow_and_nan_stays_with_its_node():
    given = arguments("gat", has_edge=True, dtype=torch.float32)
    check(given | {"edge": given["edge"].round() * 1e30})
    given["edge"][0, 1] = torch.nan
    assert graph_attention(**given).isnan().any(-1).nonzero().tolist() == [[given["dst"][0].item(), 1]]


@every_score
@pytest.mark.parametrize("sizes", [{"edges": 0}, {"edges": 0, "nodes": (0, 0)}, {"width": 0}])
def test_nothing_to_attend_to(score, sizes):
    assert not any(tensor.any() for tensor in check(arguments(score, **sizes)))


@pytest.mark.parametrize("probability", [0.3, 1.0])
def test_dropout_draws_what_it_would_on_the_weights(probability):
    check(arguments("dot", has_edge=True) | {"dropout": probability})


def test_dropout_scales_16_bit_weights_exactly():
    given = arguments("gat", edges=6, dtype=torch.bfloat16) | {"dst": torch.arange(6, device=DEVICE)}
    out = graph_attention(**given | {"value": torch.ones(6, 2, 3, device=DEVICE)}, dropout=0.3)
    assert out.max().item() == pytest.approx(1 / 0.7, rel=1e-6)


@every_score
def test_second_derivatives(score):
    def penalty(function, **given):
        leaves = [item for item in given.values() if torch.is_tensor(item) and item.requires_grad]
        firsts = torch.autograd.grad(function(**given).square().sum(), leaves, create_graph=True)
        return torch.cat([first.flatten() for first in firsts])

    ours, theirs = functools.partial(penalty, graph_attention), functools.partial(penalty, written_out)
    assert_as_in_float64(ours, theirs, arguments(score, has_edge=True) | {"dropout": 0.2})


@every_score
def test_without_kernels(score, launches):
    given = arguments(score, has_edge=True) | {"dropout": 0.2}
    with flag_gems.use_gems(include=["take"]), pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLAG_GEMS_DISABLE", "1")
        assert_as_in_float64(graph_attention, written_out, given)
    assert not launches


def test_a_head_that_is_too_wide_goes_to_pytorch(replan):
    replan.setattr(attention, "MOST_COLUMNS", 2)
    with flag_gems.use_gems(include=["graph_attention"]) as gems:
        assert_as_in_float64(graph_attention, written_out, arguments("gatv2"))
    assert gems.report()["graph_attention"]["reasons"] == {"heads of over 2 channels": 2}


@pytest.mark.usefixtures("short_pieces")
def test_64_bit_offsets(launches, replan):
    replan.setattr(tracing, "INT32_LIMIT", 0)
    check(arguments("gatv2", has_edge=True))
    assert all(call.variant.wide for call in launches)


def test_the_result_may_be_edited_in_place():
    def edited(function, **given):
        return function(**given).relu_()

    ours, theirs = functools.partial(edited, graph_attention), functools.partial(edited, written_out)
    assert_as_in_float64(ours, theirs, arguments("dot"))


@every_score
def test_one_graph_serves_every_size(score):
    torch.compiler.reset()
    compiled = torch.compile(graph_attention, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_as_in_float64(compiled, written_out, arguments(score, has_edge=True))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_as_in_float64(compiled, written_out, arguments(score, has_edge=True, edges=21, nodes=(5, 9)))


def test_transforms():
    given = arguments("gatv2")
    key = given.pop("key")
    for transform in torch.func.jacrev, torch.func.jacfwd:
        found = [transform(lambda key, f=f: f(key=key, **given))(key) for f in (graph_attention, written_out)]
        torch.testing.assert_close(*found)


BAD_CALLS = {
    "score must be one of": (RuntimeError, lambda given: {"score": "additive"}),
    "att must be given": (RuntimeError, lambda given: {"att": None}),
    "att must be like": (RuntimeError, lambda given: {"att": given["att"][0]}),
    "query and key must": (RuntimeError, lambda given: {"query": given["query"][:, :1]}),
    "value must be": (RuntimeError, lambda given: {"value": given["value"][1:]}),
    "edge must have": (RuntimeError, lambda given: {"edge": given["edge"][1:]}),
    "equally wide": (RuntimeError, lambda given: {"score": "dot", "att": None, "value": given["value"][..., 1:]}),
    "floating-point data": (RuntimeError, lambda given: {"key": given["key"].long()}),
    "equally long": (RuntimeError, lambda given: {"dst": given["dst"][1:]}),
    "must be vectors": (IndexError, lambda given: {"dst": given["dst"][None]}),
    "dtype int32/int64": (RuntimeError, lambda given: {"src": given["src"].float()}),
    "between 0 and 1": (ValueError, lambda given: {"dropout": 1.5}),
    "out of bounds": (RuntimeError, lambda given: {"query": given["query"][:0]}),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_calls(message):
    given, (kind, change) = arguments("gatv2", has_edge=True), BAD_CALLS[message]
    with pytest.raises(kind, match=message):
        graph_attention(**given | change(given))


@pytest.mark.skipif(DEVICE != "cpu", reason="a device-side assert ends the process")
@pytest.mark.parametrize(("side", "bad"), [("src", 6), ("src", -1), ("dst", 8), ("dst", -1)])
@pytest.mark.usefixtures("in_python")
def test_an_index_out_of_range_raises_in_the_interpreter(side, bad):
    given = arguments("dot")
    given[side][3] = bad
    with pytest.raises(IndexError, match="out of bounds"):
        graph_attention(**given)


@pytest.mark.gpu
def test_an_index_out_of_range_is_a_device_side_assert():
    script = """
        import torch, flag_gems
        x, index = torch.ones(3, 2, 4, device="cuda"), torch.tensor([0, 1], device="cuda")
        flag_gems.fused.graph_attention(x, x, x, index + 2, index).cpu()
    """
    done = run_python(script=script, check=False)
    assert "graph_attention: index out of bounds" in done.stdout + done.stderr


@pytest.mark.gpu
@every_score
@pytest.mark.parametrize(("heads", "channels"), [(4, 32), (3, 47), (1, 2048)])
def test_a_large_skewed_graph_repeats_without_a_wait_or_a_row_for_each_edge(score, heads, channels):
    edges = 2**24 // (heads * channels)
    given = arguments(score, heads, channels, edges=edges, nodes=(40, 50), dtype=torch.float32)
    given |= {"dst": indices(48, (edges,)) ** 2 // 48 * (indices(3, (edges,)) > 0)}
    first = check(given)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = with_gradients(graph_attention, given)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before < 2**24
    list(map(gems_assert_equal, first, second))


@pytest.mark.gpu
def test_a_cuda_graph():
    given, graph = arguments("dot", edges=300), torch.cuda.CUDAGraph()
    graph_attention(**given)
    with torch.cuda.graph(graph):
        out = graph_attention(**given)
    given["dst"].fill_(1)
    graph.replay()
    torch.testing.assert_close(out, written_out(**given))
