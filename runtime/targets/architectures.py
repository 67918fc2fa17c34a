"""The processor architectures that kernelfarm compiles for, and what LLVM knows of their CPUs.

LLVM aborts the process on some unknown names, and llvmlite cannot be asked what a CPU implies. So
`processors.json` holds the answers, which `scripts/list_processors.py` draws out of LLVM.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import resources

from ..errors import TargetError, suggest

#: What LLVM calls the parts of AMX that `Target.matrix_tiles` stands for.
TILE_FEATURES = ("amx-tile", "amx-int8", "amx-bf16")


@dataclass(frozen=True)
class Architecture:
    name: str
    # Operating system to the canonical form of its triple.
    triples: Mapping[str, str]
    # What else people and tools call it, as the first part of a triple.
    aliases: str
    default_cpu: str
    # The features that the calling convention or the operating system takes for granted.
    baseline: str
    # The features that let LLVM choose other instructions for a kernel. The rest (cryptography, system
    # registers, tuning) cannot make a kernel fail on a device, so they do not tell targets apart.
    significant: str

    @property
    def cpus(self) -> Mapping[str, frozenset[str]]:
        """Each CPU's significant features."""
        return _table(self.name, "cpus")

    @property
    def features(self) -> Mapping[str, frozenset[str]]:
        """The significant features that each feature implies, itself included."""
        return _table(self.name, "features")

    @property
    def required(self) -> frozenset[str]:
        """The baseline, with all that it implies."""
        return frozenset().union(*(self.features[name] for name in self.baseline.split()))

    def enabled(self, cpu: str, changes: Iterable[str]) -> frozenset[str]:
        """The significant features of a CPU after changes such as "+neon" or "-avx2", applied in order."""
        if cpu not in self.cpus:
            raise TargetError(f"{cpu!r} is not a CPU of {self.name}. {self._advise(cpu, 'cpus')}")
        enabled = self.cpus[cpu] | self.required
        for change in changes:
            name = change.lstrip("+-")
            if name not in self.features:
                raise TargetError(
                    f"{name!r} is not a feature of {self.name}. {self._advise(name, 'features')}"
                )
            if not change.startswith("-"):
                enabled |= self.features[name]
            elif name in self.required:
                raise TargetError(f"{name} cannot be turned off: every {self.name} system relies on it.")
            else:
                # To LLVM, RISC-V's "-v" leaves the vector unit on, under the names of its subsets.
                root = "zve32x" if name == "v" else name
                enabled = frozenset(kept for kept in enabled if root not in self.features[kept])
        return enabled

    def changes(self, cpu: str, enabled: frozenset[str]) -> tuple[str, ...]:
        """The shortest list of changes that gives a CPU exactly the features `enabled`."""
        usual = self.enabled(cpu, ())
        added, removed = enabled - usual, usual - enabled
        roots = sorted(a for a in removed if not any(self._above(a, b) for b in removed))
        return *(f"-{name}" for name in roots), *(f"+{name}" for name in self.leading(added))

    def leading(self, names: frozenset[str]) -> list[str]:
        """The features among `names` that no other one implies."""
        return sorted(a for a in names if not any(self._above(b, a) for b in names))

    def _above(self, a: str, b: str) -> bool:
        """Whether feature `a` implies `b`. Of two that imply each other, only one is above the other."""
        return b in self.features[a] and (a not in self.features[b] or a > b)

    def _advise(self, name: str, section: str) -> str:
        known = _table(self.name, section)
        for other in ARCHITECTURES.values():
            if name in _table(other.name, section):
                # Some features go by a longer name here: what GCC calls fp16 on aarch64 is fullfp16.
                longer = [each for each in known if section == "features" and each.endswith(name)]
                advice = f"It belongs to {other.name}: add -mtriple={other.triples['linux']}."
                return f"Did you mean {' or '.join(longer)}? {advice}" if longer else advice
        return suggest(name, known)


