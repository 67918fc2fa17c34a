"""Spreading measurements over all the devices of a key, as they come and go."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field

from ... import rpc
from ...rpc.client.roster import Progress, Roster
from ...rpc.measurement import Cause, RunResult
from ...rpc.transport.text import printable
from ...runtime.errors import Error, LeaseError
from ...runtime.targets.target import Target
from ..jobs import Problem, RunInput
from .health import DeviceHealth, Inquiry, loss_in
from .queues import CoreLock, Job, JobQueue
from .runners import DeviceRunner

# How long a run goes on when none of its devices is online: time for a board to reboot.
OFFLINE_SECONDS = 60.0
_POLL_SECONDS = 0.5
# A lease is kept at least this long, so that two runs do not thrash by passing a device back and forth.
_SHORTEST_LEASE_SECONDS = 1.0


@dataclass(frozen=True)
class Request:
    """A job for whichever device is free first."""

    # Called when a device is free, so that the rival is the best at that moment.
    inputs: Callable[[], list[RunInput]]
    # If given, the inputs are raced against each other for about this long.
    race_seconds: float | None = None
    # Whether passing the time limit is an answer like any other, which casts no doubt on the device.
    may_time_out: bool = False


@dataclass(frozen=True)
class Answer:
    device: str
    inputs: list[RunInput]
    results: list[RunResult]


@dataclass(frozen=True)
class _Errand:
    """A request on its way from device to device."""

    request: Request
    inquiry: Inquiry = field(default_factory=Inquiry)

    @property
    def is_race(self) -> bool:
        return self.request.race_seconds is not None


class DevicePool:
    """A thread for each device, all taking jobs from one queue, each while it has its device's lease."""

    def __init__(self, wait: float) -> None:
        self._wait = wait
        self._queue: JobQueue[_Errand, Answer] = JobQueue()
        self._runners: dict[str, DeviceRunner] = {}
        self._threads: dict[str, threading.Thread] = {}
        # For each leased device, when it last answered.
        self._held: dict[str, float] = {}
        self._busy: dict[str, float] = {}
        # Only a lab's devices are cross-checked. A user's own runner gets the jobs of the search and no more.
        self._client: rpc.Client | None = None
        self._online: list[str] = []
        self._roster: Roster | None = None
        # The devices whose requests an admin has cancelled, and what it said.
        self._cancelled: dict[str, str] = {}
        self._retry_at: dict[str, float] = {}
        self._is_lending = False
        self._health = DeviceHealth(self._publish)

    @property
    def size(self) -> int:
        return max(1, len(self._held))

    @property
    def busy_seconds(self) -> float:
        return sum(list(self._busy.values()))

    @contextlib.contextmanager
    def lending(self) -> Iterator[str | None]:
        """Hand the devices back, and give the name of one that it held, and so had not set aside.

        The tracker does not count a client's own request as another that is waiting.
        """
        name = next(iter(list(self._held)), None)
        self._is_lending = True
        try:
            yield name
        finally:
            self._is_lending = False

    def forget(self, problem: Problem) -> None:
        self._health.forget(problem)

    def submit(self, request: Request) -> Future[Answer]:
        return self._queue.submit(_Errand(request))

    def add(self, name: str, runner: DeviceRunner, *, batch: int = 1, lock: CoreLock | None = None) -> None:
        self._runners[name] = runner
        self._threads[name] = threading.Thread(
            target=self._serve, args=(name, runner, batch, lock), daemon=True
        )
        self._threads[name].start()

    def follow(
        self,
        client: rpc.Client,
        key: str,
        target: Target,
        add: Callable[[rpc.DeviceInfo], None],
        *,
        priority: int = 0,
        progress: Callable[[], Progress] = Progress,
    ) -> None:
        """Call `add` for each device that is or comes on the run's roster, and stop if none can be leased."""
        self._client = client
        self._roster = roster = Roster(client, key, priority, progress)
        threading.Thread(target=self._follow, args=(roster, key, target, add), daemon=True).start()

    def close(self) -> None:
        self._queue.close(CancelledError())
        for part in (self._roster, *self._runners.values()):
            if part:
                part.close()

    def _follow(
        self, roster: Roster, key: str, target: Target, add: Callable[[rpc.DeviceInfo], None]
    ) -> None:
        starved = offline = 0.0
        try:
            while not self._queue.closed.is_set():
                # Waiting out a tracker's outage is not charged to either count.
                if (waited := roster.wait(_POLL_SECONDS)) is None:
                    continue
                self._enlist(roster, target, add)
                while jobs := self._queue.take(1, suits=lambda errand: bool(self._witness(errand))):
                    self._settle(*jobs)
                in_service = [name for name in self._online if not self._health.cause(name)]
                starved = starved + waited if not self._held and self._queue.wait(0) else 0.0
                offline = 0.0 if in_service or self._held else offline + waited
                if starved > self._wait or offline > min(self._wait, OFFLINE_SECONDS):
                    raise self._starvation(key, max(starved, offline))
        except BaseException as error:
            self._queue.close(error)

    def _enlist(self, roster: Roster, target: Target, add: Callable[[rpc.DeviceInfo], None]) -> None:
        for notice in roster.take_notices():
            if notice.cancelled:
                self._cancelled[notice.device] = notice.text
            logging.getLogger("kernelfarm").warning("%s", printable(notice.text))
        alike = [device for device in roster.devices.values() if _is_like(device.target, target)]
        usable = [device for device in alike if device.name not in self._cancelled]
        if alike and not usable:
            raise LeaseError(printable(self._cancelled[alike[0].name]))
        self._online = [device.name for device in usable]
        for device in usable:
            thread = self._threads.get(device.name)
            # A device that has just refused a request is not asked again at once.
            if not (thread and thread.is_alive()) and time.monotonic() > self._retry_at.get(device.name, 0.0):
                add(device)

    def _starvation(self, key: str, seconds: float) -> LeaseError:
        assert self._client
        listed = [device for device in self._client.status().devices if device.key == key]
        return LeaseError(
            f"no device of the key {key!r} could be had for {seconds:.0f} s: "
            f"{'; '.join(map(self._describe, listed)) or 'none is listed'}."
        )

    def _serve(self, name: str, runner: DeviceRunner, batch: int, lock: CoreLock | None) -> None:
        try:
            while not self._queue.closed.wait(self._health.seconds_to_retest(name)):
                if not runner.acquire(self._wait):
                    break
                try:
                    if self._is_admitted(name, runner, lock):
                        self._held[name] = time.monotonic()
                        self._work(name, runner, batch, lock)
                finally:
                    self._held.pop(name, None)
                    runner.release()
                self._queue.wait()
                if self._roster and name not in self._online:
                    break
        except LeaseError:
            # The device is unknown just now, or the tracker is away. `_follow` decides what that means.
            self._retry_at[name] = time.monotonic() + _POLL_SECONDS
        except BaseException as error:
            self._queue.close(error)
        finally:
            runner.close()

    def _is_admitted(self, name: str, runner: DeviceRunner, lock: CoreLock | None) -> bool:
        if not self._health.cause(name):
            return True
        with _measuring(lock):
            return self._health.retest(name, runner)

    def _work(self, name: str, runner: DeviceRunner, batch: int, lock: CoreLock | None) -> None:
        """Take jobs until the device is lost or set aside, or others want it."""
        ask_at = time.monotonic() + _SHORTEST_LEASE_SECONDS
        suits = functools.partial(self._suits, name)

        def is_over() -> bool:
            nonlocal ask_at
            if self._health.cause(name) or self._is_lending:
                return True
            if time.monotonic() < ask_at:
                return False
            if self._roster and (is_wanted := self._roster.is_wanted(name)) is not None:
                return is_wanted
            ask_at = time.monotonic() + _POLL_SECONDS
            return runner.is_wanted()

        while not self._queue.closed.is_set() and not is_over():
            if self._queue.wait(_POLL_SECONDS, suits):
                with _measuring(lock):
                    while jobs := self._queue.take(batch, lambda errand: errand.is_race, suits):
                        if not self._measure(name, runner, jobs) or is_over():
                            return

    def _suits(self, name: str, errand: _Errand) -> bool:
        """A job never returns to a device that failed it, nor to one that lost it while there is another."""
        inquiry = errand.inquiry
        if name in inquiry.failed_on or self._health.cause(name):
            return False
        return name not in inquiry.lost_on or not set(self._held) - {*inquiry.lost_on, *inquiry.failed_on}

    def _measure(self, name: str, runner: DeviceRunner, jobs: list[Job[_Errand, Answer]]) -> bool:
        """Run a batch, and tell whether the device is still there."""
        started = time.perf_counter()
        present = True
        try:
            asked = [job.work.inquiry.inputs or job.work.request.inputs() for job in jobs]
            inputs = [each for group in asked for each in group]
            race_seconds = jobs[0].work.request.race_seconds
            results = iter(runner.run(inputs) if race_seconds is None else runner.race(inputs, race_seconds))
            for job, group in zip(jobs, asked, strict=True):
                confirmed = job.work.inquiry.confirm(runner, [next(results) for _ in group])
                present &= not loss_in(confirmed)
                self._conclude(runner, job, Answer(name, group, confirmed))
        except BaseException as error:
            for job in jobs:
                job.fail(error)
            raise
        self._busy[name] = self._busy.get(name, 0.0) + time.perf_counter() - started
        self._held[name] = time.monotonic()
        return present

    def _conclude(self, runner: DeviceRunner, job: Job[_Errand, Answer], answer: Answer) -> None:
        """Finish a job with a device's answer, or pass it on if the device may be at fault."""
        name, inquiry, inputs, results = answer.device, job.work.inquiry, answer.inputs, answer.results
        causes = {result.failure.cause for result in results if result.failure}
        expected = {Cause.TIME_LIMIT} if job.work.request.may_time_out else set()
        if loss := loss_in(results):
            self._health.note_loss(name, inquiry, loss)
            self._retry(job, answer)
            return
        if self._client:
            self._health.note_passes(name, inquiry, inputs, results)
        if not self._client or causes <= expected:
            job.finish(answer)
        elif self._health.examine(name, runner, inquiry, inputs, results, alone=self._online == [name]):
            self._settle(job)
        else:
            self._retry(job, answer)

    def _retry(self, job: Job[_Errand, Answer], answer: Answer) -> None:
        """The attempts are counted, since it may be this very job that breaks each device that runs it."""
        if not self._queue.retry(job, alive_at=self._held[answer.device]):
            job.finish(answer)

    def _settle(self, job: Job[_Errand, Answer]) -> None:
        """Finish a job that has failed, unless another device has yet to give its opinion."""
        if witness := self._witness(job.work):
            job.finish(Answer(witness, job.work.inquiry.inputs, job.work.inquiry.failed_on[witness]))
        else:
            self._queue.put_back(job)

    def _witness(self, errand: _Errand) -> str | None:
        return self._health.witness(errand.inquiry, self._online, list(self._held))

    def _publish(self, name: str, cause: str | None) -> None:
        # The run has warned its user already, so it can do without a tracker that is away or too old.
        with contextlib.suppress(Error):
            if self._client:
                self._client.set_aside(name, cause)

    def _describe(self, device: rpc.DeviceInfo) -> str:
        if cause := self._health.cause(device.name):
            return f"{device.name} is set aside, because {cause}"
        holder = f" to {device.holder}" if device.holder else ""
        error = f" ({device.last_error})" if device.last_error else ""
        return f"{device.name} is {device.state}{holder}{error}"


def _measuring(lock: CoreLock | None) -> contextlib.AbstractContextManager[None]:
    return lock.take("measure") if lock else contextlib.nullcontext()


def _is_like(reported: Target | None, target: Target) -> bool:
    """Another kind of device under the same key is not used: its times would not compare."""
    return reported is not None and (reported.identity, reported.emulated) == (
        target.identity,
        target.emulated,
    )
