"""Whatever is computed from recording integers holds for all inputs that pass its guards."""

import math
import operator
from fractions import Fraction

import pytest
import triton
from hypothesis import given, settings
from hypothesis import strategies as st

from flag_gems.runtime import sizes
from flag_gems.runtime.tape import Tape, evaluate

FUNCTIONS = [
    *(operator.add, operator.sub, operator.mul, sizes.minimum, sizes.maximum, sizes.gcd, sizes.less, min, max),
    *(lambda a, b: a // b if b > 0 else -a, lambda a, b: a % b if b >= 1 else a, lambda a, b: a if a == b else b or 7),
    *(lambda a, b: sizes.ceil_div(a, sizes.maximum(b, 1)), lambda a, b: a << b % 5 if a <= b else a >> b % 3),
    *(lambda a, _: sizes.ceil_pow2(a), lambda a, _: sizes.floor_pow2(a), lambda a, _: sizes.isqrt(a * a + 1)),
    *(lambda a, b: {int(a): b}[a], operator.and_, operator.or_, operator.xor, lambda a, b: abs(a) + ~b),
    *(lambda a, b: sum(divmod(a, abs(b) + 1)), lambda a, _: triton.next_power_of_2(a), lambda a, b: (a % 9) ** 2),
    *(lambda a, b: sizes.where(a, b, 3), lambda a, b: sizes.where(sizes.all_of(sizes.less(a, b), a), a, b)),
    *(lambda a, b: a if 0.9 * (a % 99) > b % 99 else b, lambda a, b: math.ceil(a % 999 / 7) + int(-0.3 * (b % 99))),
    *(lambda a, b: a if a % 9 == 2.0 else b, lambda a, b: a if abs(b % 9 - 4.5) <= a % 4 else b),
    *(lambda a, _: round(math.log2(abs(a) + 1)), lambda a, b: a if a < Fraction(7, 2) else b.bit_length()),
    lambda a, b: a if isinstance(a, int) and isinstance(b % 9 / 2, float) else b,
]
PLACES = st.integers(0, 99)
INPUTS = st.tuples(st.integers(2, 9), st.integers(2, 300), st.integers(-9, -1))


def computed(steps, inputs):
    values = [*inputs, 0, 1, 2, 16]
    for function, first, second in steps:
        values.append(function(values[first % len(values)], values[second % len(values)]))
    return values


@settings(max_examples=400)
@given(st.lists(st.tuples(st.sampled_from(FUNCTIONS), PLACES, PLACES), max_size=8), INPUTS, st.lists(INPUTS))
def test_a_tape_gives_what_python_gives_wherever_its_guards_hold(steps, traced, others):
    tape = Tape(len(traced))
    nodes = [sizes.node_of(tape, value) for value in computed(steps, sizes.inputs_of(tape, traced))]
    constants, code, register_of = tape.compile(nodes)
    for inputs in (traced, *others):
        if evaluate(code, registers := [*inputs, *constants]):
            assert [registers[register_of[node]] for node in nodes] == computed(steps, inputs)
        else:
            assert inputs != traced


@pytest.mark.parametrize("function", [lambda n: sizes.minimum(n, 2.5), lambda n: 0.5 * (n << 60), lambda n: n + "1"])
def test_what_a_tape_cannot_hold_raises(function):
    with pytest.raises((TypeError, OverflowError)):
        function(*sizes.inputs_of(Tape(1), [7]))
