"""A model's kernels as tasks: which gets the next trial, and when their cases are computed and dropped."""

import asyncio
from collections.abc import Awaitable, Callable, Generator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...compiler import Schedule, Workload
from ...compiler.graph.partition import Partition
from ..checking import Arrays, Case, make_cases, unchecked
from ..jobs import Problem
from ..run.budget import share_of_gain
from ..run.task import Task

# The bytes of cases that are kept. Beyond them, those of idle kernels are dropped, least recently used first.
_SHELF_BYTES = 512 << 20
# A kernel whose cases were dropped must promise this many times the gain, as they have to be computed again.
_REOPENING_COST = 2.0


def real_weights(partition: Partition, workload: Workload) -> Arrays:
    """The weights of the kernel's first call, for its own placeholders."""
    call = next(call for call in partition.calls if call.workload == workload)
    return {
        placeholder: partition.weights[source].reshape(placeholder.shape)
        for placeholder, source in zip(workload.inputs, call.inputs, strict=True)
        if source in partition.weights
    }


def streamed_bytes(partition: Partition) -> int:
    """The bytes of weights that each call of the model reads. A gathered table does not count."""
    read = set()
    for call in partition.calls:
        loads = (load for stage in call.workload.tensors for load in stage.loads)
        whole = {load.tensor for load in loads if None not in load.forms}
        read |= {
            source for own, source in zip(call.workload.inputs, call.inputs, strict=True) if own in whole
        }
    return sum(partition.weights[source].nbytes for source in read if source in partition.weights)


@dataclass(frozen=True)
class _Cases:
    cases: tuple[Case, ...]
    unchecked: str | None
    #: Each key's problem, by how it is timed. Devices know a problem by its identity.
    problems: dict[tuple[int, bool, int], Problem] = field(default_factory=dict)

    @property
    def bytes(self) -> int:
        parts = (part for case in self.cases for part in (*case.inputs, *case.expected, *case.tolerances))
        return sum(part.nbytes for part in parts if isinstance(part, np.ndarray))


class CaseShelf:
    """The kernels' cases, for all keys. Each kernel's are computed when a trial first needs them."""

    def __init__(
        self,
        compute: Callable[[Callable[[], _Cases]], Awaitable[_Cases]],
        forget: Callable[[Problem], None] | None,
    ) -> None:
        """`compute` calls a function away from the event loop.

        `forget` is told of each problem that is dropped. Without it, none is.
        """
        self._compute, self._forget = compute, forget
        self._kept: dict[Workload, asyncio.Future[_Cases]] = {}
        self._one_at_a_time = asyncio.Lock()
        self.tasks: list[KernelTask] = []
        self.dropped: set[Workload] = set()

    async def problem(self, task: "KernelTask") -> Problem:
        workload, timing = task.stored.workload, (task.stored.threads, task.flush, task.streamed_bytes)
        pending = self._kept.pop(workload, None) or asyncio.create_task(self._make(workload, task.given))
        self._kept[workload] = pending
        self.dropped.discard(workload)
        made = await asyncio.shield(pending)
        task.unchecked = made.unchecked
        return made.problems.setdefault(timing, Problem(made.cases, *timing))

    async def _make(self, workload: Workload, weights: Arrays) -> _Cases:
        def make() -> _Cases:
            cases = make_cases(workload, weights)
            return _Cases(cases, unchecked(workload, cases))

        async with self._one_at_a_time:
            self._make_room()
            return await self._compute(make)

    def _make_room(self) -> None:
        ready = {workload: each.result() for workload, each in self._kept.items() if each.done()}
        busy = {task.stored.workload for task in self.tasks if task.in_flight}
        total = sum(each.bytes for each in ready.values())
        for workload, made in ready.items():
            if self._forget and total > _SHELF_BYTES and workload not in busy:
                total -= made.bytes
                del self._kept[workload]
                self.dropped.add(workload)
                for problem in made.problems.values():
                    self._forget(problem)


@dataclass(eq=False, kw_only=True)
class KernelTask(Task):
    """One distinct kernel on one key. Its weight is the number of its uses."""

    problem: Awaitable[Problem] = field(init=False)
    shelf: CaseShelf
    flush: bool
    #: One call's time inside the untuned model. Until that is measured, any figure in proportion to it.
    untuned_seconds: float
    first_choice: Schedule | None = None
    #: The best record's time over the first choice's.
    improvement: float = 1.0

    def __post_init__(self) -> None:
        self.problem = self
        self.shelf.tasks.append(self)

    def __await__(self) -> Generator[Any, None, Problem]:
        return self.shelf.problem(self).__await__()

    @property
    def seconds_in_model(self) -> float:
        """The estimated time of all its uses, with its best schedule."""
        return self.weight * self.untuned_seconds * self.improvement

    @property
    def expected_gain(self) -> float:
        gain = self.seconds_in_model * share_of_gain(self.best_so_far, self.resumed + self.in_flight)
        return gain / _REOPENING_COST if self.stored.workload in self.shelf.dropped else gain
