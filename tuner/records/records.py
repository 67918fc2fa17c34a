"""Reading a database. A damaged row is named in a warning and left out; the others still load.

Only `Records.of` reads all of a task's records. Every other query goes by an index, so that a long history
does not slow a run down.
"""

import json
import logging
import math
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

from ...compiler import Schedule, Trace, Workload
from ...compiler.ops.corrections import former_hashes
from ...rpc.transport.text import printable
from ...runtime.counters import Counters
from ...runtime.counters import decode as decode_counters
from ...runtime.errors import Error
from ...runtime.targets.target import Target
from ..settings import LOCAL_KEY
from .likeness import are_alike
from .rows import (
    DAMAGE,
    FAULTS_OF_THE_CODE,
    MOST_HOPS,
    VARIANTS,
    Record,
    checked_variants,
    decode_record,
    digest,
)
from .store import RecordStore

Mode = Literal["warm", "streamed", "flushed", "emulated"]

# How many damaged rows are named. The rest are counted.
_NAMED = 3
# How many records are read at once.
_PAGE = 256
# How many workloads of a family are read, at most, in looking for those that are alike.
_RELATIVES = 64
# Whether a trial has ?3 hops. An import's document has its hops for a key.
_HAS_HOPS = "(run IN (SELECT run FROM documents WHERE kind = 'import' AND ?3 IN ('0', key))) = (?3 != '0')"
# The rank of each record of task ?1 that has such a trial, and whether a failure keeps it from being served.
_RANKING = f"""
    SELECT id, seconds, 0 AS withheld FROM records
    WHERE task = ?1 AND seconds NOTNULL AND {_HAS_HOPS}
        AND id NOT IN (SELECT record FROM retrials WHERE task = ?1 AND decisive)
    UNION ALL
    SELECT record, seconds, cause NOTNULL FROM retrials
    WHERE seconds NOTNULL AND {_HAS_HOPS}
        AND id IN (SELECT max(id) FROM retrials WHERE task = ?1 AND decisive GROUP BY record)
"""

_log = logging.getLogger("kernelfarm")


def timing_mode(target: Target, flush: bool, *, streamed: bool = False) -> Mode:
    """A kernel is `streamed` if it is part of a model whose weights do not stay in the cache."""
    return "emulated" if target.emulated else "flushed" if flush else "streamed" if streamed else "warm"


def serving_modes(mode: Mode) -> tuple[Mode, ...]:
    """The modes whose records serve a kernel that runs in this one, the better first."""
    others: dict[Mode, Mode] = {"warm": "streamed", "streamed": "warm"}
    return (mode, others[mode]) if mode in others else (mode,)


@dataclass(frozen=True)
class StoredTask:
    """A workload on a target, with a thread count and a timing mode."""

    id: int
    workload: Workload
    target: Target
    threads: int
    mode: Mode


