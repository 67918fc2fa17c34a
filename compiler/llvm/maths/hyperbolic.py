"""sinh, cosh and the inverse hyperbolic functions, in terms of exp and log1p."""

import math
from collections.abc import Callable

from ....runtime.dtypes import DType
from .elementary import exp, log1p, with_sign_of
from .number import Number

# From here on, x * x + 1 rounds to x * x.
_LARGE = 2**28
# The terms of sinh's series that matter below 1, after the first.
_SINH_TERMS = {DType.FLOAT32: 5, DType.FLOAT64: 9}


def _sinh(x: Number) -> Number:
    size, square = abs(x), x * x
    half = exp(size, halved=True)
    series = square.polynomial([1 / math.factorial(2 * order + 3) for order in range(_SINH_TERMS[x.dtype])])
    # Near 0, the two exponentials would cancel.
    return with_sign_of(
        x, (half - x.like(0.25) / half).unless(size < 1, (size * square).multiply_add(series, size))
    )


def _cosh(x: Number) -> Number:
    half = exp(abs(x), halved=True)
    return half + x.like(0.25) / half


def _log1p_unless_large(argument: Number, size: Number) -> Number:
    """log1p(argument), where the argument tends to 2 * size - 1 and would overflow on the way there."""
    is_large = size > _LARGE
    return log1p(argument.unless(is_large, size - 1)) + size.like(0).unless(is_large, math.log(2))


def _asinh(x: Number) -> Number:
    size, square = abs(x), x * x
    return with_sign_of(x, _log1p_unless_large(size + square / ((square + 1).intrinsic("sqrt") + 1), size))


def _acosh(x: Number) -> Number:
    excess = x - 1
    root = excess.multiply_add(excess, excess + excess).intrinsic("sqrt")
    return _log1p_unless_large(excess + root, x).unless(x < 1, math.nan)


def _atanh(x: Number) -> Number:
    size = abs(x)
    return with_sign_of(x, log1p((size + size) / (x.like(1) - size)) * 0.5)


HYPERBOLIC_FUNCTIONS: dict[str, Callable[..., Number]] = {
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
}
