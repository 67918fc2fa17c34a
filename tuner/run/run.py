"""One tuning run from start to finish, and its outcome."""

import asyncio
import contextlib
import functools
import logging
import math
import sys
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from ...compiler import Workload
from ...rpc.client.roster import Progress
from ...runtime.cores import pin
from ...runtime.errors import Error, KernelError, LeaseError
from ...runtime.targets.target import Target
from ..checking import Arrays, Case, check_fits, make_cases, unchecked
from ..farm.farm import Farm
from ..jobs import Problem
from ..records.records import Mode, StoredTask, timing_mode
from ..records.store import RecordStore
from ..records.writer import RecordWriter
from ..search import Search
from ..spaces import search_backend
from ..units import count, printable_lines
from .campaign import Campaign
from .delays import where_the_time_went
from .ranges import RangeTuning, share_of_ranges
from .task import Task
from .threads import in_order, in_thread, interruptible_result
from .workshop import Journal, Workshop

Value = TypeVar("Value")

# A workload's cases, and what they leave unchecked.
Reference = tuple[tuple[Case, ...], str | None]

# After Ctrl-C, how long the run's thread gets to finish the step that it is in.
_STOP_SECONDS = 2.0
# How often threads may take the GIL from each other during a run.
_SWITCH_SECONDS = 2e-4
# The share of a time limit that is kept for the final race, and the most that one workload's race needs.
_FINAL_SHARE, _FINAL_SECONDS = 0.15, 1.0
# How far past a time limit the comparison with the plain schedule may go. It takes that long only if the
# candidates are very slow, which is when it matters most.
_PLAIN_GRACE_SECONDS = 3.0


@dataclass(frozen=True)
class Entry:
    """A workload to tune, how often it is called, and any inputs that the user gave."""

    workload: Workload
    weight: float = 1.0
    inputs: Arrays | None = None


@dataclass(frozen=True)
class Outcome:
    tasks: list[Task]
    wall_seconds: float
    first_result_seconds: float | None
    # Seconds by activity. They overlap, so they add up to more than the wall time.
    spent: dict[str, float]
    interrupted: bool
    # What ended the run early, or left a workload without a kernel.
    error: Error | None

    @property
    def trials(self) -> int:
        return sum(task.trials for task in self.tasks)

    @property
    def failures(self) -> Counter[str]:
        return sum((task.failures for task in self.tasks), Counter())

    @property
    def devices(self) -> Counter[str]:
        return sum((task.devices for task in self.tasks), Counter())


