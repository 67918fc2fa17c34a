"""Powers, logarithms and the hyperbolic functions."""

import math
from fractions import Fraction

from ......runtime.dtypes import DType
from .....llvm.maths.number import Number, call_by_lane
from .pairs import Pair, fused, inverse_series

_LOG2 = 2 * inverse_series(3, 1, 160)
_LOG10 = 3 * _LOG2 + 2 * inverse_series(9, 1, 160)
# Past this, exp is 0 or infinite, even when halved.
_EXP_REACH = 800
# From here on, x * x + 1 rounds to x * x.
_LARGE = 2**28


def scaled(x: Number, exponent: Number) -> Number:
    return call_by_lane("llvm.ldexp.f64.i32", x, exponent)


def _log(x: Number) -> Pair:
    """log(x) = n log(2) + 2 atanh(s), for a finite x above 0. pow needs some 65 bits of it."""
    is_subnormal = x < 2.0**-1022
    bits = x.unless(is_subnormal, x * 2**54).view(DType.INT64)
    exponent = (bits - x.like(math.sqrt(0.5)).view(DType.INT64)) >> 52
    f = (bits - (exponent << 52)).view(x.dtype) - 1
    n = exponent.convert("sitofp", x.dtype) - x.like(0).unless(is_subnormal, 54)
    divisor = Pair.sum(f, x.like(2))
    quotient = f / divisor.high
    s = Pair(quotient, (fused(-quotient, divisor.high, f) - quotient * divisor.low) / divisor.high)
    square = s * s
    rest = square.high * square.high.polynomial([2 / (2 * order + 5) for order in range(12)])
    series = square.like(Fraction(2, 3)) + Pair.of(rest)
    return Pair.of(n) * _LOG2 + (s * Fraction(2) + s * square * series)


def _exp(x: Pair, *, halved: bool = False) -> Number:
    is_far = ~(abs(x.high) < _EXP_REACH)
    high = x.high.at_least(-_EXP_REACH).at_most(_EXP_REACH)
    n = (high * float(1 / _LOG2)).intrinsic("rint").unless(high.is_nan, 0)
    r = (Pair(high, x.low.unless(is_far, 0)) + Pair.of(-n) * _LOG2).rounded
    value = r.polynomial([1 / math.factorial(order) for order in range(14)])
    return scaled(value, n.convert("fptosi", DType.INT32) - int(halved))


def _with_domain_of_log(x: Number, result: Number) -> Number:
    special = x.unless(x < 0, math.nan).unless(x.equals(0), -math.inf)
    return special.unless((x > 0) & (x < math.inf), result)


def exp2(x: Number) -> Number:
    return _exp(Pair.of(x) * _LOG2)


def log2(x: Number) -> Number:
    return _with_domain_of_log(x, (_log(x) * (1 / _LOG2)).rounded)


def log10(x: Number) -> Number:
    return _with_domain_of_log(x, (_log(x) * (1 / _LOG10)).rounded)


def log1p(x: Number) -> Number:
    total = Pair.sum(x, x.like(1))
    result = (_log(total.high) + Pair.of(total.low / total.high)).rounded
    return _with_domain_of_log(total.high, result).unless(x.equals(0), x)


def power(x: Number, y: Number) -> Number:
    size = abs(x)
    logarithm = _log(size)
    result = _exp(Pair(_with_domain_of_log(size, logarithm.high), logarithm.low) * Pair.of(y))
    is_whole = y.intrinsic("trunc").equals(y)
    is_odd = is_whole & (y * 0.5).intrinsic("trunc").differs(y * 0.5)
    result = result.unless(size.equals(1) & ~y.is_nan, 1)
    result = result.unless(is_odd, result.intrinsic("copysign", x))
    result = result.unless((x < 0) & (size < math.inf) & ~is_whole, math.nan)
    return result.unless(x.equals(1) | y.equals(0), 1)


def hypot(x: Number, y: Number) -> Number:
    larger = abs(x).at_least(abs(y))
    scale = x.like(1).unless(larger > 2.0**500, 2.0**-600).unless(larger < 2.0**-500, 2.0**600)
    a, b = x * scale, y * scale
    result = fused(a, a, b * b).intrinsic("sqrt") / scale
    return result.unless(abs(x).equals(math.inf) | abs(y).equals(math.inf), math.inf)


def sinh(x: Number) -> Number:
    half, square = _exp(Pair.of(abs(x)), halved=True), x * x
    series = square.polynomial([1 / math.factorial(2 * order + 3) for order in range(9)])
    result = (half - x.like(0.25) / half).unless(abs(x) < 1, fused(abs(x) * square, series, abs(x)))
    return result.intrinsic("copysign", x)


def cosh(x: Number) -> Number:
    half = _exp(Pair.of(abs(x)), halved=True)
    return half + x.like(0.25) / half


def _log_of_double(x: Number) -> Number:
    return _with_domain_of_log(x, _log(x).rounded + float(_LOG2))


def asinh(x: Number) -> Number:
    size, square = abs(x), x * x
    result = log1p(size + square / ((square + 1).intrinsic("sqrt") + 1))
    return result.unless(size > _LARGE, _log_of_double(size)).intrinsic("copysign", x)


def acosh(x: Number) -> Number:
    excess = x - 1
    result = log1p(excess + fused(excess, excess, excess + excess).intrinsic("sqrt"))
    return result.unless(x > _LARGE, _log_of_double(x)).unless(x < 1, math.nan)


def atanh(x: Number) -> Number:
    size = abs(x)
    return (log1p((size + size) / (x.like(1) - size)) * 0.5).intrinsic("copysign", x)
