"""Operators that rescale each element by statistics of its row: the elements that share all other axes."""

import math
from collections.abc import Callable, Sequence

from ..language import reductions
from ..language.expression import Expression, Operand
from ..language.functions import cast, exp, if_then_else, log1p, rsqrt
from ..language.reductions import reduce_axis
from ..language.tensor import Tensor
from . import arguments
from .arguments import Integers, operator
from .precision import widened
from .stages import Indices, broadcast_load, check_broadcasts, numbered, stage
from .summation import summed

#: A value for an element, given its row and its indices in the tensor.
_Formula = Callable[[Indices, Indices], Expression]


class Rows:
    """A tensor seen as rows that run along some of its axes."""

    def __init__(self, x: Tensor, axis: Integers | None) -> None:
        arguments.floats(x=x)
        self.x, every = x, range(len(x.shape))
        self.axes = sorted(arguments.axis_numbers("axis", axis, len(every)))
        self.others = [each for each in every if each not in self.axes]
        #: The shape of a statistic, and that of one row.
        self.shape = tuple(x.shape[each] for each in self.others)
        self.extents = tuple(x.shape[each] for each in self.axes)

    @property
    def length(self) -> int:
        return math.prod(self.extents)

    def row_of(self, index: Indices) -> Indices:
        return tuple(index[each] for each in self.others)

    def index_of(self, row: Indices, position: Indices) -> Indices:
        at = dict(zip(self.others + self.axes, row + position, strict=True))
        return tuple(at[each] for each in sorted(at))

    def first(self, row: Indices) -> Expression:
        return widened(self.x[self.index_of(row, (cast(0, "int32"),) * len(self.extents))])

    def statistic(self, formula: Callable[[Indices], Expression], name: str) -> Tensor:
        return stage(self.shape, formula, name, numbered("i", len(self.shape)))

    def sum(self, term: _Formula, name: str) -> Tensor:
        over = dict(zip(numbered("k", len(self.extents)), self.extents, strict=True))
        names = numbered("i", len(self.shape))
        return summed(self.shape, over, lambda row, at: term(row, self.index_of(row, at)), name, names)

    def peak(self, name: str = "peak") -> Tensor:
        axes = tuple(map(reduce_axis, self.extents, numbered("k", len(self.extents))))

        def greatest(row: Indices) -> Expression:
            value = widened(self.x[self.index_of(row, axes)])
            return reductions.max(value, axes) if axes else value

        return self.statistic(greatest, name)

    def map(self, formula: _Formula, name: str) -> Tensor:
        letters = numbered("i", len(self.others)) + numbered("j", len(self.axes))
        names = [letter for _, letter in sorted(zip(self.others + self.axes, letters, strict=True))]
        return stage(self.x.shape, lambda index: formula(self.row_of(index), index), name, names)


