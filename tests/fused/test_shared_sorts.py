"""Calls on one index share its sort, and never one that is out of date."""

import gc

import pytest
import torch

import flag_gems
from flag_gems.fused import _thresholds, gather_reduce, graph_attention
from flag_gems.kernels.sort import choice
from flag_gems.ops.graph import shared_sorts

from ..accuracy_utils import DEVICE, data, gems_assert_equal, indices
from . import attention
from .graphs import assert_as_written_out, graph, written_out


@pytest.fixture(autouse=True)
def _every_sort_is_worth_sharing(with_smem, replan):
    replan.setattr(choice, "most_rows_by_rank", lambda _: 0)
    replan.setattr(_thresholds, "LEAST_SHARED_EDGES", 0)
    shared_sorts._kept.clear(), shared_sorts._inherited.clear()


def kept():
    return [found for views in shared_sorts._kept.values() for found in views.values()]


def test_layers_and_their_gradients_sort_once_in_each_direction(launches):
    x, pairs = data((9, 4)).requires_grad_(), indices(9, (2, 40))
    out = x
    for _ in range(3):
        out = gather_reduce(out, pairs[0], pairs[1], 9)
    out.sum().backward()
    passes = [call for call in launches if call.variant.kernel.__name__ == "gems_radix_move_kernel"]
    assert len(kept()) == 2
    assert [call.arguments["step"][4] is None for call in passes] == [False] * 6


@pytest.mark.sanitize
def test_an_unchanged_index_is_not_sorted_again():
    x, src, dst, size, _ = graph()
    gather_reduce(x, src, dst.zero_(), size)
    (order,) = [found[1] for found in kept()]
    order.copy_(order.flip(0))  # as good an order, which a stable sort would undo
    gems_assert_equal(gather_reduce(x, src, dst, size), written_out(x, src, dst, size))
    assert order[0] == len(dst) - 1


def test_an_equal_index_in_other_memory_is_not_sorted_again():
    x, src, dst, size, _ = graph()
    gather_reduce(x, src, dst.zero_(), size)
    (first,) = kept()
    first[1].copy_(first[1].flip(0))
    gems_assert_equal(gather_reduce(x, src, equal := dst.clone(), size), written_out(x, src, equal, size))
    gems_assert_equal(gather_reduce(x, src, other := dst + 1, size), written_out(x, src, other, size))
    assert [found[1, 0].item() for found in kept()] == [len(dst) - 1, len(dst) - 1, 0]


@pytest.mark.usefixtures("any_size_is_fused")
@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize(("name", "options"), [("GCNConv", {}), ("GATv2Conv", {"dropout": 0.5})], ids=["GCN", "GATv2"])
def test_layers_that_each_add_self_loops_share_a_sort(name, options, grad_mode, monkeypatch):
    layer = getattr(pytest.importorskip("torch_geometric.nn"), name)(4, 4, **options).to(DEVICE)
    x, pairs, guesses, first_guess = data((9, 4)), indices(9, (2, 40)), [], shared_sorts._first_guess

    def spy(index, view):
        guesses.append(torch.equal((guess := first_guess(index, view))[2].long(), index))
        return guess

    monkeypatch.setattr(shared_sorts, "_first_guess", spy)
    with flag_gems.use_gems(), grad_mode():
        layer(layer(layer(x, pairs), pairs), pairs)
        assert guesses == [False, True, True]
        del pairs
        gc.collect()
        assert not any([kept(), shared_sorts._inherited, shared_sorts._origins])


def test_attention_shares_its_sorts_on_a_large_graph(replan):
    replan.setattr(_thresholds, "LEAST_SHARED_EDGES", 30)
    attention.assert_as_in_float64(graph_attention, attention.written_out, attention.arguments("dot", edges=29))
    assert not kept()
    given = attention.arguments("dot", edges=30)
    with torch.inference_mode():
        graph_attention(**given)
    attention.assert_as_in_float64(graph_attention, attention.written_out, given)
    assert len(kept()) == 2


def test_attention_takes_its_gradient_on_its_own_edges_when_a_buffer_serves_two_graphs():
    def with_another_graph_between(**given):
        out, first = graph_attention(**given), given["dst"].clone()
        given["dst"].data.copy_(first.flip(0))
        graph_attention(**given)
        given["dst"].data.copy_(first)
        return out

    attention.assert_as_in_float64(with_another_graph_between, attention.written_out, attention.arguments("dot"))


CHANGES = {
    "one entry": lambda index: index.data[-1:].add_(1).remainder_(7),
    "two exchanged": lambda index: index.data[:2].copy_(index[:2].flip(0)),
    "all": lambda index: index.random_(7),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("size", [9, 600])  # one pass, and two
@pytest.mark.sanitize
def test_a_changed_index_is_sorted_again(change, size):
    x, src, dst, _, weight = graph((2,), edges=1100)
    src[:2] = dst[:2] = torch.arange(2)
    for _ in range(2):
        assert_as_written_out(gather_reduce, x, src, dst, size, weight)
        for index in src, dst:
            CHANGES[change](index)
    assert len(kept()) == 2


@pytest.mark.skipif(DEVICE == "cuda", reason="an assert ends a GPU's context")
@pytest.mark.usefixtures("in_python")
def test_an_index_that_goes_out_of_range_raises():
    x, src, dst, size, _ = graph()
    gather_reduce(x, src, dst, size)
    dst.data[3] += 2**32
    with pytest.raises(IndexError, match="index out of bounds"):
        gather_reduce(x, src, dst, size)
    assert not kept()


def test_few_sorts_are_kept_and_none_outlives_its_index():
    x, dataset = data((9, 2)), [indices(9, (40,)) for _ in range(shared_sorts.MOST_STORAGES + 1)]
    for index in dataset:
        gather_reduce(x, index, index, 9)
    assert len(kept()) == shared_sorts.MOST_STORAGES
    del dataset
    for start in range(shared_sorts.MOST_VIEWS + 1):
        gather_reduce(x, index[start:], index[start:], 9)
    assert len(kept()) == shared_sorts.MOST_VIEWS
    del index
    gc.collect()
    assert not kept()


@pytest.mark.usefixtures("either_executor")
@pytest.mark.sanitize
def test_products_with_a_transposed_csr_matrix_share_one_sort():
    sparse, dense = torch.eye(9, device=DEVICE).to_sparse_csr(), data((9, 4))
    for _ in range(3):
        sparse.col_indices().data.copy_(indices(9, (9,)))
        expected = sparse.to_dense().t() @ dense
        with flag_gems.use_gems(strict=True):
            gems_assert_equal(sparse.t() @ dense, expected)
            gems_assert_equal(dense.t() @ sparse, expected.t())
        assert len(kept()) == 1


def test_a_sort_from_inference_mode_serves_training():
    arguments = graph()
    with torch.inference_mode():
        gather_reduce(*arguments)
    assert_as_written_out(gather_reduce, *arguments)
    assert len(kept()) == 2


@pytest.mark.gpu
def test_a_cuda_graph_sorts_for_itself():
    x, src, dst, size, weight = graph()
    gather_reduce(x, src, dst, size, weight)
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        out = gather_reduce(x, src, dst, size, weight)
    assert len(kept()) == 1
    shared_sorts._kept.clear()
    dst.random_(size)
    captured.replay()
    gems_assert_equal(out, written_out(x, src, dst, size, weight))
