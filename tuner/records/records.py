"""Reading and writing trials. A damaged row is named in a warning and left out; the others still load."""

import hashlib
import json
import logging
import math
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from ...compiler import Schedule, Trace, Workload
from ...rpc.measurement import Failure
from ...runtime.errors import Error
from ...runtime.targets.target import Target
from .store import RecordStore

Mode = Literal["warm", "flushed", "emulated"]

_log = logging.getLogger("kernelfarm")


def timing_mode(target: Target, flush: bool) -> Mode:
    return "emulated" if target.emulated else "flushed" if flush else "warm"


@dataclass(frozen=True)
class StoredTask:
    """A workload on a target, with a thread count and a timing mode."""

    id: int
    workload: Workload
    target: Target
    threads: int
    mode: Mode


@dataclass(frozen=True)
class Trial:
    """What is stored of one candidate. Its samples are not kept, only their summary."""

    trace: Trace
    code_digest: str | None = None
    device: str | None = None
    # Normalised, so that it compares with the task's other records.
    seconds: float | None = None
    # As the device's clock gave it.
    measured_seconds: float | None = None
    # The interquartile range of the samples, over their median.
    spread: float | None = None
    failure: Failure | None = None


@dataclass(frozen=True)
class Record:
    """A stored trial, with its run and the seconds into that run at which it ended."""

    id: int
    run: int
    elapsed: float
    trial: Trial


