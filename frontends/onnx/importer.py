"""From an ONNX model to a graph of stages: each node in turn, through its operator's function."""

from __future__ import annotations

import functools
import os
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx

from ...compiler.graph.graph import Graph, Origin
from ...compiler.language.tensor import Tensor
from ...runtime.dtypes import DType
from ...runtime.errors import ArgumentError, DefinitionError, Error
from ...runtime.text import escaped
from . import limits, standard, structure
from . import operators as operators
from .builder import GraphBuilder, size_of
from .reading import dtype_of, read_model, read_sparse_tensor, read_tensor
from .registry import NodeContext, OperatorLowering, OperatorTable, UseFunctionBody, refuse
from .sizes import Dimension, Sizes, input_shapes
from .structure import Opsets, Survey, domain_of, function_key, name_of, needed_nodes, opsets_of
from .supplied import SuppliedOperators, operator_table
from .symbolic.blame import remedy
from .values import Value, kind_of, tensors_in

#: Constants of up to this many elements are worked out at once. Larger ones stay stages, for the graph's
#: passes to fold, unless an operator needs their values.
_SMALL = 1024
#: A node that breaks the standard can fail anywhere in its function, with a list that is too short or an axis
#: that is not there.
_FAULTS = (Error, ValueError, TypeError, LookupError, ArithmeticError)
_SUPPORTED_DTYPES = frozenset(dtype.numpy for dtype in DType)

#: Gives the values of a graph's inputs, by name, from their declarations.
Binder = Callable[[Mapping[str, onnx.ValueInfoProto]], Mapping[str, Value]]
ModelSource = str | os.PathLike[str] | onnx.ModelProto


def import_model(
    source: ModelSource,
    sizes: Sizes,
    supplied: SuppliedOperators | None = None,
    state: Mapping[str, str] | None = None,
) -> Graph:
    (model, file), builder = loaded(source), GraphBuilder()
    inputs = functools.partial(_placeholders, builder, sizes)
    results = import_values(model, file, builder, inputs, operator_table(supplied))
    name = escaped(file.stem if file else str(model.graph.name)) or "model"
    return builder.finish(name, _named_outputs(model.graph, results), {} if state is None else state)


def loaded(source: ModelSource) -> tuple[onnx.ModelProto, Path | None]:
    if isinstance(source, onnx.ModelProto):
        return source, None
    if isinstance(source, str | os.PathLike):
        return read_model(Path(source)), Path(source)
    raise ArgumentError(f"a model must be a path or an onnx.ModelProto, but is {type(source).__name__}.")


def import_values(
    model: onnx.ModelProto, file: Path | None, builder: GraphBuilder, inputs: Binder, table: OperatorTable
) -> tuple[Value, ...]:
    """The model's outputs, as stages of the builder's graph."""
    structure.check_node_count(len(model.graph.node))
    if not model.graph.output:
        raise DefinitionError("the model has no outputs.")
    scope = _Scope(ChainMap(), _checked_opsets(model))
    return _Importer(model, file, builder, table).graph(model.graph, scope, inputs)


def _placeholders(
    builder: GraphBuilder, sizes: Sizes, inputs: Mapping[str, onnx.ValueInfoProto]
) -> dict[str, Value]:
    shapes = input_shapes({name: _dimensions(each) for name, each in inputs.items()}, sizes)
    values: dict[str, Value] = {}
    for name, each in inputs.items():
        try:
            values[name] = builder.input(name, shapes[name], dtype_of(each.type.tensor_type.elem_type))
        except (DefinitionError, ValueError) as error:
            raise DefinitionError(f"cannot import input {name!r}: {error}") from None
    return values


def _arguments(given: Sequence[Value], inputs: Mapping[str, onnx.ValueInfoProto]) -> dict[str, Value]:
    if len(given) != len(inputs):
        refuse(f"its subgraph must have {len(given)} inputs, but has {len(inputs)}.")
    return dict(zip(inputs, given, strict=True))


def _checked_opsets(model: onnx.ModelProto) -> Opsets:
    opsets, newest = opsets_of(model.opset_import), onnx.defs.onnx_opset_version()
    if not limits.OLDEST_OPSET <= (opset := opsets.setdefault("", newest)) <= newest:
        remedy = "Upgrade the onnx package." if opset > newest else "Convert it with onnx.version_converter."
        supported = f"opsets {limits.OLDEST_OPSET} to {newest} are supported"
        raise DefinitionError(f"the model uses opset {opset}, but {supported}. {remedy}")
    return opsets


def _dimensions(value: onnx.ValueInfoProto) -> list[Dimension] | None:
    if not isinstance(value.name, str) or not value.name:
        raise DefinitionError(f"an input's name must be text, but is {value.name!r}.")
    if (kind := value.type.WhichOneof("value")) != "tensor_type":
        raise DefinitionError(f"input {value.name!r} is of {kind or 'no type'}; only tensors are supported.")
    if not value.type.tensor_type.HasField("shape"):
        return None
    # Some exporters write -1 or "?" for a dimension that is unknown and has no name.
    return [
        each.dim_value
        if each.HasField("dim_value") and each.dim_value >= 0
        else (None if each.dim_param in ("", "?") else str(each.dim_param))
        for each in value.type.tensor_type.shape.dim
    ]


