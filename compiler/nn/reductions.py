"""Reductions over any axes. Sums and products of narrow dtypes are computed in 32 bits."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

from ..language import reductions
from ..language.expression import Expression
from ..language.functions import cast
from ..language.reductions import reduce_axis
from ..language.tensor import Tensor
from . import arguments
from .arguments import Integers, operator
from .precision import widened
from .stages import Indices, stage
from .summation import rounded_once, summed


class ReducingOperator(Protocol):
    def __call__(
        self, x: Tensor, *, axis: Integers | None = None, keepdims: bool = False, name: str = ...
    ) -> Tensor: ...


_Combine = Callable[[Expression, Sequence[Expression]], Expression]


def _reduce(kind: str, x: Tensor, axis: Integers | None, keepdims: bool, name: str) -> Tensor:
    every, keepdims = range(len(x.shape)), arguments.flag("keepdims", keepdims)
    removed = sorted(arguments.axis_numbers("axis", axis, len(every)))
    kept = [each for each in every if keepdims or each not in removed]
    shape = [1 if each in removed else x.shape[each] for each in kept]
    over = {f"k{each}": x.shape[each] for each in removed}

    def element(index: Indices, position: Indices) -> Expression:
        at = dict(zip(kept, index, strict=True)) | dict(zip(removed, position, strict=False))
        value = x[tuple(at[each] for each in every)]
        return widened(value) if kind in ("sum", "mean", "prod") else value

    def define(name: str) -> Tensor:
        if kind == "sum":
            return summed(shape, over, element, name)
        # With no axis to reduce, each result is that of a single term.
        axes = tuple(map(reduce_axis, over.values(), over)) or (reduce_axis(1),)
        combine: _Combine = getattr(reductions, kind)
        return stage(shape, lambda index: combine(element(index, axes), axes), name)

    if kind == "mean":
        arguments.floats(x=x)
        total = summed(shape, over, element, "total")
        return stage(shape, lambda index: cast(total[index] / math.prod(over.values()), x.dtype), name)
    return rounded_once(define, x.dtype, name) if kind in ("sum", "prod") else define(name)


def _reducing(kind: str, summary: str) -> ReducingOperator:
    def function(
        x: Tensor, *, axis: Integers | None = None, keepdims: bool = False, name: str = kind
    ) -> Tensor:
        return _reduce(kind, x, axis, keepdims, name)

    function.__name__ = function.__qualname__ = kind
    function.__doc__ = (
        f"{summary}, over one axis, several, or all (None). `keepdims` leaves them with extent 1."
    )
    return operator(function)


sum = _reducing("sum", "The sum")
mean = _reducing("mean", "The mean")
prod = _reducing("prod", "The product")
min = _reducing("min", "The least element")
max = _reducing("max", "The greatest element")
argmin = _reducing("argmin", "The row-major position of the first least element")
argmax = _reducing("argmax", "The row-major position of the first greatest element")
all = _reducing("all", "Whether every element is true")
any = _reducing("any", "Whether some element is true")
