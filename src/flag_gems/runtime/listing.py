"""A plan as text, with the sizes of the call for which it was made."""

from collections.abc import Iterator, Sequence
from typing import Any

from .arguments import Description, stand_ins
from .fallback import reason_of
from .operand import Operand, SparseOperand
from .plan import Launch, Plan
from .scalars import real_of
from .sizes import Real, inputs_of
from .tape import FIRST_GUARD, Op, Tape, evaluate
from .tracing import Trace

LONGEST_EXPRESSION = 50  # a longer one gets a name

SIGNS = {
    **{Op.ADD: "+", Op.SUBTRACT: "-", Op.MULTIPLY: "*", Op.FLOOR_DIVIDE: "//", Op.MODULO: "%", Op.LESS: "<"},
    **{Op.SHIFT_LEFT: "<<", Op.SHIFT_RIGHT: ">>", Op.AND: "&", Op.OR: "|", Op.XOR: "^"},
    **{Op.REAL_ADD: "+", Op.REAL_SUBTRACT: "-", Op.REAL_MULTIPLY: "*", Op.REAL_DIVIDE: "/"},
    **{Op.REAL_LESS: "<", Op.REAL_EQUAL: "=="},
    **{Op.IF_EQUAL: "==", Op.IF_UNEQUAL: "!=", Op.IF_LESS: "<", Op.IF_NOT_LESS: ">="},
}
ON_REALS = {Op.REAL_ADD, Op.REAL_SUBTRACT, Op.REAL_MULTIPLY, Op.REAL_DIVIDE, Op.REAL_LESS, Op.REAL_EQUAL}
UNARY = {Op.BIT_LENGTH, Op.ISQRT, Op.TO_REAL, Op.FLOOR}


def listing(parameters: Sequence[str], call: Description, trace: Trace, plan: Plan) -> str:
    evaluate(plan.code, registers := [*call.inputs, *plan.constants])
    lines = [f"{question}: {answer}" for question, answer in trace.choices]
    for made in plan.allocations:
        lines.append(f"allocates: {[registers[size] for size in made.shape]} of {made.dtype}")
    for step in plan.steps:
        if isinstance(step, Launch):
            variant, programs = step.variant, registers[step.programs]
            lines.append(f"launches: {variant.kernel.__name__}, grid ({programs},), {variant.num_warps} warps")
        else:
            lines.append(f"calls: {step.function.__name__}")
    if plan.refusal or plan.retry is not None:
        lines.append(f"goes to PyTorch: {reason_of(plan.refusal)}" if plan.refusal else "starts the call again")
    guards = [f"  {line}" for line in _guards(plan, _input_names(parameters, call))]
    lines += ["guards:", *guards] if guards else ["guards: none"]
    return "\n  ".join([trace.operator, *lines])


def _guards(plan: Plan, names: list[str]) -> Iterator[str]:
    """And the arithmetic that they need."""
    constants = dict(enumerate(plan.constants, len(names)))
    names = [*names, *map(str, plan.constants)]
    last = max([place for place, (op, _, _) in enumerate(plan.code) if op >= FIRST_GUARD], default=-1)
    for op, *operands in plan.code[: last + 1]:
        a, b = (str(real_of(constants[k])) if op in ON_REALS and k in constants else names[k] for k in operands)
        text = f"({a} {SIGNS[op]} {b})" if op in SIGNS else f"{op.name.lower()}({a if op in UNARY else f'{a}, {b}'})"
        if op >= FIRST_GUARD:
            yield text[1:-1]
        elif len(text) > LONGEST_EXPRESSION:
            names.append(f"r{len(names)}")
            yield f"let {names[-1]} = {text}"
        else:
            names.append(text)


def _input_names(parameters: Sequence[str], call: Description) -> list[str]:
    names = [f"r{register}" for register in range(len(call.inputs))]

    def name(item: Any, text: str) -> None:
        if isinstance(item, Operand | SparseOperand):
            name(item.shape, f"{text}.shape")
        if isinstance(item, Operand):
            name(item.strides, f"{text}.strides")
            name(item.pointer.buffer.address, f"{text}.address")
            name(item.pointer.buffer.scalar, f"{text}.item()")
        elif isinstance(item, SparseOperand):
            name(item.parts, f"{text}.parts")
        elif isinstance(item, list | tuple):
            for place, member in enumerate(item):
                name(member, f"{text}[{place}]")
        elif hasattr(size := item.bits if type(item) is Real else item, "node"):
            names[size.node] = text

    arguments = stand_ins(call, inputs_of(Tape(len(names)), call.inputs))
    for parameter, argument in zip(parameters, arguments, strict=False):
        name(argument, parameter)
    return names
