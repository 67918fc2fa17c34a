"""The database file: opening, migrating and closing it safely. `records.py` reads its rows."""

import contextlib
import logging
import sqlite3
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from ...runtime.errors import ArgumentError, Error
from .schema import APPLICATION_ID, FORMAT_VERSION, migration, stand_ins

_BUSY_SECONDS = 30.0


class RecordStore:
    """A connection to a database file, or with no path to a database in memory."""

    def __init__(self, path: Path | None, *, writable: bool) -> None:
        self.name = str(path or "in memory")
        # After Ctrl-C the caller's thread may close the store while the run's thread still uses it.
        self._lock = threading.RLock()
        self._leave_as_it_is = False
        if path and not writable and not path.exists():
            raise ArgumentError(f"there is no database at {path}. `kernelfarm tune` makes one.")
        with self._explained():
            self._connection = _connect(path.absolute().as_uri() if path else ":memory:")
        try:
            if path:
                self._look_for_log(path.resolve(), writable)
            self._prepare(writable)
        except BaseException:
            self._connection.close()
            raise

    def query(self, statement: str, *values: object) -> list[sqlite3.Row]:
        """All the rows at once: a query left open, as by a pager that waits, would lock writers out."""
        with self._lock, self._explained():
            return self._connection.execute(statement, values).fetchall()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._explained(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield self._connection

    def close(self) -> None:
        """Leave one plain file, which can be copied alone and opens on a full or read-only disk.

        While others have it open the change of mode fails, and the last to close makes it, even a reader.
        """
        with self._lock:
            with contextlib.suppress(sqlite3.Error):
                if not self._leave_as_it_is and self._uses_log():
                    self._connection.execute("PRAGMA busy_timeout = 0")
                    self._connection.execute("PRAGMA main.wal_checkpoint")
                    self._connection.execute("PRAGMA main.journal_mode = DELETE")
            self._connection.close()

    def _uses_log(self) -> bool:
        return bool(self._connection.execute("PRAGMA main.journal_mode").fetchone()[0] == "wal")

    def _look_for_log(self, path: Path, writable: bool) -> None:
        """Warn if the file expects a write-ahead log that is not beside it, and open it all the same."""
        log = path.with_name(f"{path.name}-wal")
        had_log = log.exists()
        with self._explained():
            try:
                # A run that has started meanwhile has a log with something in it.
                lacks_log = self._uses_log() and not had_log and not _size(log)
            except sqlite3.OperationalError as error:
                if writable or _code(error) not in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY):
                    raise
                if _size(log):
                    raise ArgumentError(
                        f"{self.name} has trials in {log.name}, which cannot be read in a read-only folder. "
                        "Copy both files to a folder that you can write to."
                    ) from error
                self._connection.close()
                self._connection = _connect(f"{path.as_uri()}?immutable=1")
                lacks_log = True
        if lacks_log:
            self._version()  # Another program's database is refused, with no advice about logs.
            self._leave_as_it_is = not writable
            logging.getLogger("kernelfarm").warning(
                "%s lacks its log, %s, so trials may be missing. If it is a copy of a database that was in "
                "use, or whose run was killed, copy the log too.",
                *(self.name, log.name),
            )

    def _prepare(self, writable: bool) -> None:
        version = self._version()
        if not writable:
            with self._explained():
                self._connection.execute("PRAGMA temp_store = MEMORY")
                for statement in stand_ins(version):
                    self._connection.execute(statement)
            return
        if version < FORMAT_VERSION:
            with self.transaction() as connection:
                for statement in migration(self._version()):  # Another run may have come first.
                    connection.execute(statement)
        with self._explained():
            self._start_write_ahead_log()

    def _version(self) -> int:
        """The file's format, or 0 if it is empty. Another program's file or a newer format is refused."""
        [(application, version, tables)] = self.query(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        )
        if not tables:
            return 0
        if application != APPLICATION_ID:
            raise ArgumentError(f"{self.name} is another program's database. Choose a different file.")
        if version > FORMAT_VERSION:
            raise ArgumentError(
                f"{self.name} has format {version}, newer than this kernelfarm's {FORMAT_VERSION}. Upgrade."
            )
        return int(version)

    def _start_write_ahead_log(self) -> None:
        """With a write-ahead log, a commit survives SIGKILL without waiting for the disk."""
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                self._connection.execute("PRAGMA journal_mode = WAL")
                break
            except sqlite3.OperationalError as error:
                # SQLite does not wait here when two connections change the mode at once.
                if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        self._connection.execute("PRAGMA synchronous = NORMAL")
        # The first transaction makes the log. Until then, others would take the file for a copy without one.
        self._connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            match _code(error):
                case sqlite3.SQLITE_FULL | sqlite3.SQLITE_IOERR:
                    raise Error(
                        f"cannot write to the database {self.name}: {error}. The trials stored so far "
                        "are safe; free some space and tune again to resume."
                    ) from error
                case sqlite3.SQLITE_CORRUPT:
                    raise ArgumentError(
                        f"the database {self.name} is damaged. If it was copied while in use, copy it again "
                        "with its -wal file. Otherwise save what is left with sqlite3's .recover."
                    ) from error
            raise ArgumentError(f"cannot use {self.name} as a database: {error}") from error


def _connect(address: str) -> sqlite3.Connection:
    connection = sqlite3.connect(
        address, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True
    )
    connection.row_factory = sqlite3.Row
    # Damage to one row's text must not stop the query that returns it among others.
    connection.text_factory = lambda data: data.decode(errors="replace")
    return connection


def _code(error: sqlite3.Error) -> int:
    """SQLite's primary result code, without the detail in the upper bits."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _size(path: Path) -> int:
    with contextlib.suppress(OSError):
        return path.stat().st_size
    return 0
