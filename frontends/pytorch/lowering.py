"""From the nodes of a graph of ATen operators to stages, each through its operator's function."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from torch.fx import Node
from torch.fx.node import map_aggregate

from ...compiler import nn
from ...compiler.graph.graph import Origin
from ...compiler.language.promotion import as_dtype
from ...compiler.language.tensor import Tensor
from ...runtime.dtypes import DType
from ...runtime.errors import DefinitionError, Error
from ...runtime.module.arguments import Array, from_dlpack
from ...runtime.text import escaped
from ..onnx.builder import GraphBuilder, empty, size_of
from .expansion import Expansion, Step, example, tensors_in
from .registry import OPERATORS, Call, refuse
from .sizes import SYMBOLIC, SizeValues

# Keyword arguments that say where a result is kept, or what its example says too.
_NOT_OF_VALUES = frozenset(
    {"device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory", "requires_grad"}
)


def dtype_of(tensor: torch.Tensor) -> DType:
    """The tensor's dtype, after checking that a module could hold it."""
    if tensor.device.type not in ("cpu", "cuda") or tensor.layout is not torch.strided or tensor.is_nested:
        refuse(
            f"only dense tensors on the CPU or a GPU are supported, not {tensor.layout} on {tensor.device}."
        )
    if str(tensor.dtype).removeprefix("torch.") not in list(DType):
        refuse(f"the dtype {tensor.dtype} is not supported.")
    return as_dtype(tensor.dtype)


def array_of(tensor: torch.Tensor, name: str) -> Array:
    """A real tensor's values. They may share its memory."""
    dtype_of(tensor)
    return from_dlpack(tensor.cpu(), name)


