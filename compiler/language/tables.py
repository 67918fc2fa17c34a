"""Small tables of literal numbers, such as the coefficients of a transform."""

import math
from numbers import Integral
from typing import Any

import numpy as np

from ...runtime.dtypes import DType
from ...runtime.errors import DefinitionError
from .. import limits
from ..diagnostics import explain
from .expression import Constant, Expression, Index, Load, Operand
from .linear import Variable
from .lookups import Literals, Lookup
from .promotion import as_dtype, as_expression
from .tensor import Tensor, checked_name, checked_shape


class Table(Tensor):
    """A stage that is never stored: an element of it is looked up in the statement that reads it."""

    def __getitem__(self, given: Operand | tuple[Operand, ...]) -> Expression:
        load, body = super().__getitem__(given), self.body
        assert isinstance(load, Load)
        own = [axis.form for axis in self.axes]
        if not isinstance(body, Lookup) or [getattr(each, "form", None) for each in body.operands] != own:
            return load
        indices = map(as_expression, given if isinstance(given, tuple) else (given,))
        place = [index.value for index in indices if isinstance(index, Constant)]
        if len(place) == len(own) and all(0 <= at < end for at, end in zip(place, self.shape, strict=True)):
            return Constant(body.literals.at(place).item(), self.dtype)
        return Lookup.of(body.literals, load.operands)


def table(values: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """A tensor of literal numbers, from nested lists or an array. It is not an input of the workload.

    Where an index is known as the code is written, as in an unrolled loop, the element becomes a constant.
    Python's floats make a float32 table and its integers an int32 one; an array keeps its dtype.
    """
    literals = literals_of(values, dtype, checked_name(name, "table"))
    axes = tuple(Variable(f"i{dimension}", extent) for dimension, extent in enumerate(literals.shape))
    body = Lookup.of(literals, [Index(axis.form) for axis in axes])
    return Table(literals.name, literals.shape, literals.dtype, False, axes, body)


def literals_of(values: Any, dtype: Any, name: str) -> Literals:
    given = _as_array(values, name)
    shape = checked_shape(given.shape, name)
    if not shape or given.size > limits.TABLE_ELEMENTS:
        cause = f"table {name} has shape {shape}, but it needs a dimension, and at most "
        remedy = "Use a number for one value, and kf.placeholder(..., constant=True) for many."
        raise DefinitionError(explain(f"{cause}{limits.TABLE_ELEMENTS} elements.", remedy))
    numbers = [each.item() if isinstance(each, np.generic) else each for each in given.flat]
    if strays := [each for each in numbers if not isinstance(each, int | float)]:
        cause = f"table {name} must be a box of numbers, but it holds {strays[0]!r:.40}."
        raise DefinitionError(explain(cause, "Give rows of equal length."))
    wanted = as_dtype(dtype if dtype is not None else _natural_dtype(given, numbers))
    for number in () if wanted.is_float else numbers:
        if not (wanted.limits[0] <= number <= wanted.limits[1] and number == int(number)):
            raise DefinitionError(explain(f"table {name} holds {number!r:.40}, which is not in {wanted}."))
    with np.errstate(over="ignore"):
        array = np.array([_as_float(each) for each in numbers] if wanted.is_float else numbers, wanted.numpy)
    return Literals(shape, wanted, array.tobytes(), name)


def _as_array(values: Any, name: str) -> Any:
    try:
        # As objects, Python's integers stay exact however they are mixed.
        return np.asarray(values) if hasattr(values, "__array__") else np.array(values, object)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DefinitionError(explain(f"table {name} must be a box of numbers: {error}")) from None


def _as_float(number: float) -> float:
    """Every NaN is given one spelling, so that a table's hash survives being saved as text."""
    if isinstance(number, int) and number.bit_length() > 1023:
        return math.inf if number > 0 else -math.inf
    return math.nan if math.isnan(number) else float(number)


def _natural_dtype(given: Any, numbers: list[float]) -> Any:
    if given.dtype != object:
        return given.dtype
    if all(isinstance(each, bool) for each in numbers):
        return DType.BOOL
    if not all(isinstance(each, Integral) for each in numbers):
        return DType.FLOAT32
    fitting = (each for each in (DType.INT32, DType.INT64) if each.limits[0] <= min(numbers))
    return next((each for each in fitting if max(numbers) <= each.limits[1]), DType.UINT64)
