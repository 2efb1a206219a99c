"""dense @ dense at a block pattern."""

import dataclasses

import pytest
import torch

import flag_gems
from flag_gems.kernels.bsr import sampled_product, sampled_tiles
from flag_gems.kernels.bsr.block_tiles import FULL_TILES
from flag_gems.runtime import tracing
from flag_gems.runtime.compat import interpreter

from ..accuracy_utils import ALL_FLOAT_DTYPES, DEVICE, data, gems_assert_equal
from ..blocks import blocks, exact, mask_of, with_values
from ..conftest import ON_GPU

pytestmark = pytest.mark.mm


def assert_sampled(sparse, left, right, beta=1, alpha=1):
    expected = (beta * exact(sparse) + alpha * exact(left) @ exact(right)) * mask_of(sparse)
    with flag_gems.use_gems(strict=True) as gems:
        result = torch.sparse.sampled_addmm(sparse, left, right, beta=beta, alpha=alpha)
    assert gems.report()["sparse_sampled_addmm"]["gems"] == 1
    assert (result.layout, result.values().shape[-3:]) == (sparse.layout, sparse.values().shape[-3:])
    gems_assert_equal(exact(result), expected.to(result.dtype).double())
    return result


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", ALL_FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("block", [(1, 1), (3, 5), (16, 16), (32, 16), (16, 96), (80, 128)], ids=str)
def test_blocks_of_any_size(dtype, block):
    m, n = 3 * block[0], 5 * block[1]
    assert_sampled(blocks((m, n), block, dtype), data((m, 24), dtype), data((24, n), dtype), beta=2, alpha=-0.5)


@pytest.mark.sanitize
@pytest.mark.parametrize("height", FULL_TILES)
@pytest.mark.parametrize("width", [16, 48, 128, 256])
def test_the_tiles_of_large_products(height, width, replan):
    """As a weight's gradient has its factors."""
    card = dataclasses.replace(sampled_product.hardware(torch.empty(0, device=DEVICE).device), sms=1)
    replan.setattr(sampled_product, "hardware", lambda _: card)
    sparse = blocks((2 * height, 768), (height, width), torch.bfloat16, share=0.7)
    assert_sampled(sparse, data((70, 2 * height), sparse.dtype).t(), data((70, 768), sparse.dtype), beta=0)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("batch", "by_column", "terms"), [((), False, 200), ((), True, 49), ((2,), False, 75)])
def test_sums_that_are_split(dtype, batch, by_column, terms, launches, replan):
    card = dataclasses.replace(sampled_product.hardware(torch.empty(0, device=DEVICE).device), sms=99)
    replan.setattr(sampled_product, "hardware", lambda _: card)
    replan.setattr(sampled_tiles, "SHORTEST_SHARE", 16)
    sparse = blocks((*batch, 48, 48), (16, 8), dtype, share=0.3)
    factors = data((*batch, terms, 48), dtype).mT, data((*batch, terms, 48), dtype)
    assert_sampled(sparse.mT if by_column else sparse, *factors, beta=2, alpha=-0.5)
    assert launches.kernels[-1] == "gems_bsr_join_kernel"


@pytest.mark.sanitize
@pytest.mark.parametrize("block", [(16, 16), (32, 16), (24, 32)], ids=str)
@pytest.mark.parametrize("by_column", [False, True])
@pytest.mark.parametrize("whole", [1, 4])
def test_a_last_wave_that_is_split(block, by_column, whole, replan):
    tile = FULL_TILES[16]._replace(width=16, warps=4)
    replan.setattr(sampled_product, "choose_sampled_tile", lambda *_: (tile, sampled_tiles.Split(3, whole)))
    sparse = blocks((96, 96), block, torch.float16)
    assert_sampled(sparse.t() if by_column else sparse, data((96, 70), sparse.dtype), data((70, 96), sparse.dtype), 2)


@pytest.mark.parametrize("terms", [0, 1, 7, 40])
@pytest.mark.parametrize("left_down", [False, True])
@pytest.mark.parametrize("right_down", [False, True])
@pytest.mark.parametrize("by_column", [False, True])
def test_layouts(terms, left_down, right_down, by_column):
    sparse = blocks((48, 32), (16, 8), index_dtype=torch.int32).t() if by_column else blocks((32, 48), (8, 16))
    left = data((terms, 32)).t() if left_down else data((32, terms))
    assert_sampled(sparse, left, data((48, terms)).t() if right_down else data((terms, 48)))


