"""Operators that only rearrange elements, by a map of indices that is known at import."""

import itertools
import operator
from collections.abc import Callable, Sequence

from ....compiler import nn
from ....compiler.language.expression import Expression, Operand
from ....compiler.language.linear import Extent
from ....compiler.language.sizes import is_sized
from ....compiler.language.tensor import Tensor
from ....compiler.nn.stages import Indices, Shape, replaced, stage
from ...onnx.builder import size_of
from ..registry import Call, lowering, refuse
from .common import axis_of


@lowering("alias", "clone", "detach", "lift_fresh_copy", "prims.view_of")
def identity(call: Call, x: Tensor) -> Tensor:
    return x


@lowering("_reshape_alias", "_unsafe_view", "view", "view_copy")
@lowering("squeeze", "squeeze.dim", "squeeze.dims", "unsqueeze")
def reshape(call: Call, x: Tensor, *arguments: object) -> Tensor:
    return nn.reshape(x, call.shape)


@lowering("expand")
def expand(call: Call, x: Tensor, shape: object, *, implicit: bool) -> Tensor:
    return nn.broadcast_to(x, call.shape)


@lowering("prims.broadcast_in_dim")
def broadcast_along(call: Call, x: Tensor, shape: object, axes: Sequence[int]) -> Tensor:
    new = [axis for axis in range(len(call.shape)) if axis not in axes]
    return nn.broadcast_to(nn.unsqueeze(x, new), call.shape)


@lowering("permute")
def permute(call: Call, x: Tensor, dims: Sequence[int]) -> Tensor:
    return nn.transpose(x, dims) if x.shape else x


@lowering("t", "transpose.int")
def transpose(call: Call, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    swapped = {axis_of(x, first): axis_of(x, second), axis_of(x, second): axis_of(x, first)}
    return nn.transpose(x, [swapped.get(axis, axis) for axis in range(len(x.shape))])


def first_position(call: Call, start: Extent | None, extent: Extent) -> Extent:
    """Where a slice that is not empty begins."""
    comparer = call.builder.comparer
    if start is None or comparer.at_least(start, 0):
        return 0 if start is None else start
    return comparer.larger(start + extent, 0)


def _piece(x: Tensor, shape: Shape, axis: int, start: int, step: int = 1) -> Tensor:
    if shape == x.shape:
        return x
    return stage(shape, lambda at: x[replaced(at, axis, at[axis] * step + start)], "slice")


@lowering("slice.Tensor")
def slice_(call: Call, x: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    return _piece(x, call.shape, axis_of(x, dim), first_position(call, start, x.shape[dim]), step)


@lowering("select.int")
def select(call: Call, x: Tensor, dim: int, index: int) -> Tensor:
    axis, position = axis_of(x, dim), first_position(call, index, x.shape[dim])
    return stage(call.shape, lambda at: x[*at[:axis], position, *at[axis:]], "select")


@lowering("split.Tensor", "split_with_sizes", "unsafe_split.Tensor", "unsafe_split_with_sizes")
def split(call: Call, x: Tensor, extents: object, dim: int) -> list[Tensor | None]:
    starts = itertools.accumulate((shape[dim] for shape in call.shapes), initial=0)
    return [
        None if 0 in shape else _piece(x, shape, axis_of(x, dim), start)
        for shape, start in zip(call.shapes, starts, strict=False)
    ]


@lowering("unbind.int")
def unbind(call: Call, x: Tensor, dim: int) -> list[Tensor]:
    return [select(call, x, dim, position) for position in range(len(call.shapes))]


@lowering("flip")
def flip(call: Call, x: Tensor, dims: Sequence[int]) -> Tensor:
    return nn.slice(x, step=-1, axis=dims) if x.shape and dims else x


@lowering("roll")
def roll(call: Call, x: Tensor, shifts: Sequence[Extent], dims: Sequence[int]) -> Tensor:
    if not (dims and x.shape):
        return nn.reshape(roll(call, nn.reshape(x, (-1,)), shifts, [0]), x.shape)

    def element(at: Indices) -> Expression:
        index = list(at)
        for shift, dim in zip(shifts, dims, strict=True):
            index[dim] = (index[dim] - shift) % x.shape[dim]
        return x[tuple(index)]

    return stage(x.shape, element, "roll")


@lowering("repeat")
def repeat(call: Call, x: Tensor, times: Sequence[int]) -> Tensor:
    def element(at: Indices) -> Expression:
        new = len(at) - len(x.shape)
        axes = zip(at[new:], x.shape, call.shape[new:], strict=True)
        return x[tuple(i if extent == whole else i % extent for i, extent, whole in axes)]

    return stage(call.shape, element, "repeat")


@lowering("diagonal")
def diagonal(call: Call, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    shifts = {axis_of(x, first): max(-offset, 0), axis_of(x, second): max(offset, 0)}

    def element(at: Indices) -> Expression:
        others = iter(at)
        return x[tuple(at[-1] + shifts[n] if n in shifts else next(others) for n in range(len(x.shape)))]

    return stage(call.shape, element, "diagonal")


@lowering("unfold")
def unfold(call: Call, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not x.shape:
        return nn.reshape(x, call.shape)
    axis = axis_of(x, dim)
    return stage(call.shape, lambda at: x[replaced(at[:-1], axis, at[axis] * step + at[-1])], "unfold")


def addressed(
    call: Call, x: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None
) -> tuple[list[int], Callable[[Indices], Operand]]:
    """The axes of x from the outermost in memory, and the place there of each element of a strided view.

    Such a view has a meaning here only where that memory is exactly x.
    """
    own, first = call.dense_strides(), offset or 0
    last = first + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    if own is None or is_sized(last) or last >= size_of(x):
        refuse("it is supported only within a tensor of fixed size that fills its memory.")
    return sorted(range(len(own)), key=lambda axis: -own[axis]), lambda at: sum(
        map(operator.mul, at, strides), first
    )


@lowering("as_strided")
def as_strided(call: Call, x: Tensor, shape: object, strides: Sequence[int], offset: int | None) -> Tensor:
    order, place = addressed(call, x, call.shape, strides, offset)
    memory = nn.reshape(nn.transpose(x, order), (-1,))
    return stage(call.shape, lambda at: memory[place(at)], "as_strided")
