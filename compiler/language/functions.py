"""The functions of the language, as users call them. docs/language.md states their edge cases."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...runtime.dtypes import DType
from ...runtime.errors import DefinitionError
from ..diagnostics import explain
from . import promotion
from .expression import Constant, Expression, Operand, Operation
from .operations import as_form, fold_all
from .promotion import as_dtype, as_expression
from .widths import apply, as_word, choose


def _unary(name: str, summary: str) -> Callable[[Operand], Expression]:
    def function(x: Operand, /) -> Expression:
        return apply(name, x)

    function.__name__, function.__qualname__, function.__doc__ = name, name, summary
    return function


def _binary(name: str, summary: str) -> Callable[[Operand, Operand], Expression]:
    def function(x: Operand, y: Operand, /) -> Expression:
        return apply(name, x, y)

    function.__name__, function.__qualname__, function.__doc__ = name, name, summary
    return function


floordiv = _binary("floordiv", "x // y: the quotient, rounded down.")
floormod = _binary("floormod", "x % y: the remainder, with the sign of y.")
truncdiv = _binary("truncdiv", "The quotient, rounded towards zero as in C.")
truncmod = _binary("truncmod", "The remainder, with the sign of x as in C.")
minimum = _binary("minimum", "The smaller of x and y; NaN if either is.")
maximum = _binary("maximum", "The larger of x and y; NaN if either is.")
pow = _binary("pow", "x to the power of y.")
atan2 = _binary("atan2", "The angle whose tangent is the first argument over the second, from -pi to pi.")
hypot = _binary("hypot", "sqrt(x * x + y * y), without overflow on the way.")
copysign = _binary("copysign", "The magnitude of x with the sign of y.")
nextafter = _binary("nextafter", "The neighbour of x in the direction of y.")
ldexp = _binary("ldexp", "x * 2**y, with y taken as an int32.")
abs = _unary("abs", "The magnitude of x.")
exp = _unary("exp", "e to the power of x.")
exp2 = _unary("exp2", "2 to the power of x.")
exp10 = _unary("exp10", "10 to the power of x.")
log = _unary("log", "The natural logarithm.")
log2 = _unary("log2", "The logarithm to base 2.")
log10 = _unary("log10", "The logarithm to base 10.")
log1p = _unary("log1p", "log(1 + x), accurate for small x.")
sqrt = _unary("sqrt", "The square root.")
rsqrt = _unary("rsqrt", "1 / sqrt(x).")
erf = _unary("erf", "The error function.")
sigmoid = _unary("sigmoid", "1 / (1 + exp(-x)).")
sin = _unary("sin", "The sine of x radians.")
cos = _unary("cos", "The cosine of x radians.")
tan = _unary("tan", "The tangent of x radians.")
sinh = _unary("sinh", "The hyperbolic sine.")
cosh = _unary("cosh", "The hyperbolic cosine.")
tanh = _unary("tanh", "The hyperbolic tangent.")
asin = _unary("asin", "The inverse of sin.")
acos = _unary("acos", "The inverse of cos.")
atan = _unary("atan", "The inverse of tan.")
asinh = _unary("asinh", "The inverse of sinh.")
acosh = _unary("acosh", "The inverse of cosh.")
atanh = _unary("atanh", "The inverse of tanh.")
popcount = _unary("popcount", "How many bits of x are set.")
clz = _unary("clz", "How many zero bits lead x; its whole width for 0.")


def _to_whole(name: str, x: Operand) -> Expression:
    value = as_expression(x)
    return apply(name, value) if value.dtype.is_float else value


def floor(x: Operand, /) -> Expression:
    """Round down."""
    return _to_whole("floor", x)


def ceil(x: Operand, /) -> Expression:
    """Round up."""
    return _to_whole("ceil", x)


def trunc(x: Operand, /) -> Expression:
    """Round towards zero."""
    return _to_whole("trunc", x)


def nearbyint(x: Operand, /) -> Expression:
    """Round to the nearest whole number, and halves to the even one."""
    return _to_whole("nearbyint", x)


def round(x: Operand, /) -> Expression:
    """Round to the nearest whole number, and halves to the even one, as Python and NumPy do."""
    return nearbyint(x)


def ceildiv(x: Operand, y: Operand, /) -> Expression:
    """The quotient, rounded up."""
    a, b = as_expression(x), as_expression(y)
    if as_form(a) is not None and isinstance(b, Constant) and as_form(b) is not None and b.value > 0:
        return (a + (b - 1)) // b
    quotient = a // b
    return quotient + (a % b != 0)


def cast(x: Operand, dtype: Any) -> Expression:
    """Convert a value. Integers wrap; a float is cut towards zero and saturates, and NaN becomes 0."""
    value = promotion.cast(as_expression(x), as_dtype(dtype))
    # Whoever names a dtype wants arithmetic in it, so the result is not widened as indices are.
    return replace(value, span=None) if isinstance(value, Operation) and value.span else value


def reinterpret(x: Operand, dtype: Any) -> Expression:
    """The same bits as another dtype of the same width."""
    value, wanted = as_expression(x), as_dtype(dtype)
    value = promotion.cast(value, value.dtype)
    value = as_word(value) if wanted.bits == 32 else value
    if value.dtype.bits != wanted.bits or DType.BOOL in (value.dtype, wanted):
        cause = f"cannot reinterpret {value.dtype} as {wanted}: it takes two numeric dtypes of one width."
        raise DefinitionError(explain(cause, "To convert the value, use kf.cast."))
    if isinstance(value, Constant):
        folded = np.array(value.value, value.dtype.numpy).view(wanted.numpy).item()
        # A Python float would not keep the payload of a NaN.
        if not math.isnan(folded):
            return Constant(folded, wanted)
    return value if value.dtype is wanted else Operation("reinterpret", (value,), wanted)


def if_then_else(condition: Operand, then: Operand, otherwise: Operand) -> Expression:
    """Choose between two values. The side not taken may index outside its tensors: that is never loaded."""
    return choose(condition, then, otherwise)


def where(condition: Operand, x: Operand, y: Operand, /) -> Expression:
    """x where the condition holds, and y elsewhere: `if_then_else` under NumPy's name."""
    return choose(condition, x, y)


