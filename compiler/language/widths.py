"""Giving each expression of indices the width that its range needs, up to 64 bits.

A linear form knows its own range. Any other operation on indices gets one here, by interval arithmetic, and
is computed in int64 if int32 cannot hold it. Intervals overestimate, as in `i * (n - i)`, so where the points
are few enough they are all tried first: an expression is not widened, and its hash not changed, without need.

Past 64 bits it wraps, as data does, and is refused only if that would make a load read another element.

Only what users write passes through here. A stored workload is rebuilt with the dtypes that it was saved in.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from ...runtime.dtypes import DType
from .. import limits
from ..diagnostics import explain
from .expression import Constant, Expression, Index, Operand, Operation, Span, loads, nodes, variables
from .linear import Variable
from .operations import index_arithmetic, operate, select
from .points import evaluate_at, is_static, paths_to, points_of, reached_at
from .promotion import as_expression, cast
from .sizes import is_sized

# A power or a shift past this count overflows every dtype, so no larger number is ever worked out.
_LARGEST_COUNT = 65
# More bits than wrapping leaves intact.
_ALL_BITS = 65


def apply(name: str, *given: Operand) -> Expression:
    """`operate`, in int64 if the operands are expressions of indices and int32 is too narrow."""
    operands = [as_expression(operand) for operand in given]
    if (linear := index_arithmetic(name, operands)) is not None:
        return linear
    if name in ("clz", "popcount"):
        operands = [as_word(operand) for operand in operands]
    if name in ("and", "or", "xor") and any(_is_int32_data(operand) for operand in operands):
        operands = [as_word(operand) for operand in operands]
    is_arithmetic = any(operand.dtype.is_integer for operand in operands)
    spans = _spans_of(operands) if is_arithmetic and name in _SPANS else None
    if spans is None or all(isinstance(operand, Constant) for operand in operands):
        return operate(name, *operands)
    span = _SPANS[name](*spans)
    if _fit(DType.INT32, *spans) and not _fit(DType.INT32, span) and is_static(*operands):
        points, complete = points_of(variables(*operands))
        if complete and name in _GROWING:
            span = _hull_of(_unwrapped(name, operands, points))
    return _with_span(operate(name, *_widened(operands, span, *spans)), span)


def as_word(value: Expression) -> Expression:
    """A widened expression whose bits fit in 32, such as `1 << i % 32`, as the int32 that has those bits."""
    if value.dtype is not DType.INT64 or not value.span or value.span[0] < -(2**31) or value.span[1] >= 2**32:
        return value
    parts = nodes(value)
    if any(isinstance(part, Index) and part.dtype is DType.INT64 for part in parts):
        return value
    words: dict[int, Expression] = {}
    for part in parts:
        match part:
            case _ if part.dtype is not DType.INT64:
                word = part
            case Operation(name="cast", operands=(inner,)) if inner.dtype is DType.INT32:
                word = inner
            case Operation(name="add" | "subtract" | "multiply" | "and" | "or" | "xor" | "not" | "negative"):
                word = operate(part.name, *(words[id(operand)] for operand in part.operands))
            case Operation(name="shift_left", span=(_, high)) if high < 2**32:
                word = operate(part.name, *(words[id(operand)] for operand in part.operands))
            case _:
                word = cast(part, DType.INT32)
        words[id(part)] = word
    return words[id(value)]


def choose(condition: Operand, taken: Operand, otherwise: Operand) -> Expression:
    """`select`, which is an expression of indices if both of its sides are."""
    test, sides = as_expression(condition), [as_expression(taken), as_expression(otherwise)]
    spans = _spans_of(sides) if any(side.dtype.is_integer for side in sides) else None
    of_constants = all(isinstance(side, Constant) for side in sides)
    if spans is None or (of_constants and (isinstance(test, Constant) or not is_static(test))):
        return select(test, *sides)
    span = _hull(*spans[0], *spans[1])
    return _with_span(select(test, *(sides if of_constants else _widened(sides, span))), span)


def widen_reduction(
    kind: str, parts: list[Expression], axes: Sequence[Variable]
) -> tuple[list[Expression], Span | None]:
    """A reduction's term and init, wide enough for its result, and that result's range."""
    spans = _spans_of(parts) if any(part.dtype.is_integer for part in parts) else None
    if spans is None or isinstance(parts[0], Constant) or kind not in ("sum", "prod", "min", "max"):
        return parts, None
    if kind in ("min", "max"):
        return _widened(parts, *spans), _hull(*itertools.chain(*spans))
    count = math.prod(axis.capacity for axis in axes)
    sized = is_sized(*(axis.extent for axis in axes))
    name = "add" if kind == "sum" else "multiply"
    span = _SPANS["multiply" if kind == "sum" else "pow"](spans[0], (0 if sized else count, count))
    span = _SPANS[name](span, spans[1]) if len(parts) > 1 else span
    if not (sized or _fit(DType.INT32, span)) and (totals := _totals(name, parts, axes)) is not None:
        span = _hull_of(totals)
    return _widened(parts, span, *spans), span


def check_widths(root: Expression) -> None:
    """Refuse an expression of indices that overflows int64 at a point where a load's index depends on it."""
    suspects = {
        id(node)
        for node in _needed_whole(root)
        if isinstance(node, Operation) and node.span and not _fit(DType.INT64, node.span)
        if node.name in _GROWING
    }
    for node, tests in paths_to(root, suspects):
        assert isinstance(node, Operation)
        if not is_static(node):
            _refuse(node)
        static = tuple((test, outcome) for test, outcome in tests if is_static(test))
        points, _ = points_of(variables(node, *(test for test, _ in static)))
        # Floats are too coarse to place the limit, but a result that wrapped is far from the true one.
        error = np.abs(_unwrapped(node.name, node.operands, points) - evaluate_at(node, points))
        if np.any((error > 2.0**62) & reached_at(static, points)):
            _refuse(node)


