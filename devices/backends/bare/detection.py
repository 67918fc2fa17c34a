"""Working out a board's target from what Linux says of its processor."""

import re

from ....runtime.cores import fastest_cores
from ....runtime.errors import TargetError
from ....runtime.quota import quota_in_cores
from ....runtime.system_files import ReadFile, core_list
from ....runtime.targets import arm
from ....runtime.targets.architectures import ARCHITECTURES
from ....runtime.targets.host import is_emulated, linux_caches, with_caches
from ....runtime.targets.target import Target
from .connection import Greeting

_RISCV_CORES = {"sifive,u74-mc": "sifive-u74", "spacemit,x60": "spacemit-x60"}
# Where Linux's name for an x86 feature differs from LLVM's by more than punctuation.
_X86_FLAGS = {"sse3": "pni", "lzcnt": "abm", "bmi": "bmi1"}


def cores_to_pin(read_file: ReadFile) -> frozenset[int]:
    """The fastest kind of core that the executor may use, or none if all its cores are of one kind."""
    allowed = _allowed_cores(read_file)
    fastest = fastest_cores(allowed, read_file)
    return frozenset() if fastest == allowed else fastest


def detect(greeting: Greeting, read_file: ReadFile) -> Target:
    cpuinfo = read_file("/proc/cpuinfo")
    reported = _reported_features(greeting, cpuinfo)
    pinned = cores_to_pin(read_file)
    used, count = pinned or _allowed_cores(read_file), len(pinned) or greeting.cores
    # What is absent comes last, so that it also removes whatever depends on it.
    changes = sorted(f"{'+' if present else '-'}{name}" for name, present in reported.items())
    target = Target(
        triple=ARCHITECTURES[greeting.architecture].triples["linux"],
        cpu=_cpu(greeting.architecture, cpuinfo, reported, used),
        features=tuple(changes),
        cores=min(count, quota_in_cores(read_file) or count),
        emulated=is_emulated(greeting.architecture, read_file),
    )
    return with_caches(target, linux_caches(read_file, core=min(used, default=0)))


def check_claim(claimed: Target, actual: Target, greeting: Greeting, read_file: ReadFile) -> None:
    """Raise TargetError if the processor is known to lack something that the claimed target has."""
    if actual.triple != claimed.triple:
        raise TargetError(f"--target says '{claimed}', but the board is {actual.triple}.")
    reported = _reported_features(greeting, read_file("/proc/cpuinfo"))
    if absent := frozenset(name for name, present in reported.items() if claimed.has(name) and not present):
        names = ", ".join(ARCHITECTURES[claimed.architecture].leading(absent))
        raise TargetError(
            f"--target says '{claimed}', but the processor lacks {names}. "
            f"It reports itself as '{actual.identity}'."
        )


def _allowed_cores(read_file: ReadFile) -> frozenset[int]:
    allowed = core_list("".join(_values(read_file("/proc/self/status"), "Cpus_allowed_list")))
    # The mask may also hold cores that are switched off, of which nothing is known.
    return allowed & (core_list(read_file("/sys/devices/system/cpu/online")) or allowed)


def _reported_features(greeting: Greeting, cpuinfo: str) -> dict[str, bool]:
    """Whether the processor has each feature, for those that can be told."""
    architecture = ARCHITECTURES[greeting.architecture]
    optional = set(architecture.significant.split()) - architecture.required
    if architecture.name in arm.CAPABILITY_BITS:
        return arm.capabilities(architecture.name, greeting.hwcap, greeting.hwcap2)
    if architecture.name == "x86_64":
        flags = _shared_words(cpuinfo.replace("_", ""), "flags", " ")
        return {name: _X86_FLAGS.get(name, name.replace(".", "")) in flags for name in optional if flags}
    extensions = _shared_words(cpuinfo, "isa", "_")
    lengths = {f"zvl{bits}b": 8 * greeting.riscv_vector_bytes >= bits for bits in (128, 256, 512, 1024)}
    named = {name: name in extensions for name in optional if extensions and not re.match("zv[el]", name)}
    return named | lengths | {"v": greeting.riscv_vector_bytes >= 16}


def _cpu(architecture: str, cpuinfo: str, reported: dict[str, bool], cores: frozenset[int]) -> str:
    described = ARCHITECTURES[architecture]
    if architecture == "x86_64":
        present = described.required | {name for name in reported if reported[name]}
        candidates = [
            f"x86-64-v{level}" for level in (2, 3, 4) if described.cpus[f"x86-64-v{level}"] <= present
        ]
    elif architecture == "riscv64":
        candidates = [cpu for core, cpu in _RISCV_CORES.items() if core in _values(cpuinfo, "uarch")]
    else:
        parts = arm.core_parts(cpuinfo)
        used = [part for core, part in parts.items() if core in cores] or parts.values()
        names = map(arm.cpu_name, sorted(used, key=lambda part: arm.speed_rank(part) or 0))
        candidates = [name for name in names if name and name in described.cpus]
    return candidates[-1] if candidates else described.default_cpu


def _values(cpuinfo: str, field: str) -> list[str]:
    return re.findall(rf"^{field}\s*:[ \t]*(.*?) *$", cpuinfo, re.MULTILINE)


def _shared_words(cpuinfo: str, field: str, separator: str) -> set[str]:
    """The words that every core lists, since a thread may run on any."""
    lists = [set(value.split(separator)) for value in _values(cpuinfo, field)]
    return set.intersection(*lists) if lists else set()