def clip(x: Operand, /, min: Operand | None = None, max: Operand | None = None) -> Expression:
    """x, but at least `min` and at most `max`, of which either may be None. If they cross, `max` wins."""
    value = as_expression(x)
    # As in NumPy, a Python integer that every value of the dtype satisfies need not fit in it.
    lowest, highest = value.dtype.limits if value.dtype.is_integer else (-math.inf, math.inf)
    is_data = as_form(value) is None and value.span is None
    if min is not None and not (is_data and isinstance(min, int) and min < lowest):
        value = maximum(value, min)
    if max is not None and not (is_data and isinstance(max, int) and max > highest):
        value = minimum(value, max)
    return value


def likely(condition: Operand, /) -> Expression:
    """The condition itself. Lowering finds the common case of a condition on indices without the hint."""
    return cast(condition, DType.BOOL)


def logical_and(first: Operand, /, *others: Operand) -> Expression:
    """True where every condition is."""
    return fold_all("and", [cast(condition, DType.BOOL) for condition in (first, *others)])


def logical_or(first: Operand, /, *others: Operand) -> Expression:
    """True where any condition is."""
    return fold_all("or", [cast(condition, DType.BOOL) for condition in (first, *others)])


def logical_not(condition: Operand, /) -> Expression:
    """True where the condition is not."""
    return ~cast(condition, DType.BOOL)


def isnan(x: Operand, /) -> Expression:
    """True for NaN."""
    return apply("not_equal", x, x)


def isinf(x: Operand, /) -> Expression:
    """True for the two infinities."""
    value = as_expression(x)
    return apply("equal", abs(value), math.inf) if value.dtype.is_float else as_expression(False)


def isfinite(x: Operand, /) -> Expression:
    """True for everything but NaN and the infinities."""
    value = as_expression(x)
    return abs(value) < math.inf if value.dtype.is_float else as_expression(True)


def min_value(dtype: Any) -> Expression:
    """The lowest finite value of a dtype."""
    return cast(as_dtype(dtype).limits[0], dtype)


def max_value(dtype: Any) -> Expression:
    """The highest finite value of a dtype."""
    return cast(as_dtype(dtype).limits[1], dtype)


def infinity(dtype: Any) -> Expression:
    """Positive infinity in a float dtype."""
    if not as_dtype(dtype).is_float:
        raise DefinitionError(explain(f"{as_dtype(dtype)} has no infinity.", "Use kf.max_value."))
    return cast(math.inf, dtype)


def q_multiply_shift(x: Operand, y: Operand, q: Operand, s: Operand) -> Expression:
    """The int32 product of x and y, which have q fractional bits, times 2**-s; halves round up."""
    operands = [as_expression(operand) for operand in (x, y, q, s)]
    for operand in operands:
        if not operand.dtype.is_integer:
            raise DefinitionError(
                explain(f"q_multiply_shift takes integers, but {operand} is {operand.dtype}.")
            )
    x, y, q, s = (cast(cast(operand, DType.INT32), DType.INT64) for operand in operands)
    product, shift = x * y, q + s
    # Shifting in two steps rounds without adding a half, which could overflow.
    return cast(choose(shift > 0, ((product >> (shift - 1)) + 1) >> 1, product << -shift), DType.INT32)
