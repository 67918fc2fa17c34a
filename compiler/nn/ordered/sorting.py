"""Sorts and top-k. Equal elements keep the order of their positions, and NaN is greater than any number."""

from ...language.expression import Expression
from ...language.linear import Extent
from ...language.ordered import functions
from ...language.reductions import reduce_axis
from ...language.sizes import capacity
from ...language.tensor import Tensor
from .. import arguments
from ..arguments import operator
from ..stages import Indices, replaced, resized, stage


@operator
def argsort(x: Tensor, *, axis: int = -1, descending: bool = False, name: str = "argsort") -> Tensor:
    """The positions along an axis, as int64, in the order of their elements."""
    axis = arguments.axis_number("axis", axis, len(x.shape))
    return _positions(x, x.shape[axis], axis, arguments.flag("descending", descending), name)


@operator
def sort(x: Tensor, *, axis: int = -1, descending: bool = False, name: str = "sort") -> tuple[Tensor, Tensor]:
    """The elements in order along an axis, and their positions."""
    return _with_values(x, argsort(x, axis=axis, descending=descending, name=f"{name}_positions"), axis, name)


@operator
def top_k(
    x: Tensor, k: int, *, axis: int = -1, largest: bool = True, name: str = "top_k"
) -> tuple[Tensor, Tensor]:
    """The k largest elements along an axis, or the k smallest, best first; and their positions."""
    axis = arguments.axis_number("axis", axis, len(x.shape))
    k, largest = arguments.integer("k", k, 1, capacity(x.shape[axis])), arguments.flag("largest", largest)
    return _with_values(x, _positions(x, k, axis, largest, f"{name}_positions"), axis, name)


def _positions(x: Tensor, count: Extent, axis: int, descending: bool, name: str) -> Tensor:
    k = reduce_axis(x.shape[axis])

    def element(index: Indices) -> Expression:
        return functions.argsort(x[replaced(index, axis, k)], k, rank=index[axis], descending=descending)

    return stage(resized(x.shape, axis, count), element, name)


def _with_values(x: Tensor, positions: Tensor, axis: int, name: str) -> tuple[Tensor, Tensor]:
    axis %= len(x.shape)
    return stage(positions.shape, lambda index: x[replaced(index, axis, positions[index])], name), positions
