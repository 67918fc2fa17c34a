"""The interfaces of builders and runners, and the jobs that they take."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from ..rpc.measurement import Failure, RunResult

if TYPE_CHECKING:
    from ..compiler import Schedule
    from ..rpc.case import Case
    from ..runtime.module.module import Module
    from ..runtime.targets.target import Target

# The causes of failure that arise in the tuner. Those that a device reports are in `Cause`.
BUILD_FAILED = "build"
LOST = "lost"
SPILLS = "spills"


@dataclass(frozen=True)
class BuildInput:
    """A candidate to compile."""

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
    # For a model's kernel, the bytes that pass through the caches between two uses of its constant inputs.
    streamed_bytes: int = 0


@dataclass(frozen=True)
class RunInput:
    """A compiled candidate to check and time."""

    module: Module
    problem: Problem
    # The incumbent: the best candidate so far, or one within noise of it. Interleaving the samples of the two
    # cancels drift in the machine's speed.
    rival: Module | None
    # The seconds that one call of the kernel may take.
    time_limit: float


class Builder(Protocol):
    def build(self, inputs: list[BuildInput], /) -> list[BuildResult]:
        """Compile each input, and answer in the same order."""


class Runner(Protocol):
    def run(self, inputs: list[RunInput], /) -> list[RunResult]:
        """Check and time each input, and answer in the same order."""
