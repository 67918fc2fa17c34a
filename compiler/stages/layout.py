"""How the elements of an intermediate tensor are arranged in memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..language.linear import Linear, row_major

# An axis in storage: a logical dimension, or `(dimension, size)` for an inner block of it, as the c of NCHWc.
LayoutAxis = int | tuple[int, int]


@dataclass(frozen=True)
class Padding:
    dimension: int
    multiple: int
    extra: int


@dataclass(frozen=True)
class Layout:
    """The axes in storage, outermost first; none means row-major. Coordinates count from a region's base."""

    axes: tuple[LayoutAxis, ...] = ()
    padding: tuple[Padding, ...] = ()

    def shape(self, region: Sequence[int]) -> tuple[int, ...]:
        """The physical shape that holds a region."""
        shape = [1] * len(self.axes) if self.axes else list(region)
        left = list(region)
        for position, axis in reversed(list(enumerate(self.axes))):
            if isinstance(axis, int):
                shape[position] = left[axis]
            else:
                dimension, size = axis
                shape[position], left[dimension] = min(size, left[dimension]), -(-left[dimension] // size)
        for pad in self.padding:
            shape[pad.dimension] = -(-shape[pad.dimension] // pad.multiple) * pad.multiple + pad.extra
        return tuple(shape)

    def offset(self, coordinates: Sequence[Linear], shape: Sequence[int]) -> Linear:
        """Where an element lies in storage of the given (physical) shape."""
        if not self.axes:
            return row_major(coordinates, shape)
        left, physical = list(coordinates), []
        for axis in reversed(self.axes):
            if isinstance(axis, int):
                physical.append(left[axis])
            else:
                dimension, size = axis
                physical.append(left[dimension] % size)
                left[dimension] //= size
        return row_major(reversed(physical), shape)
