"""A model's code for a GPU. Each emitter leaves the steps on the CPU to that processor's own, `host`."""

from collections.abc import Sequence
from dataclasses import replace

from ....runtime.cuda.target import GpuTarget
from ....runtime.module.manifest import HostCode, Kernel, Launch, StepCall
from ....runtime.module.module import Module
from ....runtime.module.plan import Site
from ...loops.program import Program
from ...naming import Names, identifier
from ..backend import ModelEmitter, StepFunction
from .codegen import simulation
from .codegen.ptx import Ptx
from .codegen.remainder import define_remainder
from .emitting import emit_launches, emit_simulated_entry
from .lowering.statements import allocated
from .modules import PtxEmitter


class PtxModelEmitter(ModelEmitter):
    """The order of the steps is in the manifest, for the runtime to follow, and not in the code."""

    def __init__(self, gpu: GpuTarget, host: ModelEmitter) -> None:
        self._gpu, self._host, self._ptx = gpu, host, PtxEmitter(gpu)
        super().__init__(self._ptx.module_writer)
        self._symbols = Names()
        self._launches: list[Launch] = []

    def add_function(self, program: Program, site: Site) -> StepFunction:
        if site is Site.CPU:
            return self._host.add_function(program, site)
        if site.is_transfer:  # The driver makes the copy.
            return StepFunction("", 0, 0, frozenset())
        symbol = _claim(self._symbols, program)
        launches, workspace_bytes = emit_launches(self.module_writer, Ptx, self._gpu, program, symbol)
        self._launches += launches
        return _function(symbol, workspace_bytes, program)

    def finish(self, model: Kernel, calls: Sequence[StepCall]) -> Module:
        assert model.plan
        on_gpu = self._ptx.finish([replace(model, launches=tuple(self._launches), calls=tuple(calls))])
        if not model.plan.is_split:
            return on_gpu
        # With no calls to make, the host's module is just its functions.
        on_cpu = self._host.finish(model, ())
        kernel = replace(on_gpu.kernels[0], host_code=HostCode(on_cpu.target.to_json(), len(on_cpu.code)))
        source = f"{on_gpu.source()}\n; The steps on the CPU, for {on_cpu.target}:\n{on_cpu.source()}"
        return Module(self._gpu, (kernel,), on_gpu.code + on_cpu.code, source)


class SimulatedModelEmitter(ModelEmitter):
    """It makes a model for this machine, in which each of the GPU's steps simulates its launches."""

    def __init__(self, gpu: GpuTarget, host: ModelEmitter) -> None:
        super().__init__(host.module_writer)
        self._gpu, self._host, self._symbols = gpu, host, Names()
        simulation.add_simulator(self.module_writer)
        host.imports |= simulation.IMPORTS

    def add_function(self, program: Program, site: Site) -> StepFunction:
        if site is not Site.GPU:
            return self._host.add_function(program, site)
        symbol, writer = _claim(self._symbols, program), self.module_writer
        launches, workspace_bytes = emit_launches(writer, simulation.Simulation, self._gpu, program, symbol)
        emit_simulated_entry(writer, symbol, list(launches), len(program.parameters) + 1, len(program.shapes))
        return _function(symbol, workspace_bytes, program)

    def finish(self, model: Kernel, calls: Sequence[StepCall]) -> Module:
        define_remainder(self.module_writer)
        return self._host.finish(model, calls)


def _claim(symbols: Names, program: Program) -> str:
    return symbols.claim(f"gpu_{identifier(program.name)}")


def _function(symbol: str, workspace_bytes: int, program: Program) -> StepFunction:
    return StepFunction(symbol, workspace_bytes, 0, frozenset(allocated(program.body, "global")))
