"""Branches and sequences. Both are resolved at import, so neither leaves a trace in the graph."""

from ....compiler import nn
from ....compiler.language.tensor import Tensor
from ....runtime.dtypes import DType
from ....runtime.module.arguments import Array
from ..registry import NodeContext, lowering, refuse
from ..values import Subgraph, Tensors, Value
from .common import axis_of
from .indexing import concat
from .views import pieces, unsqueeze


@lowering("If", folds=False)
def if_(condition: bool, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Value, ...]:
    return then_branch() if condition else else_branch()


@lowering("Identity", takes_empty=True)
def identity(x: Value) -> Value:
    return x


@lowering("Dropout")
def dropout(
    node: NodeContext,
    x: Tensor,
    ratio: Tensor | float = 0.5,
    training_mode: bool = False,
    *,
    seed: int = 0,
) -> tuple[Tensor, Tensor]:
    """Outside training it drops nothing, whatever the ratio and the seed."""
    if training_mode:
        refuse("training mode is not supported. Export the model for inference.")
    return x, nn.broadcast_to(node.constant(1, DType.BOOL if node.opset >= 10 else x.dtype), x.shape)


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
