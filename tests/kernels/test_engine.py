"""The strategies for repeated indices, each forced on the same inputs, and the sorts."""

import gc

import pytest
import torch

import flag_gems
from flag_gems.kernels.common import tiling
from flag_gems.kernels.gather.read import plan_read
from flag_gems.kernels.scatter import key_scan, segmented_reduce, strategies, update, winners, write
from flag_gems.kernels.sort import choice, radix_sort, rank_sort
from flag_gems.kernels.sort.radix_sort import plan_radix_sort
from flag_gems.kernels.sort.rows import Rows
from flag_gems.ops._common.slices import access_slices
from flag_gems.runtime.device import hardware
from flag_gems.runtime.executor import planner
from flag_gems.runtime.operand import Buffer, Operand, Pointer, contiguous_strides
from flag_gems.runtime.tracing import new

from ..accuracy_utils import DEVICE, assert_like_native, data, determinism, gems_assert_equal, indices

ON_GPU = DEVICE == "cuda"
HERE = torch.empty(0, device=DEVICE).device
LAWS = {
    "uniform": lambda rows, count: indices(rows, (count,)),
    "same": lambda rows, count: indices(1, (count,)) + rows - 1,
    "sorted": lambda rows, count: indices(rows, (count,)).sort().values,
    "skewed": lambda rows, count: (rows ** torch.rand(count, device=DEVICE)).long() - 1,
}
LAST_KERNELS = {
    "atomic": "gems_write_by_index_kernel",
    "private": "gems_private_sums_kernel",
    "widened": "gems_fold_sums_kernel",
    "winners": "gems_write_winners_kernel",
    "sorted": "gems_segmented_reduce_kernel",
    "scan": "gems_sum_rows_by_key_kernel",
}


def operand(shape, dtype):
    return Operand(shape, contiguous_strides(shape), Pointer(Buffer(0, HERE), dtype))


def access(rows, width, count, dtype=torch.float32):
    return access_slices(
        operand((rows, width), dtype), 0, operand((count,), torch.int64), operand((count, width), dtype)
    )


def small_split(length, *_):
    steps = segmented_reduce.UNROLL
    chunks = -(-length // (steps * segmented_reduce.THREADS // 32))
    return segmented_reduce.Split(lanes=32, steps=steps, chunks=chunks, strips=1)


def assert_adds_exactly(rows, width, index, dtype, alpha=1):
    table, src = data((rows, width), dtype), data((len(index), width), dtype, limit=1)
    expected = table.cpu().double().index_add(0, index.cpu(), src.cpu().double(), alpha=alpha)
    with flag_gems.use_gems(strict=True):
        table.index_add_(0, index, src, alpha=alpha)
    gems_assert_equal(table, expected.to(dtype))


@pytest.mark.parametrize("strategy", ["atomic", "private", "sorted", "scan"])
@pytest.mark.parametrize("law", LAWS)
@pytest.mark.parametrize(("width", "dtype"), [(1, torch.float64), (3, torch.float32), (72, torch.bfloat16)])
@pytest.mark.usefixtures("with_smem")
@pytest.mark.sanitize
def test_every_strategy_gives_the_same_sums(strategy, law, width, dtype, launches, replan):
    replan.setattr(update, "choose_strategy", lambda *_: strategy.replace("scan", "sorted"))
    replan.setattr(update, "scanning_pays", lambda *_: strategy == "scan")
    assert_adds_exactly(9, width, LAWS[law](9, 1101), dtype, alpha=2)
    assert launches.kernels[-1] == LAST_KERNELS[strategy]


@pytest.mark.parametrize("privately", [False, True])
@pytest.mark.parametrize(("width", "dtype"), [(1, torch.int8), (3, torch.int16), (8, torch.bfloat16), (5, torch.half)])
@pytest.mark.usefixtures("with_smem")
@pytest.mark.sanitize
def test_narrow_sums_in_a_wider_twin(privately, width, dtype, launches, replan):
    replan.setattr(update, "choose_strategy", lambda access, *_: "widened" if access.table.dtype == dtype else "sorted")
    replan.setattr(update, "private_sums_pay", lambda *_: privately)
    assert_adds_exactly(9, width, LAWS["skewed"](9, 1101), dtype, alpha=2)
    adds = LAST_KERNELS["private" if privately else "atomic"]  # a sort would read the values as the twin's dtype
    assert launches.kernels == ["gems_zero_fill_kernel", adds, LAST_KERNELS["widened"]]


@pytest.mark.parametrize("law", LAWS)
@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64])
@pytest.mark.sanitize
def test_the_winners_are_the_last_writes(law, dim, dtype, launches, replan):
    replan.setattr(strategies, "winners_pay", lambda _: True)
    replan.setattr(winners, "winners_pay", lambda _: True)
    table, index = data((9, 11, 10), dtype)[:, 1:, :8], LAWS[law](8, 300)
    src = data([300 if k == dim else size for k, size in enumerate(table.shape)], dtype, limit=100)
    assert_like_native(torch.Tensor.index_copy_, table, dim, index, src)
    assert_like_native(torch.Tensor.index_fill_, table, dim, index[:3] - 8, 7)
    assert launches.kernels.count(LAST_KERNELS["winners"]) == 2


