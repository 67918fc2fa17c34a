"""The table of operators, and how a node's inputs and attributes become a function's arguments."""

import contextlib
import inspect
import itertools
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

import numpy as np

from ...compiler.language.sizes import Size
from ...compiler.language.tensor import Tensor
from ...runtime.dtypes import DType
from ...runtime.errors import DefinitionError
from ...runtime.module.arguments import Array
from . import limits
from .builder import GraphBuilder, size_of
from .reading import dtype_of
from .symbolic.evaluation import Unknown
from .values import EmptyOptional, NarrowTensor, Value, kind_of

Function = TypeVar("Function", bound=Callable[..., Any])


def refuse(cause: str) -> NoReturn:
    """The importer adds which node it was."""
    raise DefinitionError(cause)


class UseFunctionBody(Exception):
    """An operator's function leaves this case to the standard's definition of it in other operators."""


@dataclass(frozen=True)
class NodeContext:
    """What an operator may need besides its inputs and attributes. It asks for it as its first parameter."""

    builder: GraphBuilder
    opset: int
    #: For each of the node's outputs, whether anything reads it.
    wanted: Sequence[bool]
    #: The conditions that must hold in each call, and what is wrong if one does not.
    assertions: dict[Tensor, str] = field(default_factory=dict)

    def constant(self, value: Any, dtype: DType) -> Tensor:
        """A number as a weight. As a literal, it would keep alike layers from sharing a kernel."""
        return self.builder.weight(np.asarray(value).astype(dtype.numpy))

    def known(self, tensor: Tensor) -> Array | None:
        """The tensor's value, unless that depends on the model's inputs or sizes."""
        return self.builder.known(tensor)

    def needed(self, tensor: Tensor, what: str, *, takes_sizes: bool = False) -> Array:
        """The value of a tensor that decides a shape. If it has sizes, the array holds Python objects."""
        return _needed(self.builder, tensor, what, takes_sizes)

    @contextlib.contextmanager
    def assertions_inside(self) -> Iterator[dict[Tensor, str]]:
        """Collect the assertions of the subgraphs that are imported meanwhile, apart from the graph's."""
        outside, self.builder.assertions = self.builder.assertions, {}
        try:
            yield self.builder.assertions
        finally:
            self.builder.assertions = outside


def _needed(builder: GraphBuilder, tensor: Tensor, what: str, takes_sizes: bool) -> Array:
    if (value := builder.deciding_value(tensor)) is not None:
        return value
    if builder.reads_inputs(tensor):
        refuse(f"{what} must be constant, but depends on the values of the model's inputs.")
    if isinstance(found := builder.symbolic_value(tensor), Unknown):
        refuse(f"{what} must be constant, or else simple arithmetic on sizes, but {found.cause}.")
    if found.dtype == object and not takes_sizes:
        refuse(f"{what} must be constant, but is {found.tolist()}.")
    return found


