"""The exact remainder. NVPTX lowers `frem` through a rounded quotient, which is not exact."""

import math

from ......runtime.dtypes import DType
from .....llvm.maths.number import Number
from .....llvm.writer import literal
from .powers import scaled

# How far a 53-bit mantissa can be shifted within 64 bits.
_STEP = 11


def _parts(x: Number) -> tuple[Number, Number]:
    """Integers m and e such that |x| = m 2**(e - 1075)."""
    bits = abs(x).bits
    exponent = (bits >> 52).at_least(1)
    return bits - (exponent - 1 << 52), exponent.view(DType.INT64)


def fmod(x: Number, y: Number) -> Number:
    writer = x.writer
    (dividend, high), (divisor, low) = _parts(x), _parts(y)
    divisor, distance = divisor.at_least(1), high - low
    slot = writer.stack_slot("i64", 1)

    def rest() -> Number:
        return dividend.holding(writer.effect("i64", 1, f"load i64, {slot}"))

    writer.write(f"store {(dividend % divisor).value}, {slot}")
    with writer.loop(literal(0, "i64"), distance.value, _STEP) as done:
        count = (distance - distance.holding(done)).at_most(_STEP)
        writer.write(f"store {((rest() << count) % divisor).value}, {slot}")
    result = scaled(rest().convert("uitofp", x.dtype), (low - 1075).resize(DType.INT32))
    result = result.intrinsic("copysign", x).unless(abs(x) < abs(y), x)
    return result.unless(~((abs(x) < math.inf) & (abs(y) > 0)), math.nan)
