"""Sums each row's terms in registers, and updates the row from there, in an order that the keys alone decide.

A thread group takes an equal chunk of the sorted terms, so skew hardly matters. A row belongs to the chunk in which
its terms begin. Those that reach into a later chunk are that chunk's head, and a first launch sums every head.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ...runtime.operand import Operand
from ...runtime.sizes import ceil_div, floor_pow2, isqrt, maximum
from ...runtime.tracing import launch, workspace
from ..common.features import Extents
from ..common.search import count_below
from .groups import Groups, load_row, store_row, thread_group
from .rules import WHOLE_ROWS, Rule, Targets, apply_rule, load_state, width_of
from .terms import Terms

HEAD_UNROLL = tl.constexpr(8)  # terms in flight
FEWEST_STEPS = 16
HEAD_BYTES_A_TERM = 24  # which the sort has needed too


def choose_steps(length: int, extents: Extents) -> int:
    """The walks through a chunk and through a hub's heads are alike at about the root of the hub's terms."""
    steps = maximum(FEWEST_STEPS, isqrt(length // extents.tables) // 8, 4 * extents.widest // HEAD_BYTES_A_TERM)
    return ceil_div(steps, HEAD_UNROLL.value) * HEAD_UNROLL.value


def choose_unroll(rule: Rule) -> int:
    """An update's terms in flight. Each has its row and state, whose registers could hold further warps instead."""
    return {"sgd": 4, "norm": 4, "rowwise_adagrad": 1}.get(rule.NAME, 2)


def plan_table_update(targets: Targets, rule: Rule, terms: Terms, gradient: Operand, extents: Extents) -> None:
    groups, steps = Groups.of(extents, gradient, rule.NAME in WHOLE_ROWS), choose_steps(terms.length, extents)
    chunks, strips = ceil_div(terms.length, steps), ceil_div(extents.widest, groups.columns)
    with_idle_groups = chunks + groups.threads
    in_common: dict[str, Any] = {
        "max_offset": maximum(extents.keys, gradient.numel, with_idle_groups * maximum(steps, extents.widest)),
        "num_warps": groups.warps(gradient),
        "heads": workspace(chunks * extents.widest, torch.float32, gradient.device),
        "terms": terms,
        "gradient": gradient,
        "targets": targets,
        "shape": (steps, floor_pow2(steps), strips, extents.widest),
        "GROUPS": groups,
    }
    programs = groups.programs(chunks) * strips
    launch(gems_table_heads_kernel, programs, **in_common)
    launch(gems_table_update_kernel, programs, rule=rule, UNROLL=choose_unroll(rule), **in_common)


@triton.jit
def gems_table_heads_kernel(
    heads: tl.tensor, terms: tl.tuple, gradient: tl.tensor, targets: tl.tuple, shape: tl.tuple, GROUPS: tl.tuple
) -> None:
    """heads[c] = the sum of the terms of chunk c whose key the chunk before it has too, if there are any.

    heads: [chunks, widest]. A chunk has `steps` terms, and `top` is the largest power of two up to that.
    """
    steps, top, strips, widest = shape
    chunk, column, first_column = thread_group(strips, GROUPS)
    start = chunk * steps
    count = _head_length(terms, start, steps, top)
    width = width_of(targets, _entry(terms.tables, start, count > 0, 0), count > 0)
    count = tl.where(first_column < width, count, 0)
    total = tl.zeros([GROUPS.threads, GROUPS.parts * GROUPS.vector], tl.float32)
    for step in range(0, tl.max(count), HEAD_UNROLL):
        for ahead in tl.static_range(HEAD_UNROLL):
            total += _term(terms, gradient, start + step + ahead, column, width, step + ahead < count, GROUPS)
    store_row(heads + chunk * widest, total, column, width, count > 0, GROUPS)


