"""embedding_bag against native on the same device, whose auxiliary outputs differ from one device to the next."""

import contextlib

import pytest
import torch
from torch.nn import functional

import flag_gems
from flag_gems.kernels.gather import bags
from flag_gems.runtime import tracing

from ..accuracy_utils import ALL_FLOAT_DTYPES, DEVICE, aten, data, determinism, gems_assert_equal, indices, run_python

pytestmark = pytest.mark.embedding_bag

MODES = ["sum", "mean", "max"]
SIZES = [3, 0, 1, 9, 0, 0, 4, 2, 0]


def offsets_of(sizes, has_last=False, dtype=torch.int64):
    return torch.tensor([0, *sizes], device=DEVICE).cumsum(0)[: len(sizes) + has_last].to(dtype)


def train(weight, index, offsets, grad, scales=None, *, ours=(True, True), **options):
    """The result and the gradients. `ours` says who runs the forward, and who the backward."""
    contexts = [flag_gems.use_gems(strict=True) if flag else contextlib.nullcontext() for flag in ours]
    leaves = [tensor.detach().requires_grad_() for tensor in (weight, scales) if tensor is not None]
    with contexts[0]:
        scales = None if scales is None else leaves[1]
        out = functional.embedding_bag(index, leaves[0], offsets, per_sample_weights=scales, **options)
    with contexts[1]:
        return out.detach(), *torch.autograd.grad(out, leaves, grad)


def assert_trains_like_native(weight, index, offsets, scales=None, *, ours=(True, True), **options):
    count = len(offsets) - options.get("include_last_offset", False)
    grad = data((count, weight.shape[1]), weight.dtype)
    exact = weight.double(), index, offsets, grad.double(), None if scales is None else scales.double()
    expected = train(*exact, ours=(False, False), **options)
    for found, wanted in zip(train(weight, index, offsets, grad, scales, ours=ours, **options), expected, strict=True):
        flag_gems.testing.assert_close(found, wanted, weight.dtype, equal_nan=True)


