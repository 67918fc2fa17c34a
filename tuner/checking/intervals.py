"""Interval arithmetic on elements: every value that a right kernel could hold at each node of an expression.

Rounding is monotonic, so an operation applied in its own dtype to the endpoints of its operands bounds what
any kernel computes. Only a few operations widen an interval by themselves: the maths functions, which are a
few ULPs off, and a product, which an FMA leaves unrounded.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...compiler.language.expression import Expression, Load, Operation, nodes
from ...compiler.language.lookups import Lookup
from ...compiler.language.tensor import Tensor
from ...compiler.language.tf32 import tf32_values, unrounded
from ...compiler.reference.arithmetic import Array, apply
from ...compiler.reference.blocks import Block, evaluate_block
from ...runtime.dtypes import DType

# Several times the documented error of any maths function. Half floats are computed in float32 and rounded.
_ULPS, _HALF_ULPS = 16, 2

_APPROXIMATED = {
    *("exp", "exp2", "exp10", "log", "log2", "log10", "log1p", "rsqrt", "erf", "sigmoid", "pow", "hypot"),
    *(
        "sin",
        "cos",
        "tan",
        "sinh",
        "cosh",
        "tanh",
        "asin",
        "acos",
        "atan",
        "atan2",
        "asinh",
        "acosh",
        "atanh",
    ),
}
# Float operations that are monotonic only on each side of zero, so zero is a candidate for their extremes.
# The others are monotonic in each operand, or have a case of their own in `_exactly`.
_TURNING_AT_ZERO = {"abs", "cosh", "hypot", "pow", "copysign", "atan2", "divide", "floordiv", "truncdiv"}
# Any other integer operation can wrap around, or works on bits.
_MONOTONIC_ON_INTEGERS = {"minimum", "maximum", "less", "less_equal"}
# These are monotonic in each operand until they wrap around.
_MONOTONIC_UNTIL_WRAPPING = {"add", "subtract", "multiply", "negative", "cast"}
# Float operations that move in steps, and those that jump where an operand changes its sign.
_STEPPED = {"floor", "ceil", "nearbyint", "trunc", "floordiv", "truncdiv"}
_JUMPING_AT_ZERO = {"copysign", "atan2"}


@dataclass(frozen=True)
class Interval:
    """Bounds on each element of an array. If all are known exactly, `low is high`.

    Where the mask `unbounded` is set, an element may be anything, NaN included.
    """

    low: Array
    high: Array
    unbounded: Array | None = None

    @staticmethod
    def point(values: Array) -> "Interval":
        return Interval(values, values)

    @property
    def is_point(self) -> bool:
        return self.low is self.high

    @property
    def uncertain(self) -> Array:
        """The mask of the elements that may have more than one value."""
        return np.zeros((), bool) if self.is_point else np.less(self.low, self.high)

    def radius(self, centre: Array) -> Array:
        """The distance from `centre` to the further end, or 0 where the element is infinite or NaN."""
        low, middle, high = (array.astype(np.float64) for array in (self.low, centre, self.high))
        with np.errstate(invalid="ignore", over="ignore"):
            return np.asarray(np.fmax(np.fmax(high - middle, middle - low), 0))


def any_of(*masks: Array | None) -> Array | None:
    """The union of masks, where None stands for an empty one."""
    present = [mask for mask in masks if mask is not None and mask.any()]
    return functools.reduce(np.logical_or, present) if present else None


def bound_block(
    root: Expression,
    block: Block,
    tensors: Mapping[Tensor, Interval],
    on_jump: Callable[[Array], None] | None = None,
) -> Interval:
    """`on_jump` is given each mask of the points where rounding decides the side of a discontinuity."""
    order = nodes(root)
    uses = Counter(id(operand) for node in order for operand in node.operands)
    known: dict[int, Interval] = {}
    for node in order:
        operands = [known[id(operand)] for operand in node.operands]
        match node:
            case Load():
                known[id(node)] = _load(node, operands, block, tensors[node.tensor])
            case Lookup():
                element = node.literals.at([index.low for index in operands])
                doubts = (mask for index in operands for mask in (index.unbounded, index.uncertain))
                known[id(node)] = Interval(element, element, any_of(*doubts))
            case Operation() if unrounded(node) is not None:
                known[id(node)] = _in_tf32(operands[1])
            case Operation():
                known[id(node)] = operate(node.name, operands, node.dtype)
                if on_jump and (jumps := _jumps(node, operands, known[id(node)])) is not None:
                    on_jump(jumps)
            case _:
                known[id(node)] = Interval.point(evaluate_block(node, block, {}))
        for operand in node.operands:
            uses[id(operand)] -= 1
            if not uses[id(operand)]:
                del known[id(operand)]
    return known[id(root)]


def _in_tf32(x: Interval) -> Interval:
    """The rounding is monotonic, though the operations on bits that spell it are not."""
    low = tf32_values(x.low)
    return Interval(low, low if x.is_point else tf32_values(x.high), x.unbounded)


def _jumps(node: Operation, operands: Sequence[Interval], result: Interval) -> Array | None:
    if result.is_point:
        return None
    if node.name in _JUMPING_AT_ZERO:
        return any_of(*(each.uncertain & (each.low <= 0) & (each.high >= 0) for each in operands))
    return any_of(result.uncertain) if node.name in _STEPPED or not node.dtype.is_float else None


def operate(name: str, operands: Sequence[Interval], dtype: DType) -> Interval:
    if name == "select":
        result = _select(*operands)
    else:
        result = _exactly(name, operands, dtype)
        if dtype.is_float and name in _APPROXIMATED:
            result = _widened(result, dtype, _HALF_ULPS if dtype.bytes == 2 else _ULPS)
        elif dtype.is_float and name == "multiply":
            result = _maybe_fused(result, operands, dtype)
        result = Interval(
            result.low, result.high, any_of(result.unbounded, *(each.unbounded for each in operands))
        )
    if result.is_point or not dtype.is_float or np.isfinite(result.high - result.low).all():
        return result
    # Infinity or NaN is certain only if it is at both ends and, for NaN, every operand is known exactly.
    uncertainty = functools.reduce(np.logical_or, (each.uncertain for each in operands))
    certain = (result.low == result.high) | (np.isnan(result.low) & ~uncertainty)
    return Interval(
        result.low, result.high, any_of(result.unbounded, ~np.isfinite(result.high - result.low) & ~certain)
    )


def _exactly(name: str, operands: Sequence[Interval], dtype: DType) -> Interval:
    """The range of an operation that adds no error of its own."""

    def at(*values: Array) -> Array:
        return apply(name, list(values), dtype)

    def corners(*, zero: bool = False) -> Interval:
        return _hull(at(*corner) for corner in itertools.product(*(_ends(each, zero) for each in operands)))

    first, last = operands[0], operands[-1]
    source = DType(first.low.dtype.name)
    is_self_comparison = name in ("equal", "not_equal") and first is last
    if all(each.is_point for each in operands) or is_self_comparison:
        return Interval.point(at(*(each.low for each in operands)))
    if name in ("equal", "not_equal"):
        may = (first.low <= last.high) & (last.low <= first.high)
        must = may & ~first.uncertain & ~last.uncertain
        return Interval(must, may) if name == "equal" else Interval(~may, ~must)
    if name == "cast" and (source.is_float or not dtype.is_integer):
        return corners(zero=dtype is DType.BOOL)
    if source.is_integer and name in _MONOTONIC_UNTIL_WRAPPING:
        return _unless_wrapping(name, operands, corners(), dtype)
    if name == "reinterpret" or (source.is_integer and name not in _MONOTONIC_ON_INTEGERS):
        value = at(*(each.low for each in operands))
        return Interval(value, value, any_of(*(each.uncertain for each in operands)))
    match name:
        case "add":
            return Interval(at(first.low, last.low), at(first.high, last.high))
        case "subtract":
            return Interval(at(first.low, last.high), at(first.high, last.low))
        case "sin" | "cos":
            # Their slope is at most 1.
            value, width = at(first.low), first.high - first.low
            return Interval(value - width, value + width)
        case "tan":
            low, high = at(first.low), at(first.high)
            return Interval(low, high, (low > high) | (first.high - first.low > 1))
        case "floormod" | "truncmod":
            quotient, result = _exactly(name.replace("mod", "div"), operands, dtype), corners()
            return Interval(result.low, result.high, quotient.uncertain)
    return corners(zero=name in _TURNING_AT_ZERO)


def _unless_wrapping(name: str, operands: Sequence[Interval], result: Interval, dtype: DType) -> Interval:
    """An integer operation's range, with the uncertain elements that might wrap around left unbounded."""
    ends = ([end.astype(np.float64) for end in _ends(each, False)] for each in operands)
    wide = _hull(apply(name, list(corner), DType.FLOAT64) for corner in itertools.product(*ends))
    wraps = ~fits(wide.low, wide.high, dtype)
    return Interval(result.low, result.high, any_of(*(wraps & each.uncertain for each in operands)))