@triton.jit
def gems_table_update_kernel(
    heads: tl.tensor,
    terms: tl.tuple,
    gradient: tl.tensor,
    targets: tl.tuple,
    rule: tl.tuple,
    shape: tl.tuple,
    GROUPS: tl.tuple,
    UNROLL: tl.constexpr,
) -> None:
    """Applies the rule to each row that has terms. Shapes are as in the kernel above."""
    steps, top, strips, widest = shape
    chunk, column, first_column = thread_group(strips, GROUPS)
    start, end = chunk * steps, tl.minimum((chunk + 1) * steps, terms.length)
    start += _head_length(terms, start, steps, top)
    last_table = _entry(terms.tables, end - 1, start < end, 0)
    last_width = width_of(targets, last_table, start < end)
    is_idle = (_entry(terms.tables, start, start < end, 0) == last_table) & (last_width <= first_column)
    end = tl.where(is_idle, start, end)

    total = tl.zeros([GROUPS.threads, GROUPS.parts * GROUPS.vector], tl.float32)
    key = _entry(terms.keys, start, start < end, -1)
    for step in range(0, tl.max(end - start), UNROLL):
        # All loads come first: the compiler cannot move one above a store that might alias it.
        loaded = ()  # type: tl.tuple
        for ahead in tl.static_range(UNROLL):
            place = start + step + ahead
            live = place < end
            table = _entry(terms.tables, place, live, 0)
            next_key = _entry(terms.keys, place + 1, live & (place + 1 < terms.length), -1)
            row = (key, table, width_of(targets, table, live), live & (key != next_key))
            term = _term(terms, gradient, place, column, row[2], live, GROUPS)
            loaded += ((term, row, load_state(targets, rule, row, column, GROUPS)),)
            key = next_key
        for ahead in tl.static_range(UNROLL):
            term, row, state = loaded[ahead]
            total += term
            apply_rule(targets, rule, row, state, total, start + step + ahead, column, GROUPS)
            total = tl.where(row[3][:, None], 0, total)

    last_key = _entry(terms.keys, end - 1, start < end, -1)
    count = _heads_ahead(terms, chunk + 1, steps, last_key, (start < end) & (first_column < last_width))
    last_row = (last_key, last_table, last_width, count > 0)
    last_state = load_state(targets, rule, last_row, column, GROUPS)
    while tl.max(count) > 0:
        for ahead in tl.static_range(HEAD_UNROLL):
            total += load_row(heads + (chunk + 1 + ahead) * widest, column, last_width, ahead < count, GROUPS)
        chunk += count
        count = _heads_ahead(terms, chunk + 1, steps, last_key, count == HEAD_UNROLL)
    apply_rule(targets, rule, last_row, last_state, total, end - 1, column, GROUPS)


@triton.jit
def _entry(listed: tl.tensor, place: tl.tensor, live: tl.tensor, OTHER: tl.constexpr) -> tl.tensor:
    return tl.load(listed + place, mask=live, other=OTHER).to(place.dtype)


@triton.jit
def _head_length(terms: tl.tuple, start: tl.tensor, steps: tl.tensor, top: tl.tensor) -> tl.tensor:
    has_earlier = (start > 0) & (start < terms.length)
    size = tl.where(has_earlier, tl.minimum(steps, terms.length - start), 0)
    return count_below(terms.keys + start, size, _entry(terms.keys, start - 1, has_earlier, -1) + 1, top)


@triton.jit
def _heads_ahead(terms: tl.tuple, chunk: tl.tensor, steps: tl.tensor, key: tl.tensor, live: tl.tensor) -> tl.tensor:
    """How many of the HEAD_UNROLL chunks from `chunk` on begin with the key."""
    count = tl.zeros_like(chunk)
    for ahead in tl.static_range(HEAD_UNROLL):
        start = (chunk + ahead) * steps
        count += (live & (_entry(terms.keys, start, live & (start < terms.length), -1) == key)).to(count.dtype)
    return count


@triton.jit
def _term(
    terms: tl.tuple,
    gradient: tl.tensor,
    place: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    live: tl.tensor,
    GROUPS: tl.tuple,
) -> tl.tensor:
    term = load_row(gradient + _entry(terms.sources, place, live, 0), column, width, live, GROUPS)
    if terms.scales is not None:
        term *= tl.load(terms.scales + place, mask=live, other=0)[:, None]
    return term
