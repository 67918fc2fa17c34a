"""Resize, and the Upsample that came before it."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from .....compiler import nn
from .....compiler.language.expression import Expression
from .....compiler.language.functions import cast, ceil, floor, if_then_else, logical_and
from .....compiler.language.sizes import is_sized
from .....compiler.language.tensor import Tensor
from .....compiler.nn.precision import widened
from .....compiler.nn.resizing import scaled_extent
from .....compiler.nn.stages import Indices, replaced, resized, stage
from .....runtime.dtypes import DType
from ...builder import size_of
from ...registry import NodeContext, lowering, refuse
from ..common import axis_of, chosen
from .sampling import Taps, cubic_taps, linear_taps, total_of

_ROUNDINGS: dict[str, Callable[[Expression], Expression]] = {
    "round_prefer_floor": lambda at: ceil(at - 0.5),
    "round_prefer_ceil": lambda at: floor(at + 0.5),
    "floor": floor,
    "ceil": ceil,
}


@lowering("Resize", takes_empty=True)
def resize(
    node: NodeContext,
    x: Tensor,
    roi: Tensor | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    antialias: bool = False,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    if not size_of(x):
        refuse("an operand with no elements is not supported here.")
    if node.opset < 11:
        # The second input was the scales.
        return upsample(x, node.needed(roi, "its input scales").tolist() if roi else [], mode=mode)
    axes = list(range(len(x.shape))) if axes is None else [axis_of(x, axis) for axis in axes]
    extents, coordinates = [x.shape[axis] for axis in axes], coordinate_transformation_mode
    if bool(scales) == bool(sizes):
        refuse("it must have either scales or sizes.")
    policies = {"stretch": None, "not_larger": min, "not_smaller": max}
    if sizes and (pick := chosen("keep_aspect_ratio_policy", keep_aspect_ratio_policy, policies)):
        scales = [pick(size / extent for size, extent in zip(sizes, extents, strict=True))] * len(axes)
        sizes = [math.floor(extent * scales[0] + 0.5) for extent in extents]
    if coordinates == "tf_crop_and_resize":
        if roi is None or antialias or exclude_outside:
            refuse(
                "tf_crop_and_resize is supported only with a roi, and without antialias and exclude_outside."
            )
        rounded = chosen("nearest_mode", nearest_mode, _ROUNDINGS)
        filters: dict[str, Callable[[Expression], Taps]] = {
            "nearest": lambda at: [(rounded(at), 1)],
            "linear": linear_taps,
            "cubic": functools.partial(cubic_taps, coefficient=cubic_coeff_a),
        }
        new = sizes or _scaled(extents, scales or [])
        return _cropped(x, axes, new, roi, chosen("mode", mode, filters), extrapolation_value)
    if (coordinates, mode, nearest_mode) == ("tf_half_pixel_for_nn", "nearest", "floor"):
        coordinates, nearest_mode = "half_pixel", "round_prefer_ceil"
    return nn.resize(
        x,
        sizes or _scaled(extents, scales or []),
        scale=scales or None,
        axis=axes,
        mode=mode,
        coordinates=coordinates,
        rounding=nearest_mode,
        cubic_coefficient=cubic_coeff_a,
        antialias=antialias,
        exclude_outside=exclude_outside,
    )


@lowering("Upsample")
def upsample(x: Tensor, scales: list[float], *, mode: str = "nearest") -> Tensor:
    sizes = _scaled(x.shape, scales)
    # These opsets leave the rounding open. As in onnxruntime, it is up where an axis shrinks.
    for rounding, shrinks in (("ceil", True), ("floor", False)):
        axes = [axis for axis, scale in enumerate(scales) if (scale < 1) == shrinks]
        new, factors = [sizes[axis] for axis in axes], [scales[axis] for axis in axes]
        x = nn.resize(
            x, new, scale=factors, axis=axes, mode=mode, coordinates="asymmetric", rounding=rounding
        )
    return x


def _scaled(extents: Sequence[int], scales: Sequence[float]) -> list[int]:
    """The product is in float32, as the scale is, so that 10 times 0.7 is 7."""
    return [
        scaled_extent(extent, scale) if is_sized(extent) else int(np.float32(extent) * np.float32(scale))
        for extent, scale in zip(extents, scales, strict=True)
    ]


def _cropped(
    x: Tensor,
    axes: Sequence[int],
    sizes: Sequence[int],
    region: Tensor,
    taps: Callable[[Expression], Taps],
    fill: float,
) -> Tensor:
    """The region is each axis's start, and then each one's end, from 0 to 1."""
    if region.shape != (2 * len(axes),):
        refuse(f"its roi must have {2 * len(axes)} numbers, but has the shape {region.shape}.")

    def coordinate(number: int, i: Expression) -> Expression:
        start, end, last = widened(region[number]), widened(region[len(axes) + number]), sizes[number] - 1
        extent = x.shape[axes[number]] - 1
        return start * extent + ((end - start) * (i * extent) / last if last else (end - start) * extent / 2)

    def resampled(source: Tensor, number: int, axis: int) -> Tensor:
        def element(index: Indices) -> Expression:
            around = taps(coordinate(number, index[axis]))
            return total_of(
                [widened(source[replaced(index, axis, cast(at, DType.INT32))]) * w for at, w in around]
            )

        return stage(resized(source.shape, axis, sizes[number]), element, "resampled")

    result = x
    for number, axis in enumerate(axes):
        result = resampled(result, number, axis)

    def filled(index: Indices) -> Expression:
        places = [(coordinate(number, index[axis]), x.shape[axis]) for number, axis in enumerate(axes)]
        inside = logical_and(*((at >= 0) & (at <= extent - 1) for at, extent in places))
        return if_then_else(inside, cast(result[index], x.dtype), cast(fill, x.dtype))

    return stage(result.shape, filled, "crop_and_resize")
