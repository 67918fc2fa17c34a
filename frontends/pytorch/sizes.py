"""PyTorch's symbolic numbers, which are SymPy expressions, as numbers and as sizes."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import sympy
import torch

from ...compiler.language import functions
from ...compiler.language.expression import Expression
from ...compiler.language.linear import Extent
from ...compiler.language.sizes import Size
from ...compiler.nn.stages import Shape
from ...runtime.dtypes import DType
from ...runtime.errors import DefinitionError
from .registry import refuse

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _real(x: Any) -> Expression:
    return functions.cast(x, DType.FLOAT64)


def _extreme(choose: Callable[[Any, Any], Any], formula: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def extreme(a: Any, b: Any) -> Any:
        try:
            return choose(a, b)
        except DefinitionError:  # The ranges of the two do not say which it is.
            return formula(a, b)

    return _folding(extreme)


def _folding(combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(combine, operands)


#: By the name of the class, which is SymPy's or PyTorch's.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": _folding(operator.add),
    "Mul": _folding(operator.mul),
    "Pow": lambda base, count: functools.reduce(operator.mul, [base] * count),
    **dict.fromkeys(["CleanDiv", "FloorDiv"], operator.floordiv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
    "Max": _extreme(max, functions.maximum),
    "Min": _extreme(min, functions.minimum),
    "ToFloat": _real,
    **dict.fromkeys(["FloatTrueDiv", "IntTrueDiv"], lambda a, b: _real(a) / _real(b)),
    "FloatPow": lambda a, b: _real(a) ** _real(b),
    "OpaqueUnaryFn_sqrt": lambda x: functions.sqrt(_real(x)),
    "TruncToInt": lambda x: functions.cast(x, DType.INT64),
    "And": functions.logical_and,
    "Or": functions.logical_or,
    "Not": functions.logical_not,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "GreaterThan": operator.ge,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "StrictLessThan": operator.lt,
}


def formula_of(number: Any) -> sympy.Basic:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def symbols_in(values: Iterable[Any]) -> set[sympy.Symbol]:
    """Those that symbolic numbers, and the shapes and strides of tensors, depend on."""
    numbers = (
        number
        for value in values
        for number in ((*value.shape, *value.stride()) if is_strided(value) else [value])
    )
    return {
        symbol for each in numbers if isinstance(each, SYMBOLIC) for symbol in formula_of(each).free_symbols
    }


def is_strided(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested


class SizeValues:
    """An integer or a `kf.size` for each symbol of a graph."""

    def __init__(self, symbols: Mapping[sympy.Symbol, Extent]) -> None:
        self._fixed = {each: sympy.Integer(n) for each, n in symbols.items() if isinstance(n, int)}
        self._values: dict[sympy.Basic, Any] = dict(symbols)

    def value(self, number: Any) -> Any:
        """A Python number, or else an expression of sizes."""
        return self._evaluate(formula_of(number)) if isinstance(number, SYMBOLIC) else number

    def condition(self, formula: sympy.Basic) -> Any:
        """A bool or an expression of sizes. One about other symbols, or about strides, counts as true."""
        is_about_sizes = formula.free_symbols <= self._values.keys() and "IsNonOverlapping" not in str(
            formula
        )
        return self._evaluate(formula) if is_about_sizes else True

    def shape(self, tensor: torch.Tensor) -> Shape:
        shape = tuple(map(self.value, tensor.shape))
        if not all(isinstance(extent, int | Size) for extent in shape):
            refuse(f"the shape {list(tensor.shape)} is no sum, product or quotient of sizes.")
        return shape

    def _evaluate(self, formula: sympy.Basic) -> Any:
        if formula not in self._values:
            self._values[formula] = self._work_out(formula.xreplace(self._fixed))
        return self._values[formula]

    def _work_out(self, formula: sympy.Basic) -> Any:
        if formula in (sympy.true, sympy.false):
            return bool(formula)
        if formula.is_Number:
            return int(formula) if formula.is_Integer else float(formula)
        if formula.is_Symbol:
            return (
                self._values[formula]
                if formula in self._values
                else refuse("it needs a number or a shape that depends on the values of tensors.")
            )
        if (function := _FUNCTIONS.get(type(formula).__name__)) is None:
            refuse(f"it needs {formula}, which cannot be worked out from run-time sizes.")
        return function(*map(self._evaluate, formula.args))
