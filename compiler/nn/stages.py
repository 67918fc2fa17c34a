"""Writing a stage of any rank, and reading a tensor that is broadcast."""

import functools
import inspect
from collections.abc import Callable, Sequence

from ..language.expression import Expression, Operand
from ..language.linear import Extent
from ..language.sizes import is_sized
from ..language.tensor import Tensor, compute
from .arguments import refuse

#: An element's indices, one for each axis.
Indices = tuple[Expression, ...]
Shape = tuple[Extent, ...]


def stage(
    shape: Sequence[Extent], element: Callable[[Indices], Operand], name: str, axis_names: Sequence[str] = ()
) -> Tensor:
    """kf.compute, with the indices as one tuple. `axis_names` name the loops: i0, i1, ... by default."""

    def function(*index: Expression) -> Operand:
        return element(index)

    function.__signature__ = _signature(tuple(axis_names))  # type: ignore[attr-defined]
    return compute(tuple(shape), function, name)


@functools.cache
def _signature(names: tuple[str, ...]) -> inspect.Signature:
    named = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    return inspect.Signature([*named, inspect.Parameter("others", inspect.Parameter.VAR_POSITIONAL)])


def numbered(letter: str, count: int) -> list[str]:
    """Names for `count` axes: the letter alone for one, and otherwise with a number."""
    return [letter] if count == 1 else [f"{letter}{number}" for number in range(count)]


def replaced(index: Sequence[Operand], axis: int, value: Operand) -> tuple[Operand, ...]:
    return (*index[:axis], value, *index[axis + 1 :])


def resized(shape: Shape, axis: int, extent: Extent) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def broadcast_shape(what: str, *shapes: Shape) -> Shape:
    """The shape to which NumPy broadcasts these."""
    result = []
    for axis in range(-max(map(len, shapes), default=0), 0):
        extents = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        if len(extents) > 1:
            cause = f"{what} do not broadcast: their shapes are {' and '.join(map(str, shapes))}."
            remedy = "Counting from the last axis, extents must be equal or 1"
            refuse(cause, remedy + (", and be so in every call." if is_sized(*extents) else "."))
        result.append(extents.pop() if extents else 1)
    return tuple(result)


def check_broadcasts(name: str, tensor: Tensor, shape: Shape) -> None:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if len(tensor.shape) > len(shape) or any(own not in (1, wanted) for own, wanted in pairs):
        refuse(f"{name} has shape {tensor.shape}, which does not broadcast to {shape}.")


def broadcast_load(tensor: Tensor, index: Sequence[Operand]) -> Expression:
    """The element of `tensor` that broadcasting places at `index`."""
    own = index[len(index) - len(tensor.shape) :]
    return tensor[tuple(each if extent != 1 else 0 for each, extent in zip(own, tensor.shape, strict=True))]