class Run:
    """Tunes workloads for every key of a farm, on an event loop in a thread of its own.

    That way Ctrl-C never lands in the middle of a step, the caller's thread is not pinned to other cores, and
    a caller that already has an event loop, such as a notebook, can use it.
    """

    def __init__(
        self,
        farm: Farm,
        entries: Sequence[Entry],
        started: float,
        on_trial: Callable[[list[Task]], None] = lambda _: None,
        *,
        with_baseline: bool = False,
    ) -> None:
        for entry in entries:
            check_fits(entry.workload)
        self._with_baseline = with_baseline
        self._farm = farm
        self._settings = farm.settings
        self._entries = entries
        self._started = started
        self._on_trial = on_trial
        self._references: list[Future[Reference]] = []
        self._tasks: list[Task] = []
        self._errors: list[Error] = []
        self._first_result: float | None = None
        self._start_other_builders: Callable[[], None] = lambda: None
        self._stop: Future[None] = Future()

    def execute(self) -> Outcome:
        records = RecordWriter(RecordStore(self._settings.database_file, writable=True))
        self._journal = Journal(records, 0, self._started, self._after_trial)

        def work() -> None:
            with _switching_often():
                asyncio.run(self._until_stopped())

        finished = in_thread(work)
        try:
            interruptible_result(finished)
        except KeyboardInterrupt:
            self._stop.set_result(None)
            with contextlib.suppress(TimeoutError):
                finished.result(_STOP_SECONDS)
        except Error as error:
            if not any(task.trials for task in self._tasks):
                raise
            self._errors.append(error)
        finally:
            records.close()
        interrupted = self._stop.done()
        if not interrupted and (missing := self._missing_kernel_error()):
            self._errors.append(missing)
        if not interrupted:
            self._warn_of_doubts()
        return Outcome(
            self._tasks,
            self._journal.elapsed,
            self._first_result,
            self._journal.spent,
            interrupted,
            next(iter(self._errors), None),
        )

    async def _until_stopped(self) -> None:
        tuning = asyncio.create_task(self._tune())
        loop = asyncio.get_running_loop()

        def cancel(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has just closed by itself.
                loop.call_soon_threadsafe(tuning.cancel)

        self._stop.add_done_callback(cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await tuning

    async def _tune(self) -> None:
        farm, journal = self._farm, self._journal
        self._prepare()
        async with self._until(self._latest_start()) as deadline:
            targets = await asyncio.wrap_future(in_thread(farm.find_targets))
            # One thread opens all the pools, because they share the connection that the first one makes.
            pools = in_order([functools.partial(farm.open_devices, key, self._progress) for key in targets])
            self._start_other_builders = await asyncio.wrap_future(in_thread(farm.start_builders))
        if deadline.expired():
            raise LeaseError("the time limit passed before a device and a builder were ready.")
        journal.run = journal.records.add_run()
        campaigns = [
            self._campaign(key, target, Workshop(farm.builders, asyncio.wrap_future(pool), journal))
            for (key, target), pool in zip(targets.items(), pools, strict=True)
        ]
        try:
            await asyncio.gather(*campaigns)
        finally:
            journal.spent["build"] = farm.builders.busy_seconds
            journal.spent["measure"] = farm.measuring_seconds
            with contextlib.suppress(Error):  # If the disk is full, that is already being reported.
                journal.records.set_spent(journal.run, {**journal.spent, "wall": journal.elapsed})

    def _latest_start(self) -> float:
        """How old the run may be when its devices and its first builder are ready."""
        return self._settings.time_limit or math.inf

    async def _campaign(self, key: str, target: Target, workshop: Workshop) -> None:
        """All the work for one key."""
        threads = self._threads(key, target)
        tasks = []
        for entry, cases in zip(self._entries, self._references, strict=True):
            tasks.append(self._new_task(entry, cases, key, target, threads))
            self._tasks.append(tasks[-1])
        campaign = Campaign(tasks, workshop, with_speed_up=self._with_baseline)
        budget, whole_limit = self._settings.budget, self._settings.time_limit or math.inf
        share = share_of_ranges([entry.workload for entry in self._entries], target, budget / len(tasks))
        limit, alternate = (1 - share) * whole_limit, not self._farm.quiet_cores
        reserve = min(_FINAL_SHARE * limit, _FINAL_SECONDS * len(self._entries))
        try:
            async with self._until(limit - reserve):
                await campaign.resume_all()
                await campaign.search((1 - share) * budget, alternate=alternate)
            async with self._until(limit + _PLAIN_GRACE_SECONDS):
                await campaign.compare_with_plain()
            # A final race that has begun may run a little over: cutting it short would waste it.
            async with self._until(limit + _FINAL_SECONDS / 2):
                await campaign.finish(max(reserve, limit - self._journal.elapsed) / 2 / len(tasks), *tasks)
            ranges = RangeTuning(workshop, self._settings, self._compute)
            if share:
                seconds = {task: task.weight * task.best.seconds for task in tasks if task.best}
                async with self._until((1 - share / 3) * whole_limit):
                    await ranges.search(
                        seconds, budget - sum(task.trials for task in tasks), alternate=alternate
                    )
            async with self._until(whole_limit + _PLAIN_GRACE_SECONDS):
                for task in tasks:
                    await ranges.conclude(task)
        except LeaseError as error:
            self._errors.append(error)  # The other keys go on.

    @contextlib.asynccontextmanager
    async def _until(self, elapsed: float) -> AsyncIterator[asyncio.Timeout]:
        """Cancel the block, with no error, once the run is `elapsed` seconds old."""
        deadline = asyncio.timeout(elapsed - self._journal.elapsed if elapsed < math.inf else None)
        try:
            async with deadline:
                yield deadline
        except TimeoutError:
            if not deadline.expired():  # It is a user's builder or runner that gave up.
                raise

    async def _compute(self, activity: str, function: Callable[[], Value]) -> Value:
        """Call a function that keeps this machine busy, but not while its cores are being measured."""

        def call() -> Value:
            with self._farm.cores_for_building(), self._journal.spending(activity):
                return function()

        return await asyncio.wrap_future(in_thread(call))

    def _prepare(self) -> None:
        """Start computing the references, while the devices and builders start."""

        def compute(entry: Entry) -> Reference:
            with self._journal.spending("reference"):
                cases = make_cases(entry.workload, entry.inputs)
                return cases, unchecked(entry.workload, cases)

        self._references = in_order([functools.partial(compute, entry) for entry in self._entries])

    def _threads(self, key: str, target: Target) -> int:
        threads = search_backend(target).threads(self._settings.threads)
        if threads > target.cores:
            logging.getLogger("kernelfarm").warning(
                "%d threads will share the %s of %s, so expect slow and noisy times.",
                *(threads, count(target.cores, "core"), key),
            )
        return threads

    def _new_task(
        self, entry: Entry, cases: Future[Reference], key: str, target: Target, threads: int
    ) -> Task:
        async def problem() -> Problem:
            ready, task.unchecked = await asyncio.wrap_future(cases)
            self._journal.records.set_unchecked(stored.id, task.unchecked)
            return Problem(ready, threads, self._settings.flush)

        mode = timing_mode(target, self._settings.flush)
        stored, search = self._open_search(entry.workload, key, target, threads, mode)
        task = Task(
            stored, key, entry.weight, search, asyncio.create_task(problem()), given=entry.inputs or {}
        )
        return task

    def _open_search(
        self, workload: Workload, key: str, target: Target, threads: int, mode: Mode
    ) -> tuple[StoredTask, Search]:
        settings = self._settings
        with self._journal.spending("search"):
            # Runs that share a database, and keys with one target, would otherwise try the same candidates.
            seed = hash((int(settings.seed), self._journal.run, len(self._tasks)))
            search = Search(workload, target, threads=threads, seed=seed, space=settings.space)
        return self._journal.records.add_task(workload, key, target, threads, mode), search

    def _progress(self, key: str) -> Progress:
        """With several workloads, the best time is that of calling each as often as its weight says."""
        tasks = [task for task in self._tasks if task.key == key]
        times = [task.weight * best.seconds for task in tasks if (best := task.best)]
        name = ", ".join(dict.fromkeys(entry.workload.name for entry in self._entries))
        seconds = sum(times) if len(times) == len(self._entries) else None
        return Progress(name, sum(task.trials for task in tasks), seconds)

    def _after_trial(self) -> None:
        if self._first_result is None:
            self._first_result = self._journal.elapsed
            self._start_other_builders()
            # Starting up used every core. From here on the search keeps off the measured ones.
            pin(self._farm.quiet_cores)
        self._on_trial(self._tasks)

    def _warn_of_doubts(self) -> None:
        warn = logging.getLogger("kernelfarm").warning
        for task in (task for task in self._tasks if task.best):
            what = printable_lines(f"{task.stored.workload.name} on {task.key}")
            if task.awaits_plain:
                warn("the run ended before %s was compared with the plain schedule.", what)
            if task.is_disturbed:
                warn(
                    "the timing of %s was disturbed, and is unreliable. Is other work using its device?", what
                )

    def _missing_kernel_error(self) -> Error | None:
        task = next((task for task in self._tasks if not task.best), None)
        return self._why_no_kernel(task) if task else None

    def _why_no_kernel(self, task: Task) -> Error:
        what = f"{task.stored.workload.name} on {task.key}"
        if not task.failures:
            reason = f"none finished. {where_the_time_went(task, self._journal.elapsed, self._journal.spent)}"
            if task.exhausted:
                reason = "each of its kernels failed in an earlier run. `kernelfarm report` gives the causes"
            return Error(f"no trial of {what} passed: {reason}.")
        causes = (
            f"\n  {times} {cause}, such as: {task.examples[cause]}" for cause, times in task.failures.items()
        )
        advice = (
            f"\nCode that passed before failed on {device}, so suspect that device. Its records are kept."
            for device in sorted(task.suspects)
        )
        return KernelError(f"every candidate for {what} failed:{''.join(causes)}{''.join(advice)}")


@contextlib.contextmanager
def _switching_often() -> Iterator[None]:
    """A device's reply passes through several threads. By default each would wait 5 ms for the GIL."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(min(before, _SWITCH_SECONDS))
    try:
        yield
    finally:
        if before > _SWITCH_SECONDS:  # Otherwise another run set it, and restores it.
            sys.setswitchinterval(before)
