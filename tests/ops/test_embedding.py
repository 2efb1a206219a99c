import math

import pytest
import torch
from torch.nn import functional

import flag_gems

from ..accuracy_utils import (
    ALL_DTYPES,
    ALL_FLOAT_DTYPES,
    DEVICE,
    assert_like_native,
    aten,
    data,
    gems_assert_close,
    gems_assert_equal,
    indices,
)

pytestmark = [pytest.mark.embedding, pytest.mark.embedding_backward, pytest.mark.embedding_dense_backward]


def weight_gradient(weight, ids, grad, **options):
    weight = weight.detach().requires_grad_()
    return torch.autograd.grad(functional.embedding(ids, weight, **options), weight, grad)[0]


@pytest.mark.parametrize("dtype", ALL_DTYPES)
@pytest.mark.parametrize("ids_shape", [(), (0,), (7,), (3, 1, 5)])
def test_forward(dtype, ids_shape):
    assert_like_native(functional.embedding, indices(9, ids_shape), data((9, 12), dtype))


@pytest.mark.parametrize("dtype", ALL_FLOAT_DTYPES)
@pytest.mark.parametrize("padding_idx", [None, 0, -1])
@pytest.mark.parametrize("scale_grad_by_freq", [False, True])
@pytest.mark.parametrize("rows", [3, 1001])  # without a sort, and with one
@pytest.mark.usefixtures("with_smem")
@pytest.mark.sanitize
def test_backward(dtype, padding_idx, scale_grad_by_freq, rows):
    weight, ids = data((rows, 21), dtype), (indices(11, (5, 130), torch.int32) - 5) % rows
    grad = torch.randn(5, 130, 21, device=DEVICE).to(dtype)
    torch.full_like(weight, torch.nan)  # poisons the memory that the result will get
    options = {"padding_idx": padding_idx, "scale_grad_by_freq": scale_grad_by_freq}
    with flag_gems.use_gems(strict=True):
        result = weight_gradient(weight, ids, grad, **options)
    gems_assert_close(result, weight_gradient(weight.cpu().double(), ids.cpu(), grad.cpu().double(), **options), dtype)


def test_backward_of_forms_from_real_models():
    weight, grad = data((9, 8)), data((8, 6, 20)).permute(1, 2, 0)
    assert_like_native(weight_gradient, weight, indices(9, (1, 1)).expand(6, 20), grad)
    assert_like_native(weight_gradient, weight, indices(9, (1, 20)).expand(6, 20), grad)
    assert_like_native(weight_gradient, weight, indices(9, (20, 6)).t().clamp(max=1), grad)
    assert_like_native(weight_gradient, weight, indices(9, ()), data((8,)))
    assert_like_native(weight_gradient, weight, indices(9, (0, 3)), data((0, 3, 8)))
    assert_like_native(aten.embedding_dense_backward, data((6, 8)), indices(9, (2, 3)), 9, -1, False)


def test_padding_rows_are_never_read():
    ids, grad = torch.tensor([1, 0, 1], device=DEVICE), torch.tensor([[torch.nan], [2], [torch.inf]], device=DEVICE)
    with flag_gems.use_gems(strict=True):
        assert weight_gradient(data((2, 1)), ids, grad, padding_idx=1).tolist() == [[2], [0]]


def test_sparse_gradient_is_sparse():
    arguments = data((9, 4)), indices(9, (12,)), data((12, 4))
    with flag_gems.use_gems(strict=True) as gems:
        result = weight_gradient(*arguments, sparse=True, padding_idx=2)
    assert result.is_sparse
    gems_assert_equal(result.to_dense(), weight_gradient(*arguments, padding_idx=2))
    assert gems.report()["index"] == {"gems": 2, "native": 0, "reasons": {}}  # which drop the padding


