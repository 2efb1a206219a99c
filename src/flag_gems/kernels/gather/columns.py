"""Moves a thread's columns of a row: one vector, or where alignment forbids that, four that lie a thread group apart.

`columns` is (each thread's first column, the row's width, the threads of a group).
"""

import triton
import triton.language as tl

from ..common.access import vectors

SPREAD = 4


@triton.jit
def load_columns(
    starts: tl.tensor, stride: tl.tensor, columns: tl.tuple, mask: tl.tensor, COLUMNS: tl.constexpr, APART: tl.constexpr
) -> tl.tensor:
    """[threads, COLUMNS], from the rows at `starts`. What is masked or beyond the row reads as 0."""
    column, width, lanes = columns
    if APART:
        # Joined, since Triton would share the columns of one load among threads.
        parts = ()  # type: tl.tuple
        for k in tl.static_range(COLUMNS):
            own = column + k * lanes
            parts += (tl.load(starts + own * stride, mask=mask & (own < width), other=0),)
        found = tl.reshape(tl.join(tl.join(parts[0], parts[2]), tl.join(parts[1], parts[3])), [mask.shape[0], COLUMNS])
    else:
        found = tl.load(vectors(starts + column * stride, COLUMNS), mask=(mask & (column < width))[:, None], other=0)
    return found


@triton.jit
def store_columns(starts: tl.tensor, items: tl.tensor, columns: tl.tuple, mask: tl.tensor, APART: tl.constexpr) -> None:
    """The reverse, for contiguous rows."""
    column, width, lanes = columns
    if APART:
        even, odd = tl.split(tl.reshape(items, [mask.shape[0], 2, 2]))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        parts = (first, second, third, fourth)
        for k in tl.static_range(len(parts)):
            tl.store(starts + column + k * lanes, parts[k], mask=mask & (column + k * lanes < width))
    else:
        tl.store(vectors(starts + column, items.shape[1]), items, mask=(mask & (column < width))[:, None])
