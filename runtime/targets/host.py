"""Detecting this machine's target: its CPU, its features and its caches."""

import dataclasses
import itertools
import subprocess
import sys
from functools import cache

from ..cores import available_cores, core_quota, fastest_cores
from ..system_files import ReadFile, read_local_file
from . import arm
from .architectures import ARCHITECTURES, TILE_FEATURES, parse_triple
from .target import Target

_AT_HWCAP, _AT_HWCAP2 = 16, 26


def host_target() -> Target:
    """The target of the fastest kind of core that this process may use."""
    return _target_of(available_cores())


@cache
def _target_of(available: frozenset[int]) -> Target:
    cores = fastest_cores(available)
    target = dataclasses.replace(_processor(), cores=min(len(cores), core_quota()))
    if sys.platform != "linux":
        return with_caches(target, _mac_caches())
    if target.architecture in arm.CAPABILITY_BITS:
        target = _named_after(min(cores), target)
    return with_caches(target, linux_caches(read_local_file, min(cores)))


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
    # On Arm, LLVM takes most features from the CPU's name. A virtual machine on Apple silicon gives none.
    if system == "linux" and architecture.name in arm.CAPABILITY_BITS and cpu == architecture.default_cpu:
        reported |= arm.capabilities(architecture.name, *_hardware_capabilities())
    # A virtual machine or an old kernel can withhold features that the CPU's name promises.
    changes = {name: reported[name] for name in architecture.significant.split() if name in reported}
    features = [f"+{name}" for name, present in changes.items() if present]
    features += [f"-{name}" for name, present in changes.items() if not present]
    return Target(
        triple=architecture.triples[system],
        cpu=cpu,
        features=tuple(features),
        emulated=is_emulated(architecture.name, read_local_file),
        matrix_tiles=system == "linux" and all(map(reported.get, TILE_FEATURES)),
    )


def _hardware_capabilities() -> tuple[int, int]:
    import ctypes

    getauxval = ctypes.CDLL(None).getauxval
    getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
    return getauxval(_AT_HWCAP), getauxval(_AT_HWCAP2)


def _named_after(core: int, target: Target) -> Target:
    """LLVM has one name for a big.LITTLE chip, whichever cores are in use. All have the same features."""
    parts = arm.core_parts(read_local_file("/proc/cpuinfo"))
    architecture = ARCHITECTURES[target.architecture]
    name = arm.cpu_name(parts[core]) if core in parts and len(set(parts.values())) > 1 else None
    if name is None or name not in architecture.cpus:
        return target
    enabled = architecture.enabled(target.cpu, target.features)
    return dataclasses.replace(target, cpu=name, features=architecture.changes(name, enabled))


def with_caches(target: Target, sizes: dict[int, int]) -> Target:
    """A target with the cache sizes that a system reports, by level. Many boards report none."""
    l1 = sizes.get(1) or target.l1_bytes
    l2 = sizes.get(2) or target.l2_bytes
    l3 = sizes.get(3) or sizes.get(2) or target.l3_bytes
    return dataclasses.replace(target, l1_bytes=l1, l2_bytes=l2, l3_bytes=l3)


def linux_caches(read_file: ReadFile, core: int) -> dict[int, int]:
    """The sizes of a core's data caches, by level."""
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


def is_emulated(architecture: str, read_file: ReadFile) -> bool:
    """Whether Linux itself is of another architecture, as under qemu-user. Before 6.1 it does not say."""
    kernel = read_file("/proc/sys/kernel/arch").strip().replace("aarch64", "arm")
    return bool(kernel) and not kernel.startswith(architecture.replace("aarch64", "arm"))


@cache
def _mac_caches() -> dict[int, int]:
    """The caches of the fastest cores."""
    names = {
        f"hw.perflevel0.{name}cachesize": level for level, name in enumerate(("l1d", "l2", "l3"), start=1)
    }
    report = subprocess.run(["/usr/sbin/sysctl", "-i", *names], capture_output=True, text=True).stdout
    return {names[name]: int(size) for name, size in (line.split(": ") for line in report.splitlines())}
