"""Kinds of input that have broken PyTorch, FlagGems, MXNet or Triton, in each operator that they can reach."""

import itertools

import pytest
import torch
from torch.nn import functional

import flag_gems
from flag_gems.kernels.scatter import private_sums

from ..accuracy_utils import (
    ALL_FLOAT_DTYPES,
    DEVICE,
    assert_like_native,
    aten,
    data,
    determinism,
    distinct_indices,
    gems_assert_equal,
    indices,
)


def wide(index, like):
    return index.view(-1, *[1] * (like.dim() - 1)).expand_as(like)


def flat(index, like):
    return index[:, None].long() * like.shape[1] + torch.arange(like.shape[1], device=index.device)


# Every way to add the rows of `src` into `table` at `index`, and to read rows.
ADD_ROWS = {
    "scatter_add_": lambda table, index, src: table.scatter_add_(0, wide(index, src), src),
    "scatter_add_ dense": lambda table, index, src: table.scatter_add_(0, wide(index, src).contiguous(), src),
    "scatter_ add": lambda table, index, src: table.scatter_(0, wide(index, src), src, reduce="add"),
    "gather_backward": lambda table, index, src: table.add_(
        aten.gather_backward(src, table, 0, wide(index, src), False)
    ),
    "index_add_": lambda table, index, src: table.index_add_(0, index, src),
    "index_put_": lambda table, index, src: table.index_put_((index,), src, accumulate=True),
    "scatter_reduce_": lambda table, index, src: table.scatter_reduce_(0, wide(index, src), src, "sum"),
    "put_": lambda table, index, src: table.put_(flat(index, src), src, accumulate=True),
    "embedding_backward": lambda table, index, src: table.add_(
        aten.embedding_dense_backward(src.to(torch.result_type(src, 1.0)), index, len(table), -1, False).to(src.dtype)
    ),
}
WRITE_ROWS = {
    **ADD_ROWS,
    "index_copy_": lambda table, index, src: table.index_copy_(0, index, src),
    "scatter_": lambda table, index, src: table.scatter_(0, wide(index, src), src),
    "mean": lambda table, index, src: table.scatter_reduce_(0, wide(index, src), src, "mean", include_self=False),
}
READ_ROWS = {
    "gather": lambda table, index: table.gather(0, index.view(-1, 1).expand(-1, table.shape[1])),
    "index_select": lambda table, index: table.index_select(0, index),
    "embedding": lambda table, index: aten.embedding(table, index),
    "index": lambda table, index: table[index],
    "take": lambda table, index: table.take(flat(index, table)),
}
adds_rows = pytest.mark.parametrize("add", ADD_ROWS.values(), ids=ADD_ROWS)
reads_rows = pytest.mark.parametrize("read", READ_ROWS.values(), ids=READ_ROWS)


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


@pytest.mark.usefixtures("unmeasured")
@pytest.mark.parametrize(
    "diagonal", [lambda x: x[:, [0, 1], [0, 1]], lambda x: x.gather(2, tensor([[0], [1]]).expand(len(x), 2, 1))]
)
@pytest.mark.index
def test_gradients_past_65535_lines(diagonal):
    """pytorch 22843"""
    x = torch.randn(65537, 2, 2, device=DEVICE, requires_grad=True)
    with flag_gems.use_gems(strict=True):
        diagonal(x).sum().backward()
    gems_assert_equal(x.grad, torch.eye(2, device=DEVICE).expand_as(x))


@adds_rows
def test_integer_data(add):
    """pytorch 31672"""
    with flag_gems.use_gems(strict=True):
        result = add(tensor([[0, 0], [0, 0]]), tensor([0, 1, 1]), tensor([[1, 0]] * 3))
    assert result.tolist() == [[1, 0], [2, 0]]


@pytest.mark.parametrize("name", [name for name in ADD_ROWS if DEVICE == "cuda" or "backward" not in name])
def test_table_of_over_2_31_elements(name):
    """pytorch 33345"""
    table = torch.empty(2**31 + 5, 1, dtype=torch.int8, device=DEVICE)
    table[:2], table[-2:] = 0, 0
    index = tensor([0, 0, 2**31 + 4, 2**31 + 4, 2**31 + 4, 2**31 + 3])
    with flag_gems.use_gems(strict=True):
        ADD_ROWS[name](table, index, tensor([[1], [2], [3], [4], [5], [6]], torch.int8))
    assert table[:2, 0].tolist() + table[-2:, 0].tolist() == [3, 0, 6, 12]