def _needed_whole(root: Expression) -> Iterator[Expression]:
    """The parts of loads' indices, but for those of which a mask keeps only the low bits, as in a hash."""
    seen: set[tuple[int, int]] = set()
    stack = [(index, _ALL_BITS) for load in loads(root) for index in load.operands]
    while stack:
        node, bits = stack.pop()
        if not isinstance(node, Operation) or (id(node), bits) in seen:
            continue
        seen.add((id(node), bits))
        if bits == _ALL_BITS:
            yield node
        stack += [(operand, _bits_needed(node, place, bits)) for place, operand in enumerate(node.operands)]


def _bits_needed(node: Operation, place: int, bits: int) -> int:
    """How many low bits of an operand decide the low `bits` of the result."""
    match node.name, node.operands:
        case "and", (Constant(value=int(mask)), _) | (_, Constant(value=int(mask))) if mask >= 0:
            return min(bits, mask.bit_length())
        case "floormod", (_, Constant(value=int(divisor))) if divisor > 0 and divisor.bit_count() == 1:
            return min(bits, divisor.bit_length() - 1)
        case "shift_right", (_, Constant(value=int(count))) if count >= 0:
            return min(bits + count, _ALL_BITS)
    return bits if place in _MODULAR.get(node.name, ()) else _ALL_BITS


def _refuse(expression: Expression) -> NoReturn:
    cause = f"{expression!s:.200} does not fit in 64 bits, so the index made from it would be wrong."
    remedy = 'Take remainders sooner, or kf.cast an index to "uint64" to let it wrap.'
    raise limits.LimitError(explain(cause, remedy))


def _spans_of(operands: Sequence[Expression]) -> list[Span] | None:
    """The range of each, if all are constants or expressions of indices."""
    spans = []
    # Conditions come last, because only they take a walk through the expression.
    if any(each.dtype is not DType.BOOL and _span_of(each) is None for each in operands):
        return None
    for operand in operands:
        if (span := _span_of(operand)) is None:
            return None
        spans.append(span)
    return spans


def _span_of(value: Expression) -> Span | None:
    match value:
        case Constant() if value.dtype.is_integer and value.dtype is not DType.UINT64:
            return value.value, value.value
        case Index():
            return value.form.low, value.form.high
        case Operation(name="cast", dtype=DType.INT32, operands=(test,)) if test.dtype is DType.BOOL:
            return _span_of(test)
        case _ if value.dtype is DType.BOOL:
            return (0, 1) if is_static(value) else None
    # What passes int64 is an int64 already, and is refused in an index, so only the values inside matter.
    return value.span and (max(value.span[0], -(2**63)), min(value.span[1], 2**63 - 1))


def _is_int32_data(value: Expression) -> bool:
    return value.dtype is DType.INT32 and _span_of(value) is None


def _fit(dtype: DType, *spans: Span) -> bool:
    return all(dtype.limits[0] <= low and high <= dtype.limits[1] for low, high in spans)


def _widened(operands: list[Expression], *spans: Span) -> list[Expression]:
    return operands if _fit(DType.INT32, *spans) else [cast(operand, DType.INT64) for operand in operands]


def _with_span(result: Expression, span: Span) -> Expression:
    is_index = isinstance(result, Operation) and result.dtype in (DType.INT32, DType.INT64)
    return replace(result, span=span) if is_index else result  # type: ignore[type-var]


def _unwrapped(name: str, operands: Sequence[Expression], points: dict[Variable, Any]) -> Any:
    """An operation's values as float64, which does not wrap."""
    with np.errstate(all="ignore"):
        return _GROWING[name](*(evaluate_at(operand, points).astype(np.float64) for operand in operands))


