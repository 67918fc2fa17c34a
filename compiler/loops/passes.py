"""Lowering as a list of named passes."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from ...runtime.errors import ArgumentError, suggest
from .. import limits
from ..analysis.bounds import infer_bounds
from ..backends.cpu.prefetching import insert_prefetches
from ..backends.cpu.tails import shorten_loops, split_tails
from ..extensions import note_extension
from ..language.workload import Workload
from ..schedule.internals import stages_of
from ..schedule.primitives.binding import is_for_gpu
from ..schedule.schedule import Schedule
from ..stages.refusal import refuse
from .nests import Nests, build_program
from .program import Program
from .tidying import check_unrolled_size, remove_unit_loops, serialise_nested_parallelism

Pass = Callable[[Program], Program]
_FIRST = "build_loops"

PASSES: dict[str, Pass] = {
    each.__name__: each
    for each in (
        insert_prefetches,
        remove_unit_loops,
        serialise_nested_parallelism,
        split_tails,
        shorten_loops,
        check_unrolled_size,
    )
}


@dataclass(frozen=True)
class PassResult:
    name: str
    seconds: float
    program: Program


def lower(schedule: Schedule | Workload, *, simple: bool = False) -> Program:
    """The loop program. With `simple`, it is shown as the schedule describes it, before any pass has run."""
    if simple:
        return build_loops(schedule)
    return lowering_steps(schedule)[-1].program


def lowering_steps(schedule: Schedule | Workload, *, gpu: bool = False) -> list[PassResult]:
    """The program after each pass, and the time that the pass took.

    A schedule that binds a loop or shares a stage is lowered for a GPU. With `gpu`, any schedule is.
    """
    started = time.perf_counter()
    schedule, passes = as_schedule(schedule), PASSES
    if gpu := gpu or is_for_gpu(schedule):
        from ..backends.cuda.lowering.passes import gpu_passes  # A build for a CPU need not load it.

        passes = gpu_passes(PASSES)
    program = build_loops(schedule, gpu=gpu)
    results = [PassResult(_FIRST, time.perf_counter() - started, program)]
    for name, run in passes.items():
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
    order = [_FIRST, *(known for known in PASSES if known != name)]
    if after not in order:
        raise ArgumentError(f"there is no pass called {after}. {suggest(after, order)}")
    order.insert(order.index(after) + 1, name)
    known = {**PASSES, name: function}
    PASSES.clear()
    PASSES.update({each: known[each] for each in order[1:]})
    note_extension()


def remove_pass(name: str) -> None:
    if name not in PASSES:
        raise ArgumentError(f"there is no pass called {name}. {suggest(name, PASSES)}")
    del PASSES[name]
    note_extension()


def as_schedule(given: Schedule | Workload) -> Schedule:
    if not isinstance(given, Schedule | Workload):
        raise ArgumentError(f"expected a Schedule or a Workload, but got {given!r:.80}.")
    return Schedule(given) if isinstance(given, Workload) else given


def build_loops(given: Schedule | Workload, *, gpu: bool = False) -> Program:
    schedule, nests = as_schedule(given), Nests
    if gpu or is_for_gpu(schedule):
        from ..backends.cuda.lowering.nests import GpuNests

        nests = GpuNests
    try:
        placements = infer_bounds(schedule.workload, stages_of(schedule))
        return build_program(schedule.workload, nests(schedule.workload, placements))
    except limits.LimitError as error:
        refuse(f"an index grows too large: {error}", "Use a simpler layout, or split and fuse fewer times.")
