"""Cumulative sums and products, and top-k."""

from collections.abc import Callable

import numpy as np

from .....compiler import nn
from .....compiler.language.sizes import capacity
from .....compiler.language.tensor import Tensor
from .....compiler.nn.stages import resized
from .....runtime.module.arguments import Array
from ...builder import size_of
from ...registry import NodeContext, lowering, refuse
from ..common import axis_of
from ..control.branches import along_given_axis


def _register(name: str, scan: Callable[..., Tensor]) -> None:
    @lowering(name)
    def cumulative(
        node: NodeContext, x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False
    ) -> Tensor:
        def along(axis: int) -> Tensor:
            return nn.cast(scan(x, axis=axis, exclusive=exclusive, reverse=reverse), x.dtype)

        return along_given_axis(node, axis, len(x.shape), len(x.shape), along)


_register("CumSum", nn.cumsum)
_register("CumProd", nn.cumprod)


@lowering("TopK", takes_empty=True)
def top_k(
    x: Tensor, k: int, *, axis: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor] | tuple[Array, Array]:
    """The result is always sorted. Ties go to the lower index, and NaN counts as the largest value."""
    if not size_of(x) and not 0 <= k <= capacity(extent := x.shape[axis_of(x, axis)]):
        refuse(f"its k must be from 0 to {extent}, but is {k}.")
    if k == 0 or not size_of(x):
        shape = resized(x.shape, axis_of(x, axis), k)
        return np.empty(shape, x.dtype.numpy), np.empty(shape, np.int64)
    return nn.top_k(x, k, axis=axis, largest=largest)
