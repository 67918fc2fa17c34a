"""Operators that keep the elements where a condition holds. Only their number decides a shape."""

import math

import numpy as np

from .....compiler import nn
from .....compiler.language.tensor import Tensor
from .....compiler.nn.stages import resized, stage
from .....runtime.dtypes import DType
from .....runtime.module.arguments import Array
from ...registry import NodeContext, lowering, refuse
from ..common import axis_of


def _positions_of_true(node: NodeContext, flags: Tensor) -> Tensor | None:
    """In a vector, in order. Each true element goes to the place that counts those before it."""
    ones = nn.cast(flags, DType.INT32)
    if not (count := node.needed(nn.sum(ones), "the number of elements that it keeps").item()):
        return None
    # A scatter drops what falls outside.
    places = nn.where(flags, nn.cumsum(ones, exclusive=True), count)
    own = stage(flags.shape, lambda at: at[0], "own_position")
    return nn.scatter(stage((count,), lambda _: 0, "unset"), places, own, name="positions")


@lowering("NonZero", takes_empty=True)
def non_zero(node: NodeContext, x: Tensor) -> Tensor | Array:
    if (known := node.known(x)) is not None:
        return np.argwhere(known).T.astype(np.int64)
    found = _positions_of_true(node, nn.reshape(nn.elementwise(lambda x: x != 0, x, name="is_set"), (-1,)))
    if found is None or not x.shape:
        return np.empty((len(x.shape), 0 if found is None else 1), np.int64)

    def coordinates(axis: int) -> Tensor:
        stride = math.prod(x.shape[axis + 1 :])
        return stage((1, *found.shape), lambda at: found[at[1]] // stride % x.shape[axis], "coordinates")

    return nn.cast(nn.concat([coordinates(axis) for axis in range(len(x.shape))]), DType.INT64)


@lowering("Compress")
def compress(node: NodeContext, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor | Array:
    x, axis = (nn.reshape(x, (-1,)), 0) if axis is None else (x, axis_of(x, axis))
    if len(condition.shape) != 1 or condition.shape[0] > x.shape[axis]:
        refuse(f"a condition of shape {condition.shape} does not fit an axis of extent {x.shape[axis]}.")
    if (found := _positions_of_true(node, condition)) is None:
        return np.empty(resized(x.shape, axis, 0), x.dtype.numpy)
    return nn.gather(x, found, axis=axis, name="compress")
