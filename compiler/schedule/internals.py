"""What lowering and the search may do with a Schedule beyond its public methods.

Code outside this folder goes through here, and never touches a Schedule's private attributes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ..analysis.attachment import enclosing_loops
from ..stages.stage import Bounds, RangeSchedule, Stages, is_within
from .instruction import Kind
from .schedule import Chooser, Schedule
from .trace import Step, Trace, moved_steps

__all__ = [
    "Chooser",
    "DraftSchedule",
    "check_attachments",
    "joined_ranges",
    "ranges_of",
    "set_chooser",
    "stages_of",
    "trace_at",
]


def stages_of(schedule: Schedule) -> Stages:
    """The stages by tensor, producers first. It is not a copy, so ask again after any step."""
    return schedule._stages


def ranges_of(schedule: Schedule) -> tuple[RangeSchedule, ...]:
    """The schedules that `keep_for` has kept, in the order in which a call tests them."""
    return schedule._ranges


def joined_ranges(ranges: Sequence[tuple[Bounds, Trace]], general: Schedule) -> Schedule:
    """One schedule that keeps each trace for its bounds."""
    steps: tuple[Step, ...] = ()
    for bounds, trace in ranges:
        steps += (*moved_steps(trace.steps, len(steps)), Step("keep_for", {"ranges": bounds}))
    return Trace(steps + moved_steps(general.trace.steps, len(steps))).apply(general.workload)


def trace_at(schedule: Schedule, sizes: Mapping[str, int]) -> Trace:
    """The trace of the one schedule that serves a call of these sizes."""
    steps, values = schedule.trace.steps, [sizes[size.name] for size in schedule.workload.sizes]
    ends = [number for number, step in enumerate(steps) if step.kind == "keep_for"]
    chosen = next(
        (number for number, each in enumerate(schedule._ranges) if is_within(values, each.bounds)), len(ends)
    )
    start, stop = [-1, *ends][chosen] + 1, [*ends, len(steps)][chosen]
    return Trace(moved_steps(steps[start:stop], -start)) if ends else schedule.trace


def set_chooser(schedule: Schedule, choose: Chooser) -> None:
    """Let `choose(key, options)` make the schedule's sampling decisions, in place of its seed."""
    schedule._choose = choose


def check_attachments(schedule: Schedule) -> None:
    """Raise a ScheduleError if a stage is computed where one of its readers could not see it."""
    enclosing_loops(schedule._stages)


class DraftSchedule(Schedule):
    """A faster schedule, for a candidate that is only estimated.

    It records no trace, and a refused step may leave it half changed. Attachments are not checked after each
    step, so call `check_attachments` once at the end.
    """

    def _call(self, kind: Kind, /, *positional: Any, **named: Any) -> Any:
        arguments = [tuple(each) if type(each) is list else each for each in positional]
        return kind.apply(self, *arguments, **named)
