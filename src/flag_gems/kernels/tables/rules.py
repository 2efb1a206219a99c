"""What an optimizer does to a row, given the sum of its terms. The formulas are those of `torch.optim`."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ...runtime.operand import Pointer
from .groups import group_max, group_sum, load_row, store_row

WHOLE_ROWS = "rowwise_adagrad", "norm"  # the rules that sum over a row
EVERY_ROW = "momentum", "nesterov"  # those that also move a row without terms
FACTS = tl.constexpr(4)


class Rule(NamedTuple):
    """The rule "norm" changes nothing. It finds the sum of each row's powers, or for the order inf their largest."""

    NAME: str  # "sgd", "adagrad", "adam", or one of the above
    rate: float = 0.0
    eps: float = 0.0
    first: float = 0.0  # 1 - beta1, the momentum, or the order of a norm
    second: float = 0.0  # 1 - beta2, or 1 - dampening
    sign: float = 1.0  # of the gradient
    seed: int = 0  # of the rounding to 16 bits


class Targets(NamedTuple):
    """The tables, and behind them one of no width for the padding."""

    like: Pointer  # any of them
    # [tables + 1, FACTS] in int64: the width, or 0 to leave the table out, and where the row of key 0 would lie in the
    # table and in its two fp32 states. Then follows the key at which each table ends.
    facts: Pointer
    powers: Pointer | None  # for each term; the last of a row gets the result of the rule "norm"
    marks: Pointer | None  # for each key; that of a row with terms is set to 1


@triton.jit
def width_of(targets: tl.tuple, table: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(targets.facts + FACTS * table, mask=live, other=0).to(table.dtype)


@triton.jit
def load_state(targets: tl.tuple, rule: tl.tuple, row: tl.tuple, column: tl.tensor, GROUPS: tl.tuple) -> tl.tuple:
    """Pairs of where a row's weights or state begin, and what they hold.

    `row` has the keys, their tables, the widths, and whether each is wanted.
    """
    key, table, width, live = row
    number = key.to(tl.int64)
    state = ()  # type: tl.tuple
    for k in tl.static_range(3):
        if _has_state(rule.NAME, k):
            address = tl.load(targets.facts + FACTS * table + 1 + k, mask=live, other=0)
            if k == 0:
                starts = address.to(targets.like.dtype) + number * width
                state += ((starts, load_row(starts, column, width, live, GROUPS)),)
            elif rule.NAME == "rowwise_adagrad":  # one thread reads and writes it, so no other can be too late
                own = address.to(tl.pointer_type(tl.float32)) + number
                state += ((own, tl.load(own, mask=live & (column == 0) & (width > 0), other=0)),)
            else:
                wide = address.to(tl.pointer_type(tl.float32)) + number * width
                state += ((wide, load_row(wide, column, width, live, GROUPS)),)
    return state


@triton.constexpr_function
def _has_state(name: str, k: int) -> bool:
    return k < {"norm": 0, "sgd": 1, "adam": 3}.get(name, 2)


@triton.jit
def apply_rule(
    targets: tl.tuple,
    rule: tl.tuple,
    row: tl.tuple,
    state: tl.tuple,
    gradient: tl.tensor,
    place: tl.tensor,
    column: tl.tensor,
    GROUPS: tl.tuple,
) -> None:
    key, _table, width, live = row
    live &= width > 0
    if rule.NAME == "norm":
        tl.store(targets.powers + place, _powers(tl.abs(gradient), rule.first, GROUPS), mask=live & (column == 0))
    else:
        direction = rule.sign * gradient
        if rule.NAME == "adagrad":
            total = state[1][1] + direction * direction
            store_row(state[1][0], total, column, width, live, GROUPS)
            direction /= tl.sqrt(total) + rule.eps
        elif rule.NAME == "rowwise_adagrad":
            total = group_sum(state[1][1] + tl.sum(direction * direction, axis=1) / tl.maximum(width, 1), GROUPS)
            tl.store(state[1][0], total, mask=live & (column == 0))
            direction /= (tl.sqrt(total) + rule.eps)[:, None]
        elif rule.NAME == "adam":
            mean = state[1][1] + (direction - state[1][1]) * rule.first
            total = state[2][1] + (direction * direction - state[2][1]) * rule.second
            store_row(state[1][0], mean, column, width, live, GROUPS)
            store_row(state[2][0], total, column, width, live, GROUPS)
            direction = mean / (tl.sqrt(total) + rule.eps)
        elif rule.NAME != "sgd":
            velocity = rule.first * state[1][1] + rule.second * direction
            store_row(state[1][0], velocity, column, width, live, GROUPS)
            direction = direction + rule.first * velocity if rule.NAME == "nesterov" else velocity
            if place is not None:
                tl.store(targets.marks + key, 1, mask=live & (column == 0))
        weights = state[0][1] - rule.rate * direction
        if targets.like.dtype.element_ty.primitive_bitwidth == 16:
            weights = _round_at_random(weights, _noise(rule.seed, key, column, weights), targets.like.dtype.element_ty)
        store_row(state[0][0], weights, column, width, live, GROUPS)


@triton.jit
def _powers(sizes: tl.tensor, order: tl.tensor, GROUPS: tl.tuple) -> tl.tensor:
    if order == math.inf:  # as integers, among which a NaN is the largest
        found = group_max(tl.max(sizes.to(tl.int32, bitcast=True), axis=1), GROUPS).to(tl.float32, bitcast=True)
    else:
        if order == 2:
            sizes *= sizes
        elif order != 1:
            sizes = tl.where(sizes == 0, 0, tl.exp2(order * tl.log2(tl.where(sizes == 0, 1, sizes))))
        found = group_sum(tl.sum(sizes, axis=1), GROUPS)
    return found


@triton.jit
def _round_at_random(exact: tl.tensor, noise: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """To one of its two neighbours, so that the mean is exact. `noise` is uniform in [0, 1)."""
    nearest = exact.to(DTYPE)
    rounded = nearest.to(tl.float32)
    outwards = tl.where(tl.abs(exact) > tl.abs(rounded), 1, -1).to(tl.int16)
    other = (nearest.to(tl.int16, bitcast=True) + outwards).to(DTYPE, bitcast=True)
    return tl.where(noise * tl.abs(other.to(tl.float32) - rounded) < tl.abs(exact - rounded), other, nearest)


@triton.jit
def _noise(seed: tl.tensor, key: tl.tensor, column: tl.tensor, like: tl.tensor) -> tl.tensor:
    """A hash of the step and the element. `tl.rand` would take more instructions than all the rest of an update."""
    of_thread = _mixed(_mixed(key.to(tl.uint32) ^ _mixed(seed.to(tl.uint32))) + column.to(tl.uint32))
    bits = _mixed(of_thread[:, None] + tl.arange(0, like.shape[1]).to(tl.uint32)[None, :])
    return (bits >> 8).to(tl.float32) * 2.0**-24


@triton.jit
def _mixed(bits: tl.tensor) -> tl.tensor:
    """The multipliers come from the hash-prospector project, which searches for those of least bias."""
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    return bits ^ (bits >> 15)
