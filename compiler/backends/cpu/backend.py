"""The back end for processors."""

from collections.abc import Sequence
from dataclasses import replace

from ....runtime.errors import ArgumentError
from ....runtime.llvm import compile_object
from ....runtime.module.manifest import Kernel
from ....runtime.module.module import Module
from ....runtime.module.plan import Site
from ....runtime.targets.host import host_target
from ....runtime.targets.target import Target
from ...language.workload import Workload
from ...llvm.writer import ModuleWriter
from ...loops.limiting import limit_loops
from ...loops.ordered import OrderedNests
from ...loops.passes import Pass, PassList
from ...loops.program import Program
from ...loops.tidying import check_unrolled_size, remove_unit_loops
from ...schedule.schedule import Schedule
from ..backend import CompilerBackend, KernelStyle, ModelEmitter, ModuleEmitter
from .functions import EntryPoint, emit_entry
from .matrix_tiles import TILE_IMPORTS, needed_target
from .models import CpuModelEmitter
from .parallelism import serialise_nested_parallelism
from .prefetching import insert_prefetches
from .tails import shorten_loops, split_tails
from .workspace import workspace_sizes


class CpuCompiler(CompilerBackend):
    nests = OrderedNests
    passes = (
        insert_prefetches,
        remove_unit_loops,
        serialise_nested_parallelism,
        limit_loops,
        split_tails,
        shorten_loops,
        check_unrolled_size,
    )
    site = Site.CPU
    kernel_style = KernelStyle()

    def plain_schedule(self, workload: Workload) -> Schedule:
        """Serial, scalar loops, with every stage at the root."""
        return Schedule(workload)

    def passes_to_run(self, edited: PassList) -> dict[str, Pass]:
        """The list that users edit starts as this back end's own, so it runs as it stands."""
        return edited.all

    def new_module(self, target: Target, *, threads: int | None, simulate: bool) -> ModuleEmitter:
        _refuse_to_simulate(target, simulate)
        return _ObjectEmitter(target, threads)

    def new_model(self, target: Target, *, simulate: bool) -> ModelEmitter:
        _refuse_to_simulate(target, simulate)
        return CpuModelEmitter(target)

    def new_packer(self, target: Target) -> ModuleEmitter:
        return _ObjectEmitter(host_target(), None)


def _refuse_to_simulate(target: Target, simulate: bool) -> None:
    if simulate:
        raise ArgumentError(f"only a GPU can be simulated, and '{target}' is not one.")


class _ObjectEmitter(ModuleEmitter):
    def __init__(self, target: Target, threads: int | None) -> None:
        super().__init__(ModuleWriter(target))
        self._threads = threads

    def _emit(self, kernel: Kernel, program: Program) -> Kernel:
        workspace_bytes, per_thread_bytes = workspace_sizes(program.prepare + program.body)
        for symbol, body in ((kernel.prepare_symbol, program.prepare), (kernel.symbol, program.body)):
            if symbol:
                emit_entry(
                    EntryPoint(self.module_writer, symbol, workspace_bytes, per_thread_bytes), program, body
                )
        return replace(
            kernel, common_bytes=workspace_bytes, per_thread_bytes=per_thread_bytes, threads=self._threads
        )

    def finish(self, kernels: Sequence[Kernel]) -> Module:
        target, text = needed_target(self.module_writer), self.module_writer.text()
        return Module(target, tuple(kernels), compile_object(text, target, imports=TILE_IMPORTS), text)


BACKEND = CpuCompiler()
