"""Float operations that are exact. The remainder and ldexp are left to the C library."""

import functools
from collections.abc import Callable

from ....runtime.dtypes import DType
from ..writer import type_suffix
from .conversions import widen
from .number import Number, call_by_lane


def _fmod(x: Number, y: Number) -> Number:
    return call_by_lane("fmodf" if x.dtype is DType.FLOAT32 else "fmod", x, y)


def _extreme(name: str, a: Number, b: Number) -> Number:
    """The minimum or maximum, and NaN if either operand is.

    x86's min and max propagate a NaN from one operand only. For the other, the result is ORed with the mask
    of a NaN test, whose bits are themselves a NaN. That is three instructions, two of them on the critical
    path of an accumulator `a`; or one, if `b` is a constant. LLVM's own expansion also orders -0 before +0,
    and takes twice as many.
    """
    target = a.writer.target
    if target.architecture == "aarch64" or (target.has("max.NaN") and a.dtype.bits == 32):
        return a.intrinsic(name, b)
    chosen = (a.at_least(b) if name == "maximum" else a.at_most(b)).bits
    return (chosen | b.is_nan.convert("sext", chosen.dtype)).view(a.dtype)


def _was_rounded_up(remainder: Number, b: Number) -> Number:
    return remainder.differs(0) & ((remainder < 0) ^ (b < 0))


def _floormod(a: Number, b: Number) -> Number:
    remainder = _fmod(a, b)
    return remainder.unless(_was_rounded_up(remainder, b), remainder + b).intrinsic("copysign", b)


def _floordiv(a: Number, b: Number) -> Number:
    """As Python and NumPy define it: consistent with the exact remainder, which floor(a / b) is not."""
    remainder = _fmod(a, b)
    quotient = (a - remainder) / b
    quotient = quotient.unless(_was_rounded_up(remainder, b), quotient - 1)
    whole = quotient.intrinsic("floor")
    nearest = whole.unless(quotient - whole > 0.5, whole + 1)
    return nearest.intrinsic("copysign", a / b).unless(b.equals(0), a / b)


def _ldexp(x: Number, exponent: Number) -> Number:
    return call_by_lane(f"llvm.ldexp.{type_suffix(x.value.element, 1)}.i32", x, exponent)


def nextafter(x: Number, towards: Number) -> Number:
    """For half floats too, whose neighbours are not those of their widened values."""
    start, goal = widen(x), widen(towards)
    step = (x.bits - 1).unless((start < goal) ^ (start < 0), x.bits + 1)
    step = step.unless(start.equals(0), towards.bits & 2 ** (x.dtype.bits - 1) | 1).view(x.dtype)
    return step.unless(start.equals(goal) | goal.is_nan, towards).unless(start.is_nan, x)


FLOAT_OPERATIONS: dict[str, Callable[..., Number]] = {
    "minimum": functools.partial(_extreme, "minimum"),
    "maximum": functools.partial(_extreme, "maximum"),
    "floordiv": _floordiv,
    "floormod": _floormod,
    "truncdiv": lambda a, b: (a / b).intrinsic("trunc"),
    "truncmod": _fmod,
    "rsqrt": lambda x: x.like(1) / x.intrinsic("sqrt"),
    "ldexp": _ldexp,
}