def fits(low: Array, high: Array, dtype: DType) -> Array:
    """Where a range of integers, given in float64, is exact and lies within a dtype's limits."""
    lowest, highest = dtype.limits
    return np.asarray((low >= max(lowest, -(2**52))) & (high <= min(highest, 2**52)))


def _ends(interval: Interval, zero: bool) -> list[Array]:
    low, high = interval.low, interval.high
    if interval.is_point:
        return [low]
    if zero and (crosses := (low < 0) & (high > 0)).any():
        return [low, high, *(np.where(crosses, side, low) for side in np.array([-0.0, 0.0], low.dtype))]
    return [low, high]


def _hull(values: Iterable[Array]) -> Interval:
    each = list(values)
    return Interval(functools.reduce(np.minimum, each), functools.reduce(np.maximum, each))


def _select(condition: Interval, taken: Interval, otherwise: Interval) -> Interval:
    unbounded = any_of(
        condition.unbounded,
        None if taken.unbounded is None else taken.unbounded & condition.high,
        None if otherwise.unbounded is None else otherwise.unbounded & ~condition.low,
    )
    sides = [(taken.low, otherwise.low)]
    if not (taken.is_point and otherwise.is_point):
        sides.append((taken.high, otherwise.high))
    result = _hull(np.where(test, *pair) for test in _ends(condition, False) for pair in sides)
    return Interval(result.low, result.high, unbounded)


