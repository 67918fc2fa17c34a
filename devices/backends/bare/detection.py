"""Working out a board's target from what Linux says of its processor."""

import re
from collections.abc import Callable

from ....runtime.errors import TargetError
from ....runtime.targets.architectures import ARCHITECTURES
from ....runtime.targets.host import is_emulated, linux_caches, with_caches
from ....runtime.targets.target import Target
from .connection import Greeting

# Bits of AT_HWCAP, and from 64 up of AT_HWCAP2, as in the kernel's asm/hwcap.h.
_CAPABILITY_BITS = {
    "aarch64": {"lse": 8, "fullfp16": 10, "sha3": 17, "dotprod": 20, "sve": 22, "fp16fml": 23}
    | {"sve2": 65, "i8mm": 77, "bf16": 78, "cssc": 98, "sve2p1": 100, "mops": 107},
    "arm": {"neon": 12, "vfp4d16": 16, "hwdiv-arm": 17, "d32": 19},
}
# Arm's own cores by part number, the faster later. Others are "generic", with their features as reported.
_ARM_PARTS = {
    "0xc05": "cortex-a5", "0xc07": "cortex-a7", "0xc08": "cortex-a8", "0xc09": "cortex-a9",
    "0xc0e": "cortex-a17", "0xc0f": "cortex-a15", "0xd04": "cortex-a35", "0xd03": "cortex-a53",
    "0xd05": "cortex-a55", "0xd46": "cortex-a510", "0xd80": "cortex-a520", "0xd07": "cortex-a57",
    "0xd08": "cortex-a72", "0xd09": "cortex-a73", "0xd0a": "cortex-a75", "0xd0b": "cortex-a76",
    "0xd0c": "neoverse-n1", "0xd0d": "cortex-a77", "0xd41": "cortex-a78", "0xd42": "cortex-a78ae",
    "0xd47": "cortex-a710", "0xd49": "neoverse-n2", "0xd81": "cortex-a720", "0xd44": "cortex-x1",
    "0xd40": "neoverse-v1", "0xd4f": "neoverse-v2",
}  # fmt: skip
_RISCV_CORES = {"sifive,u74-mc": "sifive-u74", "spacemit,x60": "spacemit-x60"}
# Where Linux's name for an x86 feature differs from LLVM's by more than punctuation.
_X86_FLAGS = {"sse3": "pni", "lzcnt": "abm", "bmi": "bmi1"}


def detect(greeting: Greeting, read_file: Callable[[str], str]) -> Target:
    cpuinfo = read_file("/proc/cpuinfo")
    reported = _reported_features(greeting, cpuinfo)
    # What is absent comes last, so that it also removes whatever depends on it.
    changes = sorted(f"{'+' if present else '-'}{name}" for name, present in reported.items())
    target = Target(
        triple=ARCHITECTURES[greeting.architecture].triples["linux"],
        cpu=_cpu(greeting.architecture, cpuinfo, reported),
        features=tuple(changes),
        cores=greeting.cores,
        emulated=is_emulated(greeting.architecture, read_file),
    )
    return with_caches(target, linux_caches(read_file, core=0))


def check_claim(claimed: Target, actual: Target, greeting: Greeting, read_file: Callable[[str], str]) -> None:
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


def _reported_features(greeting: Greeting, cpuinfo: str) -> dict[str, bool]:
    """Whether the processor has each feature, for those that can be told."""
    architecture = ARCHITECTURES[greeting.architecture]
    optional = set(architecture.significant.split()) - architecture.required
    if architecture.name in _CAPABILITY_BITS:
        bits = greeting.hwcap | greeting.hwcap2 << 64
        return {name: bool(bits >> bit & 1) for name, bit in _CAPABILITY_BITS[architecture.name].items()}
    if architecture.name == "x86_64":
        flags = _shared_words(cpuinfo.replace("_", ""), "flags", " ")
        return {name: _X86_FLAGS.get(name, name.replace(".", "")) in flags for name in optional if flags}
    extensions = _shared_words(cpuinfo, "isa", "_")
    lengths = {f"zvl{bits}b": 8 * greeting.riscv_vector_bytes >= bits for bits in (128, 256, 512, 1024)}
    named = {name: name in extensions for name in optional if extensions and not re.match("zv[el]", name)}
    return named | lengths | {"v": greeting.riscv_vector_bytes >= 16}


def _cpu(architecture: str, cpuinfo: str, reported: dict[str, bool]) -> str:
    described = ARCHITECTURES[architecture]
    if architecture == "x86_64":
        present = described.required | {name for name in reported if reported[name]}
        candidates = [
            f"x86-64-v{level}" for level in (2, 3, 4) if described.cpus[f"x86-64-v{level}"] <= present
        ]
    elif architecture == "riscv64":
        candidates = [cpu for core, cpu in _RISCV_CORES.items() if core in _values(cpuinfo, "uarch")]
    else:
        parts = _values(cpuinfo, "CPU part") if set(_values(cpuinfo, "CPU implementer")) == {"0x41"} else []
        candidates = [cpu for part, cpu in _ARM_PARTS.items() if part in parts and cpu in described.cpus]
    return candidates[-1] if candidates else described.default_cpu


def _values(cpuinfo: str, field: str) -> list[str]:
    return re.findall(rf"^{field}\s*: *(.*?) *$", cpuinfo, re.MULTILINE)


def _shared_words(cpuinfo: str, field: str, separator: str) -> set[str]:
    """The words that every core lists, since a thread may run on any."""
    lists = [set(value.split(separator)) for value in _values(cpuinfo, field)]
    return set.intersection(*lists) if lists else set()