class Lowering:
    """Builds a graph from nodes. The caller gives `values` a tensor for each node that it does not add."""

    def __init__(self, sizes: SizeValues) -> None:
        self.builder, self.sizes = GraphBuilder(), sizes
        #: A tensor, or a list for an operator with several results.
        self.values: dict[Node, Any] = {}

    def input(self, name: str, fake: torch.Tensor, order: Sequence[int] | None = None) -> Tensor:
        """A new input. With `order`, the model takes it with its axes permuted like that."""
        shape = self.sizes.shape(fake)
        if order is None or 0 in shape:
            return self.builder.input(name, shape, dtype_of(fake))
        stored = self.builder.input(name, tuple(shape[axis] for axis in order), dtype_of(fake))
        return nn.transpose(stored, [order.index(axis) for axis in range(len(order))])

    def output(self, node: Node, order: Sequence[int] | None = None) -> Tensor:
        """A node's value as the model gives it, with its axes permuted by `order`."""
        result: Tensor = self.values[node] if order is None else nn.transpose(self.values[node], order)
        self.builder.credit([result], Origin(len(self.values), node.name, "output"))
        return result

    def add_item(self, node: Node) -> None:
        (source,), position = node.all_input_nodes, node.args[1]
        self.values[node] = self.values[source][position]

    def add(self, node: Node, expansion: Expansion) -> None:
        known: dict[int, Tensor | None] = {}
        for source in node.all_input_nodes:
            if isinstance(fake := example(source), torch.Tensor):
                known[id(fake)] = self.values[source]
        origin = Origin(len(self.values), node.name, str(node.target).split(".")[1])
        for step in expansion.steps:
            try:
                call, results = self._lower(step, known)
            # An argument that no function expects can fail anywhere in it.
            except (ValueError, TypeError, LookupError, ArithmeticError) as error:
                raise DefinitionError(f"its arguments are not supported: {error}.") from error
            known.update(zip(map(id, tensors_in(step.result)), results, strict=True))
            self.builder.credit([*filter(None, results), *call.assertions], origin)
            for condition, fault in call.assertions.items():
                self.builder.assertions[condition] = f"{described(node)}: {fault}"
        if isinstance(expansion.result, list | tuple):
            self.values[node] = results = [known.get(id(each)) for each in expansion.result]
            for item in node.users:
                if item.users and isinstance(example(item), torch.Tensor):
                    self._check(results[item.args[1]], example(item))
        elif isinstance(example(node), torch.Tensor):
            self.values[node] = self._check(known.get(id(expansion.result)), example(node))

    def _check(self, result: Tensor | None, fake: torch.Tensor) -> Tensor:
        if result is None:
            refuse("only its first result is supported.")
        if (result.shape, result.dtype) != (self.sizes.shape(fake), dtype_of(fake)):
            refuse(f"it gives {result}, where PyTorch has {fake.dtype}{list(fake.shape)}.")
        return result

    def _lower(self, step: Step, known: dict[int, Tensor | None]) -> tuple[Call, list[Tensor | None]]:
        if (entry := OPERATORS.get(str(step.operator))) is None:
            refuse(f"{step.operator} has no lowering.")
        fakes = tensors_in(step.result)
        dtypes, shapes = list(map(dtype_of, fakes)), list(map(self.sizes.shape, fakes))
        call = Call(
            self.builder,
            shapes,
            dtypes[0] if dtypes else DType.BOOL,
            lambda: _promoted(step.positional),
            lambda: self._dense_strides(step.positional[0]),
        )
        operands: list[Tensor] = []

        def converted(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                operands.append(self._operand(value, known))
                return operands[-1]
            return self.sizes.value(value) if isinstance(value, SYMBOLIC) else value

        positional, named = map_aggregate(_complete_arguments(step), converted)
        given: Any = ()
        if not shapes or not all(0 in shape for shape in shapes):
            if not (entry.takes_empty or all(map(size_of, operands))):
                refuse("an operand with no elements is not supported here.")
            given = entry.function(call, *positional, **named)
        results = [given] if isinstance(given, Tensor) else list(given or ())
        results += [None] * (len(fakes) - len(results))
        return call, [
            self.builder.adopted(empty(shape, dtype))
            if 0 in shape
            else result and self._check(nn.cast(result, dtype), fake)
            for result, shape, dtype, fake in zip(results, shapes, dtypes, fakes, strict=True)
        ]

    def _operand(self, value: torch.Tensor, known: dict[int, Tensor | None]) -> Tensor:
        if id(value) not in known and type(value) is torch.Tensor:
            # A decomposition has written a table as a literal.
            return self.builder.weight(array_of(value, "a constant").copy())
        return known.get(id(value)) or refuse("it reads a result that is not supported.")

    def _dense_strides(self, fake: torch.Tensor) -> Sequence[int] | None:
        numbers = [self.sizes.value(each) for each in (fake.storage_offset(), *fake.stride(), *fake.shape)]
        if not all(isinstance(each, int) for each in numbers) or numbers[0]:
            return None
        strides, shape = numbers[1 : fake.dim() + 1], numbers[fake.dim() + 1 :]
        steps = sorted((stride, extent) for stride, extent in zip(strides, shape, strict=True) if extent > 1)
        inside = (math.prod(extent for _, extent in steps[:number]) for number in range(len(steps)))
        return strides if [stride for stride, _ in steps] == list(inside) else None


def described(node: Node) -> str:
    return f"node {node.name!r} ({escaped(str(node.target))})"


def blamed(error: Error, node: Node) -> DefinitionError:
    """The error of a node, with the node's name and the line of the user's code that made it."""
    lines = [each.strip() for each in (node.meta.get("stack_trace") or "").splitlines()]
    place = [f"  {each}" for each in lines if each.startswith("File ")][-1:]
    text = f"cannot import {described(node)}: {error}"
    return DefinitionError("\n".join(map(escaped, [*text.split("\n"), *place])))


def _complete_arguments(step: Step) -> tuple[list[Any], dict[str, Any]]:
    positional, named = list(step.positional), {}
    for argument in step.operator._schema.arguments[len(positional) :]:
        value = step.named.get(argument.name, argument.default_value)
        if not argument.kwarg_only:
            positional.append(value)
        elif argument.name not in _NOT_OF_VALUES:
            named[argument.name] = value
    return positional, named


def _promoted(operands: Sequence[Any]) -> DType:
    kind = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    return as_dtype(elementwise_dtypes(*operands, type_promotion_kind=kind)[1])
