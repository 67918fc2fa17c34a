"""A module's plan: its steps, and where the buffers between them lie. It describes the code, and runs
nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from ..dtypes import DType
from ..text import escaped, table

#: The pool of a model that was compiled without `pools=`.
DEFAULT_POOL = "main"
#: In a GPU's model with steps on the CPU, the last pool. It alone is in the CPU's memory.
CPU_POOL = "cpu"


class Site(StrEnum):
    """Where a step runs, or which way it copies."""

    CPU = "cpu"
    GPU = "gpu"
    TO_CPU = "gpu to cpu"
    TO_GPU = "cpu to gpu"

    @property
    def is_transfer(self) -> bool:
        return self in (Site.TO_CPU, Site.TO_GPU)


@dataclass(frozen=True)
class PlanStep:
    """One call of a kernel, or one copy between a GPU's memory and the CPU's."""

    kernel: str
    #: The structural hash of the kernel's workload, which its tuning records are filed under.
    workload_hash: str
    #: The names of the model's nodes that were fused into it.
    nodes: tuple[str, ...]
    #: The name and extent of each axis of its result, outermost in memory first.
    layout: tuple[tuple[str, int], ...]
    dtype: DType
    operations: int
    #: The least that it must move. The bytes read include its weights.
    bytes_read: int
    bytes_written: int
    #: All that the pools hold while it runs, its workspace included.
    live_bytes: int
    site: Site = field(default=Site.CPU, kw_only=True)

    @property
    def label(self) -> str:
        return ", ".join(self.nodes)


@dataclass(frozen=True)
class PlannedBuffer:
    """The result or the workspace of step `first`. Its memory is free again after step `last`."""

    pool: str
    offset: int
    bytes: int
    first: int
    last: int
    is_workspace: bool


@dataclass(frozen=True)
class MemoryPool:
    name: str
    #: What the plan takes, and what it was allowed to.
    bytes: int
    limit: int | None


@dataclass(frozen=True, repr=False)
class ModulePlan:
    """What one call does. A module's inputs and outputs are the caller's, and lie in no pool."""

    steps: tuple[PlanStep, ...]
    pools: tuple[MemoryPool, ...]
    buffers: tuple[PlannedBuffer, ...]
    weight_bytes: int
    #: The workspaces have room for this many threads, so a model's call uses no more.
    threads: int
    #: The weights start with this many bytes, which a GPU keeps in its own memory.
    gpu_weight_bytes: int = 0

    @property
    def is_split(self) -> bool:
        """Whether it spans a GPU and the CPU."""
        return len({step.site for step in self.steps}) > 1

    @property
    def peak_bytes(self) -> int:
        """The most bytes alive at one step. No plan for these steps can take less."""
        return max((step.live_bytes for step in self.steps), default=0)

    def __repr__(self) -> str:
        places = {each.first: f"{each.pool}+{each.offset}" for each in self.buffers if not each.is_workspace}
        uses_gpu = any(step.site is not Site.CPU for step in self.steps)
        rows = [
            (
                str(number),
                step.kernel,
                *[step.site] * uses_gpu,
                f"{step.dtype}[{', '.join(f'{axis}={extent}' for axis, extent in step.layout)}]",
                places.get(number, "output"),
                f"{step.live_bytes:,}",
                step.label,
            )
            for number, step in enumerate(self.steps)
        ]
        kernels = len({step.kernel for step in self.steps})
        threads = f"; threads: at most {self.threads}" * (self.is_split or not uses_gpu)
        totals = [
            f"steps: {len(self.steps)}; distinct kernels: {kernels}{threads}",
            f"weights: {self.weight_bytes:,} bytes"
            + f", {self.gpu_weight_bytes:,} on the GPU" * self.is_split,
            *(
                f"pool {pool.name}: {pool.bytes:,} bytes{'' if pool.limit is None else f' of {pool.limit:,}'}"
                for pool in self.pools
            ),
            f"most alive at one step: {self.peak_bytes:,} bytes",
        ]
        heading = ("step", "kernel", *["site"] * uses_gpu, "layout", "stored at", "live bytes", "nodes")
        return "\n".join([*table([heading, *rows], f"><{'<' * uses_gpu}<<><"), *map(escaped, totals)])


def pool_offsets(pools: Sequence[MemoryPool]) -> list[int]:
    """Where each pool starts, when they lie side by side in a workspace."""
    return [sum(pool.bytes for pool in pools[:number]) for number in range(len(pools))]
