"""Exponentials, logarithms, tanh, erf and sigmoid. docs/language.md has their errors."""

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


def in_two_factors(value: Number, n: Number) -> Number:
    """value * 2**(n - 2 bias). That power may be out of range, but its halves are not."""
    fraction_bits, _ = _format(value)
    first = n >> 1 << fraction_bits
    second = (n << fraction_bits) - first
    return value * first.view(value.dtype) * second.view(value.dtype)


def exp(x: Number, *, halved: bool = False) -> Number:
    _, bias = _format(x)
    n, r = _reduced(x.at_most((bias + 2 + halved) * math.log(2)), 2 * bias - halved)
    return in_two_factors(r.polynomial((1, *coefficients.EXP[x.dtype])), n)


def _exp2(x: Number) -> Number:
    fraction_bits, bias = _format(x)
    x, rounder = x.at_least(-2 * bias).at_most(bias + 2), 1.5 * 2**fraction_bits + 2 * bias
    rounded = x + rounder
    r = (x - (rounded - rounder)) * math.log(2)
    return in_two_factors(r.polynomial((1, *coefficients.EXP[x.dtype])), rounded.bits)


def decaying_exp(x: Number) -> Number:
    """A faster exp for x <= 0, with the same bits. A scaled polynomial keeps 2**n normal, in one factor."""
    fraction_bits, bias = _format(x)
    # Enough for either dtype. It leaves the offset even, as in `exp`, so that ties round the same way.
    lift = 55
    n, r = _reduced(x, bias + lift)
    lowered = [math.ldexp(each, -lift) for each in (1, *coefficients.EXP[x.dtype])]
    return r.polynomial(lowered) * (n << fraction_bits).view(x.dtype)


def _sigmoid(x: Number) -> Number:
    decayed = decaying_exp(-abs(x))
    return decayed.unless(x > 0, 1) / (decayed + 1)


def _binade(x: Number) -> tuple[Number, Number]:
    """An integer n, and f, such that a normal x is 2**n (1 + f), with 1 + f between sqrt(1/2) and sqrt(2)."""
    fraction_bits, _ = _format(x)
    signed = DType(f"int{x.dtype.bits}")
    bits = x.view(signed)
    exponent = (bits - x.like(math.sqrt(0.5)).view(signed)) >> fraction_bits
    return exponent, (bits - (exponent << fraction_bits)).view(x.dtype) - 1


def _as_float(exponent: Number, dtype: DType) -> Number:
    return exponent.resize(DType.INT32).convert("sitofp", dtype)


def log_reduced(x: Number) -> tuple[Number, Number]:
    """The same for any finite x above 0, with n as a float."""
    fraction_bits, bias = _format(x)
    is_subnormal = x < 2.0 ** (1 - bias)
    exponent, f = _binade(x.unless(is_subnormal, x * 2**fraction_bits))
    return _as_float(exponent, x.dtype) - x.like(0).unless(is_subnormal, fraction_bits), f


def _log_series(f: Number) -> tuple[Number, Number]:
    """s and c such that log(1 + f) = f + s c. The leading term is then free of error."""
    # With this s, 1 + f = (1 + s) / (1 - s) and 2 s = f - s f.
    s = f / (f + 2)
    square = s * s
    return s, square.multiply_add(square.polynomial(coefficients.LOG[f.dtype]), -f)


def _natural_log(n: Number, f: Number) -> Number:
    (s, correction), (high, low) = _log_series(f), _LOG2_PARTS[f.dtype]
    return n.multiply_add(high, s.multiply_add(correction, n * low) + f)


def with_domain_of_log(x: Number, result: Number) -> Number:
    special = x.unless(x < 0, math.nan).unless(x.equals(0), -math.inf)
    return special.unless((x > 0) & (x < math.inf), result)


def log(x: Number) -> Number:
    return with_domain_of_log(x, _natural_log(*log_reduced(x)))


def _log2(x: Number) -> Number:
    n, f = log_reduced(x)
    s, correction = _log_series(f)
    return with_domain_of_log(x, s.multiply_add(correction, f).multiply_add(1 / math.log(2), n))


def log1p(x: Number, *, is_fraction: bool = False) -> Number:
    """The logarithm of the rounded sum, with what the rounding lost put back into f.

    If x `is_fraction`, from 0 to 1 or NaN, the same bits need no test of the domain.
    """
    total, (fraction_bits, _) = x + 1, _format(x)
    exponent, f = _binade(total)
    inverse_power = x.like(1).view(exponent.dtype) - (exponent << fraction_bits)
    f = (x - (total - 1)).multiply_add(
        (inverse_power if is_fraction else inverse_power.at_least(0)).view(x.dtype), f
    )
    result = _natural_log(_as_float(exponent, x.dtype), f)
    return (result if is_fraction else with_domain_of_log(total, result)).unless(total.equals(1), x)


def _tanh(x: Number) -> Number:
    """tanh(x) = e / (e + 2), where e = exp(2 x) - 1."""
    fraction_bits, bias = _format(x)
    magnitude = abs(x).at_most(fraction_bits / 2)
    n, r = _reduced(magnitude + magnitude, bias)
    scale = (n << fraction_bits).view(x.dtype)
    e = scale.multiply_add((r * r).multiply_add(r.polynomial(coefficients.EXPM1[x.dtype]), r), scale - 1)
    return with_sign_of(x, e / (e + 2))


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
    return with_sign_of(x, e / (e + 1))


def with_sign_of(x: Number, positive: Number) -> Number:
    return (positive.bits | x.bits & 1 << x.dtype.bits - 1).view(x.dtype)


ELEMENTARY_FUNCTIONS: dict[str, Callable[..., Number]] = {
    "exp": exp,
    "exp2": _exp2,
    "log": log,
    "log2": _log2,
    "log1p": log1p,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "erf": _erf,
}
