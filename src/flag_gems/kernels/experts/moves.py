"""Moves features between tokens and their pairs' rows. A program has one token, so nothing is sorted or atomic."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...runtime.device import hardware
from ...runtime.operand import Operand, Pointer
from ...runtime.sizes import ceil_div, ceil_pow2, maximum, minimum
from ...runtime.tracing import launch
from ..common.access import assert_in_bounds, vector_of, vectors
from ..common.dtypes import widen

MOST_THREADS, MOST_UNROLL = 128, 8


class Pairs(NamedTuple):
    """All are contiguous."""

    tokens: Pointer  # [tokens, width]
    rows: Pointer  # [tokens * k, width]
    weights: Pointer | None  # [tokens, k], unless all are 1
    places: Pointer | None  # as `Routes` has them, unless the rows are in the order of the pairs
    length: int  # tokens * k
    k: int
    width: int


def plan_move(job: str, tokens: Operand, rows: Operand, weights: Operand | None, places: Operand | None) -> None:
    """The job "spread" writes the rows, "combine" the tokens, and "dots" the weights."""
    (count, width), vector, warp = rows.shape, int(vector_of(tokens, rows)), hardware(rows.device).warp_size
    threads, k = int(minimum(maximum(ceil_pow2(width // vector), warp), MOST_THREADS)), count // tokens.shape[0]
    pairs = Pairs(tokens.pointer, rows.pointer, weights and weights.pointer, places and places.pointer, count, k, width)
    arguments: dict[str, Any] = {"max_offset": rows.numel + threads * vector, "pairs": pairs, "VECTOR": vector}
    arguments |= {"THREADS": threads, "UNROLL": minimum(ceil_pow2(k), MOST_UNROLL)}
    if job == "dots":
        launch(gems_token_dots_kernel, tokens.shape[0], **arguments)
    else:
        strips = ceil_div(width, threads * vector)
        launch(gems_move_tokens_kernel, tokens.shape[0] * strips, strips=strips, JOB=job, **arguments)


@triton.jit
def gems_move_tokens_kernel(
    pairs: tl.tuple,
    strips: tl.tensor,
    JOB: tl.constexpr,
    THREADS: tl.constexpr,
    VECTOR: tl.constexpr,
    UNROLL: tl.constexpr,
    OPERATOR: tl.constexpr,
) -> None:
    """rows[places[t, j]] = weights[t, j] * tokens[t], or tokens[t] = the sum over j of weights[t, j] * that row.

    The row of a pair that no expert takes is written as zeros, and never read.
    """
    program = tl.program_id(0).to(strips.dtype)
    token, column = program // strips, (program % strips * THREADS + tl.arange(0, THREADS)) * VECTOR
    own, inside = vectors(pairs.tokens + token * pairs.width + column, VECTOR), (column < pairs.width)[:, None]
    if JOB == "spread":
        features = widen(tl.load(own, mask=inside))
    else:
        features = widen(tl.zeros([THREADS, VECTOR], pairs.rows.dtype.element_ty))
    for first in range(0, pairs.k, UNROLL):
        for ahead in tl.static_range(UNROLL):
            row, exists, is_taken = _row_of(pairs, token, first + ahead)
            weight = 1
            if pairs.weights is not None:
                weight = tl.load(pairs.weights + token * pairs.k + first + ahead, mask=is_taken, other=0)
                weight = weight.to(features.dtype)
            theirs = vectors(pairs.rows + row * pairs.width + column, VECTOR)
            if JOB == "spread":
                tl.store(theirs, tl.where(is_taken, features * weight, 0), mask=inside & exists)
            else:
                features += widen(tl.load(theirs, mask=inside & is_taken, other=0)) * weight
    if JOB == "combine":
        tl.store(own, features, mask=inside)
    _check_places(pairs, token, UNROLL, OPERATOR)


@triton.jit
def gems_token_dots_kernel(
    pairs: tl.tuple, THREADS: tl.constexpr, VECTOR: tl.constexpr, UNROLL: tl.constexpr, OPERATOR: tl.constexpr
) -> None:
    """weights[t, j] = tokens[t] · rows[places[t, j]], or 0 if no expert takes the pair."""
    token = tl.program_id(0).to(pairs.k.dtype)
    for first in range(0, pairs.k, UNROLL):
        totals = ()  # type: tl.tuple
        for _ in tl.static_range(UNROLL):
            totals += (tl.zeros([THREADS], pairs.weights.dtype.element_ty),)
        for start in range(0, pairs.width, THREADS * VECTOR):
            column = start + tl.arange(0, THREADS) * VECTOR
            inside = (column < pairs.width)[:, None]
            features = widen(
                tl.load(vectors(pairs.tokens + token * pairs.width + column, VECTOR), mask=inside, other=0)
            )
            later = ()  # type: tl.tuple
            for ahead in tl.static_range(UNROLL):
                row, _exists, is_taken = _row_of(pairs, token, first + ahead)
                theirs = tl.load(
                    vectors(pairs.rows + row * pairs.width + column, VECTOR), mask=inside & is_taken, other=0
                )
                later += (totals[ahead] + tl.where(is_taken, tl.sum(features * widen(theirs), axis=1), 0),)
            totals = later
        for ahead in tl.static_range(UNROLL):
            tl.store(
                pairs.weights + token * pairs.k + first + ahead, tl.sum(totals[ahead]), mask=first + ahead < pairs.k
            )
    _check_places(pairs, token, UNROLL, OPERATOR)


@triton.jit
def _row_of(pairs: tl.tuple, token: tl.tensor, slot: tl.tensor) -> tl.tuple:
    """A pair's row, whether there is such a row, and whether an expert takes it."""
    place = token * pairs.k + slot
    if pairs.places is not None:
        place = tl.load(pairs.places + place, mask=slot < pairs.k, other=0).to(token.dtype)
    row = tl.where(place < 0, -1 - place, place)
    exists = (slot < pairs.k) & (row < pairs.length)
    return row, exists, exists & (place >= 0)


@triton.jit
def _check_places(pairs: tl.tuple, token: tl.tensor, UNROLL: tl.constexpr, OPERATOR: tl.constexpr) -> None:
    """Last, since no load is moved past an assert."""
    if pairs.places is not None:
        for first in range(0, pairs.k, UNROLL):
            slot = first + tl.arange(0, UNROLL)
            assert_in_bounds(slot < pairs.k, _row_of(pairs, token, slot)[1], OPERATOR)
