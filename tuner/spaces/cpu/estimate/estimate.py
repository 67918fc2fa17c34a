"""A schedule's estimate: each stage's compute and memory cycles, partly overlapped, and summed."""

import math

from .....compiler.analysis.bounds import infer_bounds
from .....compiler.schedule.internals import stages_of
from .....compiler.schedule.schedule import Schedule
from .....compiler.stages.stage import LoopKind, PrefetchRequest
from .....runtime.targets.target import Target
from ...backend import Estimate
from . import pipeline, traffic
from .nests import Nest, describe

_PARALLEL_START = 1500  # cycles
# Computing overlaps with waiting for memory, except for this share of whichever is shorter.
_EXPOSED = 0.3


def estimate(schedule: Schedule, target: Target, threads: int) -> Estimate:
    placements = infer_bounds(schedule.workload, stages_of(schedule), as_usual=True)
    nests = describe(placements)
    waits = traffic.waits(nests, target)
    parallel = {variable for nest in nests for variable, mark in nest.loops if mark is LoopKind.PARALLEL}
    total, parts = 1.0, [0.0] * 4
    for nest in nests:
        around = [*nest.placement.enclosing, *(variable for variable, _ in nest.loops)]
        working = pipeline.cycles(nest, target) * math.prod(each.extent for each in nest.placement.enclosing)
        waiting = sum(waits[nest.store.tensor])
        share = 1.0
        if shared := next((variable for variable in around if variable in parallel), None):
            share = -(-shared.extent // threads) / shared.extent
            if shared not in nest.placement.enclosing:
                total += _PARALLEL_START * math.prod(each.extent for each in around[: around.index(shared)])
        total += share * (max(working, waiting) + _EXPOSED * min(working, waiting))
        parts = [
            old + share * new for old, new in zip(parts, (working, *waits[nest.store.tensor]), strict=True)
        ]
    return Estimate(total, tuple(parts), hash(tuple(map(_outline, nests))), busy=parts[0])


def _outline(nest: Nest) -> tuple[object, ...]:
    """What goes into the signature: all that shapes the stage's code, without the names of its loops."""
    around = [each for each in nest.placement.enclosing if each.extent > 1] + [each for each, _ in nest.loops]
    return (
        tuple(each.extent for each in around),
        tuple(mark for _, mark in nest.loops),
        len(nest.tile.intersection(around)),
        tuple(
            (access.size, *[access.strides.get(each, 0) for each in around])
            for access in (nest.store, *nest.loads.values())
        ),
        tuple(_prefetch_outline(nest, each) for each in nest.placement.stage.prefetches),
        repr((nest.placement.stage.attributes, list(nest.placement.stage.loop_attributes.values()))),
    )


def _prefetch_outline(nest: Nest, prefetch: PrefetchRequest) -> tuple[object, ...]:
    """Lowering removes a loop of one iteration, so a prefetch distance along it makes no difference."""
    variables, loops = nest.placement.variables, nest.placement.stage.loops
    depth = sum(variables[loop].extent > 1 for loop in loops[: loops.index(prefetch.loop) + 1])
    return depth, prefetch.tensor.name, prefetch.distance if variables[prefetch.loop].extent > 1 else 0