def _totals(name: str, parts: list[Expression], axes: Sequence[Variable]) -> Any:
    """Every result of a sum or a product, as float64. None if they cannot all be worked out."""
    if not is_static(*parts):
        return None
    points, complete = points_of({*variables(*parts), *axes})
    if not complete:
        return None
    shape = [variable.capacity - variable.low for variable in points]
    over = tuple(place for place, variable in enumerate(points) if variable in axes)
    term, *init = (
        np.broadcast_to(evaluate_at(part, points), math.prod(shape)).reshape(shape).astype(np.float64)
        for part in parts
    )
    combine = np.add if name == "add" else np.multiply
    with np.errstate(all="ignore"):
        totals = combine.reduce(term, over, keepdims=True)
        return combine(totals, init[0]) if init else totals


def _hull(*values: int) -> Span:
    return min(values), max(values)


def _hull_of(values: Any) -> Span:
    # A NaN is infinity times a factor of zero.
    bounded = np.nan_to_num(values).clip(-(2.0**64), 2.0**64)
    low, high = int(bounded.min()), int(bounded.max())
    # Past 2**53, a float64 may have been rounded.
    return low - (abs(low) >> 40), high + (abs(high) >> 40)


def _magnitude(a: Span) -> int:
    return max(-a[0], a[1])


def _product(a: Span, b: Span) -> Span:
    return _hull(*(x * y for x in a for y in b))


def _quotient(a: Span, b: Span) -> Span:
    if b[0] > 0:
        return _hull(*(x // y for x in a for y in b), *(-(-x // y) for x in a for y in b if x < 0))
    return (0, a[1]) if a[0] >= 0 and b[0] >= 0 else (-_magnitude(a), _magnitude(a))


def _floored_remainder(a: Span, b: Span) -> Span:
    high = max(b[1] - 1, 0)
    return min(b[0] + 1, 0), min(high, a[1]) if a[0] >= 0 else high


def _truncated_remainder(a: Span, b: Span) -> Span:
    most = max(_magnitude(b) - 1, 0)
    return max(min(a[0], 0), -most), min(max(a[1], 0), most)


def _power(base: Span, exponent: Span) -> Span:
    most = max(_magnitude(base), 1) ** min(max(exponent[1], 0), _LARGEST_COUNT)
    return -most if base[0] < 0 else 0, most


def _shifted_left(a: Span, count: Span) -> Span:
    return _product(a, (0, 1 << min(max(count[1], 0), _LARGEST_COUNT)))


def _shifted_right(a: Span, count: Span) -> Span:
    least = min(max(count[0], 0), _LARGEST_COUNT)
    return _hull(a[0] >> least, a[1] >> least, 0)


def _bitwise(a: Span, b: Span) -> Span:
    size = 1 << max((~x if x < 0 else x).bit_length() for x in (*a, *b))
    return -size if min(a[0], b[0]) < 0 else 0, size - 1


def _masked(a: Span, b: Span) -> Span:
    masks = [high for low, high in (a, b) if low >= 0]
    return (0, min(masks)) if masks else _bitwise(a, b)


_SPANS: dict[str, Callable[..., Span]] = {
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "subtract": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "multiply": _product,
    "floordiv": _quotient,
    "truncdiv": _quotient,
    "floormod": _floored_remainder,
    "truncmod": _truncated_remainder,
    "pow": _power,
    "negative": lambda a: (-a[1], -a[0]),
    "abs": lambda a: (max(a[0], -a[1], 0), _magnitude(a)),
    "minimum": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "maximum": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "and": _masked,
    "or": _bitwise,
    "xor": _bitwise,
    "not": lambda a: (~a[1], ~a[0]),
    "shift_left": _shifted_left,
    "shift_right": _shifted_right,
    **dict.fromkeys(("popcount", "clz"), lambda a: (0, 64)),
    **dict.fromkeys(("less", "less_equal", "equal", "not_equal"), lambda a, b: (0, 1)),
}

# For each operation, the operands whose high bits have no effect on the low bits of its result.
_MODULAR: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("add", "subtract", "multiply", "and", "or", "xor"), (0, 1)),
    **dict.fromkeys(("negative", "not", "pow", "shift_left"), (0,)),
    "select": (1, 2),
}

# The operations whose result can be larger than their operands, on floats.
_GROWING: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "negative": np.negative,
    "abs": np.abs,
    "pow": lambda base, exponent: np.where((exponent < 0) & (base == 0), 0, np.trunc(base**exponent)),
    "shift_left": lambda a, count: np.where(count < 0, 0, a * 2 ** np.minimum(count, _LARGEST_COUNT)),
}
