"""Numbers the runs of equal keys among sorted ones, and lists the key of each."""

from typing import Any

import torch
import triton
import triton.language as tl

from ...runtime.operand import Pointer
from ...runtime.sizes import ceil_div
from ...runtime.tracing import launch, workspace
from ..masked.ranks import plan_starts

BLOCK = tl.constexpr(1024)


def plan_runs(keys: Pointer, length: int, distinct: Pointer, total: Pointer) -> Pointer:
    """Returns the number of each key's run. `distinct` gets the runs' keys, and the int64 `total` their count."""
    blocks, where = ceil_div(length, BLOCK.value), keys.buffer.device
    starts, numbers = workspace(blocks + 1, torch.int64, where), workspace(length, keys.dtype, where)
    arguments: dict[str, Any] = {"max_offset": length, "starts": starts, "keys": keys, "length": length}
    launch(gems_run_counts_kernel, blocks, **arguments)
    plan_starts(starts, blocks, total)
    launch(gems_run_numbers_kernel, blocks, numbers=numbers, distinct=distinct, **arguments)
    return numbers


@triton.jit
def gems_run_counts_kernel(starts: tl.tensor, keys: tl.tensor, length: tl.tensor) -> None:
    """starts[b] = how many runs begin in block b of the `length` keys."""
    _, _key, begins = _keys_of_block(keys, length)
    tl.store(starts + tl.program_id(0), tl.sum(begins.to(tl.int32)))


@triton.jit
def gems_run_numbers_kernel(
    numbers: tl.tensor, distinct: tl.tensor, starts: tl.tensor, keys: tl.tensor, length: tl.tensor
) -> None:
    """numbers[i] = the run of keys[i], and distinct[numbers[i]] = keys[i]. starts[b] runs begin before block b."""
    place, key, begins = _keys_of_block(keys, length)
    number = tl.load(starts + tl.program_id(0)).to(length.dtype) + tl.cumsum(begins.to(tl.int32), 0) - 1
    tl.store(numbers + place, number, mask=place < length)
    tl.store(distinct + number, key, mask=begins)


@triton.jit
def _keys_of_block(keys: tl.tensor, length: tl.tensor) -> tl.tuple:
    """Their places, the keys, and whether each begins a run. No key is negative."""
    place = tl.program_id(0).to(length.dtype) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(keys + place, mask=place < length, other=-1)
    return place, key, key != tl.load(keys + place - 1, mask=(place > 0) & (place < length), other=-1)
