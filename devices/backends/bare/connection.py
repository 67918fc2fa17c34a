"""Starting an executor, and talking to it. executor.c describes each request."""

from __future__ import annotations

import enum
import shlex
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, NoReturn, cast

from ....runtime.errors import DeviceLostError, TargetError
from ..backend import Crash
from .building import executor_for


class Opcode(enum.IntEnum):
    ALLOCATE, RELEASE, WRITE, READ, POISON, PROTECT, LOAD, UNLOAD, FIND, TIME, READ_FILE, PIN = range(12)
    OPEN_COUNTER, CLOSE_COUNTERS = range(12, 14)


@dataclass(frozen=True)
class Greeting:
    """What an executor says of its processor as it starts."""

    architecture: str
    cores: int
    hwcap: int
    hwcap2: int
    riscv_vector_bytes: int


# Linux's signal numbers. Those in the `signal` module are the host's, which may be a Mac.
_LINUX_SIGNALS = {
    4: "SIGILL",
    5: "SIGTRAP",
    6: "SIGABRT",
    7: "SIGBUS",
    8: "SIGFPE",
    9: "SIGKILL",
    11: "SIGSEGV",
}
_SSH_FAILED = 255
_LINES_BEFORE_MARKER = 1000

# These follow the user's own options, because ssh keeps the first value that it is given.
_SSH_OPTIONS = ("BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=2", "ServerAliveCountMax=3")

# Runs on the board. A 64-bit kernel may carry a 32-bit system, so the C library's loader decides which
# executor suits. The file goes wherever programs may run, and is removed as soon as it has been started.
# It is one line without single quotes or "!", so that any login shell passes it on to sh as it is.
_BOARD_SCRIPT = """
machine=$(uname -m); found=unknown;
case $machine in aarch64|armv[78]*) [ -e /lib/ld-linux-armhf.so.3 ] && found=arm;; esac;
case $machine in aarch64) [ -e /lib/ld-linux-aarch64.so.1 ] && found=aarch64;; esac;
case $machine in x86_64) [ -e /lib64/ld-linux-x86-64.so.2 ] && found=x86_64;; esac;
case $machine in riscv64) [ -e /lib/ld-linux-riscv64-lp64d.so.1 ] && found=riscv64;; esac;
echo; echo kernelfarm board; echo $found $(uname -s) $machine;
read size || exit;
for folder in "$TMPDIR" /tmp /dev/shm "$HOME"; do
    file=$(mktemp "${folder:-/tmp}/kernelfarm.XXXXXX") || continue;
    chmod 700 "$file"; [ -x "$file" ] && break; rm -f "$file";
done;
head -c "$size" > "$file" || { rm -f "$file"; exit 1; };
"$file" --remove-self; status=$?; rm -f "$file"; exit $status
""".replace("\n", " ")


class Connection:
    """A running executor. It ends when this object is closed, or this process dies."""

    greeting: Greeting

    def __init__(self, command: Sequence[str], description: str):
        self._description = description
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self._deferred: list[tuple[Opcode, int, int]] = []
        try:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors
            )
        except OSError as error:
            raise DeviceLostError(f"cannot run {command[0]}: {error.strerror}.") from None
        self._input, self._output = (
            cast(IO[bytes], self._process.stdin),
            cast(IO[bytes], self._process.stdout),
        )

    @staticmethod
    def emulated(command: Sequence[str], architecture: str) -> Connection:
        connection = Connection([*command, str(executor_for(architecture))], f"the emulator {command[0]}")
        connection._greet(architecture)
        return connection

    @staticmethod
    def over_ssh(arguments: Sequence[str]) -> Connection:
        """`arguments` are the host, with any options for ssh."""
        options = [word for option in _SSH_OPTIONS for word in ("-o", option)]
        command = ["ssh", "-T", *arguments, *options, f"sh -c {shlex.quote(_BOARD_SCRIPT)}"]
        connection = Connection(command, f"the board at {shlex.join(arguments)}")
        connection._skip_to(b"kernelfarm board\n")
        architecture, _, system = (
            connection._output.readline(200).decode(errors="replace").strip().partition(" ")
        )
        if architecture == "unknown":
            connection.close()
            raise TargetError(
                f"{connection._description} runs {system} without a C library that the executor can use. "
                "It needs Linux with glibc on x86_64, aarch64, armv7 (hard float) or riscv64."
            )
        program = executor_for(architecture).read_bytes()
        connection._write(b"%d\n" % len(program), program)
        connection._greet(architecture)
        return connection

    def send(
        self, opcode: Opcode, address: int = 0, size: int = 0, payload: bytes | memoryview = b""
    ) -> None:
        """Requests are buffered until an answer is awaited, so those without one cost no round trip."""
        while self._deferred:
            self._write(struct.pack("<3Q", *self._deferred.pop()))
        self._write(struct.pack("<3Q", opcode, address, size or len(payload)), payload)

    def send_later(self, opcode: Opcode, address: int, size: int = 0) -> None:
        """For finalizers, which may run in the middle of another request."""
        self._deferred.append((opcode, address, size))

    def receive(self, size: int, *, running_kernel: bool = False) -> bytes:
        self._flush()
        if len(data := self._output.read(size)) < size:
            self._fail(running_kernel)
        return data

    def receive_word(self, *, running_kernel: bool = False) -> int:
        return int.from_bytes(self.receive(8, running_kernel=running_kernel), "little")

    def receive_text(self) -> str:
        return self.receive(self.receive_word()).decode(errors="replace")

    def read_file(self, path: str) -> str:
        self.send(Opcode.READ_FILE, payload=path.encode())
        return self.receive_text()

    def close(self) -> None:
        self._stop()
        self._output.close()
        self._errors.close()

    def _greet(self, architecture: str) -> None:
        self._skip_to(b"kernelfarm executor\n")
        self.greeting = Greeting(architecture, *struct.unpack("<4Q", self.receive(32)))

    def _skip_to(self, marker: bytes) -> None:
        self._flush()
        if not any(self._output.readline(1000) == marker for _ in range(_LINES_BEFORE_MARKER)):
            self._fail(running_kernel=False)

    def _write(self, *parts: bytes | memoryview) -> None:
        with suppress(BrokenPipeError):  # The next answer that fails to come will say why.
            self._input.writelines(parts)

    def _flush(self) -> None:
        with suppress(BrokenPipeError):
            self._input.flush()

    def _stop(self) -> int:
        with suppress(BrokenPipeError):
            self._input.close()
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(timeout=2)
        self._process.kill()
        self._process.wait()
        return _SSH_FAILED

    def _fail(self, running_kernel: bool) -> NoReturn:
        status = self._stop()
        # An emulator dies of its guest's signal, and a shell exits with 128 more than it.
        signal = _LINUX_SIGNALS.get(-status if status < 0 else status - 128)
        self._errors.seek(0)
        said = " ".join(self._errors.read(1 << 16).decode(errors="replace").split())[-500:]
        if running_kernel and signal:
            raise Crash(signal, said)
        raise DeviceLostError(
            f"{self._description} stopped with {signal or f'status {status}'}{said and ': '}{said}"
        )
