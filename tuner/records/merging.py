"""Adding another database's records to this one.

Their times were taken apart from those here, so they do not compare. An imported trial therefore belongs to a
run that is marked as an import, and ranks behind every record that was measured here, whatever its time. The
next tune of its workload races the fastest of each import, and so gives them times that do compare.
"""

import json
import sqlite3
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from .rows import FAULTS_OF_THE_CODE, MOST_HOPS, VARIANTS, Record, Trial, checked_variants
from .sources import ForeignTask, read_source
from .store import RecordStore
from .writer import RecordWriter, insert


@dataclass(frozen=True)
class MergeSummary:
    added: int = 0
    # Records that were here already, with a trial that is news.
    updated: int = 0
    known: int = 0
    # The tasks with new records that rank behind one which was measured here.
    contested: int = 0


def merge(source: Path, db: Path) -> MergeSummary:
    tasks = read_source(source)
    merger = _Merger(RecordStore(db, writable=True), source.name)
    try:
        return merger.merge(tasks)
    finally:
        merger.close()


class _Merger(RecordWriter):
    def __init__(self, store: RecordStore, source: str) -> None:
        super().__init__(store)
        self._source = source
        # This import's runs, by their hops. Each is made when first needed, so a repeat adds none.
        self._runs: dict[int, int] = {}

    def merge(self, tasks: Iterable[ForeignTask]) -> MergeSummary:
        counts: Counter[str] = Counter()
        for foreign in tasks:
            # A transaction for each task, so that a running tune is not kept waiting for the whole import.
            with self._store.transaction() as connection:
                task = self._find_or_add_task(connection, foreign)
                best = next(self.ranked(task), None)
                outcomes = [self._take(connection, task, *pair) for pair in foreign.trials.items()]
                for key, choice in foreign.variants.items():
                    self._take_variants(connection, key, choice)
            counts.update(outcomes)
            counts["contested"] += bool(best and not best.trial.hops and "added" in outcomes)
        return MergeSummary(**counts)

    def _find_or_add_task(self, connection: sqlite3.Connection, foreign: ForeignTask) -> int:
        """What this database knows already, such as a workload's name or a key's target, stays."""
        task = foreign.stored
        workload, target = task.workload, task.target.to_json()
        described = (workload.family_hash, workload.name, float(workload.operations), workload.to_json())
        identity = (workload.structural_hash, task.target.identity, task.threads, task.mode)
        connection.execute(
            "INSERT OR IGNORE INTO workloads VALUES (?, ?, ?, ?, ?)", (identity[0], *described)
        )
        connection.executemany(
            "INSERT OR IGNORE INTO keys VALUES (?, ?)", [(key, target) for key in foreign.keys]
        )
        connection.execute("INSERT OR IGNORE INTO tasks VALUES (NULL, ?, ?, ?, ?, ?)", (*identity, target))
        [(number,)] = connection.execute(
            "SELECT id FROM tasks WHERE (workload, identity, threads, mode) = (?, ?, ?, ?)", identity
        )
        if foreign.unchecked:
            statement = "INSERT OR IGNORE INTO task_states (task, unchecked) VALUES (?, ?)"
            connection.execute(statement, (number, foreign.unchecked))
        return int(number)

    def _take(self, connection: sqlite3.Connection, task: int, trace: str, trial: Trial) -> str:
        record = self.with_trace(task, trace)
        if record and not _is_news(trial, record):
            return "known"
        # Without its code's digest, it never stands in for a trial of that code here.
        trial = replace(trial, run=self._run(connection, min(trial.hops + 1, MOST_HOPS)), code_digest=None)
        if record:
            self._add_retrial(connection, task, record, trial, is_sound=True)
            return "updated"
        self._add_record(connection, task, trace, trial)
        return "added"

    def _take_variants(self, connection: sqlite3.Connection, key: str, choice: object) -> None:
        """A model is compiled with its chosen variants, so without them their records would go unused."""
        known, imports = self.documents(VARIANTS, key, decode=checked_variants), self._imports()
        if choice not in known.values() and all(run in imports for _, run in known):
            row = (VARIANTS, key, self._run(connection, 1), json.dumps(choice))
            connection.execute("REPLACE INTO documents VALUES (?, ?, ?, ?)", row)

    def _run(self, connection: sqlite3.Connection, hops: int) -> int:
        if hops not in self._runs:
            run = self._runs[hops] = self._add_run(connection)
            document = {"kind": "import", "key": str(hops), "content": json.dumps({"source": self._source})}
            insert(connection, "documents", document | {"run": run})
        return self._runs[hops]


def _is_news(trial: Trial, record: Record) -> bool:
    """What was measured here stands, unless it was only a failure that may have been the machine's."""
    own = record.trial
    is_open = own.hops or (own.failure and not record.rank and own.failure.cause not in FAULTS_OF_THE_CODE)
    return bool(is_open) and _mark(trial) not in map(_mark, record.history)


def _mark(trial: Trial) -> object:
    """What identifies a trial in any database. Its normalised time does not: each final race moves that."""
    return trial.elapsed, trial.measured_seconds, bool(trial.failure)
