"""What comes of running a candidate: a time or a failure.

`RunResult` and `Failure` are public, and hold what any runner can say. A lab's device knows more, so it
answers with their subclasses, which go unchanged from its stopwatch to the tuner. The tuner imports this
module before it starts its processes, so NumPy and the wire messages stay out of it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum

from ..runtime.counters import Counters


@dataclass(frozen=True)
class Failure:
    """Why a job gave no result.

    Failures are counted by `cause`. The cause "lost" says that the machine was at fault, not the candidate,
    so the job is tried again.
    """

    cause: str
    message: str = ""

    def __setstate__(self, state: dict[str, object]) -> None:
        # In a pickle from release 0.1, this class's name stands for what is DeviceFailure today.
        if type(self) is Failure and "signal" in state:
            object.__setattr__(self, "__class__", DeviceFailure)
        vars(self).update(state)


@dataclass(frozen=True)
class RunResult:
    """The seconds that one call takes, or a failure."""

    seconds: float | None = None
    failure: Failure | None = None
    # The candidate's time over the rival's, if their samples were interleaved.
    ratio: float | None = None
    samples: tuple[float, ...] = ()


class Cause(StrEnum):
    """The causes that a device reports."""

    WRONG_OUTPUT = "wrong_output"
    CRASH = "crash"
    TIME_LIMIT = "time_limit"
    REFUSED_TARGET = "refused_target"
    # The module is malformed, does not fit the cases, or needs more memory than the device allows.
    INVALID = "invalid"


@dataclass(frozen=True)
class Mismatch:
    """The first wrong element of an output."""

    output: str
    index: tuple[int, ...]
    expected: float
    actual: float


@dataclass(frozen=True)
class DeviceFailure(Failure):
    """A failure on a device, with the signal of a crash or the element of a wrong output."""

    cause: Cause
    signal: str | None = None
    mismatch: Mismatch | None = None


@dataclass(frozen=True, kw_only=True)
class Measurement(RunResult):
    """A device's result for one candidate. Either `seconds` or `failure` is set."""

    failure: DeviceFailure | None = None
    rival_samples: tuple[float, ...] = ()
    counters: Counters | None = field(default=None, hash=False)
