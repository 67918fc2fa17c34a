"""Scatters and histograms.

Updates are taken in row-major order, so of several assignments to one element the last wins. A negative index
counts from the end, and an update whose index still lies outside is dropped.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ....runtime.dtypes import DType
from ...language.expression import Expression, Operand
from ...language.functions import cast, if_then_else, minimum
from ...language.ordered import functions
from ...language.ordered.nodes import COMBINATIONS
from ...language.reductions import reduce_axis
from ...language.sizes import extent_form
from ...language.tensor import Tensor
from .. import arguments
from ..arguments import operator
from ..indexing import from_start
from ..precision import widened
from ..stages import Indices, numbered, replaced, stage
from ..summation import rounded_once

#: Given the stage's index and the reduction axes: an update's index in `updates`, and where it goes.
_Route = Callable[[Indices, Indices], tuple[Sequence[Operand], Sequence[Operand]]]


@operator
def scatter(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    combine: str | None = None,
    name: str = "scatter",
) -> Tensor:
    """The inverse of `gather`: x, with the slices at `indices` along `axis` updated.

    An update is assigned, or else combined with the element by sum, prod, min or max.
    """
    axis = arguments.axis_number("axis", axis, len(x.shape))
    _check_updates(updates, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))

    def route(index: Indices, over: Indices) -> tuple[Sequence[Operand], Sequence[Operand]]:
        place = replaced(index, axis, from_start(indices[over], x.shape[axis]))
        return (*index[:axis], *over, *index[axis + 1 :]), place

    return _scattered(x, updates, indices.shape, route, combine, name)


@operator
def scatter_elements(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    combine: str | None = None,
    name: str = "scatter_elements",
) -> Tensor:
    """The inverse of `gather_elements`, as torch.scatter: each update keeps its index, except on `axis`."""
    axis, rank = arguments.axis_number("axis", axis, len(x.shape)), len(x.shape)
    if len(indices.shape) != rank or len(updates.shape) != rank:
        arguments.refuse("indices and updates must have the rank of x.")
    for number, extent in enumerate(indices.shape):
        room = [updates.shape[number], *[x.shape[number]] * (number != axis)]
        if any(extent_form(each - extent).high < 0 for each in room):
            arguments.refuse(f"indices must be no larger than updates, nor than x on any axis but {axis}.")
    # Where the indices span an axis of x, the stage's own index serves, and its loop is free to reorder.
    walked = [each for each in range(rank) if each == axis or indices.shape[each] != x.shape[each]]

    def route(index: Indices, over: Indices) -> tuple[Sequence[Operand], Sequence[Operand]]:
        source = tuple((dict(enumerate(index)) | dict(zip(walked, over, strict=True))).values())
        return source, replaced(source, axis, from_start(indices[source], x.shape[axis]))

    return _scattered(x, updates, [indices.shape[each] for each in walked], route, combine, name)


@operator
def scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, *, combine: str | None = None, name: str = "scatter_nd"
) -> Tensor:
    """x, with a slice updated for each row of `indices`, which indexes the leading axes of x."""
    arguments.least_rank(1, indices=indices)
    depth = arguments.integer("the last extent of indices", indices.shape[-1], 1, len(x.shape))
    _check_updates(updates, (*indices.shape[:-1], *x.shape[depth:]))

    def route(index: Indices, over: Indices) -> tuple[Sequence[Operand], Sequence[Operand]]:
        leading = (from_start(indices[*over, each], x.shape[each]) for each in range(depth))
        return (*over, *index[depth:]), (*leading, *index[depth:])

    return _scattered(x, updates, indices.shape[:-1], route, combine, name)


@operator
def bincount(
    indices: Tensor, length: int, *, weights: Tensor | None = None, name: str = "bincount"
) -> Tensor:
    """How often each integer from 0 to `length - 1` occurs, as int64; or the sum of its `weights`."""
    if not indices.dtype.is_integer:
        arguments.refuse(f"indices must have an integer dtype, but is {indices.dtype}.")
    return _counted(indices, arguments.integer("length", length), lambda value: value, weights, name)


@operator
def histogram(
    x: Tensor, bins: int, *, low: float, high: float, weights: Tensor | None = None, name: str = "histogram"
) -> Tensor:
    """As `bincount`, in equal bins from `low` to `high`. The last includes `high`, and NaN is in none."""
    bins, low, high = (
        arguments.integer("bins", bins),
        arguments.finite("low", low),
        arguments.finite("high", high),
    )
    if low >= high:
        arguments.refuse(f"low must be less than high, but they are {low} and {high}.")
    if math.isinf((high - low) * bins):
        arguments.refuse(f"the range from {low} to {high} is too wide for {bins} bins in float64.")
    is_narrow = x.dtype.is_float and _has_float32_bins(bins, low, high)

    def bin_of(element: Expression) -> Expression:
        value = widened(element) if is_narrow else cast(element, DType.FLOAT64)
        position = cast(minimum((value - low) * bins / (high - low), bins), DType.INT32)
        return if_then_else((value >= low) & (value <= high), minimum(position, bins - 1), -1)

    return _counted(x, bins, bin_of, weights, name)


def _has_float32_bins(bins: int, low: float, high: float) -> bool:
    """Whether float32 finds a bin without overflow or underflow, and to within a small part of its width."""
    single, width, farthest = np.finfo(np.float32), (high - low) / bins, max(abs(low), abs(high))
    finest = max(farthest * float(single.eps), float(single.tiny))
    return 256 * finest <= width and 4 * farthest * bins < float(single.max)


def _counted(
    x: Tensor, length: int, bin_of: Callable[[Expression], Expression], weights: Tensor | None, name: str
) -> Tensor:
    if weights is not None and weights.shape != x.shape:
        arguments.refuse(f"weights must have shape {x.shape}, but has {weights.shape}.")

    def element(index: Indices) -> Expression:
        over, axes = _update_axes(x.shape)
        term = cast(1, DType.INT64) if weights is None else widened(weights[over])
        return functions.scatter(term, axes, at=bin_of(x[over]), init=0, combine="sum")

    dtype = DType.INT64 if weights is None else weights.dtype
    return rounded_once(lambda name: stage((length,), element, name, ["bin"]), dtype, name)


def _scattered(
    x: Tensor, updates: Tensor, extents: Sequence[int], route: _Route, combine: str | None, name: str
) -> Tensor:
    kind = None if combine is None else arguments.choice("combine", combine, COMBINATIONS)
    if x.dtype is DType.BOOL and kind:
        kind = {"sum": "max", "prod": "min"}.get(kind, kind)
    widens = x.dtype.is_float and kind in ("sum", "prod")

    def element(index: Indices) -> Expression:
        over, axes = _update_axes(extents)
        source, place = route(index, over)
        term, init = cast(updates[tuple(source)], x.dtype), x[index]
        if widens:
            term, init = widened(term), widened(init)
        return functions.scatter(term, axes, at=place, init=init, combine=kind)

    def define(name: str) -> Tensor:
        return stage(x.shape, element, name)

    return rounded_once(define, x.dtype, name) if widens else define(name)


def _update_axes(extents: Sequence[int]) -> tuple[Indices, Indices]:
    """An index for each extent, and the axes to reduce over: the same, or one of extent 1 for none."""
    over = tuple(map(reduce_axis, extents, numbered("u", len(extents))))
    return over, over or (reduce_axis(1, "u"),)


def _check_updates(updates: Tensor, shape: Sequence[int]) -> None:
    if updates.shape != shape:
        arguments.refuse(f"updates must have shape {shape}, but has {updates.shape}.")
