"""Numbers that record how they were computed, so that one run of a planner serves every call that would branch alike.

Arithmetic on a `Size` or a `Real` gives another. A comparison gives its plain answer and leaves a guard. Whatever needs
the number itself, such as `int()`, `hash()` or `math.log2`, gets it, with a guard that pins it to that value. The
builtin `min` and `max` each split a class of sizes in two, and the functions here don't.
Planners annotate them as `int` and `float`: a 0 or a 1, and every constant, is one.
"""

import functools
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

from .scalars import bits_of, real_of
from .tape import FUNCTIONS, Op, Tape

Method = Callable[..., Any]


def _both_ways(function: Callable[[Any, Any], Any], *traced: Op | None) -> tuple[Method, Method]:
    """An operator's two methods. `traced` has its instruction for integers, and for floats; None pins the operands."""
    for_integers, for_reals = (*traced, None, None)[:2]

    def compute(a: Any, b: Any) -> Any:
        if for_integers is not None and isinstance(a, int) and isinstance(b, int):
            return apply(for_integers, a, b)
        if for_reals is not None and isinstance(a, int | float) and isinstance(b, int | float):
            return Real(apply(for_reals, _bits(a), _bits(b)))
        return function(pinned(a), pinned(b))

    return compute, lambda self, other: compute(other, self)


def _comparison(function: Callable[[Any, Any], bool], holds: Callable[[Any, Any, Method, Method], bool]) -> Method:
    """`holds` takes the operands, and the tests for less and for equal."""

    def compare(a: Any, b: Any) -> bool:
        if isinstance(a, int) and isinstance(b, int):
            return holds(a, b, _is_less, _is_equal)
        if isinstance(b, int | float):
            tests = [functools.partial(apply, op) for op in (Op.REAL_LESS, Op.REAL_EQUAL)]
            return bool(holds(_bits(a), _bits(b), *tests))
        return function(pinned(a), b) if isinstance(b, numbers.Number) else NotImplemented

    return compare


class _Traced:
    __slots__ = ()

    __add__, __radd__ = _both_ways(operator.add, Op.ADD, Op.REAL_ADD)
    __sub__, __rsub__ = _both_ways(operator.sub, Op.SUBTRACT, Op.REAL_SUBTRACT)
    __mul__, __rmul__ = _both_ways(operator.mul, Op.MULTIPLY, Op.REAL_MULTIPLY)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv, None, Op.REAL_DIVIDE)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv, Op.FLOOR_DIVIDE)
    __mod__, __rmod__ = _both_ways(operator.mod, Op.MODULO)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __eq__ = _comparison(operator.eq, lambda a, b, _, equal: equal(a, b))
    __lt__ = _comparison(operator.lt, lambda a, b, less, _: less(a, b))
    __gt__ = _comparison(operator.gt, lambda a, b, less, _: less(b, a))
    __le__ = _comparison(operator.le, lambda a, b, less, equal: _at_most(a, b, less, equal))
    __ge__ = _comparison(operator.ge, lambda a, b, less, equal: _at_most(b, a, less, equal))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self

    def __bool__(self) -> bool:
        return self != 0

    def __int__(self) -> int:
        return operator.index(math.trunc(self))  # type: ignore[arg-type]

    def __float__(self) -> float:
        return float(pinned(self))

    def __round__(self, digits: int | None = None) -> Any:
        return round(pinned(self), digits)

    def __hash__(self) -> int:
        return hash(pinned(self))

    def __repr__(self) -> str:
        return repr(self._shown())

    def __format__(self, style: str) -> str:
        return format(self._shown(), style)

    def _shown(self) -> Any:
        """Text pins a number, unless the trace ends in an error, whose message no plan keeps."""
        size: Any = self.bits if type(self) is Real else self
        size.tape.shown.append(size)
        return real_of(size.value) if type(self) is Real else size.value