@dataclass
class OperatorLowering:
    function: Callable[..., Any]
    takes_context: bool
    parameters: Mapping[str, inspect.Parameter]
    takes_empty: bool = False
    folds: bool = True
    any_opset: bool = False

    def arguments(
        self, builder: GraphBuilder, inputs: Sequence[Value | None], attributes: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        slots = [each for each in self.parameters.values() if each.kind is not each.KEYWORD_ONLY]
        positional = []
        named: dict[str, Any] = {}
        if slots and slots[-1].kind is inspect.Parameter.VAR_POSITIONAL:
            given = itertools.zip_longest(slots[:-1], inputs)
            positional = [converted(builder, slot or slots[-1], each) for slot, each in given]
        elif any(each is not None for each in inputs[len(slots) :]):
            refuse(f"only its first {len(slots)} inputs are supported.")
        else:
            named = {slot.name: each for slot, each in zip(slots, inputs, strict=False) if each is not None}
            named |= {
                slot.name: None
                for slot in slots
                if slot.default is slot.empty and slot.name not in {*named, *attributes}
            }
        if unknown := [name for name in attributes if name not in self.parameters or name in named]:
            refuse(f"its attribute {unknown[0]!r} is not supported.")
        named.update(attributes)
        for name, each in self.parameters.items():
            if name not in named and each.default is each.empty and each.kind is each.KEYWORD_ONLY:
                named[name] = None
        return positional, {name: converted(builder, self.parameters[name], named[name]) for name in named}


#: By domain and name. The standard's own domain is "".
OperatorTable = Mapping[tuple[str, str], OperatorLowering]
OPERATORS: dict[tuple[str, str], OperatorLowering] = {}


def lowering(
    *names: str, takes_empty: bool = False, folds: bool = True, any_opset: bool = False
) -> Callable[[Function], Function]:
    """Register a function as the meaning of operators, each written as `Name` or `domain.Name`.

    The node's inputs fill its parameters in order, and attributes by name, so one parameter serves for an
    attribute that later became an input. Each is converted as annotated: an input that is not annotated as a
    tensor must be constant, though an integer may be a size. The function returns a tensor or an array, or a
    tuple for several outputs.

    It sees empty tensors only if it `takes_empty`, and has a result that is not empty. Small results of
    constants are worked out at once if it `folds`. With `any_opset`, the standard's domain need not have it.
    """

    def register(function: Function) -> Function:
        parameters = dict(inspect.signature(function).parameters)
        context = parameters.pop("node", None)
        for group in [each for each in parameters.values() if each.kind is each.VAR_KEYWORD]:
            # `**attributes: Unpack[SomeTypedDict]` stands for optional attributes that operators share.
            (shared,) = typing.get_args(parameters.pop(group.name).annotation)
            for name, kind in typing.get_type_hints(shared).items():
                parameters[name] = inspect.Parameter(name, group.KEYWORD_ONLY, default=None, annotation=kind)
        for name in names:
            domain, _, operator = name.rpartition(".")
            entry = OperatorLowering(function, context is not None, parameters, takes_empty, folds, any_opset)
            OPERATORS[domain, operator] = entry
        return function

    return register


def converted(builder: GraphBuilder, parameter: inspect.Parameter, value: Any) -> Any:
    annotation, name = parameter.annotation, parameter.name
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    kinds = typing.get_args(annotation) if is_union else (annotation,)
    kind = next(each for each in reversed(kinds) if each is not types.NoneType)
    if value is None and types.NoneType not in kinds:
        refuse(f"it lacks its {'attribute' if parameter.kind is parameter.KEYWORD_ONLY else 'input'} {name}.")
    if isinstance(value, Tensor):
        if Tensor in kinds:
            return value
        if kind not in (Array, np.ndarray) and size_of(value) > limits.LIST_LENGTH:
            refuse(f"its input {name} has shape {value.shape}; the limit is {limits.LIST_LENGTH} numbers.")
        value = _needed(builder, value, f"its input {name}", takes_sizes=kind in (int, list[int]))
    if isinstance(value, np.ndarray):
        if Array in kinds or np.ndarray in kinds:
            return value
        if Tensor in kinds:
            refuse(f"its input {name} is {kind_of(value)}, which is not supported.")
        value = value.ravel().tolist()
        if typing.get_origin(kind) is not list and len(value) == 1:
            value = value[0]
    if kind is DType and isinstance(value, int):
        # 0 is ONNX's word for a type that is left unsaid.
        return dtype_of(value) if value or types.NoneType not in kinds else None
    if not any(_is_of(each, value) for each in kinds):
        if isinstance(value, NarrowTensor | EmptyOptional):
            refuse(f"its input {name} is {kind_of(value)}, which is not supported.")
        refuse(f"its {name} cannot be {value!r:.80}.")
    return bool(value) if kind is bool else value


def _is_of(kind: Any, value: Any) -> bool:
    if typing.get_origin(kind) is list:
        return isinstance(value, list) and all(_is_of(typing.get_args(kind)[0], each) for each in value)
    if kind is bool:
        return isinstance(value, int) and value in (0, 1)
    if kind is int:
        return isinstance(value, int | Size)
    return isinstance(value, int | float if kind is float else typing.get_origin(kind) or kind)
