"""Operators that work on each element alone, with NumPy's broadcasting."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from ..language import functions
from ..language.expression import Operand
from ..language.promotion import as_dtype, as_expression
from ..language.tensor import Tensor
from . import arguments
from .arguments import operator
from .stages import Indices, broadcast_load, broadcast_shape, stage

TensorOrNumber = Tensor | float


@operator
def elementwise(
    function: Callable[..., Operand], *operands: TensorOrNumber, name: str = "elementwise"
) -> Tensor:
    """`function` of one element of each operand, as in `elementwise(kf.exp, x)`. The operands broadcast."""
    if not callable(function):
        arguments.refuse(f"function must be callable, but is {function!r:.80}.")
    for operand in operands:
        if not isinstance(operand, Tensor | numbers.Real | np.generic):
            arguments.refuse(f"each operand must be a tensor or a number, but one is {operand!r:.80}.")
    shape = broadcast_shape("the operands", *(each.shape for each in operands if isinstance(each, Tensor)))

    def element(index: Indices) -> Operand:
        return function(
            *(broadcast_load(each, index) if isinstance(each, Tensor) else each for each in operands)
        )

    return stage(shape, element, name)


@operator
def add(a: TensorOrNumber, b: TensorOrNumber, *, name: str = "add") -> Tensor:
    """a + b."""
    return elementwise(lambda a, b: a + b, a, b, name=name)


@operator
def subtract(a: TensorOrNumber, b: TensorOrNumber, *, name: str = "subtract") -> Tensor:
    """a - b."""
    return elementwise(lambda a, b: a - b, a, b, name=name)


@operator
def multiply(a: TensorOrNumber, b: TensorOrNumber, *, name: str = "multiply") -> Tensor:
    """a * b."""
    return elementwise(lambda a, b: a * b, a, b, name=name)


@operator
def divide(a: TensorOrNumber, b: TensorOrNumber, *, name: str = "divide") -> Tensor:
    """a / b, on floats. For integers, give kf.floordiv or kf.truncdiv to `elementwise`."""
    return elementwise(lambda a, b: as_expression(a) / b, a, b, name=name)


@operator
def power(a: TensorOrNumber, b: TensorOrNumber, *, name: str = "power") -> Tensor:
    """a ** b."""
    return elementwise(functions.pow, a, b, name=name)


@operator
def minimum(a: TensorOrNumber, b: TensorOrNumber, *, name: str = "minimum") -> Tensor:
    """The smaller of a and b; NaN if either is."""
    return elementwise(functions.minimum, a, b, name=name)


@operator
def maximum(a: TensorOrNumber, b: TensorOrNumber, *, name: str = "maximum") -> Tensor:
    """The larger of a and b; NaN if either is."""
    return elementwise(functions.maximum, a, b, name=name)


@operator
def where(condition: TensorOrNumber, a: TensorOrNumber, b: TensorOrNumber, *, name: str = "where") -> Tensor:
    """a where the condition holds, and b elsewhere."""
    return elementwise(functions.if_then_else, condition, a, b, name=name)


@operator
def cast(x: Tensor, dtype: Any, *, name: str = "cast") -> Tensor:
    """Convert each element as kf.cast does. A tensor that has the dtype already is returned itself."""
    wanted = as_dtype(dtype)
    return x if x.dtype is wanted else elementwise(lambda x: functions.cast(x, wanted), x, name=name)


@operator
def copy(x: Tensor, *, name: str = "copy") -> Tensor:
    """A stage that equals x. It gives a tensor another name, or lets an input be an output."""
    return stage(x.shape, lambda index: x[index], name)


@operator
def bias_add(x: Tensor, bias: Tensor, *, axis: int = 1, name: str = "bias_add") -> Tensor:
    """x plus a vector that runs along one of its axes, by default the channels."""
    axis = arguments.axis_number("axis", axis, len(x.shape))
    arguments.vectors(x.shape[axis], bias=bias)
    return stage(x.shape, lambda index: x[index] + bias[index[axis]], name)
