"""Spreading measurements over all the devices of a key, as they come and go."""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass

from ... import rpc
from ...rpc.measurement import RunResult
from ...runtime.errors import LeaseError
from ...runtime.targets.target import Target
from ..jobs import LOST, RunInput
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


@dataclass(frozen=True)
class Answer:
    device: str
    inputs: list[RunInput]
    results: list[RunResult]


class DevicePool:
    """A thread for each device, all taking jobs from one queue, each while it has its device's lease."""

    def __init__(self, wait: float) -> None:
        self._wait = wait
        self._queue: JobQueue[Request, Answer] = JobQueue()
        self._runners: dict[str, DeviceRunner] = {}
        self._threads: dict[str, threading.Thread] = {}
        # For each leased device, when it last answered.
        self._held: dict[str, float] = {}
        self._busy: dict[str, float] = {}

    @property
    def size(self) -> int:
        return max(1, len(self._held))

    @property
    def busy_seconds(self) -> float:
        return sum(list(self._busy.values()))

    def submit(self, request: Request) -> Future[Answer]:
        return self._queue.submit(request)

    def add(self, name: str, runner: DeviceRunner, *, batch: int = 1, lock: CoreLock | None = None) -> None:
        self._runners[name] = runner
        self._threads[name] = threading.Thread(
            target=self._serve, args=(name, runner, batch, lock), daemon=True
        )
        self._threads[name].start()

    def follow(
        self, client: rpc.Client, key: str, target: Target, add: Callable[[rpc.DeviceInfo], None]
    ) -> None:
        """Call `add` for each device of the key that is or comes online, and stop if none can be leased."""
        threading.Thread(target=self._follow, args=(client, key, target, add), daemon=True).start()

    def close(self) -> None:
        self._queue.close(CancelledError())
        for runner in list(self._runners.values()):
            runner.close()

    def _follow(
        self, client: rpc.Client, key: str, target: Target, add: Callable[[rpc.DeviceInfo], None]
    ) -> None:
        # These count polls and not clock time, so that waiting out a tracker's outage is not charged to them.
        starved = offline = 0.0
        try:
            while not self._queue.closed.is_set():
                listed = [device for device in client.status().devices if device.key == key]
                usable = [
                    device for device in listed if is_online(device) and _is_like(device.target, target)
                ]
                for device in usable:
                    if not (device.name in self._threads and self._threads[device.name].is_alive()):
                        add(device)
                starved = starved + _POLL_SECONDS if not self._held and self._queue.wait(0) else 0.0
                offline = 0.0 if usable or self._held else offline + _POLL_SECONDS
                if starved > self._wait or offline > min(self._wait, OFFLINE_SECONDS):
                    raise LeaseError(
                        f"no device of the key {key!r} could be had for {max(starved, offline):.0f} s: "
                        f"{'; '.join(map(_describe, listed)) or 'none is listed'}."
                    )
                self._queue.closed.wait(_POLL_SECONDS)
        except BaseException as error:
            self._queue.close(error)

    def _serve(self, name: str, runner: DeviceRunner, batch: int, lock: CoreLock | None) -> None:
        try:
            while not self._queue.closed.is_set() and runner.acquire(self._wait):
                self._held[name] = time.monotonic()
                try:
                    self._work(name, runner, batch, lock)
                finally:
                    del self._held[name]
                    runner.release()
                self._queue.wait()
        except LeaseError:
            pass  # The device is unknown just now, or the tracker is away. `_follow` decides what that means.
        except BaseException as error:
            self._queue.close(error)
        finally:
            runner.close()

    def _work(self, name: str, runner: DeviceRunner, batch: int, lock: CoreLock | None) -> None:
        """Take jobs until the device is lost or others want it."""
        ask_at = time.monotonic() + _SHORTEST_LEASE_SECONDS

        def is_over() -> bool:
            nonlocal ask_at
            if time.monotonic() < ask_at:
                return False
            ask_at = time.monotonic() + _POLL_SECONDS
            return runner.is_wanted()

        while not self._queue.closed.is_set() and not is_over():
            if self._queue.wait(_POLL_SECONDS):
                with lock.take("measure") if lock else contextlib.nullcontext():
                    while jobs := self._queue.take(batch, alone=lambda work: work.race_seconds is not None):
                        if not self._measure(name, runner, jobs) or is_over():
                            return

    def _measure(self, name: str, runner: DeviceRunner, jobs: list[Job[Request, Answer]]) -> bool:
        """Run a batch, and tell whether the device is still there."""
        started = time.perf_counter()
        try:
            asked = [job.work.inputs() for job in jobs]
            inputs = [each for group in asked for each in group]
            race_seconds = jobs[0].work.race_seconds
            results = iter(runner.run(inputs) if race_seconds is None else runner.race(inputs, race_seconds))
        except BaseException as error:
            for job in jobs:
                job.fail(error)
            raise
        self._busy[name] = self._busy.get(name, 0.0) + time.perf_counter() - started
        present = True
        for job, group in zip(jobs, asked, strict=True):
            answer = Answer(name, group, [next(results) for _ in group])
            lost = any(result.failure and result.failure.cause == LOST for result in answer.results)
            present &= not lost
            if not (lost and self._queue.retry(job, alive_at=self._held[name])):
                job.finish(answer)
        self._held[name] = time.monotonic()
        return present


def is_online(device: rpc.DeviceInfo) -> bool:
    return device.state in ("idle", "leased") and not device.draining


def _is_like(reported: Target | None, target: Target) -> bool:
    """Another kind of device under the same key is not used: its times would not compare."""
    return reported is not None and (reported.identity, reported.emulated) == (
        target.identity,
        target.emulated,
    )


def _describe(device: rpc.DeviceInfo) -> str:
    holder = f" to {device.holder}" if device.holder else ""
    return f"{device.name} is {device.state}{holder}" + (
        f" ({device.last_error})" if device.last_error else ""
    )