class _Groups(Rows):
    """A row for each sample and each group of neighbouring channels."""

    def __init__(self, x: Tensor, groups: int) -> None:
        super().__init__(x, range(1, len(x.shape)))
        self.shape, self.extents = (x.shape[0], groups), (x.shape[1] // groups, *x.shape[2:])

    def row_of(self, index: Indices) -> Indices:
        return index[0], index[1] // self.extents[0]

    def index_of(self, row: Indices, position: Indices) -> Indices:
        return row[0], row[1] * self.extents[0] + position[0], *position[1:]


@operator
def softmax(x: Tensor, *, axis: Integers | None = -1, name: str = "softmax") -> Tensor:
    """exp(x) / sum(exp(x)) along one axis or several, with no overflow on the way."""
    rows = Rows(x, axis)
    peak = rows.peak()
    powers = rows.map(lambda row, index: exp(widened(x[index]) - peak[row]), "powers")
    total = rows.sum(lambda row, index: powers[index], "total")
    scale = rows.statistic(lambda row: 1 / total[row], "scale")
    return rows.map(lambda row, index: cast(powers[index] * scale[row], x.dtype), name)


@operator
def log_softmax(x: Tensor, *, axis: Integers | None = -1, name: str = "log_softmax") -> Tensor:
    """x - log(sum(exp(x))) along one axis or several, with no overflow on the way.

    The peak's own term, 1, is kept out of the sum, so that a result near 0 keeps its digits.
    """
    rows = Rows(x, axis)
    peak = rows.peak()

    def shifted(row: Indices, index: Indices) -> Expression:
        return widened(x[index]) - peak[row]

    ties = rows.sum(lambda *at: cast(shifted(*at) == 0, peak.dtype), "ties")
    others = rows.sum(lambda *at: if_then_else(shifted(*at) == 0, 0, exp(shifted(*at))), "others")
    logarithm = rows.statistic(lambda row: log1p(others[row] + (ties[row] - 1)), "logarithm")
    return rows.map(lambda row, index: cast(shifted(row, index) - logarithm[row], x.dtype), name)


def _affine(
    x: Tensor, axes: Sequence[int], weight: Tensor | None, bias: Tensor | None
) -> Callable[[Expression, Indices], Expression]:
    """The last step of a norm. The weight and the bias each run along `axes`, or else broadcast to x."""
    extents = tuple(x.shape[axis] for axis in axes)
    for label, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.shape != extents:
            check_broadcasts(label, tensor, x.shape)

    def load(tensor: Tensor, index: Indices) -> Expression:
        return broadcast_load(tensor, [index[axis] for axis in axes] if tensor.shape == extents else index)

    def finish(value: Expression, index: Indices) -> Expression:
        value = value if weight is None else value * load(weight, index)
        return cast(value if bias is None else value + load(bias, index), x.dtype)

    return finish


def _epsilon(given: float | Tensor) -> Operand:
    """As a tensor of shape (), an epsilon lets layers that differ only in it share one kernel."""
    if not isinstance(given, Tensor):
        return arguments.real("epsilon", given)
    if given.shape:
        arguments.refuse(f"epsilon must be a number or a tensor of shape (), but has shape {given.shape}.")
    return given[()]


def _standardized(
    rows: Rows, finish: Callable[[Expression, Indices], Expression], epsilon: float | Tensor, name: str
) -> Tensor:
    """Give each row a mean of 0 and a variance of 1.

    Subtracting the row's first element changes nothing in exact arithmetic. In floats, it keeps the rounding
    errors in proportion to the row's spread, and not to its mean.
    """
    small = _epsilon(epsilon)

    def element(row: Indices, index: Indices) -> Expression:
        return widened(rows.x[index]) - rows.first(row)

    total = rows.sum(element, "total")
    mean = rows.statistic(lambda row: total[row] / rows.length, "mean")
    # The mean of squares less the squared mean would save a pass, but cancels when the mean is large.
    squares = rows.sum(lambda row, index: (element(row, index) - mean[row]) ** 2, "squares")
    scale = rows.statistic(lambda row: rsqrt(squares[row] / rows.length + small), "scale")
    return rows.map(lambda row, index: finish((element(row, index) - mean[row]) * scale[row], index), name)


@operator
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    axis: Integers | None = -1,
    epsilon: float | Tensor = 1e-5,
    name: str = "layer_norm",
) -> Tensor:
    """(x - mean) / sqrt(variance + epsilon) * weight + bias along one axis or several.

    The weight and the bias have the extents of those axes, or else broadcast to x.
    """
    rows = Rows(x, axis)
    return _standardized(rows, _affine(x, rows.axes, weight, bias), epsilon, name)


@operator
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    axis: Integers | None = -1,
    epsilon: float | Tensor = 1e-5,
    name: str = "rms_norm",
) -> Tensor:
    """x / sqrt(mean(x ** 2) + epsilon) * weight along one axis or several, as in `layer_norm`."""
    rows, small = Rows(x, axis), _epsilon(epsilon)
    finish = _affine(x, rows.axes, weight, None)
    squares = rows.sum(lambda row, index: widened(x[index]) ** 2, "squares")
    scale = rows.statistic(lambda row: rsqrt(squares[row] / rows.length + small), "scale")
    return rows.map(lambda row, index: finish(widened(x[index]) * scale[row], index), name)


@operator
def group_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    groups: int,
    epsilon: float | Tensor = 1e-5,
    name: str = "group_norm",
) -> Tensor:
    """Standardize each group of channels in each sample of x (n, c, ...), then apply weight and bias (c,)."""
    arguments.least_rank(2, x=x)
    arguments.vectors(x.shape[1], weight=weight, bias=bias)
    if x.shape[1] % (groups := arguments.integer("groups", groups)):
        arguments.refuse(f"groups ({groups}) must divide the {x.shape[1]} channels of x.")
    return _standardized(_Groups(x, groups), _affine(x, [1], weight, bias), epsilon, name)


@operator
def instance_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float | Tensor = 1e-5,
    name: str = "instance_norm",
) -> Tensor:
    """Standardize each channel in each sample of x (n, c, ...), then apply weight and bias (c,)."""
    arguments.least_rank(3, x=x)
    arguments.vectors(x.shape[1], weight=weight, bias=bias)
    return _standardized(Rows(x, range(2, len(x.shape))), _affine(x, [1], weight, bias), epsilon, name)


@operator
def batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    axis: int = 1,
    epsilon: float | Tensor = 1e-5,
    name: str = "batch_norm",
) -> Tensor:
    """(x - mean) / sqrt(variance + epsilon) * weight + bias, from four vectors that run along `axis`."""
    arguments.floats(x=x, mean=mean, variance=variance)
    axis, small = arguments.axis_number("axis", axis, len(x.shape)), _epsilon(epsilon)
    arguments.vectors(x.shape[axis], mean=mean, variance=variance, weight=weight, bias=bias)

    def factor(channel: Indices) -> Expression:
        inverse = rsqrt(widened(variance[channel]) + small)
        return inverse if weight is None else inverse * weight[channel]

    scale, finish = stage(variance.shape, factor, "scale", ["c"]), _affine(x, [axis], None, bias)
    return stage(
        x.shape,
        lambda index: finish((widened(x[index]) - mean[index[axis]]) * scale[index[axis]], index),
        name,
    )