ARCHITECTURES = {
    architecture.name: architecture
    for architecture in (
        Architecture(
            "x86_64",
            {"linux": "x86_64-unknown-linux-gnu", "macos": "x86_64-apple-macosx11.0.0"},
            aliases="amd64 x86_64h",
            default_cpu="x86-64",
            baseline="sse2",
            significant="""
                sse sse2 sse3 ssse3 sse4.1 sse4.2 sse4a popcnt lzcnt bmi bmi2 tbm movbe gfni f16c fma fma4 xop
                avx avx2 avxvnni avxvnniint8 avxvnniint16 avxifma avxneconvert avx512f avx512bw avx512cd
                avx512dq avx512vl avx512vnni avx512bf16 avx512fp16 avx512ifma avx512vbmi avx512vbmi2
                avx512bitalg avx512vpopcntdq avx10.2 egpr ndd ccmp nf push2pop2 ppx zu""",
        ),
        Architecture(
            "aarch64",
            {"linux": "aarch64-unknown-linux-gnu", "macos": "arm64-apple-macosx11.0.0"},
            aliases="arm64",
            default_cpu="generic",
            baseline="neon",
            significant="fp-armv8 neon lse dotprod fullfp16 fp16fml bf16 i8mm sha3 sve sve2 sve2p1 cssc mops",
        ),
        Architecture(
            "arm",
            {"linux": "armv7-unknown-linux-gnueabihf"},
            aliases="armv7 armv7a armv7l armv7hl armv8l armhf",
            default_cpu="generic",
            baseline="vfp3d16",
            significant="vfp3d16 d32 fp16 vfp4d16 fp-armv8d16 neon hwdiv-arm v8 fullfp16 dotprod bf16 i8mm",
        ),
        Architecture(
            "riscv64",
            {"linux": "riscv64-unknown-linux-gnu"},
            aliases="riscv64gc",
            default_cpu="generic-rv64",
            baseline="m a f d c",
            significant="""
                m a f d c v zve32x zve32f zve64x zve64d zvl32b zvl128b zvl256b zvl512b zvl1024b zba zbb zbs
                zbkb zcb zfa zfh zfhmin zfbfmin zicond zacas zvbb zvkb zvfh zvfhmin zvfbfmin zvfbfwma""",
        ),
    )
}

# The words that may follow the architecture in a triple, and the system each one names, if any.
_TRIPLE_WORDS = {
    **dict.fromkeys(("unknown", "pc", "none", "conda", "redhat", "suse", "buildroot", "oe", "poky")),
    # "eabi" is how TVM writes a board whose system is in fact gnueabihf.
    **dict.fromkeys(("gnu", "gnueabihf", "eabihf", "eabi")),
    "linux": "linux",
    **dict.fromkeys(("apple", "darwin", "macos", "macosx"), "macos"),
}


def parse_triple(triple: str) -> tuple[Architecture, str]:
    """The architecture and the operating system that a triple names, in any of its usual spellings."""
    first, *rest = triple.lower().replace("x86-64", "x86_64").split("-")
    words = [word.rstrip("0123456789.") for word in rest]
    systems = {_TRIPLE_WORDS.get(word, "other") for word in words} - {None}
    for architecture in ARCHITECTURES.values():
        for system in architecture.triples:
            if first in (architecture.name, *architecture.aliases.split()) and systems == {system}:
                return architecture, system
    known = [each for architecture in ARCHITECTURES.values() for each in architecture.triples.values()]
    raise TargetError(f"{triple!r} is not a triple that kernelfarm compiles for. {suggest(triple, known)}")


@cache
def _table(architecture: str, section: str) -> Mapping[str, frozenset[str]]:
    return {
        name: frozenset(implied.split()) for name, implied in _processors()[architecture][section].items()
    }


@cache
def _processors() -> dict[str, dict[str, dict[str, str]]]:
    text = resources.files(__package__).joinpath("processors.json").read_text()
    return dict(json.loads(text))
