"""Operators that give a tensor with some elements replaced. PyTorch turns each write into one of these."""

import math
from collections.abc import Sequence

from ....compiler import nn
from ....compiler.language.expression import Expression, Operand
from ....compiler.language.functions import cast, if_then_else, infinity, logical_and, maximum
from ....compiler.language.tensor import Tensor
from ....compiler.nn.stages import Indices, Shape, replaced, stage
from ....runtime.dtypes import DType
from ...onnx.builder import size_of
from ..registry import Call, lowering
from .common import Value, axis_of, require, with_an_axis
from .indexing import AdvancedIndex, is_mask, positions_in
from .views import addressed, first_position

_COMBINATIONS = {"add": "sum", "amax": "max", "amin": "min", "mean": "sum", "multiply": "prod"}


@lowering("slice_scatter", takes_empty=True)
def slice_scatter(
    call: Call, x: Tensor, source: Tensor, dim: int, start: int | None, end: int | None, step: int
) -> Tensor:
    if not size_of(source):
        return x
    axis, first = axis_of(x, dim), first_position(call, start, x.shape[dim])

    def element(at: Indices) -> Expression:
        offset = at[axis] - first
        inside = logical_and(offset >= 0, offset // step < source.shape[axis], offset % step < 1)
        return if_then_else(inside, cast(source[replaced(at, axis, offset // step)], x.dtype), x[at])

    return stage(x.shape, element, "slice_scatter")


@lowering("select_scatter")
def select_scatter(call: Call, x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    return slice_scatter(call, x, nn.unsqueeze(source, axis_of(x, dim)), dim, index, None, 1)


@lowering("diagonal_scatter", takes_empty=True)
def diagonal_scatter(call: Call, x: Tensor, source: Tensor, offset: int, first: int, second: int) -> Tensor:
    if not size_of(source):
        return x
    first, second = axis_of(x, first), axis_of(x, second)

    def element(at: Indices) -> Expression:
        others = (i for axis, i in enumerate(at) if axis not in (first, second))
        written = source[*others, at[first if offset >= 0 else second]]
        return if_then_else(at[second] - at[first] == offset, cast(written, x.dtype), x[at])

    return stage(x.shape, element, "diagonal_scatter")


@lowering("as_strided_scatter")
def as_strided_scatter(
    call: Call, x: Tensor, source: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None
) -> Tensor:
    order, place = addressed(call, x, shape, strides, offset)
    stored = nn.transpose(x, order)
    memory = nn.scatter(nn.reshape(stored, (-1,)), stage(shape, place, "places"), source)
    return nn.transpose(nn.reshape(memory, stored.shape), [order.index(axis) for axis in range(len(order))])


def _filled(shape: Shape, value: Operand, dtype: DType) -> Tensor:
    return stage(shape, lambda _: cast(value, dtype), "full")


@lowering("scatter.reduce", "scatter.src", "scatter.value", "scatter.value_reduce", takes_empty=True)
def scatter(
    call: Call, x: Tensor, dim: int, indices: Tensor, source: Value, *, reduce: str | None = None
) -> Tensor:
    if not size_of(indices):
        return x
    x, indices = with_an_axis(x), with_an_axis(indices)
    places = stage(indices.shape, positions_in(call, indices, x.shape[dim]), "places")
    updates = with_an_axis(source) if isinstance(source, Tensor) else _filled(indices.shape, source, x.dtype)
    combine = reduce and _COMBINATIONS.get(reduce, reduce)
    return nn.reshape(nn.scatter_elements(x, places, updates, axis=dim, combine=combine), call.shape)


@lowering("scatter_add", takes_empty=True)
def scatter_add(call: Call, x: Tensor, dim: int, indices: Tensor, source: Tensor) -> Tensor:
    return scatter(call, x, dim, indices, source, reduce="sum")


@lowering("scatter_reduce.two", takes_empty=True)
def scatter_reduce(
    call: Call, x: Tensor, dim: int, indices: Tensor, source: Tensor, reduce: str, *, include_self: bool
) -> Tensor:
    lowest, highest = (-infinity(x.dtype), infinity(x.dtype)) if x.dtype.is_float else x.dtype.limits
    neutral: dict[str, Operand] = {"amax": lowest, "amin": highest, "prod": 1}
    start = x if include_self else scatter(call, x, dim, indices, neutral.get(reduce, 0))
    combined = scatter(call, start, dim, indices, source, reduce=reduce)
    if reduce != "mean":
        return combined

    def mean(total: Expression, count: Expression) -> Expression:
        divisor = cast(maximum(count, 1), x.dtype)
        return total / divisor if x.dtype.is_float else total // divisor

    counts = scatter(call, _filled(x.shape, include_self, DType.INT32), dim, indices, 1, reduce="sum")
    return nn.elementwise(mean, combined, counts, name="mean")


def _broadcast(values: Tensor, shape: Shape) -> Tensor:
    """An assignment also drops leading axes of extent 1."""
    return nn.broadcast_to(nn.reshape(values, values.shape[max(len(values.shape) - len(shape), 0) :]), shape)


@lowering("_unsafe_index_put", "index_put", takes_empty=True)
def index_put(
    call: Call, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    given = [(axis, each) for axis, each in enumerate(indices) if each is not None]
    if not all(size_of(each) for _, each in given):
        return x
    axis, mask = given[0]
    trailing = len(x.shape) - axis - len(mask.shape)
    outer = max(len(values.shape) - trailing, 0)
    # How many places a mask chooses does not matter if all get the same values.
    if len(given) == 1 and is_mask(mask) and all(extent == 1 for extent in values.shape[:outer]):
        chosen = nn.cast(nn.reshape(mask, (*mask.shape, *[1] * trailing)), DType.BOOL)
        value = nn.cast(nn.reshape(values, values.shape[outer:]), x.dtype)
        total = nn.maximum if x.dtype is DType.BOOL else nn.add
        return nn.where(chosen, total(x, value) if accumulate else value, x, name="index_put")
    advanced = AdvancedIndex(indices)
    others = [axis for axis in range(len(x.shape)) if axis not in advanced.tensors]
    first, rank, kept = advanced.start, len(advanced.shape), tuple(x.shape[axis] for axis in others)
    # With the indexed axes in front, in both x and the values, this is scatter_nd.
    updates = _broadcast(values, (*kept[:first], *advanced.shape, *kept[first:]))
    moved = range(first, first + rank)
    updates = nn.transpose(updates, [*moved, *(n for n in range(len(updates.shape)) if n not in moved)])
    columns = [
        nn.cast(stage(each.shape, positions_in(call, each, x.shape[axis], True), "places"), DType.INT64)
        for axis, each in advanced.tensors.items()
    ]
    rows = nn.concat([nn.unsqueeze(nn.broadcast_to(each, advanced.shape), -1) for each in columns], axis=-1)
    order = [*advanced.tensors, *others]
    result = nn.scatter_nd(nn.transpose(x, order), rows, updates, combine="sum" if accumulate else None)
    return nn.transpose(result, [order.index(axis) for axis in range(len(order))])


@lowering("masked_scatter")
def masked_scatter(call: Call, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    chosen, values = (
        nn.flatten(with_an_axis(nn.broadcast_to(mask, x.shape))),
        nn.flatten(with_an_axis(source)),
    )
    counts = nn.cumsum(nn.cast(chosen, DType.INT32))
    suffices = stage((), lambda _: counts[counts.shape[0] - 1] <= values.shape[0], "suffices")
    require(call, suffices, "the mask chooses more elements than the source has.")
    taken = stage(counts.shape, lambda at: values[counts[at] - 1], "taken")
    return nn.where(mask, nn.reshape(taken, x.shape), x, name="masked_scatter")


@lowering("_embedding_bag", "_embedding_bag_forward_only", first_result_only=True)
def embedding_bag(
    call: Call,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scales_gradients: bool,
    mode: int,
    is_sparse: bool,
    weights: Tensor | None,
    has_last_offset: bool,
    padding: int,
) -> Tensor:
    """The modes are sum, mean and max. An empty bag gives zeros."""
    (length,), row, bags = indices.shape, positions_in(call, indices, table.shape[0]), call.shape[0]

    def is_in_order(at: Indices) -> Expression:
        follows = if_then_else(at[0] > 0, offsets[at[0] - 1] <= offsets[at], offsets[at] == 0)
        return follows & if_then_else(at[0] < bags, offsets[at] <= length, offsets[at] == length)

    def element(at: Indices) -> Expression:
        return table[row(at[:1]), at[1]] * (1 if weights is None else weights[at[0]])

    require(call, stage(offsets.shape, is_in_order, "in_order"), "its offsets do not divide its indices.")
    begun = nn.cumsum(nn.bincount(offsets, length))
    # An update outside the result is dropped.
    bag = nn.elementwise(
        lambda i, begun: if_then_else(i == padding, bags, begun - 1), indices, begun, name="bag"
    )
    rows, start = (
        stage((length, table.shape[1]), element, "rows"),
        _filled(call.shape, -math.inf if mode == 2 else 0, call.dtype),
    )
    combined = nn.scatter(start, bag, rows, combine="max" if mode == 2 else "sum")
    if mode == 0:
        return combined

    def finished(value: Expression, count: Expression) -> Expression:
        return if_then_else(count > 0, value / cast(count, call.dtype) if mode == 1 else value, 0)

    return nn.elementwise(finished, combined, nn.unsqueeze(nn.bincount(bag, bags), 1), name="embedding_bag")
