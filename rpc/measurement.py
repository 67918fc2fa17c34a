"""What a candidate is measured against, and what comes of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import TYPE_CHECKING

from ..proto import session_pb2 as wire
from .transport.text import printable

if TYPE_CHECKING:
    from ..runtime.module.arguments import Array


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """An element is right if |actual - expected| <= absolute + relative * |expected|.

    NaN matches NaN, and an infinity itself. `absolute` may be an array of the output's shape; where it is
    infinite, anything is right.
    """

    relative: float = 0.0
    absolute: float | Array = 0.0


@dataclass(frozen=True)
class Case:
    """Inputs, and the outputs that they must give. With no tolerances, those must be exact."""

    inputs: Sequence[Array]
    expected: Sequence[Array]
    tolerances: Sequence[Tolerance] = ()


class Cause(StrEnum):
    WRONG_OUTPUT = "wrong_output"
    CRASH = "crash"
    TIME_LIMIT = "time_limit"
    REFUSED_TARGET = "refused_target"
    # The module is malformed, does not fit the cases, or needs more memory than the device allows.
    INVALID = "invalid"


@dataclass(frozen=True)
class Mismatch:
    """The first wrong element."""

    output: str
    index: tuple[int, ...]
    expected: float
    actual: float


@dataclass(frozen=True)
class Failure:
    cause: Cause
    message: str
    signal: str | None = None
    mismatch: Mismatch | None = None

    def to_wire(self) -> wire.Failure:
        mismatch = wire.Mismatch(**asdict(self.mismatch)) if self.mismatch else None
        cause = wire.Failure.Cause.Value(self.cause.name)
        return wire.Failure(cause=cause, message=self.message, signal=self.signal or "", mismatch=mismatch)

    @staticmethod
    def from_wire(failure: wire.Failure) -> Failure:
        causes = {wire.Failure.Cause.Value(cause.name): cause for cause in Cause}
        wrong = failure.mismatch
        return Failure(
            causes.get(failure.cause, Cause.INVALID),
            printable(failure.message),
            printable(failure.signal) or None,
            Mismatch(printable(wrong.output), tuple(wrong.index), wrong.expected, wrong.actual)
            if failure.HasField("mismatch")
            else None,
        )


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """Either `seconds` or `failure` is set."""

    seconds: float | None = None
    samples: tuple[float, ...] = ()
    # This time over the rival's, from samples taken side by side, so that the machine's drift cancels.
    ratio: float | None = None
    rival_samples: tuple[float, ...] = ()
    failure: Failure | None = None
