"""Resizing by nearest-neighbour, linear or cubic interpolation.

Source coordinates are exact fractions of indices, so no rounding error can move a sample to another element.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from ...runtime.dtypes import DType
from ..language.expression import Expression, Index, Operand
from ..language.functions import cast, if_then_else, maximum
from ..language.linear import Extent, within
from ..language.proofs import implies
from ..language.sizes import extent_form, is_sized, usual
from ..language.tensor import Tensor
from . import arguments
from .arguments import Integers, operator
from .comparing import Comparer
from .indexing import clamped
from .precision import widened, working_dtype
from .stages import Indices, replaced, resized, stage
from .summation import rounded_once, summed

_HALF = Fraction(1, 2)
_COORDINATES = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric")
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
#: A scale is read as the nearest fraction with at most this denominator, so that float32's 0.6 means 3/5.
_LARGEST_DENOMINATOR = 2**16


@dataclass(frozen=True)
class _Sampling:
    """Along one axis, output i samples the source at the coordinate `i * slope + intercept`."""

    extent: Extent
    size: Extent
    scale: Fraction
    slope: Fraction
    intercept: Fraction

    @property
    def is_identity(self) -> bool:
        return self.size == self.extent and self.slope == 1 and not self.intercept

    def coordinate(self, i: Expression, shift: Fraction = Fraction(0)) -> tuple[Expression, Extent]:
        """The coordinate plus `shift`, as a numerator and a denominator."""
        intercept = self.intercept + shift
        denominator = math.lcm(self.slope.denominator, intercept.denominator)
        return i * int(self.slope * denominator) + int(intercept * denominator), denominator

    def nearest(self, i: Expression, rounding: str) -> Expression:
        shift = {"round_prefer_floor": -_HALF, "round_prefer_ceil": _HALF}.get(rounding, Fraction(0))
        numerator, denominator = self.coordinate(i, shift)
        upwards = rounding in ("ceil", "round_prefer_floor")
        return self.inside((numerator + (denominator - 1) * upwards) // denominator)

    def inside(self, position: Expression) -> Expression:
        """A position that needs no clamping stays linear, and so open to inlining."""
        if not isinstance(position, Index):
            return clamped(position, self.extent)
        needs = within(position.form, self.extent)
        fits = not needs or (is_sized(self.extent) and all(implies([], need) for need in needs))
        return position if fits else clamped(position, self.extent)


@dataclass(frozen=True)
class _VaryingSampling(_Sampling):
    """A sampling whose slope changes with the sizes. Its fractions are worked out in each call."""

    coordinates: str

    @property
    def is_identity(self) -> bool:
        return bool(self.size == self.extent)

    def coordinate(self, i: Expression, shift: Fraction = Fraction(0)) -> tuple[Expression, Extent]:
        steps: Operand = self.size
        numerator = (2 * i + 1) * self.extent - self.size
        if self.coordinates == "asymmetric":
            numerator = 2 * i * self.extent
        elif self.coordinates == "align_corners":
            numerator, steps = 2 * i * (self.extent - 1), maximum(self.size - 1, 1)
        elif self.coordinates == "pytorch_half_pixel":
            numerator = if_then_else(self.size > 1, numerator, 0)
        return numerator + steps * int(2 * shift), 2 * steps


def _sized_sampling(extent: Extent, size: Extent, scale: Fraction | None, coordinates: str) -> _Sampling:
    """`scale` is None where the two extents alone give it."""
    ratio = scale or Fraction(usual(size), max(usual(extent), 1))
    is_exact = extent * ratio.numerator == size * ratio.denominator
    is_affine = coordinates in ("half_pixel", "asymmetric") or (is_exact and coordinates != "align_corners")
    if coordinates == "pytorch_half_pixel":
        is_affine = ratio >= 1 or extent_form(size).low > 1
    if is_affine and (scale or is_exact):
        intercept = Fraction(0) if coordinates == "asymmetric" else _HALF / ratio - _HALF
        return _Sampling(extent, size, ratio, 1 / ratio, intercept)
    if scale and not is_exact and coordinates != "align_corners":
        arguments.refuse(
            f"with coordinates={coordinates!r}, {scale} times {extent} must be whole in every call."
        )
    return _VaryingSampling(extent, size, ratio, Fraction(0), Fraction(0), coordinates)


def scaled_extent(extent: Extent, scale: float) -> Extent:
    """The product, rounded down."""
    if not is_sized(extent):
        return math.floor(extent * scale)
    if (ratio := Fraction(scale)).denominator > _LARGEST_DENOMINATOR:
        arguments.refuse(
            f"a scale of {scale} rounds unevenly, so it cannot scale the run-time size {extent}."
        )
    return extent * ratio.numerator // ratio.denominator


def _sampling(extent: int, size: int, scale: Fraction, coordinates: str) -> _Sampling:
    slope, intercept = 1 / scale, _HALF / scale - _HALF
    if coordinates == "asymmetric":
        intercept = Fraction(0)
    elif coordinates == "align_corners" or (coordinates == "pytorch_half_pixel" and size == 1):
        slope, intercept = Fraction(extent - 1, max(size - 1, 1)), Fraction(0)
    elif coordinates == "half_pixel_symmetric":
        intercept += (extent - size / scale) / 2
    return _Sampling(extent, size, scale, slope, intercept)


@dataclass(frozen=True)
class _Filter:
    """The weight of an element at some distance from a sample. It is 0 from `radius` on."""

    weight: Callable[[Expression], Expression]
    radius: int
    antialias: bool
    exclude_outside: bool


def cubic_weight(d: Expression, a: float) -> Expression:
    """Keys's cubic convolution kernel."""
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return if_then_else(d < 1, near, if_then_else(d < 2, far, 0))


