"""Where a load or a store lands in its buffer, and which vector instructions that calls for.

Code generation emits by these functions and the search's estimate counts by them, so the two agree.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ..language.linear import Linear, Variable
from ..language.tensor import Tensor
from ..stages.layout import Layout
from .bounds import Placement
from .vectors import whole_lanes

#: A transposing load reads this many neighbouring elements for each lane.
TRANSPOSED_COLUMNS = 4
_ZERO = Linear.of(0)


@dataclass(frozen=True)
class StoredRegion:
    """The part of a tensor that its buffer holds, and how that part is laid out."""

    #: The index of the first element. It moves with the loops around an attached stage.
    base: tuple[Linear, ...]
    extents: tuple[int, ...]
    layout: Layout
    #: The buffer's physical shape, after blocking and padding.
    shape: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor, placements: Mapping[Tensor, Placement]) -> "StoredRegion":
        """A tensor with no placement is an input, which is stored whole and row-major."""
        if (placement := placements.get(tensor)) is None:
            return StoredRegion((_ZERO,) * len(tensor.shape), tensor.capacity, Layout(), tensor.capacity)
        layout = placement.stage.layout
        return StoredRegion(placement.base, placement.region, layout, layout.shape(placement.region))

    def coordinates(self, indices: Sequence[Linear | None]) -> list[Linear]:
        """A load's indices, counted from `base`. A data-dependent index (None) counts as 0."""
        return [
            _ZERO if index is None else index if start is _ZERO else index - start
            for index, start in zip(indices, self.base, strict=True)
        ]

    def offset(self, coordinates: Sequence[Linear]) -> Linear:
        """The position in the buffer, in elements."""
        return self.layout.offset(coordinates, self.shape)


class AccessKind(Enum):
    """How the lanes of one vector lie in memory."""

    #: All lanes are one element, so a scalar access serves.
    BROADCAST = auto()
    #: The lanes are neighbours, so one vector access serves.
    CONTIGUOUS = auto()
    #: The lanes are far apart, but the iterations of the unrolled loop around them are neighbours. Four
    #: iterations are loaded together, a short row for each lane, and transposed in registers.
    TRANSPOSING = auto()
    #: The lanes are evenly spaced. See `covering_loads`; failing that, they are accessed one by one.
    STRIDED = auto()
    #: The spacing is known but uneven, because the index is divided. It is treated like a stride.
    IRREGULAR = auto()
    #: Each lane's position depends on data, so the lanes are accessed one by one.
    GATHER = auto()


def classify_access(
    offset: Linear, lane: Variable | None, *, gathered: bool = False, unrolled: Variable | None = None
) -> AccessKind:
    """The kind of an access at `offset`, where `lane` is the vectorised variable, or None in scalar code.

    `gathered` says that a data-dependent index differs between the lanes. `unrolled` is the variable of the
    unrolled loop directly around the vector loop; pass it only for a load that may be transposed.
    """
    if lane is None:
        return AccessKind.BROADCAST
    if gathered:
        return AccessKind.GATHER
    stride = offset.stride(lane)
    if stride == 0:
        return AccessKind.BROADCAST
    if stride == 1:
        return AccessKind.CONTIGUOUS
    if stride is None:
        return AccessKind.IRREGULAR
    if unrolled and min(unrolled.extent, abs(stride)) >= TRANSPOSED_COLUMNS and offset.stride(unrolled) == 1:
        return AccessKind.TRANSPOSING
    return AccessKind.STRIDED


def covering_loads(positions: Sequence[int]) -> tuple[list[int], int] | None:
    """The starts and the width of a few vector loads that cover the lanes' positions, to be shuffled.

    None if that takes more than one load for every two lanes, where scalar loads are as fast.
    """
    lanes, last = len(positions), max(positions)
    width = min(whole_lanes(lanes), last - min(positions) + 1)
    starts: list[int] = []
    for position in sorted(positions):
        if not starts or position >= starts[-1] + width:
            # The last vector is moved back, so that it reads nothing past the last element wanted.
            starts.append(min(position, last - width + 1))
    return None if 2 * len(starts) > lanes or width < 2 else (starts, width)
