"""From schedules to a module for a GPU, or to one that simulates that GPU on this machine."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ....runtime.cuda.assembling import compile_code
from ....runtime.cuda.target import GpuTarget
from ....runtime.llvm import compile_object
from ....runtime.module.manifest import Kernel
from ....runtime.module.module import Module
from ....runtime.targets.host import host_target
from ....runtime.targets.target import Target
from ...building import describe_kernel
from ...language.workload import Workload
from ...llvm.writer import ModuleWriter
from ...loops.passes import lowering_steps
from ...loops.program import Program
from ...naming import Names
from ...schedule.schedule import Schedule
from .codegen import simulation
from .codegen.maths import define_library
from .emitting import emit_launches, emit_simulated_entry

_PLAIN_BLOCK = 128


def thread_for_each_element(workload: Workload) -> Schedule:
    """A launch for each stage, with a thread for each element."""
    schedule = Schedule(workload)
    for stage in schedule.stages:
        if stage.kind == "compute" and math.prod(stage.tensor.shape) > 1:
            elements = schedule.fuse(*(loop for loop in stage.loops if not loop.is_reduction))
            blocks, threads = schedule.split(elements, _PLAIN_BLOCK)
            schedule.bind(blocks, "blockIdx.x")
            schedule.bind(threads, "threadIdx.x")
    return schedule


def build_for_gpu(schedules: Sequence[Schedule], target: Target, *, simulate: bool) -> Module:
    assert isinstance(target, GpuTarget)
    programs = [lowering_steps(schedule, gpu=True)[-1].program for schedule in schedules]
    return build_programs(schedules, programs, target, simulate=simulate)


def build_programs(
    schedules: Sequence[Schedule], programs: Sequence[Program], target: GpuTarget, *, simulate: bool
) -> Module:
    # A simulation's target is this machine, marked as emulated, so its times can never pass for a GPU's.
    unit, symbols = ModuleWriter(replace(host_target(), emulated=True) if simulate else target), Names()
    if simulate:
        simulation.add_simulator(unit)
    kernels = [_emit_kernel(unit, target, *pair, symbols) for pair in zip(schedules, programs, strict=True)]
    define_library(unit)
    text = unit.text()
    if simulate:
        return Module(
            unit.target, tuple(kernels), compile_object(text, unit.target, imports=simulation.IMPORTS), text
        )
    code, usage = compile_code(text, target)
    for position, kernel in enumerate(kernels if usage else ()):
        measured = (replace(each, **vars(usage[each.symbol])) for each in kernel.launches)
        kernels[position] = replace(kernel, launches=tuple(measured))
    return Module(target, tuple(kernels), code, text)


def _emit_kernel(
    unit: ModuleWriter, target: GpuTarget, schedule: Schedule, program: Program, symbols: Names
) -> Kernel:
    kernel = describe_kernel(schedule, program, symbols)
    emitted = emit_launches(unit, target, program, kernel.symbol)
    kernel = replace(kernel, shared_bytes=emitted.workspace_bytes, threads=1)
    if unit.target is target:
        return replace(kernel, launches=emitted.launches)
    for symbol, prepares in ((kernel.prepare_symbol, True), (kernel.symbol, False)):
        if symbol:
            plan = [launch for launch in emitted.launches if launch.prepares == prepares]
            emit_simulated_entry(unit, symbol, plan, len(program.parameters) + 1)
    return kernel
