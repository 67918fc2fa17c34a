"""What several operators' functions share."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from ....compiler import nn
from ....compiler.language.tensor import Tensor
from ....compiler.nn.arguments import axis_number
from ..builder import empty
from ..registry import refuse

Meaning = TypeVar("Meaning")


def axis_of(x: Tensor, axis: int) -> int:
    return axis_number("axis", axis, len(x.shape))


def chosen(attribute: str, word: str, meanings: Mapping[str, Meaning]) -> Meaning:
    if word not in meanings:
        refuse(f"{attribute}={word!r} is not supported, only {', '.join(meanings)}.")
    return meanings[word]


def filled(value: Tensor, shape: Sequence[int]) -> Tensor:
    """`value`, broadcast to a shape that may have no elements."""
    return empty(shape, value.dtype) if 0 in shape else nn.broadcast_to(value, tuple(shape))


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """One value, or one for each position along an axis, shaped to broadcast to a tensor of some rank."""
    if vector.shape in ((), (1,)):
        return nn.reshape(vector, ())
    if len(vector.shape) > 1:
        refuse(f"expected one value or a vector, but got the shape {vector.shape}.")
    return nn.reshape(vector, (-1, *[1] * (rank - 1 - axis_number("axis", axis, rank))))
