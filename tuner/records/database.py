"""`kf.Database`, and looking up the best record for a workload."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from ...compiler import Schedule, Workload
from ...runtime.errors import ArgumentError
from ...runtime.targets.target import Target
from .records import Record, Records, StoredTask, timing_mode
from .store import RecordStore

EXPORT_VERSION = 1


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
        if not self._path.exists():
            return None
        with reading(self._path) as records:
            found = best_record(records, workload, parsed, threads, flush)
        return found[2] if found else None

    def export(self, file: TextIO) -> int:
        """Write each record as a line of JSON, and return how many there were."""
        count = 0
        with reading(self._path) as records:
            for line in _exported(records):
                file.write(json.dumps(line) + "\n")
                count += 1
        return count


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Records]:
    with contextlib.closing(RecordStore(path, writable=False)) as store:
        yield Records(store)


def best_record(
    records: Records, workload: Workload, target: Target, threads: int | None, flush: bool
) -> tuple[StoredTask, Record, Schedule] | None:
    tasks = [
        task
        for task in records.tasks(workload)
        if (task.target.identity, task.mode) == (target.identity, timing_mode(target, flush))
        and threads in (None, task.threads)
    ]
    for task in sorted(tasks, key=lambda task: -task.threads):
        for record, schedule in records.fastest(task):
            return task, record, schedule
    return None


def _exported(records: Records) -> Iterable[dict[str, object]]:
    for task in records.tasks():
        shared = {
            "workload": task.workload.name,
            "workload_hash": task.workload.structural_hash,
            "target": task.target.identity,
            "threads": task.threads,
            "mode": task.mode,
        }
        definition = json.loads(task.workload.to_json())
        for record in records.of(task.id):
            trial = record.trial
            yield {
                "version": EXPORT_VERSION,
                "id": record.id,
                **shared,
                "run": record.run,
                "elapsed": record.elapsed,
                "device": trial.device,
                "seconds": trial.seconds,
                "measured_seconds": trial.measured_seconds,
                "spread": trial.spread,
                "failure": trial.failure and vars(trial.failure),
                "trace": json.loads(trial.trace.to_json()),
                "definition": definition,
            }
