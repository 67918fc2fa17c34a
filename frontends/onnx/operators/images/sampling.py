"""Sampling an image at coordinates that depend on data."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Unpack

from .....compiler import nn
from .....compiler.language import reductions
from .....compiler.language.expression import Expression, Operand
from .....compiler.language.functions import (
    cast,
    ceil,
    clip,
    floor,
    if_then_else,
    logical_and,
    maximum,
    nearbyint,
)
from .....compiler.language.tensor import Tensor
from .....compiler.nn.precision import widened
from .....compiler.nn.resizing import cubic_weight
from .....compiler.nn.stages import Indices, stage
from .....runtime.dtypes import DType
from ...registry import NodeContext, lowering, refuse
from ..common import chosen
from ..indexing import positions
from ..windows import WindowAttributes, window_of

#: The whole positions around a coordinate, each with its weight.
Taps = list[tuple[Expression, Operand]]


def linear_taps(at: Expression) -> Taps:
    below = floor(at)
    return [(below, 1 - (at - below)), (below + 1, at - below)]


def cubic_taps(at: Expression, coefficient: float = -0.75) -> Taps:
    places = [floor(at) + shift for shift in range(-1, 3)]
    return [(place, cubic_weight(abs(at - place), coefficient)) for place in places]


_TAPS: dict[str, Callable[[Expression], Taps]] = {
    "linear": linear_taps,
    "bilinear": linear_taps,
    "cubic": cubic_taps,
    "bicubic": cubic_taps,
    "nearest": lambda at: [(nearbyint(at), 1)],
}


def _corners(
    x: Tensor, image: Sequence[Operand], taps: Sequence[Taps], repeats_edge: bool
) -> list[Expression]:
    """The weighted pixels of one image of x, for each combination of taps. Outside, they may be 0."""
    terms = []
    for corner in itertools.product(*taps):
        places, weights = zip(*corner, strict=True)
        inside = logical_and(*((at >= 0) & (at < n) for at, n in zip(places, x.shape[2:], strict=True)))
        # A load clamps an index that depends on data.
        pixel = widened(x[*image, *(cast(at, DType.INT32) for at in places)])
        term = functools.reduce(operator.mul, weights, pixel)
        terms.append(term if repeats_edge else if_then_else(inside, term, 0))
    return terms


def total_of(terms: Sequence[Expression]) -> Expression:
    return functools.reduce(operator.add, terms)


def _reflected(at: Expression, low: float, high: float) -> Expression:
    period = 2 * (high - low)
    return high - abs(at - low - floor((at - low) / period) * period - period / 2) if period else at


@lowering("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: bool = False, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    taps_around, extents = chosen("mode", mode, _TAPS), x.shape[2:]
    repeats_edge = chosen("padding_mode", padding_mode, {"zeros": False, "border": True, "reflection": True})
    if (len(grid.shape), grid.shape[0], grid.shape[-1]) != (len(x.shape), x.shape[0], len(extents)):
        refuse(f"a grid of shape {grid.shape} does not fit the shape {x.shape}.")

    def taps(index: Indices, axis: int) -> Taps:
        # The grid lists the last axis first, and runs from -1 to 1.
        unit, extent = (widened(grid[index[0], *index[2:], len(extents) - 1 - axis]) + 1) / 2, extents[axis]
        at, margin = (unit * (extent - 1), 0) if align_corners else (unit * extent - 0.5, 0.5)
        if padding_mode == "reflection":
            return [(_reflected(place, -margin, extent - 1 + margin), w) for place, w in taps_around(at)]
        # Beyond this every tap is at the edge, and an infinite coordinate would have no weights.
        return taps_around(clip(at, -1, extent) if repeats_edge else at)

    def element(index: Indices) -> Expression:
        around = [taps(index, axis) for axis in range(len(extents))]
        return cast(total_of(_corners(x, index[:2], around, repeats_edge)), x.dtype)

    return stage((*x.shape[:2], *grid.shape[1:-1]), element, "grid_sample")


@lowering("DeformConv")
def deformable_conv(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **window: Unpack[WindowAttributes],
) -> Tensor:
    """The samples under each tap become channels, and a pointwise convolution sums them."""
    given, (batch, channels), sizes = window_of(x, weight, **window), x.shape[:2], offset.shape[2:]
    rank = len(sizes)
    shifts = nn.reshape(offset, (batch, offset_group, *given.kernel, rank, *sizes))
    factors = mask and nn.reshape(mask, (batch, offset_group, *given.kernel, *sizes))

    def sample(index: Indices) -> Expression:
        tap, step = index[2 : 2 + rank], index[2 + rank :]
        which, around = (index[0], index[1] // (channels // offset_group), *tap), []
        for axis in range(rank):
            at = step[axis] * given.strides[axis] + tap[axis] * given.dilations[axis] - given.sides[axis][0]
            around.append(linear_taps(at + widened(shifts[*which, axis, *step])))
        value = total_of(_corners(x, index[:2], around, repeats_edge=False))
        return cast(value * factors[*which, *step] if factors else value, x.dtype)

    samples = nn.flatten(
        stage((batch, channels, *given.kernel, *sizes), sample, "samples"), start=1, end=1 + rank
    )
    return nn.conv(samples, nn.reshape(weight, (weight.shape[0], -1, *[1] * rank)), bias, groups=group)


@lowering("RoiAlign")
def roi_align(
    node: NodeContext,
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    """With no sampling ratio, a bin has a sample for each pixel, so the sum runs over the most possible."""
    style = coordinate_transformation_mode or ("half_pixel" if node.opset >= 16 else "output_half_pixel")
    shift = chosen("coordinate_transformation_mode", style, {"half_pixel": 0.5, "output_half_pixel": 0})
    is_mean, bins = chosen("mode", mode, {"avg": True, "max": False}), (output_height, output_width)
    image, extents = positions(node, batch_indices, x.shape[0]), x.shape[2:]
    most = [sampling_ratio or math.ceil(extent / n) + 1 for extent, n in zip(extents, bins, strict=True)]

    def geometry(roi: Expression, axis: int) -> tuple[Expression, Expression, Operand]:
        """The start of a region, the length of its bins, and the number of samples in each."""
        start, stop = (widened(rois[roi, corner + 1 - axis]) * spatial_scale - shift for corner in (0, 2))
        length = (stop - start if shift else maximum(stop - start, 1)) / bins[axis]
        return start, length, sampling_ratio or maximum(ceil(length), 0)

    def fits(index: Indices) -> Expression:
        return logical_and(*(geometry(index[0], axis)[2] <= n for axis, n in enumerate(most)))

    if not sampling_ratio:
        fault = "a region is larger than the image, which needs a sampling_ratio."
        node.assertions[nn.all(stage(rois.shape[:1], fits, "fits"))] = fault
    samples = tuple(map(reductions.reduce_axis, most))

    def element(index: Indices) -> Expression:
        around, inside, exists, counts = [], [], [], []
        for axis, sample in enumerate(samples):
            start, length, count = geometry(index[0], axis)
            at = start + (index[2 + axis] + (sample + 0.5) / count) * length
            around.append(linear_taps(clip(at, 0, extents[axis] - 1)))
            inside.append((at >= -1) & (at <= extents[axis]))
            exists.append(sample < count)
            counts.append(maximum(count, 1))
        corners = _corners(x, (image(index[:1]), index[1]), around, repeats_edge=True)
        if is_mean:
            total = reductions.sum(if_then_else(logical_and(*inside, *exists), total_of(corners), 0), samples)
            return cast(total / (counts[0] * counts[1]), x.dtype)
        # The standard's own tests take the greatest weighted corner, and not the interpolated value.
        value = if_then_else(logical_and(*inside), functools.reduce(maximum, corners), 0)
        peak = reductions.max(if_then_else(logical_and(*exists), value, -math.inf), samples)
        return cast(if_then_else(peak == -math.inf, 0, peak), x.dtype)

    return stage((rois.shape[0], x.shape[1], *bins), element, "roi_align")
