"""A list of fp32 sums that a 16-bit table has yet to take, each in one rounding."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...runtime.device import hardware
from ...runtime.operand import Operand, Pointer
from ...runtime.plan import Int64
from ...runtime.sizes import ceil_div, maximum, minimum
from ...runtime.tracing import launch
from ..common.access import vectors
from ..common.dtypes import from_bits
from ..common.pdl import chained, follow_primary

THREADS = 256
PROGRAMS_PER_SM = 4


class LateSums(NamedTuple):
    length: Pointer  # only the device knows it
    offsets: Pointer  # of each sum's first element in the table, or -1 for none
    sums: Pointer  # [length, width]


def programs_for(items: int, table: Operand) -> int:
    """For a loop over up to that many items. Usually there are none, so the programs are few."""
    return minimum(ceil_div(items, THREADS), PROGRAMS_PER_SM * hardware(table.device).sms)


def plan_late_sums(
    table: Operand, late: LateSums, most: int, width: int = 1, vector: int = 1, alpha: Int64 | None = None
) -> None:
    """The list has at `most` that many sums, of `width` adjacent elements."""
    launch(
        gems_add_late_sums_kernel,
        programs_for(most * width // vector, table),
        max_offset=maximum(table.span, most * width),
        num_warps=THREADS // hardware(table.device).warp_size,
        table=table.pointer,
        late=late,
        alpha=alpha,
        vectors_a_row=width // vector,
        THREADS=THREADS,
        VECTOR=vector,
        **chained(table.device),
    )


@triton.jit
def gems_add_late_sums_kernel(
    table: tl.tensor,
    late: tl.tuple,
    alpha: tl.tensor,
    vectors_a_row: tl.tensor,
    THREADS: tl.constexpr,
    VECTOR: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """table[offsets[i] : offsets[i] + width] += alpha * sums[i], for `LateSums` whose offsets differ."""
    length, offsets, sums = late
    follow_primary(USE_PDL)
    items = tl.load(length).to(vectors_a_row.dtype) * vectors_a_row
    for first in range(tl.program_id(0).to(items.dtype) * THREADS, items, tl.num_programs(0) * THREADS):
        item = first + tl.arange(0, THREADS)
        offset = tl.load(offsets + item // vectors_a_row, mask=item < items, other=-1)
        places, live = vectors(table + offset + item % vectors_a_row * VECTOR, VECTOR), (offset >= 0)[:, None]
        total = tl.load(vectors(sums + item * VECTOR, VECTOR), mask=live)
        if alpha is not None:
            total *= from_bits(alpha, tl.float32)
        tl.store(places, tl.load(places, mask=live).to(tl.float32) + total, mask=live)
