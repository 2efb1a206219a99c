"""Thread groups, each of which takes one row of a table at a time, or a strip of that row."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...runtime.device import hardware
from ...runtime.fallback import UnsupportedError
from ...runtime.operand import Operand
from ...runtime.sizes import ceil_div, ceil_pow2, gcd, minimum
from ..common.access import widest_vector
from ..common.columns import load_columns, parts_for, store_columns
from ..common.features import Extents

VECTOR = 4  # as many fp32 sums as one instruction moves, whatever the dtype of the tables
STRIP_LANES, MOST_LANES = 32, 512


class Groups(NamedTuple):
    threads: int  # one warp if the lanes allow, so that a program waits for few other groups and needs no barrier
    lanes: int  # threads of a group
    vector: int  # columns.py describes this and the next
    parts: int

    @classmethod
    def of(cls, extents: Extents, gradient: Operand, whole_rows: bool = False) -> "Groups":
        vector = int(widest_vector([gradient.pointer], gcd(extents.granule, VECTOR)))
        width = extents.widest if whole_rows else extents.mean_width
        parts = parts_for(width // vector, 4 * vector)
        lanes = ceil_pow2(ceil_div(width, vector * parts))
        lanes = int(lanes if whole_rows else minimum(lanes, STRIP_LANES))
        if lanes > MOST_LANES:
            raise UnsupportedError(f"rows of over {MOST_LANES * VECTOR} elements")
        return cls(max(lanes, hardware(gradient.device).warp_size), lanes, vector, parts)

    @property
    def columns(self) -> int:
        """Of a strip."""
        return self.lanes * self.vector * self.parts

    def programs(self, groups: int) -> int:
        return ceil_div(groups, self.threads // self.lanes)

    def warps(self, gradient: Operand) -> int:
        return self.threads // hardware(gradient.device).warp_size


@triton.jit
def thread_group(strips: tl.tensor, GROUPS: tl.tuple) -> tl.tuple:
    """Each thread's group, counted over all programs, its first column, and the first column of the strip."""
    thread, program = tl.arange(0, GROUPS.threads), tl.program_id(0).to(strips.dtype)
    first = program % strips * (GROUPS.lanes * GROUPS.vector * GROUPS.parts)
    group = program // strips * (GROUPS.threads // GROUPS.lanes) + thread // GROUPS.lanes
    return group, first + thread % GROUPS.lanes * GROUPS.vector, first


@triton.jit
def load_row(starts: tl.tensor, column: tl.tensor, width: tl.tensor, live: tl.tensor, GROUPS: tl.tuple) -> tl.tensor:
    """Each thread's columns of the row that begins at `starts`, in fp32, or zeros."""
    spread = (width - column, GROUPS.lanes * GROUPS.vector, 1)
    return load_columns(starts + column, spread, live & (column < width), GROUPS).to(tl.float32)


@triton.jit
def store_row(
    starts: tl.tensor, items: tl.tensor, column: tl.tensor, width: tl.tensor, live: tl.tensor, GROUPS: tl.tuple
) -> None:
    spread = (width - column, GROUPS.lanes * GROUPS.vector, 1)
    store_columns(starts + column, items, spread, live & (column < width), GROUPS)


@triton.jit
def group_sum(own: tl.tensor, GROUPS: tl.tuple) -> tl.tensor:
    """Every thread gets the sum of its group's numbers."""
    by_group = tl.reshape(own, [GROUPS.threads // GROUPS.lanes, GROUPS.lanes])
    return tl.reshape(tl.broadcast_to(tl.sum(by_group, axis=1, keep_dims=True), by_group.shape), own.shape)


@triton.jit
def group_max(own: tl.tensor, GROUPS: tl.tuple) -> tl.tensor:
    by_group = tl.reshape(own, [GROUPS.threads // GROUPS.lanes, GROUPS.lanes])
    return tl.reshape(tl.broadcast_to(tl.max(by_group, axis=1, keep_dims=True), by_group.shape), own.shape)
