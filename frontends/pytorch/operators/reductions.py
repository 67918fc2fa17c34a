"""Reductions, and the operators that are defined by one."""

import math
from collections.abc import Callable, Sequence

from ....compiler import nn
from ....compiler.language.functions import cast, maximum
from ....compiler.language.tensor import Tensor
from ....compiler.nn.precision import working_dtype
from ....runtime.dtypes import DType
from ...onnx.builder import size_of
from ..registry import Call, lowering
from .common import with_an_axis
from .constants import filled

#: One axis, several, or all of them.
Dims = int | Sequence[int] | None


def _axes(dims: Dims) -> int | Sequence[int] | None:
    """An empty list stands for all axes too."""
    return dims if isinstance(dims, int) or dims else None


def _reduced(call: Call, reduce: Callable[..., Tensor], x: Tensor, dims: Dims) -> Tensor:
    return nn.reshape(
        reduce(
            with_an_axis(x), axis=_axes(dims), keepdims=call.shape != () and len(call.shape) == len(x.shape)
        ),
        call.shape,
    )


def _register(names: str, reduce: Callable[..., Tensor], of_nothing: float | None = None) -> None:
    @lowering(*names.split(), takes_empty=of_nothing is not None)
    def reduction(call: Call, x: Tensor, dims: Dims = None, keepdim: bool = False, **_: None) -> Tensor:
        if of_nothing is not None and not size_of(x):
            return filled(call, of_nothing)
        return _reduced(call, reduce, nn.cast(x, call.dtype), dims)


_register("amax max", nn.max)
_register("amin min", nn.min)
_register("mean mean.dim", nn.mean, math.nan)
_register("prod prod.dim_int", nn.prod, 1)
_register("sum sum.dim_IntList", nn.sum, 0)


def _truth(call: Call, reduce: Callable[..., Tensor], x: Tensor, dims: Dims) -> Tensor:
    if not size_of(x):
        return filled(call, reduce is nn.all)
    truths = nn.cast(x, DType.BOOL)
    # For these two operators alone, an empty list stands for no axis.
    return truths if dims is not None and _axes(dims) is None else _reduced(call, reduce, truths, dims)


@lowering("all", "all.dim", "all.dims", takes_empty=True)
def all_(call: Call, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return _truth(call, nn.all, x, dims)


@lowering("any", "any.dim", "any.dims", takes_empty=True)
def any_(call: Call, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return _truth(call, nn.any, x, dims)


@lowering("argmax")
def argmax(call: Call, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    return _reduced(call, nn.argmax, x, dim)


@lowering("argmin")
def argmin(call: Call, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    return _reduced(call, nn.argmin, x, dim)


@lowering("max.dim")
def max_with_position(call: Call, x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return _reduced(call, nn.max, x, dim), _reduced(call, nn.argmax, x, dim)


@lowering("min.dim")
def min_with_position(call: Call, x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return _reduced(call, nn.min, x, dim), _reduced(call, nn.argmin, x, dim)


@lowering("var_mean.correction")
def variance_and_mean(
    call: Call, x: Tensor, dims: Dims, *, correction: float | None, keepdim: bool
) -> tuple[Tensor, Tensor]:
    wide = with_an_axis(nn.cast(x, working_dtype(x.dtype)))
    mean = nn.mean(wide, axis=_axes(dims), keepdims=True)
    squares = nn.elementwise(lambda x, mean: (x - mean) ** 2, wide, mean, name="squares")
    count = math.prod(extent for extent, kept in zip(wide.shape, mean.shape, strict=True) if kept == 1)
    freedom = maximum(cast(count, wide.dtype) - (1 if correction is None else correction), 0)
    variance = nn.elementwise(
        lambda total: total / freedom, _reduced(call, nn.sum, squares, dims), name="variance"
    )
    return variance, nn.reshape(mean, call.shape)


@lowering("var.correction")
def variance(call: Call, x: Tensor, dims: Dims, *, correction: float | None, keepdim: bool) -> Tensor:
    return variance_and_mean(call, x, dims, correction=correction, keepdim=keepdim)[0]


@lowering("_cdist_forward")
def distances(call: Call, a: Tensor, b: Tensor, power: float, compute_mode: int | None) -> Tensor:
    gaps = nn.elementwise(lambda a, b: abs(a - b), nn.unsqueeze(a, -2), nn.unsqueeze(b, -3), name="gaps")
    if power == math.inf:
        return nn.max(gaps, axis=-1)
    if power == 0:
        return nn.sum(nn.elementwise(lambda gap: gap != 0, gaps, name="differs"), axis=-1)
    return nn.power(nn.sum(nn.power(gaps, power), axis=-1), 1 / power)
