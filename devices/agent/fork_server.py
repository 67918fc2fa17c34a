"""The agent's handle on the process that forks its workers. Importing this is quick: start one early."""

from __future__ import annotations

import json
import os
import socket
import struct
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict

from ..settings import Hardware

# An order is 0 with a socket attached, to fork a worker that serves it, or the process id of one to end.
# The answer is the new process id, or the old one's wait status.
WORD = struct.Struct("=i")
FORK = 0

# The first answer waits for NumPy and LLVM to load, which is slow on a small board.
_START_SECONDS, _ANSWER_SECONDS = 120.0, 10.0
_INHERITED = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "TMPDIR", "XDG_CACHE_HOME", "LD_LIBRARY_PATH")
_INHERITED_PREFIXES = ("PYTHON", "LC_", "CUDA_", "NVIDIA_", "QEMU_")


class ForkServer:
    """Its calls block, and come from one thread. If its process has died, the next `fork` starts another."""

    def __init__(self, hardware: Hardware):
        self._hardware = hardware
        self._interrupted = False
        self._start()

    def fork(self) -> tuple[int, socket.socket]:
        """A new worker's process id, and the socket that it serves. Raises OSError if none can be had."""
        try:
            return self._fork()
        except OSError:
            if self._interrupted:
                raise
            self.close()
            self._start()
            return self._fork()

    def end(self, worker: int) -> int | None:
        """Kill a worker and all that it started, and wait. Returns its exit code, or minus its signal."""
        if worker not in self._workers:
            return None
        self._workers.remove(worker)
        try:
            return os.waitstatus_to_exitcode(self._ask(worker))
        except OSError:
            self.close()
            return None

    def interrupt(self) -> None:
        """Make the call in progress, and all later ones, fail at once. Any thread may call this."""
        self._interrupted = True
        with suppress(OSError):
            self._orders.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """End the process and its workers."""
        self._workers: set[int] = set()
        self._orders.close()
        assert self._process.stdin is not None
        self._process.stdin.close()  # Every worker watches it.
        with suppress(subprocess.TimeoutExpired):
            # It collects its workers before it exits, unless it is still loading and has none.
            self._process.wait(timeout=1 if self._patience == _ANSWER_SECONDS else 0)
        self._process.kill()
        self._process.wait()

    def _start(self) -> None:
        self._orders, theirs = socket.socketpair()
        self._workers, self._patience = set(), _START_SECONDS
        command = [sys.executable, "-P", "-m", "kernelfarm.devices.worker.forking", str(theirs.fileno())]
        with theirs:
            self._process = subprocess.Popen(
                [*command, json.dumps(asdict(self._hardware))],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=_environment(self._hardware),
                start_new_session=True,  # Ctrl-C is for the agent to handle.
            )

    def _fork(self) -> tuple[int, socket.socket]:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                worker = self._ask(FORK, theirs.fileno())
            except OSError:
                ours.close()
                raise
        self._workers.add(worker)
        return worker, ours

    def _ask(self, order: int, *descriptors: int) -> int:
        self._orders.settimeout(self._patience)
        socket.send_fds(self._orders, [WORD.pack(order)], descriptors)
        if len(answer := self._orders.recv(WORD.size)) != WORD.size:
            raise ConnectionError("the process that forks workers has exited")
        self._patience = _ANSWER_SECONDS
        return int(WORD.unpack(answer)[0])


def _environment(hardware: Hardware) -> dict[str, str]:
    """Only what is known to be harmless, since any other variable could be a secret."""
    names = _INHERITED if hardware.on_host else (*_INHERITED, "SSH_AUTH_SOCK")
    kept = {
        name: text
        for name, text in os.environ.items()
        if name in names or name.startswith(_INHERITED_PREFIXES)
    }
    # NumPy would otherwise start threads, which a process that forks must not have.
    return kept | {"OPENBLAS_NUM_THREADS": "1"}
