from dataclasses import replace

import pytest
import torch

import flag_gems
from flag_gems.kernels.common.dtypes import MOST_ROUNDINGS
from flag_gems.kernels.scatter import private_sums, tile_sums

from ..accuracy_utils import (
    ALL_DTYPES,
    ALL_FLOAT_DTYPES,
    DEVICE,
    FLOAT_DTYPES,
    assert_like_native,
    aten,
    data,
    gems_assert_close,
    gems_assert_equal,
    indices,
)

pytestmark = [pytest.mark.gather, pytest.mark.gather_backward]


def assert_backward_like_native(shape, dim, index, dtype):
    grad = data(index.shape, dtype, limit=1)
    assert_like_native(aten.gather_backward, grad, data(shape, dtype), dim, index, False)


@pytest.mark.parametrize("dtype", ALL_DTYPES)
@pytest.mark.parametrize("index_dtype", [torch.int64, torch.int32])
def test_every_dtype(dtype, index_dtype):
    index = indices(9, (4, 21, 3), index_dtype)
    assert_like_native(torch.gather, data((5, 9, 3), dtype), 1, index)
    assert_backward_like_native((5, 9, 3), 1, index, dtype)


@pytest.mark.parametrize(
    ("shape", "dim", "index_shape"),
    [((), 0, ()), ((), -1, (3,)), ((4,), 0, ()), ((3, 4), 1, (3, 0)), ((3, 4), 0, (0,)), ((0, 4), 1, (0, 2))],
)
def test_zero_dim_and_empty(shape, dim, index_shape):
    index = indices(1, index_shape)
    assert_like_native(torch.gather, data(shape), dim, index)
    assert_backward_like_native(shape, dim, index, torch.float32)


def test_copies_bits_exactly():
    bits = torch.randint(-(2**15), 2**15, (3000,), dtype=torch.int16, device=DEVICE)  # NaNs and subnormals among them
    index = indices(3000, (2000,))
    with flag_gems.use_gems(strict=True):
        found = bits.view(torch.bfloat16).gather(0, index)
    gems_assert_equal(found.view(torch.int16), bits[index])


@pytest.mark.parametrize("width", [1, 3, 6, 8, 40])
@pytest.mark.parametrize("offset", [0, 1, 2])
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32])
@pytest.mark.sanitize
def test_expanded_index_at_every_alignment(width, offset, dtype):
    inp = data((offset + 11 * width,), dtype)[offset:].view(11, width)
    assert_like_native(torch.gather, inp, 0, indices(11, (37, 1)).expand(-1, width))


def test_out_may_be_strided_empty_or_the_index():
    inp, index = data((6, 7), torch.int64), indices(6, (4, 7))

    def gather_into(inp, index, out):
        return torch.gather(inp, 0, index, out=out)

    assert_like_native(gather_into, inp, index, data((14, 4), torch.int64)[::2].t())
    assert_like_native(gather_into, inp, index, data((0,), torch.int64))
    assert_like_native(lambda inp, index: gather_into(inp, index, index), inp, index)


def test_resizing_a_filled_out_warns():
    out = data((2,))
    with flag_gems.use_gems(strict=True), pytest.warns(UserWarning, match="was resized"):
        torch.gather(data((5,)), 0, indices(5, (4,)), out=out)
    assert out.shape == (4,)


@pytest.mark.parametrize(
    ("shape", "dim", "index_shape"),
    [
        ((9, 301), 1, (7, 700)),  # lines that start at every alignment
        ((70, 3), 1, (61, 2)),  # several lines in a tile, shorter than a vector
        ((2, 70001), 1, (2, 50)),  # a line in segments
        ((50, 72), 0, (40, 45)),  # strips, the last of them partial and idle
        ((50, 67), 0, (90, 67)),  # strips that no vector fits
        ((5000, 40), 0, (60, 40)),  # strips in segments
        ((13, 6, 5), 1, (12, 9, 4)),  # columns narrower than a strip
        ((11, 2, 48), 1, (10, 3, 41)),  # several lines in a tile of strips
        ((3, 4, 5, 3, 6), 2, (2, 3, 7, 2, 5)),  # axes that do not merge
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("path", ["smem", "fused", "fill, then add"])
@pytest.mark.sanitize
def test_backward_on_every_path(shape, dim, index_shape, dtype, path, launches, replan, request):
    fused, choose_tile = path != "fill, then add", tile_sums.choose_tile
    replan.setattr(tile_sums, "fusing_pays", lambda *_: fused)
    replan.setattr(private_sums, "choose_tile", lambda *_: None)
    if path == "smem":
        request.getfixturevalue("with_smem")
    else:
        replan.setattr(tile_sums, "choose_tile", lambda sums, card: choose_tile(sums, replace(card, smem_bytes=0)))
    torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)  # poisons the memory that the result will get
    assert_backward_like_native(shape, dim, indices(shape[dim], index_shape), dtype)
    if dtype == torch.bfloat16 and index_shape[dim] > MOST_ROUNDINGS and path != "smem":  # its atomics could stall
        assert "gems_scatter_add_tiles_kernel" not in launches.kernels
        return
    assert launches.kernels == (
        ["gems_scatter_add_tiles_kernel"] if fused else ["gems_zero_fill_kernel", "gems_write_by_index_kernel"]
    )
    assert bool(launches[0].extra_smem) == (path == "smem" and dtype != torch.float64)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "dim", "index_shape"),
    [
        ((300, 50257), 1, (290, 20000)),  # more than the ordinary share of shared memory
        ((300, 70001), 1, (300, 30000)),
        ((300, 50257), 1, (300, 1)),
        ((1024, 9000), 0, (400, 8191)),
        ((100_000, 7), 1, (99_999, 5)),
        ((3, 2_000_000), 1, (3, 500_000)),
    ],
)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_backward_at_full_size(shape, dim, index_shape, dtype):
    assert_backward_like_native(shape, dim, indices(shape[dim], index_shape), dtype)


@pytest.mark.parametrize("distinct", [1, 2, 5])
@pytest.mark.parametrize("dtype", ALL_FLOAT_DTYPES)
def test_backward_sums_duplicates(distinct, dtype):
    assert_backward_like_native((3, 50), 1, indices(distinct, (3, 333)), dtype)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_backward_of_random_gradients(dtype):
    grad, index = torch.randn(30, 200, device=DEVICE).to(dtype), indices(100, (30, 200))
    inp = data((33, 100), dtype)
    with flag_gems.use_gems(strict=True):
        result = aten.gather_backward(grad, inp, 1, index, False)
    exact = aten.gather_backward(grad.double(), inp, 1, index, False)
    gems_assert_close(result, exact, dtype, reduce_dim=8, atol=flag_gems.testing.RESOLUTION[dtype])


def test_sparse_grad_is_sparse_and_reported():
    inp, index = data((4, 5)).requires_grad_(), indices(4, (6, 5))
    (expected,) = torch.autograd.grad(inp.gather(0, index).sum(), inp)
    with flag_gems.use_gems() as gems:
        (grad,) = torch.autograd.grad(inp.gather(0, index, sparse_grad=True).sum(), inp)
    assert grad.is_sparse
    gems_assert_equal(grad.to_dense(), expected)
    assert gems.report()["gather_backward"] == {"gems": 0, "native": 1, "reasons": {"sparse_grad=True": 1}}
