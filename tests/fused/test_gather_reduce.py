"""Results, gradients and errors of `fused.gather_reduce`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import flag_gems
from flag_gems.fused import gather_reduce
from flag_gems.kernels.scatter import segmented_reduce
from flag_gems.kernels.sort import choice, rank_sort
from flag_gems.ops.graph import edges
from flag_gems.runtime import tracing

from ..accuracy_utils import ALL_FLOAT_DTYPES, DEVICE, data, gems_assert_equal, indices, run_python
from ..conftest import forget_plans
from .graphs import REDUCTIONS, assert_as_written_out, graph, reference, with_gradients, written_out

every_reduction = pytest.mark.parametrize("reduce", REDUCTIONS)


def strictly(*arguments):
    """Forward and backward, each on our kernels."""
    with flag_gems.use_gems(strict=True, include=["take"]) as gems:
        found = assert_as_written_out(gather_reduce, *arguments)
    assert gems.report()["gather_reduce"]["gems"] >= len(found)
    return found


SHAPES = {  # the features, and the heads of the weight
    "vector": ((), ()),
    "no weight": ((8,), None),
    "odd": ((5,), ()),
    "heads": ((3, 8), (3,)),
    "heads narrower than a vector": ((4, 2), (4,)),
    "a weight for all heads": ((2, 3), ()),
    "a weight that broadcasts": ((2, 4), (2, 1)),
    "a weight for each column": ((4,), (4,)),
    "several strips": ((3, 100), (3,)),
}


@every_reduction
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.sanitize
def test_shapes(shape, reduce):
    out, *_ = strictly(*graph(*SHAPES[shape]), reduce)
    assert out.is_contiguous()


@every_reduction
@pytest.mark.parametrize("dtype", ALL_FLOAT_DTYPES)
@pytest.mark.usefixtures("either_executor")
def test_dtypes(dtype, reduce):
    x, src, dst, size, weight = graph((2, 8), (2,), dtype)
    assert all(found.dtype == dtype for found in strictly(x, src.int(), dst, size, weight, reduce))


@pytest.mark.parametrize("reduce", ["sum", "amax"])
@pytest.mark.parametrize("view", [lambda x: x[..., 1:], lambda x: x[1:], lambda x: x[::2], lambda x: x.mT])
@pytest.mark.sanitize
def test_strided_arguments(view, reduce):
    x, pairs = view(data((14, 5, 5))), indices(7, (40, 2), torch.int32)
    strictly(x, *pairs.t(), 9, data((5, 40)).t(), reduce)


@settings(max_examples=15)
@given(st.data(), st.lists(st.integers(1, 9), max_size=3), st.sampled_from(REDUCTIONS))
def test_random_graphs(drawn, features, reduce):
    heads = drawn.draw(st.sampled_from([None, *[features[:k] for k in range(len(features) + 1)]]))
    counts = [drawn.draw(st.integers(least, 60)) for least in (1, 1, 3)]
    x, *rest = graph(features, heads, torch.float64, *counts)
    order = drawn.draw(st.permutations(range(x.dim())))
    stored = x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.dim())])
    strictly(stored, *rest, reduce)


@pytest.mark.sanitize
def test_a_lone_edge_has_a_weight_for_each_head():
    x, src, dst, size, _ = graph((4, 2), edges=1)
    strictly(x + 4, src, dst, size, torch.arange(4.0, device=DEVICE)[None])


def test_new_lengths_need_no_new_kernels_and_few_plans(launches):
    for count in range(40, 60):
        gather_reduce(*graph((2, 4), (2,), nodes=count // 2, edges=count, size=count // 3))
    assert len({call.variant for call in launches}) == len(set(launches.kernels))
    assert forget_plans() <= 4


@pytest.mark.parametrize("reduce", ["sum", "amin"])
@pytest.mark.sanitize
def test_rows_that_start_off_a_vector(reduce):
    _, *rest = graph((8,))
    strictly(data((7 * 8 + 1,))[1:].view(7, 8), *rest, reduce)


@every_reduction
@pytest.mark.parametrize(("features", "count", "nodes"), [((4,), 0, 7), ((4,), 0, 0), ((0,), 5, 7), ((2, 0), 5, 7)])
def test_nothing_to_reduce(features, count, nodes, reduce):
    src = indices(7, (count,))
    out, *_ = strictly(data((nodes, *features)), src, src, 9, data((count,)), reduce)
    assert out.shape == (9, *features)


@every_reduction
@pytest.mark.sanitize
def test_a_node_whose_edges_span_chunks(reduce, launches, replan):
    replan.setattr(segmented_reduce, "FINAL_STEPS", 1)
    x, src, dst, size, weight = graph((2, 64), (2,), edges=300)
    strictly(x, src, dst.where(dst > 5, 3), size, weight, reduce)
    assert launches.kernels[2:4] == ["gems_segmented_reduce_kernel"] * 2


@pytest.mark.parametrize("sort", ["merge", "radix", "two passes", "torch"])
@pytest.mark.usefixtures("with_smem")
@pytest.mark.sanitize
def test_every_sort(sort, launches, replan):
    replan.setattr(rank_sort, "ONE_BLOCK", 0)
    replan.setattr(choice, "most_rows_by_rank", lambda _: 9999 if sort == "merge" else 0)
    replan.setattr(choice, "SMEM_BYTES", 2**30 if sort == "torch" else 1)
    strictly(*graph((2,), edges=1100, size=600 if sort == "two passes" else 9))
    assert ("gems_rank_sort_merge_kernel" in launches.kernels) == (sort == "merge")
    assert ("gems_radix_move_kernel" in launches.kernels) == (sort in ("radix", "two passes"))


def test_64_bit_offsets(launches, replan):
    replan.setattr(tracing, "INT32_LIMIT", 0)
    strictly(*graph((2, 4), (2,)), "amax")
    assert all(call.variant.wide for call in launches)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_sums_do_not_stall_nor_means_overflow(dtype):
    x, zeros = torch.full((1, 1), 64, dtype=dtype, device=DEVICE), indices(1, (3072,))
    assert gather_reduce(x / 64, zeros, zeros, 1).item() == 3072
    assert gather_reduce(x, zeros, zeros, 1, reduce="mean").item() == 64


@pytest.mark.parametrize(("reduce", "other"), [("amax", -9.0), ("amin", 9.0)])
@pytest.mark.parametrize("by_func", [False, True], ids=["autograd", "torch.func"])
def test_an_extreme_of_zero_keeps_its_whole_gradient(reduce, other, by_func):
    x = torch.tensor([0, other, 0, 0], device=DEVICE, requires_grad=True)
    src, dst = torch.arange(4, device=DEVICE), torch.tensor([0, 0, 2, 2], device=DEVICE)

    def total(x):
        return gather_reduce(x, src, dst, 3, reduce=reduce).sum()

    found = torch.func.grad(total)(x) if by_func else torch.autograd.grad(total(x), x)[0]
    assert found.tolist() == [1, 0, 0.5, 0.5]


def test_an_extreme_of_integers_under_vmap():
    x, *rest = graph(heads=None, dtype=torch.int64)
    found = torch.vmap(lambda own: gather_reduce(own, *rest, "amax"))(x[None])
    gems_assert_equal(found[0], written_out(x, *rest, "amax"))


def test_terms_that_round_to_the_extreme_tie_with_it():
    x, weight = (torch.tensor(v, dtype=torch.bfloat16, device=DEVICE) for v in ([17.0, 18.0], [17.0, 16.0]))
    arguments = x, torch.arange(2, device=DEVICE), indices(1, (2,)), 1, weight, "amax"
    found = with_gradients(gather_reduce, *arguments)
    assert found[1].all()
    torch.testing.assert_close(found, with_gradients(reference, *arguments), rtol=0, atol=0)


@every_reduction
def test_nan_and_infinity_spread_as_in_native(reduce):
    x, *rest = graph((4,), None)
    x[0, 0], x[1, 1], x[2, 2] = torch.nan, torch.inf, -torch.inf
    found, expected = (with_gradients(function, x, *rest, reduce) for function in (gather_reduce, reference))
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_a_wider_weight_promotes_the_result():
    x, src, dst, size, weight = graph(dtype=torch.bfloat16)
    found = strictly(x, src, dst, size, weight.float())
    assert [tensor.dtype for tensor in found] == [torch.float32, torch.bfloat16, torch.float32]


@every_reduction
def test_second_derivatives(reduce):
    _, src, dst, size, _ = graph(nodes=3, edges=6, size=4)
    inputs = [torch.randn(shape, dtype=torch.float64, device=DEVICE).requires_grad_() for shape in [(3, 2, 2), (6, 2)]]

    def derivatives(function):
        loss, found = function(inputs[0], src, dst, size, inputs[1], reduce).sin().sum(), []
        for _ in range(3):
            found += torch.autograd.grad(loss, inputs, create_graph=True)
            loss = sum(gradient.sin().sum() for gradient in found[-2:])
        return found

    torch.testing.assert_close(derivatives(gather_reduce), derivatives(reference))


def test_a_sum_keeps_no_features_for_a_frozen_weight():
    x, src, dst, size, weight = graph()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        gather_reduce(x.requires_grad_(), src, dst, size, weight).relu_()
    assert x.numel() not in saved
    assert weight.numel() in saved


@every_reduction
@pytest.mark.parametrize("cause", ["switched off", "too many edges"])
def test_without_kernels(cause, reduce, launches, replan):
    with flag_gems.use_gems(include=["take"]) as gems:
        if cause == "switched off":
            replan.setenv("FLAG_GEMS_DISABLE", "1")
        else:
            replan.setattr(edges, "INT32_LIMIT", 40)
        gather_reduce(*graph((2, 3), (2,), torch.bfloat16), reduce)
    assert gems.report().get("gather_reduce", {"gems": 0, "native": 0})["native"] == (cause != "switched off")
    assert not launches
    assert_as_written_out(gather_reduce, *graph((2, 3), (2,), torch.bfloat16), reduce)


def test_integers_go_to_native():
    arguments = graph(dtype=torch.int64)
    with flag_gems.use_gems() as gems:
        gems_assert_equal(gather_reduce(*arguments), written_out(*arguments))
    assert gems.report()["gather_reduce"] == {"gems": 0, "native": 1, "reasons": {"torch.int64 data": 1}}
    with flag_gems.use_gems(strict=True), pytest.raises(flag_gems.FallbackError, match=r"gather_reduce.*int64"):
        gather_reduce(*arguments)


def test_the_log_line(tmp_path):
    with flag_gems.use_gems(record=True, path=tmp_path / "log"):
        gather_reduce(*graph())
    assert (tmp_path / "log").read_text() == "[DEBUG] flag_gems.fused.gather_reduce: GEMS GATHER_REDUCE\n"


BAD_CALLS = {
    "reduce must be one of": lambda: {"reduce": "max"},
    "same device": lambda: {"src": indices(7, (40,)).to("meta")},
    "dense, real tensors .*complex": lambda: {"x": data((7, 6), torch.complex64)},
    "dense, real tensors .*sparse": lambda: {"x": data((7, 6)).to_sparse()},
    r"with a dimension.*shape \[\]": lambda: {"weight": data(())},
    "int32/int64": lambda: {"dst": data((40,))},
    "must be vectors": lambda: {"src": indices(7, (2, 40))},
    r"equally long, but have \[39\] and \[40\]": lambda: {"src": indices(7, (39,))},
    "must not be negative": lambda: {"size": -1},
    r"row for each edge.*\[41\] and \[7, 6\]": lambda: {"weight": data((41,))},
    r"leading feature sizes.*\[40, 5\]": lambda: {"weight": data((40, 5))},
    r"leading feature sizes.*\[40, 1, 1\]": lambda: {"weight": data((40, 1, 1))},
    "out of bounds .* size 0": lambda: {"size": 0},
    "every index is out of bounds": lambda: {"x": data((0, 6))},
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_calls(message):
    arguments = dict(zip(["x", "src", "dst", "size", "weight"], graph(), strict=True)) | BAD_CALLS[message]()
    with pytest.raises(IndexError if "vectors" in message else RuntimeError, match=f"gather_reduce.*{message}"):
        gather_reduce(**arguments)


@pytest.mark.skipif(DEVICE == "cuda", reason="an assert ends a GPU's context")
@pytest.mark.parametrize("bad", [-1, 7, 2**32])
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.usefixtures("in_python")
def test_an_index_out_of_range_raises_in_the_interpreter(side, bad):
    pairs = indices(7, (2, 40))
    pairs[side, 20] = bad
    with pytest.raises(IndexError, match="gather_reduce: index out of bounds"):
        gather_reduce(data((7, 6)), *pairs, 7)


@pytest.mark.gpu
@pytest.mark.parametrize("edges", ["i, i * 0", "i * 0, i"])
def test_an_index_out_of_range_is_a_device_side_assert(edges):
    script = f"""
        import torch, flag_gems
        x, i = torch.ones(4, 2, device="cuda"), torch.tensor([0, 2**32 + 2**28], device="cuda")
        flag_gems.fused.gather_reduce(x, {edges}, 4)
        torch.cuda.synchronize()
    """
    assert "gather_reduce: index out of bounds" in run_python(script=script, check=False).stderr


@pytest.mark.gpu
@every_reduction
def test_a_large_skewed_graph(reduce):
    nodes, count = 20_000, 1_000_000
    src, dst = indices(nodes, (count,)), (nodes ** torch.rand(count, device=DEVICE)).long() - 1
    strictly(data((nodes, 4, 8)), src, dst, nodes, data((count, 4)), reduce)

    arguments = torch.randn(nodes, 4, 64, device=DEVICE), src, dst, nodes, torch.randn(count, 4, device=DEVICE), reduce
    first = with_gradients(gather_reduce, *arguments)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = with_gradients(gather_reduce, *arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before < count * 256 * 4 / 4
    assert all(map(torch.equal, first, second))
