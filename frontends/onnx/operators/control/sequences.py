"""Sequences and optionals. Both are resolved at import, so neither leaves a trace in the graph."""

import onnx

from .....compiler import nn
from .....compiler.language.tensor import Tensor
from .....runtime.dtypes import DType
from .....runtime.module.arguments import Array
from ...registry import NodeContext, lowering, refuse
from ...values import EmptyOptional, Tensors, Value
from ..common import axis_of
from ..indexing import concat
from ..views import pieces, unsqueeze


@lowering("Identity", takes_empty=True)
def identity(x: Value) -> Value:
    return x


@lowering("Optional", takes_empty=True)
def optional(element: Value | None = None, *, type: onnx.TypeProto | None = None) -> Value:
    return EmptyOptional() if element is None else element


@lowering("OptionalHasElement", takes_empty=True)
def optional_has_element(node: NodeContext, optional: Value | None = None) -> Tensor:
    return node.constant(not isinstance(optional, EmptyOptional | None), DType.BOOL)


@lowering("OptionalGetElement", takes_empty=True)
def optional_get_element(optional: Value) -> Value:
    return refuse("its input has no element.") if isinstance(optional, EmptyOptional) else optional


@lowering("SequenceEmpty")
def sequence_empty(*, dtype: DType = DType.FLOAT32) -> Tensors:
    return []


@lowering("SequenceConstruct", takes_empty=True)
def sequence_construct(*tensors: Tensor) -> Tensors:
    return list(tensors)


@lowering("SequenceLength")
def sequence_length(node: NodeContext, sequence: Tensors) -> Tensor:
    return node.constant(len(sequence), DType.INT64)


def _place(position: int, sequence: Tensors, last: int) -> int:
    if not -len(sequence) <= position <= last:
        refuse(f"position {position} is outside a sequence of {len(sequence)} tensors.")
    return position + len(sequence) * (position < 0)


@lowering("SequenceAt")
def sequence_at(sequence: Tensors, position: int) -> Tensor:
    return sequence[_place(position, sequence, len(sequence) - 1)]


@lowering("SequenceInsert", takes_empty=True)
def sequence_insert(sequence: Tensors, tensor: Tensor, position: int | None = None) -> Tensors:
    place = len(sequence) if position is None else _place(position, sequence, len(sequence))
    return [*sequence[:place], tensor, *sequence[place:]]


@lowering("SequenceErase")
def sequence_erase(sequence: Tensors, position: int = -1) -> Tensors:
    place = _place(position, sequence, len(sequence) - 1)
    return [*sequence[:place], *sequence[place + 1 :]]


@lowering("SplitToSequence")
def split_to_sequence(
    x: Tensor, split: Array | None = None, *, axis: int = 0, keepdims: bool = True
) -> list[Tensor | Array]:
    axis = axis_of(x, axis)
    parts = pieces(x, 1 if split is None else split.tolist(), axis)
    if split is not None or keepdims:
        return parts
    return [nn.squeeze(part, axis) for part in parts if isinstance(part, Tensor)]


@lowering("ConcatFromSequence")
def concat_from_sequence(sequence: Tensors, *, axis: int, new_axis: bool = False) -> Tensor:
    return concat(*(unsqueeze(each, [axis]) if new_axis else each for each in sequence), axis=axis)