def _interpolated(
    x: Tensor, axis: int, sampling: _Sampling, kernel: _Filter, dtype: DType, name: str
) -> Tensor:
    """Resize one axis: a table of weights for each output and tap, then the weighted sum."""
    if kernel.antialias and isinstance(sampling, _VaryingSampling):
        arguments.refuse(
            f"antialias needs one scale for all calls, not {sampling.extent} to {sampling.size}."
        )
    shrink = min(sampling.scale, Fraction(1)) if kernel.antialias else Fraction(1)
    reach = math.ceil(kernel.radius / shrink)
    over = {"r": 2 * reach}

    def position(i: Expression, tap: Expression) -> Expression:
        numerator, denominator = sampling.coordinate(i)
        return numerator // denominator + tap - (reach - 1)

    def weight(index: Indices) -> Expression:
        numerator, denominator = sampling.coordinate(index[0])
        at = position(*index)
        unit = denominator if isinstance(sampling, _VaryingSampling) else float(denominator / shrink)
        distance = abs(cast(at * denominator - numerator, working_dtype(dtype))) / unit
        value = kernel.weight(distance)
        return if_then_else((at >= 0) & (at < sampling.extent), value, 0) if kernel.exclude_outside else value

    weights = raw = stage((sampling.size, 2 * reach), weight, "weights")
    if kernel.exclude_outside or shrink < 1:
        total = summed((sampling.size,), over, lambda i, tap: raw[*i, *tap], "total")
        weights = stage(raw.shape, lambda index: raw[index] / total[index[0]], "normalized_weights")

    def term(index: Indices, tap: Indices) -> Expression:
        source = replaced(index, axis, sampling.inside(position(index[axis], *tap)))
        return widened(x[source]) * weights[index[axis], *tap]

    return rounded_once(
        lambda name: summed(resized(x.shape, axis, sampling.size), over, term, name), dtype, name
    )