@reads_rows
def test_int32_index_at_an_offset_over_2_31(read):
    """FlagGems 4156"""
    table = torch.empty(24901, 8 * 128 * 128, dtype=torch.int8, device=DEVICE)[:, :64]
    index, rows = tensor([16384, 24900], torch.int32), data((2, 64), torch.int8)
    with flag_gems.use_gems(strict=True):
        table.scatter_(0, wide(index, rows), rows)
        table.index_add_(0, index, rows).index_put_((index,), rows, accumulate=True)
        found = read(table, index)
    gems_assert_equal(found, 3 * rows)
    gems_assert_equal(table[24900], 3 * rows[1])


@pytest.mark.gpu
def test_over_2_31_indices():
    table, count = data((3, 1), torch.int8), 2**31 + 2**12
    with flag_gems.use_gems(strict=True):
        found = table.expand(3, count // 2).gather(0, tensor([[2], [1]]).expand(2, count // 2))
    assert (found == table[[2, 1]]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 6000])
def test_gradient_of_logits(count):
    logits = torch.empty(4, 4096, 152064, dtype=torch.bfloat16, device=DEVICE)
    index = (indices(20, (4, 4096, 1)) + 25 * torch.arange(count, device=DEVICE)).contiguous()
    grad = data(index.shape, torch.bfloat16)
    with flag_gems.use_gems(strict=True):
        result = aten.gather_backward(grad, logits, 2, index, False)
        found = result.gather(2, index)
    gems_assert_equal(found, grad)
    assert not result.scatter_(2, index, 0).any()


@pytest.mark.usefixtures("unmeasured")
@adds_rows
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_sums_do_not_stall(add, dtype):
    """mxnet 17703, triton 1387"""
    index, src = torch.arange(100_000, device=DEVICE) % 8, torch.full((100_000, 1), 0.01, dtype=dtype, device=DEVICE)
    with flag_gems.use_gems(strict=True):
        result = add(src.new_zeros(8, 1), index, src)
    assert result.flatten().tolist() == pytest.approx([125] * 8, abs=0.2)


def test_half_precision_sums_of_a_scalar_do_not_stall():
    with flag_gems.use_gems(strict=True):
        result = tensor([0, 0], torch.float16).scatter_(0, indices(1, (10_000,)), 0.01, reduce="add")
    assert result.tolist() == pytest.approx([100, 0], abs=0.1)


@pytest.mark.parametrize("reach", [3000, 40, 1])
def test_clustered_half_precision_atomics(reach):
    """pytorch 74487. Its speed is in benchmark/perf_scatter.py."""
    src = data((3, 900), torch.float16, limit=1)
    assert_like_native(torch.Tensor.scatter_add_, data((3, 3000), torch.float16), 1, indices(reach, src.shape), src)


@adds_rows
@determinism(True)
def test_deterministic_mode_repeats_bit_for_bit(add):
    """pytorch_geometric 446"""
    count = 300_000 if DEVICE == "cuda" else 70
    index, src = indices(7, (count,)), torch.randn(count, 3, device=DEVICE)
    with flag_gems.use_gems(strict=True):
        results = [add(src.new_zeros(7, 3), index, src) for _ in range(10)]
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.skipif(DEVICE != "cpu", reason="a device-side assert ends the process")
@pytest.mark.parametrize(
    "name", ["scatter_add_", "scatter_reduce_", "gather_backward", "index_add_", "gather", "index_select", "embedding"]
)
def test_negative_index_is_an_error(name):
    """pytorch 187463"""
    arguments = (data((3, 2)), tensor([-1]))
    with flag_gems.use_gems(strict=True), pytest.raises((RuntimeError, IndexError), match="out of bounds"):
        READ_ROWS[name](*arguments) if name in READ_ROWS else ADD_ROWS[name](*arguments, data((1, 2)))


@determinism(True)
@pytest.mark.usefixtures("gpu_rules")
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
@pytest.mark.parametrize("name", [name for name in WRITE_ROWS if name not in ("put_", "embedding_backward")])
def test_negative_index_wraps_in_deterministic_mode_on_a_gpu(name, dtype):
    with flag_gems.use_gems(strict=True):
        found = WRITE_ROWS[name](tensor([[0]] * 3, dtype), tensor([0, -1]), tensor([[4], [5]], dtype))
    assert found.tolist() == [[4], [0], [5]]


