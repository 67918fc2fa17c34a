"""A few schedules for one kernel, each for a range of its run-time sizes.

The *general* schedule is the one for the usual sizes, and settles how the constants are packed. A range is
searched as the same workload with other usual values, so its records are those of an ordinary task.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from ...compiler.analysis.packing import Packing
from ...compiler.language.sizes import Size, size
from ...compiler.language.workload import Workload
from ...compiler.schedule.internals import joined_ranges, stages_of
from ...compiler.schedule.schedule import Schedule
from ...compiler.schedule.trace import Trace
from ...compiler.stages.stage import Bounds, is_within
from ...runtime.errors import ScheduleError
from ...runtime.targets.target import Target
from ..spaces import search_backend
from ..units import sizes_text
from .search import Search

# The factor between the values that neighbouring ranges are scheduled for, and the least that is worth one.
_STEP, _LEAST_STEP = 8, 3
# How many sizes get ranges, and how many schedules are kept beside the general one.
_MOST_SIZES, _MOST_KEPT = 3, 4
# An unmeasured schedule is kept only if it is estimated at less than this share of the one that it replaces.
_CLEAR_GAIN = 0.85


@dataclass(frozen=True)
class SizeRange:
    """The calls from some sizes outwards, away from the usual ones. A range further out overrides it."""

    bounds: Bounds
    #: The workload, with the values that the range is scheduled for as its usual ones.
    workload: Workload


#: Given a range, the schedule that would serve it otherwise, and the packing: the trace that measurements
#: prefer, or None if there are none.
Measured = Callable[[SizeRange, Trace, Packing], Trace | None]


def size_ranges(workload: Workload) -> list[SizeRange]:
    """Nearest to the usual sizes first."""
    widest = sorted(workload.sizes, key=lambda each: -each.most)[:_MOST_SIZES]
    steps = 2 if len(workload.sizes) == 1 else 1
    options = [_spread(each, steps if each in widest else 0) for each in workload.sizes]
    ranges = []
    for cell in sorted(itertools.product(*options), key=lambda cell: sum(each[0] for each in cell))[1:]:
        values = {each.name: value for each, (_, value, _) in zip(workload.sizes, cell, strict=True)}
        if workload.allows(values):
            ranges.append(SizeRange(tuple(bounds for *_, bounds in cell), _with_usual(workload, values)))
    return ranges


def _spread(each: Size, steps: int) -> list[tuple[int, int, tuple[int, int]]]:
    """The values to schedule for, each with its number of steps from the usual one and with its bounds."""
    spread = [(0, each.usual, (each.least, each.most))]
    below = [each.usual // _STEP] * (steps > 1 and each.usual // _STEP >= _LEAST_STEP)
    below += [max(each.least, 1)] * bool(steps)
    above = [min(each.usual * _STEP ** (step + 1), each.most) for step in range(steps)]
    if steps == 1 and each.usual == 1:
        above = [min(_STEP**2, each.most)]  # One range has to serve all the larger values.
    for values in (below, above):
        for step, (nearer, value) in enumerate(itertools.pairwise([each.usual, *values]), start=1):
            if max(nearer, value) >= _LEAST_STEP * min(nearer, value) and value >= each.least:
                # A schedule for one row has no tile of rows at all, and so suits no other number of them.
                middle = 1 if 1 in (nearer, value) else math.isqrt(nearer * value)
                spread.append(
                    (step, value, (each.least, middle) if value < nearer else (middle + 1, each.most))
                )
    return spread


def _with_usual(workload: Workload, values: dict[str, int]) -> Workload:
    moved = workload.at(
        {
            each.name: size(each.name, least=each.least, most=each.most, usual=values[each.name])
            for each in workload.sizes
        }
    )
    name = f"{workload.name} at {sizes_text(values)}"
    return Workload(moved.inputs, moved.outputs, name, updates=moved.updates)


def packing_of(schedule: Schedule) -> Packing:
    return Packing.of(schedule.workload, stages_of(schedule))


def with_ranges(
    general: Schedule, target: Target, threads: int, measured: Measured | None = None
) -> Schedule:
    """The general schedule, with another for each range in which that pays."""
    if not (general.workload.sizes and search_backend(target).has_ranges):
        return general
    packing = packing_of(general)
    kept: list[tuple[SizeRange, Trace]] = []
    for each in size_ranges(general.workload):
        values = each.workload.usual_sizes.values()
        incumbent = next((trace for nearer, trace in kept if is_within(values, nearer.bounds)), general.trace)
        best = measured and measured(each, incumbent, packing)
        if not best and _is_promising(each, general.workload, [nearer for nearer, _ in kept]):
            best = _estimated(each, incumbent, packing, target, threads)
        if best and best != incumbent:
            kept.insert(0, (each, best))
        if len(kept) == _MOST_KEPT:
            break
    return joined_ranges([(each.bounds, trace) for each, trace in kept], general) if kept else general


def _is_promising(each: SizeRange, general: Workload, kept: list[SizeRange]) -> bool:
    """A range that moves several sizes is worth a search only if each of those moves has paid before."""

    def moves(size_range: SizeRange) -> set[tuple[str, int]]:
        return size_range.workload.usual_sizes.items() - general.usual_sizes.items()

    return len(moves(each)) == 1 or moves(each) <= set().union(*map(moves, kept))


def _estimated(each: SizeRange, incumbent: Trace, packing: Packing, target: Target, threads: int) -> Trace:
    search = Search(each.workload, target, threads=threads, packing=packing)
    search.suggest([incumbent])
    try:
        [own] = search.propose(1)
    except ScheduleError:
        return incumbent  # No schedule of the space packs the constants in that way.
    new, old = (
        search_backend(target).estimate(one, threads) for one in (own, incumbent.apply(each.workload))
    )
    return own.trace if new.cycles < _CLEAR_GAIN * old.cycles else incumbent


def first_choice(workload: Workload, target: Target, threads: int | None) -> Schedule:
    """The schedule that a tune would measure first, with its ranges. Nothing is built or measured.

    As in a tune, `threads=None` means all the target's cores.
    """
    threads = search_backend(target).threads(threads)
    [general] = Search(workload, target, threads=threads).propose(1)
    return with_ranges(general, target, threads)
