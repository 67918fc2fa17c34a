"""What the search needs from each kind of target: a space of schedules, and an estimate that ranks it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from ...compiler.analysis.packing import Packing
from ...compiler.language.tensor import Tensor
from ...compiler.language.workload import Workload
from ...compiler.schedule.schedule import Schedule

#: A search space is a function that schedules a fresh Schedule, sampling its decisions as it goes.
Space = Callable[[Schedule], object]


@dataclass(frozen=True)
class Declarations:
    """What a built-in space returns, to tell the search about the decisions that it has just sampled."""

    #: The decisions that change what many others mean. Each of their options gets a descent of its own.
    major: set[str] = field(default_factory=set)
    #: The decisions whose effect the estimate cannot see. They keep their first option until trials begin.
    unestimated: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Estimate:
    """What an analytical cost model says of one schedule. It ranks schedules, and predicts no time."""

    cycles: float
    #: The cycles of arithmetic and of each level of memory, as features for benchmarks/search_parts.py.
    parts: tuple[float, ...]
    #: Equal for schedules that lower to the same loops.
    signature: int
    #: The cycles that would remain if memory, launches and starting threads cost nothing.
    busy: float = 0.0


class SearchBackend(ABC):
    """The search's view of one target. Each kind of target has a subclass, in a folder of its own."""

    #: By a decision's word, the option that leaves a stage as it would be in a kernel of its own.
    unfused_options: ClassVar[Mapping[str, object]] = {"at": "root"}
    #: Whether a kernel can keep several schedules, for ranges of its run-time sizes.
    has_ranges: ClassVar[bool] = False
    #: The most that a first choice may multiply the arithmetic by, in fusing stages to save memory traffic.
    most_recomputation: ClassVar[float] = math.inf

    def wholes(self, workload: Workload) -> list[tuple[Tensor, ...]]:
        """Each set of stages that one rule schedules together, so that the search must not cut it up."""
        return []

    @abstractmethod
    def threads(self, requested: int | None) -> int:
        """The number of threads to schedule for, and to file the records under."""

    def cores_used(self, threads: int) -> int:
        """How many of the target's cores a kernel for so many threads can keep busy."""
        return threads

    @abstractmethod
    def space(self, workload: Workload, threads: int, packing: Packing | None = None) -> Space:
        """The built-in search space of a workload. It should pack constants as `packing` does, if given."""

    @abstractmethod
    def estimate(self, schedule: Schedule, threads: int) -> Estimate:
        """Raises ScheduleError if the schedule cannot be lowered for the target."""
