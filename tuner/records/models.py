"""What a database holds about whole models: a summary of each run, and their kernels' records."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any

from ...compiler import Workload
from ...runtime.targets.target import Target
from .records import Records
from .writer import RecordWriter

_KIND = "model"


@dataclass(frozen=True)
class StepSummary:
    kernel: str
    #: 0 for a step that has none, as one that a GPU leaves to the CPU.
    task: int
    nodes: list[str]
    operations: int
    bytes_moved: int
    live_bytes: int
    #: Inside a whole call. A user's own runner gives no such times.
    seconds: float | None


@dataclass(frozen=True)
class Roofline:
    """The rates that two probes reached on the device: a matrix product in cache, and a streaming copy."""

    operations_per_second: float
    bytes_per_second: float

    def seconds(self, operations: int, bytes_moved: int) -> tuple[float, float]:
        """The least time for the arithmetic, and for the memory traffic."""
        return operations / self.operations_per_second, bytes_moved / self.bytes_per_second


@dataclass(frozen=True)
class ModelSummary:
    """One run's account of a model on one key."""

    name: str
    #: What `model_identity` gives. Runs that share it share their records.
    identity: str
    key: str
    target: str
    threads: int
    mode: str
    steps: list[StepSummary]
    weight_bytes: int
    pool_bytes: int
    untuned_seconds: float
    #: Pairs of seconds into the run and the model's time then, as estimated from its kernels' times.
    history: list[tuple[float, float]]
    #: The model's measured time. It is None if the run ended before that.
    seconds: float | None
    unmeasured: int
    unchecked: str | None
    roofline: Roofline | None
    #: The kernels' best records, if together they lost to the untuned model.
    rejected: list[int]

    def store(self, records: RecordWriter, run: int) -> None:
        records.set_document(_KIND, f"{self.identity} {self.key}", run, asdict(self))

    @staticmethod
    def decode(document: Any) -> "ModelSummary":
        """Raises TypeError or ValueError if the document is damaged."""
        given = ModelSummary(**document)
        summary = replace(
            given,
            steps=[StepSummary(**step) for step in document["steps"]],
            history=[(float(elapsed), float(seconds)) for elapsed, seconds in given.history],
            roofline=document["roofline"] and Roofline(**document["roofline"]),
        )
        divisors = [summary.untuned_seconds, *(seconds for _, seconds in summary.history)]
        divisors += astuple(summary.roofline) if summary.roofline else ()
        amounts = [summary.weight_bytes, summary.pool_bytes, summary.threads, summary.seconds or 0.0]
        for step in summary.steps:
            amounts += [step.task, step.operations, step.bytes_moved, step.live_bytes, step.seconds or 0.0]
        if not (
            summary.history and min(divisors) > 0 and all(0 <= each < math.inf for each in divisors + amounts)
        ):
            raise ValueError("a time or a size is out of range")
        return summary


def model_summaries(records: Records) -> list[ModelSummary]:
    """Oldest first."""
    return list(records.documents(_KIND, decode=ModelSummary.decode).values())


def model_identity(uses: Mapping[Workload, int], target: Target, threads: int, mode: str) -> str:
    kernels = sorted((workload.structural_hash, times) for workload, times in uses.items())
    return hashlib.sha256(repr((kernels, target.identity, threads, mode)).encode()).hexdigest()[:32]
