"""Operators that choose among several loads, or work out where to load from."""

import functools
from collections.abc import Callable, Sequence

from ....compiler import nn
from ....compiler.language.expression import Expression, Operand
from ....compiler.language.functions import cast, if_then_else
from ....compiler.language.tensor import Tensor
from ....compiler.nn.stages import Indices, broadcast_shape, replaced, stage
from ....runtime.dtypes import DType
from ...onnx.builder import size_of
from ...positions import positions
from ..registry import Call, lowering, refuse
from .common import axis_of, with_an_axis


@lowering("cat", takes_empty=True)
def concatenate(call: Call, tensors: Sequence[Tensor], dim: int) -> Tensor:
    return nn.concat([nn.cast(each, call.dtype) for each in tensors if size_of(each)], axis=dim)


def _pad(mode: str, call: Call, x: Tensor, widths: Sequence[int], value: float = 0) -> Tensor:
    """The widths come in pairs, from the last axis backwards."""
    sides = [*zip(widths[::2], widths[1::2], strict=True), *[(0, 0)] * (len(x.shape) - len(widths) // 2)][
        ::-1
    ]
    if mode == "constant":
        return nn.pad(x, sides, value=value)
    # PyTorch repeats the elements of the whole axis, even those that a negative width cuts off.
    padded = nn.pad(x, [(max(before, 0), max(after, 0)) for before, after in sides], mode=mode)
    return nn.pad(padded, [(min(before, 0), min(after, 0)) for before, after in sides])


lowering("constant_pad_nd")(functools.partial(_pad, "constant"))
lowering(*(f"reflection_pad{rank}d" for rank in (1, 2, 3)))(functools.partial(_pad, "reflect"))
lowering(*(f"replication_pad{rank}d" for rank in (1, 2, 3)))(functools.partial(_pad, "edge"))


@lowering("tril")
def lower_triangle(call: Call, x: Tensor, diagonal: int) -> Tensor:
    zero = cast(0, x.dtype)
    return stage(x.shape, lambda at: if_then_else(at[-1] - at[-2] <= diagonal, x[at], zero), "tril")


@lowering("triu")
def upper_triangle(call: Call, x: Tensor, diagonal: int) -> Tensor:
    zero = cast(0, x.dtype)
    return stage(x.shape, lambda at: if_then_else(at[-1] - at[-2] >= diagonal, x[at], zero), "triu")


def positions_in(
    call: Call, indices: Tensor, extent: int, from_end: bool = False
) -> Callable[[Indices], Operand]:
    return positions(call.builder, call.assertions, indices, extent, from_end=from_end)


@lowering("embedding")
def embedding(call: Call, table: Tensor, indices: Tensor, *only_for_gradients: object) -> Tensor:
    row = positions_in(call, indices, table.shape[0])
    return stage(call.shape, lambda at: table[row(at[:-1]), at[-1]], "embedding")


@lowering("index_select")
def index_select(call: Call, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    if not x.shape:
        return gather(call, x, dim, indices)
    axis = axis_of(x, dim)
    position = positions_in(call, with_an_axis(indices), x.shape[axis])
    return stage(call.shape, lambda at: x[replaced(at, axis, position((at[axis],)))], "index_select")


@lowering("gather")
def gather(call: Call, x: Tensor, dim: int, indices: Tensor, *, sparse_grad: bool = False) -> Tensor:
    axis, source, indices = axis_of(x, dim), with_an_axis(x), with_an_axis(indices)
    position = positions_in(call, indices, source.shape[axis])
    gathered = stage(indices.shape, lambda at: source[replaced(at, axis, position(at))], "gather")
    return nn.reshape(gathered, call.shape)


def is_mask(indices: Tensor) -> bool:
    return indices.dtype in (DType.BOOL, DType.UINT8)


class AdvancedIndex:
    """The axes of x that tensors index, and where the axes that those broadcast to stand in the selection."""

    def __init__(self, indices: Sequence[Tensor | None]) -> None:
        self.tensors = {axis: each for axis, each in enumerate(indices) if each is not None}
        if any(map(is_mask, self.tensors.values())):
            refuse("a mask as an index is not supported: the number of elements depends on its values.")
        self.shape = broadcast_shape("the indices", *(each.shape for each in self.tensors.values()))
        are_neighbours = max(self.tensors) - min(self.tensors) < len(self.tensors)
        self.start = min(self.tensors) if are_neighbours else 0


@lowering("_unsafe_index.Tensor", "index.Tensor")
def index(call: Call, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    advanced = AdvancedIndex(indices)
    first, stop = advanced.start, advanced.start + len(advanced.shape)
    found = {axis: positions_in(call, each, x.shape[axis], True) for axis, each in advanced.tensors.items()}

    def element(at: Indices) -> Expression:
        others = iter((*at[:first], *at[stop:]))

        def position(axis: int) -> Operand:
            shape = advanced.tensors[axis].shape
            own = zip(at[stop - len(shape) : stop], shape, strict=True)
            return found[axis](tuple(i * 0 if extent == 1 else i for i, extent in own))

        return x[tuple(position(axis) if axis in found else next(others) for axis in range(len(x.shape)))]

    return stage(call.shape, element, "index")
