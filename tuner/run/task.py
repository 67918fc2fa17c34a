"""What a run knows about one workload on one key: its search, its best candidates and their times."""

import asyncio
import hashlib
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ...compiler import Schedule
from ...rpc.measurement import Failure, RunResult
from ...runtime.module.module import Module
from ..jobs import SPILLS, Problem, RunInput
from ..records.records import StoredTask
from ..search import Search
from .budget import expected_gain

# How many of the fastest candidates keep their modules, to be timed against each other in the final race.
LEADERS = 5
# A candidate replaces the rival only if its time is below this fraction of the rival's. Times are stored as
# multiples of the rival's, so if a win within noise counted, each lucky sample would lower all later times.
_CLEAR_WIN = 0.97
# A normalised time is not trusted below this fraction of the candidate's own fastest sample.
_TRUSTED_FRACTION = 0.9
# A winner whose time is not trusted is ranked just ahead of the rival, at ratio ** this times the rival's
# time. The power keeps such winners in the order of their ratios: 0.5 becomes 0.993, and 0.9 becomes 0.999.
_TIE_BREAK_POWER = 0.01
# The register spills, in bytes for each thread, that a candidate may have beyond the best one's.
_HARMLESS_SPILL = 128


@dataclass(frozen=True)
class Leader:
    """One of a task's fastest candidates, with the number of its record."""

    record: int
    schedule: Schedule
    module: Module
    # Normalised, so that it compares with the task's other times. The device's clock may have read otherwise.
    seconds: float
    spread: float | None = None


@dataclass(frozen=True)
class Baseline:
    """How much slower the plain schedule is than the best. If it timed out, this is a lower bound."""

    ratio: float
    at_least: bool


@dataclass(eq=False)
class Task:
    """One workload on one key, for the length of a run."""

    stored: StoredTask
    key: str
    weight: float
    search: Search
    problem: asyncio.Future[Problem]
    leaders: tuple[Leader, ...] = ()
    # The incumbent that candidates are timed against: the best, or a kernel within noise of it.
    rival: Leader | None = None
    # The time of each distinct object code, or None if it failed; pending while it is being measured.
    timed: dict[str, float | asyncio.Future[float | None] | None] = field(default_factory=dict)
    best_so_far: list[float] = field(default_factory=list)
    failures: Counter[str] = field(default_factory=Counter)
    # One message for each cause, to show when nothing passes.
    examples: dict[str, str] = field(default_factory=dict)
    devices: Counter[str] = field(default_factory=Counter)
    # Stored records that failed when this run tried them again.
    barred: set[int] = field(default_factory=set)
    in_flight: int = 0
    resumed: int = 0
    duplicates: int = 0
    duplicates_in_a_row: int = 0
    exhausted: bool = False
    baseline: Baseline | None = None

    @property
    def best(self) -> Leader | None:
        return leaders[0] if (leaders := self.leaders) else None

    @property
    def trials(self) -> int:
        return len(self.best_so_far)

    @property
    def expected_gain(self) -> float:
        return expected_gain(self.weight, self.best_so_far, self.in_flight)

    @property
    def time_limit(self) -> float:
        """The seconds that one call may take: far beyond any useful candidate's, even on a busy machine."""
        slowest_rate = 2e6 if self.stored.target.emulated else 1e8
        generous = 10.0 + self.stored.workload.operations / slowest_rate
        return min(generous, 2.0 + 20 * best.seconds) if (best := self.best) else generous

    def run_input(self, module: Module, problem: Problem, rival: Leader | None) -> RunInput:
        return RunInput(module, problem, rival.module if rival else None, self.time_limit)

    def spills_needlessly(self, module: Module) -> Failure | None:
        """A candidate for which the assembler reports far more register spills than the best is not timed."""
        if (best := self.best) and _spilled_bytes(module) > _spilled_bytes(best.module) + _HARMLESS_SPILL:
            registers = max(launch.registers or 0 for launch in module.kernels[0].launches)
            return Failure(
                SPILLS, f"each thread uses {registers} registers and spills {_spilled_bytes(module)} bytes"
            )
        return None

    def promote(self, leader: Leader, ratio: float | None = None) -> None:
        """Rank a candidate that passed. `ratio` is its time over the present rival's, if that is known."""
        if self.rival is None or (ratio or leader.seconds / self.rival.seconds) < _CLEAR_WIN:
            self.rival = leader
        others = [other for other in self.leaders if other.record != leader.record]
        self.leaders = tuple(sorted([*others, leader], key=lambda each: each.seconds)[:LEADERS])

    def note(self, failure: Failure) -> None:
        cause = str(failure.cause)  # A device gives a member of an enum, and users get plain text.
        self.failures[cause] += 1
        self.examples.setdefault(cause, failure.message)

    def count_trial(self, device: str | None) -> None:
        self.best_so_far.append(self.best.seconds if self.best else math.inf)
        self.duplicates_in_a_row = 0
        if device:
            self.devices[device] += 1


def normalised(result: RunResult, rival: Leader | None) -> float:
    """A candidate's time on the task's scale: its ratio to the rival, times the rival's stored time.

    A machine's speed drifts and devices differ, so raw times do not compare, while such ratios do. On a very
    noisy machine even a clear win may be luck, and would lower every later time. So the result has a floor
    near the candidate's fastest sample, though one that still lets a winner rank ahead of the rival.
    """
    assert result.seconds
    if not (rival and result.ratio):
        return result.seconds
    floor = _TRUSTED_FRACTION * min((result.seconds, *result.samples))
    return max(result.ratio * rival.seconds, min(floor, result.ratio**_TIE_BREAK_POWER * rival.seconds))


def _spilled_bytes(module: Module) -> int:
    return sum(launch.spilled_bytes or 0 for launch in module.kernels[0].launches)


def code_digest(module: Module) -> str:
    """The same for two modules that differ only in the trace that they carry."""
    kernels = tuple(replace(kernel, trace="") for kernel in module.kernels)
    return hashlib.sha256(repr(kernels).encode() + module.code).hexdigest()[:32]


def spread(samples: Sequence[float]) -> float | None:
    """The interquartile range over the median, if there are samples enough."""
    if len(samples) < 3:
        return None
    low, median, high = statistics.quantiles(samples, method="inclusive")
    return (high - low) / median
