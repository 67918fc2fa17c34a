"""The agent's handle on the process that forks its workers. Importing this is quick: start one early."""

from __future__ import annotations

import json
import os
import socket
import subprocess
from contextlib import suppress
from dataclasses import asdict

from ...runtime.processes import spawn
from ..fork_protocol import FORK, MESSAGE, PING
from ..settings import Hardware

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

    def answers(self) -> bool:
        """Whether it is alive and not frozen. If not, it is ended, and its workers go with it."""
        try:
            self._ask(PING)
        except OSError:
            self.close()
            return False
        return True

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
            # It reaps its workers before it exits, unless it is still loading and has none.
            self._process.wait(timeout=1 if self._timeout == _ANSWER_SECONDS else 0)
        self._process.kill()
        self._process.wait()

    def _start(self) -> None:
        self._orders, theirs = socket.socketpair()
        self._workers, self._timeout = set(), _START_SECONDS
        with theirs:
            self._process = spawn(
                "kernelfarm.devices.worker.forking",
                str(theirs.fileno()),
                json.dumps(asdict(self._hardware)),
                environment=_environment(self._hardware),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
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
        self._orders.settimeout(self._timeout)
        socket.send_fds(self._orders, [MESSAGE.pack(order)], descriptors)
        if len(answer := self._orders.recv(MESSAGE.size)) != MESSAGE.size:
            raise ConnectionError("the process that forks workers has exited")
        self._timeout = _ANSWER_SECONDS
        return int(MESSAGE.unpack(answer)[0])


def _environment(hardware: Hardware) -> dict[str, str]:
    """Only what is known to be harmless, since any other variable could be a secret."""
    names = _INHERITED if hardware.on_host else (*_INHERITED, "SSH_AUTH_SOCK")
    return {
        name: text
        for name, text in os.environ.items()
        if name in names or name.startswith(_INHERITED_PREFIXES)
    }
