"""The element operations on arrays."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...runtime.dtypes import DType

Array = NDArray[Any]


def convert(values: Array, dtype: DType) -> Array:
    """What kf.cast does."""
    if not (DType(values.dtype.name).is_float and dtype.is_integer):
        return values.astype(dtype.numpy, copy=False)
    low, high = (dtype.numpy.type(limit) for limit in dtype.limits)
    wide = np.nan_to_num(values.astype(np.float64))
    # As a float, the highest 64-bit integer rounds up to a value that no longer fits.
    over = wide >= float(high)
    return np.where(over, high, np.where(over, 0, np.maximum(wide, float(low))).astype(dtype.numpy))


def _bits(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def _truncdiv(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return np.trunc(a / b)
    return a // b + ((a % b != 0) & ((a < 0) != (b < 0)))


def _integer_power(base: Array, exponent: Array) -> Any:
    reciprocal = np.where((base == 1) | (base == -1), np.where(exponent % 2 == 0, 1, base), 0)
    return np.where(exponent < 0, reciprocal, base ** np.maximum(exponent, 0))


def _clz(x: Array) -> Any:
    smeared = _bits(x)
    for shift in (1, 2, 4, 8, 16, 32):
        smeared = smeared | smeared >> shift
    return np.bitwise_count(~smeared)


def _sigmoid(x: Array) -> Any:
    decayed = np.exp(-np.abs(x))
    return np.where(x < 0, decayed, 1) / (1 + decayed)


# NumPy's own result in the operands' dtype is the definition of these. Half floats pass through float32.
_EXACT: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "floordiv": np.floor_divide,
    "floormod": np.remainder,
    "truncdiv": _truncdiv,
    "truncmod": np.fmod,
    "pow": _integer_power,
    "negative": np.negative,
    "abs": np.absolute,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "not_equal": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "popcount": lambda x: np.bitwise_count(_bits(x)),
    "clz": _clz,
    "copysign": np.copysign,
    "ldexp": np.ldexp,
    "floor": np.floor,
    "ceil": np.ceil,
    "nearbyint": np.rint,
    "trunc": np.trunc,
    "sqrt": np.sqrt,
}

# Kernels only approximate these, so they are computed in float64 and rounded.
_APPROXIMATED: dict[str, Callable[..., Any]] = {
    "pow": np.power,
    "rsqrt": lambda x: np.reciprocal(np.sqrt(x)),
    "exp10": lambda x: 10.0**x,
    "erf": lambda x: np.fromiter(map(math.erf, x.ravel().tolist()), np.float64).reshape(x.shape),
    "sigmoid": _sigmoid,
    **{
        name: getattr(np, name)
        for name in (
            *("exp", "exp2", "log", "log2", "log10", "log1p", "hypot", "atan2"),
            *("sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "asinh", "acosh", "atanh"),
        )
    },
}


def apply(name: str, operands: list[Array], dtype: DType) -> Array:
    """The operation `name`, whose result is of `dtype`."""
    if name == "cast":
        return convert(operands[0], dtype)
    if name == "reinterpret":
        return operands[0].view(dtype.numpy)
    if name == "select":
        result = np.where(*operands)
    elif name == "nextafter":
        # Between the two zeros, NumPy's float16 stays put while C and its other dtypes move.
        result = np.where(operands[0] == operands[1], operands[1], np.nextafter(*operands))
    elif dtype.is_float and name in _APPROXIMATED:
        result = _APPROXIMATED[name](*(operand.astype(np.float64) for operand in operands))
    else:
        result = _EXACT[name](*map(_widened, operands))
    return np.asarray(result).astype(dtype.numpy, copy=False)


def _widened(values: Array) -> Array:
    is_half = values.itemsize == 2 and values.dtype.kind not in "iu"
    return values.astype(np.float32) if is_half else values