def _named_outputs(graph: onnx.GraphProto, results: Sequence[Value]) -> dict[str, Tensor]:
    outputs: dict[str, Tensor] = {}
    for position, (output, result) in enumerate(zip(graph.output, results, strict=True)):
        name = str(output.name)
        if not isinstance(result, Tensor):
            raise DefinitionError(f"output {name!r} is {kind_of(result)}, which is not supported.")
        # A file may list one output twice, but a module's outputs need names of their own.
        while name in outputs:
            name += f"_{position}"
        outputs[name] = result
    return outputs


@dataclass(frozen=True)
class _Scope:
    values: ChainMap[str, Value | None]
    opsets: Opsets
    depth: int = 0
    #: In a function, the attributes of the node that calls it.
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    #: The node that this scope is inside of.
    caller: Origin | None = None
    #: The nodes of the standard's function bodies are not in the user's file, so the caller stands for them.
    is_in_file: bool = True


class _Importer:
    def __init__(
        self, model: onnx.ModelProto, file: Path | None, builder: GraphBuilder, table: OperatorTable
    ) -> None:
        self.builder, self.file, self.operators, self.node_count = builder, file, table, 0
        self.functions = {(domain_of(each), each.name, each.overload): each for each in model.functions}

    def graph(self, graph: onnx.GraphProto, outer: _Scope, bind: Binder) -> tuple[Value, ...]:
        scope = replace(outer, values=outer.values.new_child())
        stored: dict[str, Any] = {each.name: each for each in graph.initializer}
        stored.update((each.values.name, each) for each in graph.sparse_initializer)
        # Older files list their weights among the inputs.
        inputs = {each.name: each for each in graph.input if each.name not in stored}
        outputs = [each.name for each in graph.output]
        order, read = needed_nodes(graph.node, outputs, ChainMap[str, Any](stored, inputs, outer.values))
        Survey(self.functions, self.operators).check(
            [graph.node[position] for position in order], scope.opsets
        )
        scope.values.update(bind(inputs))
        for name, tensor in stored.items():
            if name in read:
                scope.values[name] = self._value(self._plain(tensor), str(name))
        self._nodes(graph.node, order, read, scope)
        results = tuple(scope.values[name] for name in outputs)
        return tuple(refuse("an output is an omitted input.") if each is None else each for each in results)

    def _nodes(
        self, nodes: Sequence[onnx.NodeProto], order: Sequence[int], read: set[str], scope: _Scope
    ) -> None:
        self.node_count += len(order)
        structure.check_node_count(self.node_count)
        structure.check_nesting(scope.depth)
        for position in order:
            node, caller = nodes[position], scope.caller
            origin = Origin(caller.position if caller else position, name_of(node), str(node.op_type))
            try:
                self._node(node, read, scope, origin if scope.is_in_file or not caller else caller)
            except _FAULTS as error:
                cause = error.__cause__ if isinstance(error, Error) else error
                advice = "" if scope.depth else self._size_to_fix(node, read, scope, origin)
                raise _blamed(error, origin, scope, advice) from cause

    def _size_to_fix(self, node: onnx.NodeProto, read: set[str], scope: _Scope, origin: Origin) -> str:
        def succeeds(inputs: dict[str, Value | None]) -> bool:
            try:
                self._node(node, read, replace(scope, values=scope.values.new_child(inputs)), origin)
            except _FAULTS:
                return False
            return True

        names = [name for name in structure.names_read(node) if name in scope.values]
        return remedy(self.builder, {name: scope.values[name] for name in names}, succeeds)

    def _node(self, node: onnx.NodeProto, read: set[str], scope: _Scope, origin: Origin) -> None:
        node, key = _resolved(node, scope.attributes), function_key(node)
        inputs = [scope.values[name] if name else None for name in node.input]
        wanted = [name in read for name in node.output]
        opset = scope.opsets.get(key[0], 1)
        schema = structure.schema_of(*key[:2], opset)
        inner = replace(scope, depth=scope.depth + 1, caller=origin)
        lowering = self.operators.get(key[:2])
        if lowering is None and key in self.functions:
            results = self._call(self.functions[key], node, inputs, wanted, inner)
        else:
            if schema:
                standard.check_node(schema, node, inputs)
            elif not key[0] and not (lowering and lowering.any_opset):
                refuse(f"it is not an operator of opset {opset}.")
            try:
                if lowering is None:
                    raise UseFunctionBody
                context = NodeContext(self.builder, opset, wanted)
                results = self._lower(lowering, context, schema, node, inputs, inner)
                self.builder.credit([*tensors_in(results), *context.assertions], origin)
                for condition, fault in context.assertions.items():
                    self.builder.assertions[condition] = f"{_described(origin)}: {fault}"
            except UseFunctionBody:
                if schema is None or not structure.has_body(schema):
                    refuse("it is not supported.")
                body = standard.function_body(schema, node, inputs, opset)
                results = self._call(body, node, inputs, wanted, replace(inner, is_in_file=False))
        for position, name in enumerate(node.output):
            if wanted[position]:
                if position >= len(results) or results[position] is None:
                    refuse(f"its output {position} ({name!r}) is not supported.")
                scope.values[name] = results[position]

    def _lower(
        self,
        lowering: OperatorLowering,
        context: NodeContext,
        schema: onnx.defs.OpSchema | None,
        node: onnx.NodeProto,
        inputs: Sequence[Value | None],
        inner: _Scope,
    ) -> Sequence[Value | None]:
        attributes = {each.name: self._attribute(each, inner) for each in node.attribute}
        positional, named = lowering.arguments(self.builder, inputs, attributes)
        operands = [each for each in (*positional, *named.values()) if isinstance(each, Tensor)]
        results: Any = None
        if not all(map(size_of, operands)):
            results = standard.empty_outputs(self.builder, schema, node, inputs) if schema else None
            if results is None and not lowering.takes_empty:
                refuse("an operand with no elements is not supported here.")
        if results is None:
            results = lowering.function(*[context] * lowering.takes_context, *positional, **named)
        folds = lowering.folds and all(each.constant for each in operands)

        def settled(result: Any) -> Value | None:
            is_stage = isinstance(result, Tensor) and result.body is not None
            if folds and is_stage and size_of(result) <= _SMALL and self.builder.is_constant(result):
                result = self.builder.value(result)
            elif is_stage and lowering.folds:
                result = self.builder.simplified(result)
            return self._value(result)

        return [settled(each) for each in (results if isinstance(results, tuple) else [results])]

    def _call(
        self,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        inputs: Sequence[Value | None],
        wanted: Sequence[bool],
        inner: _Scope,
    ) -> Sequence[Value | None]:
        if len(inputs) > len(function.input):
            refuse(f"it has {len(inputs)} inputs, but its function takes {len(function.input)}.")
        scope = replace(
            inner,
            values=ChainMap(dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))),
            opsets={**inner.opsets, **opsets_of(function.opset_import)},
            attributes={each.name: each for each in (*function.attribute_proto, *node.attribute)},
        )
        outputs = [name for name, is_wanted in zip(function.output, wanted, strict=False) if is_wanted]
        self._nodes(function.node, *needed_nodes(function.node, outputs, scope.values), scope)
        return [scope.values.get(name) for name in function.output]

    def _attribute(self, attribute: onnx.AttributeProto, inner: _Scope) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.GraphProto):
            return lambda *given: self.graph(value, inner, functools.partial(_arguments, given))
        return [self._plain(each) for each in value] if isinstance(value, list) else self._plain(value)

    def _plain(self, value: Any) -> Any:
        if isinstance(value, onnx.TensorProto):
            return read_tensor(value, self.file)
        if isinstance(value, onnx.SparseTensorProto):
            return read_sparse_tensor(value, self.file)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _value(self, given: Any, name: str = "constant") -> Value | None:
        if isinstance(given, list):
            return [cast(Tensor, self._value(each)) for each in given]
        if isinstance(given, Tensor):
            return self.builder.adopted(given)
        is_weight = isinstance(given, np.ndarray) and given.dtype in _SUPPORTED_DTYPES
        return self.builder.weight(given, name) if is_weight else given


