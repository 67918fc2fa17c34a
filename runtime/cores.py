"""Which cores this process may use."""

import os
import sys
from collections.abc import Collection
from functools import cache
from pathlib import Path

MAX_THREADS = 1024  # The number of slots in cpu/native/pool.ll.


def available_cores() -> frozenset[int]:
    """The numbers of the cores in this process's affinity mask. Only Linux has one; elsewhere, all cores."""
    return frozenset(os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1))


def usable_cores() -> int:
    """How many threads are worth running: one for each available core, or a container's smaller CPU quota."""
    return min(len(available_cores()), _core_quota())


def pin(cores: Collection[int], process: int = 0) -> None:
    """Set the affinity of a process or, by default, of the calling thread. New threads inherit it.

    It does nothing if `cores` is empty, or on a system other than Linux.
    """
    if sys.platform == "linux" and cores:
        os.sched_setaffinity(process, cores)


@cache
def _core_quota() -> int:
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(MAX_THREADS, -(-int(quota) // int(period)))
    except (OSError, ValueError):  # There is no control group, or its quota is "max".
        return MAX_THREADS
