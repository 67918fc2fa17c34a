"""What a schedule prepares from its constants. Schedules that agree on that can share one copy of it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from ..language.tensor import Tensor
from ..language.workload import Workload
from ..stages.layout import Layout
from ..stages.stage import Stages
from .bounds import Placement, infer_bounds


@dataclass(frozen=True, eq=False)
class Packing:
    contents: frozenset[Hashable]
    #: For each constant of which the calls read a packed copy, by name, the layout of that copy.
    layouts: Mapping[str, Layout]

    @staticmethod
    def of(workload: Workload, stages: Stages) -> Packing:
        placements = infer_bounds(workload, stages)
        contents = prepared_contents(placements)
        read = {load.tensor for each in placements.values() if not each.prepared for load in each.loads}
        copies = [
            placements[each].stage for each in contents if each in read and each not in workload.tensors
        ]
        layouts = {
            stages[source].name: copy.layout
            for copy in copies
            if copy.layout.axes
            for source in copy.op.sources
        }
        return Packing(frozenset(contents.values()), layouts)

    def serves(self, other: Packing) -> bool:
        """Whether this has prepared all that the other would."""
        return other.contents <= self.contents


def prepared_contents(placements: Mapping[Tensor, Placement]) -> dict[Tensor, Hashable]:
    """For each stage that is computed ahead of the calls, a key that decides every byte of its buffer."""
    contents: dict[Tensor, Hashable] = {}
    for tensor, placement in placements.items():
        if placement.prepared:
            stage, variables = placement.stage, (*placement.enclosing, *placement.variables.values())
            values = placement.element, placement.body, placement.init
            contents[tensor] = (
                (stage.name, tensor.dtype, placement.region, repr(stage.layout)),
                tuple((variable.name, variable.extent) for variable in variables),
                (repr(values), stage.op.reduction and stage.op.reduction.kind),
                tuple(contents.get(load.tensor) for load in placement.loads),
            )
    return contents
