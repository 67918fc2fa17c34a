"""The table of ATen operators, and what their functions are given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

from ...compiler.language.tensor import Tensor
from ...compiler.nn.stages import Shape
from ...runtime.dtypes import DType
from ...runtime.errors import DefinitionError
from ..onnx.builder import GraphBuilder

Function = TypeVar("Function", bound=Callable[..., Any])


def refuse(cause: str) -> NoReturn:
    """The importer adds which node it was."""
    raise DefinitionError(cause)


@dataclass(frozen=True)
class Call:
    """What PyTorch has worked out about one call of an operator, so that no rule of its is written again."""

    builder: GraphBuilder
    #: Of each result.
    shapes: Sequence[Shape]
    #: Of the first result. Whatever the function returns is cast to its result's dtype.
    dtype: DType
    #: The dtype to which PyTorch promotes the positional arguments.
    promoted: Callable[[], DType]
    #: The strides of the first argument in PyTorch, or None unless it fills its memory from the start.
    dense_strides: Callable[[], Sequence[int] | None]
    #: The conditions that must hold in each call of the model, and what is wrong if one does not.
    assertions: dict[Tensor, str] = field(default_factory=dict)

    @property
    def shape(self) -> Shape:
        return self.shapes[0]


@dataclass(frozen=True)
class OperatorLowering:
    function: Callable[..., Any]
    takes_empty: bool
    first_result_only: bool


#: By names such as `aten.add.Tensor`.
OPERATORS: dict[str, OperatorLowering] = {}


def lowering(
    *names: str, takes_empty: bool = False, first_result_only: bool = False
) -> Callable[[Function], Function]:
    """Register a function as the meaning of operators, each written as `add.Tensor`, `relu` or `prims.iota`.

    It is given a `Call`, then the operator's positional arguments with their defaults filled in, and then by
    name the keyword arguments that change values. It returns a tensor, or one for each result.

    It sees empty tensors only if it `takes_empty`, and has a result that is not empty. Where it gives the
    `first_result_only` and a graph reads another, PyTorch's decomposition is used.
    """

    def register(function: Function) -> Function:
        for name in names:
            qualified = name if name.startswith("prims.") else f"aten.{name}"
            overload = qualified if qualified.count(".") == 2 else f"{qualified}.default"
            OPERATORS[overload] = OperatorLowering(function, takes_empty, first_result_only)
        return function

    return register
