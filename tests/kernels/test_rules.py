"""Both sides of each threshold in the choice of a strategy. The rules are asked as if on an H100."""

from dataclasses import replace

import pytest
import torch

from flag_gems.kernels.bsr import block_tiles, sampled_tiles
from flag_gems.kernels.common import tiling
from flag_gems.kernels.common.access import Access, Axis, Index
from flag_gems.kernels.common.dtypes import MOST_ROUNDINGS
from flag_gems.kernels.gather import read
from flag_gems.kernels.scatter import merged_sums, private_sums, segmented_reduce, strategies, tile_sums, winners, write
from flag_gems.kernels.sort import choice
from flag_gems.kernels.sort.rows import Rows
from flag_gems.runtime.device import Hardware

from .test_engine import operand

H100 = Hardware(132, 50 << 20, 226 << 10, True, 227 << 10, is_hopper=True)
f16, f32, f64, i8 = torch.float16, torch.float32, torch.float64, torch.int8


@pytest.fixture(autouse=True)
def _on_an_h100(monkeypatch):
    for module in (merged_sums, private_sums, read, strategies, tiling, write):
        monkeypatch.setattr(module, "hardware", lambda _: H100)


def slices(bound, picks, columns=1, lines=1, dtype=f32, transposed=False):
    """Contiguous values [lines, picks, columns] go to a table [lines, bound, columns], through one list of picks."""
    table, values = operand((lines, bound, columns), dtype), operand((lines, picks, columns), dtype)
    between_lines, step = (columns, lines * columns) if transposed else (bound * columns, columns)
    axes = Axis(lines, between_lines, picks * columns, (0,)), Axis(picks, 0, columns, (1,)), Axis(columns, 1, 1, (0,))
    return Access(table, values.pointer, axes, (Index(operand((picks,), torch.int64).pointer, bound, step),))


def crossed(lines, picks=6, columns=24):
    """Each element has its own index. That is contiguous like the table, and the values are fast along the lines."""
    access = slices(1, picks, columns, lines)
    strides = (1, picks * columns), (lines * columns, columns), (lines, 1)
    axes = [axis._replace(values=v, indices=(i,)) for axis, (v, i) in zip(access.axes, strides, strict=True)]
    return access._replace(axes=tuple(axes))


