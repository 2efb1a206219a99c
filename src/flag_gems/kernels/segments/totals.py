"""What a walk along a segment carries: a tuple of tiles, each with a rule by which two of its kind are joined.

The rules are those of reductions.py. If the first is "peak", its tile is a running maximum, and the others are sums
whose terms are scaled by exp(their own peak - that maximum), as a softmax needs them.
"""

import math

import triton
import triton.language as tl

from ..common.reductions import combine, identity


@triton.jit
def no_totals(THREADS: tl.constexpr, blocks: tl.tuple, DTYPE: tl.constexpr, RULES: tl.tuple) -> tl.tuple:
    totals = ()  # type: tl.tuple
    for k in tl.static_range(len(blocks)):
        if RULES[k] == "add":
            totals += (tl.zeros([THREADS, blocks[k].SPLIT.parts * blocks[k].SPLIT.vector], DTYPE),)
        else:
            totals += (
                identity(
                    [THREADS, blocks[k].SPLIT.parts * blocks[k].SPLIT.vector],
                    DTYPE,
                    "max" if RULES[k] == "peak" else RULES[k],
                ),
            )
    return totals


@triton.jit
def joined(totals: tl.tuple, terms: tl.tuple, RULES: tl.tuple) -> tl.tuple:
    if RULES[0] == "peak":
        peak = tl.maximum(totals[0], terms[0])
        earlier, later = tl.exp(totals[0] - finite_peak(peak)), tl.exp(terms[0] - finite_peak(peak))
        found = (peak,)  # type: tl.tuple
        for k in tl.static_range(1, len(totals)):
            found += (totals[k] * earlier + terms[k] * later,)
    else:
        found = ()
        for k in tl.static_range(len(totals)):
            found += (combine(totals[k], terms[k], RULES[k]),)
    return found


@triton.jit
def collapsed(totals: tl.tuple, DEPTH: tl.constexpr, LANES: tl.constexpr, RULES: tl.tuple) -> tl.tuple:
    """Joins the totals of each DEPTH neighbouring groups of LANES threads. All of them get the result."""
    found = ()  # type: tl.tuple
    for k in tl.static_range(len(totals)):
        tile = totals[k]
        if RULES[0] == "peak" and k > 0:
            tile *= tl.exp(totals[0] - finite_peak(found[0]))
        tile = tl.reshape(tile, [tile.shape[0] // (DEPTH * LANES), DEPTH, LANES * tile.shape[1]])
        if RULES[k] == "add":
            total = tl.sum(tile, 1, keep_dims=True)
        elif RULES[k] == "multiply":  # the interpreter takes seconds over a `reduce` of our own
            is_last = tl.arange(0, DEPTH)[None, :, None] == DEPTH - 1
            total = tl.sum(tl.where(is_last, tl.cumprod(tile, 1), 0), 1, keep_dims=True)
        else:
            numbers = tl.where(tile == tile, tile, 0)
            total = tl.min(numbers, 1, keep_dims=True) if RULES[k] == "min" else tl.max(numbers, 1, keep_dims=True)
            total = tl.where(tl.max((tile != tile).to(tl.int32), 1, keep_dims=True) > 0, math.nan, total)
        found += (tl.reshape(tl.broadcast_to(total, tile.shape), totals[k].shape),)
    return found


@triton.jit
def finite_peak(peak: tl.tensor) -> tl.tensor:
    """Where every score is -inf, subtracting that would give NaN."""
    return tl.where(peak == -math.inf, 0, peak)


@triton.jit
def reciprocal(total: tl.tensor) -> tl.tensor:
    """Of a softmax's sum, which is 0 only if it has no term to weigh."""
    return tl.where(total == 0, 0, 1 / tl.where(total == 0, 1, total))
