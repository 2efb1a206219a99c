"""Block-sparse products against the dense float64 product."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import flag_gems
from flag_gems.kernels.bsr import block_columns, block_pattern, block_product, block_steps, block_tiles
from flag_gems.runtime import device, tracing
from flag_gems.runtime.plan import TmaOperand

from ..accuracy_utils import ALL_FLOAT_DTYPES, DEVICE, FLOAT_DTYPES, data, gems_assert_equal
from ..blocks import assert_like_dense, blocks, exact, with_values
from .strategies import relaid

pytestmark = pytest.mark.matmul

# Each takes a sparse (m, k) matrix and a dense (k, n) one.
ORIENTATIONS = {
    "bsr @ dense": lambda s, d: s @ d,
    "dense @ bsc": lambda s, d: d.mT @ s.mT,
    "bsc @ dense": lambda s, d: s.mT @ d.new_ones(s.shape[-2], 8).tril(),
    "dense @ bsr": lambda s, d: d.new_ones(8, s.shape[-2]).tril() @ s,
}


def randn(shape, dtype):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def relative_error(result, expected):
    return float((exact(result) - expected).norm() / expected.norm())


@pytest.mark.sanitize
@pytest.mark.parametrize("orientation", ORIENTATIONS)
@pytest.mark.parametrize("dtype", ALL_FLOAT_DTYPES, ids=str)
def test_every_orientation_and_dtype(orientation, dtype):
    assert_like_dense(ORIENTATIONS[orientation], blocks((48, 160), (16, 32), dtype), data((160, 24), dtype))


@pytest.mark.parametrize(
    "block", [(16, 16), (32, 64), (128, 128), (256, 16), (16, 256), (1, 1), (3, 5), (24, 40)], ids=str
)
@pytest.mark.parametrize("orientation", ["bsr @ dense", "dense @ bsr"])
def test_block_sizes(block, orientation):
    sparse = blocks((3 * block[0], 7 * block[1]), block, torch.bfloat16, 0.6, torch.int32)
    assert_like_dense(ORIENTATIONS[orientation], sparse, data((sparse.shape[1], 24), torch.bfloat16))


@pytest.mark.parametrize("block", [(16, 16), (32, 32), (64, 64), (128, 128), (256, 32)], ids=str)
def test_the_tiles_of_a_large_product(block, launches, replan):
    """A card of one SM shrinks no tile. Groups of two strips leave one over."""
    card = device.hardware(torch.device(DEVICE))
    sparse = blocks((2 * block[0], 512), block, torch.float16)
    shape = block_tiles.Shape(torch.float16, block, 2, 2**20, 1, True, True)
    width = block_tiles.choose_tile(shape, card).width
    small = device.Hardware(1, card.cache_bytes, 0, shared_bytes=card.shared_bytes)
    replan.setattr(block_product, "hardware", lambda _: small)
    replan.setattr(block_product, "strips_in_a_group", lambda *_: 2)
    assert_like_dense(torch.mm, sparse, data((512, 2 * width + 8), torch.float16))
    assert launches[-1].arguments["columns"][1] == 2
    assert launches[-1].programs == 3 * 2 * max(block[0] // 128, 1) + 1  # one checks the pattern


@pytest.mark.parametrize(
    ("side", "block_rows", "width", "height", "stages", "bears_asserts"),
    [
        (64, 100, 64, 64, 8, True),  # an SM for each program
        (64, 101, 64, 32, 4, True),
        (64, 201, 64, 64, 4, True),
        (32, 100, 4096, 32, 3, False),  # four programs fit an SM
        (128, 100, 4096, 128, 4, False),
    ],
)
def test_tiles_of_tma(side, block_rows, width, height, stages, bears_asserts):
    card = device.Hardware(100, 1 << 22, 0, shared_bytes=227 << 10, is_hopper=True)
    shape = block_tiles.Shape(torch.float16, (side, side), block_rows, width, 1000, True, True, is_plain=True)
    tile = block_tiles.choose_tile(shape, card)
    assert (tile.uses_tma, tile.height, tile.stages) == (True, height, stages)
    assert block_tiles.bears_asserts(shape, tile, card) == bears_asserts


@pytest.mark.parametrize(("stored", "strips"), [(2048, 1), (2049, 2)])
def test_strips_are_grouped_where_the_cache_cannot_hold_the_blocks(stored, strips):
    card = device.Hardware(1, block_tiles.CACHE_SHARE << 20, 0)
    shape = block_tiles.Shape(torch.float16, (16, 16), 64, 4096, stored, True, True)
    assert block_tiles.strips_in_a_group(shape, block_tiles.choose_tile(shape, card), 1024, card) == strips


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("is_transposed", "block", "outputs", "view"),
    [
        (True, 16, 256, lambda x: x),
        (True, 8, 256, lambda x: x.view(2, 1, 36, 80)),
        (True, 16, 256, lambda x: x.repeat(1, 2)[:, 8:88]),
        (False, 16, 224, lambda x: x),
        (False, 40, 640, lambda x: x),
        (False, 16, 256, lambda x: x[1:]),
        (False, 16, 256, lambda x: x.repeat(1, 2)[:, 4:84]),
        (False, 16, 256, lambda x: x[:1].expand_as(x)),
        (False, 16, 256, lambda x: x.view(3, 24, 80)[:, :16]),
    ],
)
def test_an_input_that_narrow_blocks_read_often_is_transposed_first(
    is_transposed, block, outputs, view, launches, replan
):
    replan.setattr(block_steps, "LEAST_READ_BYTES", 1)
    weight = blocks((outputs, 80), (block, block), torch.bfloat16)
    assert_like_dense(functional.linear, view(data((72, 80), torch.bfloat16)), weight)
    assert ("gems_transpose_kernel" in launches.kernels) == is_transposed


@pytest.fixture
def fetches(launches, replan):
    """Plans for a Hopper card of one SM. Returns what tells whether the latest product used TMA."""
    card = device.Hardware(1, 1 << 20, 0, shared_bytes=227 << 10, is_hopper=True)
    if DEVICE == "cuda" and not device.hardware(torch.device(DEVICE)).is_hopper:
        pytest.skip("this card has no TMA")
    replan.setattr(block_product, "hardware", lambda _: card)
    return lambda: TmaOperand in map(type, launches[-1].variant.kinds)


def column_major(tensor):
    return tensor.mT.contiguous().mT


@pytest.mark.sanitize
@pytest.mark.parametrize("block", [(16, 16), (32, 64), (64, 32), (256, 128)], ids=str)
@pytest.mark.parametrize("lay_out", [torch.clone, column_major])
def test_tma_in_every_orientation(block, lay_out, fetches):
    sparse = blocks((3 * block[0], 2 * block[1]), block, torch.bfloat16)
    sparse = with_values(sparse, lay_out(sparse.values()))
    for factor in (sparse, sparse.mT):
        dense, bias = data((factor.shape[1], 264), torch.bfloat16), data((264,), torch.bfloat16)
        for laid_out in (dense, column_major(dense)):
            assert_like_dense(torch.addmm, bias, factor, laid_out)
            assert fetches()


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("block", "terms", "width", "lay_out", "tile"),
    [
        ((64, 64), 768, 504, torch.clone, (64, 512, 32)),
        ((64, 64), 768, 504, column_major, (64, 512, 64)),
        ((64, 32), 768, 504, column_major, (64, 512, 32)),
        ((64, 64), 704, 504, torch.clone, (64, 256, 32)),
        ((64, 64), 768, 520, torch.clone, (64, 256, 32)),  # a third strip would have no partner
        ((32, 64), 768, 504, torch.clone, (32, 256, 64)),
        ((32, 64), 704, 504, torch.clone, (32, 256, 32)),
        ((32, 64), 64, 504, column_major, (32, 256, 64)),
    ],
)
def test_long_rows_get_larger_tiles(block, terms, width, lay_out, tile, fetches, launches):
    sparse, dense = blocks((2 * block[0], 2 * terms), block, torch.float16), data((2 * terms, width), torch.float16)
    assert_like_dense(torch.addmm, data((width,), torch.float16), sparse, lay_out(dense))
    assert fetches()
    assert launches[-1].arguments["TILE"][:3] == tile


@pytest.mark.parametrize(
    ("uses_tma", "change"),
    [
        (True, lambda s, d: (s, d[:, 8:])),
        (True, lambda s, d: (with_values(s, s.values().repeat(1, 1, 2)[..., 8:40]), d)),
        (False, lambda s, d: (s, d[:, 4:-4])),
        (False, lambda s, d: (s, d[:1].expand_as(d))),
        (False, lambda s, d: (s, d.as_strided(d.shape, (8, 1)))),
        (False, lambda s, d: (s, torch.stack([d, -d]))),
        (False, lambda s, d: (with_values(s, s.values().repeat(1, 2, 1)[:, 8:40]), d)),
        (False, lambda s, d: (with_values(s, s.values()[:1].expand_as(s.values())), d)),
        (False, lambda s, d: (blocks((2, 64, 96), (32, 32), s.dtype), d)),
        (False, lambda s, d: (blocks((64, 96), (32, 16), s.dtype), d)),
        (False, lambda s, d: (blocks((48, 96), (24, 32), s.dtype), d)),
    ],
)
def test_what_descriptors_can_hold(uses_tma, change, fetches):
    assert_like_dense(torch.matmul, *change(blocks((64, 96), (32, 32), torch.float16), data((96, 264), torch.float16)))
    assert fetches() == uses_tma


def test_descriptors_follow_new_operands_and_64_bit_offsets(fetches, replan):
    replan.setattr(tracing, "INT32_LIMIT", 0)
    for factors in [(blocks((32, 64), (16, 16), torch.float16), data((64, 256), torch.float16)) for _ in range(2)]:
        assert_like_dense(torch.mm, *factors)
        assert fetches()


@pytest.mark.gpu
def test_a_descriptor_is_the_first_thing_that_a_thread_asks_of_the_gpu():
    sparse, dense = blocks((64, 64), (64, 64), torch.float16, share=1), data((2, 64, 64), torch.float16)
    out = flag_gems.mm(sparse, dense[0])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(flag_gems.mm, sparse, dense[1], out=out).result()
    gems_assert_equal(out, sparse.to_dense() @ dense[1])


@pytest.mark.parametrize("shared_bytes", [48 << 10, 64 << 10, 99 << 10, 163 << 10, 227 << 10])
@pytest.mark.parametrize("dtype", ALL_FLOAT_DTYPES, ids=str)
def test_tiles_fit_the_shared_memory_of_any_card(shared_bytes, dtype):
    for side in (1, 16, 64, 128, 512):
        shape = block_tiles.Shape(dtype, (side, side), 1000, 4096, 1000, dtype != torch.float64, True)
        tile = block_tiles.choose_tile(shape, device.Hardware(100, 1 << 22, 0, shared_bytes=shared_bytes))
        assert tile.stages >= 2
        assert tile.stages * (tile.height + tile.width) * tile.depth * dtype.itemsize <= shared_bytes


@pytest.mark.parametrize("width", [0, 1, 7, 100, 264])
def test_any_number_of_columns(width):
    assert_like_dense(torch.mm, blocks((32, 64), (16, 16), torch.float16), data((64, width), torch.float16))


@pytest.mark.parametrize("block", [(32, 32), (3, 5)], ids=str)
@pytest.mark.parametrize("width", [1, 3, block_tiles.FEW_COLUMNS, block_tiles.FEW_COLUMNS + 1])
@pytest.mark.sanitize
def test_few_columns_take_no_dot(block, width, launches):
    assert_like_dense(torch.mm, blocks((2 * block[0], 20 * block[1]), block), data((20 * block[1], width)))
    assert (launches[-1].arguments["TILE"][1].value < block_tiles.SHORTEST_SIDE) == (width <= block_tiles.FEW_COLUMNS)


@pytest.mark.parametrize("orientation", ORIENTATIONS)
@pytest.mark.parametrize(("shape", "share"), [((96, 48), 0.1), ((32, 48), 0), ((32, 0), 0), ((0, 32), 0)], ids=str)
def test_empty_rows_and_no_blocks(orientation, shape, share):
    assert_like_dense(ORIENTATIONS[orientation], blocks(shape, (16, 16), share=share), data((shape[1], 8)))


def test_a_block_that_is_not_stored_hides_nan():
    values, dense = torch.ones(1, 16, 16, device=DEVICE), torch.ones(48, 8, device=DEVICE)
    sparse = torch.sparse_bsr_tensor([0, 1], [1], values, (16, 48), device=DEVICE, check_invariants=True)
    dense[:16] = dense[32:] = torch.nan
    assert flag_gems.bsr_dense_mm(sparse, dense).eq(16).all()


def test_unsorted_and_repeated_columns_add_up():
    values, dense = data((3, 16, 16)), data((16, 8))
    sparse = torch.sparse_bsr_tensor([0, 3], [1, 0, 1], values, (16, 32), device=DEVICE, check_invariants=False)
    full = torch.cat([values[1], values[0] + values[2]], 1)
    gems_assert_equal(flag_gems.mm(sparse, dense.repeat(2, 1)), full @ dense.repeat(2, 1))
    gems_assert_equal(flag_gems.mm(dense.t(), sparse), dense.t() @ full)


@pytest.mark.parametrize(
    ("sparse_batch", "dense_batch"),
    [((3,), (3,)), ((3,), ()), ((), (3,)), ((1,), (3,)), ((2, 1), (3,)), ((2, 3), (2, 1)), ((), (0,))],
    ids=str,
)
@pytest.mark.parametrize("sparse_first", [True, False])
def test_batches_broadcast_without_a_copy(sparse_batch, dense_batch, sparse_first):
    sparse = blocks((*sparse_batch, 48, 48), (16, 16), torch.float16)
    dense = data((*dense_batch, 48, 8) if sparse_first else (*dense_batch, 8, 48), torch.float16)
    factors = (sparse, dense) if sparse_first else (dense, sparse)
    assert_like_dense(torch.matmul, *factors)
    with flag_gems.use_gems(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.matmul(*factors)
    assert not {"aten::copy_", "aten::clone"} & {event.name for event in profile.events()}


@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
def test_vectors(batch):
    sparse = blocks((*batch, 32, 48), (16, 16))
    assert_like_dense(torch.matmul, sparse, data((48,)))
    assert_like_dense(torch.matmul, data((32,)), sparse)


@pytest.mark.parametrize("bias_shape", [(), (8,), (32, 1), (32, 8), (2, 1, 8), (2, 32, 8)], ids=str)
def test_alpha_beta_and_a_broadcast_bias(bias_shape):
    def call(function):
        return lambda bias, left, right: function(bias, left, right, beta=-0.5, alpha=2)

    bias = data(bias_shape, torch.bfloat16)
    sparse, dense = blocks((2, 32, 48), (16, 16), bias.dtype), data((2, 48, 8), bias.dtype)
    assert_like_dense(call(torch.baddbmm), bias, sparse, dense)
    if bias.dim() < 3:
        assert_like_dense(call(torch.addmm), bias, sparse[0], dense[0])


@pytest.mark.parametrize("flip", [False, True])
def test_a_factor_of_zero_ignores_nan(flip):
    sparse, dense, bias = blocks((32, 32), (16, 16)), data((32, 32)), data((32, 32))
    factors = (lambda s, d: (d, s)) if flip else (lambda s, d: (s, d))
    assert_like_dense(lambda b, s, d: torch.addmm(b * torch.nan, *factors(s, d), beta=0), bias, sparse, dense)
    gems_assert_equal(flag_gems.addmm(bias, *factors(sparse, dense * torch.nan), alpha=0), bias)


def test_a_column_major_out():
    """PyTorch issue 113754."""
    ones = torch.ones(16, 16, dtype=torch.float16, device=DEVICE)
    out = torch.empty_like(ones).t()
    with flag_gems.use_gems(strict=True):
        assert torch.mm(ones.to_sparse_bsr(16), ones, out=out) is out
    assert out.stride() == (1, 16)
    assert out.eq(16).all()


def test_out_is_resized_and_its_gaps_are_kept():
    sparse, dense, memory = blocks((2, 32, 48), (16, 16)), data((48, 5)), data((2, 32, 10))
    expected = exact(memory)
    expected[..., ::2] = exact(sparse) @ exact(dense)
    version = memory._version
    flag_gems.bsr_dense_mm(sparse, dense, out=memory[..., ::2])
    gems_assert_equal(memory.double(), expected)
    assert memory._version > version
    gems_assert_equal(flag_gems.bsr_dense_mm(sparse, dense, dense.new_empty(0)).double(), expected[..., ::2])


@pytest.mark.parametrize(
    ("call", "meaning"),
    [
        (lambda s, d: torch.mm(s, d, out=d), lambda s, d: s @ d),
        (lambda s, d: d.addmm_(s, d), lambda s, d: d + s @ d),
        (lambda s, d: d.addmm_(s, d.clone(), beta=2), lambda s, d: 2 * d + s @ d),
        (lambda s, d: torch.addmm(d.t(), s, d.clone(), out=d), lambda s, d: d.t() + s @ d),
    ],
)
def test_out_may_be_an_input(call, meaning):
    sparse, dense = blocks((48, 48), (16, 16)), data((48, 48))
    expected = meaning(exact(sparse), exact(dense))
    with flag_gems.use_gems(strict=True):
        assert call(sparse, dense) is dense
    gems_assert_equal(dense.double(), expected)


@settings(max_examples=25)
@given(st.data())
def test_any_strides(drawn):
    draw = drawn.draw
    dtype, block = draw(st.sampled_from([torch.bfloat16, torch.float32])), draw(st.sampled_from([(16, 32), (6, 4)]))
    width, index_dtype = draw(st.sampled_from([1, 5, 8, 20])), draw(st.sampled_from([torch.int32, torch.int64]))
    sparse = blocks((2, 2 * block[0], 3 * block[1]), block, dtype, index_dtype=index_dtype)
    sparse = with_values(sparse, draw(relaid(sparse.values(), may_expand=True)))
    sparse = sparse.mT if draw(st.booleans()) else sparse
    dense = draw(relaid(data((2, sparse.shape[2], width), dtype), may_expand=True))
    left, right = (sparse, dense) if draw(st.booleans()) else (dense.mT, sparse.mT)
    shape = 2, left.shape[1], right.shape[2]
    bias, out = draw(relaid(data(shape, dtype), may_expand=True)), draw(relaid(data(shape, dtype)))
    assert_like_dense(lambda bias, left, right, out: torch.baddbmm(bias, left, right, out=out), bias, left, right, out)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_is_summed_in_fp32(dtype):
    ones = torch.ones(16, 4096, dtype=dtype, device=DEVICE)
    assert flag_gems.bsr_dense_mm(ones.to_sparse_bsr(16), ones.t()).eq(4096).all()


@pytest.mark.skipif(flag_gems.vendor_name != "nvidia", reason="has no TF32")
@pytest.mark.parametrize(("allowed", "has_tf32"), [(False, True), (True, False), (True, True)])
def test_tf32_only_where_allowed_and_present(allowed, has_tf32, launches, with_card):
    with_card(has_tf32=has_tf32)
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    sparse, dense = blocks((128, 256), (64, 64), make=randn), randn((256, 64), torch.float32)
    error = relative_error(flag_gems.bsr_dense_mm(sparse, dense), exact(sparse) @ exact(dense))
    assert (launches[-1].arguments["PRECISION"] == "tf32") == (allowed and has_tf32)
    assert error < (2e-3 if allowed and has_tf32 else 1e-6)


@pytest.mark.skipif(flag_gems.vendor_name != "nvidia", reason="has no TF32")
@pytest.mark.parametrize("facts", [{}, {"is_hopper": False}], ids=["this card", "an earlier one"])
def test_tf32_rounds_its_inputs_to_the_nearest(facts, with_card):
    with_card(has_tf32=True, **facts)
    eye, step = torch.eye(64, device=DEVICE), 2**-10
    given = torch.tensor([1 + 0.75 * step, -1 - 0.75 * step, 1 + 0.25 * step, 3], device=DEVICE).repeat(64, 16)
    nearest = torch.tensor([1 + step, -1 - step, 1, 3], device=DEVICE).repeat(64, 16)
    assert torch.equal(flag_gems.bsr_dense_mm(eye.to_sparse_bsr(64), given), nearest)
    assert torch.equal(flag_gems.bsr_dense_mm(given.to_sparse_bsr(64), eye), nearest)

    given[0, 0], given.view(torch.int32)[0, 1], given.view(torch.int32)[0, 2] = torch.inf, 2**31 - 1, 0x7F800001
    found = flag_gems.bsr_dense_mm(eye.to_sparse_bsr(64), given)[0, :3]
    assert repr(found.tolist()) == "[inf, nan, nan]"

    left, right = torch.rand(2, 256, 256, device=DEVICE)
    ratio = exact(flag_gems.bsr_dense_mm(left.to_sparse_bsr(64), right)) / (exact(left) @ exact(right))
    assert abs(ratio.mean() - 1) < 5e-5


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_64_bit_offsets(orientation, launches, replan):
    replan.setattr(tracing, "INT32_LIMIT", 0)
    assert_like_dense(ORIENTATIONS[orientation], blocks((2, 48, 64), (16, 32)), data((64, 8)))
    assert all(call.variant.wide for call in launches)


@pytest.mark.sanitize
@pytest.mark.parametrize("kernel", ["gems_bsr_column_scan_kernel", "gems_bsr_column_offsets_kernel"])
def test_a_pattern_that_takes_several_programs_to_check_and_transpose(kernel, launches, replan):
    replan.setattr(block_columns, "SCAN_LANES", 64)
    replan.setattr(block_columns, "MOST_SCANNED", 2**20 * (kernel == "gems_bsr_column_scan_kernel"))
    sparse = blocks((2, 300, 20), (1, 4), share=0.5)
    assert sparse.col_indices().numel() > 2 * block_pattern.CHECK_BLOCK.value
    assert_like_dense(torch.matmul, data((3, 300)), sparse)
    assert_like_dense(torch.matmul, data((3, 20)), sparse.mT)
    assert {"gems_bsr_column_scan_kernel", "gems_bsr_column_offsets_kernel"} & set(launches.kernels) == {kernel}


def test_new_lengths_and_patterns_need_no_new_kernel(launches):
    for width, share in ((264, 0.3), (272, 0.5), (400, 0.9)):
        flag_gems.bsr_dense_mm(blocks((32, 64), (16, 16), share=share), data((64, width)))
    assert len({call.variant for call in launches}) == len(set(launches.kernels))


@pytest.mark.parametrize("product", [flag_gems.mm, flag_gems.bsr_dense_mm])
def test_autocast_leaves_a_block_sparse_product_by_name_alone_outside_a_context(product):
    sparse, dense = blocks((32, 32), (16, 16)), data((32, 8))
    with torch.autocast(DEVICE, torch.bfloat16):
        found, all_dense = product(sparse, dense), flag_gems.matmul(dense.t(), dense)
    gems_assert_equal(found, sparse.to_dense() @ dense)
    assert all_dense.dtype == torch.bfloat16


def test_linear_in_inference_mode_and_under_autocast():
    weight, x, bias = blocks((32, 48), (16, 16)), data((2, 3, 48)), data((32,))
    with torch.inference_mode():
        assert assert_like_dense(functional.linear, x, weight, bias).is_contiguous()
    with torch.autocast(DEVICE, torch.bfloat16):
        assert assert_like_dense(functional.linear, x, weight, bias).dtype == torch.bfloat16


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("block", [(16, 16), (32, 64), (64, 64), (128, 128)], ids=str)
def test_a_layer_of_real_size(dtype, block):
    weight, x = blocks((3072, 4096), block, dtype, make=randn), randn((2, 1000, 4096), dtype).requires_grad_()
    bias, grad, full = randn((3072,), dtype), randn((2, 1000, 3072), dtype), weight.to_dense().double()
    with flag_gems.use_gems(strict=True):
        runs = [(y := functional.linear(x, weight, bias), *torch.autograd.grad(y, x, grad)) for _ in range(2)]
    expected = functional.linear(x.double(), full, bias.double()), grad.double() @ full
    for first, second, wanted in zip(*runs, expected, strict=True):
        assert torch.equal(first, second)
        assert (first - wanted).norm() / wanted.norm() < max(torch.finfo(dtype).eps, 2e-6)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements_and_65535_batches():
    sparse = blocks((32, 32), (16, 16), torch.float16, share=0.75)
    dense = torch.zeros(2**26 + 64, 32, dtype=torch.float16, device=DEVICE)
    dense[-64:] = data((64, 32))
    gems_assert_equal(flag_gems.matmul(dense, sparse)[-64:].double(), exact(dense[-64:]) @ exact(sparse))
    values, dense = data((70_000, 1, 16, 16)), data((70_000, 16, 4))
    offsets, indices = torch.arange(2, device=DEVICE).repeat(70_000, 1), values.new_zeros(70_000, 1).long()
    batched = torch.sparse_bsr_tensor(offsets, indices, values, (70_000, 16, 16), check_invariants=False)
    gems_assert_equal(flag_gems.bmm(batched, dense), values[:, 0] @ dense)
    gems_assert_equal(flag_gems.bmm(dense.mT, batched), dense.mT @ values[:, 0])


@pytest.mark.gpu
@pytest.mark.parametrize("orientation", ORIENTATIONS)
@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 24), (torch.float16, 2**14)], ids=str)
def test_a_graph_captures_it_and_replays_a_new_pattern(orientation, dtype, width):
    call, dense, graph = ORIENTATIONS[orientation], data((160, width), dtype), torch.cuda.CUDAGraph()
    sparse, later = blocks((48, 160), (16, 32), dtype), blocks((48, 160), (16, 32), dtype)
    with flag_gems.use_gems(strict=True):
        call(sparse, dense)
        with torch.cuda.graph(graph):
            result = call(sparse, dense)
    for part in (torch.Tensor.crow_indices, torch.Tensor.col_indices, torch.Tensor.values):
        part(sparse).copy_(part(later))
    graph.replay()
    gems_assert_equal(result.double(), call(exact(later), exact(dense)))
