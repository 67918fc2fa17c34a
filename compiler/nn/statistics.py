"""Pairs of statistics, of which the second needs the first. A schedule can compute each pair in one pass."""

from ..language.expression import Expression
from ..language.functions import cast, exp, if_then_else, isfinite
from ..language.tensor import Tensor
from .arguments import Integers, operator
from .normalization import Rows
from .precision import widened
from .reductions import argmax
from .stages import Indices


@operator
def moments(x: Tensor, *, axis: Integers | None = -1, name: str = "moments") -> tuple[Tensor, Tensor]:
    """The mean, and the mean of the squared deviations from it, along one axis or several."""
    rows = Rows(x, axis)

    # As in a norm, subtracting the row's first element keeps errors in proportion to the row's spread.
    # An infinite one would turn an infinite mean into NaN.
    def origin(row: Indices) -> Expression:
        first = rows.first(row)
        return if_then_else(isfinite(first), first, 0)

    def element(row: Indices, index: Indices) -> Expression:
        return widened(x[index]) - origin(row)

    total = rows.sum(element, "total")
    shift = rows.statistic(lambda row: total[row] / rows.length, "shift")
    squares = rows.sum(lambda row, index: (element(row, index) - shift[row]) ** 2, "squares")
    return (
        rows.statistic(lambda row: cast(origin(row) + shift[row], x.dtype), f"{name}_mean"),
        rows.statistic(lambda row: cast(squares[row] / rows.length, x.dtype), f"{name}_variance"),
    )


@operator
def softmax_statistics(
    x: Tensor, *, axis: Integers | None = -1, name: str = "softmax"
) -> tuple[Tensor, Tensor]:
    """The maximum, and the sum of exp(x - maximum), along one axis or several. Half floats give float32."""
    rows = Rows(x, axis)
    peak = rows.peak(f"{name}_peak")
    return peak, rows.sum(lambda row, index: exp(widened(x[index]) - peak[row]), f"{name}_total")


@operator
def max_and_argmax(
    x: Tensor, *, axis: Integers | None = None, keepdims: bool = False, name: str = "argmax"
) -> tuple[Tensor, Tensor]:
    """The greatest element, and the row-major position of the first that equals it."""
    positions = argmax(x, axis=axis, keepdims=keepdims, name=name)
    return next(source for source in positions.sources if source is not x), positions
