"""Tuning for one key: proposing, building, measuring and recording, all overlapping.

Each trial is a coroutine. They all run in one thread, so searches and the database need no locks; the pools'
own threads do the waiting.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from ...compiler import Schedule
from ...compiler.building import plain_schedule
from ...rpc.measurement import Failure
from ...runtime.module.module import Module
from ..farm.builders import BuilderPool
from ..farm.device_pool import Answer, DevicePool, Request
from ..jobs import LOST, BuildInput, BuildResult, RunInput
from ..records.records import Records, Trial
from .task import LEADERS, Baseline, Leader, Task, code_digest, normalised, spread

# A space that gives this many known kernels in a row counts as exhausted.
_DUPLICATES_IN_A_ROW = 200
# How many other shapes of a workload lend their best schedules to its search.
_SIMILAR_SHAPES = 4
# A candidate that is this many times slower than the best stays out of the final race. The margin is wide
# because a clear loser gets only one sample, and a shared machine's speed can halve between two samples.
_FINAL_MARGIN = 3.0
# The final race ends once its winner is clear. A close one gets this many rounds, within these seconds.
_FINAL_ROUNDS, _SHORTEST_FINAL, _LONGEST_FINAL = 30, 0.3, 4.0
_BASELINE_SECONDS = 0.25
# The fewest trials in flight: when measuring overlaps building, and when they alternate on shared cores.
_WINDOW, _WAVE = 6, 12
# Failures that later runs remember. Any other may have been the machine's fault, so the candidate is retried.
_FAULTS_OF_THE_CODE = ("wrong_output", "crash")


@dataclass
class Journal:
    """What a run's campaigns share: the database, the clock, and the seconds spent on each activity."""

    records: Records
    run: int
    started: float
    on_trial: Callable[[], None]
    spent: dict[str, float] = field(default_factory=dict)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    @contextlib.contextmanager
    def spending(self, activity: str) -> Iterator[None]:
        before = time.perf_counter()
        try:
            yield
        finally:
            self.spent[activity] = self.spent.get(activity, 0.0) + time.perf_counter() - before


