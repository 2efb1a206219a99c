"""Runs plans in Python: in the interpreter, and wherever executor.cpp cannot."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .arguments import Description, describe
from .compat import cuda, dispatcher, launcher
from .compat.compiler import descriptor
from .device import INTERPRETED
from .fallback import PlannerError, is_rejection
from .lowering import trace
from .operand import Operand, SparseOperand
from .plan import Address, Argument, Int64, Launch, Plan, RealIn, Register, ShapeIn, Slot, TmaOperand
from .scalars import real_of
from .tape import evaluate
from .toolchain import loaded

PLANS_PER_OPERATOR = 256

_caches: list["Planner"] = []


class Planner:
    """The plans of one function, the most recently used first."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.run: Callable[..., Any] = self.run_in_python  # or an operator of our own; see `own_operators.define`
        self.plans: list[tuple[tuple[Any, ...], Plan, list[Callable[..., None]]]] = []

    def __call__(self, *arguments: Any) -> Any:
        if not {Operand, SparseOperand}.isdisjoint(map(type, arguments)):  # a caller of ours is being traced
            return self.function(*arguments)
        return self.run(*arguments)

    def run_in_python(self, *arguments: Any) -> Any:
        call = describe(arguments)
        plan, launchers, registers = self.find(call)
        if plan.refusal:
            raise type(plan.refusal)(*plan.refusal.args)
        found = execute(plan, launchers, registers, call.tensors, arguments)
        return found if plan.retry is None else self.run_in_python(*found)

    def find(self, call: Description) -> tuple[Plan, list[Callable[..., None]], list[int]]:
        # The list is replaced and never changed, since other threads may be reading it.
        for place, known in enumerate(plans := self.plans):
            key, plan, launchers = known
            if key == call.key and evaluate(plan.code, registers := [*call.inputs, *plan.constants]):
                if place:
                    self.plans = [known, *plans[:place], *plans[place + 1 :]]
                return plan, launchers, registers
        plan = trace(self.function, list(inspect.signature(self.function).parameters), call)
        # Such an error's message is about this call alone, and its traceback holds the call's tensors.
        if plan.refusal and (is_rejection(plan.refusal) or isinstance(plan.refusal, PlannerError)):
            raise plan.refusal
        plan, launchers = loaded(plan, launchers_of)
        self.plans = [(call.key, plan, launchers), *self.plans][:PLANS_PER_OPERATOR]
        evaluate(plan.code, registers := [*call.inputs, *plan.constants])
        return plan, launchers, registers


def planner(function: Callable[..., Any]) -> Planner:
    """Makes a function of operands callable with tensors, by position. It runs once for each class of calls.

    It checks its arguments, asks `tracing` for tensors and launches, and returns an operand or a tuple of them.
    It must depend on nothing else but the hardware and the modes that `describe` notes.
    """
    _caches.append(Planner(function))
    return _caches[-1]


def forget_plans() -> int:
    """Returns how many there were."""
    known = sum(len(cache.plans) for cache in _caches)
    for cache in _caches:
        cache.plans = []
    return known


def launchers_of(plan: Plan) -> list[Callable[..., None]]:
    """For each launch, what takes its programs, its extra shared memory and its arguments."""
    if INTERPRETED:
        from .compat.interpreter import interpret

        return [functools.partial(interpret, step.variant) for step in plan.launches]
    return launcher.launchers_of(plan)  # pragma: no cover - needs a GPU


def execute(
    plan: Plan,
    launchers: Sequence[Callable[..., None]],
    registers: list[int],
    tensors: Sequence[Tensor],
    arguments: Sequence[Any],
) -> Any:
    """Returns the results, or the arguments to retry with."""
    slots: list[Any] = [*tensors, *[None] * (plan.slots - len(tensors))]
    # A closure that called itself would keep the tensors alive until the garbage collector runs.
    value_of = functools.partial(_value_of, registers, slots, arguments)
    for made in plan.allocations:
        slots[made.slot] = cuda.empty_strided(value_of(made.shape), value_of(made.strides), made.dtype, made.device)
    starts = iter(launchers)
    for step in plan.steps:
        if isinstance(step, Launch):
            next(starts)(registers[step.programs], registers[step.extra_smem], *value_of((*step.arguments.values(),)))
        else:
            slots[step.result] = dispatcher.call_in_schema_order(step.function, value_of(step.arguments))
    for slot in plan.written:
        torch.autograd.graph.increment_version(slots[slot])
    return value_of(plan.results if plan.retry is None else plan.retry)


def _value_of(registers: list[int], slots: list[Any], arguments: Sequence[Any], item: Any) -> Any:
    kind = type(item)
    if kind is tuple or kind is list:
        call = registers, slots, arguments
        return kind([registers[member] if type(member) is Register else _value_of(*call, member) for member in item])
    if kind is Address:  # an empty workspace is not allocated
        return 0 if (tensor := slots[item.slot]) is None else tensor.data_ptr() + registers[item.offset]
    if kind is Int64:
        return registers[item.value]
    if kind is RealIn:
        return real_of(registers[item])
    if kind is ShapeIn:
        return [slots[item].item()]
    if kind is TmaOperand:
        return descriptor(item.start.dtype, *_value_of(registers, slots, arguments, tuple(item)))
    return slots[item] if kind is Slot else arguments[item] if kind is Argument else item
