"""Detecting this machine's target: its CPU, its features and its caches."""

import dataclasses
import itertools
import subprocess
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

from ..cores import available_cores, usable_cores
from .architectures import parse_triple
from .target import Target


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
    target = Target(
        triple=architecture.triples[system],
        cpu=cpu,
        features=tuple(features),
        emulated=is_emulated(architecture.name, _read_file),
    )
    return with_caches(target, _own_caches())


def with_caches(target: Target, sizes: dict[int, int]) -> Target:
    """A target with the cache sizes that a system reports, by level. Many boards report none."""
    l1 = sizes.get(1) or target.l1_bytes
    l2 = sizes.get(2) or target.l2_bytes
    l3 = sizes.get(3) or sizes.get(2) or target.l3_bytes
    return dataclasses.replace(target, l1_bytes=l1, l2_bytes=l2, l3_bytes=l3)


def linux_caches(read_file: Callable[[str], str], core: int) -> dict[int, int]:
    """The sizes of a core's data caches, by level. `read_file` gives "" for a file that is missing."""
    sizes = {}
    for index in itertools.count():
        level, kind, size = (
            read_file(f"/sys/devices/system/cpu/cpu{core}/cache/index{index}/{name}").strip()
            for name in ("level", "type", "size")
        )
        if not level:
            break
        if size and kind != "Instruction":
            sizes[int(level)] = int(size.removesuffix("K")) << 10
    return sizes


def is_emulated(architecture: str, read_file: Callable[[str], str]) -> bool:
    """Whether Linux itself is of another architecture, as under qemu-user. Before 6.1 it does not say."""
    kernel = read_file("/proc/sys/kernel/arch").strip().replace("aarch64", "arm")
    return bool(kernel) and not kernel.startswith(architecture.replace("aarch64", "arm"))


def _read_file(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def _own_caches() -> dict[int, int]:
    if sys.platform != "linux":
        return _mac_caches()
    return linux_caches(_read_file, min(available_cores()))


def _mac_caches() -> dict[int, int]:
    """The caches of the fastest cores."""
    names = {
        f"hw.perflevel0.{name}cachesize": level for level, name in enumerate(("l1d", "l2", "l3"), start=1)
    }
    report = subprocess.run(["/usr/sbin/sysctl", "-i", *names], capture_output=True, text=True).stdout
    return {names[name]: int(size) for name, size in (line.split(": ") for line in report.splitlines())}
