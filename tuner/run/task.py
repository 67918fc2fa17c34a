"""What a run knows about one workload on one key: its search, its best candidates and their times."""

import asyncio
import hashlib
import math
import statistics
from collections import Counter
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ...compiler import Schedule
from ...compiler.language.tensor import Tensor
from ...rpc.measurement import Failure, RunResult
from ...runtime.module.arguments import Array
from ...runtime.module.module import Module
from ..checking.cases import MOST_TIMES_USUAL
from ..jobs import SPILLS, Problem, RunInput
from ..records.records import StoredTask
from ..records.rows import Record, Trial, is_disturbed
from ..search import Search
from ..units import printable_lines
from .budget import expected_gain

# How many of the fastest candidates keep their modules, to be timed against each other in the final race.
LEADERS = 5
# A candidate replaces the rival only if its time is below this fraction of the rival's. Times are stored as
# multiples of the rival's, so if a win within noise counted, each lucky sample would lower all later times.
CLEAR_WIN = 0.97
# A normalised time is not trusted below this fraction of the candidate's own fastest sample.
_TRUSTED_FRACTION = 0.9
# A winner whose time is not trusted is ranked just ahead of the rival, at ratio ** this times the rival's
# time. The power keeps such winners in the order of their ratios: 0.5 becomes 0.993, and 0.9 becomes 0.999.
_TIE_BREAK_POWER = 0.01
# The register spills, in bytes for each thread, that a candidate may have beyond the best one's.
_HARMLESS_SPILL = 128
# Two timings of one kernel that differ by more than this factor were not both taken on a quiet machine.
_DISTURBED_FACTOR = 2.0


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
    """The plain schedule's time over a rival's. If it timed out, this is a lower bound."""

    rival: Leader
    ratio: float
    at_least: bool = False
    # The rival's own time in that measurement.
    rival_seconds: float | None = None

    def speed_up(self, leaders: Sequence[Leader]) -> float:
        """The plain schedule's time over that of the best, which the final race may have changed."""
        return self.ratio * self._present_seconds(leaders) / leaders[0].seconds

    def is_disturbed(self, leaders: Sequence[Leader]) -> bool:
        """The ratio rests on as little as one sample of the rival, so that must agree with the final race."""
        if self.rival_seconds is None:
            return False
        return (
            not 1 / _DISTURBED_FACTOR
            < self.rival_seconds / self._present_seconds(leaders)
            < _DISTURBED_FACTOR
        )

    def _present_seconds(self, leaders: Sequence[Leader]) -> float:
        return next((each for each in leaders if each.record == self.rival.record), leaders[0]).seconds


@dataclass(eq=False)
class Task:
    """One workload on one key, for the length of a run."""

    stored: StoredTask
    key: str
    weight: float
    search: Search
    problem: Awaitable[Problem]
    leaders: tuple[Leader, ...] = ()
    # The incumbent that candidates are timed against: the best, or a kernel within noise of it.
    rival: Leader | None = None
    # The time of each distinct object code, or None if it failed; pending while it is being measured.
    timed: dict[str, float | asyncio.Future[float | None] | None] = field(default_factory=dict)
    best_so_far: list[float] = field(default_factory=list)
    failures: Counter[str] = field(default_factory=Counter)
    # One message for each cause, with its device, safe to print.
    examples: dict[str, str] = field(default_factory=dict)
    devices: Counter[str] = field(default_factory=Counter)
    # The devices that failed code which had passed before.
    suspects: set[str] = field(default_factory=set)
    # The stored records that failed when this run tried them again.
    relapsed: set[int] = field(default_factory=set)
    # Schedules to try first: for a model's kernel, its best by itself; for a range of sizes, the general one.
    borrowed: list[Schedule] = field(default_factory=list)
    in_flight: int = 0
    resumed: int = 0
    duplicates: int = 0
    duplicates_in_a_row: int = 0
    exhausted: bool = False
    baseline: Baseline | None = None
    # What the cases leave unchecked. It is known once the problem is.
    unchecked: str | None = None
    # Whether the comparison with the plain schedule has begun and not ended.
    awaits_plain: bool = False
    # The inputs that are not drawn at random, and for a model's kernel the bytes of all the model's weights.
    given: Mapping[Tensor, Array] = field(default_factory=dict)
    streamed_bytes: int = 0
    # The tasks for other ranges of its run-time sizes; and the best's time at other sizes, by their text.
    ranges: list["Task"] = field(default_factory=list)
    seconds_at: dict[str, float] = field(default_factory=dict)

    @property
    def best(self) -> Leader | None:
        return leaders[0] if (leaders := self.leaders) else None

    @property
    def is_disturbed(self) -> bool:
        """Whether other work on the machine made the best time or the speed-up unreliable."""
        if not self.best:
            return False
        return is_disturbed(self.best.spread) or bool(
            self.baseline and self.baseline.is_disturbed(self.leaders)
        )

    @property
    def trials(self) -> int:
        return len(self.best_so_far) + sum(each.trials for each in self.ranges)

    @property
    def expected_gain(self) -> float:
        return expected_gain(self.weight, self.best_so_far, self.in_flight)

    @property
    def time_limit(self) -> float:
        """The seconds that one call may take: far beyond any useful candidate's, even on a busy machine."""
        # Some cases have larger sizes than the one that is timed.
        larger = MOST_TIMES_USUAL if self.stored.workload.sizes else 1
        generous = self.generous_limit(larger * self.stored.workload.operations)
        return min(generous, larger * (2.0 + 20 * best.seconds)) if (best := self.best) else generous

    def generous_limit(self, operations: int) -> float:
        return 10.0 + operations / (2e6 if self.stored.target.emulated else 1e8)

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
        if self.rival is None or (ratio or leader.seconds / self.rival.seconds) < CLEAR_WIN:
            self.rival = leader
        others = [other for other in self.leaders if other.record != leader.record]
        self.leaders = tuple(sorted([*others, leader], key=lambda each: each.seconds)[:LEADERS])

    def note(self, trial: Trial, retried: Record | None = None) -> None:
        """Count a failure. That of a stored record counts once, however often this run tries it."""
        assert trial.failure
        if retried:
            if trial.device and retried.has_passed_with(trial.code_digest):
                self.suspects.add(trial.device)
            if retried.id in self.relapsed:
                return
            self.relapsed.add(retried.id)
        cause = printable_lines(str(trial.failure.cause))  # A device gives a member of an enum.
        self.failures[cause] += 1
        where = f" (on {trial.device})" if trial.device else ""
        self.examples.setdefault(cause, printable_lines(f"{trial.failure.message}{where}"))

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