@pytest.mark.usefixtures("with_smem")
@pytest.mark.parametrize("rows", [3, 5000], ids=["scanned", "sorted"])
@pytest.mark.parametrize("padding", [-1, "rows", 2**32])
def test_a_padding_index_outside_the_table_is_skipped(padding, rows):
    padding = rows if padding == "rows" else padding
    grad, index = tensor([[1.0], [2.0], [4.0], [8.0]]), tensor([0, padding, 2, 0])
    bag_of, sizes = tensor([0, 1, 2, 3]), tensor([1] * 4)
    with flag_gems.use_gems(strict=True):
        found = aten.embedding_dense_backward(grad, index, rows, padding, False)
        of_bags = aten._embedding_bag_dense_backward(grad, index, bag_of, sizes, sizes, rows, False, 0, None, padding)
    assert found.flatten().tolist() == of_bags.flatten().tolist() == [9, 0, 4] + [0] * (rows - 3)


@pytest.mark.skipif(DEVICE != "cpu", reason="a device-side assert ends the process")
def test_an_index_that_equals_the_padding_in_32_bits_alone_is_an_error():
    with flag_gems.use_gems(strict=True), pytest.raises(RuntimeError, match="out of bounds"):
        aten.embedding_dense_backward(data((1, 2)), tensor([2**32]), 3, 0, False)