class Size(_Traced):
    __slots__ = ("least", "node", "tape", "value")
    __class__ = int  # type: ignore[assignment]  # for `isinstance`

    def __init__(self, tape: Tape, node: int, value: int, least: float) -> None:
        self.tape, self.node = tape, node
        self.value = value  # in the call that is being traced
        self.least = least  # in any call of its class, as far as is known; this spares most guards

    __lshift__, __rlshift__ = _both_ways(operator.lshift, Op.SHIFT_LEFT)
    __rshift__, __rrshift__ = _both_ways(operator.rshift, Op.SHIFT_RIGHT)
    __and__, __rand__ = _both_ways(operator.and_, Op.AND)
    __or__, __ror__ = _both_ways(operator.or_, Op.OR)
    __xor__, __rxor__ = _both_ways(operator.xor, Op.XOR)
    __floor__ = __ceil__ = __trunc__ = _Traced.__pos__

    def __abs__(self) -> Any:
        return self if self.least >= 0 else maximum(0, apply(Op.MAXIMUM, self, -self))

    def __invert__(self) -> int:
        return -1 - self

    def bit_length(self) -> int:
        return apply(Op.BIT_LENGTH, abs(self), 0)

    def __index__(self) -> int:
        _guard(Op.IF_EQUAL, self, self.value)
        return self.value


class Real(_Traced):
    __slots__ = ("bits",)
    __class__ = float  # type: ignore[assignment]

    def __init__(self, bits: Any) -> None:
        self.bits = bits

    def __abs__(self) -> "Real":
        return Real(self.bits & (2**63 - 1))

    def __floor__(self) -> int:
        return apply(Op.FLOOR, self.bits, 0)

    def __ceil__(self) -> int:
        return -math.floor(-self)

    def __trunc__(self) -> int:
        return math.ceil(self) if self < 0 else math.floor(self)


def inputs_of(tape: Tape, values: Sequence[int]) -> list[Any]:
    """Calls that share a key agree on which inputs are negative, 0, 1 or larger."""
    return [
        value if value in (0, 1) else Size(tape, node, value, 2 if value > 0 else -math.inf)
        for node, value in enumerate(values)
    ]


def real_with(bits: Any) -> Any:
    return Real(bits) if type(bits) is Size else real_of(bits)


def node_of(tape: Tape, number: Any) -> int:
    return number.node if type(number) is Size else tape.constant(number)


def pinned(value: Any) -> Any:
    """A plain number in place of a traced one, which a guard then holds to that."""
    if type(value) is Real:
        return real_of(operator.index(value.bits))
    return operator.index(value) if type(value) is Size else value


def _bits(number: Any) -> Any:
    """Of the float that equals it."""
    if isinstance(number, float):
        return number.bits if type(number) is Real else bits_of(number)
    return apply(Op.TO_REAL, number, 0)


def _value(number: Any) -> int:
    return number.value if type(number) is Size else number


def _least(number: Any) -> float:
    return number.least if type(number) is Size else number


def _guard(op: Op, a: Any, b: Any) -> None:
    tape = (a if type(a) is Size else b).tape
    tape.record(op, node_of(tape, a), node_of(tape, b))


def _is_equal(a: Size, b: Any) -> bool:
    if type(b) is Size and b.node == a.node:
        return True
    if type(b) is not Size and b < a.least:
        return False
    holds = a.value == _value(b)
    _guard(Op.IF_EQUAL if holds else Op.IF_UNEQUAL, a, b)
    return holds


def _is_less(a: Any, b: Any) -> bool:
    if type(a) is not Size and a < b.least:
        return True
    if type(b) is not Size and a.least >= b:
        return False
    holds = _value(a) < _value(b)
    _guard(Op.IF_LESS if holds else Op.IF_NOT_LESS, a, b)
    return holds


def _at_most(a: Any, b: Any, less: Method, equal: Method) -> bool:
    return not less(b, a) if less is _is_less else less(a, b) or equal(a, b)  # a NaN is neither


