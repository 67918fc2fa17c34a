"""Sampling an image at coordinates that depend on data."""

import functools
import itertools
import operator
from collections.abc import Callable

from ....compiler.language.expression import Expression, Operand
from ....compiler.language.functions import (
    cast,
    floor,
    if_then_else,
    logical_and,
    maximum,
    minimum,
    nearbyint,
)
from ....compiler.language.tensor import Tensor
from ....compiler.nn.precision import widened
from ....compiler.nn.stages import Indices, stage
from ....runtime.dtypes import DType
from ..registry import lowering, refuse
from .common import chosen

#: The whole positions around a coordinate, each with its weight.
_Taps = list[tuple[Expression, Operand]]


def _linear(at: Expression) -> _Taps:
    below = floor(at)
    return [(below, 1 - (at - below)), (below + 1, at - below)]


_TAPS: dict[str, Callable[[Expression], _Taps]] = {
    "linear": _linear,
    "bilinear": _linear,
    "nearest": lambda at: [(nearbyint(at), 1)],
}


@lowering("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: bool = False, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    taps_around, extents = chosen("mode", mode, _TAPS), x.shape[2:]
    clamps = chosen("padding_mode", padding_mode, {"zeros": False, "border": True})
    if (len(grid.shape), grid.shape[0], grid.shape[-1]) != (len(x.shape), x.shape[0], len(extents)):
        refuse(f"a grid of shape {grid.shape} does not fit the shape {x.shape}.")

    def coordinate(index: Indices, axis: int) -> Expression:
        # The grid lists the last axis first, and runs from -1 to 1.
        unit, extent = (widened(grid[index[0], *index[2:], len(extents) - 1 - axis]) + 1) / 2, extents[axis]
        at = unit * (extent - 1) if align_corners else unit * extent - 0.5
        return minimum(maximum(at, 0), extent - 1) if clamps else at

    def element(index: Indices) -> Expression:
        terms = []
        for corner in itertools.product(
            *(taps_around(coordinate(index, axis)) for axis in range(len(extents)))
        ):
            places, weights = zip(*corner, strict=True)
            inside = logical_and(*((at >= 0) & (at < n) for at, n in zip(places, extents, strict=True)))
            pixel = widened(x[*index[:2], *(cast(at, DType.INT32) for at in places)])
            terms.append(if_then_else(inside, functools.reduce(operator.mul, weights, pixel), 0))
        return cast(functools.reduce(operator.add, terms), x.dtype)

    return stage((*x.shape[:2], *grid.shape[1:-1]), element, "grid_sample")
