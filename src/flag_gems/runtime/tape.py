"""The arithmetic and the guards of a plan, as instructions on 64-bit registers. A float is held as its bits."""

import enum
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

from .scalars import SCALAR_TYPES, bits_as, bits_of, real_of

# executor.cpp has the same list. The two that convert a scalar to a dtype fail if it overflows. The last are guards.
Op = enum.IntEnum(
    "Op",
    """ADD SUBTRACT MULTIPLY FLOOR_DIVIDE CEIL_DIVIDE MODULO SHIFT_LEFT SHIFT_RIGHT AND OR XOR MINIMUM MAXIMUM GCD LESS
    BIT_LENGTH ISQRT REAL_ADD REAL_SUBTRACT REAL_MULTIPLY REAL_LESS REAL_EQUAL TO_REAL REAL_DIVIDE FLOOR
    INTEGER_BITS REAL_BITS IF_EQUAL IF_UNEQUAL IF_LESS IF_NOT_LESS""",
    start=0,
)
FIRST_GUARD, FIRST_FALLIBLE = int(Op.IF_EQUAL), int(Op.TO_REAL)
LARGEST_EXACT = 2**53

Instruction = tuple[Op, int, int]  # on two registers; all but a guard append their result as a new one


def _on_reals(function: Callable[[float, float], Any], result: Callable[[Any], int]) -> Callable[[int, int], int]:
    return lambda a, b: result(function(real_of(a), real_of(b)))


def _to_real(number: int, _: int) -> int:
    if abs(number) > LARGEST_EXACT:
        raise OverflowError(f"a planner cannot mix {number} with floats, which would round it")
    return bits_of(number)


FUNCTIONS: tuple[Callable[[int, int], int], ...] = (
    *(operator.add, operator.sub, operator.mul, operator.floordiv, lambda a, b: -(-a // b), operator.mod),
    *(operator.lshift, operator.rshift, operator.and_, operator.or_, operator.xor, min, max, math.gcd),
    lambda a, b: int(a < b),
    lambda a, _: a.bit_length(),
    lambda a, _: math.isqrt(a),
    *[_on_reals(function, bits_of) for function in (operator.add, operator.sub, operator.mul)],
    *[_on_reals(function, int) for function in (operator.lt, operator.eq)],
    _to_real,
    _on_reals(operator.truediv, bits_of),
    lambda a, _: math.floor(real_of(a)),
    lambda a, b: bits_as(a, SCALAR_TYPES[b]),
    lambda a, b: bits_as(real_of(a), SCALAR_TYPES[b]),
    *(operator.eq, operator.ne, operator.lt, operator.ge),
)


def evaluate(code: Iterable[Instruction], registers: list[int]) -> bool:
    """False if a guard fails, or arithmetic that a planner would fail at too."""
    try:
        for op, a, b in code:
            value = FUNCTIONS[op](registers[a], registers[b])
            if op < FIRST_GUARD:
                registers.append(value)
            elif not value:
                return False
    except (ArithmeticError, ValueError, RuntimeError):
        return False
    return True


class Tape:
    """The arithmetic and the guards of one trace. A node is an input, a constant, or an instruction on earlier ones."""

    def __init__(self, inputs: int) -> None:
        self._input_count = inputs
        self._nodes: dict[Any, int] = {("input", number): number for number in range(inputs)}
        self.shown: list[Any] = []  # the sizes that have been turned into text

    def constant(self, value: int) -> int:
        return self._nodes.setdefault(int(value), len(self._nodes))

    def record(self, op: Op, a: int, b: int) -> int:
        """`a` and `b` are nodes."""
        return self._nodes.setdefault((op, a, b), len(self._nodes))

    def compile(self, wanted: Iterable[int]) -> tuple[tuple[int, ...], tuple[Instruction, ...], dict[int, int]]:
        """The constants, the code, and the register of each node, for the guards and the `wanted` nodes alone.

        Registers hold the inputs, the constants, and then the results. Guards come early, so a miss costs little.
        """
        nodes = list(self._nodes)
        computed = [n for n in range(self._input_count, len(nodes)) if type(nodes[n]) is tuple]
        ops = {number: op for number in computed for op, _, _ in [nodes[number]]}

        def with_operands(needed: set[int]) -> set[int]:
            for number in reversed(computed):
                if number in needed:
                    needed.update(nodes[number][1:])
            return needed

        early = with_operands({number for number in computed if ops[number] >= FIRST_FALLIBLE})
        needed = with_operands({*early, *wanted})
        constants = [number for number in sorted(needed) if type(nodes[number]) is int]
        order = sorted([number for number in computed if number in needed], key=lambda number: number not in early)
        filled = (*range(self._input_count), *constants, *[n for n in order if ops[n] < FIRST_GUARD])
        registers = {number: register for register, number in enumerate(filled)}
        code = [(op, registers[a], registers[b]) for op, a, b in map(nodes.__getitem__, order)]
        return tuple([nodes[number] for number in constants]), tuple(code), registers
