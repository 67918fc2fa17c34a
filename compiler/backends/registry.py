"""The back end of each kind of target. A new kind needs a folder beside this file, and one entry here."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass

from ...runtime.targets.target import Target
from ..schedule.internals import ranges_of
from ..schedule.schedule import Schedule
from ..stages.refusal import refuse
from ..stages.stage import BOUND, Stage
from .backend import CompilerBackend


@dataclass(frozen=True)
class _Registration:
    #: The module that defines `BACKEND`. It is imported on first use.
    module: str
    #: Whether a stage uses primitives that only this back end can lower.
    is_required_by: Callable[[Stage], bool] = lambda stage: False
    #: For the error when such a schedule is built for another target: what it does, and the remedy.
    usage: str = ""
    remedy: str = ""


#: The kind that a schedule is lowered for when it requires no other.
DEFAULT_KIND = "llvm"
_BACKENDS = {
    "llvm": _Registration(".cpu.backend"),
    "cuda": _Registration(
        ".cuda.backend",
        lambda stage: stage.scope == "shared" or not BOUND.isdisjoint(stage.marks.values()),
        "binds loops or shares stages",
        'Build it for a GPU. To run it here: kf.build(s, "cuda -arch=sm_90", simulate=True).',
    ),
}


@functools.cache
def backend_of(kind: str) -> CompilerBackend:
    """The back end for targets whose `kind` this is."""
    backend: CompilerBackend = importlib.import_module(_BACKENDS[kind].module, __package__).BACKEND
    return backend


def required_kind(schedule: Schedule) -> str:
    """The kind of target whose own primitives the schedule uses, or else the default."""
    stages = [*schedule.stages, *(stage for each in ranges_of(schedule) for stage in each.stages.values())]
    kinds = (kind for kind, entry in _BACKENDS.items() if any(map(entry.is_required_by, stages)))
    return next(kinds, DEFAULT_KIND)


def check_schedule_fits(schedule: Schedule, target: Target) -> None:
    """Refuse a schedule that uses the primitives of another kind of target."""
    if (kind := required_kind(schedule)) not in (DEFAULT_KIND, target.kind):
        entry = _BACKENDS[kind]
        refuse(
            f"the schedule of {schedule.workload.name} {entry.usage}, which '{target}' cannot do.",
            entry.remedy,
        )