class Records:
    """The queries of a tuning database."""

    def __init__(self, store: RecordStore) -> None:
        self._store = store
        self._damaged: set[tuple[str, int]] = set()

    def close(self) -> None:
        self._store.close()
        damaged, self._damaged = len(self._damaged), set()
        if damaged > _NAMED:
            _log.warning("in all, %s damaged rows of %s were left out.", f"{damaged:,}", self._store.name)

    def tasks(self, workload: Workload | None = None) -> list[StoredTask]:
        """Every task, or a workload's. Those stored before its definition was corrected come last."""
        if workload is None:
            return self._tasks("true")
        hashes = (workload.structural_hash, *former_hashes(workload))
        return [task for each in hashes for task in self._tasks("hash = ?", each, workload=workload)]

    def task(self, number: int) -> StoredTask | None:
        return next(iter(self._tasks("id = ?", number)), None)

    def of(self, task: int) -> Iterator[Record]:
        """All the task's records, oldest first."""
        last = 0
        query = "SELECT * FROM records WHERE task = ? AND id > ? ORDER BY id LIMIT ?"
        while rows := self._store.query(query, task, last, _PAGE):
            yield from self._decode(task, rows)
            last = rows[-1]["id"]

    def latest(self, task: int, count: int) -> list[Record]:
        query = "SELECT * FROM records WHERE task = ? ORDER BY id DESC LIMIT ?"
        return self._decode(task, self._store.query(query, task, count))

    def count(self, task: int) -> int:
        [(count,)] = self._store.query("SELECT count(*) FROM records WHERE task = ?", task)
        return int(count)

    def find(self, number: int) -> tuple[StoredTask, Record] | None:
        for task in self._tasks("id = (SELECT task FROM records WHERE id = ?)", number):
            if record := self.numbered(task.id, number):
                return task, record
        return None

    def numbered(self, task: int, number: int) -> Record | None:
        rows = self._store.query("SELECT * FROM records WHERE id = ?", number)
        return next(iter(self._decode(task, rows)), None)

    def with_trace(self, task: int, trace: Trace | str) -> Record | None:
        text = trace if isinstance(trace, str) else trace.to_json()
        query = "SELECT * FROM records WHERE task = ? AND trace_digest = ?"
        return next(iter(self._decode(task, self._store.query(query, task, digest(text)))), None)

    def with_code(self, task: int, code_digest: str) -> Record | None:
        """A record that settles what this object code does, so that it need not be run again."""
        rows = self._store.query(
            """SELECT * FROM records WHERE id IN (
                SELECT id FROM records WHERE task = ?1 AND code_digest = ?2
                UNION SELECT record FROM retrials WHERE task = ?1 AND code_digest = ?2)""",
            *(task, code_digest),
        )
        for record in self._decode(task, rows):
            if record.trial.code_digest == code_digest and self._is_settled(task, record):
                return record
        return None

    def ranked(self, task: int, *, with_withheld: bool = False) -> Iterator[Record]:
        """The records that passed, best first. A withheld one has failed since, and keeps its old place.

        An imported one comes after all that were measured here, until it has been measured here too.
        """
        for hops in range(MOST_HOPS + 1):
            if not hops or hops in self._imports().values():
                yield from self._ranked(task, hops, with_withheld)

    def challengers(self, task: int, count: int) -> list[Record]:
        """The fastest records of each import, less those that have been tried here."""
        query = """SELECT record FROM (
            SELECT id AS record, seconds FROM records WHERE task = ?1 AND run = ?2 AND cause IS NULL
            UNION ALL SELECT record, seconds FROM retrials WHERE task = ?1 AND run = ?2 AND cause IS NULL
        ) ORDER BY seconds LIMIT ?3"""
        numbers = {
            number for run in self._imports() for (number,) in self._store.query(query, task, run, count)
        }
        records = filter(None, (self.numbered(task, number) for number in sorted(numbers)))
        return [record for record in records if record.history[-1].hops and not record.trial.failure]

    def fastest(self, task: StoredTask, *, with_withheld: bool = False) -> Iterator[tuple[Record, Schedule]]:
        """The ranked records, each replayed on the task's workload."""
        return self.replayed(task, self.ranked(task.id, with_withheld=with_withheld))

    def replayed(self, task: StoredTask, records: Iterable[Record]) -> Iterator[tuple[Record, Schedule]]:
        for record in records:
            try:
                yield record, record.trace.apply(task.workload)
            except Error as error:
                self._report("record", record.id, error)

    def traces(self, records: Iterable[Record]) -> Iterator[tuple[Record, Trace]]:
        for record in records:
            try:
                yield record, record.trace
            except Error as error:
                self._report("record", record.id, error)

    def similar(self, task: StoredTask, count: int) -> list[Trace]:
        """The best trace for each of the other shapes of this workload, nearest in size first."""
        modes = serving_modes(task.mode)
        rows = self._store.query(
            """SELECT id FROM tasks JOIN workloads ON workload = hash
            WHERE family = ?1 AND identity = ?2 AND mode IN (?3, ?4) AND id != ?5
            ORDER BY threads != ?6, max((operations + 1) / ?7, ?7 / (operations + 1)), mode != ?3 LIMIT ?8""",
            *(task.workload.family_hash, task.target.identity, modes[0], modes[-1], task.id, task.threads),
            *(task.workload.operations + 1.0, _RELATIVES),
        )
        relatives = (other for row in rows for other in self._tasks("id = ?", row["id"]))
        alike = (other for other in relatives if are_alike(other.workload, task.workload))
        bests = (trace for other in alike for _, trace in islice(self.traces(self.ranked(other.id)), 1))
        return list(islice(bests, count))

    def unchecked(self, task: int) -> str | None:
        """What the output check of the task's last run could not cover, in words."""
        rows = self._store.query(
            "SELECT unchecked FROM task_states WHERE task = ? AND unchecked NOTNULL", task
        )
        return str(rows[0][0]) if rows else None

    def documents(
        self, kind: str, key: str | None = None, *, decode: Callable[[Any], Any] = lambda content: content
    ) -> dict[tuple[str, int], Any]:
        """The documents of a kind, or those with one key, by their key and run. The oldest run is first."""
        query = (
            "SELECT rowid, * FROM documents WHERE kind = ?1 AND (?2 IS NULL OR key = ?2) ORDER BY run, key"
        )
        documents = {}
        for row in self._store.query(query, kind, key):
            try:
                documents[row["key"], row["run"]] = decode(json.loads(row["content"]))
            except (*DAMAGE, RecursionError) as error:
                self._report("document", row["rowid"], error)
        return documents

    def counters(self, task: int) -> dict[int, Counters]:
        """Those of the task's latest finalists that a device counted, by record, the winner first."""

        def decode_all(pairs: Any) -> dict[int, Counters]:
            return {int(number): decode_counters(fields) for number, fields in pairs}

        return next(reversed(self.documents("counters", str(task), decode=decode_all).values()), {})

    def keys(self) -> dict[str, Target]:
        targets = {}
        for row in self._store.query("SELECT rowid, * FROM keys ORDER BY key"):
            try:
                targets[row["key"]] = Target.from_json(row["target"])
            except DAMAGE as error:
                self._report("key", row["rowid"], error)
        return targets

    def keys_of(self, task: StoredTask) -> list[str]:
        """A lab's keys for the task's kind of device. Elsewhere, the local key means another machine."""
        targets = self.keys()
        return [key for key in targets if key != LOCAL_KEY and str(targets[key]) == str(task.target)]

    def variants_with(self, task: StoredTask) -> dict[str, Any]:
        """The latest choice of variants for each model that has this task's workload among them."""
        latest = {key: each for (key, _), each in self.documents(VARIANTS, decode=checked_variants).items()}
        wanted = task.workload.structural_hash
        return {key: each for key, each in latest.items() if wanted in each["chosen"].values()}

    def spent(self) -> dict[int, dict[str, float]]:
        """For each run, its seconds by activity."""
        runs = {}
        for row in self._store.query("SELECT * FROM runs ORDER BY id"):
            try:
                spent = dict(json.loads(row["spent"]))
                runs[row["id"]] = {name: float(seconds) for name, seconds in spent.items()}
            except DAMAGE as error:
                self._report("run", row["id"], error)
        return runs

    def _tasks(self, condition: str, *values: object, workload: Workload | None = None) -> list[StoredTask]:
        query = f"SELECT * FROM tasks JOIN workloads ON workload = hash WHERE {condition} ORDER BY id"
        tasks = []
        for row in self._store.query(query, *values):
            try:
                defined = workload or Workload.from_json(row["definition"])
                target = Target.from_json(row["target"])
                tasks.append(StoredTask(row["id"], defined, target, row["threads"], row["mode"]))
            except DAMAGE as error:
                self._report("task", row["id"], error)
        return tasks

    def _ranked(self, task: int, hops: int, with_withheld: bool) -> Iterator[Record]:
        seen: set[int] = set()
        limit = _PAGE
        while True:
            rows = self._store.query(f"{_RANKING} ORDER BY seconds LIMIT ?2", task, limit, str(hops))
            for number, _, withheld in rows:
                if number not in seen and (with_withheld or not withheld):
                    seen.add(number)
                    record = self.numbered(task, number)
                    if record and (with_withheld or not record.trial.failure):
                        yield record
            if len(rows) < limit:
                return
            limit *= 8

    def _is_settled(self, task: int, record: Record) -> bool:
        """A failure counts against the code only if its device passed other code in the same run."""
        trial = record.trial
        if not trial.failure:
            return True
        if trial.failure.cause not in FAULTS_OF_THE_CODE or record.history[0].measured_seconds:
            return False
        passes = "SELECT 1 FROM {} WHERE run = ?1 AND device = ?2 AND cause IS NULL"
        query = f"{passes.format('records')} UNION ALL {passes.format('retrials')} LIMIT 1"
        # While nothing has ever passed, there is no reason to suspect the device either.
        return bool(self._store.query(query, trial.run, trial.device)) or not any(self.ranked(task))

    def _imports(self) -> dict[int, int]:
        """The hops of each run that is an import."""
        rows = self._store.query("SELECT run, key FROM documents WHERE kind = 'import'")
        return {run: 1 if key == "1" else MOST_HOPS for run, key in rows}

    def _scale(self, task: int) -> float:
        for (scale,) in self._store.query("SELECT scale FROM task_states WHERE task = ?", task):
            if isinstance(scale, float) and 0 < scale < math.inf:
                return scale
        return 1.0

    def _decode(self, task: int, rows: list[sqlite3.Row]) -> list[Record]:
        if not rows:
            return []
        retrials = defaultdict(list)
        query = "SELECT * FROM retrials WHERE record IN (SELECT value FROM json_each(?)) ORDER BY id"
        for retrial in self._store.query(query, json.dumps([row["id"] for row in rows])):
            retrials[retrial["record"]].append(retrial)
        records, scale, imports = [], self._scale(task), self._imports()
        for row in rows:
            try:
                records.append(decode_record(row, retrials.get(row["id"], ()), scale, imports))
            except DAMAGE as error:
                self._report("record", row["id"], error)
        return records

    def _report(self, kind: str, number: int, error: Exception) -> None:
        if (kind, number) not in self._damaged and len(self._damaged) < _NAMED:
            cause = printable(str(error))
            _log.warning("%s %d of %s is damaged and was left out: %s", kind, number, self._store.name, cause)
        self._damaged.add((kind, number))
