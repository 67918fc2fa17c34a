"""The search's back end for CPUs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from ....compiler.analysis.packing import Packing
from ....compiler.language.tensor import Tensor
from ....compiler.language.workload import Workload
from ....compiler.schedule.schedule import Schedule
from ....runtime.targets.target import Target
from ..attention import find_attentions
from ..backend import Estimate, SearchBackend, Space
from .estimate import estimate
from .rules import CpuSpace


@dataclass(frozen=True)
class CpuSearchBackend(SearchBackend):
    target: Target

    unfused_options: ClassVar[Mapping[str, object]] = {"at": "root", "block": 1}
    has_ranges: ClassVar[bool] = True
    # The cost of memory traffic differs severalfold between processors, and that of arithmetic does not.
    most_recomputation: ClassVar[float] = 1.1

    def wholes(self, workload: Workload) -> list[tuple[Tensor, ...]]:
        return [attention.stages for attention in find_attentions(workload)]

    def threads(self, requested: int | None) -> int:
        return int(requested or self.target.cores)

    def space(self, workload: Workload, threads: int, packing: Packing | None = None) -> Space:
        return CpuSpace(workload, self.target, threads, packing)

    def estimate(self, schedule: Schedule, threads: int) -> Estimate:
        return estimate(schedule, self.target, threads)
