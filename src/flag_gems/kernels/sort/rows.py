"""An access seen as rows, each of which goes to one place in the table, and the integer key of that place."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...runtime.operand import Operand, Pointer
from ...runtime.sizes import ceil_div, gcd, maximum
from ...runtime.tracing import INT32_LIMIT, launch
from ..common.access import (
    Access,
    Axis,
    Index,
    Strides,
    assert_in_bounds,
    coalesce,
    look_up,
    merge_neighbours,
    offset_of,
    strides_of,
    unravel,
    vectorize,
)
from ..common.clear import Zeros, clear

BLOCK = tl.constexpr(1024)


class Sorted(NamedTuple):
    """Both have `Rows.length` elements of `Rows.key_dtype`."""

    keys: Pointer
    order: Pointer  # the number of the row that each key came from

    @classmethod
    def of(cls, both: Operand) -> "Sorted":
        """`both` is contiguous, and its first two rows are these."""
        return cls(both.pointer, both.pointer + both.shape[1])


class Keying(NamedTuple):
    """How a kernel finds the key of a row. Offsets in the table are in units."""

    length: int  # how many rows there are
    sizes: tuple[int, ...]  # of the axes of a row's number
    strides: Strides
    indices: tuple[Index, ...]
    WRAP: bool  # as `Access.wraps`
    no_key: int
    skipped: int | None


class Rows(NamedTuple):
    access: Access
    axes: list[Axis]  # those of a row's number, fastest first; rows are numbered in the caller's order
    columns: list[Axis]  # those on which no index changes; the first counts vectors
    vector: int
    unit: int  # a key times this is an offset in the table
    no_key: int  # the key of rows that go nowhere, larger than any other
    skipped: int | None  # a key whose rows are to go nowhere; it may lie outside the table
    fresh: bool  # whether the table is new, dense memory that must be zero where no row goes
    is_often_sorted: bool = False  # whether a sort should look first if it is needed

    @classmethod
    def of(cls, access: Access, skipped: int | None = None, fresh: bool = False, widest: int = 0) -> "Rows":
        padding = [Axis(1, 0, 0, (0,) * len(access.indices))]
        axes = merge_neighbours([axis for axis in reversed(access.axes) if not axis.is_column]) or padding
        columns = coalesce([axis for axis in access.axes if axis.is_column]) or padding
        both = columns + axes
        vector = vectorize(access, both, widest)
        extents = [(axis.size, axis.table) for axis in axes] + [e for index in access.indices for e in index.extents]
        unit = maximum(gcd(*[stride for _, stride in extents]), 1)
        no_key = 1 + sum([(size - 1) * stride for size, stride in extents]) // unit
        return cls(access, axes, both[: len(columns)], vector, unit, no_key, skipped, fresh)

    @property
    def length(self) -> int:
        return math.prod([axis.size for axis in self.axes])

    @property
    def width(self) -> int:
        """In elements."""
        return self.access.width

    @property
    def are_contiguous(self) -> bool:
        """Whether each is, in the table and in the values."""
        return len(self.columns) == 1 and self.columns[0].table == self.columns[0].values == self.vector

    @property
    def key_dtype(self) -> torch.dtype:
        return torch.int32 if maximum(self.no_key, self.length) < INT32_LIMIT else torch.int64

    @property
    def column_axes(self) -> tuple[Any, ...]:
        """The vectors in a row, the sizes of the column axes, and their strides in the table and in the values."""
        return self.width // self.vector, tuple([axis.size for axis in self.columns]), *strides_of(self.columns)[:2]

    @property
    def keying(self) -> Keying:
        sizes = tuple([axis.size for axis in self.axes])
        strides = strides_of([axis._replace(table=axis.table // self.unit) for axis in self.axes])
        indices = tuple([index.in_units_of(self.unit) for index in self.access.indices])
        return Keying(self.length, sizes, strides, indices, self.access.wraps, self.no_key, self.skipped)


def rows_of_index(index: Operand, bound: int) -> Rows:
    """Their keys are the entries of this vector. A sort needs only the shape of its table."""
    table, axis = Operand((bound,), (1,), index.pointer), Axis(index.numel, 0, 0, index.strides)
    return Rows.of(Access(table, None, (axis,), (Index(index.pointer, bound, 1),), vectorizes=False))


def launch_on_keys(kernel: Any, programs: int, rows: Rows, /, **arguments: Any) -> None:
    launch(kernel, programs, max_offset=rows.access.max_offset, keying=rows.keying, **arguments)


def launch_sort(kernel: Any, programs: int, rows: Rows, /, **arguments: Any) -> None:
    """Launches a sort's first kernel, with more programs to zero the table if it is fresh.

    The sort waits mostly on latency, so the zeros come at little cost beside it.
    """
    zeros = Zeros.of(rows.access.table) if rows.fresh else None
    launch_on_keys(kernel, programs + (zeros.programs if zeros else 0), rows, zeros=zeros, **arguments)


def plan_keys(rows: Rows, keys: Pointer, stale: Pointer | None = None, presorted: Sorted | None = None) -> None:
    """If `stale` points at 0, nothing is done. With `presorted`, it is set instead unless that is the rows' sort."""
    copy = presorted.keys if presorted and presorted.keys is not keys else None
    arguments = {"keys": keys, "stale": stale, "copy": copy, "order": presorted and presorted.order}
    launch_sort(gems_sort_keys_kernel, ceil_div(rows.length, BLOCK.value), rows, **arguments)


