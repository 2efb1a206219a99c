"""COO tensors that store whole rows: `coalesce`, `sparse_mask` and sums with a dense tensor."""

import contextlib
import gc
import os
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import flag_gems
from flag_gems.kernels.sort import choice, radix_sort
from flag_gems.runtime import cpp_executor, tracing

from ..accuracy_utils import ALL_FLOAT_DTYPES, DEVICE, data, determinism, gems_assert_equal, indices
from ..conftest import CPP_EXECUTOR

pytestmark = pytest.mark.embedding

ONCE = {"gems": 1, "native": 0, "reasons": {}}


def coo(index, values, size=9):
    return torch.sparse_coo_tensor(index[None], values, (size, *values.shape[1:]), check_invariants=False)


def rows(length=20, row=(4,), dtype=torch.float32, size=9):
    return coo(indices(size, (length,)), data((length, *row), dtype), size)


def assert_same(ours, theirs):
    assert (ours.layout, ours.shape) == (theirs.layout, theirs.shape)
    if ours.is_sparse:
        assert ours.is_coalesced() == theirs.is_coalesced()
        gems_assert_equal(ours._indices(), theirs._indices())
        assert ours._indices().is_contiguous()
        ours, theirs = ours._values(), theirs._values()
    assert ours.stride() == theirs.stride()
    gems_assert_equal(ours, theirs, equal_nan=True)


def assert_like_native(name, call, *arguments):
    expected = call(*[argument.cpu().clone() for argument in arguments])
    with flag_gems.use_gems(strict=True) as gems:
        found = call(*arguments)
    assert gems.report() == {name: ONCE}
    assert_same(found, expected)


CALLS = {
    "coalesce": lambda table, sparse: sparse.coalesce(),
    "sparse_mask": lambda table, sparse: table.sparse_mask(sparse),
    "sparse_add": lambda table, sparse: table.add_(sparse, alpha=-0.5),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", ALL_FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("row", [(1,), (5,), (64,), (2, 4)], ids=str)
def test_rows_of_any_shape(name, dtype, row):
    assert_like_native(name, CALLS[name], data((9, *row), dtype), rows(20, row, dtype))


@pytest.mark.usefixtures("either_executor")
@given(st.sampled_from(list(CALLS)), st.integers(1, 70), st.integers(1, 40), st.integers(1, 9), st.booleans())
def test_any_length(name, length, size, width, is_coalesced):
    sparse = rows(max(length, 2 * (name == "coalesce")), (width,), size=size)
    if is_coalesced and name != "coalesce":
        sparse = sparse.coalesce()
    assert_like_native(name, CALLS[name], data((size, width)), sparse)


@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["coalesce", "sparse_add"])
@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("few_blocks", [0, 1])
@pytest.mark.usefixtures("with_smem")
def test_many_rows(name, is_sorted, few_blocks, launches, replan):
    replan.setattr(radix_sort, "FEW_BLOCKS", few_blocks)
    replan.setattr(choice, "most_rows_by_rank", lambda _: 100)
    index = indices(1500, (2100,))
    sparse = coo(index.sort().values if is_sorted else index, data((2100, 2)), 1500)
    assert_like_native(name, CALLS[name], data((1500, 2)), sparse)
    assert launches.checks_the_order == (name == "sparse_add" and not few_blocks)


@pytest.mark.parametrize("name", CALLS)
def test_strided_parts_and_64_bit_offsets(name, replan):
    replan.setattr(tracing, "INT32_LIMIT", 0)
    sparse = coo(indices(9, (40,))[::2], data((4, 20)).t())
    assert_like_native(name, CALLS[name], data((9, 4)), sparse)


def test_indices_beyond_32_bits():
    index = torch.tensor([2**40, 3, 2**40, 2**33], device=DEVICE)
    assert_like_native("coalesce", torch.Tensor.coalesce, coo(index, data((4, 2)), 2**41))


def test_deterministic_mode_which_fills_new_memory():
    with determinism(True):
        assert_like_native("coalesce", torch.Tensor.coalesce, rows())


