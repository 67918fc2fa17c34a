"""Element operations as LLVM instructions, on scalars and vectors alike."""

import functools
import operator
from collections.abc import Callable

from ...runtime.dtypes import DType
from ..language.expression import Constant, Operation
from ..language.softmax_exp import ApproximateExp2, NonPositiveExp
from .maths.conversions import cast, narrow, widen
from .maths.elementary import ELEMENTARY_FUNCTIONS, decaying_exp, log1p
from .maths.floats import FLOAT_OPERATIONS, nextafter
from .maths.hyperbolic import HYPERBOLIC_FUNCTIONS
from .maths.integers import INTEGER_OPERATIONS
from .maths.number import HALVES, Number, call_by_lane, constant_value, define_once, element_type
from .maths.powers import POWERS
from .maths.trigonometry import TRIGONOMETRIC_FUNCTIONS
from .writer import FunctionWriter, Value, literal


def _integer_extreme(kind: str, a: Number, b: Number) -> Number:
    if a.dtype is DType.BOOL:
        return a & b if kind == "min" else a | b
    return a.intrinsic(("s" if a.dtype.is_signed else "u") + kind, b)


_INSTRUCTIONS: dict[str, Callable[..., Number]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "abs": operator.abs,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Number.equals,
    "not_equal": Number.differs,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "minimum": lambda a, b: _integer_extreme("min", a, b),
    "maximum": lambda a, b: _integer_extreme("max", a, b),
    "popcount": lambda x: x.intrinsic("ctpop"),
    "clz": lambda x: x.intrinsic("ctlz", literal(0, "i1")),
    "copysign": lambda a, b: a.intrinsic("copysign", b),
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "trunc": lambda x: x.intrinsic("trunc"),
    "nearbyint": lambda x: x.intrinsic("rint"),
    "sqrt": lambda x: x.intrinsic("sqrt"),
}
_FLOAT_ROUTINES: dict[str, Callable[..., Number]] = {
    **FLOAT_OPERATIONS,
    **ELEMENTARY_FUNCTIONS,
    **POWERS,
    **HYPERBOLIC_FUNCTIONS,
    **TRIGONOMETRIC_FUNCTIONS,
    "decaying_exp": decaying_exp,
    "log1p_of_fraction": functools.partial(log1p, is_fraction=True),
}


@functools.cache
def storage_type(dtype: DType) -> str:
    """The LLVM type of an element in memory."""
    return "i8" if dtype is DType.BOOL else element_type(dtype)


def from_storage(writer: FunctionWriter, stored: Value, dtype: DType) -> Value:
    """Convert from the type in memory to the type in registers. They differ only for bool."""
    if dtype is DType.BOOL:
        return writer.compare("icmp ne", stored, literal(0, "i8", stored.lanes))
    return stored


def to_storage(writer: FunctionWriter, value: Value, dtype: DType) -> Value:
    return writer.convert("zext", value, "i8") if dtype is DType.BOOL else value


def emit_constant(constant: Constant) -> Value:
    return constant_value(constant.value, constant.dtype)


def emit_multiply_add(writer: FunctionWriter, dtype: DType, a: Value, b: Value, total: Value) -> Value:
    """`total + a * b` in a float sum, the one place where two operations may round as one."""
    if dtype not in HALVES:
        return writer.intrinsic("fmuladd", a, b, total)
    numbers = [Number(writer, value, dtype) for value in (a, b, total)]
    return _call("multiply_add", _through_float32(Number.multiply_add), numbers, dtype)


def emit_operation(writer: FunctionWriter, operation: Operation, operands: list[Value]) -> Value:
    """The operands all have the same number of lanes."""
    name, dtype = "decaying_exp" if isinstance(operation, NonPositiveExp) else operation.name, operation.dtype
    if name == "log1p" and isinstance(operation.operands[0], NonPositiveExp):
        name = "log1p_of_fraction"
    if name == "select":
        return writer.select(*operands)
    if isinstance(operation, ApproximateExp2) and writer.target.has("ex2"):
        return call_by_lane("llvm.nvvm.ex2.approx.ftz.f", Number(writer, operands[0], dtype)).value
    numbers = [
        Number(writer, value, node.dtype) for value, node in zip(operands, operation.operands, strict=True)
    ]
    source = numbers[0].dtype
    if name == "reinterpret":
        return numbers[0].view(dtype).value
    if name == "cast":
        if source.is_float:
            return _call(f"cast_to_{dtype}", lambda x: cast(x, dtype), numbers, dtype)
        return cast(numbers[0], dtype).value
    if name == "nextafter":
        return _call(name, nextafter, numbers, dtype)
    if name in ("minimum", "maximum") and isinstance(operation.operands[0], Constant):
        numbers.reverse()  # A constant second operand needs no test for NaN.
    routine = (_FLOAT_ROUTINES if source.is_float else INTEGER_OPERATIONS).get(name)
    if source in HALVES:
        return _call(name, _through_float32(routine or _INSTRUCTIONS[name]), numbers, dtype)
    return _call(name, routine, numbers, dtype) if routine else _INSTRUCTIONS[name](*numbers).value


def _through_float32(function: Callable[..., Number]) -> Callable[..., Number]:
    def on_halves(*operands: Number) -> Number:
        result = function(*map(widen, operands))
        return narrow(result, operands[0].dtype) if result.dtype.is_float else result

    return on_halves


def _call(name: str, function: Callable[..., Number], operands: list[Number], dtype: DType) -> Value:
    """Define a routine once and call it, which keeps the text of an unrolled loop short.

    LLVM folds constants as it inlines, so a constant divisor or shift pays nothing for the special cases.
    """
    first = operands[0]
    symbol = f"kf.{name}.{first.dtype}x{first.lanes}"
    define_once(symbol, "alwaysinline", function, operands, first.lanes)
    return first.writer.call(symbol, element_type(dtype), first.lanes, *(each.value for each in operands))
