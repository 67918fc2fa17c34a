"""Importing a model for one call's arguments, as ONNX's Backend interface needs.

Every argument stays an input of the compiled code. Where the importer needs a value, because it decides a
shape, that value is worked out from the arguments and noted. The graph serves each later call that has the
same shapes and gives the same values there.
"""

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ...compiler.graph.graph import Graph, Origin
from ...compiler.language.tensor import Tensor, producers_first
from ...runtime.dtypes import DType
from ...runtime.errors import ArgumentError, DefinitionError
from ...runtime.module.arguments import Array
from ...runtime.module.manifest import Parameter
from ...runtime.text import escaped
from .builder import GraphBuilder
from .importer import import_values
from .reading import dtype_of, element_type_of, read_tensor
from .registry import OperatorTable
from .values import EmptyOptional, NarrowTensor, Value, kind_of, tensors_in

#: A tensor, a sequence of them, or an optional with no element.
Argument = Array | list[Array] | None


@dataclass(frozen=True)
class Specialisation:
    graph: Graph
    #: The model's outputs, whose tensors are the graph's outputs, in order.
    _outputs: tuple[Value, ...]
    #: It computes the tensors that decided shapes.
    _deciding: Graph
    _decided: tuple[Array, ...]

    def serves(self, arrays: Sequence[Array]) -> bool:
        """Whether the graph is right for these inputs, which have the shapes that it was imported for."""
        return all(map(np.array_equal, self._deciding.evaluate(arrays), self._decided))

    def results(self, arrays: Sequence[Array]) -> list[Argument]:
        """The model's outputs, from the graph's."""
        remaining = iter(arrays)

        def result(value: Value) -> Argument:
            if isinstance(value, list):
                return [next(remaining) for _ in value]
            if isinstance(value, NarrowTensor):
                return next(remaining).view(value.dtype)
            return None if isinstance(value, EmptyOptional) else next(remaining)

        return list(map(result, self._outputs))


class _SpecialisingBuilder(GraphBuilder):
    def __init__(self) -> None:
        super().__init__()
        self.arguments: dict[Tensor, Array] = {}
        self.decided: dict[Tensor, Array] = {}

    def argument(self, name: str, given: Argument) -> Value:
        if given is None:
            return EmptyOptional()
        if isinstance(given, list):
            return [self._tensor(f"{name}[{position}]", each) for position, each in enumerate(given)]
        tensor = self._tensor(name, _stored(given))
        return tensor if tensor.dtype == given.dtype else NarrowTensor(tensor, given.dtype)

    def _tensor(self, name: str, array: Array) -> Tensor:
        tensor = self.input(name, array.shape, dtype_of(onnx.helper.np_dtype_to_tensor_dtype(array.dtype)))
        self.arguments[tensor] = array
        return tensor

    def deciding_value(self, tensor: Tensor) -> Array | None:
        if (constant := super().deciding_value(tensor)) is not None:
            return constant
        if tensor not in self.decided and (graph := self.graph_of([tensor])):
            (self.decided[tensor],) = graph.evaluate(list(self.arguments.values()))
        return self.decided.get(tensor)

    def graph_of(self, tensors: Sequence[Tensor]) -> Graph | None:
        """The stages from the arguments to some tensors. There is none if they read a recurrence's state."""
        leaves = [
            each for each in producers_first(tensors) if each.body is None and each not in self.arguments
        ]
        if not all(map(self.is_constant, leaves)):
            return None
        outputs = {
            Parameter(str(number), each.shape, each.dtype): each for number, each in enumerate(tensors)
        }
        return Graph("deciding", tuple(self.arguments), outputs, {each: self.value(each) for each in leaves})


def specialise(
    model: onnx.ModelProto, file: Path | None, table: OperatorTable, arguments: Mapping[str, Argument]
) -> Specialisation:
    builder = _SpecialisingBuilder()
    values = {name: builder.argument(name, given) for name, given in arguments.items()}
    results = import_values(model, file, builder, lambda _: values, table)
    for output, result in zip(model.graph.output, results, strict=True):
        if isinstance(result, np.ndarray):
            raise DefinitionError(f"output {output.name!r} is {kind_of(result)}, which is not supported.")
    tensors = {f"output_{number}": each for number, each in enumerate(tensors_in(results))}
    builder.credit(tensors.values(), Origin(len(model.graph.node), "output", "output"))
    deciding = builder.graph_of(list(builder.decided))
    assert deciding is not None
    graph = builder.finish(escaped(str(model.graph.name)) or "model", tensors)
    return Specialisation(graph, results, deciding, tuple(builder.decided.values()))


