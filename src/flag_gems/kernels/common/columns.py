"""Moves a thread's columns of a row: one vector, or where alignment forbids that, four that lie apart.

Those four are described by `parts`: an (offset, whether it lies inside the row) for each.
"""

import triton
import triton.language as tl

from .access import offset_of, unravel, vectors

SPREAD = 4


@triton.jit
def parts_of(column: tl.tensor, distance: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tuple:
    """Of the four columns from `column` on, `distance` apart, in a row whose axes are listed fastest first."""
    parts = ()  # type: tl.tuple
    for k in tl.static_range(4):
        position = unravel(column + k * distance, sizes)
        parts += ((offset_of(position, strides), position[len(sizes) - 1] < sizes[len(sizes) - 1]),)
    return parts


@triton.jit
def load_parts(starts: tl.tensor, parts: tl.tuple, mask: tl.tensor, EVICTION: tl.constexpr) -> tl.tensor:
    """[threads, 4], from the rows at `starts`. What is masked or beyond the row reads as 0."""
    found = ()  # type: tl.tuple
    for k in tl.static_range(4):
        found += (tl.load(starts + parts[k][0], mask=mask & parts[k][1], other=0, eviction_policy=EVICTION),)
    # Joined, since Triton would share the columns of one load among threads.
    return tl.reshape(tl.join(tl.join(found[0], found[2]), tl.join(found[1], found[3])), [mask.shape[0], 4])


@triton.jit
def store_parts(starts: tl.tensor, items: tl.tensor, parts: tl.tuple, mask: tl.tensor) -> None:
    even, odd = tl.split(tl.reshape(items, [mask.shape[0], 2, 2]))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    apart = (first, second, third, fourth)
    for k in tl.static_range(4):
        tl.store(starts + parts[k][0], apart[k], mask=mask & parts[k][1])


@triton.jit
def load_columns(
    starts: tl.tensor, stride: tl.tensor, columns: tl.tuple, mask: tl.tensor, COLUMNS: tl.constexpr, APART: tl.constexpr
) -> tl.tensor:
    """[threads, COLUMNS]. `columns` is (each thread's first column, the row's width, how far they lie APART)."""
    column, width, distance = columns
    if APART:
        found = load_parts(starts, parts_of(column, distance, (width,), (stride,)), mask, "")
    else:
        found = tl.load(vectors(starts + column * stride, COLUMNS), mask=(mask & (column < width))[:, None], other=0)
    return found


@triton.jit
def store_columns(starts: tl.tensor, items: tl.tensor, columns: tl.tuple, mask: tl.tensor, APART: tl.constexpr) -> None:
    """The reverse, for contiguous rows."""
    column, width, distance = columns
    if APART:
        store_parts(starts, items, parts_of(column, distance, (width,), (1,)), mask)
    else:
        tl.store(vectors(starts + column, items.shape[1]), items, mask=(mask & (column < width))[:, None])