def _widened(interval: Interval, dtype: DType, ulps: int) -> Interval:
    limits = dtype.finfo
    step = dtype.numpy.type(ulps * float(limits.eps))

    def margin(values: Array) -> Array:
        # Capped, so that an infinity stays itself.
        return np.asarray(np.minimum(np.abs(values), limits.max) * step + dtype.numpy.type(smallest(dtype)))

    return Interval(
        interval.low - margin(interval.low), interval.high + margin(interval.high), interval.unbounded
    )


def _maybe_fused(product: Interval, factors: Sequence[Interval], dtype: DType) -> Interval:
    """Widen an inexact product by one ULP, since a kernel may leave it unrounded in an FMA."""
    if product.is_point:
        left, right = (factor.low.astype(np.float64) for factor in factors)
        exact = left * right == product.low.astype(np.float64)
        if dtype is DType.FLOAT64:
            exact &= (left == left.astype(np.float32)) & (right == right.astype(np.float32))
        if exact.all():
            return product
        wide = _widened(product, dtype, 1)
        return Interval(np.where(exact, product.low, wide.low), np.where(exact, product.low, wide.high))
    return _widened(product, dtype, 1)


def smallest(dtype: DType) -> float:
    """The most error from underflow. A processor may flush denormals to zero, except those of float16."""
    limits = dtype.finfo
    return float(limits.smallest_subnormal if dtype is DType.FLOAT16 else limits.smallest_normal)


def _load(load: Load, indices: Sequence[Interval], block: Block, source: Interval) -> Interval:
    def read(array: Array) -> Array:
        if all(form is not None for form in load.forms):
            return evaluate_block(load, block, {load.tensor: array})
        places = zip(indices, array.shape, strict=True)
        return np.asarray(
            array[
                tuple(np.clip(at.low.astype(np.float64), 0, size - 1).astype(np.intp) for at, size in places)
            ]
        )

    low = read(source.low)
    unbounded = any_of(
        None if source.unbounded is None else read(source.unbounded),
        *(index.unbounded for index in indices),
        *(index.uncertain for index in indices),
    )
    return Interval(low, low if source.is_point else read(source.high), unbounded)
