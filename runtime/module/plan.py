"""A module's plan: its steps, and where the buffers between them lie. It describes the code, and runs
nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ..dtypes import DType
from ..text import escaped, table

#: The pool of a model that was compiled without `pools=`.
DEFAULT_POOL = "main"


@dataclass(frozen=True)
class PlanStep:
    """One call of a kernel."""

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

    @property
    def peak_bytes(self) -> int:
        """The most bytes alive at one step. No plan for these steps can take less."""
        return max((step.live_bytes for step in self.steps), default=0)

    def __repr__(self) -> str:
        places = {each.first: f"{each.pool}+{each.offset}" for each in self.buffers if not each.is_workspace}
        rows = [
            (
                str(number),
                step.kernel,
                f"{step.dtype}[{', '.join(f'{axis}={extent}' for axis, extent in step.layout)}]",
                places.get(number, "output"),
                f"{step.live_bytes:,}",
                step.label,
            )
            for number, step in enumerate(self.steps)
        ]
        kernels = len({step.kernel for step in self.steps})
        totals = [
            f"steps: {len(self.steps)}; distinct kernels: {kernels}; threads: at most {self.threads}",
            f"weights: {self.weight_bytes:,} bytes",
            *(
                f"pool {pool.name}: {pool.bytes:,} bytes{'' if pool.limit is None else f' of {pool.limit:,}'}"
                for pool in self.pools
            ),
            f"most alive at one step: {self.peak_bytes:,} bytes",
        ]
        heading = ("step", "kernel", "layout", "stored at", "live bytes", "nodes")
        return "\n".join([*table([heading, *rows], "><<<><"), *map(escaped, totals)])


def pool_offsets(pools: Sequence[MemoryPool]) -> list[int]:
    """Where each pool starts, when they lie side by side in a workspace."""
    return [sum(pool.bytes for pool in pools[:number]) for number in range(len(pools))]
