"""The back end for NVIDIA GPUs. It emits PTX, or a module that simulates the GPU on this machine."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ....runtime.cuda.assembling import compile_code
from ....runtime.cuda.target import LOCAL_BYTES_PER_THREAD, GpuTarget
from ....runtime.llvm import compile_object
from ....runtime.module.manifest import Kernel
from ....runtime.module.module import Module
from ....runtime.targets.host import host_target
from ....runtime.targets.target import Target
from ...language.ordered.nodes import Sort
from ...language.workload import Workload
from ...llvm.writer import ModuleWriter
from ...loops.effects import sort_bytes
from ...loops.limiting import limit_loops
from ...loops.passes import Pass, PassList, by_name
from ...loops.program import Program
from ...loops.tidying import check_unrolled_size, remove_unit_loops
from ...schedule.internals import ranges_of
from ...schedule.schedule import Schedule
from ...stages.order import independent_loops
from ...stages.refusal import refuse
from ..backend import CompilerBackend, ExtentsInMemory, ModuleEmitter
from .codegen import simulation
from .codegen.ptx import Ptx
from .codegen.remainder import define_remainder
from .emitting import NewMachine, emit_launches, emit_simulated_entry
from .lowering.barriers import place_barriers
from .lowering.guards import lift_guards
from .lowering.nests import GpuNests

_PLAIN_BLOCK = 128


class CudaCompiler(CompilerBackend):
    nests = GpuNests
    # Tails stay as guards. Peeling them would put barriers in code that only some threads run.
    passes = (remove_unit_loops, place_barriers, limit_loops, lift_guards, check_unrolled_size)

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
        return SimulationEmitter(target) if simulate else _PtxEmitter(target)


class _PtxEmitter(ModuleEmitter):
    def __init__(self, gpu: GpuTarget) -> None:
        super().__init__(ModuleWriter(gpu))
        self._gpu = gpu

    def _emit(self, kernel: Kernel, program: Program) -> Kernel:
        launches, workspace_bytes = emit_launches(self.module_writer, Ptx, self._gpu, program, kernel.symbol)
        return replace(kernel, common_bytes=workspace_bytes, threads=1, launches=launches)

    def finish(self, kernels: Sequence[Kernel]) -> Module:
        define_remainder(self.module_writer)
        text = self.module_writer.text()
        code, usage = compile_code(text, self._gpu)

        def with_usage(kernel: Kernel) -> Kernel:
            launches = (replace(each, **vars(usage[each.symbol])) for each in kernel.launches)
            return replace(kernel, launches=tuple(launches))

        # Registers and spills are known only where ptxas ran.
        return Module(self._gpu, tuple(map(with_usage, kernels) if usage else kernels), code, text)


class SimulationEmitter(ModuleEmitter):
    def __init__(self, gpu: GpuTarget, new_machine: NewMachine = simulation.Simulation) -> None:
        # The module's target is this machine, marked as emulated, so its times can never pass for a GPU's.
        super().__init__(ModuleWriter(replace(host_target(), emulated=True)))
        self._gpu, self._new_machine = gpu, new_machine
        simulation.add_simulator(self.module_writer)

    def _emit(self, kernel: Kernel, program: Program) -> Kernel:
        launches, workspace_bytes = emit_launches(
            self.module_writer, self._new_machine, self._gpu, program, kernel.symbol
        )
        for symbol, prepares in ((kernel.prepare_symbol, True), (kernel.symbol, False)):
            if symbol:
                plan = [launch for launch in launches if launch.prepares == prepares]
                emit_simulated_entry(
                    self.module_writer,
                    symbol,
                    plan,
                    len(program.parameters) + 1,
                    0 if prepares else len(program.shapes),
                )
        return replace(kernel, common_bytes=workspace_bytes, threads=1)

    def finish(self, kernels: Sequence[Kernel]) -> Module:
        define_remainder(self.module_writer)
        target, text = self.module_writer.target, self.module_writer.text()
        return Module(target, tuple(kernels), compile_object(text, target, imports=simulation.IMPORTS), text)


BACKEND = CudaCompiler()