def test_max_norm():
    weight, ids = 5 * data((9, 4)), indices(9, (12,))
    expected = functional.embedding(ids, weight.clone(), max_norm=1.0)
    with flag_gems.use_gems(strict=True):
        found = functional.embedding(ids, weight, max_norm=1.0)
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("norm_type", [0.0, 0.5, 1.0, 2.0, 3.0, -1.5, math.inf, -math.inf])
def test_embedding_renorm_scales_each_named_row_once(norm_type, dtype):
    ids = torch.tensor([[1, 3, 1, 6], [-1, 3, 4, 5]], device=DEVICE)
    for width in (5, 700):
        weight = (torch.randn(8, width, device=DEVICE) + 9).to(dtype)
        weight[4], weight[5, 2], weight[6, 0] = 0, math.nan, 0
        expected = torch.embedding_renorm_(weight.double().cpu().clone(), ids.cpu().remainder(8), 0.1, norm_type)
        with flag_gems.use_gems(strict=True):
            torch.embedding_renorm_(weight, ids, 0.1, norm_type)
        tolerance = max(4 * torch.finfo(dtype).eps, 1e-13)
        torch.testing.assert_close(weight.cpu(), expected.to(dtype), rtol=tolerance, atol=0, equal_nan=True)


def test_embedding_renorm_refuses_bad_calls_and_leaves_integers_to_pytorch():
    weight, ids = data((4, 3)), indices(4, (2,))
    with flag_gems.use_gems(strict=True):
        assert torch.embedding_renorm_(weight, ids[:0], 1.0, 2.0) is weight
        for table, given, message in (
            (weight[0], ids, "matrix"),
            (weight, ids.float(), "int32"),
            (weight.int(), ids, "data"),
        ):
            with pytest.raises(RuntimeError, match=message):
                torch.embedding_renorm_(table, given, 1.0, 2.0)


@pytest.mark.parametrize("read", [functional.embedding, lambda ids, weight: weight[ids]])
@pytest.mark.index
def test_gradients_repeat_bit_for_bit_by_default(read):
    count = 200_000 if DEVICE == "cuda" else 700
    weight, ids, grad = data((5, 8)).requires_grad_(), indices(5, (count,)), torch.randn(count, 8, device=DEVICE)
    with flag_gems.use_gems(strict=True):
        results = [torch.autograd.grad(read(ids, weight), weight, grad)[0] for _ in range(3)]
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.gpu
@pytest.mark.parametrize("read", [functional.embedding, lambda ids, weight: weight[ids]])
@pytest.mark.parametrize(("rows", "width", "count"), [(50257, 768, 16384), (512, 4096, 4096), (10**6, 3, 4 * 10**6)])
def test_peak_memory_is_no_higher_than_natives(read, rows, width, count):
    weight, grad = data((rows, width), torch.bfloat16).requires_grad_(), data((count, width), torch.bfloat16)
    out = read(indices(rows, (count,)), weight)

    def peak():
        torch.cuda.reset_peak_memory_stats()
        torch.autograd.grad(out, weight, grad, retain_graph=True)
        return torch.cuda.max_memory_allocated()

    native = peak()
    with flag_gems.use_gems(strict=True):
        assert peak() <= native


@pytest.mark.parametrize("lookup", [torch.nn.functional.embedding, torch.nn.functional.embedding_bag])
@pytest.mark.parametrize("view", [lambda memory: memory[:, ::2], lambda memory: memory.t(), lambda memory: memory[::2]])
def test_max_norm_changes_only_the_chosen_rows_of_a_strided_table(lookup, view):
    memory, ids = torch.randn(8, 8, device=DEVICE), torch.tensor([[1, 3], [3, 0]], device=DEVICE)
    expected = memory.clone()
    view(expected)[[0, 1, 3]] = view(expected)[[0, 1, 3]].renorm(2, 0, 0.5)
    with flag_gems.use_gems(strict=True):
        found = lookup(ids, view(memory), max_norm=0.5)
    torch.testing.assert_close((memory, found), (expected, lookup(ids, view(expected))))
