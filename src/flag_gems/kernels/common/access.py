"""One description of every indexed access.

An access has an iteration space of some axes. At each position it pairs an element of `values`, found by strides
alone, with an element of `table`, found by strides plus `index * step` for each index tensor.

Kernels take it as `Tiles` or as a `Keying`, with axes fastest first and strides in elements.
No field of a tuple that a kernel takes is called `values`, which Triton's own tuples have.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...runtime.operand import Operand, Pointer, alignment_of
from ...runtime.plan import Int64
from ...runtime.sizes import gcd, maximum, minimum


class Axis(NamedTuple):
    size: int
    table: int  # this and the rest are strides, in elements
    values: int
    indices: tuple[int, ...]

    @property
    def leading_stride(self) -> int:
        """The stride of the first operand that moves, of the values, the indices and the table."""
        return self.values or maximum(0, *self.indices) or self.table

    def in_steps_of(self, positions: int) -> "Axis":
        indices = tuple([stride * positions for stride in self.indices])
        return Axis(self.size, self.table * positions, self.values * positions, indices)

    @property
    def is_column(self) -> bool:
        return bool(self.table) and not any(self.indices)

    @property
    def has_own_indices(self) -> bool:
        return bool(self.table) and any(self.indices)


class Strides(NamedTuple):
    """Each has an entry for each axis."""

    in_table: tuple[int, ...]
    in_values: tuple[int, ...]
    in_indices: tuple[tuple[int, ...], ...]


class Extent(NamedTuple):
    size: int
    stride: int


class Index(NamedTuple):
    pointer: Pointer
    bound: int
    step: int
    # For a flat index into a strided table: all axes but the slowest, which `step` is for.
    inner: tuple[Extent, ...] = ()

    @property
    def extents(self) -> list[Extent]:
        return [*self.inner, Extent(self.bound // math.prod([size for size, _ in self.inner]), self.step)]

    def in_units_of(self, unit: int) -> "Index":
        inner = tuple([Extent(size, stride // unit) for size, stride in self.inner])
        return self._replace(step=self.step // unit, inner=inner)


class Access(NamedTuple):
    table: Operand
    values: Pointer | Int64 | None  # a scalar is its bits, and None serves a sort
    axes: tuple[Axis, ...]
    indices: tuple[Index, ...]
    wraps: bool = False  # whether negative indices count from the end
    vectorizes: bool = True  # whether neighbours may move at once, where alignment allows

    def cast(self, dtype: torch.dtype) -> tuple[Pointer, Any]:
        """The table and the values, for a kernel that takes them as `dtype`."""
        values = self.values.cast(dtype) if isinstance(self.values, Pointer) else self.values
        return self.table.pointer.cast(dtype), values

    def with_scalar(self, bits: Int64) -> "Access":
        return self._replace(values=bits, axes=tuple([axis._replace(values=0) for axis in self.axes]))

    @property
    def positions(self) -> int:
        return math.prod([axis.size for axis in self.axes])

    @property
    def destinations(self) -> int:
        """How many elements of the table the access can reach."""
        sizes = [axis.size for axis in self.axes if axis.table] + [index.bound for index in self.indices]
        return math.prod(sizes)

    @property
    def picks(self) -> int:
        """How many positions could all have one destination."""
        return math.prod([axis.size for axis in self.axes if not axis.table])

    @property
    def step(self) -> int:
        """The least that an index moves in the table."""
        return minimum(*[index.step for index in self.indices] or [0])

    @property
    def width(self) -> int:
        """How many elements of the table share an index."""
        return math.prod([axis.size for axis in self.axes if axis.is_column])

    @property
    def row_bytes(self) -> int:
        """How many adjacent bytes of the table share an index."""
        axes = coalesce([axis for axis in self.axes if axis.is_column])
        return self.table.dtype.itemsize * (axes[0].size if axes and axes[0].table == 1 else 1)

    @property
    def line_bytes(self) -> int:
        """How much of the table the indices can reach from one position."""
        return self.table.dtype.itemsize * math.prod([index.bound for index in self.indices])

    @property
    def max_offset(self) -> int:
        """No offset into any operand, and no count of positions, is larger."""
        dense = sum([(axis.size - 1) * maximum(axis.values, *axis.indices) for axis in self.axes])
        return maximum(dense, self.table.span, self.positions)


def widest_vector(pointers: Sequence[Pointer], *extents: int) -> int:
    """How many elements can move at once from these pointers, at offsets that are sums of multiples of `extents`."""
    return int(gcd(maximum(alignment_of(*pointers) // pointers[0].dtype.itemsize, 1), *extents))


def coalesce(axes: Iterable[Axis]) -> list[Axis]:
    """The same positions on as few axes as possible, the fastest-moving one first."""
    return merge_neighbours(sorted(axes, key=_slowness))


def walking_order(access: Access) -> list[Axis]:
    """As `coalesce`. But where the values are the same for every row, only the table has an order worth following."""
    rows = [axis for axis in access.axes if axis.size > 1 and not axis.is_column]
    if not rows or any(axis.values for axis in rows):
        return coalesce(access.axes)
    between_rows = minimum(*[axis.table or access.step for axis in rows])
    within: list[Axis] = []
    rest: list[Axis] = []
    for axis in access.axes:
        (within if axis.is_column and axis.table < between_rows else rest).append(axis)
    return coalesce(within) + coalesce(rest)


def merge_neighbours(axes: Iterable[Axis]) -> list[Axis]:
    """As `coalesce`, for axes that come fastest first and must keep their order."""
    merged: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if merged:
            last = merged[-1]
            if axis[1:] == last.in_steps_of(last.size)[1:]:
                merged[-1] = last._replace(size=last.size * axis.size)
                continue
        merged.append(axis)
    return merged


def axes_of(table: Operand) -> list[Axis]:
    """Those along which it is counted as if it were flat, fastest first."""
    dims = [Axis(size, stride, 0, ()) for size, stride in zip(table.shape, table.strides, strict=True)]
    return merge_neighbours(reversed(dims)) or [Axis(1, 1, 0, ())]


def _slowness(axis: Axis) -> int:
    """A run of the table under one index goes first."""
    return 0 if axis.table == 1 and not any(axis.indices) else axis.leading_stride


def vectorize(access: Access, axes: list[Axis], widest: int = 0) -> int:
    """How many neighbours on the first of `axes` share an index and can move at once. It then counts vectors.

    The answer divides `widest`.
    """
    if not (axes and access.vectorizes) or axes[0].table != 1 or any(axes[0].indices):
        return 1
    if isinstance(access.values, Pointer) and axes[0].values != 1:
        return 1
    starts = [index.step for index in access.indices]
    for axis in axes[1:]:
        starts += axis.table, axis.values
    pointers = [item for item in (access.table.pointer, access.values) if isinstance(item, Pointer)]
    vector = widest_vector(pointers, axes[0].size, widest, *starts)
    axes[0] = Axis(axes[0].size // vector, vector, vector, axes[0].indices)
    return vector


def vector_of(*matrices: Operand) -> int:
    """How many neighbours in a row of each matrix can move at once."""
    if any(matrix.strides[1] != 1 for matrix in matrices):
        return 1
    extents = [extent for matrix in matrices for extent in (matrix.shape[1], matrix.strides[0])]
    return widest_vector([matrix.pointer for matrix in matrices], *extents)


def strides_of(axes: Iterable[Axis]) -> Strides:
    table, values, *indices = zip(*[(axis.table, axis.values, *axis.indices) for axis in axes], strict=True)
    return Strides(table, values, tuple(indices))


@triton.jit
def unravel(number: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """The coordinates of a flat position, on axes that are listed fastest first."""
    position = ()  # type: tl.tuple
    for axis in tl.static_range(len(sizes) - 1):
        position = position + (number % sizes[axis],)  # noqa: RUF005 (Triton has no starred expressions)
        number = number // sizes[axis]
    return position + (number,)  # noqa: RUF005


@triton.jit
def look_up(access: tl.tuple, position: tl.tuple, live: tl.tensor, EVICTION: tl.constexpr) -> tl.tuple:
    """Offsets in the table, and which lanes are live with every index in range. Only those may touch it."""
    in_table, valid = offset_of(position, access.strides.in_table), live
    for k in tl.static_range(len(access.indices)):
        pointer, bound, step, inner = access.indices[k]
        place = offset_of(position, access.strides.in_indices[k])
        index = tl.load(pointer + place, mask=live, other=0, eviction_policy=EVICTION)
        if access.WRAP:
            index = tl.where(index < 0, index + bound, index)
        valid = valid & (index >= 0) & (index < bound)
        number = index.to(step.dtype)
        for axis in tl.static_range(len(inner)):
            size, stride = inner[axis]
            in_table += number % size * stride
            number //= size
        in_table += number * step
    return in_table, valid


@triton.jit
def offset_of(position: tl.tuple, strides: tl.tuple) -> tl.tensor:
    offset = position[0] * strides[0]
    for axis in tl.static_range(1, len(strides)):
        offset += position[axis] * strides[axis]
    return offset


@triton.jit
def vectors(starts: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """[n] aligned pointers -> [n, VECTOR] pointers that compile to one instruction a row."""
    BYTES: tl.constexpr = VECTOR * starts.dtype.element_ty.primitive_bitwidth // 8
    return tl.multiple_of(starts[:, None] + tl.arange(0, VECTOR)[None, :], [1, BYTES])


@triton.jit
def assert_in_bounds(live: tl.tensor, valid: tl.tensor, OPERATOR: tl.constexpr) -> None:
    tl.device_assert(live == valid, OPERATOR + ": index out of bounds")
