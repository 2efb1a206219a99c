"""Momentum moves every row. This updates those that have no terms, which update.py has left unmarked."""

import triton
import triton.language as tl

from ...runtime.operand import Operand
from ...runtime.sizes import ceil_div, floor_pow2
from ...runtime.tracing import launch
from ..common.features import Extents
from ..common.search import count_below
from .groups import Groups, thread_group
from .rules import FACTS, Rule, Targets, apply_rule, load_state, width_of

ROWS = tl.constexpr(4)  # of a thread group, all in flight


def plan_idle_rows(targets: Targets, rule: Rule, gradient: Operand, extents: Extents) -> None:
    groups = Groups.of(extents, gradient)
    strips = ceil_div(extents.widest, groups.columns)
    launch(
        gems_table_idle_rows_kernel,
        groups.programs(ceil_div(extents.keys, ROWS.value)) * strips,
        max_offset=extents.keys + ROWS.value * groups.threads,
        num_warps=groups.warps(gradient),
        targets=targets,
        rule=rule,
        shape=(extents.keys, extents.tables, floor_pow2(extents.tables), strips),
        GROUPS=groups,
    )


@triton.jit
def gems_table_idle_rows_kernel(targets: tl.tuple, rule: tl.tuple, shape: tl.tuple, GROUPS: tl.tuple) -> None:
    """Applies the rule, with a gradient of zero, to each row that is not marked."""
    keys, tables, top, strips = shape
    group, column, _first = thread_group(strips, GROUPS)
    loaded = ()  # type: tl.tuple
    for ahead in tl.static_range(ROWS):
        key = group * ROWS + ahead
        table = count_below(targets.facts + FACTS * (tables + 1), tables, key + 1, top)
        live = tl.load(targets.marks + key, mask=key < keys, other=1) == 0
        row = (key, table, width_of(targets, table, live), live)
        loaded += ((row, load_state(targets, rule, row, column, GROUPS)),)
    for ahead in tl.static_range(ROWS):
        row, state = loaded[ahead]
        apply_rule(targets, rule, row, state, tl.zeros_like(state[0][1]), None, column, GROUPS)
