"""Which cores measure and which build, when one machine does both."""

from collections.abc import Iterable

from ...runtime.cores import core_quota, fastest_cores
from ...runtime.system_files import core_list, read_local_file

Cores = frozenset[int]


def siblings(core: int) -> Cores:
    """The hardware threads that share a physical core with this one, itself included."""
    listed = read_local_file(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
    return core_list(listed) | {core}


def cores_within_quota(available: Cores) -> Cores:
    """The cores for a whole run. Builders on any others would use up the quota, and stall a measurement."""
    return available if core_quota() >= len(available) else frozenset(_best_first(available)[: core_quota()])


def cores_to_measure_on(available: Cores, threads: int | None) -> Cores:
    """By default, the cores of the fastest kind. Slower ones are taken only for more threads than those."""
    return fastest_cores(available) if threads is None else frozenset(_best_first(available)[:threads])


def quiet_cores(available: Cores, measured: Iterable[int]) -> Cores:
    """The cores that share no physical core with a measured one."""
    return available.difference(*map(siblings, measured))


def _best_first(cores: Cores) -> list[int]:
    """In each kind, one thread of each physical core first, from the top: core 0 takes most interrupts."""
    if not cores:
        return []
    kind = fastest_cores(cores)
    order = sorted(kind, key=lambda core: (sum(other > core for other in siblings(core) & kind), -core))
    return order + _best_first(cores - kind)
