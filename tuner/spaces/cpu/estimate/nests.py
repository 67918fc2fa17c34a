"""Each stage reduced to what its cost depends on: loops, and the stride of every access in each."""

from collections.abc import Mapping
from dataclasses import dataclass

from .....compiler.analysis.bounds import Placement
from .....compiler.language.expression import Load
from .....compiler.language.linear import Linear, Variable
from .....compiler.language.tensor import Tensor
from .....compiler.stages.layout import Layout
from .....compiler.stages.stage import LoopKind


@dataclass(frozen=True)
class Access:
    tensor: Tensor
    #: The size of the buffer, in elements.
    size: int
    offset: Linear
    #: Elements moved by one iteration of each loop: an average where that varies.
    strides: Mapping[Variable, float]
    gathered: bool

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
    #: The variables of those that lie inside the accumulator's scope.
    tile: frozenset[Variable]
    reductions: frozenset[Variable]
    store: Access
    loads: Mapping[int, Access]


def describe(placements: Mapping[Tensor, Placement]) -> list[Nest]:
    """The stages that run in every call."""
    shapes = {tensor: each.stage.layout.shape(each.region) for tensor, each in placements.items()}

    def access(tensor: Tensor, coordinates: list[Linear], gathered: bool = False) -> Access:
        layout = placements[tensor].stage.layout if tensor in placements else Layout()
        shape = shapes.get(tensor, tensor.shape)
        offset, size = layout.offset(coordinates, shape), 1
        for extent in shape:
            size *= extent
        return Access(tensor, size, offset, _strides(offset), gathered)

    def read(load: Load) -> Access:
        source = placements.get(load.tensor)
        base = source.base if source and source.enclosing else (Linear.of(0),) * len(load.forms)
        coordinates = [
            Linear.of(0) if form is None else form - start
            for form, start in zip(load.forms, base, strict=True)
        ]
        return access(load.tensor, coordinates, None in load.forms)

    nests = []
    for tensor, placement in placements.items():
        if not placement.prepared:
            stage, variables = placement.stage, placement.variables
            nests.append(
                Nest(
                    placement,
                    tuple(
                        (variables[loop], stage.mark(loop))
                        for loop in stage.loops
                        if variables[loop].extent > 1
                    ),
                    frozenset(
                        variables[loop] for loop in stage.loops[stage.tile_start :] if stage.op.reduction
                    ),
                    frozenset(variables[loop] for loop in stage.loops if loop.is_reduction),
                    access(tensor, list(placement.coordinates)),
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
