"""The element operations: what each accepts, how operands are promoted, and how constants fold."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...runtime.dtypes import DType
from ...runtime.errors import DefinitionError
from .. import limits
from ..diagnostics import explain
from .expression import Constant, Expression, Index, NonNegative, Operand, Operation, non_negative
from .linear import Linear
from .promotion import as_expression, cast, constant, promote

FLOATS = frozenset(dtype for dtype in DType if dtype.is_float)
INTEGERS = frozenset(dtype for dtype in DType if dtype.is_integer)
NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {DType.BOOL}
ANY = frozenset(DType)


@dataclass(frozen=True)
class Rule:
    arity: int
    accepts: frozenset[DType]
    fold: Callable[..., Any]
    returns_bool: bool = False


def _truncated_quotient(a: Any, b: Any) -> Any:
    return np.trunc(a / b) if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _power(base: Any, exponent: Any) -> Any:
    if base.dtype.kind == "f":
        return np.power(base, exponent)
    # A negative power of an integer is a fraction, cut to 0, unless the base is 1 or -1.
    whole = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), np.zeros_like(whole), whole)


def _unsigned(x: Any) -> Any:
    return x.view(f"uint{8 * x.itemsize}")


def _leading_zeros(x: Any) -> Any:
    return 8 * x.itemsize - np.vectorize(lambda value: int(value).bit_length())(_unsigned(x))


_REAL_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "nearbyint": np.rint,
    "trunc": np.trunc,
    "exp": np.exp,
    "exp2": np.exp2,
    "exp10": lambda x: np.power(10.0, x),
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
}

# The operands of an operation share one dtype, except that the exponent of ldexp is an int32.
OPERATIONS: dict[str, Rule] = {
    "add": Rule(2, NUMBERS, np.add),
    "subtract": Rule(2, NUMBERS, np.subtract),
    "multiply": Rule(2, NUMBERS, np.multiply),
    "divide": Rule(2, FLOATS, np.divide),
    "floordiv": Rule(2, NUMBERS, np.floor_divide),
    "floormod": Rule(2, NUMBERS, np.mod),
    "truncdiv": Rule(2, NUMBERS, _truncated_quotient),
    "truncmod": Rule(2, NUMBERS, np.fmod),
    "pow": Rule(2, NUMBERS, _power),
    "negative": Rule(1, NUMBERS, np.negative),
    "abs": Rule(1, NUMBERS, np.abs),
    "minimum": Rule(2, ANY, np.minimum),
    "maximum": Rule(2, ANY, np.maximum),
    "less": Rule(2, ANY, np.less, returns_bool=True),
    "less_equal": Rule(2, ANY, np.less_equal, returns_bool=True),
    "equal": Rule(2, ANY, np.equal, returns_bool=True),
    "not_equal": Rule(2, ANY, np.not_equal, returns_bool=True),
    "and": Rule(2, BITS, np.bitwise_and),
    "or": Rule(2, BITS, np.bitwise_or),
    "xor": Rule(2, BITS, np.bitwise_xor),
    "not": Rule(1, BITS, np.invert),
    "shift_left": Rule(2, INTEGERS, np.left_shift),
    "shift_right": Rule(2, INTEGERS, np.right_shift),
    "popcount": Rule(1, INTEGERS, lambda x: np.bitwise_count(_unsigned(x))),
    "clz": Rule(1, INTEGERS, _leading_zeros),
    "atan2": Rule(2, FLOATS, np.arctan2),
    "hypot": Rule(2, FLOATS, np.hypot),
    "copysign": Rule(2, FLOATS, np.copysign),
    "nextafter": Rule(2, FLOATS, lambda x, y: y if x == y else np.nextafter(x, y)),
    "ldexp": Rule(2, FLOATS, np.ldexp),
    **{name: Rule(1, FLOATS, fold) for name, fold in _REAL_FUNCTIONS.items()},
}


def operate(name: str, *given: Operand) -> Expression:
    """Apply an operation, folding it where it can be."""
    rule = OPERATIONS[name]
    operands = [as_expression(operand) for operand in given]
    if (exact := index_arithmetic(name, operands)) is not None:
        return exact
    operands = _promoted(name, rule, operands)
    if name == "pow" and isinstance(operands[1], Constant) and operands[1].value in (2, 3):
        return fold_all("multiply", [operands[0]] * int(operands[1].value))
    dtype = DType.BOOL if rule.returns_bool else operands[0].dtype
    constants = [operand for operand in operands if isinstance(operand, Constant)]
    if len(constants) == len(operands):
        return _fold(name, constants, dtype)
    return Operation(name, (), dtype).with_operands(tuple(operands))


def select(condition: Operand, taken: Operand, otherwise: Operand) -> Expression:
    sides = promote([as_expression(taken), as_expression(otherwise)])
    test = cast(as_expression(condition), DType.BOOL)
    if not isinstance(test, Constant):
        sides = [cast(side, side.dtype) for side in sides]
    return Operation("select", (), sides[0].dtype).with_operands((test, *sides))


def index(form: Linear) -> Index:
    if max(-form.low, form.high, *map(abs, form.terms.values())) > limits.INDEX_MAGNITUDE:
        raise limits.LimitError(
            explain(
                f"the index {form} can pass 2**62.", 'For wrapping arithmetic, kf.cast it to "uint64" first.'
            )
        )
    low, high = DType.INT32.limits
    return Index(form, DType.INT32 if low <= form.low and form.high <= high else DType.INT64)


def as_form(operand: Expression) -> Linear | None:
    if isinstance(operand, Constant) and operand.weak and operand.dtype.is_integer:
        return Linear.of(operand.value)
    return operand.form if isinstance(operand, Index) else None


def index_arithmetic(name: str, operands: list[Expression]) -> Expression | None:
    """Keep arithmetic on indices linear, and so exact and open to analysis, wherever it can be."""
    if name == "not" and isinstance(operands[0], NonNegative):
        return non_negative(-operands[0].form - 1)
    forms = [form for form in map(as_form, operands) if form is not None]
    if len(forms) < len(operands) or not any(isinstance(operand, Index) for operand in operands):
        return None
    a, b = forms[0], forms[-1]
    known = None if b.terms else b.constant
    match name:
        case "negative":
            return index(-a)
        case "add":
            return index(a + b)
        case "subtract":
            return index(a - b)
        case "multiply" if not (a.terms and b.terms):
            return index(b * a.constant if known is None else a * known)
        case "floordiv" | "truncdiv" if known and known > 0 and (name == "floordiv" or a.low >= 0):
            return index(a // known)
        case "floormod" | "truncmod" if known and known > 0 and (name == "floormod" or a.low >= 0):
            return index(a % known)
        case "shift_left" | "shift_right" if known is not None and 0 <= known < 31:
            return index(a * 2**known if name == "shift_left" else a // 2**known)
        case "less":
            return non_negative(b - a - 1)
        case "less_equal":
            return non_negative(b - a)
        case "equal":
            return operate("and", non_negative(a - b), non_negative(b - a))
        case "not_equal":
            return operate("or", non_negative(a - b - 1), non_negative(b - a - 1))
    return None


def _promoted(name: str, rule: Rule, operands: list[Expression]) -> list[Expression]:
    exponent = [cast(operands.pop(), DType.INT32)] if name == "ldexp" else []
    if rule.accepts is FLOATS and all(isinstance(operand, Constant) and operand.weak for operand in operands):
        operands = [as_expression(float(operand)) for operand in operands]
    operands = promote(operands)
    if (dtype := operands[0].dtype) not in rule.accepts:
        wanted = "float32" if DType.FLOAT32 in rule.accepts and dtype.is_integer else "int32"
        remedy = f'Convert first, as in kf.cast(x, "{wanted}")' + (
            ", or use //." if name == "divide" else "."
        )
        operation = "/" if name == "divide" else name
        raise DefinitionError(explain(f"{operation} is not defined on {dtype} ({operands[0]}).", remedy))
    if not all(isinstance(operand, Constant) for operand in operands + exponent):
        operands = [cast(operand, dtype) for operand in operands]
    return operands + exponent


def _fold(name: str, operands: list[Constant], dtype: DType) -> Constant:
    weak = operands[0].weak and dtype is not DType.BOOL
    # nextafter and the bit counts depend on the width. The rest are folded in the widest type.
    sized = name in ("nextafter", "popcount", "clz")

    def array(operand: Constant) -> Any:
        if operand.dtype.is_float and not sized:
            # Whether a quotient reaches a whole number depends on how it was rounded.
            is_narrow = name in ("floordiv", "truncdiv") and not weak and operand.dtype.bits < 64
            return np.array(operand.value, np.float32 if is_narrow else np.float64)
        widened = weak and not sized and operand.dtype is DType.INT32
        return np.array(operand.value, np.int64 if widened else operand.dtype.numpy)

    with np.errstate(all="ignore"):
        value = np.asarray(OPERATIONS[name].fold(*map(array, operands))).item()
    return as_expression(value) if weak and not sized else constant(value, dtype)  # type: ignore[return-value]


def fold_all(name: str, operands: list[Expression]) -> Expression:
    return functools.reduce(functools.partial(operate, name), operands)
