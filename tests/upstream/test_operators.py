"""The files of upstream/, against PyTorch on the samples that our own operators get."""

import importlib
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from flag_gems.runtime.compat import interpreter

from ..accuracy_utils import ALL_DTYPES, DEVICE, FLOAT_DTYPES, aten, data, gems_assert_equal, indices, run_python
from ..conftest import ALL_SAMPLES, ON_GPU
from ..ops.strategies import INDEX_DTYPES, relaid, shapes

pytestmark = pytest.mark.usefixtures("unmeasured")
interpreter.repair_kernels_of("upstream")

REDUCTIONS = "sum", "prod", "mean", "amax", "amin"


def file_of(name):
    return importlib.import_module(f"upstream.{name.replace('put_', 'put')}")


def offered(name):
    return getattr(file_of(name), name)


def assert_like_native(name, first, *rest, **keywords):
    """The reference is the CPU's, in float64 for floating-point data."""

    def exact(item):
        is_tensor = isinstance(item, torch.Tensor)
        return item.to("cpu", torch.float64 if item.is_floating_point() else None, copy=True) if is_tensor else item

    expected = getattr(aten, name)(exact(first), *map(exact, rest), **keywords)
    found = offered(name)(first, *rest, **keywords)
    if name == "_embedding_bag":
        found, expected = found[0], expected[0]
    assert found.dtype == first.dtype
    assert (found is first) == name.endswith("_")
    torch.testing.assert_close(found.cpu(), expected.to(first.dtype), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_pytorchs_samples(dtype):
    from ..ops.test_conformance import samples

    def rounded(sample):  # so that sums are exact in any order
        return [item.round() if isinstance(item, torch.Tensor) else item for item in (sample.input, *sample.args)]

    for name in ("scatter_add", "index_add", "put", *[f"scatter_reduce.{reduce}" for reduce in REDUCTIONS]):
        for sample in samples(name, dtype, None if ALL_SAMPLES else 8):
            assert_like_native(f"{name.partition('.')[0]}_", *rounded(sample), **sample.kwargs)
    for sample in samples("index_select", dtype):
        assert_like_native("index_select", *rounded(sample))
    for x, dim, index in map(rounded, samples("gather", dtype)):
        assert_like_native("gather_backward", data(index.shape, dtype), x, dim, index, False)
    for sample in samples("nn.functional.embedding", dtype):
        (rows, width), index, given = sample.input.shape, sample.args[0], sample.kwargs
        options = given.get("padding_idx", -1), given.get("scale_grad_by_freq", False)
        assert_like_native("embedding_dense_backward", data((*index.shape, width), dtype), index, rows, *options)


@settings(max_examples=60 if ALL_SAMPLES and not ON_GPU else 20)
@given(shapes(max_rank=6), st.sampled_from([*FLOAT_DTYPES, torch.int8]), INDEX_DTYPES, st.data())
def test_any_shapes_and_strides(shape, dtype, index_dtype, drawn):
    dim, length = drawn.draw(st.integers(0, len(shape) - 1)), drawn.draw(st.integers(1, 6))
    part = [length if axis == dim else drawn.draw(st.integers(1, size)) for axis, size in enumerate(shape)]
    index = drawn.draw(relaid(indices(shape[dim], part, index_dtype), may_expand=True))
    src, x = drawn.draw(relaid(data(part, dtype), may_expand=True)), drawn.draw(relaid(data(shape, dtype)))
    assert_like_native("gather_backward", src, x, dim, index, False)
    assert_like_native("scatter_add_", x, dim - len(shape), index, src)
    reduce, include_self = drawn.draw(st.sampled_from(REDUCTIONS)), drawn.draw(st.booleans())
    assert_like_native("scatter_reduce_", x.clamp_(-3, 3), dim, index, src.sign(), reduce, include_self=include_self)
    x.round_()  # after a mean, so that the next sums are exact again
    rows = drawn.draw(relaid(indices(shape[dim], (length,), index_dtype)))
    slices = drawn.draw(relaid(data((*shape[:dim], length, *shape[dim + 1 :]), dtype)))
    assert_like_native("index_add_", x, dim, rows, slices, alpha=2)
    assert_like_native("index_select", x, dim, rows)
    for name in ("put", "put_"):
        assert_like_native(name, x, indices(2 * x.numel(), part) - x.numel(), src, True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("rows", "terms"), [(9, 40), (700, 20)], ids=["dense", "sparse"])
@pytest.mark.parametrize("largest_slab", [0, 4096], ids=["a launch for each phase", "one launch"])
def test_every_way_through_the_phases(largest_slab, rows, terms, dtype, monkeypatch):
    for name in ("gather_backward", "scatter_add_", "scatter_reduce_"):
        monkeypatch.setattr(file_of(name), "SMALL_SLAB", largest_slab)
    x, index, src = data((rows, 5), dtype), indices(7, (terms, 4)), data((terms, 4), dtype, limit=1)
    assert_like_native("gather_backward", src, x, 0, index, False)
    assert_like_native("scatter_add_", x, 0, index, src)
    for reduce in ("mean", "amin"):
        assert_like_native("scatter_reduce_", x, 0, index, src, reduce, include_self=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("reduce", ["amax", "amin", "prod"])
def test_nan_infinity_and_both_signs(reduce, dtype):
    values = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 2, -2, 0.5, -0.5], dtype=dtype, device=DEVICE)
    x, first, second = torch.cartesian_prod(values, values, values).unbind(1)
    index, src = torch.arange(len(x), device=DEVICE).repeat(2), torch.cat([first, second])
    for include_self in (False, True):
        assert_like_native("scatter_reduce_", x.clone(), 0, index, src, reduce, include_self=include_self)


