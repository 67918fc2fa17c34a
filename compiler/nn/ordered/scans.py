"""Cumulative sums, products, minima and maxima. Narrow dtypes are added and multiplied in 32 bits."""

from typing import Protocol

from ...language.expression import Expression
from ...language.ordered.functions import scan
from ...language.tensor import Tensor
from .. import arguments
from ..arguments import operator
from ..precision import widened
from ..stages import Indices, stage
from ..summation import rounded_once


class ScanningOperator(Protocol):
    def __call__(
        self, x: Tensor, *, axis: int = -1, reverse: bool = False, exclusive: bool = False, name: str = ...
    ) -> Tensor: ...


def _scanning(kind: str, summary: str) -> ScanningOperator:
    rounds = kind in ("sum", "prod")

    def function(
        x: Tensor, *, axis: int = -1, reverse: bool = False, exclusive: bool = False, name: str = f"cum{kind}"
    ) -> Tensor:
        axis = arguments.axis_number("axis", axis, len(x.shape))
        reverse, exclusive = arguments.flag("reverse", reverse), arguments.flag("exclusive", exclusive)

        def element(index: Indices) -> Expression:
            term = widened(x[index]) if rounds else x[index]
            return scan(term, index[axis], combine=kind, reverse=reverse, exclusive=exclusive)

        def define(name: str) -> Tensor:
            return stage(x.shape, element, name)

        return rounded_once(define, x.dtype, name) if rounds else define(name)

    function.__name__ = function.__qualname__ = f"cum{kind}"
    function.__doc__ = (
        f"{summary} along an axis: from its end if `reverse`, and without the element itself if `exclusive`."
    )
    return operator(function)


cumsum = _scanning("sum", "The running sum")
cumprod = _scanning("prod", "The running product")
cummin = _scanning("min", "The least element so far")
cummax = _scanning("max", "The greatest element so far")
