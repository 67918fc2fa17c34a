"""Operators on a tensor of any rank, which reorder or remove its axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ..language import reductions
from ..language.expression import Expression
from ..language.functions import cast
from ..language.reductions import reduce_axis
from ..language.tensor import Tensor, compute, placeholder
from ..language.workload import Workload
from . import arguments
from .precision import accumulate, widened

_REDUCTIONS: dict[str, Callable[[Expression, list[Expression]], Expression]] = {
    "sum": reductions.sum,
    "mean": reductions.sum,
    "prod": reductions.prod,
    "min": reductions.min,
    "max": reductions.max,
    "argmin": reductions.argmin,
    "argmax": reductions.argmax,
    "all": reductions.all,
    "any": reductions.any,
}


def _data(shape: int | Sequence[int], dtype: Any) -> Tensor:
    data = placeholder(shape, dtype, "data")
    if not data.shape:
        arguments.refuse("shape must have at least one dimension.")
    return data


def transpose(
    shape: Sequence[int] = (1024, 1024), axes: Sequence[int] | None = None, *, dtype: Any = "float32"
) -> Workload:
    """Permute the axes of data as numpy.transpose does; by default, reverse them."""
    data = _data(shape, dtype)
    rank = len(data.shape)
    order = tuple(reversed(range(rank))) if axes is None else arguments.axis_numbers("axes", axes, rank)
    if len(order) < rank:
        arguments.refuse(f"axes must name all {rank} axes of shape {data.shape}, but is {axes}.")
    output = compute(
        [data.shape[axis] for axis in order],
        lambda *index: data[tuple(index[order.index(axis)] for axis in range(rank))],
        "output",
    )
    return Workload([data], [output], "transpose")


def reduce(
    shape: Sequence[int] = (1024, 1024),
    axis: int | Sequence[int] | None = -1,
    *,
    kind: str = "sum",
    dtype: Any = "float32",
) -> Workload:
    """Reduce data over one axis, several, or all (None).

    The kind is sum, mean, prod, min, max, argmin, argmax, all or any.
    """
    kind = arguments.choice("kind", kind, _REDUCTIONS)
    data = _data(shape, arguments.float_dtype(dtype) if kind == "mean" else dtype)
    dimensions = range(len(data.shape))
    removed = dimensions if axis is None else sorted(arguments.axis_numbers("axis", axis, len(dimensions)))
    axes = {dimension: reduce_axis(data.shape[dimension], f"k{dimension}") for dimension in removed}
    kept = [data.shape[dimension] for dimension in dimensions if dimension not in axes]
    accumulates = kind in ("sum", "mean", "prod")

    def reduction(*index: Expression) -> Expression:
        free = iter(index)
        element = data[
            tuple(axes[dimension] if dimension in axes else next(free) for dimension in dimensions)
        ]
        return _REDUCTIONS[kind](widened(element) if accumulates else element, list(axes.values()))

    if kind == "mean":
        total, count = compute(kept, reduction, "total"), math.prod(data.shape) // math.prod(kept)
        output = compute(kept, lambda *index: cast(total[index] / count, data.dtype), "output")
    elif accumulates:
        output = accumulate(kept, reduction, data.dtype, "output")
    else:
        output = compute(kept, reduction, "output")
    return Workload([data], [output], f"reduce_{kind}")