class _Surveyed(Exception):
    """The importer asks for a graph's inputs once it has found all the operators."""


def check_operators(model: onnx.ModelProto, table: OperatorTable) -> None:
    """Raise the errors that do not depend on any argument, such as for missing operators."""

    def stop(inputs: Mapping[str, onnx.ValueInfoProto]) -> Mapping[str, Value]:
        raise _Surveyed

    with contextlib.suppress(_Surveyed):
        import_values(model, None, GraphBuilder(), stop, table)


def checked_arguments(graph: onnx.GraphProto, given: Any) -> dict[str, Argument]:
    """The arguments by name and in the graph's order, from a mapping, a list, or a single array."""
    stored = {each.name for each in graph.initializer} | {
        each.values.name for each in graph.sparse_initializer
    }
    inputs = {each.name: each.type for each in graph.input if each.name not in stored}
    if not isinstance(given, Mapping):
        listed = given if isinstance(given, list | tuple) else [given]
        if len(listed) != len(inputs):
            raise ArgumentError(f"the model takes the inputs {list(inputs)}, but got {len(listed)}.")
        given = dict(zip(inputs, listed, strict=True))
    if set(given) != set(inputs):
        raise ArgumentError(f"the model takes the inputs {list(inputs)}, but got {list(given)}.")
    return {name: _checked(name, declared, given[name]) for name, declared in inputs.items()}


def _checked(name: str, declared: onnx.TypeProto, given: Any) -> Argument:
    kind = declared.WhichOneof("value")
    if kind == "optional_type":
        return None if given is None else _checked(name, declared.optional_type.elem_type, given)
    if kind == "sequence_type" and declared.sequence_type.elem_type.HasField("tensor_type"):
        if not isinstance(given, list | tuple):
            raise ArgumentError(f"input {name!r} must be a list of arrays, but is {type(given).__name__}.")
        return [_array(name, declared.sequence_type.elem_type.tensor_type.elem_type, each) for each in given]
    if kind != "tensor_type":
        raise DefinitionError(f"input {name!r} is of {kind or 'no type'}, which is not supported.")
    array = _array(name, declared.tensor_type.elem_type, given)
    shape = [each.dim_value if each.HasField("dim_value") else -1 for each in declared.tensor_type.shape.dim]
    fits = len(shape) == array.ndim and all(n < 0 or n == m for n, m in zip(shape, array.shape, strict=True))
    if declared.tensor_type.HasField("shape") and not fits:
        raise ArgumentError(f"input {name!r} must have the shape {tuple(shape)}, but has {array.shape}.")
    return array


def _array(name: str, element_type: int, given: Any) -> Array:
    try:
        wanted = element_type_of(element_type)
    except DefinitionError as error:
        raise DefinitionError(f"cannot import input {name!r}: {error}") from None
    dtype = wanted.numpy if isinstance(wanted, DType) else wanted
    if isinstance(given, onnx.TensorProto):
        given = read_tensor(given, None)
    # Python's own numbers have no width, so they take the input's.
    is_plain = type(given) in (bool, int, float, list, tuple)
    try:
        array = np.asarray(given)
        are_integers = array.dtype.kind in "iu" and dtype.kind in "iu"
        if is_plain and (are_integers or not array.size or np.can_cast(array.dtype, dtype, "same_kind")):
            array = np.asarray(given, dtype)
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:
        raise ArgumentError(f"input {name!r} is not an array of {dtype}: {error}") from None
    if array.dtype.newbyteorder("=") != dtype:
        raise ArgumentError(f"input {name!r} must have the dtype {dtype}, but has {array.dtype}.")
    return array.astype(dtype, copy=False)


def _stored(array: Array) -> Array:
    """The array as compiled code takes it."""
    return array if any(each == array.dtype for each in DType) else array.view(np.uint8)


def arrays_of(arguments: Mapping[str, Argument]) -> Iterator[Array]:
    """The inputs of a specialisation's graph."""
    for given in arguments.values():
        yield from map(_stored, given if isinstance(given, list) else [] if given is None else [given])


def shapes_of(arguments: Mapping[str, Argument]) -> Hashable:
    return tuple(
        ("sequence", *(each.shape for each in given))
        if isinstance(given, list)
        else getattr(given, "shape", None)
        for given in arguments.values()
    )
