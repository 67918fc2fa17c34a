"""Writing to a database. A trial is history: it is added, and never changed or removed."""

import json
import sqlite3
import time
from collections.abc import Mapping
from dataclasses import replace

from ...compiler import Trace, Workload
from ...runtime.counters import Counters, encode
from ...runtime.targets.target import Target
from .records import Mode, Records, StoredTask
from .rows import FAULTS_OF_THE_CODE, Record, Trial, digest

# Far above the rounding error of a time, and far below what can be measured.
_TIE_MARGIN = 1 + 1e-12


class RecordWriter(Records):
    """The updates of a tuning database, beside its queries."""

    def add_run(self) -> int:
        with self._store.transaction() as connection:
            return self._add_run(connection)

    def set_spent(self, run: int, spent: Mapping[str, float]) -> None:
        with self._store.transaction() as connection:
            connection.execute("UPDATE runs SET spent = ? WHERE id = ?", (json.dumps(spent), run))

    def set_unchecked(self, task: int, unchecked: str | None) -> None:
        """Say in words what the task's output check cannot cover, or with None that it covers everything."""
        with self._store.transaction() as connection:
            _set_state(connection, task, "unchecked", unchecked and _storable(unchecked))

    def set_document(self, kind: str, key: str, run: int, content: object) -> None:
        """Keep anything that JSON can hold. A run may revise its own document, but no other run's."""
        with self._store.transaction() as connection:
            connection.execute(
                "REPLACE INTO documents VALUES (?, ?, ?, ?)", (kind, _storable(key), run, json.dumps(content))
            )

    def set_counters(self, task: int, run: int, counters: Mapping[int, Counters]) -> None:
        """Keep the counters of a final race's entrants, by record, the winner first."""
        self.set_document(
            "counters", str(task), run, [[number, encode(each)] for number, each in counters.items()]
        )

    def add_task(self, workload: Workload, key: str, target: Target, threads: int, mode: Mode) -> StoredTask:
        described = (workload.family_hash, workload.name, float(workload.operations), workload.to_json())
        with self._store.transaction() as connection:
            connection.execute(
                "REPLACE INTO workloads VALUES (?, ?, ?, ?, ?)", (workload.structural_hash, *described)
            )
            connection.execute("REPLACE INTO keys VALUES (?, ?)", (key, target.to_json()))
            [(number,)] = connection.execute(
                """INSERT INTO tasks VALUES (NULL, ?, ?, ?, ?, ?)
                ON CONFLICT DO UPDATE SET target = excluded.target RETURNING id""",
                (workload.structural_hash, target.identity, threads, mode, target.to_json()),
            )
            task = StoredTask(number, workload, target, threads, mode)
            if not self.count(number):
                self._inherit(connection, task)
        return task

    def add(self, task: int, trace: Trace, trial: Trial, against: tuple[int, float] | None = None) -> int:
        """Store a candidate's trial, and return the number of its schedule's record.

        `against` is the record of the rival that it was timed against, and its time over the rival's. It is
        then ranked by that ratio, which holds even if another run has just changed the task's scale.
        """
        with self._store.transaction() as connection:
            if against and (rival := self.numbered(task, against[0])) and rival.trial.seconds:
                trial = replace(trial, seconds=against[1] * rival.trial.seconds)
            if record := self.with_trace(task, trace):
                self._add_retrial(connection, task, record, trial)
                return record.id
            return self._add_record(connection, task, trace.to_json(), trial)

    def add_retrial(self, task: int, number: int, trial: Trial, *, device_is_sound: bool = False) -> None:
        """Store a later trial of a record. If it passed, the record keeps or regains its rank.

        A wrong output or a crash withholds the record if the code is not the code that passed, or if
        `device_is_sound`. Otherwise it is a fact about the device, and the record is served as before.
        """
        with self._store.transaction() as connection:
            if record := self.numbered(task, number):
                ranked = replace(trial, seconds=record.rank or trial.seconds)
                self._add_retrial(connection, task, record, ranked, device_is_sound)

    def add_final(self, task: int, trials: Mapping[int, Trial]) -> None:
        """Store the finalists' trials, by record, and move the task's scale to the winner's time.

        The other records' times follow by the same factor. They were no faster than any finalist before,
        so none of them overtakes the winner, and the margin keeps one that tied with it behind.
        """
        with self._store.transaction() as connection:
            records = list(filter(None, (self.numbered(task, number) for number in trials)))
            if winner := min(records, key=lambda record: trials[record.id].seconds or 0.0, default=None):
                before, after = winner.rank, trials[winner.id].seconds
                if before and after:
                    _set_state(connection, task, "scale", self._scale(task) * after / before * _TIE_MARGIN)
            for record in records:
                self._add_retrial(connection, task, record, trials[record.id])

    def _add_run(self, connection: sqlite3.Connection) -> int:
        return insert(connection, "runs", {"started": time.time(), "spent": "{}"})

    def _add_record(self, connection: sqlite3.Connection, task: int, trace: str, trial: Trial) -> int:
        # A damaged record of this schedule stays where it is, but gives up its claim to the digest.
        connection.execute(
            "UPDATE records SET trace_digest = 'damaged ' || id WHERE task = ? AND trace_digest = ?",
            (task, digest(trace)),
        )
        columns = self._columns(task, trial) | {"trace": trace, "trace_digest": digest(trace)}
        return insert(connection, "records", columns)

    def _add_retrial(
        self, connection: sqlite3.Connection, task: int, record: Record, trial: Trial, is_sound: bool = False
    ) -> None:
        decisive = True
        if trial.failure and record.rank:
            is_new_code = not record.has_passed_with(trial.code_digest)
            decisive = trial.failure.cause in FAULTS_OF_THE_CODE and (is_sound or is_new_code)
            trial = replace(trial, seconds=record.rank)
        insert(
            connection, "retrials", self._columns(task, trial) | {"record": record.id, "decisive": decisive}
        )

    def _inherit(self, connection: sqlite3.Connection, task: StoredTask) -> None:
        """Start a corrected operator's task with copies of the records of its former definition."""
        wanted = (task.target.identity, task.threads, task.mode)
        for former in self.tasks(task.workload):
            if former.id != task.id and (former.target.identity, former.threads, former.mode) == wanted:
                for record in self.of(former.id):
                    if not record.trial.failure:
                        trace = {"trace": record.trace_json, "trace_digest": digest(record.trace_json)}
                        insert(connection, "records", self._columns(task.id, record.trial) | trace)
                return

    def _columns(self, task: int, trial: Trial) -> dict[str, object]:
        return {
            "task": task,
            "run": trial.run,
            "elapsed": trial.elapsed,
            "code_digest": trial.code_digest,
            "device": trial.device,
            "seconds": trial.seconds and float(trial.seconds) / self._scale(task),
            "measured_seconds": trial.measured_seconds and float(trial.measured_seconds),
            "spread": trial.spread and float(trial.spread),
            "cause": trial.failure and _storable(trial.failure.cause),
            "message": trial.failure and _storable(trial.failure.message),
        }


def insert(connection: sqlite3.Connection, table: str, columns: Mapping[str, object]) -> int:
    statement = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
    [(number,)] = connection.execute(f"{statement} RETURNING rowid", tuple(columns.values()))
    return int(number)


def _set_state(connection: sqlite3.Connection, task: int, column: str, value: object) -> None:
    connection.execute(
        f"INSERT INTO task_states (task, {column}) VALUES (?1, ?2) ON CONFLICT DO UPDATE SET {column} = ?2",
        (task, value),
    )


def _storable(text: object) -> str:
    """A tool's output that was not UTF-8 may hold lone surrogates, which SQLite refuses."""
    return str(text).encode(errors="backslashreplace").decode()
