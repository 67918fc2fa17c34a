"""`kf.Database`, and looking up the best record for a workload."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from ...compiler import Schedule, Workload
from ...runtime.errors import ArgumentError
from ...runtime.targets.target import Target
from .ranges import with_stored_ranges
from .records import Records, StoredTask, serving_modes, timing_mode
from .rows import EXPORT_VERSION, Record, Trial
from .store import RecordStore


class Database:
    """The records that tuning has left in a file. It need not exist yet, and is open only during a call."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser()

    def __fspath__(self) -> str:
        return str(self._path)

    def __repr__(self) -> str:
        return f"Database({str(self._path)!r})"

    def best(
        self,
        workload: Workload,
        target: str | dict[str, Any] | Target = "native",
        *,
        threads: int | None = None,
        flush: bool = False,
    ) -> Schedule | None:
        """The fastest stored schedule, or None.

        Without `threads`, it is the one for the most threads that were tuned. With `flush`, it is the best of
        those timed with flushed caches.
        """
        if not isinstance(workload, Workload):
            raise ArgumentError(f"best() takes a Workload, not {type(workload).__name__}.")
        parsed = Target.parse(target)
        if warn_if_missing(self._path):
            return None
        with reading(self._path) as records:
            found = best_record(records, workload, parsed, threads, flush)
            return with_stored_ranges(records, found[0], found[2]) if found else None

    def export(self, file: TextIO) -> int:
        """Write each record as a line of JSON, and return how many there were."""
        count = 0
        with reading(self._path) as records:
            for line in _exported(records):
                file.write(line)
                count += 1
        return count

    def merge(self, source: str | os.PathLike[str]) -> int:
        """Import the records of an export or of another database, and return how many were new.

        They rank behind those that were measured here, until a tune has raced them.
        """
        from .merging import merge

        if not isinstance(source, str | os.PathLike):
            raise ArgumentError(f"merge() takes a path or a kf.Database, not {source!r:.80}.")
        return merge(Path(source).expanduser(), self._path).added


def warn_if_missing(path: Path) -> bool:
    """A misspelt path would otherwise pass for a workload that was never tuned."""
    if missing := not path.exists():
        logging.getLogger("kernelfarm").warning(
            "there is no database at %s, so no tuned schedule was found.", path.absolute()
        )
    return missing


def reading(path: Path) -> contextlib.closing[Records]:
    return contextlib.closing(Records(RecordStore(path, writable=False)))


def best_record(
    records: Records,
    workload: Workload,
    target: Target,
    threads: int | None,
    flush: bool,
    *,
    in_model: bool = False,
) -> tuple[StoredTask, Record, Schedule] | None:
    """A model prefers the records that were timed as inside one, and a kernel by itself the others."""
    modes = serving_modes(timing_mode(target, flush, streamed=in_model))
    tasks = [
        task
        for task in records.tasks(workload)
        if task.target.identity == target.identity and task.mode in modes and threads in (None, task.threads)
    ]
    for task in sorted(tasks, key=lambda task: (-task.threads, modes.index(task.mode))):
        for record, schedule in records.fastest(task):
            return task, record, schedule
    return None


def _exported(records: Records) -> Iterator[str]:
    for task in records.tasks():
        shared = {
            "workload": task.workload.name,
            "workload_hash": task.workload.structural_hash,
            "target": task.target.identity,
            "threads": task.threads,
            "mode": task.mode,
            "target_details": json.loads(task.target.to_json()),
            "keys": records.keys_of(task),
            "unchecked": records.unchecked(task.id),
        }
        definition = task.workload.to_json()
        variants = records.variants_with(task)
        for record in records.of(task.id):
            fields = {
                "version": EXPORT_VERSION,
                "id": record.id,
                **shared,
                **_fields(next((each for each in record.history if not each.failure), record.trial)),
                "seconds": record.trial.seconds,
                "failure": record.trial.failure and vars(record.trial.failure),
                "imported": bool(record.trial.hops),
                "history": [_fields(trial) for trial in record.history],
            }
            if variants:  # They are long, so only the task's first line has them.
                fields["variants"], variants = variants, {}
            # The two documents are JSON already. Parsing and printing them again would take most of the time.
            yield f'{json.dumps(fields)[:-1]}, "trace": {record.trace_json}, "definition": {definition}}}\n'


def _fields(trial: Trial) -> dict[str, object]:
    return {
        "run": trial.run,
        "elapsed": trial.elapsed,
        "device": trial.device,
        "measured_seconds": trial.measured_seconds,
        "spread": trial.spread,
        "failure": trial.failure and vars(trial.failure),
    }