@pytest.mark.parametrize("law", LAWS)
@pytest.mark.parametrize(
    ("reduce", "width", "dtype"),
    [("sum", 1, torch.float64), ("sum", 4, torch.float32), ("sum", 3, torch.int8), ("prod", 2, torch.bfloat16)],
)
@pytest.mark.usefixtures("with_smem")
@pytest.mark.sanitize
def test_merged_duplicates(law, reduce, width, dtype, launches, replan):
    replan.setattr(update, "choose_strategy", lambda *_: "atomic")
    replan.setattr(write, "FEW_PICKS", 1)
    src = 2 * indices(2, (1101, width)).to(dtype) - 1
    index = LAWS[law](700, 1101)[:, None].expand_as(src)
    assert_like_native(torch.Tensor.scatter_reduce_, data((700, width), dtype), 0, index, src, reduce)
    assert launches[0].extra_smem


@pytest.mark.parametrize("beyond", [0, 1])
@pytest.mark.usefixtures("with_smem")
def test_both_sides_of_the_choice_to_merge(beyond, launches):
    assert_adds_exactly(9999, 1, LAWS["skewed"](9999, write.FEW_PICKS + beyond), torch.float32)
    assert launches[0].arguments["merges"][0] == beyond


@pytest.mark.parametrize("law", LAWS)
@pytest.mark.parametrize("count", [1, 31, 32, 33, 128, 129, 1000])
@pytest.mark.parametrize("name", ["scatter_", "scatter_add_"])
@pytest.mark.sanitize
def test_runs_across_groups_chunks_and_levels(law, count, name, launches, replan):
    replan.setattr(segmented_reduce, "choose_split", small_split)
    replan.setattr(update, "scanning_pays", lambda *_: False)
    src = data((count, 5))
    with determinism(True):
        assert_like_native(
            getattr(torch.Tensor, name), data((40, 5)), 0, LAWS[law](40, count)[:, None].expand_as(src), src
        )
    assert launches.kernels.count("gems_segmented_reduce_kernel") == (1 if count <= 32 else 2 if count <= 512 else 3)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.bfloat16])
@pytest.mark.sanitize
def test_crowded_products(dtype, launches):
    src = 2 * indices(2, (700,)).to(dtype) - 1
    assert_like_native(
        lambda x, i, s: x.scatter_(0, i, s, reduce="multiply"), data((3,), dtype), indices(3, (700,)), src
    )
    assert launches.kernels[-1] == "gems_segmented_reduce_kernel"


def test_sorted_sums_round_once():
    table, src = torch.full((1, 1), 256, dtype=torch.bfloat16, device=DEVICE), data((3, 1), torch.bfloat16).fill_(0.75)
    with flag_gems.use_gems(strict=True):
        assert table.index_put_((indices(1, (3,)),), src, accumulate=True).item() == 258


@pytest.mark.gpu
@pytest.mark.parametrize("law", LAWS)
@pytest.mark.parametrize(
    ("rows", "width", "count"),
    [(1_632_960, 128, 2_000_003), (1024, 1, 4_000_000), (10**6, 3, 10**6), (64, 256, 200_000), (5000, 4096, 30_000)],
)
@pytest.mark.parametrize("ordered", [False, True])
def test_full_size(law, rows, width, count, ordered):
    table, src, index = data((rows, width)), data((count, width)), LAWS[law](rows, count)
    expected = table.index_add(0, index, src)
    with flag_gems.use_gems(strict=True), determinism(ordered):
        table.index_add_(0, index, src)
    assert torch.equal(table, expected)


SORTS = {"rank": rank_sort.plan_rank_sort, "radix": plan_radix_sort, "torch": choice.plan_torch_sort}


@planner
def sorted_by(name, rows, index, places):
    def read_back(pointer):
        out, memory = new(index.shape, pointer.dtype, HERE), Operand(index.shape, (1,), pointer)
        plan_read(access_slices(memory, 0, places, out))
        return out

    wanted = access_slices(operand((rows, 2), torch.float32), 0, index, operand((index.numel, 2), torch.float32))
    return tuple(map(read_back, SORTS[name](Rows.of(wanted))))


@pytest.mark.parametrize("name", SORTS)
@pytest.mark.parametrize(
    ("rows", "count"),
    [(1, 1), (255, 4096), (256, 4097), (511, 700), (512, 5000), (2**18, 300), *[(2**27, 40_001), (9, 40_000)] * ON_GPU],
)
@pytest.mark.usefixtures("with_smem")
@pytest.mark.sanitize
def test_every_sort_is_stable(name, rows, count):
    index = LAWS["skewed"](rows, count)
    index[-1] = rows - 1
    found, expected = sorted_by(name, rows, index, torch.arange(count, device=DEVICE)), index.sort(stable=True)
    gems_assert_equal(torch.stack(found).long(), torch.stack(expected))


