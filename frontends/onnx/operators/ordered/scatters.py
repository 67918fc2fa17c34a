"""Scatters. The standard makes an index that is out of range an error, so each call checks them."""

import math
from collections.abc import Callable
from functools import partial

from .....compiler import nn
from .....compiler.language.expression import Expression
from .....compiler.language.functions import cast, if_then_else
from .....compiler.language.tensor import Tensor
from .....compiler.nn.stages import Indices, replaced, resized, stage
from .....runtime.dtypes import DType
from ...builder import size_of
from ...registry import NodeContext, lowering, refuse
from ..common import axis_of, chosen
from ..indexing import check_range

_REDUCTIONS = {"none": None, "add": "sum", "mul": "prod", "max": "max", "min": "min", "mean": "sum"}


def _reduced(
    node: NodeContext, scatter: Callable[..., Tensor], x: Tensor, updates: Tensor, reduction: str
) -> Tensor:
    combine = chosen("reduction", reduction, _REDUCTIONS)
    if reduction != "mean":
        return scatter(x, updates=updates, combine=combine)
    wide = DType.FLOAT64 if x.dtype.is_float else DType.UINT64 if x.dtype is DType.UINT64 else DType.INT64
    totals = scatter(nn.cast(x, wide), updates=updates, combine=combine)
    first, each = (nn.broadcast_to(node.constant(1, wide), tensor.shape) for tensor in (x, updates))
    counts = scatter(first, updates=each, combine=combine)
    return nn.elementwise(
        lambda a, n: cast(a / n if wide.is_float else a // n, x.dtype), totals, counts, name="mean"
    )


@lowering("ScatterElements", "Scatter", takes_empty=True)
def scatter_elements(
    node: NodeContext, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    if not size_of(updates):
        return x
    if indices.shape != updates.shape:
        refuse(f"its indices and updates must have one shape, but have {indices.shape} and {updates.shape}.")
    extent = x.shape[axis_of(x, axis)]
    check_range(node, indices, -extent, extent - 1)
    return _reduced(node, partial(nn.scatter_elements, indices=indices, axis=axis), x, updates, reduction)


@lowering("ScatterND", takes_empty=True)
def scatter_nd(
    node: NodeContext, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    if not size_of(updates):
        return x
    result = _reduced(node, partial(nn.scatter_nd, indices=indices), x, updates, reduction)
    for column, extent in zip(nn.split(indices, indices.shape[-1], axis=-1), x.shape, strict=False):
        check_range(node, column, -extent, extent - 1)
    return result


@lowering("TensorScatter")
def tensor_scatter(
    node: NodeContext,
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    """The update is one run of positions, so each element can tell for itself whether it is replaced."""
    axis, wraps = axis_of(cache, axis), chosen("mode", mode, {"linear": False, "circular": True})
    room, length = cache.shape[axis], update.shape[axis_of(update, axis)]
    if axis == 0 or update.shape != resized(cache.shape, axis, length) or length > room:
        refuse(f"an update of shape {update.shape} does not fit the shape {cache.shape} along axis {axis}.")
    if starts is not None and starts.shape != cache.shape[:1]:
        refuse(f"its write_indices must have shape {cache.shape[:1]}, but have {starts.shape}.")
    if starts is not None and not wraps:
        check_range(node, starts, 0, room - length, "a write index")

    def element(index: Indices) -> Expression:
        offset = index[axis] if starts is None else index[axis] - starts[index[0]]
        offset = offset % room if wraps else offset
        return if_then_else(
            (offset >= 0) & (offset < length), update[replaced(index, axis, offset)], cache[index]
        )

    return stage(cache.shape, element, "tensor_scatter")


@lowering("MaxUnpool")
def max_unpool(
    node: NodeContext,
    x: Tensor,
    indices: Tensor,
    output_shape: list[int] | None = None,
    *,
    kernel_shape: list[int],
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    """The indices count through the whole result, in row-major order."""
    rank = len(kernel_shape)
    strides, pads = strides or [1] * rank, pads or [0] * 2 * rank
    if indices.shape != x.shape or (len(x.shape) - 2, len(strides), len(pads)) != (rank, rank, 2 * rank):
        refuse(f"its indices, kernel_shape, strides or pads do not fit the shape {x.shape}.")
    windows = zip(x.shape[2:], strides, kernel_shape, pads, pads[rank:], strict=False)
    spread = [
        (extent - 1) * stride + size - before - after for extent, stride, size, before, after in windows
    ]
    shape = output_shape or [*x.shape[:2], *spread]
    check_range(node, indices, 0, math.prod(shape) - 1)
    zeros = nn.broadcast_to(node.constant(0, x.dtype), (math.prod(shape),))
    return nn.reshape(nn.scatter(zeros, nn.cast(indices, DType.INT64), x, name="max_unpool"), shape)