@triton.jit
def gems_sort_keys_kernel(
    zeros: tl.tuple,
    keys: tl.tensor,
    keying: tl.tuple,
    stale: tl.tensor,
    copy: tl.tensor,
    order: tl.tensor,
    OPERATOR: tl.constexpr,
) -> None:
    """keys[row] = the key of each row. The programs after those write the `zeros`.

    With `order`, stale[0] = 1 if any key is less than the one before it, and otherwise order[row] = row.
    """
    if order is None and stale is not None and tl.load(stale) == 0:
        return
    beyond = tl.program_id(0) - tl.cdiv(keying.length, BLOCK)
    if beyond >= 0:
        clear(zeros, beyond)
        return
    first, lane = tl.program_id(0).to(keying.length.dtype) * BLOCK, tl.arange(0, BLOCK)
    row = first + lane
    live = row < keying.length
    key, valid = keys_of(row, live, keying)
    if order is not None:
        earlier = first - 1 + tl.arange(0, 1)
        earlier_key, _valid = keys_of(tl.maximum(earlier, 0), earlier < keying.length, keying)
    tl.store(keys + row, key, mask=live)
    if order is not None:
        before = tl.where(lane == 0, earlier_key, tl.gather(key, tl.maximum(lane - 1, 0), axis=0))
        if tl.max((key < before).to(tl.int32)) > 0:
            tl.store(stale, 1, mask=tl.load(stale, cache_modifier=".cg") == 0)
        else:
            tl.store(order + row, row, mask=live)
            if copy is not None:
                tl.store(copy + row, key, mask=live)
    assert_in_bounds(live, valid, OPERATOR)


@triton.jit
def keys_of(row: tl.tensor, live: tl.tensor, keying: tl.tuple) -> tl.tuple:
    """Each row's key, and whether its indices are in range or skipped."""
    position = unravel(row, keying.sizes)
    key, valid = look_up(keying, position, live, "evict_first")
    counts = valid
    if keying.skipped is not None:  # there is one index, which is the key; it is compared before it is cut to 32 bits
        place = keying.indices[0].pointer + offset_of(position, keying.strides.in_indices[0])
        is_skipped = live & (tl.load(place, mask=live, other=0, eviction_policy="evict_first") == keying.skipped)
        counts, valid = valid & ~is_skipped, valid | is_skipped
    return tl.where(counts, key, keying.no_key), valid
