"""The search: coordinate descent on the estimate for the first trials, then local search with a model."""

import bisect
import itertools
import math
import random
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...compiler.analysis.packing import Packing
from ...compiler.language.workload import Workload
from ...compiler.schedule.schedule import Schedule
from ...compiler.schedule.trace import Trace
from ...runtime.errors import ArgumentError, ScheduleError
from ...runtime.targets.target import Target
from ..spaces import Space
from .descent import descend, starting_points
from .model import MOST_POINTS, TimeModel
from .points import Decisions, Key, Point, Points
from .stagewise import Stagewise

_MOST_DESCENTS = 5
# How many estimated candidates are kept in the pool that the model ranks.
_POOL = 100
# Re-rank the pool less often as the run grows, since one more measurement then changes the model less. The
# batch of proposals taken from one ranking grows by one every so many trials, up to a limit.
_TRIALS_TO_GROW_BATCH, _LARGEST_BATCH = 500, 8
# How many of the fastest points are mutated at first, and how many draws pass before the radius grows.
_PARENTS, _DRAWS_EACH_RADIUS = 6, 4
# Draws in a row that may give nothing new, or nothing legal.
_PATIENCE = 300


class Search:
    """Proposes schedules, best expected first, and learns from their times. Not thread-safe."""

    def __init__(
        self,
        workload: Workload,
        target: Target,
        *,
        threads: int,
        seed: int = 0,
        space: Space | None = None,
        packing: Packing | None = None,
    ) -> None:
        """With `packing`, only schedules that pack the constants in that way are proposed."""
        if space is not None and not callable(space):
            raise ArgumentError(f"space must be a function that takes a Schedule, but is {space!r:.80}.")
        self._points = Points(workload, space, target, threads, packing)
        # A user's space is written for the whole workload, and cannot be run on a part of it.
        self._stagewise = iter(()) if space else Stagewise(workload, self._points).openings()
        self._random = random.Random(seed)
        self._openings = self._open()
        self._suggested: deque[Point] = deque()
        #: The points that were proposed or observed, by signature, and their times; infinite for a failure.
        self._taken: dict[int, Point] = {}
        self._seconds: dict[Point, float] = {}
        #: The points that ran, fastest first.
        self._ranking: list[Point] = []
        self._by_decisions: dict[Any, Point] = {}
        #: The candidates by signature, best first, and the points that are being measured.
        self._pool: dict[int, Point] = {}
        self._pending: dict[Point, None] = {}
        #: The proposals that are left until the pool is ranked again.
        self._left_in_batch = 0
        #: The points whose neighbours have not been enumerated.
        self._unswept: deque[Point] = deque()
        #: A hash of each set of decisions drawn at random, so that none is estimated twice.
        self._drawn: set[int] = set()
        self._model = TimeModel()

    def propose(self, count: int) -> list[Schedule]:
        """Up to `count` schedules not proposed or observed before; none once the space is used up."""
        points = itertools.islice(iter(self._next, None), count)
        return [self._points.schedule(point) for point in points]

    def observe(self, trace: Trace, seconds: float | None) -> None:
        """Learn a time, or with None a failure. A trace from outside the space is ignored."""
        known = self._by_decisions.get(_frozen(trace.decisions)) or self._points.of(trace)
        if known is None:
            return
        point = self._take(known)
        if point in self._pending:
            del self._pending[point]
            self._seconds[point] = math.inf if seconds is None else seconds
            if seconds is not None:
                bisect.insort(self._ranking, point, key=self._seconds.__getitem__)

    def suggest(self, traces: Iterable[Trace]) -> None:
        """Warm-start: try these traces, the winners on similar shapes, right after the first choice."""
        self._suggested.extend(filter(None, (self._points.at(trace.decisions) for trace in traces)))

    def _take(self, point: Point) -> Point:
        point = self._taken.setdefault(point.estimate.signature, point)
        self._by_decisions[_frozen(point.decisions)] = point
        self._pool.pop(point.estimate.signature, None)
        if point not in self._seconds and point not in self._pending:
            self._pending[point] = None
            self._unswept.append(point)
        return point

    def _next(self) -> Point | None:
        for point in self._openings:
            if point.estimate.signature not in self._taken:
                return self._take(point)
        if not (self._left_in_batch and self._pool):
            self._left_in_batch = min(1 + len(self._taken) // _TRIALS_TO_GROW_BATCH, _LARGEST_BATCH)
            self._fill_pool()
            self._rank_pool()
        self._left_in_batch -= 1
        return self._take(next(iter(self._pool.values()))) if self._pool else None

    def _rank_pool(self) -> None:
        if candidates := list(self._pool.values()):
            ranked = [candidates[number] for number in np.argsort(self._scores(candidates), kind="stable")]
            self._pool = {point.estimate.signature: point for point in ranked[:_POOL]}

    def _scores(self, candidates: list[Point]) -> ArrayLike:
        """Lower is better. The model sees the fastest points and the latest, which bounds its cost."""
        if not self._ranking:
            return [point.estimate.cycles for point in candidates]
        pending = list(itertools.islice(reversed(self._pending), MOST_POINTS // 4))
        times = {point: self._seconds[point] for point in self._ranking[: MOST_POINTS // 3]}
        for point, seconds in reversed(self._seconds.items()):
            if len(times) + len(pending) == MOST_POINTS:
                break
            times[point] = seconds
        return self._model.lower_confidence_bounds(candidates, times, pending)

    def _open(self) -> Iterator[Point]:
        """The first trials: where descent on the estimate ends, for each option of a major decision."""
        if best := next(self._stagewise, None):
            yield best
            yield from self._take_suggestions()
            yield from self._stagewise
            return
        origin = self._points.at({}) or self._nearest_to_defaults()
        for _ in range(0 if origin or self._points.packing else _PATIENCE):
            if origin := self._points.at_random(self._random):
                break
        if origin is None:
            raise ScheduleError(f"the search space gave no legal schedule: {self._points.refusal}")
        first, *others = starting_points(self._points, origin)[:_MOST_DESCENTS]
        yield (best := descend(self._points, first))
        yield from self._take_suggestions()
        for start in others:
            if (end := descend(self._points, start)).estimate.cycles < 1.5 * best.estimate.cycles:
                yield end

    def _nearest_to_defaults(self) -> Point | None:
        """The first suggestion, less each decision that it is legal without. Those left give its packing."""
        point = next(iter(self._suggested), None)
        for dropped in list(point.overrides) if point else ():
            assert point
            kept = {key: option for key, option in point.overrides.items() if key != dropped}
            point = self._points.at(kept) or point
        return point

    def _take_suggestions(self) -> Iterator[Point]:
        while self._suggested:
            yield self._suggested.popleft()

    def _fill_pool(self) -> None:
        """Add one more new neighbour than the batch takes, widening the radius as they become scarce."""
        found = 0
        for draw in range(_PATIENCE * self._left_in_batch):
            found += self._draw_neighbour(radius=draw // (_DRAWS_EACH_RADIUS * self._left_in_batch))
            if found > self._left_in_batch and self._pool:
                return
        # Random draws can miss the last few points of a small space, so enumerate the neighbours.
        while self._unswept and not self._pool:
            parent = self._unswept.popleft()
            for key, option in parent.moves():
                self._add_to_pool({**parent.decisions, key: option})

    def _draw_neighbour(self, radius: int) -> bool:
        """Add a mutation of a fast point, if new. A larger radius takes slower parents and changes more."""
        leaders = self._ranking[: _PARENTS * (1 + radius)] or list(self._taken.values())
        parent = leaders[min(int(self._random.expovariate(0.7 / (1 + radius))), len(leaders) - 1)]
        overrides = {**parent.decisions, **self._changes(parent, self._random.randint(1, 1 + radius))}
        if (drawn := _frozen(overrides)) in self._by_decisions or hash(drawn) in self._drawn:
            return False
        self._drawn.add(hash(drawn))
        self._add_to_pool(overrides)
        return True

    def _add_to_pool(self, overrides: Decisions) -> None:
        point = None if _frozen(overrides) in self._by_decisions else self._points.at(overrides)
        if point and point.estimate.signature not in self._taken:
            self._pool.setdefault(point.estimate.signature, point)

    def _changes(self, parent: Point, count: int) -> Decisions:
        keys = self._random.choices(list(parent.options), k=count if parent.options else 0)
        return {key: self._random.choice(parent.options[key]) for key in keys}


def _frozen(decisions: Decisions) -> frozenset[tuple[Key, Any]]:
    return frozenset(decisions.items())
