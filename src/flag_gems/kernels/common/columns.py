"""Moves a thread's columns of a row: some parts, each of which is a vector.

A thread's work on a row is shared by its columns, so it takes several parts where alignment keeps the vectors short.
They lie a thread group apart, so that each instruction covers adjacent memory.

`starts` point at each thread's first part, which the mask covers. `spread` is None if there is no other, and otherwise
(the columns from the first part to the row's end, the columns between parts, a column's stride).
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...runtime.operand import VECTOR_BYTES
from .access import vectors

LEAST_LANES = 4  # of a thread group whose threads take several parts


class Columns(NamedTuple):
    vector: int
    parts: int
    eviction: str = ""  # the cache's policy for a row that is read once


def parts_for(vectors_a_row: int, vector_bytes: int, thread_bytes: int = VECTOR_BYTES, most: int = 4) -> int:
    """So that a thread takes up to `thread_bytes` of a row. `most` is at most 8."""
    parts = min(thread_bytes // vector_bytes, most)
    while parts > 1 and vectors_a_row <= LEAST_LANES * parts // 2:
        parts //= 2
    return parts


@triton.jit
def load_columns(
    starts: tl.tensor, spread: tl.tuple, mask: tl.tensor, SPLIT: tl.tuple, EVICTION: tl.constexpr = None
) -> tl.tensor:
    """[threads, parts * vector], of any SPLIT that has the last two. What is masked or beyond the row reads as 0."""
    parts = ()  # type: tl.tuple
    for k in tl.static_range(SPLIT.parts):
        places, inside = _part(starts, spread, mask, k, SPLIT.vector)
        parts += (tl.load(places, mask=inside, other=0, eviction_policy=EVICTION),)
    # Joined, since Triton would share the columns of one load among threads.
    for _ in tl.static_range(3):
        if len(parts) > 1:
            pairs = ()  # type: tl.tuple
            for k in tl.static_range(len(parts) // 2):
                both = tl.join(parts[k], parts[k + len(parts) // 2])
                pairs += (tl.reshape(both, [both.shape[0], 2 * both.shape[1]]),)
            parts = pairs
    return parts[0]


@triton.jit
def store_columns(
    starts: tl.tensor, items: tl.tensor, spread: tl.tuple, mask: tl.tensor, SPLIT: tl.tuple, ADDS: tl.constexpr = False
) -> None:
    """The reverse. With ADDS, they are added atomically."""
    parts = (items,)
    for _ in tl.static_range(3):
        if parts[0].shape[1] > SPLIT.vector:
            evens, odds = (), ()  # type: tl.tuple, tl.tuple
            for k in tl.static_range(len(parts)):
                even, odd = tl.split(tl.reshape(parts[k], [items.shape[0], parts[k].shape[1] // 2, 2]))
                evens, odds = evens + (even,), odds + (odd,)  # noqa: RUF005 (Triton has no starred expressions)
            parts = evens + odds
    for k in tl.static_range(len(parts)):
        places, inside = _part(starts, spread, mask, k, SPLIT.vector)
        if ADDS:
            tl.atomic_add(places, parts[k], mask=inside, sem="relaxed")
        else:
            tl.store(places, parts[k], mask=inside)


@triton.jit
def _part(starts: tl.tensor, spread: tl.tuple, mask: tl.tensor, k: tl.constexpr, VECTOR: tl.constexpr) -> tl.tuple:
    if k > 0:
        left, apart, stride = spread
        starts, mask = starts + k * apart * stride, mask & (k * apart < left)
    return vectors(starts, VECTOR), mask[:, None]