@pytest.mark.parametrize("accumulate", [False, True])
def test_put_in_windows(accumulate, monkeypatch):
    monkeypatch.setattr(file_of("put"), "WINDOW_BYTES", 500)
    assert_like_native("put", data((333,)), torch.randperm(333, device=DEVICE) - 100, data((333,)), accumulate)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(("width", "mode"), [(1, 0), (300, 0), (24, 1), (7, 2)])
def test_bags(width, mode, dtype):
    weight, ids = data((9, width), dtype), indices(9, (23,), torch.int32)
    offsets = torch.tensor([0, 0, 1, 3, 3, 14, 23], device=DEVICE)
    scales = data((23,), dtype) if mode == 0 else None
    for has_last, padding in ((False, -1), (True, 2)):
        arguments = weight, ids, offsets, False, mode, False, scales, has_last, padding
        assert_like_native("_embedding_bag", *arguments)
    _, bag_of, sizes, winners = offered("_embedding_bag")(*arguments)
    assert bag_of.tolist() == [1] + [2] * 2 + [4] * 11 + [5] * 9
    gems_assert_equal(sizes, bag_of[ids != 2].bincount(minlength=7))
    if mode == 2:
        expected = aten._embedding_bag(*arguments)[0]
        gems_assert_equal(weight.gather(0, winners.clamp(min=0)) * (winners >= 0), expected)


def test_index_add_waits_once_for_each_state_of_an_index(launches):
    x, index, src = data((4,)), indices(4, (3,)), data((3,))
    for _ in range(2):
        assert_like_native("index_add_", x, 0, index, src)
    assert launches.kernels == ["survey_kernel", "index_add_kernel", "index_add_kernel"]
    before, index[2] = x.clone(), 4
    with pytest.raises(AssertionError, match="0 <= index < self"):
        offered("index_add_")(x, 0, index, src)
    gems_assert_equal(x, before)


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
@pytest.mark.parametrize("order", ["sorted", "two rows", "any"])
def test_crowded_rows(order, dtype):
    index = indices(2 if order == "two rows" else 9, (300,))
    index = index.sort().values if order == "sorted" else index
    assert_like_native(
        "index_add_", data((2 if order == "two rows" else 9, 40), dtype), 0, index, data((300, 40), dtype, limit=1)
    )


def test_upstreams_scatter_add_may_pass_a_widened_copy():
    src = torch.full((3,), 2048.0, dtype=torch.float16, device=DEVICE)
    assert offered("scatter_add_")(torch.ones(1, device=DEVICE), 0, indices(1, (3,)), src).item() == 6145
    with pytest.raises(RuntimeError, match="one dtype"):
        offered("index_add_")(torch.ones(1, device=DEVICE), 0, indices(1, (3,)), src)


