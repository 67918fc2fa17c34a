"""Range reduction of an angle: q and r such that x = (4 n + q) pi / 2 + r, with |r| up to about pi / 4."""

import math
from fractions import Fraction

from ....runtime.dtypes import DType
from ..writer import Value, literal
from .number import Number, has_fused_multiply_add
from .pairs import Pair, inverse_series

HALF_PI = 8 * inverse_series(5, -1, 1280) - 2 * inverse_series(239, -1, 1280)
#: The largest angle that `reduced` takes. Past it, the parts of pi / 2 would run out of bits.
REACH = 2.0**18

_TABLE, _TABLE_WORDS = "kf.two_over_pi", 20
# The bits of x / (pi / 2) that are kept: two for the quadrant, and the rest for the fraction.
_WINDOW = 192
_LARGEST_EXPONENT = 2046


def parts_of(number: Fraction, *widths: int) -> list[float]:
    """Floats that add up to nearly the number, each with the given count of significant bits."""
    parts = []
    for width in widths:
        scale = Fraction(2) ** (width - math.frexp(number)[1])
        parts.append(float(round(number * scale) / scale))
        number -= Fraction(parts[-1])
    return parts


def reduced(x: Number) -> tuple[Number, Number]:
    """Cody-Waite reduction, for 0 <= x <= REACH. Only the low two bits of q count."""
    precision = x.dtype.finfo.nmant + 1
    # A float of this size has no room for a fraction, so adding it rounds to an integer.
    rounder = 1.5 * 2 ** (precision - 1)
    rounded = x.multiply_add(float(1 / HALF_PI), rounder)
    r, count, parts = x, rounded - rounder, parts_of(HALF_PI, precision, precision, precision)
    if not has_fused_multiply_add(x.writer.target):
        # Each product must then be exact by itself, which takes short parts, and float64.
        r, count = r.convert("fpext", DType.FLOAT64), count.convert("fpext", DType.FLOAT64)
        parts = parts_of(HALF_PI, *((33, 53) if x.dtype is DType.FLOAT32 else (33, 33, 53)))
    for part in parts:
        r = count.multiply_add(-part, r)
    return rounded.bits, r.convert("fptrunc", x.dtype)


def reduced_from_afar(given: Number) -> tuple[Number, Number]:
    """Payne-Hanek reduction, for one number that is at least 1.

    Only a window of the bits of 2 / pi matters: higher ones add whole turns, and lower ones are negligible.
    """
    x = given.convert("fpext", DType.FLOAT64)
    writer, wide = x.writer, f"i{_WINDOW}"
    digits = int(2 ** (_LARGEST_EXPONENT - 1075 + _WINDOW - 2) / HALF_PI)
    words = ", ".join(f"i64 {digits >> 64 * word & 2**64 - 1}" for word in range(_TABLE_WORDS))
    writer.module_writer.symbols[_TABLE] = f"@{_TABLE} = private constant [{_TABLE_WORDS} x i64] [{words}]"

    def shifted(opcode: str, value: Value, count: int) -> Value:
        return writer.binary(opcode, value, literal(count, value.element))

    shift = x.bits.like(_LARGEST_EXPONENT) - (x.bits >> 52).at_least(1022).at_most(_LARGEST_EXPONENT)
    word = (shift >> 6).value
    start = writer.pure("ptr", 1, f"getelementptr i64, ptr @{_TABLE}, {word}", word)
    loaded = writer.effect("i256", 1, f"load i256, {start}, align 8")
    window = writer.binary("lshr", loaded, writer.convert("zext", (shift & 63).value, "i256"))
    mantissa = writer.convert("zext", (x.bits & 2**52 - 1 | 2**52).value, wide)
    turns = writer.binary("mul", mantissa, writer.convert("trunc", window, wide))
    eighths = x.holding(writer.convert("trunc", shifted("lshr", turns, _WINDOW - 3), "i32"), DType.UINT32)
    fraction = Pair.of(x.like(0))
    for part in range(5):
        # Read as a signed number, the fraction counts from the nearest quadrant.
        bits = shifted("lshr" if part else "ashr", shifted("shl", turns, 2 + 30 * part), _WINDOW - 30)
        piece = x.holding(writer.convert("trunc", bits, "i32"), DType.INT32).convert("sitofp", x.dtype)
        fraction += Pair.of(piece * 2.0 ** (-30 * (part + 1)))
    r = (fraction * HALF_PI).rounded.unless(~(x < math.inf), math.nan)
    return ((eighths + 1) >> 1).resize(given.bits.dtype), r.convert("fptrunc", given.dtype)