@pytest.mark.parametrize(
    "call",
    [
        lambda table, sparse: table + sparse,
        lambda table, sparse: table.t().contiguous().t() - sparse,
        lambda table, sparse: table.sub_(sparse, alpha=2),
        lambda table, sparse: torch.add(table, sparse, out=torch.empty_like(table)),
        lambda table, sparse: table.add_(sparse, alpha=0),
    ],
)
@pytest.mark.usefixtures("either_executor")
def test_every_form_of_a_sum(call):
    assert_like_native("sparse_add", call, data((9, 4)), rows())


def test_a_sum_touches_only_its_rows_and_is_seen_by_autograd():
    table = torch.full((4, 2), -0.0, device=DEVICE)
    sparse = coo(torch.tensor([2, 2], device=DEVICE), torch.full((2, 2), torch.nan, device=DEVICE), 4)
    with flag_gems.use_gems(strict=True):
        table.add_(sparse)
    assert table[2].isnan().all()
    assert table[[0, 1, 3]].signbit().all()
    assert table._version > 0


@pytest.mark.parametrize("name", ["coalesce", "sparse_add"])
def test_sums_repeat_and_are_rounded_once(name):
    index = torch.zeros(600, dtype=torch.int64, device=DEVICE)
    with flag_gems.use_gems(strict=True):
        ones = CALLS[name](data((9, 8), torch.bfloat16) * 0, coo(index, torch.ones(600, 8, device=DEVICE).bfloat16()))
        sparse = coo(indices(3, (600,)), torch.randn(600, 8, device=DEVICE))
        first, second = (CALLS[name](torch.zeros(9, 8, device=DEVICE), sparse) for _ in range(2))
    assert ones.to_dense()[0].unique().tolist() == [600 if name == "coalesce" else -300]
    assert_same(first, second)


def test_gradients_flow_through():
    table, values, index = data((9, 4)).requires_grad_(), data((20, 4)).requires_grad_(), indices(9, (20,))

    def gradients():
        sparse = coo(index, values).coalesce()
        loss = (table + sparse).square().sum() + table.sparse_mask(sparse.detach()).values().square().sum()
        return [gradient.to_dense() for gradient in torch.autograd.grad(loss, [table, values])]

    expected = gradients()
    with flag_gems.use_gems(strict=True):
        torch.testing.assert_close(gradients(), expected)


OTHER_FORMS = {
    "a COO tensor that does not store whole rows": lambda: data((9, 4)).to_sparse(),
    "torch.int32 data": lambda: rows(dtype=torch.int32),
}


@pytest.mark.parametrize("reason", OTHER_FORMS)
@pytest.mark.parametrize("name", CALLS)
def test_other_forms_are_counted_as_native_and_strict_forbids_them(name, reason):
    sparse = OTHER_FORMS[reason]()
    sparse = torch.sparse_coo_tensor(sparse._indices(), sparse._values(), sparse.shape, check_invariants=False)
    call, table = torch.add if name == "sparse_add" else CALLS[name], data((9, 4), sparse.dtype)
    with flag_gems.use_gems(strict=True), pytest.raises(flag_gems.FallbackError, match=reason):
        call(table, sparse)
    with flag_gems.use_gems() as gems:
        found = call(table, sparse)
    assert_same(found, call(table, sparse))
    assert gems.report()[name] == {"gems": 0, "native": 1, "reasons": {reason: 1}}


def test_a_sum_of_two_dtypes_goes_to_native():
    table, sparse = data((9, 4)), rows(dtype=torch.float64)
    with flag_gems.use_gems() as gems:
        found = table + sparse
    assert_same(found, table + sparse)
    assert gems.report()["sparse_add"]["reasons"] == {"operands of different dtypes": 1}


def test_calls_that_index_nothing_are_not_counted():
    table, sparse, empty = data((9, 4)), rows(4), rows(0)  # a GPU coalesces a sum that outgrows its shape
    with flag_gems.use_gems(strict=True) as gems:
        doubled, same, masked = sparse + sparse, table + empty, table.sparse_mask(empty)
    assert not gems.report().keys() & CALLS.keys()
    gems_assert_equal(doubled.to_dense() + masked.to_dense() + same, 2 * sparse.to_dense() + table)


