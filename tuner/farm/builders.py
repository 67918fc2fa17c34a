"""Building candidates, several at a time and away from the cores that are being measured."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from pathlib import Path

from ...rpc.measurement import Failure
from ...runtime.errors import ArgumentError
from ..jobs import BUILD_FAILED, LOST, Builder, BuildInput, BuildResult
from .child import RemoteObject, WorkerLostError
from .placement import Cores
from .queues import CoreLock, Job, JobQueue

_BUILD_SECONDS = 120.0
# How often an idle builder's thread looks whether it has been dismissed.
_POLL_SECONDS = 0.5
# LLVM leaks memory, so a builder process is retired after this many builds.
_BUILDS_PER_WORKER = 400


class WorkerBuilder:
    """A Builder in another process, local or on Ray, which is replaced when it dies or is due to retire."""

    def __init__(self, start: Callable[[], RemoteObject]) -> None:
        self._start = start
        self._worker: RemoteObject | None = None
        self._builds = 0
        self._closed = False
        self._loss = ""
        # Whether it has a process that has answered.
        self.ready = False
        self.dismissed = False
        self.cores: Cores = frozenset()

    def launch(self) -> RemoteObject:
        """Start the process without waiting for it."""
        worker = self._worker = self._worker or self._start()
        if self._closed:
            self.close()
        return worker

    def get_ready(self) -> bool:
        """Start the process if there is none, and return whether it answers. One that does not is ended."""
        from ...compiler import extension_modules

        path = [str(Path(folder).absolute()) for folder in sys.path]
        modules = [name for name in extension_modules() if _importable(name)]
        try:
            self.launch().call("extend", path, modules, timeout=_BUILD_SECONDS)
        except WorkerLostError as error:
            self._loss = str(error)
            self._retire()
        else:
            self.ready = True
        return self.ready

    def wait_for_turn(self) -> bool:
        """Wait until it may take a job. False means that it never will again."""
        return not self.dismissed

    def dismiss(self) -> None:
        """Take no more jobs. A build that is under way is finished first."""
        self.dismissed = True
        if not self.ready:
            self.close()

    def build(self, inputs: list[BuildInput], /) -> list[BuildResult]:
        return [self._build(job) for job in inputs]

    def close(self) -> None:
        self._closed = True
        self._retire()

    def _build(self, job: BuildInput) -> BuildResult:
        from ...compiler import extension_modules

        if not all(map(_importable, extension_modules())):
            from .build_worker import build_one

            return build_one(job)
        if not (self.ready or self.get_ready()):
            return BuildResult(failure=Failure(LOST, f"while starting a builder, {self._loss}"))
        texts = job.schedule.workload.to_json(), job.schedule.trace.to_json()
        try:
            result: BuildResult = self.launch().call(
                "build", *texts, job.target, job.threads, self.cores, timeout=_BUILD_SECONDS
            )
        except WorkerLostError as error:
            self._retire()
            return BuildResult(failure=Failure(LOST, f"while building, {error}"))
        self._builds += 1
        if self._builds % _BUILDS_PER_WORKER == 0:
            self._retire()
        return result

    def _retire(self) -> None:
        worker, self._worker, self.ready = self._worker, None, False
        if worker:
            worker.close()


def _importable(module: str) -> bool:
    """Whether a builder process may import a module. Importing the user's script would run it again."""
    return not module.startswith("__")


class BuilderPool:
    """A thread for each builder, all taking jobs from one queue."""

    def __init__(self) -> None:
        self._queue: JobQueue[BuildInput, BuildResult] = JobQueue()
        self._threads: list[threading.Thread] = []
        self._busy: list[float] = []

    @property
    def size(self) -> int:
        return sum(thread.is_alive() for thread in self._threads)

    @property
    def busy_seconds(self) -> float:
        return sum(self._busy)

    def submit(self, job: BuildInput) -> Future[BuildResult]:
        return self._queue.submit(job)

    def add(
        self, builder: Builder, *, batch: int = 1, lock: CoreLock | None = None, idle_only: bool = False
    ) -> None:
        """Start serving jobs with a builder.

        One that shares cores with a device needs their `lock`. With `idle_only`, it gives them up as soon as
        a measurement waits, and otherwise only once the queue is empty.
        """
        self._busy.append(0.0)
        arguments = (len(self._threads), builder, batch, lock, idle_only)
        self._threads.append(threading.Thread(target=self._serve, args=arguments, daemon=True))
        self._threads[-1].start()

    def close(self, error: BaseException | None = None) -> None:
        """Fail the waiting jobs and all later ones."""
        self._queue.close(error or CancelledError())

    def _serve(self, slot: int, builder: Builder, batch: int, lock: CoreLock | None, idle_only: bool) -> None:
        def cores_held() -> contextlib.AbstractContextManager[None]:
            return lock.take("build") if lock else contextlib.nullcontext()

        worker = builder if isinstance(builder, WorkerBuilder) else None

        def has_turn() -> bool:
            return not self._queue.closed.is_set() and (worker is None or worker.wait_for_turn())

        jobs: list[Job[BuildInput, BuildResult]] = []
        try:
            if worker:
                worker.get_ready()
            while has_turn():
                if not self._queue.wait(_POLL_SECONDS):
                    continue
                with cores_held():
                    while has_turn() and (jobs := self._queue.take(batch)):
                        started = time.perf_counter()
                        self._build(builder, jobs)
                        self._busy[slot] += time.perf_counter() - started
                        if idle_only and lock and lock.measuring_waits:
                            break
            if worker and worker.dismissed:
                worker.close()
        except BaseException as error:
            self._queue.close(error)
            for job in jobs:
                job.fail(error)

    def _build(self, builder: Builder, jobs: list[Job[BuildInput, BuildResult]]) -> None:
        # A lost node takes its idle builders along. A job must not spend its attempts on finding them.
        retried = any(job.attempts for job in jobs)
        if retried and isinstance(builder, WorkerBuilder) and builder.ready and not builder.get_ready():
            for job in jobs:
                self._queue.put_back(job)
            return
        results = builder.build([job.work for job in jobs])
        if not isinstance(results, list | tuple) or len(results) != len(jobs):
            raise ArgumentError(f"a builder must return a list of {len(jobs)} results, one for each input.")
        for job, result in zip(jobs, results, strict=True):
            if not isinstance(result, BuildResult) or (result.module is None) == (result.failure is None):
                raise ArgumentError(
                    f"a builder must give a BuildResult with a module or a failure: {result!r}"
                )
            if not result.failure or result.failure.cause != LOST:
                job.finish(result)
            elif not self._queue.retry(job):
                job.finish(BuildResult(failure=Failure(BUILD_FAILED, result.failure.message)))
