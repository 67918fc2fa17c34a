"""Working out small tensors that follow from the sizes, such as the shape that a Reshape is given.

Shape gives an ordinary stage, so whatever reads it as data needs nothing more. Where an operator needs the
value itself, the stages behind it are evaluated here, an element at a time. This reads expressions and not
operators, so it serves however an exporter spells its arithmetic.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from ....compiler.language.expression import Constant, Expression, Index, Load, NonNegative, Operation
from ....compiler.language.functions import if_then_else
from ....compiler.language.linear import Extent, Linear, Variable
from ....compiler.language.operations import OPERATIONS, operate
from ....compiler.language.promotion import as_expression, cast, constant
from ....compiler.language.proofs import implies
from ....compiler.language.reshaping import flattened
from ....compiler.language.sizes import extent_form, extent_of, is_sized
from ....compiler.language.tensor import Tensor
from ....compiler.nn.comparing import Comparer, UndecidedError
from ....compiler.nn.stages import stage
from ....runtime.dtypes import DType
from ....runtime.module.arguments import Array
from .ratios import Ratio

#: The most elements of a tensor that is evaluated, and the most terms of a reduction.
MOST_ELEMENTS = 64
_ARITHMETIC: dict[str, Callable[..., Ratio]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "floordiv": operator.floordiv,
    "floormod": operator.mod,
    "floor": Ratio.floor,
    "ceil": Ratio.ceil,
}
#: What these come to on numbers that are not negative.
_ON_POSITIVES = {"truncdiv": "floordiv", "truncmod": "floormod", "trunc": "floor"}


@dataclass(frozen=True)
class Unknown:
    """A value that only a call can tell."""

    cause: str
    #: If it is the outcome of a test for equality, the two sides.
    sides: tuple[Ratio, ...] = ()


Element = Constant | Ratio | Unknown


def tensor_of(values: Array, dtype: DType) -> Tensor:
    """A stage that holds an array of numbers and sizes."""
    elements = [cast(as_expression(each), dtype) for each in values.flat]

    def element(index: Sequence[Expression]) -> Expression:
        position, chosen = flattened(index, values.shape) if index else 0, elements[-1]
        for number in reversed(range(len(elements) - 1)):
            chosen = if_then_else(position <= number, elements[number], chosen)
        return chosen

    return stage(values.shape, element, "sizes")


class Evaluator:
    """With a `comparer`, a minimum or a maximum may be settled by an assumption, which that records."""

    def __init__(self, constants: Callable[[Tensor], Array | None], comparer: Comparer | None = None) -> None:
        self._constants, self._comparer = constants, comparer
        self._known: dict[tuple[Tensor, tuple[Linear, ...]], Element] = {}

    def array(self, tensor: Tensor) -> Array | Unknown:
        """The tensor's value. If a size is among its elements, the array holds Python objects."""
        if is_sized(*tensor.shape) or math.prod(tensor.shape) > MOST_ELEMENTS:
            return Unknown(f"it has the shape {list(tensor.shape)}")
        values = np.empty(tensor.shape, object)
        for index in np.ndindex(tensor.shape):
            match self._element(tensor, tuple(map(Linear.of, index))):
                case Unknown() as unknown:
                    return unknown
                case Ratio(denominator=1, numerator=whole):
                    values[index] = whole
                case Ratio() as ratio:
                    return Unknown(f"it holds ({ratio.numerator}) / {ratio.denominator}")
                case Constant(value=value):
                    values[index] = value
        return values if is_sized(*values.flat) else values.astype(tensor.dtype.numpy)

    def _element(self, tensor: Tensor, index: tuple[Linear, ...]) -> Element:
        if (known := self._known.get((tensor, index))) is None:
            known = self._known[tensor, index] = self._compute(tensor, index)
        return known

    def _compute(self, tensor: Tensor, index: tuple[Linear, ...]) -> Element:
        if not any(form.terms for form in index) and (array := self._constants(tensor)) is not None:
            return Constant(array[tuple(form.constant for form in index)].item(), tensor.dtype)
        if tensor.body is None:
            return Unknown(f"it reads {tensor.name} at a place that depends on a size")
        if tensor.is_ordered:
            return Unknown(f"it computes {tensor.body!r:.80}")
        at = dict(zip(tensor.axes, index, strict=True))
        if not tensor.reduction:
            return self._value(tensor.body, at, {})
        extents = [axis.extent for axis in tensor.reduce_axes]
        if is_sized(*extents) or math.prod(extents) > MOST_ELEMENTS:
            return Unknown(f"it is a reduction over {extents}")
        terms = [self._value(each, at, {}) for each in tensor.expressions[1:]]
        for position in itertools.product(*map(range, extents)):
            own = dict(zip(tensor.reduce_axes, map(Linear.of, position), strict=True))
            terms.append(self._value(tensor.body, at | own, {}))
        combine = functools.partial(self._operate, tensor.reduction.combiner, tensor.dtype)
        return functools.reduce(combine, terms)

    def _value(self, node: Expression, at: Mapping[Variable, Linear], done: dict[int, Element]) -> Element:
        if id(node) not in done:
            done[id(node)] = self._evaluate(node, at, lambda operand: self._value(operand, at, done))
        return done[id(node)]

    def _evaluate(
        self, node: Expression, at: Mapping[Variable, Linear], value: Callable[[Expression], Element]
    ) -> Element:
        match node:
            case Constant():
                return constant(node.value, node.dtype)
            case Index():
                return _settled(Ratio(extent_of(node.form.substitute(at))), node.dtype)
            case NonNegative():
                return _sign(extent_of(node.form.substitute(at)))
            case Load():
                return self._load(node.tensor, list(map(value, node.operands)))
            case Operation(name="select", operands=(test, taken, otherwise)):
                if isinstance(outcome := value(test), Constant):
                    return value(taken if outcome.value else otherwise)
                return _either(outcome, value(taken), value(otherwise))
            case Operation(name=name) if name in OPERATIONS or name == "cast":
                return self._operate(name, node.dtype, *map(value, node.operands))
        return Unknown(f"it computes {node!r:.80}")

    def _load(self, tensor: Tensor, given: Sequence[Element]) -> Element:
        if unknown := next((each for each in given if isinstance(each, Unknown)), None):
            return unknown
        index = [_ratio(each).numerator for each in given]
        for position, extent in zip(index, tensor.shape, strict=True):
            if not all(implies([], extent_form(each)) for each in (position, extent - 1 - position)):
                return Unknown(f"it reads element {position} of {extent}")
        return self._element(tensor, tuple(map(extent_form, index)))

    def _operate(self, name: str, dtype: DType, *operands: Element) -> Element:
        numbers = [each for each in operands if isinstance(each, Constant)]
        if len(numbers) == len(operands):
            folded = cast(numbers[0], dtype) if name == "cast" else operate(name, *numbers)
            return folded if isinstance(folded, Constant) else Unknown(f"it computes {folded!r:.80}")
        if dtype is DType.BOOL and name in ("and", "or") and numbers:
            other = next(each for each in operands if not isinstance(each, Constant))
            return other if bool(numbers[0].value) == (name == "and") else numbers[0]
        if unknown := next((each for each in operands if isinstance(each, Unknown)), None):
            return Unknown(unknown.cause)
        try:
            result = self._on_ratios(name, dtype, *map(_ratio, operands))
        except (ValueError, OverflowError, UndecidedError):
            result = None
        if result is None:
            shown = " and ".join(str(getattr(each, "numerator", each)) for each in operands)
            return Unknown(f"it takes the {name} of {shown}")
        return _settled(result, dtype) if isinstance(result, Ratio) else result

    def _on_ratios(self, name: str, dtype: DType, *operands: Ratio) -> Element | None:
        a, b = operands[0], operands[-1]
        is_positive = all(implies([], extent_form(each.numerator)) for each in operands)
        name = "trunc" if name == "cast" and dtype.is_integer and a.denominator > 1 else name
        name = _ON_POSITIVES.get(name, name) if is_positive else name
        # A float holds a third only nearly, which rounding to a whole number hides and arithmetic does not.
        if name not in ("floor", "ceil") and any(each.denominator.bit_count() > 1 for each in operands):
            return None
        if name in _ARITHMETIC:
            return _ARITHMETIC[name](*operands)
        gap = (a - b).numerator
        match name:
            case "cast" if dtype is DType.BOOL:
                return self._on_ratios("not_equal", dtype, a, Ratio(0))
            case "cast" | "abs" if is_positive or name == "cast":
                return a
            case "less" | "less_equal":
                return _sign(-gap - (name == "less"))
            case "equal" | "not_equal":
                differs = any(implies([], extent_form(each - 1)) for each in (gap, -gap))
                if differs or gap == 0:
                    return Constant(differs == (name == "not_equal"), DType.BOOL)
                sides = (a, b) if name == "equal" else ()
                return Unknown(f"it tests whether {a.numerator} is {b.numerator}", sides)
            case "minimum" | "maximum":
                comparer = self._comparer or Comparer()
                is_larger = comparer.smaller(gap, 0) == 0
                if self._comparer or not comparer.assumptions:
                    return a if bool(is_larger) == (name == "maximum") else b
        return None