@pytest.mark.parametrize("include_self", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
def test_a_mean_by_a_channel_first_index_does_work_in_proportion(dtype, include_self, launches, replan):
    replan.setattr(private_sums, "choose_tile", lambda *_: None)  # a private mean has no workspace to count

    def mean(x, index, src):
        return x.scatter_reduce_(2, index.expand_as(src), src, "mean", include_self=include_self)

    programs = []
    for channels in (16, 64):
        launches.clear()
        assert_like_native(mean, data((2, channels, 32), dtype), indices(32, (2, 1, 9)), data((2, channels, 9), dtype))
        programs.append(sum(call.programs for call in launches))
        assert [call.arguments["zeros"][1] for call in launches if call.arguments.get("zeros")] == [2 * 32 * 2]
    assert programs[1] <= 4 * programs[0]


@pytest.mark.gpu
def test_a_mean_over_40000_channels():
    src, index = data((2, 40000, 64)), indices(1024, (2, 1, 64))
    assert_like_native(
        lambda x, i, s: x.scatter_reduce_(2, i.expand_as(s), s, "mean"), src.new_zeros(2, 40000, 1024), index, src
    )


@pytest.mark.index
def test_a_result_can_be_viewed_wherever_natives_can():
    x = data((5, 7, 1)).permute(2, 1, 0)
    with flag_gems.use_gems(strict=True):
        assert x[:, tensor([0, 3, 2])].is_contiguous()


@pytest.mark.usefixtures("gpu_rules")
@pytest.mark.index
def test_on_a_gpu_indices_of_unlike_strides_give_a_contiguous_result():
    x, rows, index = data((4, 9)), indices(4, (4,)), indices(9, (6, 4))
    with flag_gems.use_gems(strict=True):
        assert x[rows[:, None], index.t()].stride() == (6, 1)
        assert x[index.t() % 4, index.t()].stride() == (1, 4)


@pytest.mark.usefixtures("gpu_rules")
@pytest.mark.parametrize(
    ("table", "first", "second", "expected"),
    [
        ((3, 2, 5, 2), ((5, 1), (2, 10)), ((5, 1), (1, 5)), (10, 50, 2, 1)),
        ((1, 2), ((1, 3, 1), (3, 1, 3)), ((1, 1), (2, 1)), (3, 1, 3)),
        ((3, 3, 1), ((1, 2, 1), (1, 0, 3)), ((1, 2, 1), (3, 1, 3)), (2, 1, 2, 2)),
    ],
)
def test_on_a_gpu_a_contiguous_index_places_the_axes_of_length_one(table, first, second, expected):
    index = [indices(1, (99,)).as_strided(*layout) for layout in (first, second)]
    with flag_gems.use_gems(strict=True):
        assert aten.index(data(table), index).stride() == expected


def test_negative_index_wraps_in_advanced_indexing():
    """pytorch 187463"""
    x = tensor([1, 2, 3])
    with flag_gems.use_gems(strict=True):
        x[tensor([-1])] = x[tensor([-3])]
        x.index_put_((tensor([-2, 1]),), tensor([10, 20]), accumulate=True)
    assert x.tolist() == [1, 32, 1]


def test_negative_index_wraps_in_take_put_and_index_fill():
    """pytorch 187463"""
    x = tensor([1, 2, 3])
    with flag_gems.use_gems(strict=True):
        x.put_(tensor([-1]), x.take(tensor([-3]))).index_fill_(0, tensor([-2]), 9)
    assert x.tolist() == [1, 9, 1]


@pytest.mark.parametrize("offsets", [[0, 1, 1, 3, 3, 4], [0, 1, 5]], ids=str)
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_empty_bags_are_zero_rows(offsets, mode):
    """pytorch 4169"""
    weight, index = data((6, 3)) - 9, tensor([3, 1, 1, 4, 0])
    result = assert_like_native(
        lambda *given: functional.embedding_bag(*given, mode=mode), index, weight, tensor(offsets)
    )
    assert result.any(1).tolist() == [start < end for start, end in itertools.pairwise([*offsets, 5])]


@pytest.mark.parametrize("dtype", ALL_FLOAT_DTYPES, ids=str)
def test_the_largest_of_nan_and_five_is_nan(dtype):
    """pytorch 196203"""
    with flag_gems.use_gems(strict=True):
        assert tensor([0], dtype).scatter_reduce_(0, tensor([0, 0]), tensor([torch.nan, 5], dtype), "amax").isnan()


@adds_rows
def test_a_source_among_the_destination_is_read_before_any_write(add):
    """pytorch 22513: native lets this overlap pass, since the source has gaps."""
    table, index = data((1200, 3)), indices(1200, (600,))
    expected = table.index_add(0, index, table[::2].clone())
    with flag_gems.use_gems(strict=True):
        add(table, index, table[::2])
    gems_assert_equal(table, expected)


def test_zero_dim_operands():
    """pytorch 39227"""
    with flag_gems.use_gems(strict=True):
        result = tensor([0.0] * 3).scatter_add_(0, tensor(0), tensor(1.0)).scatter_add_(0, tensor(0), tensor(1.0))
        put = tensor([0.0] * 3).index_put_((tensor([0, 0]),), tensor(1.0), accumulate=True)
        added = tensor([0.0] * 3).index_add_(0, tensor(0), tensor([2.0]))
    assert result.tolist() == put.tolist() == added.tolist() == [2, 0, 0]


@adds_rows
def test_expanded_index_and_first_call(add):
    """FlagGems 6017, triton 4217"""
    for _ in range(2):
        assert_like_native(add, data((128, 24)), indices(128, (1280,)), data((1280, 24)))


@pytest.mark.gpu
@adds_rows
@pytest.mark.parametrize("count", [3072, 3073])
def test_graph_capture_and_no_synchronisation(add, count):
    """pytorch 82886"""
    table, index, src = data((5, 30), torch.float16), indices(5, (count,)), data((count, 30), torch.float16, limit=1)
    graph = torch.cuda.CUDAGraph()
    with flag_gems.use_gems(strict=True), torch.cuda.graph(graph):  # capture fails on any synchronisation
        result = add(table.clone(), index, src)
    for _ in range(2):
        index.copy_(indices(5, (count,)))
        graph.replay()
        gems_assert_equal(result, table.cpu().index_add(0, index.cpu(), src.cpu()))


def test_forms_from_real_models():
    sliced, vocabulary = data((6, 50))[1:, 3:40], 5003
    assert_like_native(torch.gather, sliced, 1, indices(37, (9, 20))[2:7, ::2])
    assert_like_native(torch.gather, data((1, 9), torch.bool).expand(4, 9), 1, indices(9, (1, 5)).expand(4, 5))
    assert_like_native(
        torch.scatter_add, data((9, 2, 4)), 0, wide(indices(9, (30,)), data((30, 2, 4))), data((30, 2, 4))
    )
    assert_like_native(torch.scatter_add, data((9, 4)), 0, indices(9, (30, 2))[:, :1].expand(30, 4), data((30, 4)))
    assert_like_native(torch.Tensor.index_copy_, data((2, 9, 4)), 1, indices(9, (1,)), data((4, 1, 2)).permute(2, 1, 0))
    order, mask = distinct_indices(vocabulary, (2, vocabulary), 1), data((2, vocabulary), torch.bool, limit=1)
    assert_like_native(lambda mask, order: mask.scatter(1, order, mask), mask, order)
