"""The trigonometric functions and their inverses."""

import math
from fractions import Fraction

from ......runtime.dtypes import DType
from .....llvm.maths.number import Number
from .....llvm.writer import Value, literal
from .pairs import Pair, fused, inverse_series

_HALF_PI = 8 * inverse_series(5, -1, 1280) - 2 * inverse_series(239, -1, 1280)
_TABLE, _TABLE_WORDS = "kf.two_over_pi", 20
# The bits of x / (pi / 2) that are kept: two for the quadrant, and the rest for the fraction.
_WINDOW = 192
_LARGEST_EXPONENT = 2046


def _reduced(x: Number) -> tuple[Number, Number]:
    """q and r such that |x| = (4 n + q) pi / 2 + r, with |r| at most pi / 4.

    This is Payne-Hanek reduction. Only a window of the bits of 2 / pi matters: higher ones add whole turns,
    and lower ones are negligible.
    """
    writer, size, wide = x.writer, abs(x), f"i{_WINDOW}"
    digits = int(2 ** (_LARGEST_EXPONENT - 1075 + _WINDOW - 2) / _HALF_PI)
    words = ", ".join(f"i64 {digits >> 64 * word & 2**64 - 1}" for word in range(_TABLE_WORDS))
    writer.module_writer.symbols[_TABLE] = f"@{_TABLE} = internal constant [{_TABLE_WORDS} x i64] [{words}]"

    def shifted(opcode: str, value: Value, count: int) -> Value:
        return writer.binary(opcode, value, literal(count, value.element))

    shift = size.bits.like(_LARGEST_EXPONENT) - (size.bits >> 52).at_least(1022).at_most(_LARGEST_EXPONENT)
    word = (shift >> 6).value
    start = writer.pure("ptr", 1, f"getelementptr i64, ptr @{_TABLE}, {word}", word)
    loaded = writer.effect("i256", 1, f"load i256, {start}, align 8")
    window = writer.binary("lshr", loaded, writer.convert("zext", (shift & 63).value, "i256"))
    mantissa = writer.convert("zext", (size.bits & 2**52 - 1 | 2**52).value, wide)
    turns = writer.binary("mul", mantissa, writer.convert("trunc", window, wide))
    eighths = x.holding(writer.convert("trunc", shifted("lshr", turns, _WINDOW - 3), "i32"), DType.INT32)
    fraction = Pair.of(x.like(0))
    for part in range(3):
        # Read as a signed number, the fraction counts from the nearest quadrant.
        bits = shifted("lshr" if part else "ashr", shifted("shl", turns, 2 + 48 * part), _WINDOW - 48)
        piece = x.holding(writer.convert("trunc", bits, "i64"), DType.INT64).convert("sitofp", x.dtype)
        fraction += Pair.of(piece * 2.0 ** (-48 * (part + 1)))
    is_small = size < math.pi / 4
    r = (fraction * _HALF_PI).rounded.unless(is_small, size).unless(~(size < math.inf), math.nan)
    return ((eighths + 1) >> 1).unless(is_small, 0), r


def _sine_in_quadrant(quadrant: Number, r: Number) -> Number:
    square = r * r
    odd, even = (
        square.polynomial([(-1) ** (order + 1) / math.factorial(2 * order + first) for order in range(9)])
        for first in (3, 2)
    )
    result = fused(r * square, odd, r).unless((quadrant & 1).differs(0), fused(square, even, r.like(1)))
    return result.unless((quadrant & 2).differs(0), -result)


def _odd(x: Number, result: Number) -> Number:
    """The value at x of an odd function, given that at |x|."""
    return result.unless(x.view(DType.INT64) < 0, -result)


def sin(x: Number) -> Number:
    return _odd(x, _sine_in_quadrant(*_reduced(x)))


def cos(x: Number) -> Number:
    quadrant, r = _reduced(x)
    return _sine_in_quadrant(quadrant + 1, r)


def tan(x: Number) -> Number:
    quadrant, r = _reduced(x)
    return _odd(x, _sine_in_quadrant(quadrant, r) / _sine_in_quadrant(quadrant + 1, r))


def atan2(y: Number, x: Number) -> Number:
    rise, run = abs(y), abs(x)
    is_steep = rise > run
    slope = rise.unless(is_steep, run) / run.unless(is_steep, rise)
    slope = slope.unless(rise.equals(run), x.like(1).unless(rise.equals(0), 0))
    # Measured from the diagonal where that is nearer, the angle is small enough for its series.
    is_diagonal = slope > math.tan(math.pi / 8)
    z = slope.unless(is_diagonal, (slope - 1) / (slope + 1))
    square = z * z
    angle = fused(
        z * square, square.polynomial([(-1) ** (order + 1) / (2 * order + 3) for order in range(21)]), z
    )
    eighths = x.like(0).unless(is_diagonal, 1)
    for is_mirrored, mirror in ((is_steep, 2), (x.view(DType.INT64) < 0, 4)):
        angle, eighths = (
            angle.unless(is_mirrored, -angle),
            eighths.unless(is_mirrored, x.like(mirror) - eighths),
        )
    return (Pair.of(eighths) * (_HALF_PI * Fraction(1, 2)) + Pair.of(angle)).rounded.intrinsic("copysign", y)


def atan(x: Number) -> Number:
    return atan2(x, x.like(1))


def _other_leg(x: Number) -> Number:
    return fused(-x, x, x.like(1)).intrinsic("sqrt")


def asin(x: Number) -> Number:
    return atan2(x, _other_leg(x))


def acos(x: Number) -> Number:
    return atan2(_other_leg(x), x)
