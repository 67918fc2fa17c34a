"""From schedules to a module."""

from collections.abc import Sequence
from typing import Any

from ..runtime.errors import ArgumentError
from ..runtime.module.module import Module
from ..runtime.targets.target import Target
from .backends.registry import backend_of, check_schedule_fits
from .language.workload import Workload
from .lowering import as_schedule, lower_with
from .schedule.schedule import Schedule


def build(
    schedule: Schedule | Workload | Sequence[Schedule | Workload],
    target: Target | str | dict[str, Any] = "native",
    *,
    threads: int | None = None,
    simulate: bool = False,
) -> Module:
    """Compile a schedule, or a workload with its plain schedule. A list gives a kernel for each.

    The plain schedule is not optimised, so for a fast module from a workload, use `kf.compile`.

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
    backend = backend_of(parsed.kind)
    emitter = backend.new_module(parsed, threads=threads, simulate=bool(simulate))
    for each in schedules:
        check_schedule_fits(each, parsed)
    return emitter.finish([emitter.add_kernel(each, lower_with(backend, each)) for each in schedules])


def plain_schedule(workload: Workload, target: Target) -> Schedule:
    """What a workload is built with when it has no schedule."""
    return backend_of(target.kind).plain_schedule(workload)
