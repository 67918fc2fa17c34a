"""What the rows of a database hold, and decoding them. A damaged row raises one of `DAMAGE`."""

import hashlib
import math
import sqlite3
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...compiler import Trace
from ...rpc.measurement import Failure
from ...runtime.errors import Error

EXPORT_VERSION = 1
# The kind of document that says which variants a run chose for a model's kernels.
VARIANTS = "variants"
DAMAGE = (Error, TypeError, ValueError)
# The failures that may be a candidate's own. Any other may have been the machine's, so it is tried again.
FAULTS_OF_THE_CODE = ("wrong_output", "crash")
# See `Trial.hops`.
MOST_HOPS = 2
# Above this spread, something else had the processor for much of a measurement.
_DISTURBED_SPREAD = 0.5


def is_disturbed(spread: float | None) -> bool:
    return spread is not None and spread > _DISTURBED_SPREAD


@dataclass(frozen=True)
class Trial:
    """What came of trying a schedule once. Its samples are not kept, only their summary."""

    run: int
    # The seconds into that run at which it ended.
    elapsed: float
    code_digest: str | None = None
    device: str | None = None
    # Normalised, so that it compares with the task's other records.
    seconds: float | None = None
    # As the device's clock gave it.
    measured_seconds: float | None = None
    # The interquartile range of the samples, over their median.
    spread: float | None = None
    failure: Failure | None = None
    # 0 if it was measured for this database, 1 if it was imported, and 2 if its source had imported it too.
    # Times of different hops do not compare, and fewer hops rank first.
    hops: int = 0


@dataclass(frozen=True)
class Record:
    """A stored schedule and all its trials."""

    id: int
    # Parsing a trace costs far more than reading its row, and most readers never need to.
    trace_json: str
    # Oldest first.
    history: tuple[Trial, ...]
    # The trial that it is ranked by: the last one, leaving out failures that were put down to the machine.
    trial: Trial

    @property
    def trace(self) -> Trace:
        return Trace.from_json(self.trace_json)

    @property
    def rank(self) -> float | None:
        """The time that it is ranked by, or was before it was withheld."""
        return next((trial.seconds for trial in reversed(self.history) if trial.seconds), None)

    @property
    def is_measured_here(self) -> bool:
        """Whether it has a time that compares with those of new candidates."""
        return not (self.trial.failure or self.trial.hops)

    @property
    def has_passed_here(self) -> bool:
        return any(not (trial.failure or trial.hops) for trial in self.history)

    def has_passed_with(self, code_digest: str | None) -> bool:
        return any(trial.code_digest == code_digest and not trial.failure for trial in self.history)


def checked_variants(document: Any) -> dict[str, Any]:
    fields = dict(document)
    chosen = {str(kernel): str(variant) for kernel, variant in dict(fields.get("chosen", {})).items()}
    return {"weights": int(fields.get("weights", 0)), "chosen": chosen}


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def decode_record(
    row: sqlite3.Row, retrials: Sequence[sqlite3.Row], scale: float, imports: Mapping[int, int]
) -> Record:
    """`imports` gives the hops of each run that is an import."""
    if not isinstance(text := row["trace"], str) or digest(text) != row["trace_digest"]:
        raise ValueError("its trace does not match its checksum")
    history = [ranked_by := _decode_trial(row, scale, imports)]
    if ranked_by.failure and ranked_by.seconds is not None:
        raise ValueError("it has both a time and a failure")
    for retrial in retrials:
        trial = _decode_trial(retrial, scale, imports)
        history.append(replace(trial, seconds=None) if trial.failure else trial)
        ranked_by = history[-1] if retrial["decisive"] else ranked_by
    return Record(row["id"], text, tuple(history), ranked_by)


def _decode_trial(row: sqlite3.Row, scale: float, imports: Mapping[int, int]) -> Trial:
    failure = None if row["cause"] is None else Failure(str(row["cause"]), str(row["message"]))
    seconds, code, device = _number(row["seconds"]), row["code_digest"], row["device"]
    if not (failure or seconds):
        raise ValueError(f"its time is {seconds}")
    if (elapsed := _number(row["elapsed"])) is None:
        raise ValueError("it does not say when it ended")
    return Trial(
        run=int(row["run"]),
        elapsed=elapsed,
        code_digest=None if code is None else str(code),
        device=None if device is None else str(device),
        seconds=seconds and seconds * scale,
        measured_seconds=_number(row["measured_seconds"]),
        spread=_number(row["spread"]),
        failure=failure,
        hops=imports.get(row["run"], 0),
    )


def _number(value: object) -> float | None:
    if value is None or (isinstance(value, float) and 0 <= value < math.inf):
        return value
    raise ValueError(f"it has {value!r:.40} for a time")
