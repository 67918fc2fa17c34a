"""What the tuner asks of builders and runners, and what they answer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from ..compiler import Schedule
    from ..runtime.module.module import Module
    from ..runtime.targets.target import Target
    from .checking import Case

# The causes that the tuner gives itself. Devices add wrong_output, crash, time_limit and others.
BUILD_FAILED = "build"
LOST = "lost"
SPILLS = "spills"


@dataclass(frozen=True)
class Failure:
    """Why a job gave no result.

    Failures are counted by `cause`. The cause "lost" says that the machine was at fault, not the candidate,
    so the job is tried again.
    """

    cause: str
    message: str = ""


@dataclass(frozen=True)
class BuildInput:
    schedule: Schedule
    target: Target
    threads: int


@dataclass(frozen=True)
class BuildResult:
    """A module, or a failure."""

    module: Module | None = None
    failure: Failure | None = None


@dataclass(frozen=True, eq=False)
class Problem:
    """What a workload's candidates are run on. They must pass every case, and are timed on the first."""

    cases: tuple[Case, ...]
    threads: int
    flush: bool


@dataclass(frozen=True)
class RunInput:
    module: Module
    problem: Problem
    # The best candidate so far, or one as good. Timing the two in turn cancels the machine's drift.
    rival: Module | None
    # The seconds that one call of the kernel may take.
    time_limit: float


@dataclass(frozen=True)
class RunResult:
    """The seconds that one call takes, or a failure."""

    seconds: float | None = None
    failure: Failure | None = None
    # The candidate's time over the rival's, if they were timed side by side.
    ratio: float | None = None
    samples: tuple[float, ...] = ()


class Builder(Protocol):
    def build(self, inputs: list[BuildInput], /) -> list[BuildResult]:
        """Compile each input, and answer in the same order."""


class Runner(Protocol):
    def run(self, inputs: list[RunInput], /) -> list[RunResult]:
        """Check and time each input, and answer in the same order."""
