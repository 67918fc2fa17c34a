"""From schedules to a module."""

from collections.abc import Sequence
from typing import Any

from ..runtime.errors import ArgumentError
from ..runtime.llvm import compile_object
from ..runtime.manifest import Kernel, Parameter
from ..runtime.module import Module
from ..runtime.target import Target
from .codegen import storage
from .codegen.builder import Unit
from .codegen.functions import Frame, emit_entry
from .codegen.maths.floats import LIBRARY_CALLS
from .language.tensor import Tensor
from .language.workload import Workload
from .lowering.passes import as_schedule, lower
from .naming import Names, identifier
from .schedule.schedule import Schedule


def build(
    schedule: Schedule | Workload | Sequence[Schedule | Workload],
    target: Target | str | dict[str, Any] = "native",
    *,
    threads: int | None = None,
) -> Module:
    """Compile a schedule, or a workload with its plain schedule. A list gives a kernel for each.

    `threads` is how many the kernels use when a call does not say; by default, all cores.
    """
    given: Sequence[Any] = schedule if isinstance(schedule, list | tuple) else [schedule]
    schedules = [as_schedule(each) for each in given]
    names = [each.workload.name for each in schedules]
    if not names or len(set(names)) < len(names):
        raise ArgumentError(f"a module needs one or more kernels with different names, but got {names}.")
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise ArgumentError(f"threads must be a positive integer, but is {threads!r:.80}.")
    unit, symbols = Unit(Target.parse(target)), Names()
    kernels = tuple(_emit_kernel(unit, each, symbols, threads) for each in schedules)
    text = unit.text()
    return Module(unit.target, kernels, compile_object(text, unit.target, imports=LIBRARY_CALLS), text)


def _emit_kernel(unit: Unit, schedule: Schedule, symbols: Names, threads: int | None) -> Kernel:
    workload, program = schedule.workload, lower(schedule)
    shared_bytes, per_thread_bytes = storage.workspace_sizes(program.prepare + program.body)
    # The prefix keeps a kernel called "exp" apart from the C library's function.
    symbol = symbols.claim(f"kernel_{identifier(workload.name)}")
    prepare_symbol = symbols.claim(f"{symbol}_prepare") if program.prepare else None
    for name, body in ((prepare_symbol, program.prepare), (symbol, program.body)):
        if name:
            emit_entry(Frame(unit, name, shared_bytes, per_thread_bytes), program, body)
    return Kernel(
        name=workload.name,
        symbol=symbol,
        inputs=tuple(map(_parameter, workload.inputs)),
        outputs=tuple(map(_parameter, workload.outputs)),
        shared_bytes=shared_bytes,
        per_thread_bytes=per_thread_bytes,
        prepare_symbol=prepare_symbol,
        prepared_bytes=storage.side_by_side(program.prepared)[1],
        threads=threads,
        operations=workload.operations,
        trace=schedule.trace.to_json(),
    )


def _parameter(tensor: Tensor) -> Parameter:
    return Parameter(tensor.name, tensor.shape, tensor.dtype, tensor.constant)