def _resolved(node: onnx.NodeProto, attributes: Mapping[str, onnx.AttributeProto]) -> onnx.NodeProto:
    """A function's node, with the caller's attributes in place of its references to them."""
    if not any(each.ref_attr_name for each in node.attribute):
        return node
    resolved = onnx.NodeProto(input=node.input, output=node.output, op_type=node.op_type, domain=node.domain)
    for each in node.attribute:
        if given := attributes.get(each.ref_attr_name) if each.ref_attr_name else each:
            resolved.attribute.append(given)
            resolved.attribute[-1].name = each.name
    return resolved


def _described(origin: Origin) -> str:
    return f"node {origin.name!r} ({escaped(origin.operator)})"


def _blamed(error: Exception, origin: Origin, scope: _Scope, advice: str) -> Error:
    """The error of a node, with the node's name."""
    cause = str(error) if isinstance(error, Error) else f"its inputs or attributes are not valid: {error}."
    if "only known when the kernel runs" in cause:  # The language's advice is for those who write stages.
        cause = cause.partition("\n")[0].partition(", so")[0] + "."
    if not scope.is_in_file:
        place = f"in the {origin.operator} of its definition"
    else:
        place = f"in {_described(origin)}" if scope.caller else f"cannot import {_described(origin)}"
    kind = ArgumentError if isinstance(error, ArgumentError) else DefinitionError
    return kind("\n".join(map(escaped, f"{place}: {cause}{advice}".split("\n"))))