@operator
def resize(
    x: Tensor,
    size: Integers | None = None,
    *,
    scale: float | Sequence[float] | None = None,
    axis: Integers | None = None,
    mode: str = "nearest",
    coordinates: str = "half_pixel",
    rounding: str = "round_prefer_floor",
    cubic_coefficient: float = -0.75,
    antialias: bool = False,
    exclude_outside: bool = False,
    name: str = "resize",
) -> Tensor:
    """Resample x along some axes, by default all after the first two, as ONNX's Resize does.

    Give the new `size`, or a `scale`, from which the size is rounded down. With both, the scale places the
    samples. The mode is nearest, linear or cubic. docs/operators.md lists the options that give PyTorch's
    interpolate.
    """
    if axis is None:
        arguments.least_rank(3, x=x)
    axes = arguments.axis_numbers("axis", range(2, len(x.shape)) if axis is None else axis, len(x.shape))
    mode = arguments.choice("mode", mode, ("nearest", "linear", "cubic"))
    rounding, a = (
        arguments.choice("rounding", rounding, _ROUNDINGS),
        arguments.finite("cubic_coefficient", cubic_coefficient),
    )
    options = arguments.flag("antialias", antialias), arguments.flag("exclude_outside", exclude_outside)
    samplings = _samplings(x, axes, size, scale, arguments.choice("coordinates", coordinates, _COORDINATES))
    # An empty axis has nothing to sample. With one scale for all calls, its result is empty too.
    needs = (
        extent_form(each.extent - 1) for each in samplings.values() if isinstance(each, _VaryingSampling)
    )
    comparer = Comparer([need for need in needs if not implies([], need)])
    if mode == "nearest":
        return comparer.applied_to(_nearest(x, samplings, rounding, name)) if samplings else x
    arguments.floats(x=x)
    if mode == "linear":
        kernel = _Filter(lambda distance: maximum(1 - distance, 0), 1, *options)
    else:
        kernel = _Filter(lambda distance: cubic_weight(distance, a), 2, *options)
    # The last axis needs a gather for each element, so it goes first, before the tensor has grown.
    result, order = x, sorted(samplings, reverse=True)
    for each in order:
        dtype, label = (
            (x.dtype, name) if each == order[-1] else (working_dtype(x.dtype), f"{name}_axis{each}")
        )
        result = _interpolated(result, each, samplings[each], kernel, dtype, label)
    return comparer.applied_to(result) if comparer.assumptions else result


def _samplings(
    x: Tensor,
    axes: Sequence[int],
    size: Integers | None,
    scale: float | Sequence[float] | None,
    coordinates: str,
) -> dict[int, _Sampling]:
    """The sampling of each axis that changes."""
    if size is None and scale is None:
        arguments.refuse("size or scale must be given.")
    sizes, scales = (
        arguments.for_each_axis("size", size, len(axes)),
        arguments.for_each_axis("scale", scale, len(axes)),
    )
    samplings = {}
    for axis, new, factor in zip(axes, sizes, scales, strict=True):
        extent = x.shape[axis]
        if factor is not None and arguments.finite("scale", factor) < 1 / _LARGEST_DENOMINATOR:
            arguments.refuse(f"scale must be at least 1/{_LARGEST_DENOMINATOR}, but is {factor}.")
        if new is None and factor is not None:
            new = arguments.extent(
                f"scale times the extent of axis {axis}", scaled_extent(extent, float(factor))
            )
        new = arguments.extent("size", new)
        ratio = None if factor is None else Fraction(float(factor)).limit_denominator(_LARGEST_DENOMINATOR)
        if is_sized(extent, new):
            samplings[axis] = _sized_sampling(extent, new, ratio, coordinates)
        else:
            samplings[axis] = _sampling(extent, new, ratio or Fraction(new, extent), coordinates)
    return {axis: sampling for axis, sampling in samplings.items() if not sampling.is_identity}


def _nearest(x: Tensor, samplings: dict[int, _Sampling], rounding: str, name: str) -> Tensor:
    def element(index: Indices) -> Expression:
        source = (
            samplings[axis].nearest(i, rounding) if axis in samplings else i for axis, i in enumerate(index)
        )
        return x[tuple(source)]

    shape = [samplings[axis].size if axis in samplings else extent for axis, extent in enumerate(x.shape)]
    return stage(shape, element, name)
