"""From schedules to a module."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..runtime.errors import ArgumentError
from ..runtime.llvm import compile_object
from ..runtime.module.manifest import Kernel, Parameter
from ..runtime.module.module import Module
from ..runtime.targets.target import Target
from .backends.cpu.functions import Frame, emit_entry
from .language.tensor import Tensor
from .language.workload import Workload
from .llvm.maths.floats import LIBRARY_CALLS
from .llvm.writer import ModuleWriter
from .loops import storage
from .loops.passes import as_schedule, lower
from .loops.program import Program
from .naming import Names, identifier
from .schedule.primitives.binding import is_for_gpu
from .schedule.schedule import Schedule
from .stages.refusal import refuse


def build(
    schedule: Schedule | Workload | Sequence[Schedule | Workload],
    target: Target | str | dict[str, Any] = "native",
    *,
    threads: int | None = None,
    simulate: bool = False,
) -> Module:
    """Compile a schedule, or a workload with its plain schedule. A list gives a kernel for each.

    `threads` is how many the kernels use when a call does not say; by default, all cores. With `simulate`,
    a module for a GPU runs on this machine's processor instead.
    """
    given: Sequence[Any] = schedule if isinstance(schedule, list | tuple) else [schedule]
    parsed = Target.parse(target)
    schedules = [
        plain_schedule(each, parsed) if isinstance(each, Workload) else as_schedule(each) for each in given
    ]
    names = [each.workload.name for each in schedules]
    if not names or len(set(names)) < len(names):
        raise ArgumentError(f"a module needs one or more kernels with different names, but got {names}.")
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise ArgumentError(f"threads must be a positive integer, but is {threads!r:.80}.")
    if parsed.kind == "cuda":
        from .backends.cuda.building import build_for_gpu  # A build for a CPU need not load it.

        return build_for_gpu(schedules, parsed, simulate=bool(simulate))
    if simulate:
        raise ArgumentError(f"only a GPU can be simulated, and '{parsed}' is not one.")
    for each in filter(is_for_gpu, schedules):
        refuse(
            f"the schedule of {each.workload.name} binds loops or shares stages, which '{parsed}' cannot do.",
            'Build it for a GPU. To run it here: kf.build(s, "cuda -arch=sm_90", simulate=True).',
        )
    unit, symbols = ModuleWriter(parsed), Names()
    kernels = tuple(_emit_kernel(unit, each, symbols, threads) for each in schedules)
    text = unit.text()
    return Module(unit.target, kernels, compile_object(text, unit.target, imports=LIBRARY_CALLS), text)


def plain_schedule(workload: Workload, target: Target) -> Schedule:
    """What a workload is built with when it has no schedule."""
    if target.kind == "cuda":
        from .backends.cuda.building import thread_for_each_element

        return thread_for_each_element(workload)
    return Schedule(workload)


def _emit_kernel(unit: ModuleWriter, schedule: Schedule, symbols: Names, threads: int | None) -> Kernel:
    program = lower(schedule)
    kernel = describe_kernel(schedule, program, symbols)
    shared_bytes, per_thread_bytes = storage.workspace_sizes(program.prepare + program.body)
    for name, body in ((kernel.prepare_symbol, program.prepare), (kernel.symbol, program.body)):
        if name:
            emit_entry(Frame(unit, name, shared_bytes, per_thread_bytes), program, body)
    return replace(kernel, shared_bytes=shared_bytes, per_thread_bytes=per_thread_bytes, threads=threads)


def describe_kernel(schedule: Schedule, program: Program, symbols: Names) -> Kernel:
    """What the manifest says of a kernel on any target."""
    workload = schedule.workload
    # The prefix keeps a kernel called "exp" apart from the C library's function.
    symbol = symbols.claim(f"kernel_{identifier(workload.name)}")
    return Kernel(
        name=workload.name,
        symbol=symbol,
        inputs=tuple(map(_parameter, workload.inputs)),
        outputs=tuple(map(_parameter, workload.outputs)),
        prepare_symbol=symbols.claim(f"{symbol}_prepare") if program.prepare else None,
        prepared_bytes=storage.side_by_side(program.prepared)[1],
        operations=workload.operations,
        trace=schedule.trace.to_json(),
    )


def _parameter(tensor: Tensor) -> Parameter:
    return Parameter(tensor.name, tensor.shape, tensor.dtype, tensor.constant)
