"""Finding out what this machine is."""

import dataclasses
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

from .architectures import parse_triple
from .target import MAX_THREADS, Target


def usable_cores() -> int:
    """The cores that this process may run on, or fewer if a container's quota is smaller."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores, _core_quota())


def host_target() -> Target:
    return _with_cores(usable_cores())


@cache
def _with_cores(cores: int) -> Target:
    return dataclasses.replace(_processor(), cores=cores)


@cache
def _processor() -> Target:
    import llvmlite.binding as llvm  # Slow to import, and most users of Target never need it.

    architecture, system = parse_triple(llvm.get_process_triple())
    cpu = llvm.get_host_cpu_name()
    if cpu not in architecture.cpus:
        cpu = architecture.default_cpu
    try:
        reported = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM knows the features of some systems by their CPU's name alone.
        reported = {}
    # A virtual machine or an old kernel can withhold features that the CPU's name promises.
    changes = {name: reported[name] for name in architecture.significant.split() if name in reported}
    features = [f"+{name}" for name, present in changes.items() if present]
    features += [f"-{name}" for name, present in changes.items() if not present]
    target = Target(triple=architecture.triples[system], cpu=cpu, features=tuple(features))
    return with_caches(target, _mac_caches() if system == "macos" else _linux_caches())


def with_caches(target: Target, sizes: dict[int, int]) -> Target:
    """A target with the cache sizes that a system reports, by level. Many boards report none."""
    l1 = sizes.get(1) or target.l1_bytes
    l2 = sizes.get(2) or target.l2_bytes
    l3 = sizes.get(3) or sizes.get(2) or target.l3_bytes
    return dataclasses.replace(target, l1_bytes=l1, l2_bytes=l2, l3_bytes=l3)


def _linux_caches() -> dict[int, int]:
    core = min(os.sched_getaffinity(0)) if sys.platform == "linux" else 0
    return {
        int((size.parent / "level").read_text()): int(size.read_text().strip().removesuffix("K")) << 10
        for size in Path(f"/sys/devices/system/cpu/cpu{core}/cache").glob("index*/size")
        if (size.parent / "type").read_text().strip() != "Instruction"
    }


def _mac_caches() -> dict[int, int]:
    """The caches of the fastest cores."""
    names = {
        f"hw.perflevel0.{name}cachesize": level for level, name in enumerate(("l1d", "l2", "l3"), start=1)
    }
    report = subprocess.run(["/usr/sbin/sysctl", "-i", *names], capture_output=True, text=True).stdout
    return {names[name]: int(size) for name, size in (line.split(": ") for line in report.splitlines())}


@cache
def _core_quota() -> int:
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(MAX_THREADS, -(-int(quota) // int(period)))
    except (OSError, ValueError):  # There is no control group, or its quota is "max".
        return MAX_THREADS