@pytest.mark.sanitize
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", ALL_FLOAT_DTYPES, ids=str)
def test_every_mode_and_dtype(mode, dtype):
    assert_trains_like_native(data((7, 24), dtype), indices(7, (sum(SIZES),)), offsets_of(SIZES), mode=mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("ours", [(True, True), (True, False), (False, True)], ids=str)
@pytest.mark.parametrize("padding_idx", [None, 0])
def test_either_half_may_be_native(mode, ours, padding_idx):
    index, offsets = indices(3, (sum(SIZES),), torch.int32), offsets_of(SIZES, True, torch.int32)
    options = {"mode": mode, "padding_idx": padding_idx, "include_last_offset": True}
    assert_trains_like_native(data((3, 24)), index, offsets, ours=ours, **options)


@pytest.mark.sanitize
@pytest.mark.parametrize("ours", [(True, True), (True, False), (False, True)], ids=str)
@pytest.mark.parametrize(
    ("width", "dtype", "padding_idx"),
    [(3, torch.float32, None), (300, torch.float16, 2), (1001, torch.float32, None)],
    ids=str,
)
def test_per_sample_weights(ours, width, dtype, padding_idx):
    arguments = (
        data((5, width), dtype, limit=1),
        indices(5, (sum(SIZES),)),
        offsets_of(SIZES),
        data((sum(SIZES),), dtype),
    )
    assert_trains_like_native(*arguments, ours=ours, mode="sum", padding_idx=padding_idx)


@pytest.mark.parametrize("operator", [aten._embedding_bag, aten._embedding_bag_forward_only], ids=str)
@pytest.mark.parametrize("mode", range(3))
@pytest.mark.parametrize(("has_last", "padding_idx"), [(False, -1), (True, -1), (True, 1)])
def test_auxiliary_outputs(operator, mode, has_last, padding_idx):
    arguments = data((4, 24)), indices(4, (sum(SIZES),), torch.int32), offsets_of(SIZES, has_last)
    options = {"mode": mode, "include_last_offset": has_last, "padding_idx": padding_idx}
    expected = operator(*arguments, **options)
    with flag_gems.use_gems(strict=True):
        found = operator(*arguments, **options)
    assert [(tensor.shape, tensor.dtype) for tensor in found] == [(tensor.shape, tensor.dtype) for tensor in expected]
    gems_assert_equal(found[1], expected[1])
    for ours, native in zip(found[2:], expected[2:], strict=True):  # a GPU leaves the size after the last bag unset
        gems_assert_equal(ours[: len(SIZES)], native[: len(SIZES)])


@pytest.mark.sanitize
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("wide", [False, True])
def test_long_bags_in_every_position_against_the_pieces(mode, wide, launches, replan):
    replan.setattr(bags, "choose_piece", lambda _: 4)
    replan.setattr(tracing, "INT32_LIMIT", 0 if wide else tracing.INT32_LIMIT)
    sizes = [4, 5, 3, 8, 0, 9, 1, 1, 50, 0, 0, 5, 6, 7, 13]
    weight, index = data((30, 24), limit=20), indices(30, (sum(sizes),))
    index[40:60] = 0
    assert_trains_like_native(weight, index, offsets_of(sizes), mode=mode, padding_idx=0)
    assert "gems_embedding_bag_join_kernel" in launches.kernels


@pytest.mark.parametrize(
    ("count", "length", "splits"),
    [
        (1, bags.SHORTEST_PIECE, False),
        (1, bags.SHORTEST_PIECE + 1, True),
        (300, bags.FEW_INDICES, False),
        (300, bags.FEW_INDICES + 1, True),
    ],
)
def test_both_sides_of_the_choice_to_split(count, length, splits, launches):
    weight, index = data((9, 4)), indices(9, (length,))
    offsets = torch.arange(count, device=DEVICE) * (length // count)
    gems_assert_equal(
        flag_gems._embedding_bag(weight, index, offsets)[0], aten._embedding_bag(weight, index, offsets)[0]
    )
    assert ("gems_embedding_bag_join_kernel" in launches.kernels) == splits


@pytest.mark.parametrize("piece", [None, 2])
def test_nan_is_a_maximum_only_where_it_comes_first(piece, replan):
    replan.setattr(bags, "choose_piece", lambda _: piece)
    weight = torch.tensor([[1.0], [torch.nan], [2.0]], device=DEVICE)
    index = torch.tensor([0, 0, 0, 0, 1, 2, 1, 0, 0, 0, 2, 2], device=DEVICE)
    assert_trains_like_native(weight, index, offsets_of([6, 6]), mode="max")


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_scale_grad_by_freq(mode):
    weight, index, grad = data((7, 24)), indices(6, (sum(SIZES),)), data((len(SIZES), 24))
    _, plain = train(weight, index, offsets_of(SIZES), grad, mode=mode, ours=(False, False))
    _, scaled = train(weight, index, offsets_of(SIZES), grad, mode=mode, scale_grad_by_freq=True)
    flag_gems.testing.assert_close(scaled, plain / index.bincount(minlength=7).clamp(min=1)[:, None], weight.dtype)


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_sparse_gradients_keep_working(mode):
    arguments = data((7, 24)), indices(7, (sum(SIZES),)), offsets_of(SIZES), data((len(SIZES), 24))
    expected = train(*arguments, mode=mode, ours=(False, False))[1]
    _, found = train(*arguments, mode=mode, sparse=True, ours=(True, False))
    with flag_gems.use_gems():
        _, inside = train(*arguments, mode=mode, sparse=True, ours=(False, False))
    for gradient in (found, inside):
        assert gradient.is_sparse
        flag_gems.testing.assert_close(gradient.to_dense(), expected, expected.dtype)


@pytest.mark.parametrize("mode", MODES)
def test_strides(mode):
    index, offsets = indices(7, (2 * sum(SIZES),))[::2], offsets_of(SIZES).repeat_interleave(2)[::2]
    for weight in (data((6, 7)).t(), data((7, 9))[:, 1:7]):
        scales = data((2 * len(index),))[::2] if mode == "sum" else None
        assert_trains_like_native(weight, index, offsets, scales, mode=mode)


@pytest.mark.sanitize
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("width", "is_spread"), [(3, False), (7, True), (18, True), (131, True)])
def test_odd_widths(mode, width, is_spread, launches):
    assert_trains_like_native(data((5, width)), indices(5, (259,)), offsets_of([1, 256, 0, 2]), mode=mode)
    assert (launches[0].arguments["SPLIT"][-2].value > 1) == is_spread


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("sizes", "width"), [([0, 0], 24), ([], 24), ([1, 2], 0)], ids=str)
def test_nothing_to_reduce(mode, sizes, width):
    weight, grad = data((7, width)), data((len(sizes), width))
    out, gradient = train(weight, indices(7, (sum(sizes),)), offsets_of(sizes), grad, mode=mode)
    gems_assert_equal(out, torch.zeros_like(grad))
    gems_assert_equal(gradient, torch.zeros_like(weight))


