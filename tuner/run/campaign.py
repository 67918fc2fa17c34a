"""Tuning for one key: proposing, building, measuring and recording, all overlapping.

Each trial is a coroutine. They all run in one thread, so searches and the database need no locks; the pools'
own threads do the waiting.
"""

import asyncio
import itertools
from dataclasses import replace

from ...compiler import Schedule, Trace
from ...runtime.module.module import Module
from ..records.database import best_record
from ..records.rows import Trial
from .referee import Referee
from .task import Leader, Task, code_digest, normalised
from .workshop import Workshop

# A space that gives this many known kernels in a row counts as exhausted.
_DUPLICATES_IN_A_ROW = 200
# How many other shapes of a workload lend their best schedules to its search.
_SIMILAR_SHAPES = 4
# How many of the fastest stored records, and of the latest, a search learns from before it starts. Its model
# looks at no more than that. The others are looked up if they are proposed.
_REPLAYED = 64
# The fewest trials in flight: when measuring overlaps building, and when they alternate on shared cores.
_WINDOW, _WAVE = 6, 12


class Campaign:
    """The trials of all the tasks of one key, which share its devices and its budget."""

    def __init__(self, tasks: list[Task], workshop: Workshop, *, with_speed_up: bool) -> None:
        self._tasks = tasks
        self._workshop = workshop
        self._journal = workshop.journal
        self._records = workshop.journal.records
        self._referees = {task: Referee(task, workshop, with_speed_up=with_speed_up) for task in tasks}
        self._resumed: set[Task] = set()

    async def resume_all(self) -> None:
        """Read every task's records now. Otherwise each task's are read before its first trial."""
        await asyncio.gather(*map(self._resume, self._tasks))

    async def search(self, budget: float, *, alternate: bool) -> None:
        """Run trials until the budget or the spaces are used up.

        With `alternate`, candidates are proposed in batches, so that the search does not run on cores that
        are being measured.
        """
        running: set[asyncio.Task[None]] = set()
        try:
            while True:
                if not (alternate and running):
                    await self._fill(running, budget, alternate)
                if not running:
                    return
                done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                running -= done
                await asyncio.gather(*done)
        finally:
            for trial in running:
                trial.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def compare_with_plain(self) -> None:
        await asyncio.gather(*(referee.compare_with_plain() for referee in self._referees.values()))

    async def finish(self, seconds: float, *tasks: Task) -> None:
        """Hold the final race of each of these tasks' fastest candidates, for at most `seconds`."""
        await asyncio.gather(*(self._referees[task].decide(seconds) for task in tasks))

    async def _fill(self, running: set[asyncio.Task[None]], budget: float, alternate: bool) -> None:
        """Start enough trials to keep builders and devices busy. More would be proposed on stale results."""
        window = max(_WAVE if alternate else _WINDOW, 2 * self._workshop.size)
        # The first trial runs alone, since proposing a whole batch beside it would delay the first result.
        if not any(task.trials for task in self._tasks):
            window = 1
        for _ in range(window - len(running)):
            while open_tasks := [task for task in self._tasks if not task.exhausted]:
                if sum(task.trials + task.in_flight for task in self._tasks) >= budget:
                    return
                task = max(open_tasks, key=lambda task: task.expected_gain)
                if task not in self._resumed:
                    await self._resume(task)
                with self._journal.spending("search"):
                    schedules = [task.borrowed.pop()] if task.borrowed else task.search.propose(1)
                task.exhausted = not schedules
                if schedules and self._recall(task, schedules[0].trace):
                    await asyncio.sleep(0)  # A long history must not hold up Ctrl-C.
                elif schedules:
                    task.in_flight += 1
                    running.add(asyncio.create_task(self._try(task, *schedules)))
                    break
            await asyncio.sleep(0)  # Lets the build start, and finished trials be recorded.

    async def _resume(self, task: Task) -> None:
        """Teach the search what the stored records say, and make the stored best the first rival."""
        self._resumed.add(task)
        records, number = self._records, task.stored.id
        task.resumed = records.count(number)
        with self._journal.spending("search"):
            task.search.suggest(records.similar(task.stored, _SIMILAR_SHAPES))
            stored = task.stored
            if stored.mode == "streamed":
                # It may have been written by hand, and so lie outside the search's space.
                alone = best_record(records, stored.workload, stored.target, stored.threads, flush=False)
                task.borrowed += [alone[2]] if alone else []
        replayed = [*itertools.islice(records.ranked(number), _REPLAYED), *records.latest(number, _REPLAYED)]
        # A schedule that failed is built again, as the fault may have been a machine's or the compiler's.
        passed = {record.id: record for record in replayed if record.is_measured_here}
        for record, trace in records.traces(passed[each] for each in sorted(passed)):
            with self._journal.spending("search"):
                task.search.observe(trace, record.trial.seconds)
            await asyncio.sleep(0)
        await self._referees[task].choose_rival()
        for schedule, seconds in await self._referees[task].race_imported():
            task.search.observe(schedule.trace, seconds)

    def _recall(self, task: Task, trace: Trace) -> bool:
        """If this very schedule has passed before, tell the search its time."""
        with self._journal.spending("search"):
            record = self._records.with_trace(task.stored.id, trace)
            if record is None or not record.is_measured_here:
                return False
            task.search.observe(trace, record.trial.seconds)
        return True

    async def _try(self, task: Task, schedule: Schedule) -> None:
        trace = schedule.trace
        try:
            built = await self._workshop.build(task, schedule)
            failure = task.spills_needlessly(built.module) if built.module else built.failure
            if built.module is None or failure:
                self._record_failure(task, trace, self._journal.trial(failure=failure))
                seconds = None
            elif self._is_known(task, digest := code_digest(built.module)):
                earlier = task.timed[digest]
                seconds = await asyncio.shield(earlier) if isinstance(earlier, asyncio.Future) else earlier
                task.duplicates += 1
                task.duplicates_in_a_row += 1
                task.exhausted |= task.duplicates_in_a_row >= _DUPLICATES_IN_A_ROW
            else:
                pending = task.timed[digest] = asyncio.get_running_loop().create_future()
                seconds = task.timed[digest] = await self._time(task, schedule, built.module)
                pending.set_result(seconds)
            with self._journal.spending("search"):
                task.search.observe(trace, seconds)
        finally:
            task.in_flight -= 1

    def _is_known(self, task: Task, digest: str) -> bool:
        """Whether `task.timed` has this object code, once the database has been asked for it."""
        if digest not in task.timed and (record := self._records.with_code(task.stored.id, digest)):
            task.timed[digest] = record.trial.seconds
        return digest in task.timed

    async def _time(self, task: Task, schedule: Schedule, module: Module) -> float | None:
        answer, rival = await self._workshop.measure(task, module)
        [result] = answer.results
        trial = self._journal.measured(module, answer.device, result)
        if trial.failure:
            self._record_failure(task, schedule.trace, trial)
            return None
        seconds = normalised(result, rival)
        against = (rival.record, seconds / rival.seconds) if rival and result.ratio else None
        record = self._records.add(task.stored.id, schedule.trace, replace(trial, seconds=seconds), against)
        leader = Leader(record, schedule, module, seconds, trial.spread)
        task.promote(leader, result.ratio if rival is task.rival else None)
        task.count_trial(answer.device)
        self._journal.on_trial()
        return seconds

    def _record_failure(self, task: Task, trace: Trace, failed: Trial) -> None:
        self._records.add(task.stored.id, trace, failed)
        task.note(failed)
        task.count_trial(failed.device)
        self._journal.on_trial()