class Records:
    """The queries and updates of a tuning database."""

    def __init__(self, store: RecordStore) -> None:
        self._store = store
        self._reported: set[tuple[str, int]] = set()

    def tasks(self, workload: Workload | None = None) -> list[StoredTask]:
        rows = self._store.query(
            "SELECT * FROM tasks JOIN workloads ON workload = hash WHERE ?1 IS NULL OR hash = ?1 ORDER BY id",
            workload and workload.structural_hash,
        )
        tasks = []
        for row in rows:
            try:
                defined = workload or Workload.from_json(row["definition"])
                target = Target.from_json(row["target"])
                tasks.append(StoredTask(row["id"], defined, target, row["threads"], row["mode"]))
            except _DAMAGE as error:
                self._report("task", row["id"], error)
        return tasks

    def of(self, task: int) -> Iterator[Record]:
        return self._read(self._store.query("SELECT * FROM records WHERE task = ? ORDER BY id", task))

    def find(self, record: int) -> tuple[StoredTask, Record] | None:
        rows = list(self._store.query("SELECT * FROM records WHERE id = ?", record))
        pairs = ((task, found) for found in self._read(rows) for task in self.tasks())
        return next((pair for pair in pairs if pair[0].id == rows[0]["task"]), None)

    def fastest(self, task: StoredTask) -> Iterator[tuple[Record, Schedule]]:
        """The task's records that passed, best first, each replayed on its workload."""
        for record in self._by_time(task.id):
            try:
                yield record, record.trial.trace.apply(task.workload)
            except Error as error:
                self._report("record", record.id, error)

    def similar(self, task: StoredTask, count: int) -> list[Trace]:
        """The best trace for each of the other shapes of this workload, nearest in size first."""
        rows = self._store.query(
            """SELECT id FROM tasks JOIN workloads ON workload = hash
            WHERE family = ?1 AND identity = ?2 AND mode = ?3 AND id != ?4
            ORDER BY threads != ?5, max((operations + 1) / ?6, ?6 / (operations + 1)) LIMIT ?7""",
            *(task.workload.family_hash, task.target.identity, task.mode, task.id, task.threads),
            *(task.workload.operations + 1.0, count),
        )
        bests = (next(self._by_time(row["id"]), None) for row in list(rows))
        return [best.trial.trace for best in bests if best]

    def keys(self) -> dict[str, Target]:
        targets = {}
        for row in self._store.query("SELECT rowid, * FROM keys ORDER BY key"):
            try:
                targets[row["key"]] = Target.from_json(row["target"])
            except _DAMAGE as error:
                self._report("key", row["rowid"], error)
        return targets

    def spent(self) -> dict[int, dict[str, float]]:
        """For each run, its seconds by activity."""
        runs = {}
        for row in self._store.query("SELECT * FROM runs ORDER BY id"):
            try:
                spent = dict(json.loads(row["spent"]))
                runs[row["id"]] = {name: float(seconds) for name, seconds in spent.items()}
            except _DAMAGE as error:
                self._report("run", row["id"], error)
        return runs

    def add_run(self) -> int:
        with self._store.transaction() as connection:
            [(run,)] = connection.execute(
                "INSERT INTO runs VALUES (NULL, ?, '{}') RETURNING id", (time.time(),)
            )
        return int(run)

    def set_spent(self, run: int, spent: Mapping[str, float]) -> None:
        with self._store.transaction() as connection:
            connection.execute("UPDATE runs SET spent = ? WHERE id = ?", (json.dumps(spent), run))

    def add_task(self, workload: Workload, key: str, target: Target, threads: int, mode: Mode) -> StoredTask:
        described = (workload.family_hash, workload.name, float(workload.operations), workload.to_json())
        with self._store.transaction() as connection:
            connection.execute(
                "REPLACE INTO workloads VALUES (?, ?, ?, ?, ?)", (workload.structural_hash, *described)
            )
            connection.execute("REPLACE INTO keys VALUES (?, ?)", (key, target.to_json()))
            [(task,)] = connection.execute(
                """INSERT INTO tasks VALUES (NULL, ?, ?, ?, ?, ?)
                ON CONFLICT DO UPDATE SET target = excluded.target RETURNING id""",
                (workload.structural_hash, target.identity, threads, mode, target.to_json()),
            )
        return StoredTask(task, workload, target, threads, mode)

    def add(
        self,
        task: int,
        run: int,
        elapsed: float,
        trial: Trial,
        *,
        ratio: float | None = None,
        rival: int | None = None,
    ) -> int:
        """Store a trial once, and return its record's number.

        A time that was measured against a rival is stored as `ratio` times what the rival's record holds at
        this moment. So it stays on the task's scale even if another run has just rescaled the records.
        """
        trace = trial.trace.to_json()
        values = {
            **vars(trial),
            "task": task,
            "run": run,
            "elapsed": elapsed,
            "ratio": ratio,
            "rival": rival,
            "trace": trace,
            "trace_digest": _digest(trace),
            "cause": trial.failure and str(trial.failure.cause),
            "message": trial.failure and trial.failure.message,
        }
        with self._store.transaction() as connection:
            same = "SELECT * FROM records WHERE task = :task AND trace_digest = :trace_digest"
            # An earlier result stands, unless it is damaged or a failure, which may have been the machine's.
            for earlier in self._read(connection.execute(same, values).fetchall()):
                if not earlier.trial.failure:
                    return earlier.id
            [(record,)] = connection.execute(
                """REPLACE INTO records VALUES (
                    NULL, :task, :run, :elapsed, :trace, :trace_digest, :code_digest, :device,
                    coalesce(:ratio * (SELECT seconds FROM records WHERE id = :rival), :seconds),
                    :measured_seconds, :spread, :cause, :message
                ) RETURNING id""",
                values,
            )
        return int(record)

    def disqualify(self, record: int, failure: Failure) -> None:
        with self._store.transaction() as connection:
            connection.execute(
                "UPDATE records SET seconds = NULL, cause = ?, message = ? WHERE id = ?",
                (str(failure.cause), failure.message, record),
            )

    def set_final_times(self, task: int, times: Mapping[int, tuple[float, float | None]]) -> None:
        """Store each finalist's seconds and spread from the final race.

        The other records are rescaled by the same factor as the winner's. That keeps all on one scale and, as
        they were slower than every finalist before, none of them overtakes the winner.
        """
        winner = min(times, key=lambda record: times[record][0])
        with self._store.transaction() as connection:
            [(before,)] = connection.execute("SELECT seconds FROM records WHERE id = ?", (winner,))
            connection.execute(
                "UPDATE records SET seconds = seconds * ? WHERE task = ? AND typeof(seconds) = 'real'",
                (times[winner][0] / before if before else 1.0, task),
            )
            connection.executemany(
                """UPDATE records SET seconds = ?1, measured_seconds = ?1, spread = ?2
                WHERE id = ?3 AND cause IS NULL""",
                [(*values, record) for record, values in times.items()],
            )

    def _by_time(self, task: int) -> Iterator[Record]:
        # Row by row, because an open query would hold back this connection's later writes.
        ranked = self._store.query(
            "SELECT id FROM records WHERE task = ? AND seconds NOTNULL ORDER BY seconds", task
        )
        for (record,) in list(ranked):
            yield from self._read(list(self._store.query("SELECT * FROM records WHERE id = ?", record)))

    def _read(self, rows: Iterable[sqlite3.Row]) -> Iterator[Record]:
        for row in rows:
            try:
                yield _record(row)
            except _DAMAGE as error:
                self._report("record", row["id"], error)

    def _report(self, kind: str, number: int, error: Exception) -> None:
        if (kind, number) not in self._reported:
            self._reported.add((kind, number))
            _log.warning("%s %d of %s is damaged and was left out: %s", kind, number, self._store.name, error)


_DAMAGE = (Error, TypeError, ValueError)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _record(row: sqlite3.Row) -> Record:
    if not isinstance(row["trace"], str) or _digest(row["trace"]) != row["trace_digest"]:
        raise ValueError("its trace does not match its checksum")
    failure = None if row["cause"] is None else Failure(str(row["cause"]), str(row["message"]))
    seconds, measured, spread = (
        None if row[column] is None else float(row[column])
        for column in ("seconds", "measured_seconds", "spread")
    )
    if (seconds is None) != (failure is not None) or not (seconds is None or 0 < seconds < math.inf):
        raise ValueError(f"its time is {seconds}")
    trial = Trial(
        Trace.from_json(row["trace"]), row["code_digest"], row["device"], seconds, measured, spread, failure
    )
    return Record(row["id"], row["run"], float(row["elapsed"]), trial)
