"""Operators that choose among several loads, or work out where to load from."""

import operator
from collections.abc import Callable

import numpy as np

from ....compiler import nn
from ....compiler.language.expression import Expression, Operand
from ....compiler.language.functions import cast, if_then_else
from ....compiler.language.sizes import is_sized
from ....compiler.language.tensor import Tensor
from ....compiler.nn.stages import Indices, replaced, resized, stage
from ....runtime.dtypes import DType
from ....runtime.module.arguments import Array
from ..builder import size_of
from ..registry import NodeContext, lowering, refuse
from .common import axis_of, filled


@lowering("Concat", takes_empty=True)
def concat(*tensors: Tensor, axis: int) -> Tensor:
    return nn.concat([each for each in tensors if size_of(each)], axis=axis)


@lowering("Pad")
def pad(
    x: Tensor,
    pads: list[int],
    value: Tensor | float = 0,
    axes: list[int] | None = None,
    *,
    mode: str = "constant",
) -> Tensor | Array:
    axes = list(range(len(x.shape))) if axes is None else [axis_of(x, axis) for axis in axes]
    sides = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    widths = [sides.get(axis, (0, 0)) for axis in range(len(x.shape))]
    if 0 in (shape := [extent + sum(both) for extent, both in zip(x.shape, widths, strict=True)]):
        return filled(x, shape)
    return nn.pad(x, widths, mode=mode, value=nn.reshape(value, ()) if isinstance(value, Tensor) else value)


@lowering("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: bool = True) -> Tensor:
    shift = 0 if k is None else nn.reshape(k, ())[()]
    keeps = operator.ge if upper else operator.le
    return stage(
        x.shape, lambda at: if_then_else(keeps(at[-1] - at[-2], shift), x[at], cast(0, x.dtype)), "trilu"
    )


@lowering("OneHot")
def one_hot(indices: Tensor, depth: float, values: Tensor, *, axis: int = -1) -> Tensor:
    spread, count = nn.unsqueeze(nn.cast(indices, DType.INT64), axis), int(depth)
    axis = axis_of(spread, axis)

    def element(index: Indices) -> Expression:
        hot = spread[replaced(index, axis, 0)]
        return if_then_else((hot == index[axis]) | (hot == index[axis] - count), values[1], values[0])

    return stage(resized(spread.shape, axis, count), element, "one_hot")


def _from_start(indices: Array, extent: int | Array) -> Array:
    """Constant indices, with the negative ones counted from the end."""
    if indices.dtype.kind != "i":
        refuse(f"its indices must be signed integers, but are {indices.dtype}.")
    if (outside := (indices < -extent) | (indices >= extent)).any():
        refuse(f"its index {indices[outside][0]} is out of range for the extent {extent}.")
    return np.where(indices < 0, indices.astype(np.int64) + extent, indices)


def check_range(node: NodeContext, numbers: Tensor, low: int, high: int, what: str = "an index") -> None:
    """Check constants now, and other numbers in each call."""
    if not numbers.dtype.is_signed:
        refuse(f"{what} must be a signed integer, but is {numbers.dtype}.")
    fault = f"{what} is out of range: it must be from {low} to {high}."
    if (known := node.known(numbers)) is None or is_sized(low, high):
        inside = nn.elementwise(lambda i: (i >= low) & (i <= high), numbers, name="in_range")
        node.assertions[nn.all(inside, name="all_in_range")] = fault
    elif known.min() < low or known.max() > high:
        refuse(fault)


def positions(node: NodeContext, indices: Tensor, extent: int) -> Callable[[Indices], Operand]:
    """How to read `indices` as positions on an axis. Evenly spaced ones need no load, and so make a view."""
    known = node.known(indices)
    if known is not None and is_sized(extent) and known.size == 1:
        return lambda _: int(known.item()) + (extent if known.item() < 0 else 0)
    if known is None or is_sized(extent):
        check_range(node, indices, -extent, extent - 1)
        return lambda at: if_then_else(indices[at] < 0, indices[at] + extent, indices[at])
    table = _from_start(known, extent)
    first = int(table.flat[0])
    steps = [int(np.take(table, min(1, n - 1), axis).flat[0]) - first for axis, n in enumerate(table.shape)]
    if np.array_equal(table, first + sum(map(operator.mul, np.indices(table.shape, sparse=True), steps))):
        return lambda at: sum(map(operator.mul, at, steps), first)
    return node.constant(table, DType.INT32).__getitem__


@lowering("Gather")
def gather(node: NodeContext, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(x, axis)
    after, position = axis + len(indices.shape), positions(node, indices, x.shape[axis])
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return stage(shape, lambda at: x[*at[:axis], position(at[axis:after]), *at[after:]], "gather")


@lowering("GatherElements")
def gather_elements(node: NodeContext, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(x, axis)
    position = positions(node, indices, x.shape[axis])
    return stage(indices.shape, lambda at: x[replaced(at, axis, position(at))], "gather_elements")


@lowering("GatherND")
def gather_nd(node: NodeContext, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    *outer, depth = indices.shape
    if not 0 <= batch_dims <= min(len(outer), len(x.shape) - depth):
        refuse(f"indices of shape {indices.shape} and batch_dims={batch_dims} do not fit {x.shape}.")
    columns = [nn.squeeze(column, -1) for column in nn.split(indices, depth, axis=-1)]
    readers = [positions(node, *each) for each in zip(columns, x.shape[batch_dims:], strict=False)]

    def element(at: Indices) -> Expression:
        return x[*at[:batch_dims], *(position(at[: len(outer)]) for position in readers), *at[len(outer) :]]

    return stage((*outer, *x.shape[batch_dims + depth :]), element, "gather_nd")


@lowering("ReverseSequence")
def reverse_sequence(
    node: NodeContext, x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    batch, time = axis_of(x, batch_axis), axis_of(x, time_axis)
    check_range(node, lengths, 0, x.shape[time], "a length")

    def element(at: Indices) -> Expression:
        length = lengths[at[batch]]
        return x[replaced(at, time, if_then_else(at[time] < length, length - 1 - at[time], at[time]))]

    return stage(x.shape, element, "reverse_sequence")
