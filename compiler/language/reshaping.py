"""The indices of a reshape, whose extents may be sizes."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from .expression import Operand
from .linear import Extent
from .sizes import capacity, factors_of


def exact_quotient(dividend: Extent, divisor: Extent) -> Extent | None:
    """The quotient, if the division leaves no remainder at any size."""
    (whole, factors), (part, removed) = factors_of(dividend), factors_of(divisor)
    left = Counter(factors)
    left.subtract(removed)
    if not part or whole % part or min(left.values(), default=0) < 0:
        return None
    return math.prod(left.elements(), start=whole // part)


def flattened(index: Sequence[Operand], extents: Sequence[Extent]) -> Operand:
    """The row-major position of an element."""
    position = index[0]
    for each, extent in zip(index[1:], extents[1:], strict=True):
        position = position * extent + each
    return position


def unflattened(position: Operand, extents: Sequence[Extent]) -> list[Operand]:
    """The indices of the element at a row-major position that lies inside the extents."""
    index = []
    for number, extent in enumerate(extents):
        stride = math.prod(extents[number + 1 :])
        quotient = position if stride == 1 else position // stride
        index.append(quotient % extent if number or isinstance(extent, int) else quotient)
    return index


def reshaped_index(index: Sequence[Operand], old: Sequence[Extent], new: Sequence[Extent]) -> list[Operand]:
    """Where the element at `index` of the new shape lies in the old one."""
    source: list[Operand] = [0] * len(old)
    for old_axes, new_axes in matching_runs(old, new):
        position = flattened([index[axis] for axis in new_axes], [new[axis] for axis in new_axes])
        for axis, each in zip(old_axes, unflattened(position, [old[axis] for axis in old_axes]), strict=True):
            source[axis] = each
    return source


def matching_runs(old: Sequence[Extent], new: Sequence[Extent]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of old and of new axes that hold the same elements. Axes of extent 1 are in none.

    Indices are mixed only within a run, so an axis that a reshape leaves whole keeps its plain variable.
    """
    old_axes, new_axes = ([axis for axis, extent in enumerate(shape) if extent != 1] for shape in (old, new))
    while old_axes:
        old_run, new_run = [old_axes.pop(0)], [new_axes.pop(0)]
        while (had := math.prod(old[axis] for axis in old_run)) != (
            has := math.prod(new[axis] for axis in new_run)
        ):
            if new_axes and (capacity(had) > capacity(has) or not old_axes):
                new_run.append(new_axes.pop(0))
            else:
                old_run.append(old_axes.pop(0))
        yield old_run, new_run
