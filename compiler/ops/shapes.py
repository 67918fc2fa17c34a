"""Operators on a tensor of any rank, which reorder or remove its axes."""

from collections.abc import Sequence
from typing import Any

from .. import nn
from ..language.tensor import Tensor, placeholder
from ..language.workload import Workload
from ..nn import arguments
from ..nn.summation import single_stage_sums

_REDUCTIONS = ("sum", "mean", "prod", "min", "max", "argmin", "argmax", "all", "any")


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
    output = nn.transpose(data, axes, name="output")
    return Workload([data], [nn.copy(data, name="output") if output is data else output], "transpose")


@single_stage_sums()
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
    if not arguments.listed(axis):
        arguments.refuse(f"axis must name one or more different axes, but is {axis!r}.")
    return Workload([data], [getattr(nn, kind)(data, axis=axis, name="output")], f"reduce_{kind}")
