"""exp, log, tanh, erf and sigmoid as code that vectorises. docs/language.md has their errors."""

import math
from collections.abc import Callable

import numpy as np

from ....runtime.dtypes import DType
from . import coefficients
from .number import Number

# log(2) as the sum of two floats (Cody-Waite). The first has few bits, so n times it is exact.
_LOG2_PARTS = {
    DType.FLOAT32: (0.693145751953125, 1.4286068203094173e-06),
    DType.FLOAT64: (0.6931471805598903, 5.497923018708371e-14),
}


def _format(x: Number) -> tuple[int, int]:
    """The number of bits in the fraction, and the bias of the exponent."""
    info = np.finfo(x.dtype.numpy)
    return info.nmant, info.maxexp - 1


def _reduced(x: Number, offset: int) -> tuple[Number, Number]:
    """Range reduction: exp(x) = 2**n exp(r). Returns an integer whose low bits are n + offset, and r.

    x is clamped where n + offset is 0, well past the underflow of exp. That makes the factor 2**n exactly 0,
    so a masked score costs no underflow, which takes an Intel core over a hundred cycles.
    """
    fraction_bits, _ = _format(x)
    x = x.at_least(-offset * math.log(2))
    # A float of this size has no room for a fraction, so adding it rounds to an integer.
    rounder = 1.5 * 2**fraction_bits + offset
    rounded = x.multiply_add(1 / math.log(2), rounder)
    for part in _LOG2_PARTS[x.dtype]:
        x = (rounded - rounder).multiply_add(-part, x)
    return rounded.bits, x


def _exp(x: Number) -> Number:
    fraction_bits, bias = _format(x)
    n, r = _reduced(x.at_most((bias + 2) * math.log(2)), 2 * bias)
    # 2**n itself may be out of range, so it is applied in two halves. Only the second can round.
    first = n >> 1 << fraction_bits
    second = (n << fraction_bits) - first
    return r.polynomial((1, *coefficients.EXP[x.dtype])) * first.view(x.dtype) * second.view(x.dtype)


def decaying_exp(x: Number) -> Number:
    """A faster exp for x <= 0, with the same bits. A scaled polynomial keeps 2**n normal, in one factor."""
    fraction_bits, bias = _format(x)
    # Enough for either dtype. It leaves the offset even, as in `_exp`, so that ties round the same way.
    lift = 55
    n, r = _reduced(x, bias + lift)
    lowered = [math.ldexp(each, -lift) for each in (1, *coefficients.EXP[x.dtype])]
    return r.polynomial(lowered) * (n << fraction_bits).view(x.dtype)


def _sigmoid(x: Number) -> Number:
    decayed = decaying_exp(-abs(x))
    return decayed.unless(x > 0, 1) / (decayed + 1)


def _log(x: Number) -> Number:
    """log(x) = n log(2) + log(1 + f), where 1 + f lies between sqrt(1/2) and sqrt(2)."""
    fraction_bits, bias = _format(x)
    signed = DType(f"int{x.dtype.bits}")
    is_subnormal = x < 2.0 ** (1 - bias)
    bits = x.unless(is_subnormal, x * 2**fraction_bits).view(signed)
    exponent = (bits - x.like(math.sqrt(0.5)).view(signed)) >> fraction_bits
    f = (bits - (exponent << fraction_bits)).view(x.dtype) - 1
    n = exponent.resize(DType.INT32).convert("sitofp", x.dtype) - x.like(0).unless(
        is_subnormal, fraction_bits
    )
    # With this s, 1 + f = (1 + s) / (1 - s) and 2 s = f - s f. The leading term f is then free of error.
    s = f / (f + 2)
    square = s * s
    correction = square.multiply_add(square.polynomial(coefficients.LOG[x.dtype]), -f)
    high, low = _LOG2_PARTS[x.dtype]
    result = n.multiply_add(high, s.multiply_add(correction, n * low) + f)
    special = x.unless(x < 0, math.nan).unless(x.equals(0), -math.inf)
    return special.unless((x > 0) & (x < math.inf), result)


def _tanh(x: Number) -> Number:
    """tanh(x) = e / (e + 2), where e = exp(2 x) - 1."""
    fraction_bits, bias = _format(x)
    magnitude = abs(x).at_most(fraction_bits / 2)
    n, r = _reduced(magnitude + magnitude, bias)
    scale = (n << fraction_bits).view(x.dtype)
    e = scale.multiply_add((r * r).multiply_add(r.polynomial(coefficients.EXPM1[x.dtype]), r), scale - 1)
    return _with_sign_of(x, e / (e + 2))


def _erf(x: Number) -> Number:
    """erf(x) = e / (e + 1), where e + 1 is the fourth power of a polynomial.

    The division damps the polynomial's error as erf nears 1, so one polynomial serves the whole range. The
    result never passes 1 and ends at exactly 1, which GELU needs to reach 0.
    """
    magnitude = abs(x).at_most(coefficients.ERF_REACH[x.dtype])
    e = magnitude * magnitude.polynomial(coefficients.ERF[x.dtype])
    for _ in range(2):
        # Squares e + 1 without forming it, which would lose the digits of a small e.
        e = e.multiply_add(e, e + e)
    return _with_sign_of(x, e / (e + 1))


def _with_sign_of(x: Number, positive: Number) -> Number:
    return (positive.bits | x.bits & 1 << x.dtype.bits - 1).view(x.dtype)


ELEMENTARY_FUNCTIONS: dict[str, Callable[..., Number]] = {
    "exp": _exp,
    "log": _log,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "erf": _erf,
}