def test_operands_that_are_not_aligned():
    sparse = blocks((32, 32), (16, 16))
    for values in (data((513,))[1:].view(2, 16, 16), data((2, 16, 16)).mT):
        assert_sampled(with_values(sparse, values), data((32, 17))[:, 1:], data((16, 64))[:, ::2])


@pytest.mark.parametrize("batch", [(3,), (2, 2)], ids=str)
@pytest.mark.parametrize("is_shared", [False, True])
def test_batches(batch, is_shared):
    sparse = blocks((*(() if is_shared else batch), 8, 12), (4, 4))
    assert_sampled(sparse, data((*batch, 5, 8)).mT, data((*batch, 5, 12)), beta=3)


@pytest.mark.parametrize("share", [0, 0.01, 0.9])
def test_more_rows_than_one_probe_takes(share):
    assert_sampled(blocks((300, 2), (1, 2), share=share), data((300, 3)), data((3, 2)))


def test_64_bit_offsets(launches, replan):
    replan.setattr(tracing, "INT32_LIMIT", 0)
    assert_sampled(blocks((32, 48), (16, 16), index_dtype=torch.int32), data((32, 8)), data((8, 48)))
    assert all(call.variant.wide for call in launches)


def test_a_factor_of_zero_leaves_its_nans_out():
    sparse, left, right = blocks((4, 4), (2, 2)), data((4, 3)), data((3, 4))
    with flag_gems.use_gems(strict=True):
        product = torch.sparse.sampled_addmm(with_values(sparse, sparse.values() * torch.nan), left, right, beta=0)
        kept = torch.sparse.sampled_addmm(sparse, left * torch.nan, right, alpha=0)
    gems_assert_equal(exact(product), exact(left @ right) * mask_of(sparse))
    gems_assert_equal(kept.values(), sparse.values())
    assert kept.col_indices().data_ptr() != sparse.col_indices().data_ptr()


@pytest.mark.parametrize("reads", [torch.Tensor.values, torch.Tensor.to_dense], ids=["values", "to_dense"])
def test_gradients(reads):
    sparse, weights = blocks((8, 12), (4, 4)), data((8, 12))
    values, left, right = (t.requires_grad_() for t in (sparse.values().clone(), data((8, 3)), data((3, 12))))
    at_blocks = weights.unfold(0, 4, 4).unfold(1, 4, 4)[mask_of(sparse)[::4, ::4].bool()]
    with flag_gems.use_gems(strict=True):
        result = torch.sparse.sampled_addmm(with_values(sparse, values), left, right, beta=2, alpha=3)
        reads(result).backward(at_blocks if reads is torch.Tensor.values else weights)
    masked = 3 * exact(weights) * mask_of(sparse)
    gems_assert_equal(values.grad, 2 * at_blocks)
    gems_assert_equal(exact(left.grad), masked @ exact(right).t())
    gems_assert_equal(exact(right.grad), exact(left).t() @ masked)


@pytest.mark.parametrize(
    ("left", "right"), [((8, 3), (4, 12)), ((4, 3), (3, 12)), ((8, 3), (3, 8)), ((8,), (12,)), ((2, 8, 3), (3, 12))]
)
def test_shapes_that_do_not_fit(left, right):
    with flag_gems.use_gems(), pytest.raises(RuntimeError, match=r"is not \[8, 12\]"):
        torch.sparse.sampled_addmm(blocks((8, 12), (4, 4)), data(left), data(right))


@pytest.mark.skipif(ON_GPU, reason="the assert cannot be turned off")
@pytest.mark.parametrize(("offsets", "indices"), [([0, 1, 2], [0, 9]), ([0, 1, 2], [-4, 0]), ([-3, 7, 1], [0, 1])])
@pytest.mark.usefixtures("in_python")
def test_a_bad_pattern_asserts_and_reads_nothing_outside(offsets, indices, replan):
    sparse = torch.sparse_bsr_tensor(offsets, indices, data((2, 4, 4)), (8, 8), check_invariants=False)
    padded = torch.nn.functional.pad(data((8, 8)), (64,) * 4, value=torch.nan)[64:-64, 64:-64]
    with flag_gems.use_gems(strict=True):
        with pytest.raises(RuntimeError, match=r"out of bounds|must rise"):
            torch.sparse.sampled_addmm(sparse, padded, padded)
        replan.setitem(interpreter._builder_methods(), "create_assert", lambda *_: None)
        replan.setattr("flag_gems.runtime.compat.cuda.empty_strided", lambda s, _, t, d: torch.zeros(s, dtype=t))
        assert torch.sparse.sampled_addmm(sparse, padded, padded).values().isfinite().all()
