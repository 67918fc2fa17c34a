"""The job queue of builder and runner threads, and the lock on the cores that they share."""

import contextlib
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

Work = TypeVar("Work")
Result = TypeVar("Result")

# A job that loses its machine this many times is assumed to be what kills it.
MAX_ATTEMPTS = 3


@dataclass(eq=False)
class Job(Generic[Work, Result]):
    work: Work
    future: Future[Result] = field(default_factory=Future)
    attempts: int = 0
    lost_at: float = -math.inf

    def finish(self, result: Result) -> None:
        with contextlib.suppress(InvalidStateError):  # It was cancelled meanwhile.
            self.future.set_result(result)

    def fail(self, error: BaseException) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_exception(error)


class JobQueue(Generic[Work, Result]):
    def __init__(self) -> None:
        self._jobs: deque[Job[Work, Result]] = deque()
        self._changed = threading.Condition()
        self._error: BaseException | None = None
        self.closed = threading.Event()

    def submit(self, work: Work) -> Future[Result]:
        job: Job[Work, Result] = Job(work)
        self._add(job, self._jobs.append)
        return job.future

    def retry(self, job: Job[Work, Result], *, alive_at: float = math.inf) -> bool:
        """Put a job back at the front, unless it has used up its attempts.

        One outage ends many leases, which the job may then try in turn. So a loss counts as an attempt only
        if `alive_at`, when the machine last answered, is after the job's previous loss.
        """
        job.attempts += alive_at >= job.lost_at
        job.lost_at = time.monotonic()
        if job.attempts < MAX_ATTEMPTS:
            self.put_back(job)
        return job.attempts < MAX_ATTEMPTS

    def put_back(self, job: Job[Work, Result]) -> None:
        """Put a job back at the front, at no cost to its attempts."""
        self._add(job, self._jobs.appendleft)

    def wait(self, timeout: float | None = None, suits: Callable[[Work], bool] = lambda _: True) -> bool:
        """Whether there is a job that `suits`, after waiting for one or for the queue to close."""

        def has_job() -> bool:
            return any(suits(job.work) for job in self._jobs)

        with self._changed:
            self._changed.wait_for(lambda: has_job() or self.closed.is_set(), timeout)
            return has_job()

    def take(
        self,
        count: int,
        alone: Callable[[Work], bool] = lambda _: False,
        suits: Callable[[Work], bool] = lambda _: True,
    ) -> list[Job[Work, Result]]:
        """Up to `count` jobs that suit, without waiting. A job that is `alone` is a batch by itself."""
        batch: list[Job[Work, Result]] = []
        with self._changed:
            for job in [job for job in self._jobs if suits(job.work)]:
                if len(batch) == count or (batch and (alone(batch[0].work) or alone(job.work))):
                    break
                self._jobs.remove(job)
                if not job.future.cancelled():
                    batch.append(job)
        return batch

    def close(self, error: BaseException) -> None:
        """Fail the waiting jobs, and all later ones, with the first error given."""
        with self._changed:
            self._error = self._error or error
            self.closed.set()
            self._changed.notify_all()
            while self._jobs:
                self._jobs.popleft().fail(self._error)

    def _add(self, job: Job[Work, Result], put: Callable[[Job[Work, Result]], None]) -> None:
        with self._changed:
            if self._error:
                job.fail(self._error)
            else:
                put(job)
                self._changed.notify_all()


Activity = Literal["build", "measure"]


class CoreLock:
    """Lets builds run together, or measurements, but never both on the same cores. Measuring has priority."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._active: Counter[Activity] = Counter()
        self._waiting: Counter[Activity] = Counter()

    @property
    def measuring_waits(self) -> bool:
        return self._waiting["measure"] > 0

    @contextlib.contextmanager
    def take(self, activity: Activity) -> Iterator[None]:
        def is_free() -> bool:
            if activity == "measure":
                return not self._active["build"]
            return not self._active["measure"] and not self.measuring_waits

        with self._changed:
            self._waiting[activity] += 1
            self._changed.wait_for(is_free)
            self._waiting[activity] -= 1
            self._active[activity] += 1
        try:
            yield
        finally:
            with self._changed:
                self._active[activity] -= 1
                self._changed.notify_all()
