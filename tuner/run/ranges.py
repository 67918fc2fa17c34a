"""The end of a run on kernels with run-time sizes: tuning their other ranges, and trying the whole."""

import asyncio
import functools
import math
from collections.abc import Awaitable, Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...compiler import Schedule, Workload
from ...compiler.schedule.internals import ranges_of, trace_at
from ...compiler.stages.stage import is_within
from ...runtime.errors import KernelError
from ...runtime.targets.target import Target
from ..checking import Case, make_cases
from ..checking.cases import cases_at
from ..checking.sizes import can_check
from ..checking.spread import Sizes, distinct, large_sizes
from ..farm.device_pool import Request
from ..jobs import Problem, RunInput
from ..records.ranges import with_stored_ranges
from ..records.rows import FAULTS_OF_THE_CODE, Trial
from ..search import Search
from ..search.ranges import packing_of, size_ranges
from ..settings import Settings
from ..spaces import search_backend
from ..units import joined_notes, printable_lines, sizes_text
from .budget import share_of_gain
from .campaign import Campaign
from .task import Leader, Task
from .workshop import Workshop

#: Calls a function that keeps this machine busy, and books its time to an activity.
Compute = Callable[[str, Callable[[], Any]], Awaitable[Any]]

# The share of a run's trials and time that goes to the other ranges, if it has at least this many trials.
_SHARE, _FEWEST_TRIALS = 0.3, 12
# The seconds that computing the cases of one range may take, and those at the capacities. Under a time limit
# they get these shares of it at most.
_RANGE_SECONDS, _RANGE_SHARE, _CAPACITY_SECONDS, _CAPACITY_SHARE = 5.0, 0.02, 60.0, 0.1
# An emulator runs a kernel about as slowly as the reference is evaluated this many times.
_EMULATION_FACTOR = 100


def share_of_ranges(workloads: list[Workload], target: Target, trials: float) -> float:
    has_any = search_backend(target).has_ranges and any(
        each.sizes and size_ranges(each) for each in workloads
    )
    return _SHARE if has_any and trials >= _FEWEST_TRIALS else 0.0


def capacity_seconds(settings: Settings, target: Target) -> float:
    """How long the reference may take at the largest sizes that are checked."""
    seconds = min(_CAPACITY_SECONDS, _CAPACITY_SHARE * (settings.time_limit or math.inf))
    return seconds / _EMULATION_FACTOR if target.emulated else seconds


class _Lazy:
    """A problem that is computed when it is first awaited."""

    def __init__(self, make: Callable[[], Awaitable[Problem]]) -> None:
        self._start = functools.cache(lambda: asyncio.ensure_future(make()))

    def __await__(self) -> Generator[Any, None, Problem]:
        return asyncio.shield(self._start()).__await__()


@dataclass(eq=False)
class _RangeTask(Task):
    """Its weight is its kernel's time at the usual sizes. So a gain of 10% counts alike in every range."""

    @property
    def expected_gain(self) -> float:
        # The general schedule's trial says nothing by itself, so the range's first choice follows at once.
        if self.trials + self.in_flight == 1:
            return math.inf
        return self.weight * share_of_gain(self.best_so_far, self.resumed + self.in_flight)