_COMMUTATIVE = frozenset((Op.ADD, Op.MULTIPLY, Op.MINIMUM, Op.MAXIMUM, Op.GCD))
_NEUTRAL = {
    **dict.fromkeys((Op.ADD, Op.SUBTRACT, Op.SHIFT_LEFT, Op.SHIFT_RIGHT), 0),
    **dict.fromkeys((Op.MULTIPLY, Op.FLOOR_DIVIDE, Op.CEIL_DIVIDE), 1),
}
_ABSORBING = {Op.MULTIPLY: 0, Op.GCD: 1}


def apply(op: Op, a: Any, b: Any) -> Any:
    """Records nothing where the result is known for the whole class."""
    if type(a) is not Size and type(b) is not Size and Real not in (type(a), type(b)):
        return FUNCTIONS[op](a, b)
    if not all(isinstance(operand, int) for operand in (a, b)):
        raise TypeError(f"{op.name.lower()} of traced numbers takes integers, but got {a!r} and {b!r}")
    if type(a) is not Size:
        if op in _COMMUTATIVE:
            a, b = b, a
        elif op is Op.FLOOR_DIVIDE and a == 0 < b.least:
            return 0
    if type(b) is not Size:
        if b == _NEUTRAL.get(op) or (op is Op.MAXIMUM and b <= a.least):
            return a
        if b == _ABSORBING.get(op) or (op is Op.MINIMUM and b <= a.least):
            return int(b)
    tape = (a if type(a) is Size else b).tape
    value = FUNCTIONS[op](_value(a), _value(b))
    node = tape.record(op, node_of(tape, a), node_of(tape, b))
    return Size(tape, node, value, _lower_bound(op, _least(a), _least(b), type(b) is Size))


def _lower_bound(op: Op, a: float, b: float, b_varies: bool) -> float:
    if op is Op.ADD or (op is Op.SUBTRACT and not b_varies):
        return a + b if op is Op.ADD else a - b
    if op is Op.MINIMUM or op is Op.MAXIMUM:
        return min(a, b) if op is Op.MINIMUM else max(a, b)
    if op is Op.LESS:
        return 0
    if a < 0 or b < 0:
        return -math.inf
    if op is Op.MULTIPLY:
        return a * b
    if op is Op.CEIL_DIVIDE or op is Op.GCD or op is Op.SHIFT_LEFT:
        return min(a, 1)
    return 0 if op is Op.FLOOR_DIVIDE else -math.inf


def minimum(*sizes: int) -> int:
    return functools.reduce(functools.partial(apply, Op.MINIMUM), sizes)


def maximum(*sizes: int) -> int:
    return functools.reduce(functools.partial(apply, Op.MAXIMUM), sizes)


def gcd(*sizes: int) -> int:
    return functools.reduce(functools.partial(apply, Op.GCD), sizes, 0)


def less(a: int, b: int) -> int:
    """1 if a < b, and otherwise 0."""
    return apply(Op.LESS, a, b)


def all_of(*conditions: int) -> int:
    """1 if none is 0, and otherwise 0. Unlike `and`, it leaves no guard on a condition that comes from `less`."""
    return minimum(1, *[abs(condition) for condition in conditions])


def where(condition: int, a: Any, b: Any) -> Any:
    """a if condition else b. For integers, it leaves no guard on a condition that comes from `less` or `all_of`."""
    if type(condition) is Size and isinstance(a, int) and isinstance(b, int):
        return b + all_of(condition) * (a - b)
    return a if condition else b


def isqrt(number: int) -> int:
    return apply(Op.ISQRT, number, 0)


def ceil_div(numerator: int, denominator: int) -> int:
    return apply(Op.CEIL_DIVIDE, numerator, denominator)


def ceil_pow2(number: int) -> int:
    return 1 << maximum(number - 1, 0).bit_length()


def floor_pow2(number: int) -> int:
    return 1 << (maximum(number, 1).bit_length() - 1)
