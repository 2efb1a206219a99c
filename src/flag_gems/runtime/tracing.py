"""What a planner can ask for. Nothing happens yet: `trace` turns the requests into a plan."""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from .arguments import Description, stand_ins
from .compat import dispatcher
from .compat.compiler import parameters_of
from .device import ORDINARY_SHARED_BYTES, TRITONS_OWN_SHARED_BYTES, hardware
from .fallback import DecomposeError, UnsupportedError, errors_are_final, is_rejection, note_rejection
from .operand import Buffer, Operand, Pointer, clone_strides, contiguous_strides
from .plan import (
    Address,
    Allocation,
    Argument,
    Int64,
    Invocation,
    Launch,
    Plan,
    Register,
    ShapeIn,
    Slot,
    TmaOperand,
    Variant,
)
from .scalars import TYPE_NUMBERS, Number, bits_as
from .sizes import Op, Real, Size, Tape, apply, ceil_div, maximum

# Leaves room for a tile that hangs over the end of an axis.
INT32_LIMIT = 2**31 - 2**20
WORKSPACE_ALIGNMENT = 128  # a cache line


class RetryError(Exception):
    """Ends a plan whose steps change what the rest depends on. The call then starts again.

    It maps some arguments to what replaces them: a tensor, or in a list any number of them.
    """

    def __init__(self, *replacements: tuple[Operand, Sequence[Operand | Slot]]) -> None:
        self.by_buffer = {old.pointer.buffer: new for old, new in replacements}


class _Trace:
    def __init__(self, call: Description) -> None:
        self.tape, self.slots = Tape(call.inputs), len(call.tensors)
        self.device: torch.device | None = None
        self.operator = "flag_gems"
        self.allocations: list[Operand] = []
        self.steps: list[Any] = []
        self.written: list[Operand] = []
        self.workspace: Buffer | None = None
        self.workspace_bytes = 0

    def next_slot(self) -> int:
        self.slots += 1
        return self.slots - 1


_current: ContextVar[_Trace] = ContextVar("trace")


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
    result = new(source.shape, dtype or source.dtype, device or source.device, strides)
    invoke(torch.ops.aten.copy_.default, result, source)
    return result


def as_contiguous(source: Operand, dtype: torch.dtype | None = None) -> Operand:
    """`source` itself, if it will do."""
    return source if dtype in (None, source.dtype) and source.is_contiguous else copied(source, dtype)


def expanded_copy(source: Operand, shape: Sequence[int]) -> Operand:
    """`source` broadcast to a contiguous `shape`; itself, if it will do."""
    if source.shape == tuple(shape):
        return as_contiguous(source)
    result = new(shape, source.dtype, source.device)
    invoke(torch.ops.aten.copy_.default, result, source)
    return result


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


@errors_are_final()  # no guard records an overflow
def scalar_bits(value: Number | Real, dtype: torch.dtype) -> Int64:
    """The bits of `value` converted to `dtype`. Raises if it overflows."""
    if isinstance(value, Real):
        return Int64(apply(Op.REAL_BITS, value.bits, TYPE_NUMBERS[dtype]))
    return Int64(apply(Op.INTEGER_BITS, value, TYPE_NUMBERS[dtype]) if type(value) is Size else bits_as(value, dtype))


def launch(
    kernel: Any,
    programs: int,
    /,
    *,
    max_offset: int,
    num_warps: int = 4,
    num_stages: int | None = None,
    maxnreg: int | None = None,
    launch_pdl: bool = False,
    extra_smem: int = 0,
    **arguments: Any,
) -> None:
    """Launches a kernel with its arguments by name. An integer causes no compilation unless it is a constexpr.

    `max_offset`, the largest offset that the kernel computes, decides between 32-bit and 64-bit integers.
    `extra_smem` is the bytes for `smem`, a multiple of 16. The other options are Triton's.
    A parameter OPERATOR gets the operator's name.
    """
    current, constexprs = _current.get(), parameters_of(kernel)
    if "OPERATOR" in constexprs:
        arguments["OPERATOR"] = current.operator
    if arguments.keys() != constexprs.keys():
        raise TypeError(f"{kernel.__name__} was launched with, or without, {arguments.keys() ^ constexprs.keys()}")
    arguments = {name: _pinned(arguments[name]) if fixed else arguments[name] for name, fixed in constexprs.items()}
    leaves = list(leaves_of([value for name, value in arguments.items() if not constexprs[name]]))
    current.device = next(leaf.buffer.device for leaf in leaves if type(leaf) is Pointer)
    integers: dict[int, Any] = {id(leaf): leaf for leaf in leaves if isinstance(leaf, int | Size)}
    wide = maximum(max_offset, *integers.values()) >= INT32_LIMIT
    kinds = tuple([value if constexprs[name] else _kind_of(value) for name, value in arguments.items()])
    variant = Variant(kernel, kinds, wide, int(num_warps), _pinned(num_stages), maxnreg, launch_pdl)
    most = extra_smem
    if type(extra_smem) is Size:  # more than the ordinary amount costs L1 cache, so it is a class of its own
        most = ORDINARY_SHARED_BYTES - TRITONS_OWN_SHARED_BYTES
        most = most if extra_smem <= most else hardware(current.device).smem_bytes
    current.steps.append(Launch(variant, programs, arguments, extra_smem, most))  # type: ignore[arg-type]