@pytest.mark.parametrize("mode", MODES)
def test_gradients_repeat_bit_for_bit(mode):
    count = 20_000 if DEVICE == "cuda" else 30
    weight, grad = torch.randn(5, 24, device=DEVICE), torch.randn(count, 24, device=DEVICE)
    arguments = weight, indices(5, (3 * count,)), offsets_of([3] * count), grad
    with determinism(mode == "max"):
        first, *others = [train(*arguments, mode=mode)[1] for _ in range(3)]
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.skipif(DEVICE != "cpu", reason="a device-side assert ends the process")
@pytest.mark.parametrize("offsets", [[1, 2], [0, 3, 2], [0, 6], [0, -1], [0, 2**32 + 1]], ids=str)
@pytest.mark.parametrize("has_last", [False, True])
@pytest.mark.parametrize("piece", [None, 2])
def test_bad_offsets_get_an_error(offsets, has_last, piece, replan):
    replan.setattr(bags, "choose_piece", lambda _: piece)
    with flag_gems.use_gems(strict=True), pytest.raises(RuntimeError, match="offsets must rise"):
        functional.embedding_bag(indices(3, (5,)), data((3, 2)), torch.tensor(offsets), include_last_offset=has_last)


@pytest.mark.usefixtures("gpu_rules")
@pytest.mark.parametrize("piece", [None, 2])
@pytest.mark.parametrize("given", [[2, 5, 9], [7, 5, 9], [0, 5, 2], [-1, 5, 99]], ids=str)
def test_on_a_gpu_the_first_and_last_offsets_are_not_read(given, piece, replan):
    replan.setattr(bags, "choose_piece", lambda _: piece)
    weight, index, grad = data((3, 2)), indices(3, (9,)), data((2, 2))
    options = {"mode": "mean", "include_last_offset": True}
    expected = train(weight, index, offsets_of([5, 4], True), grad, ours=(False, False), **options)
    torch.testing.assert_close(train(weight, index, torch.tensor(given, device=DEVICE), grad, **options), expected)


@pytest.mark.parametrize("narrow", [torch.int16, torch.uint8], ids=str)
def test_either_the_indices_or_the_offsets_may_be_narrow(narrow):
    weight, index, offsets, scales = data((7, 4)), indices(7, (sum(SIZES),)), offsets_of(SIZES), data((sum(SIZES),))
    assert_trains_like_native(weight, index.to(narrow), offsets, mode="mean")
    assert_trains_like_native(weight, index, offsets.to(narrow), mode="max")
    with flag_gems.use_gems(strict=True):
        found = functional.embedding_bag(index.to(narrow), weight, offsets, mode="sum", per_sample_weights=scales)
    gems_assert_equal(found, functional.embedding_bag(index, weight, offsets, mode="sum", per_sample_weights=scales))


@pytest.mark.gpu
def test_bad_offsets_are_a_device_side_assert():
    script = """
        import torch, flag_gems
        index, offsets = torch.zeros(5, device="cuda").long(), torch.tensor([0, 2**33], device="cuda")
        flag_gems._embedding_bag(torch.ones(3, 2, device="cuda"), index, offsets)[0].cpu()
    """
    assert "offsets must rise" in run_python(script=script, check=False).stderr


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_very_unequal_bags_of_real_size(mode):
    sizes = (50_000 ** torch.rand(3000) ** 6).long().sub(1).tolist()
    assert_trains_like_native(data((10**5, 128), limit=50), indices(10**5, (sum(sizes),)), offsets_of(sizes), mode=mode)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_graph_capture(mode):
    arguments = data((7, 24)), indices(7, (sum(SIZES),)), offsets_of(SIZES), data((len(SIZES), 24))
    graph, expected = torch.cuda.CUDAGraph(), train(*arguments, mode=mode)
    with torch.cuda.graph(graph):
        found = train(*arguments, mode=mode)
    graph.replay()
    for replayed, eager in zip(found, expected, strict=True):
        gems_assert_equal(replayed, eager)
