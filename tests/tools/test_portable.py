"""The operators written for upstream, against native on the samples that ours get."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flag_gems.runtime.compat import interpreter
from op_export.portable import operators, scatter, slabs

from ..accuracy_utils import ALL_DTYPES, DEVICE, FLOAT_DTYPES, aten, data, gems_assert_equal, indices, run_python
from ..ops.strategies import INDEX_DTYPES, relaid, shapes

pytestmark = pytest.mark.usefixtures("unmeasured")
interpreter.repair_kernels_of("op_export")


def assert_like_native(name, first, *rest, **keywords):
    """The reference is the CPU's, in float64 for floating-point data."""

    def exact(item):
        is_tensor = isinstance(item, torch.Tensor)
        return item.to("cpu", torch.float64 if item.is_floating_point() else None, copy=True) if is_tensor else item

    expected = getattr(aten, name)(exact(first), *map(exact, rest), **keywords)
    found = getattr(operators, name)(first, *rest, **keywords)
    assert found.dtype == first.dtype
    assert (found is first) == name.endswith("_")
    torch.testing.assert_close(found.cpu(), expected.to(first.dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_pytorchs_samples(dtype):
    from ..ops.test_conformance import samples

    def rounded(sample):  # so that sums are exact in any order
        return [item.round() if isinstance(item, torch.Tensor) else item for item in (sample.input, *sample.args)]

    for name in ("scatter_add", "index_add"):
        for sample in samples(name, dtype):
            assert_like_native(f"{name}_", *rounded(sample), **sample.kwargs)
    for x, dim, index in map(rounded, samples("gather", dtype)):
        assert_like_native("gather_backward", data(index.shape, dtype), x, dim, index, False)
    for sample in samples("nn.functional.embedding", dtype):
        (rows, width), index, given = sample.input.shape, sample.args[0], sample.kwargs
        options = given.get("padding_idx", -1), given.get("scale_grad_by_freq", False)
        assert_like_native("embedding_dense_backward", data((*index.shape, width), dtype), index, rows, *options)


@given(shapes(max_rank=6), st.sampled_from([*FLOAT_DTYPES, torch.int8]), INDEX_DTYPES, st.data())
def test_any_shapes_and_strides(shape, dtype, index_dtype, drawn):
    dim, length = drawn.draw(st.integers(0, len(shape) - 1)), drawn.draw(st.integers(1, 6))
    part = [length if axis == dim else drawn.draw(st.integers(1, size)) for axis, size in enumerate(shape)]
    index = drawn.draw(relaid(indices(shape[dim], part, index_dtype), may_expand=True))
    src, x = drawn.draw(relaid(data(part, dtype), may_expand=True)), drawn.draw(relaid(data(shape, dtype)))
    assert_like_native("gather_backward", src, x, dim, index, False)
    assert_like_native("scatter_add_", x, dim - len(shape), index, src)
    slices = drawn.draw(relaid(data((*shape[:dim], length, *shape[dim + 1 :]), dtype)))
    assert_like_native("index_add_", x, dim, indices(shape[dim], (length,), index_dtype), slices, alpha=2)


def test_more_axes_than_the_kernel_has():
    index, src = indices(3, (2,) * 6), data((3,) * 6, torch.bfloat16)
    assert len(scatter.merged_axes(src, 2, index, src)) > scatter.KERNEL_RANK
    assert_like_native("scatter_add_", data((3,) * 6, torch.bfloat16), 2, index, src)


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
    assert operators.scatter_add_(torch.ones(1, device=DEVICE), 0, indices(1, (3,)), src).item() == 6145
    with pytest.raises(RuntimeError, match="one dtype"):
        operators.index_add_(torch.ones(1, device=DEVICE), 0, indices(1, (3,)), src)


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


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("terms", [512, 513])
def test_both_sides_of_the_largest_slab(terms, dtype):
    grad, index, shape = data((terms, 20), dtype, limit=1), indices(300, (terms, 20)), torch.Size((300, 33))
    assert (slabs.sum_in_slabs(shape, 0, index, grad, torch.float32) is None) == (terms > 512)
    assert_like_native("gather_backward", grad, data(shape, dtype), 0, index, False)


@pytest.mark.parametrize(("limit", "size"), [("SMALL_BYTES", 300 * 33 * 4), ("CACHE_BYTES", 300 * 20 * 4 - 1)])
def test_slabs_of_a_few_columns_are_for_small_results_and_those_beyond_the_cache(limit, size, monkeypatch):
    grad, index, shape = data((9, 20)), indices(300, (9, 20)), torch.Size((300, 33))
    monkeypatch.setattr(slabs, "SMALL_BYTES", 0)
    assert slabs.sum_in_slabs(shape, 0, index, grad, torch.float32) is None
    monkeypatch.setattr(slabs, limit, size)
    expected = grad.new_zeros(shape).scatter_add_(0, index, grad)
    gems_assert_equal(slabs.sum_in_slabs(shape, 0, index, grad, torch.float32), expected)


@pytest.mark.parametrize("part", [slice(0, 8), slice(0, 7), slice(1, 9)], ids=["pairs", "odd", "misaligned"])
def test_fp16_neighbours_keep_their_bits(part):
    whole = torch.full((10,), -0.0, dtype=torch.float16, device=DEVICE)
    index, src = torch.tensor([0, 3, 6], device=DEVICE), whole.new_ones(3)
    expected = whole.clone()
    expected[part].scatter_(0, index, src)
    operators.scatter_add_(whole[part], 0, index, src)
    gems_assert_equal(whole.view(torch.int16), expected.view(torch.int16))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [1, 9000])
def test_half_precision_sums_do_not_stall(dtype, size):
    index, src = indices(1, (8000,)), torch.full((8000,), 0.01, dtype=dtype, device=DEVICE)
    for found in (
        operators.index_add_(src.new_zeros(size), 0, index, src),
        operators.gather_backward(src, src.new_zeros(size), 0, index, False),
    ):
        assert math.isclose(found[0].item(), 80, rel_tol=0.01)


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
    with pytest.raises(native.type, match=name):
        getattr(operators, name)(*arguments)
    gems_assert_equal(x, before)


@pytest.mark.parametrize("call", ["scatter_add_(x, 0, index, x)", "gather_backward(x, x, 0, index, False)"])
def test_an_index_out_of_range_is_an_assert(call):
    x, index = data((2,)), indices(1, (2,)) + 2
    if DEVICE == "cpu":
        with pytest.raises(Exception, match="index out of bounds"):
            eval(call, vars(operators), {"x": x, "index": index})
        return
    script = f"""
        import torch
        from tools.op_export.portable.operators import *
        x, index = torch.ones(2, device="cuda"), torch.tensor([0, 2], device="cuda")
        {call}.cpu()
    """
    assert "index out of bounds" in run_python(script=script, check=False).stderr
