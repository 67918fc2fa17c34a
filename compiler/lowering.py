"""Lowering: from a schedule to the loop program, through a back end's passes and any that users added."""

import time
from dataclasses import dataclass

from ..runtime.errors import ArgumentError
from . import limits
from .backends.backend import CompilerBackend, ExtentsInMemory
from .backends.registry import DEFAULT_KIND, backend_of, required_kind
from .extensions import note_extension
from .language.workload import Workload
from .loops.passes import BUILD_LOOPS, Pass, PassList
from .loops.program import Program
from .schedule.schedule import Schedule
from .stages.refusal import refuse

#: What `add_pass` and `remove_pass` edit. Each back end decides what it takes from the list.
PASSES = PassList(backend_of(DEFAULT_KIND).passes)


@dataclass(frozen=True)
class PassResult:
    name: str
    seconds: float
    program: Program


def lower(schedule: Schedule | Workload, *, simple: bool = False) -> Program:
    """The loop program. With `simple`, it is shown as the schedule describes it, before any pass has run."""
    schedule = as_schedule(schedule)
    backend = backend_of(required_kind(schedule))
    return backend.build_loops(schedule) if simple else lower_with(backend, schedule)


def lowering_steps(schedule: Schedule | Workload, *, gpu: bool = False) -> list[PassResult]:
    """The program after each pass, and the time that the pass took.

    A schedule that binds a loop or uses shared memory is lowered for a GPU. With `gpu`, any schedule is.
    """
    schedule = as_schedule(schedule)
    return _run_passes(backend_of("cuda" if gpu else required_kind(schedule)), schedule)


def lower_with(
    backend: CompilerBackend, schedule: Schedule, in_memory: ExtentsInMemory | None = None
) -> Program:
    """The program that this back end would emit for the schedule."""
    return _run_passes(backend, schedule, in_memory)[-1].program


def _run_passes(
    backend: CompilerBackend, schedule: Schedule, in_memory: ExtentsInMemory | None = None
) -> list[PassResult]:
    started = time.perf_counter()
    program = backend.build_loops(schedule, in_memory)
    results = [PassResult(BUILD_LOOPS, time.perf_counter() - started, program)]
    for name, run in backend.passes_to_run(PASSES).items():
        started = time.perf_counter()
        try:
            program = run(program)
        except limits.LimitError as error:
            refuse(f"the program grows too large in {name}: {error}", "Split and fuse fewer times.")
        if not isinstance(program, Program):
            raise ArgumentError(f"pass {name} must return a Program, but returned {program!r:.80}.")
        results.append(PassResult(name, time.perf_counter() - started, program))
    return results


def add_pass(function: Pass, *, after: str = "shorten_loops", name: str | None = None) -> None:
    """Run `function(program) -> program` in every lowering from now on. It replaces any pass of its name."""
    name = name or getattr(function, "__name__", None)
    if not callable(function) or not name:
        raise ArgumentError(f"a pass needs a function and a name, but got {function!r:.80} and {name!r}.")
    PASSES.add(name, function, after)
    note_extension()


def remove_pass(name: str) -> None:
    """Stop running the pass of this name."""
    PASSES.remove(name)
    note_extension()


def as_schedule(given: Schedule | Workload) -> Schedule:
    if not isinstance(given, Schedule | Workload):
        raise ArgumentError(f"expected a Schedule or a Workload, but got {given!r:.80}.")
    return Schedule(given) if isinstance(given, Workload) else given
