"""Counting a GPU kernel's bank conflicts, by running it in the simulator."""

from functools import partial
from typing import Any

from ..runtime.cuda.target import GpuTarget
from ..runtime.errors import ArgumentError
from ..runtime.targets.target import Target
from .backends.cuda.backend import BACKEND
from .backends.cuda.codegen.conflicts import ConflictLog, CountingSimulation
from .backends.cuda.modules import SimulationEmitter
from .lowering import as_schedule, lower_with
from .schedule.schedule import Schedule


def count_bank_conflicts(
    schedule: Schedule, target: Target | str, /, *inputs: Any, **sizes: int
) -> dict[str, int]:
    """Simulate one call, and count for each shared buffer the turns that warps lost to bank conflicts."""
    schedule, gpu, log = as_schedule(schedule), Target.parse(target), ConflictLog()
    if not isinstance(gpu, GpuTarget):
        raise ArgumentError(f"only a GPU has banks of shared memory, but the target is '{gpu}'.")
    emitter = SimulationEmitter(gpu, partial(CountingSimulation, log))
    emitter.finish([emitter.add_kernel(schedule, lower_with(BACKEND, schedule))])(*inputs, **sizes)
    return log.totals()
