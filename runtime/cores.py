"""Which cores this process may use, and which of them are the fastest."""

import os
import sys
from collections.abc import Callable, Collection
from functools import cache

from .quota import quota_in_cores
from .system_files import ReadFile, core_list, read_local_file
from .targets import arm

MAX_THREADS = 1024  # The number of slots in cpu/native/pool.ll.

# Cores of one kind differ a little, since the best of a chip are allowed a higher clock.
_SAME_KIND_SPEED = 0.8


def available_cores() -> frozenset[int]:
    """The numbers of the cores in this process's affinity mask. Only Linux has one; elsewhere, all cores."""
    return frozenset(os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1))


def usable_cores() -> int:
    """How many threads are worth running: one for each available core, or a container's smaller CPU quota."""
    return min(len(available_cores()), core_quota())


@cache
def core_quota() -> int:
    """The most cores that this process can keep busy."""
    return min(quota_in_cores(read_local_file) or MAX_THREADS, MAX_THREADS)


def fastest_cores(cores: Collection[int], read_file: ReadFile = read_local_file) -> frozenset[int]:
    """Those of `cores` that are of the fastest kind among them: all, unless the processor is a hybrid.

    A time means little if the scheduler may move the kernel between big and little cores.
    """
    # Intel's hybrids list their performance cores and their efficiency cores.
    listed = (
        core_list(read_file(f"/sys/devices/{kind}/cpus")) & set(cores) for kind in ("cpu_core", "cpu_atom")
    )
    candidates = next(filter(None, listed), frozenset(cores))
    if len(candidates) < 2:
        return candidates

    def number_in(name: str) -> Callable[[int], int | None]:
        def read(core: int) -> int | None:
            text = read_file(f"/sys/devices/system/cpu/cpu{core}/{name}").strip()
            return int(text) if text.isdecimal() else None

        return read

    parts = arm.core_parts(read_file("/proc/cpuinfo"))
    parts = parts if candidates <= parts.keys() else {}
    capacity = _for_all(candidates, number_in("cpu_capacity"))
    rank = _for_all(candidates, lambda core: arm.speed_rank(parts[core]) if parts else None)
    clock = _for_all(candidates, number_in("cpufreq/cpuinfo_max_freq"))
    best = max(candidates, key=lambda core: (capacity[core], rank[core], clock[core]))
    return frozenset(
        core
        for core in candidates
        if parts.get(core) == parts.get(best)
        and all(speed[core] >= _SAME_KIND_SPEED * speed[best] for speed in (capacity, clock))
    )


def pin(cores: Collection[int], process: int = 0) -> None:
    """Set the affinity of a process or, by default, of the calling thread. New threads inherit it.

    It does nothing if `cores` is empty, or on a system other than Linux.
    """
    if sys.platform == "linux" and cores:
        os.sched_setaffinity(process, cores)


def _for_all(cores: frozenset[int], measure: Callable[[int], int | None]) -> dict[int, int]:
    """A measure of each core's speed. Unless it is known for all of them, it counts them as equal."""
    values = {}
    for core in cores:
        if (value := measure(core)) is None:
            return dict.fromkeys(cores, 0)
        values[core] = value
    return values
