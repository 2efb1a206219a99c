"""Gives each pair a row of its own, so that each expert's rows lie together."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...runtime.operand import Operand, Pointer
from ...runtime.sizes import ceil_div, floor_pow2, maximum
from ...runtime.tracing import launch
from ..common.pdl import follow_primary
from ..common.search import count_below
from ..sort.choice import plan_sort
from ..sort.rows import rows_of_index

BLOCK = tl.constexpr(256)


class Routes(NamedTuple):
    """All are contiguous, and in int32."""

    offsets: Pointer  # at which each expert's rows end
    experts: Pointer  # of each row
    places: Pointer  # each pair's row, or -1 - that if no expert here takes the pair


def plan_routes(routes: Routes, keys: Operand, experts: int) -> None:
    """`keys` has each pair's expert, or `experts` for none."""
    pairs, by_expert = keys.numel, plan_sort(rows_of_index(keys, experts + 1))
    launch(
        gems_route_tokens_kernel,
        ceil_div(maximum(pairs, experts), BLOCK.value),
        max_offset=2 * maximum(pairs, experts),
        launch_pdl=True,
        routes=routes,
        by_expert=by_expert,
        shape=(pairs, experts, floor_pow2(pairs)),
    )


@triton.jit
def gems_route_tokens_kernel(routes: tl.tuple, by_expert: tl.tuple, shape: tl.tuple, USE_PDL: tl.constexpr) -> None:
    """A thread serves the row and the expert that have its number."""
    pairs, experts, top = shape
    first = tl.program_id(0).to(pairs.dtype) * BLOCK
    own = first + tl.arange(0, BLOCK)
    follow_primary(USE_PDL)
    key, pair = tl.load(by_expert.keys + own, mask=own < pairs), tl.load(by_expert.order + own, mask=own < pairs)
    tl.store(routes.experts + own, tl.minimum(key, experts), mask=own < pairs)
    tl.store(routes.places + pair, tl.where(key < experts, own, -1 - own), mask=own < pairs)
    if first < experts:
        tl.store(routes.offsets + own, count_below(by_expert.keys, pairs, own + 1, top), mask=own < experts)