CACHED_LINES, LINE = H100.cache_bytes // (6 * 24 * 8), winners.LINE_BYTES // 4
BIG, LARGE_ROWS = 10**6, strategies.LARGE_BYTES // strategies.WIDE_ROW_BYTES
WIDE, SWAP_ROWS = strategies.WIDE_ROW_BYTES // 4, strategies.MANY_SWAPS // strategies.SWAP_WIDTH
MANY, OFTEN = winners.LEAST_POSITIONS, private_sums.MANY_REPEATS
FEW_LINES = private_sums.FEW_WAVES * private_sums.RESIDENT * H100.sms // 8
SUM_ROWS, RANKED = strategies.LARGE_SUM_BYTES // strategies.WIDE_ROW_BYTES, choice.most_rows_by_rank(H100)
LONG, LONG_ROWS = strategies.LONG_ROW_BYTES // 4, strategies.LARGE_BYTES // strategies.LONG_ROW_BYTES
THRESHOLDS = {  # the reduction, a call that stays atomic, its neighbour, and the neighbour's strategy
    "large": ("max", slices(10**5, LARGE_ROWS - 1, WIDE), slices(10**5, LARGE_ROWS, WIDE), "sorted"),
    "large sums": ("add", slices(10**5, SUM_ROWS - 1, WIDE), slices(10**5, SUM_ROWS, WIDE), "sorted"),
    "a rank sort": ("add", slices(999, RANKED + 1, 512), slices(999, RANKED, 512), "sorted"),
    "16 bits": ("add", slices(10**5, LARGE_ROWS, 64), slices(10**5, LARGE_ROWS, 64, dtype=f16), "sorted"),
    "wide": ("max", slices(10**5, BIG, WIDE - 4), slices(10**5, BIG, WIDE), "sorted"),
    "aligned": ("max", slices(10**5, SUM_ROWS, WIDE + 1), slices(10**5, SUM_ROWS, WIDE + 4), "sorted"),
    "ragged sums": ("add", slices(10**5, SUM_ROWS // 2 - 1, 63), slices(10**5, SUM_ROWS // 2, 65), "sorted"),
    "long rows": ("add", slices(10**5, 10**5, LONG - 4), slices(10**5, 10**5, LONG), "grouped"),
    "many long rows": ("add", slices(10**5, LONG_ROWS - 1, LONG), slices(10**5, LONG_ROWS, LONG), "grouped"),
    "few repeats": ("add", *[slices(9999, 9999 * strategies.FEW_REPEATS + k, LONG) for k in (1, 0)], "grouped"),
    "repeating": ("add", slices(SUM_ROWS, SUM_ROWS, WIDE), slices(SUM_ROWS, SUM_ROWS + 1, WIDE), "sorted"),
    "crowded product": ("multiply", slices(9, 9 * strategies.CROWDED - 1), slices(9, 9 * strategies.CROWDED), "sorted"),
    "many products": ("multiply", slices(BIG, SWAP_ROWS - 1, 16), slices(BIG, SWAP_ROWS, 16), "sorted"),
    "wide products": ("multiply", slices(BIG, BIG, 15), slices(BIG, BIG, 16), "sorted"),
    "roundings": ("add", *[slices(999, MOST_ROUNDINGS + k, 16, dtype=f16) for k in (0, 1)], "merged"),
    "narrow integers": ("add", slices(99, 98, dtype=i8), slices(99, 99, dtype=i8), "widened"),
    "a term a slot": ("add", slices(99, 98, lines=9999), slices(99, 99, lines=9999), "private"),
    "a vector a slot": ("add", slices(99, 395, 4, 9999), slices(99, 396, 4, 9999), "private"),
    "within a sector": ("add", slices(9, 99, 8, 999), slices(9, 99, 7, 999), "private"),
    "scalar atomics": ("add", slices(9, 9 * OFTEN - 1, 999, 1, f64), slices(9, 9 * OFTEN, 999, 1, f64), "private"),
    "transposed": ("add", *[slices(9, 9 * OFTEN - k, 1, 9999, transposed=True) for k in (1, 0)], "private"),
    "shared memory": ("add", slices(57_853, BIG, lines=200), slices(57_852, BIG, lines=200), "private"),
    "a full card": ("add", slices(30_000, 30_000, lines=9), slices(30_000, 30_000, lines=99), "private"),
    "a lone term": ("add", crossed(BIG, 1, 1), crossed(BIG, 2, 1), "private"),
    "few picks": ("add", *[slices(2, private_sums.FEW_PICKS - k, lines=9999) for k in (1, 0)], "private"),
    "few waves": ("add", slices(2, 8, lines=FEW_LINES), slices(2, 8, lines=FEW_LINES + 1), "private"),
    "short lines": ("add", slices(8, 15, lines=9999), slices(9, 15, lines=9999), "private"),
    "sectors read twice": ("add", crossed(CACHED_LINES + 1), crossed(CACHED_LINES), "private"),
    "many writes": (None, slices(9, MANY // 4 - 1, 4), slices(9, MANY // 4, 4), "winners"),
    "wide writes": (None, slices(9, MANY, 3), slices(9, MANY, 4), "winners"),
    "overwritten": (None, slices(BIG, 4 * BIG - 1, 8), slices(BIG, 4 * BIG, 8), "winners"),
    "scattered": (None, slices(16_001, 1000, lines=9999), slices(16_000, 1000, lines=9999), "winners"),
    "long lines": (None, slices(LINE, 4, lines=BIG), slices(LINE + 1, 4, lines=BIG), "winners"),
    "full short lines": (None, slices(LINE, LINE - 1, lines=BIG), slices(LINE, LINE, lines=BIG), "winners"),
}


@pytest.mark.parametrize("name", THRESHOLDS)
def test_strategies(name):
    reduce, *sides, strategy = THRESHOLDS[name]
    assert [strategies.choose_strategy(side, reduce, deterministic=False) for side in sides] == ["atomic", strategy]


ACCUMULATOR = H100.cache_bytes // 4 // strategies.SMALL_ACCUMULATOR
WITHOUT_STALLS = {  # a 16-bit sum, with its strategy on an H100 and on an A100
    "a small call": (slices(BIG, 1000, 64), "merged", "merged"),
    "too many picks for one launch": (slices(ACCUMULATOR, 10**5), "widened", "widened"),
    "rows": (slices(10**5, 10**5, 64), "grouped", "widened"),
    "rows into a table beyond the cache": (slices(BIG // 2, 10**5, 64), "grouped", "sorted"),
    "few rows into a huge table": (slices(100 * BIG, 10**5, 64), "sorted", "sorted"),
    "short lines": (slices(9999, 99, lines=9999), "merged", "merged"),
    "many lines with one index": (slices(99_999, 9999, lines=999), "compensated", "merged"),
    "elements into a table that stays cached": (slices(6 * BIG, BIG), "widened", "widened"),
    "elements into a larger one": (slices(30 * BIG, BIG), "compensated", "sorted"),
    "more elements than that": (slices(30 * BIG, 60 * BIG), "widened", "widened"),
}


@pytest.mark.parametrize("name", WITHOUT_STALLS)
def test_strategies_of_16_bit_sums(name, monkeypatch):
    access, on_hopper, on_ampere = WITHOUT_STALLS[name]
    table = access.table._replace(pointer=access.table.pointer.cast(torch.bfloat16))
    access = access._replace(table=table, values=access.values.cast(torch.bfloat16))
    assert strategies.choose_strategy(access, "add", deterministic=False) == on_hopper
    for module in merged_sums, write:
        monkeypatch.setattr(module, "hardware", lambda _: replace(H100, has_vector_atomics=False))
    assert strategies.choose_strategy(access, "add", deterministic=False) == on_ampere


def test_without_vector_atomics_a_warps_adds_are_adjacent(monkeypatch):
    assert write.has_vector_atomics(rows := slices(9, 9, 64))
    monkeypatch.setattr(write, "hardware", lambda _: replace(H100, has_vector_atomics=False))
    assert not write.has_vector_atomics(rows)
    assert [write.has_atomic_add(slices(9, 9, dtype=dtype)) for dtype in (f32, f16, torch.bfloat16)] == [1, 1, 0]


def test_a_mean_of_few_long_groups_is_sorted():
    sides = slices(96, 40_000, 200), slices(9999, 40_000, 200), slices(96, 9999, 200), slices(96, BIG, 16)
    assert [strategies.sorting_pays_for_means(side) for side in sides] == [True, False, False, False]


def test_very_long_rows_are_read_a_strip_of_each_at_a_time():
    sides = [read.tile_read(slices(128, 128, columns)) for columns in (1 << 16, 1 << 20)]
    assert [len(side.limits) > 1 for side in sides] == [False, True]


def test_sparse_winners_need_keys_without_gaps():
    def strategy(between_planes, between_columns):
        axes = Axis(50, between_planes, 32_000, (500,)), Axis(64, between_columns, 500, (0,)), Axis(500, 0, 1, (1,))
        return strategies.choose_strategy(slices(1000, 1, lines=50 * 64)._replace(axes=axes), None, deterministic=False)

    assert [strategy(64_000, 1000), strategy(1000, 50_000)] == ["atomic", "winners"]


def test_only_sums_without_repeats_stay_atomic():
    sparse = slices(BIG, BIG, WIDE)
    assert [strategies.choose_strategy(sparse, reduce, False) for reduce in ("add", "min")] == ["atomic", "sorted"]


@pytest.mark.parametrize("arguments", [{"mean": True}, {"old": "dropped"}, {"old": "absent"}])
def test_sums_that_save_passes_may_be_sparse(arguments):
    sides = [slices(bound, 9, lines=BIG) for bound in (9 * private_sums.SPARSEST + 1, 9 * private_sums.SPARSEST)]
    assert [private_sums.private_sums_pay(side, **arguments) for side in sides] == [False, True]


def test_a_sparse_new_result_is_private_only_beyond_the_cache():
    sides = [slices(4, 1, lines=H100.cache_bytes // 32 + beyond) for beyond in (0, 1)]
    assert [private_sums.private_sums_pay(side, old="absent") for side in sides] == [False, True]


@pytest.mark.parametrize(
    ("reduce", "plain", "merged"),
    [
        ("add", slices(9, BIG, write.NARROW + 1), slices(9, BIG, write.NARROW - 1)),
        (None, slices(9, BIG, 4 * write.NARROW + 4), slices(9, BIG, 4 * write.NARROW)),
    ],
)
def test_only_narrow_rows_are_merged(reduce, plain, merged):
    assert [write.merging_pays(side, reduce, tiling.tile(side)) for side in (plain, merged)] == [False, True]
    assert not write.merging_pays(merged, "max", tiling.tile(merged))


@pytest.mark.parametrize(
    ("unfused", "fused"),
    [
        ((4, 1, 2**20 + 1), (400, 100, 2**20 + 1)),  # tiles with too little to write
        ((63, 9, 2**20 + 1), (64, 9, 2**20 + 1)),  # and either side of LEAST_FILL
        ((45, 23_000, 1, 104), (45, 230, 1, 104)),  # threads with too much to add
    ],
)
def test_fusing_a_gradient(unfused, fused):
    assert [fuses(by_element(*unfused)), fuses(by_element(*fused))] == [False, True]


def test_a_large_gradient_of_whole_sectors_is_not_fused():
    assert [fuses(slices(400, 100, columns, lines=1000)) for columns in (8, 7)] == [False, True]


def by_element(*sizes, **options):
    access = slices(*sizes, **options)
    return access._replace(axes=tuple(axis._replace(indices=(axis.values,)) for axis in access.axes))


def fuses(access):
    sums = tile_sums.Sums(access, 1, access.table.shape, f32)
    return tile_sums.fusing_pays(sums, tile_sums.choose_tile(sums, H100), H100)


def test_a_sparse_gradient_is_not_fused_in_ragged_strips():
    sides = (16_000, 4000, 877), (16_000, 4001, 877), (16_000, 4000, 880)
    assert [fuses(by_element(*sizes)) for sizes in sides] == [False, True, True]


def test_a_gradient_is_not_fused_across_its_values():
    def with_stride(stride):
        lines, picks, columns = (access := by_element(40_000, 20_000, lines=99)).axes
        return access._replace(axes=(lines._replace(values=1), picks._replace(values=stride), columns))

    assert [fuses(with_stride(stride)) for stride in (8, 7)] == [False, True]


def test_copies_let_strips_stay_wide():
    def strip(repeats):
        return private_sums.choose_tile(slices(100, 100 * repeats, 1056), False, "kept").strip

    assert [strip(2 * private_sums.TERMS_A_COPY - k) for k in (1, 0)] == [8, 16]


def test_ragged_strips_are_read_only_where_they_help():
    def is_in_strips(bound, columns):
        return read.tile_read(by_element(bound, 9999, columns)).radices.leading[0].size == read.STRIP

    in_l1, in_l2 = read.L1_BYTES // (8 * read.STRIP), H100.cache_bytes // tiling.CACHE_SHARE // (4 * 99)
    assert [is_in_strips(bound, 99) for bound in (in_l1, in_l1 + 1, in_l2, in_l2 + 1)] == [True, False, False, True]
    assert is_in_strips(in_l2, 96)


def test_lines_beyond_the_l1_cache_share_long_indices():
    def is_by_lines(bound, picks):
        return len(read.tile_read(slices(bound, picks, lines=16)).limits) > 1

    bound, picks = read.L1_BYTES // 4, H100.cache_bytes // tiling.CACHE_SHARE // 32
    sides = (bound, picks + 1), (bound + 1, picks), (bound + 1, picks + 1)
    assert [is_by_lines(*sizes) for sizes in sides] == [False, False, True]


def test_indices_stay_cached_only_if_a_large_read_returns_to_them():
    small = tiling.SMALL * H100.sms // 2
    sides = slices(9, small, lines=2), slices(9, small + 1, 2), slices(9, small + 1, lines=2)
    assert [read.tile_read(side).REREADS for side in sides] == [False, False, True]


def test_writes_take_no_strip_far_beyond_the_cache():
    least = write.STRIP_BYTES // 4
    assert [write.choose_strip(cached, f32) for cached in (least // 2 - 1, least // 2, 2 * least)] == [
        0,
        least,
        2 * least,
    ]


def test_short_runs_are_merged_only_in_the_narrowest_rows():
    def nearness(repeats, columns, make=slices):
        access = make(10**5, 10**5 * repeats, columns)
        return write.merge_distance(access, "add", tiling.tile(access))

    long, narrowest = write.LONG_RUN, write.NARROWEST
    sides = (long - 1, narrowest + 1), (long, narrowest + 1), (long - 1, narrowest)
    assert [nearness(*side) for side in sides] == [tiling.THREADS, 1, 1]
    assert nearness(*sides[0], by_element) == 1


def test_a_few_duplicates_stay_unmerged_where_their_queue_would_be_short():
    def few(picks, method="add"):
        return write.few_duplicates(access := slices(BIG, picks), method, tiling.tile(access))

    assert few(10**4) > few(10**6) > few(10**7) == few(10**4, "swap") == 0


def patch_of_write(bound, picks, lines, index_strides):
    """The picks and lines that threads take together, where the values are fast along the lines."""
    by_line, by_pick = index_strides
    axes = Axis(lines, bound, 1, (by_line,)), Axis(picks, 0, lines, (by_pick,))
    radices = tiling.tile(slices(bound, picks, lines=lines)._replace(axes=axes), steps=1).radices
    first, second, *_ = [radix.size for radix in radices.leading] + [radices.last]
    return first, second


def test_a_warp_follows_an_index_that_is_fast_along_the_picks():
    layouts = (9999, 1), (1, 99), (0, 1)
    assert [patch_of_write(99, 9999, 99, strides) for strides in layouts] == [(32, 8), (8, 32), (8, 32)]


def test_revisited_lines_are_written_as_few_at_a_time_as_stay_cached():
    bound = H100.cache_bytes // (8 * 4) + 8
    picks = tiling.REVISITS * bound // 8
    sides = (bound, picks), (bound, picks - 1), (bound - 8, picks)
    assert [patch_of_write(*sizes, 8, (0, 1))[1] for sizes in sides] == [2, 8, 8]


def sampled_split(nnz, terms, columns=64, batches=1):
    shape = block_tiles.Shape(f16, (128, 128), 16, nnz * 8, nnz, on_tensor_cores=True, in_vectors=True)
    return sampled_tiles.choose_sampled_tile(shape, terms, columns, batches, H100)[1]


def test_only_a_short_last_wave_of_one_matrix_is_split():
    wave, terms = 2 * H100.sms, 4 * sampled_tiles.SHORTEST_SHARE
    assert [sampled_split(2 * wave + last, terms) for last in (1, 66)] == [(4, 2 * wave), (2, 2 * wave)]
    assert [sampled_split(2 * wave + last, terms).shares for last in (0, 67)] == [1, 1]
    assert sampled_split(2 * wave + 1, terms, batches=2).shares == 1


def test_sampled_sums_are_split_while_they_are_long_and_the_card_has_room():
    def splits(*sizes):
        return sampled_split(*sizes).shares

    long = 2 * sampled_tiles.SHORTEST_SHARE
    assert [splits(nnz, 9 * long) for nnz in (44, 45, 66, 67)] == [3, 2, 2, 1]
    assert [splits(32, long - k) for k in (1, 0)] == [1, 2]
    assert [splits(32, 9 * long, columns) for columns in (2, 3)] == [1, 2]


def test_only_wide_rows_without_vectors_are_ragged():
    assert [segmented_reduce.has_ragged_rows(Rows.of(slices(9, 9, width))) for width in (63, 65, 66)] == [
        False,
        True,
        False,
    ]


def split(rows, width, dtype=f32):
    settings = H100, segmented_reduce.STRIP_BYTES, segmented_reduce.UNROLL
    return segmented_reduce.choose_split(rows, Rows.of(slices(9, rows, width, dtype=dtype)), *settings, first=True)


def test_one_group_walks_few_rows_only_if_their_columns_fill_the_card():
    threads = segmented_reduce.THREADS
    columns = segmented_reduce.WAVES * segmented_reduce.RESIDENT * threads * H100.sms
    assert [split(18, columns + k, f16).lanes for k in (-1, 1)] == [32, threads]
    assert [split(segmented_reduce.MOST_STEPS + k, columns + 1, f16).lanes for k in (0, 1)] == [threads, threads // 2]


def test_narrow_groups_take_few_steps():
    most, a_lane = segmented_reduce.MOST_STEPS, segmented_reduce.STEPS_A_LANE
    assert [split(10**8, 4 * lanes).steps for lanes in (1, 8, 16, 32)] == [a_lane, 8 * a_lane, most, most]


def test_strips_narrow_until_their_programs_fill_the_card():
    assert [split(rows, 128).lanes for rows in (20_000, 10_000, 5000)] == [32, 16, 8]
