"""The search's back end for NVIDIA GPUs."""

from dataclasses import dataclass

from ....compiler.analysis.packing import Packing
from ....compiler.language.tensor import Tensor
from ....compiler.language.workload import Workload
from ....compiler.schedule.schedule import Schedule
from ....runtime.cuda.target import GpuTarget
from ..backend import Estimate, SearchBackend, Space
from .attention import find_gpu_attentions
from .estimate import estimate_on_gpu
from .space import GpuSpace


@dataclass(frozen=True)
class CudaSearchBackend(SearchBackend):
    target: GpuTarget

    def threads(self, requested: int | None) -> int:
        """A GPU's schedule says how many threads it has, so all its records are ranked together."""
        return 1

    def cores_used(self, threads: int) -> int:
        return self.target.cores

    def wholes(self, workload: Workload) -> list[tuple[Tensor, ...]]:
        return [parts.attention.stages for parts in find_gpu_attentions(workload)]

    def space(self, workload: Workload, threads: int, packing: Packing | None = None) -> Space:
        return GpuSpace(workload, self.target)

    def estimate(self, schedule: Schedule, threads: int) -> Estimate:
        return estimate_on_gpu(schedule, self.target)
