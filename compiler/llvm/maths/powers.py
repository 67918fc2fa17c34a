"""pow, exp10 and log10, whose exact cases, such as 10**2 and log10(1000), must come out exactly.

That takes some ten more bits than the dtype has: float32 is computed in float64, and float64 in pairs.
"""

import math
from collections.abc import Callable
from fractions import Fraction

from ....runtime.dtypes import DType
from . import coefficients
from .elementary import exp, in_two_factors, log, log_reduced, with_domain_of_log
from .number import Number
from .pairs import Pair, inverse_series

_LOG2 = 2 * inverse_series(3, 1, 160)
_LOG10 = 3 * _LOG2 + 2 * inverse_series(9, 1, 160)
# Past this, exp is 0 or infinite.
_EXP_REACH = 800


def _widened(x: Number) -> Number:
    return x.convert("fpext", DType.FLOAT64)


def _precise_log(x: Number) -> Pair:
    """log(x) = n log(2) + 2 atanh(s), for a finite x above 0. pow needs some 65 bits of it."""
    n, f = log_reduced(x)
    divisor = Pair.sum(f, x.like(2))
    quotient = f / divisor.high
    product = Pair.product(quotient, divisor.high)
    s = Pair(quotient, (f - product.high - product.low - quotient * divisor.low) / divisor.high)
    square = s * s
    rest = square.high * square.high.polynomial([2 / (2 * order + 5) for order in range(12)])
    series = square.like(Fraction(2, 3)) + Pair.of(rest)
    return Pair.of(n) * _LOG2 + (s * Fraction(2) + s * square * series)


def _precise_exp(x: Pair) -> Number:
    is_far = ~(abs(x.high) < _EXP_REACH)
    high = x.high.at_least(-_EXP_REACH).at_most(_EXP_REACH)
    rounder = 1.5 * 2**52 + 2 * 1023
    rounded = high.multiply_add(float(1 / _LOG2), rounder)
    r = Pair(high, x.low.unless(is_far, 0)) + Pair.of(rounded - rounder) * -_LOG2
    leading = Pair.sum(high.like(1), r.high)
    curve = r.high * r.high * r.high.polynomial(coefficients.EXPM1[high.dtype])
    value = leading.high + (leading.low + r.low.multiply_add(leading.high, curve))
    return in_two_factors(value, rounded.bits)


def _positive_power(x: Number, y: Number) -> Number:
    if x.dtype is DType.FLOAT32:
        return exp(log(_widened(x)) * _widened(y)).convert("fptrunc", x.dtype)
    logarithm = _precise_log(x)
    return _precise_exp(Pair(with_domain_of_log(x, logarithm.high), logarithm.low) * Pair.of(y))


def _is_whole(y: Number) -> Number:
    """Without `trunc`, which is a library call on the oldest processors."""
    size, rounder = abs(y), float(2**y.dtype.finfo.nmant)
    return (size >= rounder) | (size + rounder - rounder).equals(size)


def _power(x: Number, y: Number) -> Number:
    size, is_whole = abs(x), _is_whole(y)
    result = _positive_power(size, y).unless(size.equals(1) & ~y.is_nan, 1)
    result = result.unless(is_whole & ~_is_whole(y * 0.5), result.intrinsic("copysign", x))
    result = result.unless((x < 0) & (size < math.inf) & ~is_whole, math.nan)
    return result.unless(x.equals(1) | y.equals(0), 1)


def _exp10(x: Number) -> Number:
    if x.dtype is DType.FLOAT32:
        return exp(_widened(x) * float(_LOG10)).convert("fptrunc", x.dtype)
    return _precise_exp(Pair.of(x) * _LOG10)


def _log10(x: Number) -> Number:
    if x.dtype is DType.FLOAT32:
        return (log(_widened(x)) * float(1 / _LOG10)).convert("fptrunc", x.dtype)
    return with_domain_of_log(x, (_precise_log(x) * (1 / _LOG10)).rounded)


def _hypot(x: Number, y: Number) -> Number:
    # Scaling by a power of two keeps the squares from overflowing or underflowing.
    larger, quarter = abs(x).at_least(abs(y)), x.dtype.finfo.maxexp // 4
    up, down = 2.0 ** (3 * quarter), 2.0 ** (-3 * quarter)
    is_large, is_small = larger > 2.0 ** (2 * quarter - 2), larger < 2.0**-quarter
    scale = x.like(1).unless(is_large, down).unless(is_small, up)
    a, b = x * scale, y * scale
    result = a.multiply_add(a, b * b).intrinsic("sqrt") * x.like(1).unless(is_large, up).unless(
        is_small, down
    )
    return result.unless(abs(x).equals(math.inf) | abs(y).equals(math.inf), math.inf)


POWERS: dict[str, Callable[..., Number]] = {"pow": _power, "exp10": _exp10, "log10": _log10, "hypot": _hypot}