class Campaign:
    """The trials of all the tasks of one key, which share its devices and its budget."""

    def __init__(
        self, tasks: list[Task], builders: BuilderPool, devices: asyncio.Future[DevicePool], journal: Journal
    ) -> None:
        self._tasks = tasks
        self._builders = builders
        self._devices = devices
        self._journal = journal
        self._records = journal.records

    async def search(self, budget: float, *, alternate: bool) -> None:
        """Run trials until the budget or the spaces are used up.

        With `alternate`, candidates are proposed in batches, so that the search does not run on cores that
        are being measured.
        """
        await asyncio.gather(*map(self._resume, self._tasks))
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

    async def finish(self, seconds: float) -> None:
        """Hold the final race of each task's fastest candidates, for at most `seconds`."""
        await asyncio.gather(*(self._hold_final(task, seconds) for task in self._tasks))

    async def time_baselines(self) -> None:
        await asyncio.gather(*map(self._time_baseline, self._tasks))

    async def _fill(self, running: set[asyncio.Task[None]], budget: float, alternate: bool) -> None:
        """Start enough trials to keep builders and devices busy. More would be proposed on stale results."""
        devices = self._devices.result().size if self._devices.done() else 1
        window = max(_WAVE if alternate else _WINDOW, 2 * (self._builders.size + devices))
        # The first trial runs alone, since proposing a whole batch beside it would delay the first result.
        if not any(task.trials for task in self._tasks):
            window = 1
        for _ in range(window - len(running)):
            while open_tasks := [task for task in self._tasks if not task.exhausted]:
                if sum(task.trials + task.in_flight for task in self._tasks) >= budget:
                    return
                task = max(open_tasks, key=lambda task: task.expected_gain)
                with self._journal.spending("search"):
                    schedules = task.search.propose(1)
                task.exhausted = not schedules
                if schedules:
                    task.in_flight += 1
                    running.add(asyncio.create_task(self._try(task, *schedules)))
                    break
            await asyncio.sleep(0)  # Lets the build start, and finished trials be recorded.

    async def _resume(self, task: Task) -> None:
        """Replay the stored records into the search, and make the stored best the first rival."""
        with self._journal.spending("search"):
            task.search.suggest(self._records.similar(task.stored, _SIMILAR_SHAPES))
        for record in list(self._records.of(task.stored.id)):
            trial = record.trial
            # A schedule that failed is built again, as the fault may have been a machine's or the compiler's.
            if trial.failure and trial.failure.cause not in _FAULTS_OF_THE_CODE:
                continue
            if not trial.failure:
                with self._journal.spending("search"):
                    task.search.observe(trial.trace, trial.seconds)
            if trial.code_digest:
                task.timed[trial.code_digest] = trial.seconds
            task.resumed += 1
            await asyncio.sleep(0)  # A long history must not hold up Ctrl-C.
        # The compiler may have changed since, so the stored best has to pass again.
        for record, schedule in itertools.islice(self._records.fastest(task.stored), LEADERS):
            built = await self._build(task, schedule)
            failure = built.failure
            if built.module:
                failure = (await self._measure(task, built.module))[0].results[0].failure
            if failure:
                self._disqualify(task, record.id, failure)
            elif built.module and record.trial.seconds:
                task.promote(
                    Leader(record.id, schedule, built.module, record.trial.seconds, record.trial.spread)
                )
                return

    async def _try(self, task: Task, schedule: Schedule) -> None:
        trace = schedule.trace
        try:
            built = await self._build(task, schedule)
            if built.module is None:
                self._record_failure(task, Trial(trace, failure=built.failure))
                seconds = None
            elif spills := task.spills_needlessly(built.module):
                self._record_failure(task, Trial(trace, failure=spills))
                seconds = None
            elif (digest := code_digest(built.module)) in task.timed:
                earlier = task.timed[digest]
                seconds = await asyncio.shield(earlier) if isinstance(earlier, asyncio.Future) else earlier
                task.duplicates += 1
                task.duplicates_in_a_row += 1
                task.exhausted |= task.duplicates_in_a_row >= _DUPLICATES_IN_A_ROW
            else:
                pending = task.timed[digest] = asyncio.get_running_loop().create_future()
                seconds = task.timed[digest] = await self._time(
                    task, schedule, built.module, Trial(trace, digest)
                )
                pending.set_result(seconds)
            with self._journal.spending("search"):
                task.search.observe(trace, seconds)
        finally:
            task.in_flight -= 1

    async def _time(self, task: Task, schedule: Schedule, module: Module, trial: Trial) -> float | None:
        answer, rival = await self._measure(task, module)
        [result] = answer.results
        trial = replace(trial, device=answer.device, failure=result.failure)
        if result.failure or result.seconds is None:
            self._record_failure(task, trial)
            return None
        seconds = normalised(result, rival)
        trial = replace(
            trial, seconds=seconds, measured_seconds=result.seconds, spread=spread(result.samples)
        )
        record = self._records.add(
            task.stored.id,
            self._journal.run,
            self._journal.elapsed,
            trial,
            ratio=seconds / rival.seconds if rival and result.ratio else None,
            rival=rival.record if rival else None,
        )
        leader = Leader(record, schedule, module, seconds, trial.spread)
        task.promote(leader, result.ratio if rival is task.rival else None)
        task.count_trial(answer.device)
        self._journal.on_trial()
        return seconds

    def _record_failure(self, task: Task, failed: Trial) -> None:
        assert failed.failure
        self._records.add(task.stored.id, self._journal.run, self._journal.elapsed, failed)
        task.note(failed.failure)
        task.count_trial(failed.device)
        self._journal.on_trial()

    async def _hold_final(self, task: Task, seconds: float) -> None:
        """Race the fastest records, whichever run stored them, so that no lucky sample decides the best."""
        while finalists := await self._finalists(task):
            problem = await asyncio.shield(task.problem)
            inputs = [task.run_input(leader.module, problem, None) for leader in finalists]
            wanted = max(_SHORTEST_FINAL, _FINAL_ROUNDS * sum(leader.seconds for leader in finalists))
            answer = await self._ask(Request(inputs.copy, race_seconds=min(wanted, _LONGEST_FINAL, seconds)))
            timed = []
            for leader, result in zip(finalists, answer.results, strict=True):
                if result.failure and result.failure.cause == LOST:
                    return
                if result.failure:
                    self._disqualify(task, leader.record, result.failure)
                elif result.seconds:
                    timed.append(replace(leader, seconds=result.seconds, spread=spread(result.samples)))
            if timed:
                task.leaders = tuple(sorted(timed, key=lambda leader: leader.seconds))
                times = {leader.record: (leader.seconds, leader.spread) for leader in timed}
                self._records.set_final_times(task.stored.id, times)
                return

    async def _finalists(self, task: Task) -> list[Leader]:
        modules = {leader.record: leader.module for leader in task.leaders}
        finalists: list[Leader] = []
        for record, schedule in self._records.fastest(task.stored):
            seconds = record.trial.seconds
            assert seconds
            if record.id in task.barred:
                continue
            if len(finalists) == LEADERS or (finalists and seconds > _FINAL_MARGIN * finalists[0].seconds):
                break
            built = (
                BuildResult(modules[record.id]) if record.id in modules else await self._build(task, schedule)
            )
            if built.module:
                finalists.append(Leader(record.id, schedule, built.module, seconds))
            elif built.failure:
                self._disqualify(task, record.id, built.failure)
        return finalists

    async def _time_baseline(self, task: Task) -> None:
        """Time the plain schedule. It may take minutes, so a short limit and a lower bound will do."""
        if (best := task.best) is None:
            return
        plain = (await self._build(task, plain_schedule(task.stored.workload, task.stored.target))).module
        if plain is None:
            return
        limit = max(_BASELINE_SECONDS, 4 * best.seconds)
        problem = await asyncio.shield(task.problem)
        job = RunInput(plain, replace(problem, cases=problem.cases[:1]), best.module, limit)
        [result] = (await self._ask(Request(lambda: [job]))).results
        if result.seconds and not result.failure:
            task.baseline = Baseline(result.ratio or result.seconds / best.seconds, at_least=False)
        elif result.failure and result.failure.cause == "time_limit":
            task.baseline = Baseline(limit / best.seconds, at_least=True)

    def _disqualify(self, task: Task, record: int, failure: Failure) -> None:
        if failure.cause in _FAULTS_OF_THE_CODE:
            self._records.disqualify(record, failure)
        task.barred.add(record)
        task.leaders = tuple(leader for leader in task.leaders if leader.record != record)
        task.note(failure)

    async def _build(self, task: Task, schedule: Schedule) -> BuildResult:
        job = BuildInput(schedule, task.stored.target, task.stored.threads)
        return await asyncio.wrap_future(self._builders.submit(job))

    async def _measure(self, task: Task, module: Module) -> tuple[Answer, Leader | None]:
        problem = await asyncio.shield(task.problem)
        rival: Leader | None = None

        def inputs() -> list[RunInput]:
            nonlocal rival
            rival = task.rival
            return [task.run_input(module, problem, rival)]

        answer = await self._ask(Request(inputs))
        return answer, rival

    async def _ask(self, request: Request) -> Answer:
        devices = await asyncio.shield(self._devices)
        return await asyncio.wrap_future(devices.submit(request))
