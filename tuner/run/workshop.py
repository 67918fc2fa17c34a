"""What the coroutines of a run work with: a journal to write in, and builders and devices to await."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from ...compiler import Schedule
from ...rpc.measurement import Failure, RunResult
from ...runtime.module.module import Module
from ..farm.builders import BuilderPool
from ..farm.device_pool import Answer, DevicePool, Request
from ..jobs import BuildInput, BuildResult, RunInput
from ..records.rows import Trial
from ..records.writer import RecordWriter
from .task import Leader, Task, code_digest, spread


@dataclass
class Journal:
    """What a run's campaigns share: the database, the clock, and the seconds spent on each activity."""

    records: RecordWriter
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

    def trial(self, *, failure: Failure | None) -> Trial:
        """A trial that ends now, before it has reached a device."""
        return Trial(self.run, self.elapsed, failure=failure)

    def measured(self, module: Module, device: str, result: RunResult) -> Trial:
        """A trial that ends now with a device's result, its time not yet normalised."""
        trial = Trial(self.run, self.elapsed, code_digest(module), device, failure=result.failure)
        if result.failure:
            return trial
        return replace(
            trial, seconds=result.seconds, measured_seconds=result.seconds, spread=spread(result.samples)
        )


@dataclass(frozen=True)
class Workshop:
    """The builders, and the devices of one key. Their own threads do the waiting."""

    builders: BuilderPool
    devices: asyncio.Future[DevicePool]
    journal: Journal

    @property
    def size(self) -> int:
        """How many jobs can be worked on at once."""
        return self.builders.size + (self.devices.result().size if self.devices.done() else 1)

    async def build(self, task: Task, schedule: Schedule) -> BuildResult:
        job = BuildInput(schedule, task.stored.target, task.stored.threads)
        return await asyncio.wrap_future(self.builders.submit(job))

    async def measure(self, task: Task, module: Module) -> tuple[Answer, Leader | None]:
        """Check a module, and time it against whichever is the rival when a device is free."""
        problem = await asyncio.shield(task.problem)
        rival: Leader | None = None

        def inputs() -> list[RunInput]:
            nonlocal rival
            rival = task.rival
            return [task.run_input(module, problem, rival)]

        answer = await self.ask(Request(inputs))
        return answer, rival

    async def ask(self, request: Request) -> Answer:
        devices = await asyncio.shield(self.devices)
        return await asyncio.wrap_future(devices.submit(request))
