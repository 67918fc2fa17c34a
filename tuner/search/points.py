"""Points of a search space: running the space with given decisions, and the moves between points."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

from ...compiler.analysis.packing import Packing
from ...compiler.language.tensor import Tensor
from ...compiler.language.workload import Workload
from ...compiler.schedule.internals import Chooser, DraftSchedule, check_attachments, set_chooser, stages_of
from ...compiler.schedule.schedule import Schedule
from ...compiler.schedule.trace import Trace
from ...runtime.errors import ArgumentError, ScheduleError
from ...runtime.targets.target import Target
from ..spaces import Declarations, Estimate, Space, search_backend
from ..spaces.plan import word_of

Key = str | int
Decisions = Mapping[Key, Any]
Pick = Callable[[Sequence[Any]], Any]

_FIRST: Pick = itemgetter(0)


def _first(key: Key, options: Sequence[Any]) -> Any:
    return options[0]


@dataclass(frozen=True, eq=False)
class Point:
    """What is kept of a candidate. Its schedule is made again when it is needed, as schedules are large."""

    decisions: Decisions
    options: Mapping[Key, Sequence[Any]]
    #: The decisions that were set explicitly. The others take the space's first option, which may change
    #: as these do.
    overrides: Decisions
    estimate: Estimate

    def moves(self) -> Iterator[tuple[Key, Any]]:
        """Each change of one decision."""
        for key, options in self.options.items():
            yield from ((key, option) for option in options if option != self.decisions[key])


class Points:
    """A search space on one target: turns decisions into estimated points, and points into schedules."""

    def __init__(
        self,
        workload: Workload,
        space: Space | None,
        target: Target,
        threads: int,
        packing: Packing | None = None,
    ) -> None:
        """With `packing`, a schedule that packs the constants in any other way is illegal."""
        self._workload, self._threads, self._backend = workload, threads, search_backend(target)
        self._target, self.packing = target, packing
        #: How many stages the workload computes.
        self.stages = len(workload.tensors) - len(workload.inputs)
        self._space = space or self._backend.space(workload, threads, packing)
        # A user's space may catch a refusal and go on, which a draft does not allow.
        self._draft = Schedule if space else DraftSchedule
        self._options: dict[Any, Any] = {}
        #: The decisions that the space has declared major, at any point so far.
        self.major: set[Key] = set()
        #: Likewise those that the estimate cannot judge.
        self.unestimated: set[Key] = set()
        #: Why the space last refused a point.
        self.refusal: ScheduleError | None = None
        self._most_busy = math.inf

    def limit_recomputation(self, apart: Point) -> None:
        """From now on, refuse a point that does much more arithmetic than this one."""
        self._most_busy = self._backend.most_recomputation * apart.estimate.busy

    @property
    def wholes(self) -> list[tuple[Tensor, ...]]:
        """Each set of stages that the built-in space schedules as one."""
        return self._backend.wholes(self._workload)

    def for_piece(self, workload: Workload) -> "Points":
        """The built-in space of another workload, on the same target."""
        return Points(workload, None, self._target, self._threads)

    def schedule(self, point: Point) -> Schedule:
        schedule = Schedule(self._workload)
        self._run(schedule, point.decisions, _first)
        return schedule

    def _run(
        self, schedule: Schedule, overrides: Decisions, otherwise: Chooser
    ) -> tuple[dict[Key, Any], dict[Key, Sequence[Any]]]:
        """Run the space. Where an override is not among the options, the nearest option stands in."""
        decisions: dict[Key, Any] = {}
        offered: dict[Key, Sequence[Any]] = {}

        def choose(key: Key, options: Sequence[Any]) -> Any:
            if key not in decisions or decisions[key] not in options:
                # Thousands of points offer the same few lists.
                offered[key] = self._options.setdefault(tuple(options), tuple(options))
                given = key in overrides
                decisions[key] = _nearest(overrides[key], options) if given else otherwise(key, options)
            return decisions[key]

        set_chooser(schedule, choose)
        if isinstance(returned := self._space(schedule), Schedule) and returned is not schedule:
            raise ArgumentError("a space must change the schedule that it is given, but it returned another.")
        if isinstance(returned, Declarations):
            self.major |= returned.major
            self.unestimated |= returned.unestimated
        return decisions, offered

    def at(self, overrides: Decisions, otherwise: Pick = _FIRST) -> Point | None:
        """The point with these decisions, and `otherwise`'s pick for the rest. None if it is illegal."""
        return self._point(self._draft(self._workload), overrides, lambda _, options: otherwise(options))

    def unfused(self, overrides: Decisions) -> Point | None:
        """The point with these decisions, in which no other decision fuses two stages."""
        apart = self._backend.unfused_options
        schedule = self._draft(self._workload)
        point = self._point(
            schedule, overrides, lambda key, options: _nearest(apart.get(word_of(key)), options)
        )
        return point and replace(point, overrides=point.decisions)

    def of(self, trace: Trace) -> Point | None:
        """The point with this trace, or None if the space has been edited to give other steps."""
        schedule = Schedule(self._workload)
        point = self._point(schedule, trace.decisions, _first)
        return point if point and schedule.trace == trace else None

    def _point(self, schedule: Schedule, overrides: Decisions, otherwise: Chooser) -> Point | None:
        try:
            decisions, options = self._run(schedule, overrides, otherwise)
            check_attachments(schedule)
            if self.packing and not self.packing.serves(Packing.of(self._workload, stages_of(schedule))):
                raise ScheduleError("it packs the constants unlike the schedules that it shares them with.")
            estimate = self._backend.estimate(schedule, self._threads)
            return (
                Point(decisions, options, overrides, estimate) if estimate.busy <= self._most_busy else None
            )
        except ScheduleError as error:
            self.refusal = error
            return None

    def at_random(self, generator: random.Random) -> Point | None:
        point = self.at({}, generator.choice)
        return point and replace(point, overrides=point.decisions)


def _nearest(override: Any, options: Sequence[Any]) -> Any:
    if override in options:
        return override
    if (
        type(override) is int
        and override > 0
        and all(type(option) is int and option > 0 for option in options)
    ):
        return min(options, key=lambda option: abs(math.log(option / override)))
    return options[0]