def _ratio(element: Any) -> Ratio:
    return element if isinstance(element, Ratio) else Ratio.of(Fraction(element.value))


def _settled(ratio: Ratio, dtype: DType) -> Element:
    """The ratio as a value of the dtype, if that holds it exactly."""
    form = extent_form(ratio.numerator)
    if not form.terms:
        return constant(form.constant if ratio.denominator == 1 else form.constant / ratio.denominator, dtype)
    whole = {DType.FLOAT32: 2**23, DType.FLOAT64: 2**52}.get(dtype, 2**7)
    lowest, highest = (-whole, whole) if dtype.is_float else dtype.limits
    fits = lowest <= form.low and form.high <= highest
    return ratio if fits else Unknown(f"{dtype} may not hold {ratio.numerator}")


def _sign(extent: Extent) -> Element:
    """Whether it is at least 0."""
    for outcome, form in ((True, extent), (False, -extent - 1)):
        if implies([], extent_form(form)):
            return Constant(outcome, DType.BOOL)
    return Unknown(f"it tests whether {extent} is negative")


def _either(test: Element, taken: Element, otherwise: Element) -> Element:
    """Exporters write a broadcast as `where(n == 1, 1, n)`, which is n whatever the outcome."""
    assert isinstance(test, Unknown)
    try:
        sides = {_ratio(each) for each in (taken, otherwise) if not isinstance(each, Unknown)}
    except (ValueError, OverflowError):  # One is not finite.
        sides = set()
    is_known = not isinstance(taken, Unknown) and not isinstance(otherwise, Unknown) and sides
    return otherwise if is_known and (len(sides) == 1 or sides == set(test.sides)) else Unknown(test.cause)
