"""Integer operations that are defined, as in NumPy, where LLVM's instructions are not."""

from collections.abc import Callable

from .number import Number, call_by_lane, define_once


def _divisor(b: Number) -> Number:
    """1 in place of 0 and -1, the divisors that can trap. In NumPy, both leave a remainder of 0."""
    return b.unless(b.equals(0) | b.equals(-1) if b.dtype.is_signed else b.equals(0), 1)


def _truncdiv(a: Number, b: Number) -> Number:
    quotient = (a / _divisor(b)).unless(b.equals(0), 0)
    return quotient.unless(b.equals(-1), -a) if a.dtype.is_signed else quotient


def _truncmod(a: Number, b: Number) -> Number:
    return a % _divisor(b)


def _was_rounded_up(remainder: Number, b: Number) -> Number:
    return remainder.differs(0) & ((remainder ^ b) < 0)


def _floordiv(a: Number, b: Number) -> Number:
    return _truncdiv(a, b) - _was_rounded_up(_truncmod(a, b), b).resize(a.dtype)


def _floormod(a: Number, b: Number) -> Number:
    remainder = _truncmod(a, b)
    return remainder.unless(_was_rounded_up(remainder, b), remainder + b)


def _scalar_power(base: Number, exponent: Number) -> Number:
    power, square = base.like(1), base
    for bit in range(base.dtype.bits):
        power = power.unless((exponent.bits >> bit & 1).differs(0), power * square)
        square = square * square
    # A negative power is a fraction, truncated to 0, unless the base is 1 or -1.
    return power.unless((exponent < 0) & abs(base).differs(1), 0)


def _power(base: Number, exponent: Number) -> Number:
    symbol = f"kf.scalar_power.{base.dtype}"
    define_once(symbol, "noinline", _scalar_power, (base, exponent), lanes=1)
    return call_by_lane(symbol, base, exponent)


def _shift_left(a: Number, count: Number) -> Number:
    return (a << (count & a.dtype.bits - 1)).unless(count.bits >= a.dtype.bits, 0)


def _shift_right(a: Number, count: Number) -> Number:
    shifted = a >> count.bits.at_most(a.dtype.bits - 1)
    return shifted if a.dtype.is_signed else shifted.unless(count >= a.dtype.bits, 0)


INTEGER_OPERATIONS: dict[str, Callable[..., Number]] = {
    "truncdiv": _truncdiv,
    "truncmod": _truncmod,
    "floordiv": _floordiv,
    "floormod": _floormod,
    "pow": _power,
    "shift_left": _shift_left,
    "shift_right": _shift_right,
}
