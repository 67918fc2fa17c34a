"""Points of a search space: running the space with given decisions, and the moves between points."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

from ...compiler.analysis.attachment import enclosing_loops
from ...compiler.language.workload import Workload
from ...compiler.schedule.instruction import Kind
from ...compiler.schedule.schedule import Schedule
from ...compiler.schedule.trace import Trace
from ...runtime.errors import ArgumentError, ScheduleError
from ...runtime.targets.target import Target
from ..spaces import Estimate, Space, search_backend

Key = str | int
Decisions = Mapping[Key, Any]
Pick = Callable[[Sequence[Any]], Any]

_FIRST: Pick = itemgetter(0)


@dataclass(frozen=True, eq=False)
class Point:
    """What is kept of a candidate. Its schedule is made again when it is needed, as schedules are large."""

    decisions: Decisions
    options: Mapping[Key, Sequence[Any]]
    #: The decisions that were asked for. The others follow the space's first option as these change.
    wishes: Decisions
    estimate: Estimate

    def moves(self) -> Iterator[tuple[Key, Any]]:
        for key, options in self.options.items():
            yield from ((key, option) for option in options if option != self.decisions[key])


class _Sketch(Schedule):
    """A schedule that keeps no trace and cannot undo a step. Most candidates are only estimated."""

    def _call(self, kind: Kind, /, *positional: Any, **named: Any) -> Any:
        return kind.apply(
            self, *[tuple(each) if type(each) is list else each for each in positional], **named
        )


class Points:
    def __init__(self, workload: Workload, space: Space | None, target: Target, threads: int) -> None:
        self._workload, self._threads, self._backend = workload, threads, search_backend(target)
        self._space = space or self._backend.space(workload, threads)
        # A user's space may catch a refusal and go on, which a sketch does not allow.
        self._draft = Schedule if space else _Sketch
        self._options: dict[Any, Any] = {}
        #: Why the space last refused a point.
        self.refusal: ScheduleError | None = None

    def schedule(self, point: Point) -> Schedule:
        schedule = Schedule(self._workload)
        self._run(schedule, point.decisions, _FIRST)
        return schedule

    def _run(
        self, schedule: Schedule, wishes: Decisions, otherwise: Pick
    ) -> tuple[dict[Key, Any], dict[Key, Sequence[Any]]]:
        """Run the space. Where a wish is not among the options, the nearest one stands in."""
        decisions: dict[Key, Any] = {}
        offered: dict[Key, Sequence[Any]] = {}

        def choose(key: Key, options: Sequence[Any]) -> Any:
            if key not in decisions or decisions[key] not in options:
                # Thousands of points offer the same few lists.
                offered[key] = self._options.setdefault(tuple(options), tuple(options))
                decisions[key] = _nearest(wishes[key], options) if key in wishes else otherwise(options)
            return decisions[key]

        schedule._choose = choose
        if isinstance(returned := self._space(schedule), Schedule) and returned is not schedule:
            raise ArgumentError("a space must change the schedule that it is given, but it returned another.")
        return decisions, offered

    def at(self, wishes: Decisions, otherwise: Pick = _FIRST) -> Point | None:
        return self._point(self._draft(self._workload), wishes, otherwise)

    def of(self, trace: Trace) -> Point | None:
        """The point with this trace. An edited space may make the same decisions, and do other things."""
        schedule = Schedule(self._workload)
        point = self._point(schedule, trace.decisions, _FIRST)
        return point if point and schedule.trace == trace else None

    def _point(self, schedule: Schedule, wishes: Decisions, otherwise: Pick) -> Point | None:
        try:
            decisions, options = self._run(schedule, wishes, otherwise)
            enclosing_loops(schedule._stages)
            return Point(decisions, options, wishes, self._backend.estimate(schedule, self._threads))
        except ScheduleError as error:
            self.refusal = error
            return None

    def at_random(self, generator: random.Random) -> Point | None:
        point = self.at({}, generator.choice)
        return point and replace(point, wishes=point.decisions)


def _nearest(wish: Any, options: Sequence[Any]) -> Any:
    if wish in options:
        return wish
    if type(wish) is int and wish > 0 and all(type(option) is int and option > 0 for option in options):
        return min(options, key=lambda option: abs(math.log(option / wish)))
    return options[0]
