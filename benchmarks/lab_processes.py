"""What the lab's benchmarks share: starting trackers and agents, and watching them."""

import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from kernelfarm.rpc import Client

KERNELFARM = [sys.executable, "-m", "kernelfarm"]


class Processes:
    """Starts programs, with their errors going to one log in a temporary folder."""

    def __init__(self, folder: Path):
        self.folder = folder
        self.log = folder / "errors.log"
        self.started: list[subprocess.Popen[str]] = []

    def start(self, *command: object, **environment: str) -> subprocess.Popen[str]:
        with self.log.open("a") as log:
            process = subprocess.Popen(
                list(map(str, command)),
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=os.environ | environment,
            )
        self.started.append(process)
        return process

    def tracker(
        self, listen: str = "127.0.0.1:0", *options: object, prefix: Sequence[str] = ()
    ) -> tuple[subprocess.Popen[str], str]:
        """A tracker that is ready, and its address."""
        process = self.start(*prefix, *KERNELFARM, "tracker", "--listen", listen, *options)
        return process, self.read_line(process).split()[-1]

    def device(
        self, address: str, name: str, *options: object, prefix: Sequence[str] = ()
    ) -> subprocess.Popen[str]:
        arguments = ["device", "--tracker", address, "--key", "cpu", "--name", name, *options]
        return self.start(*prefix, *KERNELFARM, *arguments, TMPDIR=str(self.folder))

    def read_line(self, process: subprocess.Popen[str]) -> str:
        assert process.stdout
        if not (line := process.stdout.readline()):
            sys.exit(f"{process.args} exited:\n{self.log.read_text()[-3000:]}")
        return line


@contextmanager
def processes() -> Iterator[Processes]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        group = Processes(Path(folder))
        try:
            yield group
        finally:
            for process in group.started:
                process.kill()
                process.wait()


def wait_until(condition: Callable[[], object], limit: float = 120.0, step: float = 0.02) -> float:
    """The seconds until the condition holds."""
    start = time.perf_counter()
    while not condition():
        if time.perf_counter() - start > limit:
            raise TimeoutError(f"nothing happened in {limit:g} s")
        time.sleep(step)
    return time.perf_counter() - start


def count(client: Client, state: str) -> int:
    return sum(device.state == state for device in client.status().devices)


def finished(database: Path) -> list[tuple[str, float]]:
    """The device and the time of each trial so far."""
    with (
        suppress(sqlite3.OperationalError),
        closing(sqlite3.connect(f"file:{database}?mode=ro", uri=True)) as records,
    ):
        return records.execute(
            "SELECT device, elapsed FROM records WHERE device NOTNULL ORDER BY id"
        ).fetchall()
    return []


def peak_megabytes(process: subprocess.Popen[str]) -> float:
    """The most resident memory that a running process has ever had."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
