"""The search's back end for CPUs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from ....compiler.language.workload import Workload
from ....compiler.schedule.schedule import Schedule
from ....runtime.targets.target import Target
from ..backend import Estimate, SearchBackend, Space
from .estimate import estimate
from .rules import CpuSpace


@dataclass(frozen=True)
class CpuSearchBackend(SearchBackend):
    target: Target

    unfused_options: ClassVar[Mapping[str, object]] = {"at": "root", "block": 1}

    def threads(self, requested: int | None) -> int:
        return int(requested or self.target.cores)

    def space(self, workload: Workload, threads: int) -> Space:
        return CpuSpace(workload, self.target, threads)

    def estimate(self, schedule: Schedule, threads: int) -> Estimate:
        return estimate(schedule, self.target, threads)
