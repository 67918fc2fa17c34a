"""Modules of kernels for a GPU: as PTX, or as code that simulates the GPU on this machine."""

from collections.abc import Sequence
from dataclasses import replace

from ....runtime.cuda.assembling import compile_code
from ....runtime.cuda.target import GpuTarget
from ....runtime.llvm import compile_object
from ....runtime.module.manifest import Kernel
from ....runtime.module.module import Module
from ....runtime.targets.host import host_target
from ....runtime.targets.target import Target
from ...llvm.writer import ModuleWriter
from ...loops.program import Program
from ..backend import ModuleEmitter
from .codegen import simulation
from .codegen.ptx import Ptx
from .codegen.remainder import define_remainder
from .emitting import NewMachine, emit_launches, emit_simulated_entry


def simulating_target() -> Target:
    """This machine, marked as emulated, so that its times can never pass for a GPU's."""
    return replace(host_target(), emulated=True)


class PtxEmitter(ModuleEmitter):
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
        super().__init__(ModuleWriter(simulating_target()))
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