@pytest.mark.skipif(not CPP_EXECUTOR, reason="needs executor.cpp")
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("is_covered", [True, False])
def test_a_new_length_runs_no_python(name, is_covered, replan):
    def sparse(length):
        index = torch.stack([indices(9, (length,)), indices(4, (length,))])
        elements = torch.sparse_coo_tensor(index, data((length,)), (9, 4), check_invariants=False)
        return rows(length) if is_covered else elements

    table, (first, second), asked = data((9, 4)), map(sparse, (20, 27)), []
    with flag_gems.use_gems():
        CALLS[name](table, first)
        replan.setattr(cpp_executor.dispatcher, "split_keywords", lambda *given: asked.append(given))
        CALLS[name](table, second)
    assert not asked


BAD_CALLS = {
    "another shape": lambda table, sparse: table[:8].add_(sparse),
    "a mask of another shape": lambda table, sparse: table[:, :3].sparse_mask(sparse),
    "sparse + dense": lambda table, sparse: sparse.add_(table),
    "sparse + number": lambda table, sparse: sparse + 1,
    "an expanded table": lambda table, sparse: torch.add(table, sparse, out=table[:1].expand(9, 4)),
}


@pytest.mark.parametrize("name", BAD_CALLS)
@pytest.mark.parametrize(
    "context", [contextlib.nullcontext, flag_gems.use_gems, lambda: flag_gems.use_gems(strict=True)]
)
def test_bad_calls_raise_and_write_nothing(name, context):
    before = (table := data((9, 4))).clone()
    with context(), pytest.raises(RuntimeError):
        BAD_CALLS[name](table, rows())
    gems_assert_equal(table, before)


@pytest.mark.parametrize(
    ("excluded", "left"), [("index_add_", {"sparse_mask"}), ("coalesce", CALLS.keys() - {"coalesce"})]
)
def test_filters(excluded, left):
    with flag_gems.use_gems(exclude=[excluded]) as gems:
        for call in CALLS.values():
            call(data((9, 4)), rows())
    assert gems.report().keys() & CALLS.keys() == left


def test_a_fallback_keeps_nothing_alive():
    elements = torch.eye(3, device=DEVICE).to_sparse()
    reference = weakref.ref(table := data((3, 3)))
    gc.disable()
    try:
        with flag_gems.use_gems(record=True, path=os.devnull):  # so that Python sees the call
            table.add_(elements)
        del table
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.index_add_
@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.Adagrad, torch.optim.SparseAdam])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_optimizer_sorts_each_gradient_once(kind, maximize, dtype, launches):
    gradients, found = [rows().to(dtype), rows().coalesce().to(dtype)], []
    for context in contextlib.nullcontext(), flag_gems.use_gems(strict=True):
        found.append([torch.nn.Parameter(torch.ones_like(gradient.to_dense())) for gradient in gradients])
        for table, gradient in zip(found[-1], gradients, strict=True):
            table.grad = gradient
        with context, torch.sparse.check_sparse_tensor_invariants(False):
            kind(found[-1], lr=0.5, maximize=maximize).step()
    torch.testing.assert_close(*found, **{} if dtype == torch.float32 else {"atol": 0.02, "rtol": 0.02})
    assert not any(map(vars, gradients))
    assert launches.kernels.count("gems_rank_sort_kernel") == 1


@pytest.mark.index_add_
def test_adagrad_rounds_a_16_bit_update_once():
    """The update is just over half of the spacing below 1. Rounded by itself, it would be a tie, and be lost."""
    table = torch.nn.Parameter(torch.ones(3, 8, dtype=torch.bfloat16, device=DEVICE))
    table.grad = coo(torch.arange(2, device=DEVICE), torch.ones_like(table[:2].detach()), 3)
    with flag_gems.use_gems(strict=True), torch.sparse.check_sparse_tensor_invariants(False):
        torch.optim.Adagrad([table], lr=2**-9 * 1.001).step()
    assert table[:, 0].tolist() == [1 - 2**-8, 1 - 2**-8, 1]