class RangeTuning:
    def __init__(self, workshop: Workshop, settings: Settings, compute: Compute) -> None:
        self._workshop, self._settings, self._compute = workshop, settings, compute
        self._records = workshop.journal.records

    async def search(self, seconds: Mapping[Task, float], trials: float, *, alternate: bool) -> None:
        """Tune the ranges of kernels that take these times. Each one's best has settled its packing."""
        for task, weight in seconds.items():
            if task.best and search_backend(task.stored.target).has_ranges:
                task.ranges = [self._range_task(task, each, weight) for each in self._timed_ranges(task)]
        if tasks := [each for task in seconds for each in task.ranges]:
            await Campaign(tasks, self._workshop, with_speed_up=False).search(trials, alternate=alternate)

    async def conclude(self, task: Task) -> None:
        """Give the task's best its ranges. Then check and time it in each of them, and at the capacities."""
        workload, general, covered = task.stored.workload, task.best, task.unchecked
        if not (general and workload.sizes):
            return
        task.unchecked = joined_notes(covered, "the run ended before it was checked at all its sizes")
        with self._workshop.journal.spending("search"):
            schedule = with_stored_ranges(self._records, task.stored, general.schedule)
        best = general
        if ranges_of(schedule):
            built = await self._workshop.build(task, schedule)
            if not built.module:
                raise KernelError(
                    printable_lines(f"{workload.name} does not build with its ranges: {built.failure}")
                )
            best = replace(general, schedule=schedule, module=built.module)
            await self._time(task, best, await asyncio.shield(task.problem))
            task.leaders = (best, *task.leaders[1:])
        seconds = capacity_seconds(self._settings, task.stored.target)
        largest, beyond = large_sizes(
            workload.sizes, workload.allows, lambda sizes: can_check(workload.at(sizes), seconds)
        )
        for sizes in distinct(
            workload.sizes, [each.usual_sizes for each in self._timed_ranges(task)] + largest
        ):
            problem = await self._problem(task, functools.partial(cases_at, workload, sizes, task.given))
            task.seconds_at[sizes_text(sizes)] = await self._time(task, best, problem)
        task.unchecked = joined_notes(covered, beyond)
        self._records.set_unchecked(task.stored.id, task.unchecked)

    def _timed_ranges(self, task: Task) -> list[Workload]:
        """Those that cost too much to check are left to the estimate."""
        seconds = min(_RANGE_SECONDS, _RANGE_SHARE * (self._settings.time_limit or math.inf))
        seconds /= _EMULATION_FACTOR if task.stored.target.emulated else 1
        workloads = [each.workload for each in size_ranges(task.stored.workload)]
        return [
            each
            for each in workloads
            if each.operations < task.stored.workload.operations or can_check(each, seconds)
        ]

    def _range_task(self, task: Task, workload: Workload, weight: float) -> Task:
        assert task.best
        stored, general = task.stored, task.best.schedule
        seed = hash((int(self._settings.seed), self._workshop.journal.run, stored.id))
        search = Search(
            workload,
            stored.target,
            threads=stored.threads,
            seed=seed,
            space=self._settings.space,
            packing=packing_of(general),
        )
        search.suggest([general.trace])
        inputs = zip(stored.workload.inputs, workload.inputs, strict=True)
        given = {new: task.given[old] for old, new in inputs if old in task.given}
        return _RangeTask(
            self._records.add_task(workload, task.key, stored.target, stored.threads, stored.mode),
            task.key,
            weight,
            search,
            _Lazy(lambda: self._problem(task, functools.partial(make_cases, workload, given))),
            failures=task.failures,
            examples=task.examples,
            devices=task.devices,
            borrowed=[general.trace.apply(workload)],
        )

    async def _problem(self, task: Task, cases: Callable[[], Sequence[Case]]) -> Problem:
        made = tuple(await self._compute("reference", cases))
        return Problem(made, task.stored.threads, self._settings.flush, task.streamed_bytes)

    async def _time(self, task: Task, best: Leader, problem: Problem) -> float:
        workload, sizes = task.stored.workload, problem.cases[0].sizes
        limit = max(task.time_limit, task.generous_limit(workload.at(sizes).operations))
        answer = await self._workshop.ask(Request(lambda: [RunInput(best.module, problem, None, limit)]))
        trial = self._workshop.journal.measured(best.module, answer.device, *answer.results)
        if trial.seconds:
            return trial.seconds
        assert trial.failure
        if trial.failure.cause in FAULTS_OF_THE_CODE:
            self._withhold(task, best.schedule, dict(sizes), trial)
        what = f"{workload.name} failed its check at {sizes_text(sizes)} on {task.key}"
        raise KernelError(printable_lines(f"{what} ({trial.failure.cause}): {trial.failure.message}"))

    def _withhold(self, task: Task, schedule: Schedule, sizes: Sizes, trial: Trial) -> None:
        """Store the failure with the schedule that served these sizes, in each task that could offer it."""
        stored, trace = task.stored, trace_at(schedule, sizes)
        owners = [stored] * (trace == trace_at(schedule, stored.workload.usual_sizes))
        for each in size_ranges(stored.workload):
            if is_within(sizes.values(), each.bounds):
                owners.append(
                    self._records.add_task(
                        each.workload, task.key, stored.target, stored.threads, stored.mode
                    )
                )
        for owner in owners:
            if record := self._records.with_trace(owner.id, trace):
                self._records.add_retrial(owner.id, record.id, trial, device_is_sound=True)
            else:
                self._records.add(owner.id, trace, trial)
