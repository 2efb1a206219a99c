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
    Lookup,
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
from ..common.clear import CLEAR_BLOCK, clear

BLOCK = 1024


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

    sizes: tuple[int, ...]  # of the axes of a row's number
    strides: Strides
    lookups: tuple[Lookup, ...]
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
        lookups = tuple([index.lookup(self.unit) for index in self.access.indices])
        return Keying(sizes, strides, lookups, self.no_key, self.skipped)


def launch_on_rows(kernel: Any, programs: int, rows: Rows, /, **arguments: Any) -> None:
    """Launches a sort's first kernel, with more programs to zero the table if it is fresh.

    The sort waits mostly on latency, so the zeros come at little cost beside it.
    """
    access = rows.access
    words = access.table.span_bytes // 2 if rows.fresh else 0
    launch(
        kernel,
        programs + ceil_div(words, CLEAR_BLOCK.value),
        max_offset=maximum(access.max_offset, words),
        table=access.table.pointer.cast(torch.int16) if rows.fresh else None,
        words=words if rows.fresh else None,
        indices=access.index_pointers,
        keying=rows.keying,
        length=rows.length,
        WRAP=access.wraps,
        **arguments,
    )


def plan_keys(rows: Rows, keys: Pointer, stale: Pointer | None = None) -> None:
    launch_on_rows(gems_sort_keys_kernel, ceil_div(rows.length, BLOCK), rows, keys=keys, stale=stale, BLOCK=BLOCK)


@triton.jit
def gems_sort_keys_kernel(
    table: tl.tensor,
    keys: tl.tensor,
    indices: tl.tuple,
    keying: tl.tuple,
    length: tl.tensor,
    words: tl.tensor,
    stale: tl.tensor,
    WRAP: tl.constexpr,
    BLOCK: tl.constexpr,
    OPERATOR: tl.constexpr,
) -> None:
    """keys[row] = the key of each of `length` rows.

    The programs after those zero `words` 16-bit words of the table, if one is given. stale: see reuse.py.
    """
    if stale is not None and tl.load(stale) == 0:
        return
    beyond = tl.program_id(0) - tl.cdiv(length, BLOCK)
    if beyond >= 0:
        clear(table, words, beyond)
        return
    row = tl.program_id(0).to(length.dtype) * BLOCK + tl.arange(0, BLOCK)
    key, valid = keys_of(row, row < length, indices, keying, WRAP)
    tl.store(keys + row, key, mask=row < length)
    assert_in_bounds(row < length, valid, OPERATOR)


@triton.jit
def keys_of(row: tl.tensor, live: tl.tensor, indices: tl.tuple, keying: tl.tuple, WRAP: tl.constexpr) -> tl.tuple:
    """Each row's key, and whether its indices are in range or skipped."""
    sizes, strides, lookups, no_key, skipped = keying
    key, valid = look_up(indices, unravel(row, sizes), live, strides, lookups, WRAP, "evict_first")
    counts = valid
    if skipped is not None:  # there is one index, which is the key; it is compared before it is cut to 32 bits
        place = offset_of(unravel(row, sizes), strides.in_indices[0])
        is_skipped = live & (tl.load(indices[0] + place, mask=live, other=0, eviction_policy="evict_first") == skipped)
        counts, valid = valid & ~is_skipped, valid | is_skipped
    return tl.where(counts, key, no_key), valid
