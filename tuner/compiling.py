"""`kf.compile`: a fast module with nothing measured."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from ..compiler import Schedule, Workload, build
from ..compiler.backends.registry import backend_of
from ..compiler.graph.linking.linker import link_model
from ..compiler.graph.linking.memory import check_pools
from ..frontends.model import Model
from ..runtime.errors import ArgumentError
from ..runtime.module.arguments import check_threads
from ..runtime.module.module import Module
from ..runtime.targets.target import Target
from .models.placing import host_schedules, placed
from .records.database import best_record, reading, warn_if_missing
from .records.kernels import stored_kernels, untuned_kernels
from .records.ranges import with_stored_ranges
from .search import first_choice
from .settings import node_names


def compile(
    workload: Workload | Model,
    target: Target | str | dict[str, Any] = "native",
    *,
    threads: int | None = None,
    db: str | os.PathLike[str] | None = None,
    simulate: bool = False,
    pools: Mapping[str, int | None] | None = None,
    on_cpu: str | Sequence[str] | None = None,
) -> Module:
    """Compile with the best schedule stored in `db` or, if there is none, with the search's first choice.

    That goes for each kernel of a model, whose module holds its weights and runs it in one native call.

    Args:
        threads: The threads to schedule for, which the module uses when a call does not say. By default
            they are the most that `db` has a record for, or else all cores. A model never uses more.
        db: A database that `kf.tune` wrote. One that does not exist yet counts as empty.
        simulate: Run a module for a GPU on this machine's processor instead.
        pools: Named memories for a model's buffers, best first, each with its limit in bytes or None.
        on_cpu: Nodes of a GPU's model whose steps run on the CPU, by name or with wildcards.
    """
    if isinstance(workload, Schedule):
        raise ArgumentError("kf.compile chooses the schedule itself. To compile a given one, use kf.build.")
    if not isinstance(workload, Workload | Model):
        raise ArgumentError(
            f"kf.compile takes one Workload or Model, not {workload!r:.80}. Use kf.Workload(inputs, outputs)."
        )
    if not isinstance(db, str | os.PathLike | None):
        raise ArgumentError(f"db must be a path or a kf.Database, not {db!r:.80}.")
    parsed = Target.parse(target)
    threads = None if threads is None else check_threads(threads)
    if isinstance(workload, Model):
        return _compile_model(workload, parsed, threads, db, bool(simulate), pools, node_names(on_cpu))
    for name, value in (("pools", pools), ("on_cpu", on_cpu)):
        if value is not None:
            raise ArgumentError(
                f"{name}= is for a Model. To use it, wrap the tensors in kf.Model(inputs, outputs)."
            )
    if db is not None and not warn_if_missing(path := Path(db).expanduser()):
        with reading(path) as records:
            if stored := best_record(records, workload, parsed, threads, flush=False):
                task, _, schedule = stored
                schedule = with_stored_ranges(records, task, schedule)
                return build(schedule, parsed, threads=task.threads, simulate=simulate)
    return build(first_choice(workload, parsed, threads), parsed, threads=threads, simulate=simulate)


def _compile_model(
    model: Model,
    target: Target,
    threads: int | None,
    db: str | os.PathLike[str] | None,
    simulate: bool,
    pools: Mapping[str, int | None] | None,
    on_cpu: Sequence[str],
) -> Module:
    # Partitioning and searching take seconds, so refuse what can be refused first.
    backend_of(target.kind).new_model(target, simulate=simulate)
    check_pools(pools)
    partition = placed(model, target, on_cpu)
    path = None if db is None or warn_if_missing(Path(db).expanduser()) else Path(db).expanduser()
    with reading(path) if path else nullcontext() as records:
        stored = (
            stored_kernels(records, partition, target, threads)
            if records
            else untuned_kernels(partition, target, threads)
        )
        on_host = host_schedules(partition, target, threads, records, simulate=simulate)
    schedules = {
        each: stored.schedules.get(each) or first_choice(each, target, stored.threads)
        for each in stored.partition.workloads
    }
    threads = threads if on_host else stored.threads
    return link_model(
        stored.partition, schedules, target, threads, pools, host_schedules=on_host, simulate=simulate
    )
