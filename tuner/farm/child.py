"""A helper process that answers calls, and that cannot outlive its parent.

It is started with `python -m`, so the user's script is not imported again and needs no main guard. The two
talk over a socket pair that no other process holds, which makes pickles safe here. That socket is the child's
standard input, so its loop over requests ends when the parent dies, and it needs no `on_parent_exit`.
"""

import contextlib
import gc
import itertools
import os
import signal
import socket
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn, Protocol

from ...runtime.errors import Error
from ...runtime.processes import spawn

# A socket's path may have 103 bytes, and Ray puts its sockets 72 bytes below the folder that it is given.
_LONGEST_TEMPORARY_FOLDER = 16


class WorkerLostError(Error):
    """A helper process died or stopped answering."""


class RemoteObject(Protocol):
    """An object in another process: a child, or a Ray actor."""

    def call(self, method: str, *arguments: object, timeout: float | None = None) -> Any:
        """Call one of its methods. Raises WorkerLostError if it dies or takes too long."""

    def close(self) -> None: ...


def collect_seldom() -> None:
    """Collect garbage less often: schedules are many small objects. Never in a user's process."""
    gc.set_threshold(100_000, 20, 20)


def private_folder() -> Path:
    """A new folder that only this user can enter, with a path short enough for sockets inside it."""
    fits = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMPORARY_FOLDER
    return Path(tempfile.mkdtemp(prefix="kf-", dir=None if fits else "/tmp"))


class Child:
    """The parent's end. Any number of threads may call at once."""

    def __init__(self, module: str, *arguments: str, environment: Mapping[str, str] = {}) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            # Standard output belongs to the command's result, so the child writes to standard error.
            self._process = spawn(
                module, *arguments, environment={**os.environ, **environment}, stdin=theirs, stdout=2
            )
        self._connection = Connection(ours.detach())
        self._sending = threading.Lock()
        self._numbers = itertools.count()
        self._pending: dict[int, Future[Any]] = {}
        self._reader = threading.Thread(target=self._read_replies, daemon=True)
        self._reader.start()

    @property
    def has_ended(self) -> bool:
        return self._connection.closed

    def call(self, method: str, *arguments: object, timeout: float | None = None) -> Any:
        reply: Future[Any] = Future()
        # Once the child has gone the send fails, and the reader fails whatever was pending before that.
        try:
            with self._sending:
                number = next(self._numbers)
                self._pending[number] = reply
                self._connection.send((number, method, arguments))
        except OSError:
            raise self._lost() from None
        try:
            return reply.result(timeout)
        except TimeoutError:
            raise WorkerLostError(f"no answer in {timeout:.0f} s") from None

    def close(self) -> None:
        self._process.kill()
        self._reader.join()

    def close_with_descendants(self) -> None:
        import psutil

        descendants = []
        self._process.send_signal(signal.SIGSTOP)  # So that it starts no more of them.
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process.returncode is None:
                descendants = psutil.Process(self._process.pid).children(recursive=True)
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.close()

    def _read_replies(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                number, value, error = self._connection.recv()
                reply = self._pending.pop(number)
                reply.set_exception(error) if error else reply.set_result(value)
        with self._sending:
            self._connection.close()
        lost = self._lost()
        for reply in self._pending.values():
            reply.set_exception(lost)

    def _lost(self) -> WorkerLostError:
        status = self._process.wait()
        how = f"signal {signal.Signals(-status).name}" if status < 0 else f"status {status}"
        return WorkerLostError(f"the process ended with {how}")


def serve(start: Callable[[], object], *, finish: Callable[[], None] = lambda: None) -> NoReturn:
    """The child's end: make an object, answer calls of its methods until the parent has gone, then exit."""
    connection = Connection(os.dup(0))
    # Processes that the child starts must not hold the socket open, or its death would go unnoticed.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    service = start()
    sending = threading.Lock()

    def answer(number: int, method: str, arguments: tuple[object, ...]) -> None:
        value, error = None, None
        try:
            value = getattr(service, method)(*arguments)
        except Error as expected:
            error = expected
        except Exception:
            error = Error(f"a helper process failed:\n{traceback.format_exc()}")
        with sending, contextlib.suppress(OSError):
            connection.send((number, value, error))

    # Calls run in threads, so that this one sees the parent go even while a call is stuck.
    with contextlib.suppress(EOFError, OSError):
        while True:
            threading.Thread(target=answer, args=connection.recv(), daemon=True).start()
    finish()
    os._exit(0)
