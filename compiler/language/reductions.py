"""Reductions. Each becomes a stage, associative and commutative, so any loop order is legal."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...runtime.dtypes import DType
from ...runtime.errors import DefinitionError
from .. import limits
from ..diagnostics import explain
from .checks import checked_text
from .expression import Constant, Expression, Index, Operand, Span, nodes
from .linear import Extent, Linear, Variable
from .operations import index
from .promotion import as_dtype, as_expression, cast, constant, promote
from .sizes import capacity, checked_extent, extent_form, extent_of
from .widths import widen_reduction

# The operation that combines two partial results of each kind of reduction.
COMBINERS = {"sum": "add", "prod": "multiply", "min": "minimum", "max": "maximum", "all": "and", "any": "or"}
_MOST_NESTED = 100
_OF_TWO_VALUES = {"min": "minimum", "max": "maximum", "all": "logical_and", "any": "logical_or"}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ReduceAxis(Index):
    variable: Variable


@dataclass(frozen=True, eq=False)
class Reduction:
    kind: str
    axes: tuple[Variable, ...]
    init: Expression | None = None

    @property
    def combiner(self) -> str:
        return COMBINERS[self.kind]

    def identity(self, dtype: DType) -> Constant:
        lowest, highest = (-math.inf, math.inf) if dtype.is_float else dtype.limits
        values = {"sum": 0, "prod": 1, "min": highest, "max": lowest, "all": 1, "any": 0}
        return constant(values[self.kind], dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Expression):
    """What kf.sum and the other reductions return. `compute` makes it a stage, so no body holds one."""

    kind: str
    term: Expression
    axes: tuple[ReduceAxis, ...]
    init: Expression | None
    dtype: DType
    span: Span | None = None
    operands = ()

    def text(self, operands: list[str]) -> str:
        return f"{self.kind}({self.term})"

    @property
    def parts(self) -> tuple[Expression, ...]:
        return (self.term,) if self.init is None else (self.term, self.init)

    @cached_property
    def with_inner(self) -> frozenset[Reduce]:
        """This reduction, and all that are nested in it."""
        return frozenset([self]).union(*(each.with_inner for each in reductions_in(*self.parts)))


def reductions_in(*roots: Expression) -> list[Reduce]:
    """The outermost reductions."""
    return [node for node in nodes(*roots) if isinstance(node, Reduce)]


def reduce_axis(extent: Extent | tuple[Extent, Extent], name: str = "k") -> Expression:
    """An index to reduce over, given an extent or a range `(start, stop)`. Each may be a size."""
    name = checked_text(name, "the name of an axis")
    bounds = extent if isinstance(extent, tuple | list) and len(extent) == 2 else (0, extent)
    start, stop = (checked_extent(bound, f"a bound of reduction axis {name}") for bound in bounds)
    if not 0 < capacity(stop - start) <= limits.EXTENT:
        cause = f"reduction axis {name} runs from {start} to {stop}."
        raise DefinitionError(
            explain(cause, f"Its stop must lie above its start, by at most {limits.EXTENT}.")
        )
    variable = Variable(name, stop - start)
    return ReduceAxis(variable.form + extent_form(start), variable=variable)


Axes = Expression | Sequence[Expression]


def _reduce(kind: str, term: Operand, axis: Axes, init: Operand | None, dtype: Any = None) -> Reduce:
    given = tuple(axis) if isinstance(axis, Sequence) else (axis,)
    axes = tuple(each for each in given if isinstance(each, ReduceAxis))
    if not axes or len({each.variable for each in axes}) < len(given) or len(axes) > limits.RANK:
        cause = f"kf.{kind} cannot reduce over {axis!r:.80}."
        remedy = f"Give 1 to {limits.RANK} different axes from kf.reduce_axis."
        if kind in _OF_TWO_VALUES:
            remedy += f" For two values, use kf.{_OF_TWO_VALUES[kind]}."
        raise DefinitionError(explain(cause, remedy))
    parts = [as_expression(part) for part in (term, init) if part is not None]
    span = None
    if dtype is not None:
        parts = [cast(part, as_dtype(dtype)) for part in parts]
        if parts[0].dtype is DType.BOOL:
            kind = {"sum": "any", "prod": "all"}.get(kind, kind)
    else:
        if kind in ("sum", "prod") and parts[0].dtype is DType.BOOL:
            parts[0] = cast(parts[0], DType.INT32)
        parts, span = widen_reduction(kind, parts, [each.variable for each in axes])
    parts = [cast(part, part.dtype) for part in promote(parts)]
    result = position(axes) if kind.startswith("arg") else parts[0]
    reduce = Reduce(kind, parts[0], axes, None if init is None else parts[1], result.dtype, span)
    if len(reduce.with_inner) - 1 > _MOST_NESTED:
        cause = f"kf.{kind} has more than {_MOST_NESTED} other reductions inside it."
        raise limits.LimitError(explain(cause, "Give some of them a kf.compute of their own."))
    return reduce


def sum(term: Operand, axis: Axes, *, init: Operand | None = None, dtype: Any = None) -> Expression:
    """`init` plus the sum of `term` over one axis or a list of them, in `dtype` or else the term's."""
    return _reduce("sum", term, axis, init, dtype)


def prod(term: Operand, axis: Axes, *, init: Operand | None = None, dtype: Any = None) -> Expression:
    """`init` times the product of `term` over the axes, in `dtype` or else the term's."""
    return _reduce("prod", term, axis, init, dtype)


def min(term: Operand, axis: Axes, *, init: Operand | None = None, dtype: Any = None) -> Expression:
    """The least of `init` and `term` over the axes; NaN if any is."""
    return _reduce("min", term, axis, init, dtype)


def max(term: Operand, axis: Axes, *, init: Operand | None = None, dtype: Any = None) -> Expression:
    """The greatest of `init` and `term` over the axes; NaN if any is."""
    return _reduce("max", term, axis, init, dtype)


def all(term: Operand, axis: Axes, *, init: Operand | None = None) -> Expression:
    """Whether `init` and every `term` over the axes are true."""
    return _reduce("all", term, axis, init, DType.BOOL)


def any(term: Operand, axis: Axes, *, init: Operand | None = None) -> Expression:
    """Whether `init` or any `term` over the axes is true."""
    return _reduce("any", term, axis, init, DType.BOOL)


def argmin(term: Operand, axis: Axes, *, init: Operand | None = None) -> Expression:
    """The first position of the least `term`, or of the first NaN; -1 if none is less than `init`."""
    return _reduce("argmin", term, axis, init)


def argmax(term: Operand, axis: Axes, *, init: Operand | None = None) -> Expression:
    """The first position of the greatest `term`, or of the first NaN; -1 if none is greater than `init`."""
    return _reduce("argmax", term, axis, init)


def position(axes: Sequence[ReduceAxis]) -> Expression:
    """The value of a single axis; for several, the row-major position in a box that starts at 0."""
    if len(axes) > 1 and [axis for axis in axes if axis.form.low < 0]:
        raise DefinitionError(explain("a position over several axes needs axes that start at 0 or above."))
    place: Expression = index(Linear.of(0))
    for axis in axes:
        stop = extent_of(axis.form - axis.variable.form) + axis.variable.extent
        place = place * stop + index(axis.form)
    return place
