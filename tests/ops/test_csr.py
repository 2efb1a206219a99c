"""Products with a CSR or CSC matrix: plain, sampled, and with another reduction than the sum."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import flag_gems
from flag_gems.kernels.gather import bags
from flag_gems.ops import sparse_mm_reduce
from flag_gems.ops.sparse import csr_products

from ..accuracy_utils import DEVICE, data, determinism, gems_assert_close, gems_assert_equal

pytestmark = pytest.mark.mm

CSR, CSC = torch.sparse_csr, torch.sparse_csc
REDUCTIONS = "sum", "mean", "amax", "amin"


def matrix(rows, columns, dtype=torch.float32, layout=CSR, index_dtype=torch.int64):
    """Its second row and column are empty."""
    full = data((rows, columns), dtype, limit=2) * (torch.rand(rows, columns, device=DEVICE) < 0.5)
    full[1:2] = full[:, 1:2] = 0
    by_row = (full if layout == CSR else full.t()).to_sparse_csr()
    pattern = [part.to(index_dtype) for part in (by_row.crow_indices(), by_row.col_indices())]
    return torch.sparse_compressed_tensor(*pattern, by_row.values(), full.shape, layout=layout, check_invariants=True)


def ours(function, *args, **kwargs):
    with flag_gems.use_gems(strict=True) as gems:
        found = function(*args, **kwargs)
    assert gems.report()
    return found


def exactly(function, *args, **kwargs):
    return function(*[tensor.to_dense().double() for tensor in args], **kwargs).to(args[0].dtype)


DENSE = {
    "contiguous": lambda shape, dtype: data(shape, dtype),
    "transposed": lambda shape, dtype: data(shape[::-1], dtype).t(),
    "sliced": lambda shape, dtype: data((shape[0], shape[1] + 3), dtype)[:, 1:-2],
    "expanded": lambda shape, dtype: data((), dtype).expand(shape),
}


@pytest.mark.parametrize("dense", DENSE)
@pytest.mark.parametrize("layout", [CSR, CSC], ids=str)
@pytest.mark.parametrize(("dtype", "index_dtype"), [(torch.bfloat16, torch.int32), (torch.float32, torch.int64)])
def test_either_side(dense, layout, dtype, index_dtype):
    sparse = matrix(9, 13, dtype, layout, index_dtype)
    for factors in (sparse, DENSE[dense]((13, 8), dtype)), (DENSE[dense]((5, 9), dtype), sparse):
        found = ours(torch.mm, *factors)
        gems_assert_equal(found, exactly(torch.mm, *factors))
        assert found.is_contiguous()


@given(st.lists(st.sampled_from([0, 1, 2, 7, 40]), min_size=3, max_size=3), st.sampled_from([CSR, CSC]), st.booleans())
def test_any_sizes(sizes, layout, sparse_first):
    rows, inner, columns = sizes
    if sparse_first:
        factors = matrix(rows, inner, layout=layout), data((inner, columns))
    else:
        factors = data((rows, inner)), matrix(inner, columns, layout=layout)
    gems_assert_equal(ours(torch.matmul, *factors), exactly(torch.mm, *factors))


@pytest.mark.parametrize(("beta", "alpha"), [(0, 1), (1, 1), (1, -2), (0.5, 0.25), (3, 0)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
@pytest.mark.usefixtures("either_executor")
def test_addmm(beta, alpha, dtype):
    sparse, bias = matrix(6, 6, dtype), data((6,), dtype) if beta else data((6,), dtype).fill_(torch.nan)
    for factors in (sparse, data((6, 6), dtype)), (data((6, 6), dtype), sparse):
        expected = exactly(torch.addmm, bias, *factors, beta=beta, alpha=alpha)
        gems_assert_equal(ours(torch.addmm, bias, *factors, beta=beta, alpha=alpha), expected)


def test_out_may_be_empty_strided_or_a_factor():
    sparse, dense = matrix(6, 6), data((6, 6))
    expected = exactly(torch.mm, sparse, dense)
    gems_assert_equal(ours(torch.Tensor.addmm_, torch.ones_like(dense), sparse, dense), expected + 1)
    for out in dense.new_empty(0), torch.empty_like(dense).t(), dense:
        assert ours(torch.mm, sparse, dense, out=out) is out
        gems_assert_equal(out, expected)


@pytest.mark.parametrize("product", [torch.mm, torch.matmul, torch.sparse.mm])
@pytest.mark.sanitize
def test_gradients_are_natives(product):
    def gradients(sparse, dense):
        leaves = sparse.detach().requires_grad_(), dense.detach().requires_grad_()
        return torch.autograd.grad(product(*leaves), leaves, grad)

    sparse, dense, grad = matrix(9, 13), data((13, 8)), data((9, 8))
    for found, expected in zip(ours(gradients, sparse, dense), gradients(sparse, dense), strict=True):
        assert found.layout == expected.layout
        gems_assert_equal(found.to_dense(), expected.to_dense())


@pytest.mark.parametrize(("beta", "alpha"), [(0, 1), (0.5, -2)])
@pytest.mark.parametrize("dense", DENSE)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_sampled_addmm(beta, alpha, dense, index_dtype):
    sparse = matrix(9, 13, index_dtype=index_dtype)
    factors = DENSE[dense]((9, 12), torch.float32), DENSE[dense]((12, 13), torch.float32)
    found = ours(torch.sparse.sampled_addmm, sparse, *factors, beta=beta, alpha=alpha)
    expected = exactly(torch.addmm, sparse, *factors, beta=beta, alpha=alpha) * (sparse.to_dense() != 0)
    gems_assert_equal(found.to_dense(), expected)
    gems_assert_equal(found.col_indices(), sparse.col_indices())
    assert found.col_indices().data_ptr() != sparse.col_indices().data_ptr()


def reduced(sparse, dense, grad, reduce):
    leaves = sparse.detach().requires_grad_(), dense.detach().requires_grad_()
    out = torch.sparse.mm(*leaves, reduce)
    to_sparse, to_dense = torch.autograd.grad(out, leaves, grad)
    return out, to_sparse.values(), to_dense


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 8), (torch.float64, 6), (torch.bfloat16, 3)])
@pytest.mark.sanitize
def test_reductions_are_the_cpus_with_their_ties(reduce, dtype, width):
    arguments = matrix(9, 40, dtype), data((40, width), dtype), data((9, width), dtype)
    expected = reduced(*[tensor.cpu().to(torch.float64) for tensor in arguments], reduce)
    for found, exact in zip(ours(reduced, *arguments, reduce), expected, strict=True):
        gems_assert_close(found, exact, dtype, atol=0.02 if dtype == torch.bfloat16 else 1e-5)
    gems_assert_close(ours(torch.sparse.mm, *arguments[:2], reduce), expected[0], dtype)


def test_nan_wins_an_extreme_and_its_gradient():
    sparse, dense = (
        torch.ones(1, 3, device=DEVICE).to_sparse_csr(),
        torch.tensor([[1], [torch.nan], [5]], device=DEVICE),
    )
    out, _, to_dense = ours(reduced, sparse, dense, dense[:1], "amax")
    assert out.isnan().all()
    assert to_dense.flatten().tolist() == [0, 1, 0]


@pytest.mark.parametrize("reduce", ["mean", "amin"])
def test_a_reduction_of_no_elements(reduce):
    sparse = torch.zeros(3, 4, device=DEVICE).to_sparse_csr()
    assert not any(found.any() for found in ours(reduced, sparse, data((4, 2)), data((3, 2)), reduce))


BAD_CALLS = {
    "cannot be multiplied": lambda a: torch.mm(a, data((5, 2))),
    "one dtype": lambda a: torch.mm(a, data((4, 2), torch.float64)),
    "cannot be broadcast": lambda a: torch.addmm(data((5,)), a, data((4, 2))),
    "is not": lambda a: torch.sparse.sampled_addmm(a, data((3, 2)), data((2, 5))),
    "reduce must be": lambda a: torch.sparse.mm(a, data((4, 2)), "median"),
    "do not make": lambda a: torch.mm(with_pattern([0, 1], [0]), data((4, 2))),
}


def with_pattern(offsets, indices):
    parts = [torch.tensor(part, device=DEVICE) for part in (offsets, indices)]
    return torch.sparse_csr_tensor(*parts, data((len(indices),)), (3, 4), check_invariants=False)


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments(message):
    with pytest.raises(RuntimeError, match=message):
        ours(BAD_CALLS[message], matrix(3, 4))


@pytest.mark.skipif(DEVICE == "cuda", reason="an assert ends a GPU's context")
@pytest.mark.parametrize(
    ("offsets", "indices"),
    [
        ([0, 1, 1, 2], [0, 4]),
        ([0, 1, 1, 2], [-1, 0]),
        ([0, 2, 1, 2], [0, 1]),
        ([1, 1, 1, 2], [0, 1]),
        ([0, 1, 1, 9], [0, 1]),
    ],
)
@pytest.mark.usefixtures("in_python")
def test_a_broken_pattern_is_noticed(offsets, indices):
    sparse = with_pattern(offsets, indices)
    for factors in (sparse, data((4, 2))), (data((2, 3)), sparse):
        with pytest.raises((IndexError, RuntimeError), match=r"out of bounds|must rise"):
            ours(torch.mm, *factors)


@pytest.mark.parametrize("width", [1, 3, 47, 64, 65, 301])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.sanitize
def test_skewed_rows_of_any_width_stay_ours(width, dtype, replan):
    replan.setattr(bags, "choose_piece", lambda _: 8)
    lengths = torch.tensor([0, 40, 3, 8, 9, 0, 17, 1], device=DEVICE)
    full = data((8, 40), dtype, limit=2) * (torch.arange(40, device=DEVICE) < lengths[:, None])
    dense, bias = data((40, width), dtype, limit=2), data((8, width), dtype)
    with flag_gems.use_gems() as gems:
        found = torch.addmm(bias, full.to_sparse_csr(), dense, beta=2, alpha=3)
    assert gems.report()["addmm"] == {"gems": 1, "native": 0, "reasons": {}}
    gems_assert_equal(found, (2 * bias.double() + 3 * full.double() @ dense.double()).to(dtype))


def test_the_unpublished_operators_are_recorded_however_logging_is_set_up(tmp_path, monkeypatch):
    monkeypatch.setattr(sparse_mm_reduce.logger, "disabled", True)  # as `dictConfig` leaves it
    with flag_gems.use_gems(record=True, path=tmp_path / "log"):
        torch.sparse.sampled_addmm(matrix(3, 4), data((3, 2)), data((2, 4)))
    assert "GEMS SPARSE_SAMPLED_ADDMM" in (tmp_path / "log").read_text()


def test_a_sampled_product_of_other_layouts_gets_natives_error():
    with flag_gems.use_gems() as gems, pytest.raises(RuntimeError):
        torch.sparse.sampled_addmm(data((3, 3)), matrix(3, 3), data((3, 3)))
    assert gems.report()["sparse_sampled_addmm"]["reasons"] == {"torch.strided with torch.sparse_csr": 1}


def test_other_forms_go_to_native():
    sparse, dense = matrix(3, 4, torch.complex64), data((4, 2), torch.complex64)
    with flag_gems.use_gems() as gems:
        found = torch.mm(sparse, dense)
    torch.testing.assert_close(found, sparse.to_dense() @ dense)
    assert gems.report()["mm"]["reasons"] == {"torch.complex64 data": 1}


@pytest.mark.parametrize("settings", [{"exclude": ["mm"]}, {"exclude": ["sparse_sampled_addmm"]}, {"include": ["mm"]}])
def test_filters_reach_the_unpublished_operators(settings):
    with flag_gems.use_gems(**settings) as gems:
        torch.sparse.sampled_addmm(matrix(3, 4), data((3, 2)), data((2, 4)))
    assert "sparse_sampled_addmm" not in gems.report()


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [CSR, CSC], ids=str)
def test_a_large_matrix_with_one_full_row(layout):
    full = data((3000, 5000), limit=1) * (torch.rand(3000, 5000, device=DEVICE) < 0.02)
    full[7] = 1
    sparse, dense = full.to_sparse(layout=layout), data((5000, 300))
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = ours(torch.mm, sparse, dense)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    gems_assert_equal(found, exactly(torch.mm, full, dense))


def half(*rows):
    return torch.tensor(rows, dtype=torch.float16, device=DEVICE)


@pytest.mark.parametrize("layout", [CSR, CSC, torch.sparse_bsr, torch.sparse_bsc], ids=str)
@pytest.mark.sanitize
def test_fp16_is_scaled_before_it_is_rounded(layout):
    def sparse(*rows):
        return half(*rows).to_sparse(layout=layout, blocksize=None if layout in (CSR, CSC) else (1, 1))

    assert ours(torch.addmm, half([40000], [3]), sparse([1], [0]), half([-60000]), beta=2).tolist() == [[20000], [6]]
    assert ours(torch.addmm, half([40000]), half([-60000]), sparse([1]), beta=2).item() == 20000
    assert ours(torch.addmv, half(40000), sparse([1]), half(-60000), beta=2).item() == 20000
    for beta, alpha, expected in (0, 0.01, 900), (-2, 1, 10000):
        found = ours(torch.sparse.sampled_addmm, sparse([40000]), half([300]), half([300]), beta=beta, alpha=alpha)
        assert found.values().item() == expected
    x = half([1]).requires_grad_()
    ours(torch.addmm, half([0]), sparse([300]), x, alpha=0.01).backward(half([300]))
    assert x.grad.item() == 900


@pytest.mark.parametrize("way", ["ours", "pytorch's node", "gather_reduce"])
def test_the_gradient_of_a_long_fp16_mean(way):
    weights, x = half([1024] * 4096), half(*[[1]] * 4096).requires_grad_()
    edges, sparse, grad = torch.arange(4096, device=DEVICE), weights.to_sparse_csr(), half([1e-4])
    with flag_gems.use_gems(strict=True):
        if way == "pytorch's node":
            backward = torch.ops.aten._sparse_mm_reduce_impl_backward
            x.grad = backward(sparse, grad, x.detach(), "mean", edges[:0], [False, True])[1]
        elif way == "ours":
            torch.sparse.mm(sparse, x, "mean").backward(grad)
        else:
            flag_gems.fused.gather_reduce(x, edges, edges * 0, 1, weights[0], "mean").backward(grad)
    torch.testing.assert_close(x.grad, torch.full_like(x, 2.5e-5), atol=0, rtol=3e-3)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_a_reduction_under_a_dispatch_mode(reduce):
    arguments = matrix(9, 13), data((13, 4)), data((9, 4)), reduce
    with FlopCounterMode(display=False):
        found = ours(reduced, *arguments)
    torch.testing.assert_close(found, ours(reduced, *arguments))


@pytest.mark.parametrize("product", [torch.mv, torch.matmul, lambda a, v: torch.addmv(v[:4], a, v)])
def test_a_product_with_a_vector_repeats_its_bits_in_deterministic_mode(product):
    columns = 20_000 if DEVICE == "cuda" else 200
    sparse, vector = torch.randn(4, columns, device=DEVICE).to_sparse_csr(), torch.randn(columns, device=DEVICE)
    with flag_gems.use_gems() as gems, determinism(True):
        found = [product(sparse, vector) for _ in range(20 if DEVICE == "cuda" else 1)]
    assert gems.report() == {"addmv": {"gems": len(found), "native": 0, "reasons": {}}}
    assert len(torch.stack(found).unique(dim=0)) == 1
    torch.testing.assert_close(found[0], exactly(product, sparse, vector), atol=1e-3, rtol=1e-5)
    with flag_gems.use_gems() as gems:
        product(sparse, vector)
    assert gems.report()["addmv"]["reasons"] == {csr_products.SLOWER: 1}


def batch_of(batch, rows, columns, layout):
    """Each matrix has a pattern of its own, with as many elements."""
    order = torch.rand(*batch, rows * columns, device=DEVICE).argsort().view(*batch, rows, columns)
    return ((data(order.shape).abs() + 1) * (order < rows * columns // 2)).to_sparse(layout=layout)


@pytest.mark.parametrize("layout", [CSR, CSC], ids=str)
@pytest.mark.parametrize(
    ("own", "other"),
    [((), (2,)), ((), (0,)), ((), (2, 3)), ((2,), (2,)), ((2,), ()), ((2, 1), (3,)), ((3,), (2, 1)), ((1,), (2,))],
    ids=str,
)
@pytest.mark.sanitize
def test_batches(layout, own, other):
    """pytorch 14489 and 105548."""
    sparse = batch_of(own, 5, 6, layout)
    for factors in (sparse, data((*other, 6, 3))), (data((*other, 5, 3)).mT, sparse), (sparse, data((6,))):
        with determinism(factors[1].dim() == 1):  # or else cuSPARSE takes a vector
            found = ours(torch.matmul, *factors)
        gems_assert_equal(found, exactly(torch.matmul, *factors))
        assert found.is_contiguous()


@pytest.mark.parametrize("layout", [CSR, CSC], ids=str)
@pytest.mark.parametrize(("own", "terms"), [((), 3), ((2, 3), 3), ((), 0)], ids=str)
@pytest.mark.sanitize
def test_batches_of_sampled_products(layout, own, terms):
    sparse, left, right = batch_of(own, 5, 6, layout), data((2, 3, 5, terms)), data((2, 3, terms, 6))
    found = ours(torch.sparse.sampled_addmm, sparse, left, right, beta=2, alpha=3)
    gems_assert_equal(found.to_dense(), (2 * sparse.to_dense() + 3 * left @ right) * sparse.to_dense().sign())


@pytest.mark.skipif(DEVICE == "cuda", reason="an assert ends a GPU's context")
@pytest.mark.parametrize(("offsets", "indices"), [([[0, 1], [0, 1]], [[2], [0]]), ([[0, 0], [0, 1]], [[0], [0]])])
@pytest.mark.usefixtures("in_python")
def test_a_broken_pattern_does_not_reach_into_the_next_matrix(offsets, indices):
    sparse = torch.sparse_csr_tensor(offsets, indices, data((2, 1)), (2, 1, 2), check_invariants=False)
    with pytest.raises((IndexError, RuntimeError), match=r"out of bounds|must rise"):
        ours(torch.matmul, sparse, data((2, 2, 3)))
