"""The database file: its schema, and opening it safely. `records.py` reads and writes the rows."""

import contextlib
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from ...runtime.errors import ArgumentError, Error

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"kfdb")
_BUSY_SECONDS = 30.0

_SCHEMA = (
    """CREATE TABLE workloads (
        hash TEXT PRIMARY KEY,  -- structural: it ignores names
        family TEXT NOT NULL,  -- it ignores sizes too
        name TEXT NOT NULL,
        operations REAL NOT NULL,
        definition TEXT NOT NULL
    )""",
    # Only the records of one task are ever ranked together.
    """CREATE TABLE tasks (
        id INTEGER PRIMARY KEY,
        workload TEXT NOT NULL REFERENCES workloads,
        identity TEXT NOT NULL,  -- the target, less its hints
        threads INTEGER NOT NULL,
        mode TEXT NOT NULL,  -- warm, flushed or emulated
        target TEXT NOT NULL,
        UNIQUE (workload, identity, threads, mode)
    )""",
    # What each key's devices last reported, so that building for a key needs no lab.
    "CREATE TABLE keys (key TEXT PRIMARY KEY, target TEXT NOT NULL)",
    """CREATE TABLE runs (
        id INTEGER PRIMARY KEY,
        started REAL NOT NULL,  -- Unix time
        spent TEXT NOT NULL  -- JSON: seconds by activity
    )""",
    """CREATE TABLE records (
        id INTEGER PRIMARY KEY,
        task INTEGER NOT NULL REFERENCES tasks,
        run INTEGER NOT NULL REFERENCES runs,
        elapsed REAL NOT NULL,  -- since the run started
        trace TEXT NOT NULL,
        trace_digest TEXT NOT NULL,
        code_digest TEXT,
        device TEXT,
        seconds REAL,  -- on one scale with the task's other records; null for a failure
        measured_seconds REAL,  -- as the device's clock gave it
        spread REAL,
        cause TEXT,
        message TEXT,
        UNIQUE (task, trace_digest)
    )""",
    "CREATE INDEX records_by_time ON records (task, seconds)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)


class RecordStore:
    """A connection to a database file, or with no path to a database in memory."""

    def __init__(self, path: Path | None, *, writable: bool) -> None:
        self.name = str(path or "in memory")
        self._has_write_ahead_log = False
        if path and not writable and not path.exists():
            raise ArgumentError(f"there is no database at {path}. `kernelfarm tune` makes one.")
        with self._explained():
            self._connection = sqlite3.connect(
                path.absolute() if path else ":memory:",
                timeout=_BUSY_SECONDS,
                isolation_level=None,
                check_same_thread=False,
            )
        self._connection.row_factory = sqlite3.Row
        # Damage to one row's text must not stop the query that returns it among others.
        self._connection.text_factory = lambda data: data.decode(errors="replace")
        try:
            self._prepare(writable)
        except BaseException:
            self._connection.close()
            raise

    def query(self, statement: str, *values: object) -> Iterator[sqlite3.Row]:
        with self._explained():
            yield from self._connection.execute(statement, values)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._explained(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield self._connection

    def close(self) -> None:
        if self._has_write_ahead_log:
            # At rest the database is one plain file, which opens on a full or read-only disk. While other
            # runs have it open the change of mode fails, and the last of them to close makes it.
            with contextlib.suppress(sqlite3.Error):
                self._connection.execute("PRAGMA busy_timeout = 0")
                self._connection.execute("PRAGMA journal_mode = DELETE")
        self._connection.close()

    def _prepare(self, writable: bool) -> None:
        is_new = self._check_format()
        if writable:
            with self._explained():
                self._start_write_ahead_log()
        elif is_new:
            # A run was killed before its first commit. A reader leaves the file as it is.
            self._connection.close()
            self._connection = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        if is_new:
            with self.transaction() as connection:
                if self._check_format():  # Another run may have come first.
                    for statement in _SCHEMA:
                        connection.execute(statement)

    def _check_format(self) -> bool:
        """Refuse another program's database or a newer format, and tell whether it is still empty."""
        [(application, version, tables)] = self.query(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        )
        if not tables:
            return True
        if application != _APPLICATION_ID:
            raise ArgumentError(f"{self.name} is another program's database. Choose a different file.")
        if version > FORMAT_VERSION:
            raise ArgumentError(
                f"{self.name} has format {version}, newer than this kernelfarm's {FORMAT_VERSION}. Upgrade."
            )
        return False

    def _start_write_ahead_log(self) -> None:
        """With a write-ahead log, a commit survives SIGKILL without waiting for the disk."""
        deadline = time.monotonic() + _BUSY_SECONDS
        while not self._has_write_ahead_log:
            try:
                self._connection.execute("PRAGMA journal_mode = WAL")
                self._has_write_ahead_log = True
            except sqlite3.OperationalError as error:
                # SQLite does not wait here when two connections change the mode at once.
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        self._connection.execute("PRAGMA synchronous = NORMAL")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            match getattr(error, "sqlite_errorcode", 0) & 0xFF:
                case sqlite3.SQLITE_FULL | sqlite3.SQLITE_IOERR:
                    raise Error(
                        f"cannot write to the database {self.name}: {error}. The trials stored so far "
                        "are safe; free some space and tune again to resume."
                    ) from error
                case sqlite3.SQLITE_CORRUPT:
                    raise ArgumentError(
                        f"the database {self.name} is damaged. Save what is left with sqlite3's .recover."
                    ) from error
            raise ArgumentError(f"cannot use {self.name} as a database: {error}") from error
