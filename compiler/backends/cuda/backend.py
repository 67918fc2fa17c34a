"""The back end for NVIDIA GPUs. It emits PTX, or a module that simulates the GPU on this machine."""

import math

from ....runtime.cuda.target import LOCAL_BYTES_PER_THREAD, GpuTarget
from ....runtime.module.plan import Site
from ....runtime.targets.target import Target
from ...language.ordered.nodes import Sort
from ...language.workload import Workload
from ...loops.effects import sort_bytes
from ...loops.limiting import limit_loops
from ...loops.passes import Pass, PassList, by_name
from ...loops.program import Program
from ...loops.tidying import check_unrolled_size, remove_unit_loops
from ...schedule.internals import ranges_of
from ...schedule.schedule import Schedule
from ...stages.order import independent_loops
from ...stages.refusal import refuse
from ..backend import CompilerBackend, ExtentsInMemory, KernelStyle, ModelEmitter, ModuleEmitter
from ..registry import backend_of
from .codegen.memory import WIDEST
from .lowering.barriers import place_barriers
from .lowering.guards import lift_guards
from .lowering.nests import GpuNests
from .models import PtxModelEmitter, SimulatedModelEmitter
from .modules import PtxEmitter, SimulationEmitter, simulating_target

_PLAIN_BLOCK = 128


class CudaCompiler(CompilerBackend):
    nests = GpuNests
    # Tails stay as guards. Peeling them would put barriers in code that only some threads run.
    passes = (remove_unit_loops, place_barriers, limit_loops, lift_guards, check_unrolled_size)
    site = Site.GPU
    # Fewer and larger launches fill a GPU better. A stage that no rule fuses is a launch and a trip through
    # global memory, so the rewrites that add stages for a CPU's caches and registers would only cost.
    kernel_style = KernelStyle(
        alignment=WIDEST,
        most_merged_rows=math.inf,
        feeds_windows=False,
        sums_by_blocks=False,
        takes_variants=False,
        has_tf32=True,
    )

    def plain_schedule(self, workload: Workload) -> Schedule:
        """A launch for each stage, with a thread for each element, or for each row of an ordered stage."""
        schedule = Schedule(workload)
        for tensor in workload.tensors:
            if isinstance(tensor.body, Sort) and sort_bytes(tensor) > LOCAL_BYTES_PER_THREAD:
                schedule.count_ranks(tensor)
        for stage in schedule.stages:
            loops = independent_loops(stage) if stage.kind == "compute" and stage.location == "root" else []
            if math.prod(loop.extent for loop in loops) > 1:
                if stage.op.is_ordered:
                    schedule.reorder(*loops, *(loop for loop in stage.loops if loop not in loops))
                blocks, threads = schedule.split(schedule.fuse(*loops), _PLAIN_BLOCK)
                schedule.bind(blocks, "blockIdx.x")
                schedule.bind(threads, "threadIdx.x")
        return schedule

    def build_loops(self, schedule: Schedule, in_memory: ExtentsInMemory | None = None) -> Program:
        if ranges_of(schedule):
            refuse(
                "a GPU's kernel has one schedule for all sizes.", "Leave out keep_for, or build for a CPU."
            )
        return super().build_loops(schedule, in_memory)

    def passes_to_run(self, edited: PassList) -> dict[str, Pass]:
        """Users' passes all run before the barriers are placed, so that their accesses are covered too."""
        first, *rest = self.passes
        return by_name(first) | edited.added | by_name(*rest)

    def new_module(self, target: Target, *, threads: int | None, simulate: bool) -> ModuleEmitter:
        assert isinstance(target, GpuTarget)
        return SimulationEmitter(target) if simulate else PtxEmitter(target)

    def new_model(self, target: Target, *, simulate: bool) -> ModelEmitter:
        assert isinstance(target, GpuTarget)
        cpu = self.host_of(target, simulate=simulate)
        host = backend_of(cpu.kind).new_model(cpu, simulate=False)
        return SimulatedModelEmitter(target, host) if simulate else PtxModelEmitter(target, host)

    def new_packer(self, target: Target) -> ModuleEmitter:
        return self.new_module(target, threads=None, simulate=True)

    def host_of(self, target: Target, *, simulate: bool) -> Target:
        assert isinstance(target, GpuTarget)
        return simulating_target() if simulate else Target.parse(target.host or "native")


BACKEND = CudaCompiler()