@pytest.mark.parametrize("rows", [1, 999])
def test_256_trues_make_true(rows):
    src, index = torch.ones(256, dtype=torch.bool, device=DEVICE), indices(1, (256,))
    assert_like_native("index_add_", src.new_zeros(rows), 0, index, src)
    assert_like_native("gather_backward", src, src.new_zeros(rows), 0, index, False)


@pytest.mark.parametrize("rows", [5, 500], ids=["dense", "sparse"])
@pytest.mark.parametrize(("padding", "scaled"), [(-1, False), (1, True)])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_embeddings(dtype, padding, scaled, rows):
    assert_like_native("embedding_dense_backward", data((4, 9, 7), dtype), indices(4, (4, 9)), rows, padding, scaled)


@pytest.mark.parametrize("part", [slice(0, 8), slice(0, 7), slice(1, 9)], ids=["pairs", "odd", "misaligned"])
def test_fp16_neighbours_keep_their_bits(part):
    whole = torch.full((10,), -0.0, dtype=torch.float16, device=DEVICE)
    index, src = torch.tensor([0, 3, 6], device=DEVICE), whole.new_ones(3)
    expected = whole.clone()
    expected[part].scatter_(0, index, src)
    offered("index_add_")(whole[part], 0, index, src)
    gems_assert_equal(whole.view(torch.int16), expected.view(torch.int16))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [1, 3000])
def test_half_precision_sums_do_not_stall(dtype, size):
    index, src = indices(1, (2000,)), torch.full((2000,), 0.01, dtype=dtype, device=DEVICE)
    for found in (
        offered("index_add_")(src.new_zeros(size), 0, index, src),
        offered("gather_backward")(src, src.new_zeros(size), 0, index, False),
        offered("scatter_add_")(src.new_zeros(size), 0, index, src),
        offered("scatter_reduce_")(src.new_zeros(size), 0, index, src, "sum"),
        offered("put")(src.new_zeros(size), index, src, True),
    ):
        assert math.isclose(found[0].item(), 20, rel_tol=0.01)


@pytest.mark.parametrize("name", ["scatter_add_", "index_add_"])
@pytest.mark.parametrize("fault", ["dim", "rank", "length", "dtype", "index dtype", "overlap"])
def test_bad_calls_raise_natives_exception_type(fault, name):
    x, src, index = data((4, 3)), data((2, 3)), indices(4, (2, 3) if name == "scatter_add_" else (2,))
    arguments = {
        "dim": (x, 2, index, src),
        "rank": (x, 0, index[None], src),
        "length": (x, 0, index, src[:1]),
        "dtype": (x, 0, index, src.double()),
        "index dtype": (x, 0, index.float(), src),
        "overlap": (x[:1].expand(4, 3), 0, index, src),
    }[fault]
    before = x.clone()
    with pytest.raises((RuntimeError, IndexError)) as native:
        getattr(aten, name)(*arguments)
    with pytest.raises(native.type, match=f"{name}|Dimension"):
        offered(name)(*arguments)
    gems_assert_equal(x, before)


BAD_INDICES = [
    "scatter_add_(x.clone(), 0, index, x)",
    "scatter_reduce_(x.clone(), 0, index, x, 'amax')",
    "gather_backward(x, x, 0, index, False)",
    "index_select(x, 0, index)",
    "put(x, index, x)",
    "embedding_dense_backward(x[:, None], index, 2, -1, False)",
    "_embedding_bag(x[:, None], index, index[:1])",
]


@pytest.mark.parametrize("call", BAD_INDICES)
def test_an_index_out_of_range_is_an_assert(call):
    name = call.partition("(")[0]
    if not ON_GPU:
        with pytest.raises(IndexError, match=r"out of (bounds|range)"):
            eval(call, vars(file_of(name)), {"x": data((2,)), "index": torch.tensor([0, 2])})
        return
    script = f"""
        import torch
        from upstream.{name} import {name}
        x, index = torch.ones(2, device="cuda"), torch.tensor([0, 2], device="cuda")
        {call}
        torch.cuda.synchronize()
    """
    assert "Assertion `" in run_python(script=script, check=False).stderr
