"""Which cores measure and which build, when one machine does both."""

from collections.abc import Iterable
from pathlib import Path

Cores = frozenset[int]


def siblings(core: int) -> Cores:
    """The hardware threads that share a physical core with this one, itself included."""
    try:
        ranges = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list").read_text()
    except OSError:
        return frozenset({core})
    bounds = [[int(end) for end in part.split("-")] for part in ranges.split(",")]
    return frozenset(sibling for ends in bounds for sibling in range(ends[0], ends[-1] + 1))


def cores_to_measure_on(available: Cores, threads: int | None) -> Cores:
    """One hardware thread of each physical core first, from the top down: core 0 takes most interrupts."""
    order = sorted(
        available, key=lambda core: (sum(other > core for other in siblings(core) & available), -core)
    )
    return frozenset(order[:threads])


def quiet_cores(available: Cores, measured: Iterable[int]) -> Cores:
    """The cores that share no physical core with a measured one."""
    return available.difference(*map(siblings, measured))
