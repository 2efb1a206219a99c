"""A list of fp32 sums that a 16-bit table has yet to take, each in one rounding."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...runtime.device import hardware
from ...runtime.operand import Operand, Pointer
from ...runtime.plan import Int64
from ...runtime.sizes import ceil_div, maximum, minimum
from ...runtime.tracing import launch
from ..common.access import vectors
from ..common.dtypes import scaled
from ..common.pdl import follow_primary

THREADS = tl.constexpr(256)
PROGRAMS_PER_SM = 4


class LateSums(NamedTuple):
    length: Pointer  # only the device knows it
    offsets: Pointer  # of each sum's first element in the table, or -1 for none
    sums: Pointer  # [length, width]


def launch_on_list(kernel: Any, late: LateSums, items: int, /, **arguments: Any) -> None:
    """For a loop over up to that many items. Usually there are none, so the programs are few."""
    card = hardware(late.sums.buffer.device)
    programs = minimum(ceil_div(items, THREADS.value), PROGRAMS_PER_SM * card.sms)
    launch(kernel, programs, num_warps=THREADS.value // card.warp_size, launch_pdl=True, late=late, **arguments)


def plan_late_sums(
    table: Operand, late: LateSums, most: int, width: int = 1, vector: int = 1, alpha: Int64 | None = None
) -> None:
    """The list has at `most` that many sums, of `width` adjacent elements."""
    arguments = {"table": table, "alpha": alpha, "vectors_a_row": width // vector, "VECTOR": vector}
    largest = maximum(table.span, most * width)
    launch_on_list(gems_add_late_sums_kernel, late, most * width // vector, max_offset=largest, **arguments)


@triton.jit
def gems_add_late_sums_kernel(
    table: tl.tensor,
    late: tl.tuple,
    alpha: tl.tensor,
    vectors_a_row: tl.tensor,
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
        total = scaled(total, alpha)
        tl.store(places, tl.load(places, mask=live).to(tl.float32) + total, mask=live)
