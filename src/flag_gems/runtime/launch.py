"""Compiles a kernel once for all lengths, and launches it with as little host time as possible."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton

from .device import (
    GPU_COUNT,
    INTERPRETED,
    KNOWN_TRITON,
    TRITON_RELEASE,
    hardware,
    vendor_name,
)
from .layout import Layout, ceil_div

Launch = Callable[..., None]

# Leaves room for a tile that hangs over the end of an axis.
INT32_REACH = 2**31 - 2**20
# A kernel must ask for more shared memory than 48 KB when it is loaded, and then gives up most of its L1 cache.
ORDINARY_SHARED_BYTES = 48 * 1024


class Call(NamedTuple):
    """A kernel whose parameters are `operands`, then `scalars`, then `constants`."""

    kernel: Any
    programs: int
    # What each launch passes, nested as the kernel takes it: a dtype stands for an address, `int` for 64 bits,
    # and None for an operand that this variant lacks.
    operands: tuple[Any, ...]
    # Integers, tuples of them and None. Integers never cause a compilation, whatever their values.
    scalars: tuple[Any, ...]
    constants: tuple[Any, ...]
    # The largest offset that the kernel computes. It decides between 32-bit and 64-bit scalars.
    reach: int
    warps: int = 4
    scratchpad: int = 0  # bytes for `shared_memory`, a multiple of 16
    registers: int | None = None  # a thread's allowance on NVIDIA; by default the assembler saves them
    stages: int | None = None  # how many steps of a loop around `tl.dot` have their loads in flight

    @property
    def wide(self) -> bool:
        return self.reach >= INT32_REACH


def bind(call: Call, where: torch.device) -> Launch:
    """Returns a function that takes the call's operands and launches it on `where`'s current stream."""
    if INTERPRETED:
        from .interpreter import interpret

        return functools.partial(interpret, call)
    return _bind_compiled(call, where)  # pragma: no cover - needs a GPU


def _bind_compiled(call: Call, where: torch.device) -> Launch:  # pragma: no cover - needs a GPU's stream
    index, programs, tail = where.index, call.programs, call.scalars + call.constants
    compiled = _load(index, call.kernel, _stand_ins(call), call.warps, call.registers, call.stages)
    if call.scratchpad and compiled.metadata.shared + call.scratchpad + 16 > ORDINARY_SHARED_BYTES:
        compiled = _load_with_all_shared_memory(compiled, where)
    start, head = _entry_point(compiled, call.scratchpad)
    current_stream = torch._C._cuda_getCurrentRawStream

    def launch(*operands: Any) -> None:
        start(programs, 1, 1, current_stream(index), *head, *operands, *tail)

    return _on_device(launch, index)


def skip(*operands: Any) -> None:
    """The launch of a plan that has nothing to do."""


def allocator(layout: Layout) -> Callable[[], torch.Tensor]:
    """Returns a function that allocates an uninitialised tensor with this layout."""
    shape, strides, dtype, where = layout
    # Inductor's way around the dispatcher, which is half the cost of an allocation.
    direct = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
    if where.type == "cuda" and direct is not None:  # pragma: no cover - allocates on a GPU
        return _on_device(functools.partial(direct, tuple(shape), strides, dtype), where.index)
    return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=where)


def compile_call(call: Call) -> Any:
    """Compiles the call for Triton's active target, without running it."""
    return _compile(call.kernel, _stand_ins(call), call.warps, call.registers, call.stages)


def _on_device(function: Callable[..., Any], index: int) -> Callable[..., Any]:  # pragma: no cover - picks a GPU
    if GPU_COUNT == 1:
        return function
    current_device = torch._C._cuda_getDevice

    def guarded(*arguments: Any) -> Any:
        if current_device() == index:
            return function(*arguments)
        with torch.cuda.device(index):
            return function(*arguments)

    return guarded


@dataclass(frozen=True)
class _UnalignedPointer:
    """Kernels state alignment themselves, where their plan has checked it."""

    dtype: torch.dtype

    def data_ptr(self) -> int:
        return 1


# Triton compiles anew for integers that are 1 or multiples of 16, and do_not_specialize
# does not reach into tuples. So it is shown these values, and launched with the real ones.
_ANY_INT32, _ANY_INT64 = 3, 2**32 + 3


@functools.cache
def _operand_stand_in(operand: Any) -> Any:
    if type(operand) is tuple:
        return tuple(map(_operand_stand_in, operand))
    return None if operand is None else _ANY_INT64 if operand is int else _UnalignedPointer(operand)


def _scalar_stand_ins(scalars: tuple[Any, ...], value: int) -> tuple[Any, ...]:
    return tuple([value if type(item) is int else item and _scalar_stand_ins(item, value) for item in scalars])


def _stand_ins(call: Call) -> tuple[Any, ...]:
    scalars = _scalar_stand_ins(call.scalars, _ANY_INT64 if call.wide else _ANY_INT32)
    return _operand_stand_in(call.operands) + scalars + call.constants


def _compile(kernel: Any, stand_ins: tuple[Any, ...], warps: int, registers: int | None, stages: int | None) -> Any:
    is_nvidia = triton.runtime.driver.active.get_current_target().backend == "cuda"
    options = {"num_warps": warps, "maxnreg": registers} if is_nvidia else {"num_warps": warps}
    if stages:
        options["num_stages"] = stages
    # Device asserts need debug; the overflow checks that come with it cost time.
    return kernel.warmup(*stand_ins, grid=(1,), debug=True, sanitize_overflow=False, enable_fp_fusion=True, **options)


@functools.cache
def _load(index: int, kernel: Any, stand_ins: tuple[Any, ...], *options: Any) -> Any:  # pragma: no cover - onto a GPU
    with torch.cuda.device(index):
        compiled = _compile(kernel, stand_ins, *options)
        if KNOWN_TRITON:
            compiled._init_handles()
        return compiled


@functools.cache
def _load_with_all_shared_memory(compiled: Any, where: torch.device) -> Any:  # pragma: no cover - onto a GPU
    second = copy.copy(compiled)
    second.module = None
    second.metadata = compiled.metadata._replace(shared=hardware(where).scratchpad_bytes)
    with torch.cuda.device(where):
        second._init_handles()
    return second


def _entry_point(compiled: Any, scratchpad: int) -> tuple[Launch, tuple[Any, ...]]:  # pragma: no cover - on a GPU
    """The cheapest known way into a kernel, and the arguments that it takes after the grid and the stream."""
    if not KNOWN_TRITON:
        return lambda x, y, z, stream, *arguments: compiled[x, y, z](*arguments, stream=stream), ()
    run, metadata = compiled.run, compiled.packed_metadata
    if scratchpad:
        warps, clusters, own_bytes = metadata
        metadata = (warps, clusters, ceil_div(own_bytes, 16) * 16 + scratchpad)
    no_hooks = (None, None, None)
    if TRITON_RELEASE == (3, 6) and vendor_name == "nvidia" and not run.profile_scratch_size:
        flags = (run.launch_cooperative_grid, run.launch_pdl)
        return run.launch, (compiled.function, *flags, None, None, metadata, *no_hooks)
    return run, (compiled.function, metadata, *no_hooks)
