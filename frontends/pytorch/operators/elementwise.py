"""Arithmetic, comparisons and conversions."""

import operator
from collections.abc import Callable

from ....compiler import nn
from ....compiler.language import functions
from ....compiler.language.expression import Expression, Operand
from ....compiler.language.functions import cast, if_then_else
from ....compiler.language.tensor import Tensor
from ....compiler.nn.precision import widened
from ....compiler.nn.stages import stage
from ....runtime.dtypes import DType
from ..registry import Call, lowering, refuse
from .common import Formula, Value, element, expm1, mapped, pointwise, promoted, require

_SAME_NAMES = """abs acos acosh asin asinh atan atan2 atanh ceil cos cosh erf exp exp2 floor hypot log log10
log1p log2 maximum minimum round rsqrt sigmoid sin sinh sqrt tan tanh trunc"""
#: Computed in the result's dtype.
_ARITHMETIC: dict[str, Formula] = {
    **{name: getattr(functions, name) for name in _SAME_NAMES.split()},
    "bitwise_and.Scalar bitwise_and.Tensor bitwise_and.Scalar_Tensor": operator.and_,
    "bitwise_or.Scalar bitwise_or.Tensor bitwise_or.Scalar_Tensor": operator.or_,
    "bitwise_xor.Scalar bitwise_xor.Tensor bitwise_xor.Scalar_Tensor": operator.xor,
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar __lshift__.Scalar __lshift__.Tensor": (
        operator.lshift
    ),
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar __rshift__.Scalar __rshift__.Tensor": (
        operator.rshift
    ),
    "clamp_max clamp_max.Tensor": functions.minimum,
    "clamp_min clamp_min.Tensor": functions.maximum,
    "copysign.Scalar copysign.Tensor": functions.copysign,
    "div.Scalar div.Tensor": operator.truediv,
    "expm1": expm1,
    "fmax": lambda a, b: if_then_else((a > b) | functions.isnan(b), a, b),
    "fmin": lambda a, b: if_then_else((a < b) | functions.isnan(b), a, b),
    "mul.Scalar mul.Tensor": operator.mul,
    "neg": operator.neg,
    "pow.Scalar pow.Tensor_Tensor": functions.pow,
    "reciprocal": lambda x: 1 / x,
    "sign": lambda x: cast(x > 0, x.dtype) - cast(x < 0, x.dtype),
}
#: Computed on the elements as they are.
_TESTS: dict[str, Formula] = {
    "isinf": functions.isinf,
    "isnan": functions.isnan,
    "logical_and": functions.logical_and,
    "logical_not": functions.logical_not,
    "logical_or": functions.logical_or,
    "logical_xor": lambda a, b: cast(a, DType.BOOL) ^ cast(b, DType.BOOL),
    "signbit": lambda x: functions.copysign(1, widened(x)) < 0 if x.dtype.is_float else widened(x) < 0,
}
_DIVISIONS: dict[str, Formula] = {
    "floor_divide floor_divide.Scalar": functions.floordiv,
    "fmod.Scalar fmod.Tensor": functions.truncmod,
    "remainder.Scalar remainder.Tensor remainder.Scalar_Tensor": functions.floormod,
}
_COMPARISONS: dict[str, Formula] = {
    f"{name}.Scalar {name}.Tensor": getattr(operator, name) for name in ("eq", "ge", "gt", "le", "lt", "ne")
}
#: Powers that need no logarithm.
_POWERS: dict[object, Formula] = {
    1: lambda x: x,
    0.5: functions.sqrt,
    -0.5: functions.rsqrt,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def _divided(call: Call, formula: Formula, a: Value, b: Value, name: str) -> Tensor:
    if not call.dtype.is_float:
        shape = b.shape if isinstance(b, Tensor) else ()
        require(
            call,
            stage(shape, lambda at: cast(element(b, at), call.dtype) != 0, "nonzero"),
            "it divides by 0.",
        )
    return pointwise(call, formula, a, b, name=name)


def _compared(call: Call, formula: Formula, a: Value, b: Value, name: str) -> Tensor:
    dtype = call.promoted()
    return mapped(call, lambda a, b: formula(cast(a, dtype), cast(b, dtype)), a, b, name=name)


def _register(names: str, formula: Formula, apply: Callable[..., Tensor]) -> None:
    name = names.split()[0].partition(".")[0]
    lowering(*names.split())(lambda call, *operands: apply(call, formula, *operands, name=name))


for _table, _apply in (
    (_ARITHMETIC, pointwise),
    (_TESTS, mapped),
    (_DIVISIONS, _divided),
    (_COMPARISONS, _compared),
):
    for _names, _formula in _table.items():
        _register(_names, _formula, _apply)


def scaled(value: Expression, factor: Operand) -> Expression:
    return value if isinstance(factor, int | float) and factor == 1 else value * cast(factor, value.dtype)


@lowering("add.Scalar", "add.Tensor")
def add(call: Call, a: Value, b: Value, alpha: Operand) -> Tensor:
    return pointwise(call, lambda a, b: a + scaled(b, alpha), a, b, name="add")


@lowering("sub.Scalar", "sub.Tensor")
def subtract(call: Call, a: Value, b: Value, alpha: Operand) -> Tensor:
    return pointwise(call, lambda a, b: a - scaled(b, alpha), a, b, name="subtract")


@lowering("rsub.Scalar", "rsub.Tensor")
def subtract_from(call: Call, a: Value, b: Value, alpha: Operand) -> Tensor:
    return subtract(call, b, a, alpha)


@lowering("div.Scalar_mode", "div.Tensor_mode")
def divide(call: Call, a: Value, b: Value, *, rounding_mode: str | None) -> Tensor:
    formulas = {None: operator.truediv, "floor": functions.floordiv, "trunc": functions.truncdiv}
    return _divided(call, formulas[rounding_mode], a, b, "divide")


@lowering("pow.Tensor_Scalar")
def power(call: Call, x: Tensor, exponent: Operand) -> Tensor:
    if isinstance(exponent, int | float) and exponent in _POWERS:
        return pointwise(call, _POWERS[exponent], x, name="power")
    return pointwise(call, functions.pow, x, exponent, name="power")


@lowering("round.decimals")
def round_to(call: Call, x: Tensor, *, decimals: int) -> Tensor:
    unit = 10.0 ** abs(decimals)
    if decimals < 0:
        return pointwise(call, lambda x: functions.round(x / unit) * unit, x, name="round")
    return pointwise(call, lambda x: functions.round(x * unit) / unit, x, name="round")


@lowering("bitwise_not")
def bitwise_not(call: Call, x: Tensor) -> Tensor:
    return mapped(call, operator.invert, x, name="not")


@lowering("nextafter")
def next_after(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return nn.elementwise(
        functions.nextafter, nn.cast(a, call.dtype), nn.cast(b, call.dtype), name="nextafter"
    )


@lowering("clamp", "clamp.Tensor", "hardtanh")
def clamp(call: Call, x: Tensor, low: Value | None, high: Value | None) -> Tensor:
    def clamped(x: Operand, *bounds: Operand | None) -> Expression:
        limits = (None if each is None else promoted(each, call.dtype) for each in bounds)
        return functions.clip(promoted(x, call.dtype), *limits)

    return mapped(call, clamped, x, low, high, name="clamp")  # type: ignore[arg-type]


@lowering("where.self")
def where(call: Call, condition: Tensor, a: Value, b: Value) -> Tensor:
    def chosen(condition: Expression, a: Operand, b: Operand) -> Expression:
        return if_then_else(condition, cast(a, call.dtype), cast(b, call.dtype))

    return mapped(call, chosen, condition, a, b, name="where")


@lowering("masked_fill.Scalar", "masked_fill.Tensor")
def masked_fill(call: Call, x: Tensor, mask: Tensor, value: Value) -> Tensor:
    return where(call, mask, value, x)


@lowering("_to_copy", "prims.convert_element_type")
def convert(call: Call, x: Tensor, *dtype: object) -> Tensor:
    """PyTorch takes a float to a narrow integer by way of a wide one, so -1.0 becomes the uint8 255."""
    wraps = x.dtype.is_float and call.dtype.is_integer and call.dtype.bits < 32
    return nn.cast(nn.cast(x, DType.INT64) if wraps else x, call.dtype)


@lowering("copy", "fill.Tensor")
def copy(call: Call, destination: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    own = source.shape[max(len(source.shape) - len(call.shape), 0) :]
    return nn.broadcast_to(nn.reshape(convert(call, source), own), call.shape)


@lowering("view.dtype")
def reinterpret(call: Call, x: Tensor, dtype: object) -> Tensor:
    if x.dtype.bits != call.dtype.bits:
        refuse("a view as a dtype of another width is not supported.")
    return mapped(call, lambda x: functions.reinterpret(x, call.dtype), x, name="reinterpret")


@lowering("_assert_async", "_assert_async.msg")
def assert_true(call: Call, condition: Value, message: str = "an assertion failed.") -> None:
    shape = condition.shape if isinstance(condition, Tensor) else ()
    require(call, stage(shape, lambda at: cast(element(condition, at), DType.BOOL), "asserted"), message)


lowering("_assert_scalar")(assert_true)


@lowering("_assert_tensor_metadata", takes_empty=True)
def assert_metadata(call: Call, *tensor_and_metadata: object) -> None:
    """A module checks the shapes and dtypes of its inputs, and all others follow from those."""
