"""Runs a planner once, and turns its requests into a plan."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .arguments import Description, stand_ins
from .compat.compiler import parameters_of
from .fallback import DecomposeError, UnsupportedError, is_deliberate, is_rejection, note_bug
from .operand import Buffer, Operand, Pointer
from .plan import (
    Address,
    Allocation,
    Argument,
    Int64,
    Invocation,
    Launch,
    Plan,
    RealIn,
    Register,
    Slot,
    TmaOperand,
    is_group,
)
from .scalars import bits_of
from .sizes import Real, Size, inputs_of, node_of
from .tracing import RetryError, Trace

# Each hears of every new plan: the names of the call's arguments, the call, the trace and the plan.
observers: list[Callable[[Sequence[str], Description, Trace, Plan], None]] = []


def trace(planner: Callable[..., Any], parameters: Sequence[str], call: Description) -> Plan:
    """Runs `planner` on stand-ins for the call's arguments."""
    current = Trace(call)
    arguments = stand_ins(call, inputs_of(current.tape, call.inputs))
    try:
        plan = _finished(current, _ending(current, planner, arguments))
    except Exception as error:
        if isinstance(error, UnsupportedError | DecomposeError):
            refusal: Exception = type(error)(*error.args)  # without its traceback, which holds the call's tensors
        elif is_deliberate(error) and not is_rejection(error):
            raise
        else:
            refusal = error if is_rejection(error) else note_bug(error)
        plan = Plan(*current.tape.compile(())[:2], refusal=refusal)
    for observer in observers:
        observer(parameters, call, current, plan)
    return plan


def _ending(current: Trace, planner: Callable[..., Any], arguments: list[Any]) -> dict[str, Any]:
    try:
        with current.taking_requests():
            return {"results": planner(*arguments)}
    except RetryError as retry:
        return {"retry": tuple([_replaced(place, item, retry.by_buffer) for place, item in enumerate(arguments)])}


def _replaced(place: int, item: Any, replacements: dict[Buffer, Sequence[Any]]) -> Any:
    def of(member: Any) -> Sequence[Any] | None:
        return replacements.get(member.pointer.buffer) if type(member) is Operand else None

    if type(item) is list and any(map(of, item)):
        return [tensor for member in item for tensor in of(member) or [member]]
    return found[0] if (found := of(item)) else Argument(place)


def _finished(current: Trace, ending: dict[str, Any]) -> Plan:
    for size in current.tape.shown:
        operator.index(size)
    if current.workspace and current.workspace_bytes:
        current.allocations.append(Operand((current.workspace_bytes,), (1,), Pointer(current.workspace, torch.int8)))

    def parts(register_of: Callable[[Any], int]) -> dict[str, Any]:
        def lowered(item: Any) -> Any:
            kind = type(item)
            if kind is Size or kind is int:
                return Register(register_of(item))
            if isinstance(item, float):
                return RealIn(register_of(item.bits if type(item) is Real else bits_of(item)))
            if kind is list or is_group(item):
                return (list if kind is list else tuple)(map(lowered, item))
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
    parts(lambda size: used.append(node_of(current.tape, size)) or 0)  # type: ignore[func-returns-value]
    constants, code, registers = current.tape.compile(used)
    return Plan(
        constants, code, current.slots, current.device, **parts(lambda size: registers[node_of(current.tape, size)])
    )
