"""What a planner can ask for. Nothing happens yet: lowering.py turns the requests into a plan."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
import triton.language as tl

from .arguments import Description
from .compat import dispatcher
from .compat.compiler import parameters_of
from .device import ORDINARY_SHARED_BYTES, TRITONS_OWN_SHARED_BYTES, hardware
from .fallback import final
from .operand import Buffer, Operand, Pointer, clone_strides, contiguous_strides
from .plan import Int64, Invocation, Launch, ShapeIn, Slot, TmaOperand, Variant, is_group, leaves_of, regrouped
from .scalars import TYPE_NUMBERS, bits_as
from .sizes import Real, Size, apply, ceil_div, maximum, pinned
from .tape import Op, Tape

# Leaves room for a tile that hangs over the end of an axis.
INT32_LIMIT = 2**31 - 2**20
WORKSPACE_ALIGNMENT = 128  # a cache line


class RetryError(Exception):
    """Ends a plan whose steps change what the rest depends on. The call then starts again.

    It maps some arguments to what replaces them: a tensor, or in a list any number of them.
    """

    def __init__(self, *replacements: tuple[Operand, Sequence[Operand | Slot]]) -> None:
        self.by_buffer = {old.pointer.buffer: new for old, new in replacements}


class Trace:
    """The requests of one run of a planner."""

    def __init__(self, call: Description) -> None:
        self.tape, self.slots = Tape(len(call.inputs)), len(call.tensors)
        self.device: torch.device | None = None
        self.operator = "flag_gems"
        self.allocations: list[Operand] = []
        self.steps: list[Any] = []
        self.written: list[Operand] = []
        self.workspace: Buffer | None = None
        self.workspace_bytes = 0
        self.choices: list[tuple[str, str]] = []

    def next_slot(self) -> int:
        self.slots += 1
        return self.slots - 1

    @contextlib.contextmanager
    def taking_requests(self) -> Iterator[None]:
        before = _current.set(self)
        try:
            yield
        finally:
            _current.reset(before)


_current: ContextVar[Trace] = ContextVar("trace")
forced_choices: dict[str, str] = {}  # for every thread, since a backward pass has its own


def name_operator(name: str) -> None:
    """For the messages of device-side asserts. An in-place form shares its kernels, and so its name."""
    _current.get().operator = name.removesuffix("_")


def new(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, strides: Sequence[int] | None = None
) -> Operand:
    """An uninitialised tensor, by default contiguous."""
    current = _current.get()
    pointer = Pointer(Buffer(current.next_slot(), device), dtype)
    current.allocations.append(Operand(tuple(shape), tuple(strides or contiguous_strides(shape)), pointer))
    return current.allocations[-1]


def workspace(elements: int, dtype: torch.dtype, device: torch.device) -> Pointer:
    """Memory for kernels alone, until the call ends. All of a call's requests share one allocation."""
    current = _current.get()
    current.workspace = current.workspace or Buffer(current.next_slot(), device)
    start = current.workspace_bytes
    current.workspace_bytes += ceil_div(elements * dtype.itemsize, WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT
    return Pointer(current.workspace, dtype, start)


def invoke(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Slot:
    """Calls an overload of aten's. An operand stands for its whole tensor. The result's layout is unknown."""
    current = _current.get()
    arguments = dispatcher.in_schema_order(function, args, kwargs) if dispatcher.is_overload(function) else args
    current.steps.append(Invocation(function, arguments, Slot(current.next_slot())))
    return current.steps[-1].result


def copied(
    source: Operand, dtype: torch.dtype | None = None, device: torch.device | None = None, keep_order: bool = False
) -> Operand:
    """A copy that is contiguous, or with `keep_order` has the strides that `clone()` would give it."""
    strides = clone_strides(source) if keep_order else None
    return filled(new(source.shape, dtype or source.dtype, device or source.device, strides), source)


def filled(target: Operand, source: Operand) -> Operand:
    """`target`, after a copy of `source`, which may broadcast."""
    invoke(torch.ops.aten.copy_.default, target, source)
    return target


def as_contiguous(source: Operand, dtype: torch.dtype | None = None) -> Operand:
    """`source` itself, if it will do."""
    return source if dtype in (None, source.dtype) and source.is_contiguous else copied(source, dtype)


def expanded_copy(source: Operand, shape: Sequence[int]) -> Operand:
    """`source` broadcast to a contiguous `shape`; itself, if it will do."""
    is_whole = source.shape == tuple(shape)
    return as_contiguous(source) if is_whole else filled(new(shape, source.dtype, source.device), source)


def reshaped(source: Operand, shape: Sequence[int]) -> Operand:
    """For kernels to read, and not for `invoke`. `shape` has as many elements."""
    if source.shape == tuple(shape):
        return source
    return Operand(tuple(shape), contiguous_strides(shape), as_contiguous(source).pointer)


def zeroed(target: Operand) -> Operand:
    invoke(torch.ops.aten.zero_.default, target)
    return target


def resize_to_count(vector: Operand, count: Operand) -> None:
    """Gives a new vector the length that kernels have written to the int64 `count`. The planner never learns it."""
    invoke(torch.ops.aten.resize_.default, vector, ShapeIn(count.pointer.buffer.slot))


def mark_written(target: Operand) -> None:
    """Raises its version counter, for an operator that the dispatcher does not do it for."""
    _current.get().written.append(target)


def scalar_bits(value: Any, dtype: torch.dtype) -> Int64:
    """The bits of a `Number` converted to `dtype`. Raises if it overflows."""
    try:
        if type(value) is Real:
            return Int64(apply(Op.REAL_BITS, value.bits, TYPE_NUMBERS[dtype]))
        is_traced = type(value) is Size
        return Int64(apply(Op.INTEGER_BITS, value, TYPE_NUMBERS[dtype]) if is_traced else bits_as(value, dtype))
    except RuntimeError as error:
        raise final(str(error)) from None  # no guard records an overflow


def launch(
    kernel: Any,
    programs: int,
    /,
    *,
    max_offset: int,
    num_warps: int | None = None,
    num_stages: int | None = None,
    maxnreg: int | None = None,
    launch_pdl: bool = False,
    extra_smem: int = 0,
    **arguments: Any,
) -> None:
    """Launches a kernel with its arguments by name. A number causes no compilation unless it is a constexpr.

    A float arrives in fp32, as in any launch of Triton's. An argument may be a named tuple. If its name, or a field's,
    is in capitals, all that it holds are constexprs.
    `max_offset`, the largest offset that the kernel computes, decides between 32-bit and 64-bit integers.
    `extra_smem` is the bytes for `smem`, a multiple of 16. The other options are Triton's, but `launch_pdl` counts only
    on a card that has PDL, and `num_warps` follows from an argument THREADS.
    A kernel need not be given OPERATOR, which is the operator's name, or USE_PDL and PTX, which say what the card has.
    """
    current, constexprs = _current.get(), parameters_of(kernel)
    given = {
        name: pinned(item) if constexprs.get(name) else _as_argument(name, item) for name, item in arguments.items()
    }
    leaves = list(leaves_of([value for name, value in given.items() if not constexprs.get(name)]))
    current.device = next(leaf.buffer.device for leaf in leaves if type(leaf) is Pointer)
    card = hardware(current.device)
    known: dict[str, Any] = {"OPERATOR": current.operator, "USE_PDL": card.has_pdl, "PTX": card.has_ptx} | given
    if odd := (given.keys() - constexprs.keys()) | (constexprs.keys() - known.keys()):
        raise TypeError(f"{kernel.__name__} was launched with, or without, {odd}")
    arguments = {name: known[name] for name in constexprs}
    warps = num_warps or (known["THREADS"] // card.warp_size if "THREADS" in known else 4)
    integers: dict[int, Any] = {id(leaf): leaf for leaf in leaves if isinstance(leaf, int)}
    wide = maximum(max_offset, *integers.values()) >= INT32_LIMIT
    kinds = tuple([value if constexprs[name] else _kind_of(value) for name, value in arguments.items()])
    variant = Variant(kernel, kinds, wide, int(warps), pinned(num_stages), pinned(maxnreg), launch_pdl and card.has_pdl)
    most = extra_smem
    if type(extra_smem) is Size:  # more than the ordinary amount costs L1 cache, so it is a class of its own
        most = ORDINARY_SHARED_BYTES - TRITONS_OWN_SHARED_BYTES
        most = most if extra_smem <= most else card.smem_bytes
    current.steps.append(Launch(variant, programs, arguments, extra_smem, most))  # type: ignore[arg-type]


def _as_argument(name: str, value: Any) -> Any:
    """An operand stands for the pointer to its first element."""
    if is_group(value):
        fields = [name] * len(value) if name.isupper() or not hasattr(value, "_fields") else value._fields
        return regrouped(value, map(_as_argument, fields, value))
    if name.isupper():
        return tl.constexpr(pinned(value))
    return value.pointer if type(value) is Operand else int(value) if type(value) is bool else value


def _kind_of(value: Any) -> Any:
    """As much of an argument as the compiler sees."""
    if is_group(value):
        return regrouped(value, map(_kind_of, value))
    if type(value) is TmaOperand:
        return TmaOperand(value.start.dtype, 0, 0, 0, value.tile)
    if value is None or type(value) in (Pointer, tl.constexpr):
        return value.dtype if type(value) is Pointer else value
    for kind in (Int64, int, float):
        if isinstance(value, kind):
            return kind
    raise TypeError(f"a kernel takes operands, pointers, numbers, None and tuples of them, but not {value!r}")


def forced_choice(question: str) -> str | None:
    """The answer that `flag_gems.testing.forcing` has given, in place of a rule's."""
    return forced_choices.get(question)


def note_choice(question: str, answer: str) -> None:
    """For `flag_gems.testing.explain`."""
    _current.get().choices.append((question, answer))
