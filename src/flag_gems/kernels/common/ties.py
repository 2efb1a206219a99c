"""Tells which terms of a maximum or a minimum were equal to it, by computing them again."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...runtime.operand import Operand, Pointer
from .access import vectors
from .dtypes import widen


class Side(NamedTuple):
    """One end of the edges. Both are contiguous."""

    matrix: Operand  # [nodes, width]
    weights: Pointer | None  # [edges, heads]


def pointers_of(ties: tuple[Side, ...]) -> tuple[Any, ...]:
    """A kernel tests the first for None, since Triton 3.6 cannot test a tuple that holds None."""
    return tuple([part for side in ties for part in (side.matrix.pointer, side.weights)]) or (None,)


@triton.jit
def are_tied(
    ties: tl.tuple, starts: tl.tuple, weight: tl.tensor, mask: tl.tensor, VECTOR: tl.constexpr, OR_NAN: tl.constexpr
) -> tl.tensor:
    """[n, VECTOR]: whether two sides agree, each at its `starts` and scaled by the weight of that number."""
    first = _term(ties[0], ties[1], starts[0], weight, mask, VECTOR)
    tied = first == _term(ties[2], ties[3], starts[1], weight, mask, VECTOR)
    return tied | (first != first) if OR_NAN else tied


@triton.jit
def _term(
    matrix: tl.tensor, weights: tl.tensor, start: tl.tensor, weight: tl.tensor, mask: tl.tensor, VECTOR: tl.constexpr
) -> tl.tensor:
    term = tl.load(vectors(matrix + start, VECTOR), mask=mask[:, None], other=0)
    if weights is not None:  # rounded, as the extreme was when it was stored
        term = (widen(term) * widen(tl.load(weights + weight, mask=mask, other=0))[:, None]).to(term.dtype)
    return widen(term)
