"""The search: descend the estimate to find where to start, then explore around what measures best."""

import bisect
import itertools
import math
import random
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...compiler.language.workload import Workload
from ...compiler.schedule.schedule import Schedule
from ...compiler.schedule.trace import Trace
from ...runtime.errors import ArgumentError, ScheduleError
from ...runtime.targets.target import Target
from ..spaces import Space, search_backend
from .model import MOST_POINTS, TimeModel
from .points import Decisions, Key, Point, Points

# Estimates to spend on one descent, counted in stages, since that is what their time grows with.
_DESCENT = 250
_MOST_DESCENTS = 5
# How many estimated points may wait for their turn.
_POOL = 100
# The longer a run, the less one more time changes the model. So each ranking of the pool serves one more
# proposal for every so many points taken, up to a limit.
_POINTS_EACH_SERVING, _MOST_SERVINGS = 500, 8
# The fastest points, whose neighbours are drawn first, and how many draws it takes before the reach grows.
_PARENTS, _DRAWS_EACH_REACH = 6, 4
# Draws in a row that may give nothing new, or nothing legal.
_PATIENCE = 300


class Search:
    """Proposes schedules, best expected first, and learns from their times. Not thread-safe."""

    def __init__(
        self, workload: Workload, target: Target, *, threads: int, seed: int = 0, space: Space | None = None
    ) -> None:
        if space is not None and not callable(space):
            raise ArgumentError(f"space must be a function that takes a Schedule, but is {space!r:.80}.")
        self._points = Points(workload, space, target, threads)
        self._stages = len(workload.tensors) - len(workload.inputs)
        self._random = random.Random(seed)
        self._openings = self._open()
        self._suggested: deque[Point] = deque()
        #: The points that were proposed or observed, by signature, and their times; infinite for a failure.
        self._taken: dict[int, Point] = {}
        self._seconds: dict[Point, float] = {}
        #: The points that ran, fastest first.
        self._ranking: list[Point] = []
        self._by_decisions: dict[Any, Point] = {}
        #: Points that wait for their turn, best first and by signature, and those whose times are awaited.
        self._pool: dict[int, Point] = {}
        self._pending: dict[Point, None] = {}
        #: The proposals that are left until the pool is ranked again.
        self._servings = 0
        #: The points whose neighbours have not all been offered.
        self._unswept: deque[Point] = deque()
        #: A hash of each set of decisions that chance has given, so that none is estimated twice.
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
        """Try early what won on similar shapes."""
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
        if not (self._servings and self._pool):
            self._servings = min(1 + len(self._taken) // _POINTS_EACH_SERVING, _MOST_SERVINGS)
            self._fill_pool()
            self._rank_pool()
        self._servings -= 1
        return self._take(next(iter(self._pool.values()))) if self._pool else None

    def _rank_pool(self) -> None:
        if candidates := list(self._pool.values()):
            ranked = [candidates[number] for number in np.argsort(self._hopes(candidates), kind="stable")]
            self._pool = {point.estimate.signature: point for point in ranked[:_POOL]}

    def _hopes(self, candidates: list[Point]) -> ArrayLike:
        """Lower is better. The model sees the fastest points and the latest, which bounds its cost."""
        if not self._ranking:
            return [point.estimate.cycles for point in candidates]
        pending = list(itertools.islice(reversed(self._pending), MOST_POINTS // 4))
        times = {point: self._seconds[point] for point in self._ranking[: MOST_POINTS // 3]}
        for point, seconds in reversed(self._seconds.items()):
            if len(times) + len(pending) == MOST_POINTS:
                break
            times[point] = seconds
        return self._model.hopes(candidates, times, pending)

    def _open(self) -> Iterator[Point]:
        """The estimate's best point for each option of the decision that shapes the space most."""
        origin = self._points.at({})
        for _ in range(0 if origin else _PATIENCE):
            if origin := self._points.at_random(self._random):
                break
        if origin is None:
            raise ScheduleError(f"the search space gave no legal schedule: {self._points.refusal}")
        starts = [origin]
        for key, option in origin.moves():
            if _is_major(key):
                starts += filter(None, [self._points.at({**origin.wishes, key: option})])
        first, *others = sorted(starts, key=lambda point: point.estimate.cycles)[:_MOST_DESCENTS]
        budget = _DESCENT // (self._stages + 3)
        yield (best := self._descend(first, budget))
        while self._suggested:
            yield self._suggested.popleft()
        for start in others:
            if (end := self._descend(start, budget)).estimate.cycles < 1.5 * best.estimate.cycles:
                yield end

    def _descend(self, point: Point, budget: int) -> Point:
        """Coordinate descent on the estimate, which takes every decision's likelier options first."""
        ranks: dict[Key, int] = defaultdict(int)
        while budget:
            open_keys = [
                key
                for key, options in point.options.items()
                if ranks[key] < len(options) and not _is_major(key)
            ]
            if not open_keys:
                break
            key = min(open_keys, key=ranks.__getitem__)
            option = point.options[key][ranks[key]]
            ranks[key] += 1
            if option != point.decisions[key]:
                budget -= 1
                point = self._better(point, {**point.wishes, key: option})
        # An early move may only have worked round a weakness that a later one removed.
        for moved in [key for key in point.wishes if not _is_major(key)]:
            point = self._better(point, {key: wish for key, wish in point.wishes.items() if key != moved})
        return point

    def _better(self, point: Point, wishes: Decisions) -> Point:
        other = self._points.at(wishes)
        return other if other and other.estimate.cycles < point.estimate.cycles * 0.999 else point

    def _fill_pool(self) -> None:
        """Add one more new neighbour than will be served. The fewer there are left, the further it looks."""
        found = 0
        for draw in range(_PATIENCE * self._servings):
            found += self._consider(reach=draw // (_DRAWS_EACH_REACH * self._servings))
            if found > self._servings and self._pool:
                return
        # Chance can miss the last few points of a small space.
        while self._unswept and not self._pool:
            parent = self._unswept.popleft()
            for key, option in parent.moves():
                self._offer({**parent.decisions, key: option})

    def _consider(self, reach: int) -> bool:
        """Offer a neighbour of a leader, if new. A longer reach takes slower parents and changes more."""
        leaders = self._ranking[: _PARENTS * (1 + reach)] or list(self._taken.values())
        parent = leaders[min(int(self._random.expovariate(0.7 / (1 + reach))), len(leaders) - 1)]
        wishes = {**parent.decisions, **self._changes(parent, self._random.randint(1, 1 + reach))}
        if (drawn := _frozen(wishes)) in self._by_decisions or hash(drawn) in self._drawn:
            return False
        self._drawn.add(hash(drawn))
        self._offer(wishes)
        return True

    def _offer(self, wishes: Decisions) -> None:
        point = None if _frozen(wishes) in self._by_decisions else self._points.at(wishes)
        if point and point.estimate.signature not in self._taken:
            self._pool.setdefault(point.estimate.signature, point)

    def _changes(self, parent: Point, count: int) -> Decisions:
        keys = self._random.choices(list(parent.options), k=count if parent.options else 0)
        return {key: self._random.choice(parent.options[key]) for key in keys}


def first_choice(workload: Workload, target: Target, threads: int | None) -> Schedule:
    """The schedule that a tune would measure first. Nothing is built or measured.

    As in a tune, `threads=None` means all the target's cores.
    """
    [schedule] = Search(workload, target, threads=search_backend(target).threads(threads)).propose(1)
    return schedule


def _is_major(key: Key) -> bool:
    """Whether a decision bears on so many others that each of its options needs its own descent."""
    return str(key).endswith(".axes")


def _frozen(decisions: Decisions) -> frozenset[tuple[Key, Any]]:
    return frozenset(decisions.items())