@pytest.mark.parametrize("rows", [200, 600, 2**19])  # one pass, two and three
@pytest.mark.parametrize("blocks", [2, 3, *[17, 33] * ON_GPU])
@pytest.mark.usefixtures("with_smem")
@pytest.mark.sanitize
def test_few_blocks_are_sorted_in_fewer_launches(rows, blocks, launches, replan):
    replan.setattr(radix_sort, "FEW_BLOCKS", most := 2 if blocks < 4 else radix_sort.FEW_BLOCKS)
    index = LAWS["skewed"](rows, (blocks - 1) * 4096 + 1)
    found = sorted_by("radix", rows, index, torch.arange(len(index), device=DEVICE))
    gems_assert_equal(torch.stack(found).long(), torch.stack(index.sort(stable=True)))
    counts, scans, moves = (launches.kernels.count(f"gems_radix_{step}_kernel") for step in ("count", "scan", "move"))
    assert (counts, scans) == ((1, 0) if blocks <= most else (moves, moves))


@pytest.mark.parametrize("rows", [200, 600])  # one pass, and two
@pytest.mark.parametrize("descent", [None, 1, 1024, 2099])
@pytest.mark.usefixtures("with_smem")
@pytest.mark.sanitize
def test_the_check_for_sorted_keys_sees_any_descent(rows, descent, launches, replan):
    replan.setattr(radix_sort, "LEAST_ROWS_TO_CHECK", 2100)
    index = LAWS["sorted"](rows - 1, 2100) + 1
    if descent:
        index[descent] = 0
    for count in 2100, 2099:
        launches.clear()
        found = sorted_by("radix", rows, index[:count], torch.arange(count, device=DEVICE))
        gems_assert_equal(torch.stack(found).long(), torch.stack(index[:count].sort(stable=True)))
        assert launches.checks_the_order == (count == 2100)


@pytest.mark.parametrize(("picks", "columns", "sorts"), [(1, 67, False), (1, 68, False), (1, 66, True), (2, 67, True)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.sanitize
def test_one_pick_of_many_columns_needs_no_sort(picks, columns, sorts, dtype, launches, replan):
    replan.setattr(update, "MANY_COLUMNS", 67)
    table, values = data((3, columns), dtype), data((picks, columns), dtype)
    table[:, 0], values[:, 0] = 0, 2**-130  # which an atomic would flush
    assert_like_native(lambda x, i, v: x.index_put_((i,), v, accumulate=True), table, indices(3, (picks,)), values)
    assert (launches.kernels != ["gems_write_by_index_kernel"]) == sorts


@pytest.mark.parametrize("law", ["sorted", "skewed"])
@pytest.mark.usefixtures("with_smem")
@pytest.mark.sanitize
def test_short_runs_may_stay_unmerged(law, launches, replan):
    replan.setattr(update, "choose_strategy", lambda *_: "atomic")
    replan.setattr(write, "FEW_PICKS", 1)
    for module in tiling, write:
        replan.setattr(module, "SMALL", 0)
    assert_adds_exactly(700, 3, LAWS[law](700, 1101), torch.float32)
    assert launches[0].arguments["merges"][0] == tiling.THREADS


@pytest.mark.parametrize("beyond", [0, 1])
@pytest.mark.usefixtures("with_smem")
def test_both_sides_of_the_choice_of_sort(beyond, launches):
    count = choice.most_rows_by_rank(hardware(HERE)) + beyond
    with determinism(True):
        assert_adds_exactly(300, 2, indices(300, (count,)), torch.float32)
    assert launches.kernels[0] == ("gems_sort_keys_kernel" if beyond else "gems_rank_sort_kernel")


@pytest.mark.parametrize(
    ("more_rows", "count", "scans"),
    [(0, 5, True), (1, 5, False), (None, key_scan.MOST_ROWS, True), (None, key_scan.MOST_ROWS + 1, False)],
)
@pytest.mark.usefixtures("with_smem")
def test_both_sides_of_the_choice_to_sort(more_rows, count, scans, launches):
    rows = 2 if more_rows is None else key_scan.PROGRAMS_PER_SM * hardware(HERE).sms + more_rows
    with determinism(True):
        assert_adds_exactly(rows, 2, indices(rows, (count,)), torch.float32)
    assert (launches.kernels == ["gems_sum_rows_by_key_kernel"]) == scans


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1, 128])
def test_workspace_grows_with_the_indices_and_not_with_the_table(width):
    def workspace(rows, count):
        table, src, index = data((rows, width), torch.half), data((count, width), torch.half), indices(rows, (count,))
        gc.collect()  # or an earlier test's tensors, freed during the call, would count as its workspace
        torch.cuda.reset_peak_memory_stats()
        with flag_gems.use_gems(strict=True):
            table.index_put_((index,), src, accumulate=True)
        stats = torch.cuda.memory_stats()
        return stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]

    assert workspace(10**6, 10**5) <= 1.05 * workspace(10**3, 10**5)
    for count in (10**4, 10**5):
        assert workspace(10**5, 10 * count) <= 11 * workspace(10**5, count)
