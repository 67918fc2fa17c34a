"""`kf.compile`: a fast module with nothing measured."""

import os
from pathlib import Path
from typing import Any

from ..compiler import Schedule, Workload, build
from ..runtime.errors import ArgumentError
from ..runtime.module.arguments import check_threads
from ..runtime.module.module import Module
from ..runtime.targets.target import Target
from .records.database import best_record, reading, warn_if_missing
from .search import first_choice


def compile(
    workload: Workload,
    target: Target | str | dict[str, Any] = "native",
    *,
    threads: int | None = None,
    db: str | os.PathLike[str] | None = None,
    simulate: bool = False,
) -> Module:
    """Compile with the best schedule stored in `db` or, if there is none, with the search's first choice.

    Args:
        threads: The threads to schedule for, which the module uses when a call does not say. By default
            they are the most that `db` has a record for, or else all cores.
        db: A database that `kf.tune` wrote. One that does not exist yet counts as empty.
        simulate: Run a module for a GPU on this machine's processor instead.
    """
    if isinstance(workload, Schedule):
        raise ArgumentError("kf.compile chooses the schedule itself. To compile a given one, use kf.build.")
    if not isinstance(workload, Workload):
        raise ArgumentError(
            f"kf.compile takes one Workload, not {workload!r:.80}. Use kf.Workload(inputs, outputs)."
        )
    if not isinstance(db, str | os.PathLike | None):
        raise ArgumentError(f"db must be a path or a kf.Database, not {db!r:.80}.")
    parsed = Target.parse(target)
    threads = None if threads is None else check_threads(threads)
    if db is not None and not warn_if_missing(path := Path(db).expanduser()):
        with reading(path) as records:
            if stored := best_record(records, workload, parsed, threads, flush=False):
                task, _, schedule = stored
                return build(schedule, parsed, threads=task.threads, simulate=simulate)
    return build(first_choice(workload, parsed, threads), parsed, threads=threads, simulate=simulate)
