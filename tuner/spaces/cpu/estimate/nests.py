"""Each stage reduced to what its cost depends on: loops, and the stride of every access in each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .....compiler.analysis.accesses import AccessKind, StoredRegion, classify_access
from .....compiler.analysis.bounds import Placement
from .....compiler.language.expression import Load
from .....compiler.language.linear import Linear, Variable
from .....compiler.language.tensor import Tensor
from .....compiler.stages.order import skipped_loops
from .....compiler.stages.stage import LoopKind


@dataclass(frozen=True)
class BufferAccess:
    tensor: Tensor
    #: The size of the buffer, in elements.
    size: int
    offset: Linear
    #: Elements moved by one iteration of each loop: an average where that varies.
    strides: Mapping[Variable, float]
    #: Whether an index depends on data.
    gathered: bool
    is_constant: bool

    def kind(self, lane: Variable | None, unrolled: Variable | None = None) -> AccessKind:
        return classify_access(self.offset, lane, gathered=self.gathered, unrolled=unrolled)

    def stride(self, variable: Variable | None) -> int | None:
        """None if the access is not linear in the variable."""
        if variable is None:
            return 0
        return None if self.gathered else self.offset.stride(variable)


@dataclass(frozen=True)
class Nest:
    placement: Placement
    #: The stage's own loops that have more than one iteration, outermost first.
    loops: tuple[tuple[Variable, LoopKind], ...]
    #: The variables of those that lie inside the accumulator's scope, and so make up the register tile.
    tile: frozenset[Variable]
    reductions: frozenset[Variable]
    store: BufferAccess
    loads: Mapping[int, BufferAccess]


def describe(placements: Mapping[Tensor, Placement]) -> list[Nest]:
    """The stages that run in every call."""
    regions: dict[Tensor, StoredRegion] = {}

    def region_of(tensor: Tensor) -> StoredRegion:
        return regions.get(tensor) or regions.setdefault(tensor, StoredRegion.of(tensor, placements))

    def access(tensor: Tensor, coordinates: Sequence[Linear], gathered: bool = False) -> BufferAccess:
        region = region_of(tensor)
        offset = region.offset(coordinates)
        is_constant = placements[tensor].prepared if tensor in placements else tensor.constant
        return BufferAccess(tensor, math.prod(region.shape), offset, _strides(offset), gathered, is_constant)

    def read(load: Load) -> BufferAccess:
        return access(load.tensor, region_of(load.tensor).coordinates(load.forms), None in load.forms)

    nests = []
    for tensor, placement in placements.items():
        if not placement.prepared:
            stage, variables = placement.stage, placement.variables
            skipped = skipped_loops(stage)
            nests.append(
                Nest(
                    placement,
                    tuple(
                        (variables[loop], stage.mark(loop))
                        for loop in stage.loops
                        if variables[loop].extent > 1 and loop not in skipped
                    ),
                    frozenset(
                        variables[loop] for loop in stage.loops[stage.tile_start :] if stage.op.reduction
                    ),
                    frozenset(variables[loop] for loop in stage.loops if loop.is_reduction),
                    access(tensor, placement.coordinates),
                    {id(load): read(load) for load in placement.loads},
                )
            )
    return nests


def _strides(offset: Linear) -> dict[Variable, float]:
    strides: dict[Variable, float] = {}
    for variable in offset.variables:
        stride: float | None = offset.stride(variable)
        if stride is None:
            origin = dict.fromkeys(offset.variables, 0)
            stride = (
                offset.evaluate({**origin, variable: variable.high}) - offset.evaluate(origin)
            ) / variable.high
        strides[variable] = abs(stride)
    return strides
