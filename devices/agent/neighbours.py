"""How the agents on one host get different names and separate cores, without being told of each other.

Each holds a lock on a numbered file that lists the cores it asked for. The lock is released when it dies.
"""

import hashlib
import itertools
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...runtime.cores import available_cores, fastest_cores
from ...runtime.errors import ArgumentError

# The cores that an agent asked for, or None for an even share. It is empty if its kernels run elsewhere.
CoreRequest = Sequence[int] | None


def check_cores(cores: Sequence[int]) -> None:
    if not cores or not set(cores) <= available_cores():
        raise ArgumentError(
            f"cannot use the cores {list(cores)}: this process may run on {sorted(available_cores())}"
        )


def divide(cores: Sequence[int], requests: Mapping[int, CoreRequest]) -> dict[int, tuple[int, ...]]:
    """Each agent's cores, by its number. They overlap only if so named, or if there are too few."""
    shares = {number: tuple(request) for number, request in requests.items() if request is not None}
    named = {core for share in shares.values() for core in share}
    free = sorted(fastest_cores(set(cores) - named or cores))
    sharers = sorted(requests.keys() - shares.keys())
    for rank, number in enumerate(sharers):
        start, stop = (len(free) * edge // len(sharers) for edge in (rank, rank + 1))
        shares[number] = tuple(free[start : max(stop, start + 1)])
    return shares


class AgentSlot:
    """One agent's number and cores, among the agents that this user runs, on this host, for one tracker."""

    def __init__(self, tracker: str, request: CoreRequest):
        self._request = request
        self._folder = Path(tempfile.gettempdir(), f"kernelfarm-agents-{os.getuid()}")
        self._folder.mkdir(mode=0o700, exist_ok=True)
        if self._folder.lstat().st_uid != os.getuid():
            raise ArgumentError(
                f"{self._folder} belongs to another user. Set TMPDIR to a folder of your own."
            )
        self._prefix = hashlib.sha256(tracker.encode()).hexdigest()[:16]
        for number in itertools.count(1):
            self.number, self._path = number, self._folder / f"{self._prefix}.{number}"
            self._file = self._path.open("a")
            # Unlike flock, this kind of lock can be tested by others without being taken.
            try:
                os.lockf(self._file.fileno(), os.F_TLOCK, 0)
                break
            except OSError:
                self._file.close()
        self._file.truncate(0)
        self._file.write(json.dumps(request))
        self._file.flush()

    def cores(self) -> tuple[tuple[int, ...], bool]:
        """This agent's cores as things stand, and whether another agent has some of them too."""
        requests = {self.number: self._request}
        for path in self._folder.glob(f"{self._prefix}.*"):
            if path != self._path:
                requests |= _read_request(path)
        shares = divide(sorted(available_cores()), requests)
        own = shares.pop(self.number)
        return own, any(core in own for share in shares.values() for core in share)

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        self._file.close()


def _read_request(path: Path) -> dict[int, CoreRequest]:
    """The request in a file, by its number, if a live agent holds it."""
    try:
        with path.open("r+") as file:
            try:
                os.lockf(file.fileno(), os.F_TEST, 0)
            except OSError:
                return {int(path.suffix[1:]): json.load(file)}
    except (OSError, ValueError):  # Its agent is just coming or going.
        pass
    return {}
