"""What a schedule prepares from its constants. Schedules that agree on that can share one copy of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..language.workload import Workload
from ..stages.layout import Layout
from ..stages.stage import Stages
from .bounds import Placement, infer_bounds


@dataclass(frozen=True)
class Packing:
    """It is equal for two schedules of one definition if they prepare the same bytes in the same order."""

    stages: tuple[object, ...]
    #: For each constant that has a packed copy, by name, the layout of that copy.
    layouts: Mapping[str, Layout] = field(compare=False)

    @staticmethod
    def of(workload: Workload, stages: Stages) -> Packing:
        prepared = [each for each in infer_bounds(workload, stages).values() if each.prepared]
        copies = [each.stage for each in prepared if each.stage.tensor not in workload.tensors]
        layouts = {
            stages[source].name: copy.layout
            for copy in copies
            if copy.layout.axes
            for source in copy.op.sources
        }
        return Packing(tuple(map(_content, prepared)), layouts)


def _content(placement: Placement) -> object:
    stage, reduction = placement.stage, placement.stage.op.reduction
    loops = [
        (variable.name, variable.extent) for variable in (*placement.enclosing, *placement.variables.values())
    ]
    values = placement.element, placement.body, placement.init, reduction and reduction.kind
    return stage.name, stage.tensor.dtype, placement.region, stage.layout, tuple(loops), repr(values)
