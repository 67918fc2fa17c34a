"""The operators that a user supplies, as functions over tensors."""

import functools
import inspect
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...compiler.language.tensor import Tensor
from ...runtime.errors import ArgumentError, DefinitionError, Error
from .builder import GraphBuilder
from .registry import OPERATORS, OperatorLowering, OperatorTable, converted, refuse
from .values import Value, tensors_in

#: Each function, under the operator's `Name` or `domain.Name`.
SuppliedOperators = Mapping[str, Callable[..., Any]]

#: An input whose parameter has one of these annotations arrives as its value, and not as a tensor.
_REQUIRED_KINDS: tuple[Any, ...] = (int, float, bool, list[int], list[float], np.ndarray)
_CONSTANT_KINDS = (*_REQUIRED_KINDS, *(kind | None for kind in _REQUIRED_KINDS))


def operator_table(supplied: SuppliedOperators | None) -> OperatorTable:
    """The built-in operators, and before them the supplied ones."""
    if not isinstance(supplied, Mapping | None):
        raise ArgumentError(f"operators must map operators' names to functions, but is {supplied!r:.80}.")
    own: dict[tuple[str, str], OperatorLowering] = {}
    for name, function in (supplied or {}).items():
        if not isinstance(name, str) or not callable(function):
            raise ArgumentError(
                f"operators must map names such as 'com.example.Name' to functions, "
                f"but maps {name!r:.80} to {function!r:.80}."
            )
        domain, _, operator = name.rpartition(".")
        own["" if domain == "ai.onnx" else domain, operator] = _SuppliedOperator(function)
    return ChainMap(own, OPERATORS)


class _SuppliedOperator(OperatorLowering):
    """It gets the node's inputs by position, and its attributes by name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(functools.partial(_checked_results, function), False, {}, any_opset=True)
        try:
            self._signature = inspect.signature(function, eval_str=True)
        except NameError:
            self._signature = inspect.signature(function)
        except ValueError:
            raise ArgumentError(f"{function!r:.80} has no signature. Wrap it in a Python function.") from None

    def arguments(
        self, builder: GraphBuilder, inputs: Sequence[Value | None], attributes: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        try:
            bound = self._signature.bind(*inputs, **attributes)
        except TypeError as error:
            node = f"{len(inputs)} inputs and the attributes {sorted(attributes)}"
            refuse(f"its {node} do not fit the supplied function {self._signature}: {error}.")
        for name, value in bound.arguments.items():
            parameter = self._signature.parameters[name]
            if isinstance(value, Tensor) and parameter.annotation in _CONSTANT_KINDS:
                bound.arguments[name] = converted(builder, parameter, value)
            elif isinstance(value, np.ndarray) and parameter.annotation in (Tensor, Tensor | None):
                bound.arguments[name] = builder.weight(value, name)
        return list(bound.args), bound.kwargs


def _checked_results(function: Callable[..., Any], /, *inputs: Any, **attributes: Any) -> tuple[Any, ...]:
    try:
        given = function(*inputs, **attributes)
    except Error:
        raise
    except Exception as error:
        raise DefinitionError(f"the supplied function raised {error!r:.200}.") from error
    results = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(isinstance(each, Tensor | np.ndarray | None) for each in results) or given is None:
        refuse(f"the supplied function must return a tensor or a tuple of them, but gave {given!r:.80}.")
    seen, pending = set(tensors_in([*inputs, *attributes.values()])), tensors_in(results)
    while pending:
        if (tensor := pending.pop()) not in seen:
            if tensor.body is None:
                refuse(f"the supplied function reads {tensor.name!r}, which is not among its arguments.")
            seen.add(tensor)
            pending += tensor.sources
    return results
