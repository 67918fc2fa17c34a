"""Operators that move elements, but choose among several loads or compute where to load from."""

import itertools
from collections.abc import Callable, Sequence

from .. import limits
from ..language.expression import Expression, Operand
from ..language.functions import cast, if_then_else, logical_and, maximum, minimum
from ..language.linear import Extent
from ..language.sizes import capacity
from ..language.tensor import Tensor
from . import arguments
from .arguments import Padding, operator
from .comparing import Comparer
from .precision import common_dtype, widened
from .stages import Indices, replaced, resized, stage

#: More pieces than this are joined in groups, to stay within the limit on an expression's size.
_MOST_PIECES = 512


@operator
def concat(tensors: Sequence[Tensor], *, axis: int = 0, name: str = "concat") -> Tensor:
    """Join tensors along an axis. Their other extents must be equal."""
    pieces = arguments.tensors("tensors", tensors)
    shape = pieces[0].shape
    axis = arguments.axis_number("axis", axis, len(shape))
    for piece in pieces:
        if len(piece.shape) != len(shape) or resized(piece.shape, axis, shape[axis]) != shape:
            arguments.refuse(
                f"tensors may differ only on axis {axis}, but have shapes {shape} and {piece.shape}."
            )
    if len(pieces) == 1:
        return pieces[0]
    if len(pieces) > _MOST_PIECES:
        groups = [pieces[first : first + _MOST_PIECES] for first in range(0, len(pieces), _MOST_PIECES)]
        return concat(
            [concat(group, axis=axis, name=f"{name}_part") for group in groups], axis=axis, name=name
        )
    starts = list(itertools.accumulate((piece.shape[axis] for piece in pieces), initial=0))
    dtype = common_dtype(*pieces)

    def among(index: Indices, first: int, stop: int) -> Expression:
        # Bisection keeps the expression's depth at the logarithm of the number of pieces.
        if stop - first == 1:
            return cast(pieces[first][replaced(index, axis, index[axis] - starts[first])], dtype)
        middle = (first + stop) // 2
        return if_then_else(
            index[axis] < starts[middle], among(index, first, middle), among(index, middle, stop)
        )

    return stage(resized(shape, axis, starts[-1]), lambda index: among(index, 0, len(pieces)), name)


def clamped(position: Expression, extent: Extent) -> Expression:
    return minimum(maximum(position, 0), extent - 1)


def _reflected(position: Expression, extent: Extent) -> Operand:
    last = extent - 1
    return last - abs(position % (2 * last) - last) if last != 0 else 0


#: For each mode of padding, the element that stands at a position outside an axis of some extent.
_FOLDS: dict[str, Callable[[Expression, Extent], Operand]] = {
    "reflect": _reflected,
    "edge": clamped,
    "wrap": lambda position, extent: position % extent,
}


@operator
def pad(
    x: Tensor, widths: Padding, *, mode: str = "constant", value: Tensor | float = 0, name: str = "pad"
) -> Tensor:
    """Extend each axis by (before, after), as numpy.pad does. A negative width first cuts elements off.

    The mode is constant, reflect, edge or wrap. The constant, `value`, is a number or a tensor of shape ().
    """
    sides = arguments.padding("widths", widths, len(x.shape), -limits.EXTENT)
    mode = arguments.choice("mode", mode, ["constant", *_FOLDS])
    if isinstance(value, Tensor) and value.shape:
        arguments.refuse(f"value must be a number or a tensor of shape (), but has shape {value.shape}.")
    if mode == "constant":
        return constant_padded(x, sides, value[()] if isinstance(value, Tensor) else value, name)
    comparer = Comparer()
    cuts = [[comparer.larger(-width, 0) for width in both] for both in sides]
    kept = [extent - sum(both) for extent, both in zip(x.shape, cuts, strict=True)]
    if any(capacity(count) < 1 for count in kept):
        arguments.refuse(f"widths {widths} cut off a whole axis, so mode {mode} has nothing to repeat.")

    def source(i: Expression, count: Extent, side: tuple[Extent, Extent], cut: list[Extent]) -> Operand:
        before, after = side[0] + cut[0], side[1] + cut[1]
        if (before, after) == (0, 0):
            return cut[0] + i
        comparer.at_least(count, 1)
        return cut[0] + _FOLDS[mode](i - before, count)

    if all(both == (0, 0) for both in sides):
        return x
    return comparer.applied_to(
        stage(_padded_shape(x, sides), lambda at: x[tuple(map(source, at, kept, sides, cuts))], name)
    )


def constant_padded(
    x: Tensor,
    sides: Sequence[tuple[Extent, Extent]],
    fill: Operand,
    name: str,
    axis_names: Sequence[str] = (),
) -> Tensor:
    def element(index: Indices) -> Expression:
        source = tuple(i - before for i, (before, _) in zip(index, sides, strict=True))
        axes = zip(source, x.shape, sides, strict=True)
        inside = [(i >= 0) & (i < extent) for i, extent, both in axes if both != (0, 0)]
        return if_then_else(logical_and(*inside), x[source], cast(fill, x.dtype))

    is_padded = any(both != (0, 0) for both in sides)
    return stage(_padded_shape(x, sides), element, name, axis_names) if is_padded else x


def _padded_shape(x: Tensor, sides: Sequence[tuple[Extent, Extent]]) -> list[Extent]:
    return [extent + sum(both) for extent, both in zip(x.shape, sides, strict=True)]


@operator
def gather(x: Tensor, indices: Tensor, *, axis: int = 0, name: str = "gather") -> Tensor:
    """numpy.take: the axes of `indices` replace `axis`.

    A negative index counts from the end. One that still lies outside is clamped to the axis.
    """
    axis = arguments.axis_number("axis", axis, len(x.shape))
    after = axis + len(indices.shape)

    def element(index: Indices) -> Expression:
        return x[*index[:axis], from_start(indices[index[axis:after]], x.shape[axis]), *index[after:]]

    return stage((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), element, name)


@operator
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0, name: str = "gather_elements") -> Tensor:
    """torch.gather: each element of `indices`, read as in `gather`, replaces its own index on `axis`."""
    axis = arguments.axis_number("axis", axis, len(x.shape))
    pairs = zip(indices.shape, resized(x.shape, axis, limits.EXTENT), strict=False)
    if len(indices.shape) != len(x.shape) or any(capacity(room - extent) < 0 for extent, room in pairs):
        arguments.refuse(f"indices must have the rank of x, and be no larger on any axis but {axis}.")
    return stage(
        indices.shape,
        lambda index: x[replaced(index, axis, from_start(indices[index], x.shape[axis]))],
        name,
    )


def from_start(position: Expression, extent: Extent) -> Expression:
    if not position.dtype.is_integer:
        arguments.refuse(f"indices must have an integer dtype, but is {position.dtype}.")
    return (
        if_then_else(position < 0, widened(position) + extent, position)
        if position.dtype.is_signed
        else position
    )