def leaves_of(items: Sequence[Any]) -> Iterator[Any]:
    """What a compiled kernel takes of these arguments, in order."""
    for item in items:
        if type(item) is tuple:
            yield from leaves_of(item)
        elif item is not None:
            yield item


def _pinned(value: Any) -> Any:
    return int(value) if type(value) is Size else value


def _kind_of(value: Any) -> Any:
    """As much of an argument as the compiler sees."""
    if type(value) is tuple:
        return tuple(map(_kind_of, value))
    if type(value) is TmaOperand:
        return TmaOperand(value.start.dtype, 0, 0, 0, value.tile)
    return value.dtype if type(value) is Pointer else Int64 if type(value) is Int64 else None if value is None else int


def trace(planner: Callable[..., Any], call: Description) -> Plan:
    """Runs `planner` on stand-ins for the call's arguments."""
    current = _Trace(call)
    arguments = stand_ins(call, current.tape.inputs)
    before = _current.set(current)
    try:
        ending = {"results": planner(*arguments)}
    except RetryError as retry:
        ending = {"retry": tuple([_replaced(place, item, retry.by_buffer) for place, item in enumerate(arguments)])}
    except (UnsupportedError, DecomposeError) as refusal:
        return Plan(*current.tape.compile(())[:2], refusal=type(refusal)(*refusal.args))
    except Exception as error:
        note_rejection(error)
        if not is_rejection(error):
            raise
        return Plan(*current.tape.compile(())[:2], refusal=error)
    finally:
        _current.reset(before)
    return _finished(current, ending)


def _replaced(place: int, item: Any, replacements: dict[Buffer, Sequence[Any]]) -> Any:
    def of(member: Any) -> Sequence[Any] | None:
        return replacements.get(member.pointer.buffer) if type(member) is Operand else None

    if type(item) is list and any(map(of, item)):
        return [tensor for member in item for tensor in of(member) or [member]]
    return found[0] if (found := of(item)) else Argument(place)


def _finished(current: _Trace, ending: dict[str, Any]) -> Plan:
    if current.workspace and current.workspace_bytes:
        current.allocations.append(Operand((current.workspace_bytes,), (1,), Pointer(current.workspace, torch.int8)))

    def parts(register_of: Callable[[Any], int]) -> dict[str, Any]:
        def lowered(item: Any) -> Any:
            kind = type(item)
            if kind is Size or kind is int:
                return Register(register_of(item))
            if kind is tuple or kind is list:
                return kind(map(lowered, item))
            if kind is Pointer:
                return Address(Slot(item.buffer.slot), lowered(item.offset), item.dtype)
            if kind is Operand:
                return Slot(item.pointer.buffer.slot)
            if kind is Int64:
                return Int64(lowered(item.value))
            return TmaOperand._make((*map(lowered, item[:-1]), item.tile)) if kind is TmaOperand else item

        def step(item: Launch | Invocation) -> Launch | Invocation:
            if isinstance(item, Invocation):
                return item._replace(arguments=lowered(item.arguments))
            constexprs = parameters_of(item.variant.kernel)
            named = {name: value if constexprs[name] else lowered(value) for name, value in item.arguments.items()}
            return item._replace(programs=lowered(item.programs), arguments=named, extra_smem=lowered(item.extra_smem))

        allocations = [
            Allocation(lowered(made), lowered(made.shape), lowered(made.strides), made.dtype, made.device)
            for made in current.allocations
        ]
        found = {name: lowered(value) for name, value in (*ending.items(), ("written", tuple(current.written)))}
        return found | {"allocations": tuple(allocations), "steps": tuple(map(step, current.steps))}

    # The first pass only finds out which sizes are used.
    used: list[int] = []
    parts(lambda size: used.append(current.tape.node(size)) or 0)  # type: ignore[func-returns-value]
    constants, code, registers = current.tape.compile(used)
    return Plan(
        constants, code, current.slots, current.device, **parts(lambda size: registers[current.tape.node(size)])
    )
