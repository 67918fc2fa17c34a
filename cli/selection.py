"""Choosing the schedules for `build` and `show`: a stored record, or the search's first choice."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import typer

from ..compiler import Schedule, Workload
from ..frontends.model import Model
from ..rpc.transport.text import printable
from ..runtime.errors import ArgumentError, suggest
from ..runtime.targets.target import Target
from ..tuner.records.database import best_record, reading
from ..tuner.records.ranges import with_stored_ranges
from ..tuner.records.records import Records, StoredTask, timing_mode
from ..tuner.records.rows import Record, Trial, is_disturbed
from ..tuner.units import count, duration, printable_lines
from .models.selection import ModelSelection, select_model
from .workloads import load_workload

_LISTED = 20


@dataclass(frozen=True)
class Selection:
    schedule: Schedule
    target: Target
    threads: int | None
    # Where it came from, unless it is untuned.
    task: StoredTask | None = None
    record: Record | None = None

    def __str__(self) -> str:
        what = f"{self.schedule.workload.name} for {self.target}"
        if not (self.task and self.record):
            return f"{what}, untuned"
        trial = self.record.trial
        outcome = f"failed ({trial.failure.cause})" if trial.failure else duration(trial.seconds)
        threads = count(self.task.threads, "thread")
        flag = f", disturbed (spread {trial.spread:.0%})" if is_disturbed(trial.spread) else ""
        return printable(f"{what}: record {self.record.id}, {outcome} on {threads}, {self.task.mode}{flag}")

    @property
    def failures(self) -> list[str]:
        """Each failure in the record's history, oldest first."""
        return (
            [describe_failure(trial) for trial in self.record.history if trial.failure] if self.record else []
        )


def describe_failure(trial: Trial) -> str:
    assert trial.failure
    where = f" on {trial.device}" if trial.device else ""
    return printable_lines(f"{trial.failure.cause}{where} in run {trial.run}: {trial.failure.message}")


def select(
    name: str | Workload | Model | None,
    arguments: Sequence[str],
    *,
    db: Path,
    target: str | None,
    key: str | None,
    threads: int | None,
    flush: bool,
    untuned: bool,
    record: int | None,
    inputs: Path | None = None,
    strict: bool = False,
    precision: str | None = None,
    on_cpu: Sequence[str] = (),
    needs_records: bool = True,
) -> Selection | ModelSelection:
    """Without `needs_records`, a model that was never tuned is taken untuned."""
    db = db.expanduser()
    if record is not None:
        if name or target or key or threads or flush or untuned or precision or on_cpu:
            raise typer.BadParameter("a record knows its workload, target and threads: give --record alone.")
        return _numbered(db, record)
    if name is None:
        raise typer.BadParameter("give a WORKLOAD, or --record N.")
    if target is not None and key is not None:
        raise typer.BadParameter("give --target or --key, not both.")
    workload = (
        load_workload(name, arguments, inputs, strict=strict, precision=precision)
        if isinstance(name, str)
        else name
    )
    chosen = Target.parse("native" if target is None else target) if key is None else _target_of(db, key)
    if isinstance(workload, Model):
        selection = select_model(workload, chosen, threads, None if untuned else db, flush, on_cpu)
        if (
            needs_records
            and not untuned
            and selection.stored.partition.workloads
            and not selection.stored.records
        ):
            raise ArgumentError(_no_kernel_records(db, workload, chosen, threads, flush))
        return selection
    if on_cpu:
        raise typer.BadParameter("only a model has nodes.", param_hint="--on-cpu")
    if untuned:
        return _first_choice(workload, chosen, threads)
    if not db.exists():
        raise ArgumentError(f"there is no database at {db}. Run `kernelfarm tune` first, or pass --untuned.")
    with reading(db) as records:
        if found := best_record(records, workload, chosen, threads, flush):
            task, best, schedule = found
            return Selection(with_stored_ranges(records, task, schedule), chosen, task.threads, task, best)
        wanted = f"{workload} on {chosen}, " + (f"{count(threads, 'thread')}, " if threads else "")
        raise ArgumentError(
            f"{db} has no record of {wanted}{timing_mode(chosen, flush)}. Tune it first, or pass --untuned."
            f"{_contents(records, workload)}"
        )


def _no_kernel_records(db: Path, model: Model, target: Target, threads: int | None, flush: bool) -> str:
    advice = "Run `kernelfarm tune` first, with the same sizes and precision, or pass --untuned."
    if not db.exists():
        return f"there is no database at {db}. {advice}"
    wanted = f"{target}, " + (f"{count(threads, 'thread')}, " if threads else "") + timing_mode(target, flush)
    with reading(db) as records:
        keys = f" Its keys, for --key, are: {', '.join(records.keys())}." if records.keys() else ""
    return printable_lines(f"{db} has no record of any kernel of {model.name} on {wanted}. {advice}{keys}")


def _numbered(db: Path, number: int) -> Selection:
    with reading(db) as records:
        if not (found := records.find(number)):
            raise ArgumentError(f"{db} has no record {number}. `kernelfarm export` lists those that it has.")
    task, record = found
    return Selection(record.trace.apply(task.workload), task.target, task.threads, task, record)


def _target_of(db: Path, key: str) -> Target:
    with reading(db) as records:
        targets = records.keys()
    if key not in targets:
        raise ArgumentError(f"nothing in {db} was tuned for the key {key!r}. {suggest(key, targets)}")
    return targets[key]


def _first_choice(workload: Workload, target: Target, threads: int | None) -> Selection:
    from ..tuner.search import first_choice

    return Selection(first_choice(workload, target, threads), target, threads)


def _contents(records: Records, wanted: Workload) -> str:
    tasks = sorted(
        records.tasks(), key=lambda task: (task.workload != wanted, task.workload.name != wanted.name)
    )
    lines = [
        printable(f"{task.workload} on {task.target}, {count(task.threads, 'thread')}, {task.mode}")
        + ("" if next(records.fastest(task), None) else ": none passed")
        for task in tasks[:_LISTED]
    ]
    lines += [f"and {len(tasks) - _LISTED} more"] if len(tasks) > _LISTED else []
    return "\n  ".join([" It has:", *lines]) if lines else " It is empty."
