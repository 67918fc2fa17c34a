"""Targets: what a module is compiled for, and what a device reports of itself."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..backend import BACKENDS, backend_for, check_kind
from ..errors import TargetError, suggest
from .architectures import ARCHITECTURES, parse_triple
from .spelling import feature_list, normalize, read_options
from .tags import TAGS
from .tvm import TVM_TAGS, UNSUPPORTED_KINDS, UNSUPPORTED_TAGS, meaningful_options, without_brands

_HINTS = ("cores", "l1_bytes", "l2_bytes", "l3_bytes")


@dataclass(frozen=True, kw_only=True)
class Target:
    """A processor and its operating system. Make one with `Target.parse`."""

    kind: str = "llvm"
    triple: str
    cpu: str
    # How this processor differs from others of its CPU's name, such as ("-avx512f",) or ("+v",).
    features: tuple[str, ...] = ()
    # Hints steer the search, and are no part of the identity. L1 (data) and L2 are what one core can reach.
    cores: int = 4
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    l3_bytes: int = 2 << 20
    # The processor is an emulator's, so times measured on it say nothing of real hardware.
    emulated: bool = False
    # Code may use Intel's matrix tiles (AMX). It is no part of the identity, since few kernels do. A module's
    # target has it only if its code does.
    matrix_tiles: bool = dataclasses.field(default=False, compare=False)

    def __post_init__(self) -> None:
        """Validate, so that LLVM never sees a bad name, and canonicalize the triple and the features."""
        check_kind(self.kind)
        architecture, system = parse_triple(self.triple)
        enabled = architecture.enabled(self.cpu, self.features)
        object.__setattr__(self, "triple", architecture.triples[system])
        object.__setattr__(self, "features", architecture.changes(self.cpu, enabled))
        for name in _HINTS:
            if type(value := getattr(self, name)) is not int or value < 1:
                raise TargetError(f"a target's {name} must be a positive integer, not {value!r}.")
        object.__setattr__(self, "matrix_tiles", bool(self.matrix_tiles) and "avx512bf16" in enabled)

    @staticmethod
    def parse(description: str | Mapping[str, Any] | Target) -> Target:
        """The target for "native", a tag, a spelling such as "llvm -mcpu=haswell", or the same as a dict."""
        if isinstance(description, Target):
            return description
        options = meaningful_options(read_options(description))
        # TVM's own dicts have both. Their tag may be empty, or one that a user has registered there.
        tag, kind = options.pop("tag", None), options.pop("kind", "llvm")
        name = without_brands(normalize(tag or kind))
        if tagged := _tag_options(name):
            features = feature_list(tagged.get("mattr", ())) + feature_list(options.get("mattr", ()))
            return Target.parse({**tagged, **options, **({"mattr": features} if features else {})})
        if tag and options.keys() & {"mtriple", "arch"}:
            name = normalize(kind)
        name = {"native": "llvm", "nvptx": "cuda"}.get(name, name)
        if name not in BACKENDS:
            raise TargetError(f"{name!r} is not a target. {_advise(name)}")
        return backend_for(name).parse_target(options)

    @cached_property
    def architecture(self) -> str:
        """One of "x86_64", "aarch64", "arm", "riscv64" and "nvptx64"."""
        return parse_triple(self.triple)[0].name

    @cached_property
    def system(self) -> str:
        """Either "linux" or "macos"."""
        return parse_triple(self.triple)[1]

    @property
    def pointer_bytes(self) -> int:
        return 4 if self.architecture == "arm" else 8

    @cached_property
    def identity(self) -> str:
        """The canonical string that records are stored under. It leaves out the hints."""
        features = f" -mattr={','.join(self.features)}" if self.features else ""
        return f"{self.kind} -mtriple={self.triple} -mcpu={self.cpu}{features}"

    def has(self, feature: str) -> bool:
        """Whether kernels may use a feature, given by LLVM's name for it, such as "avx2" or "dotprod"."""
        return feature in self._enabled

    @cached_property
    def vector_bytes(self) -> int:
        """The width of a vector register; 0 if there are none. SVE processors run kernels as NEON."""
        return next((width for feature, width, _ in _VECTOR_UNITS[self.architecture] if self.has(feature)), 0)

    @cached_property
    def vector_registers(self) -> int:
        """The number of vector registers or, if there are none, of floating-point registers."""
        units = _VECTOR_UNITS[self.architecture]
        scalar = 16 if self.architecture == "arm" else 32
        return next((count for feature, _, count in units if self.has(feature)), scalar)

    def check_runs(self, module_target: Target) -> None:
        """Raise TargetError unless this processor can run code built for `module_target`."""
        if reason := self._why_cannot_run(module_target):
            raise TargetError(
                f"a module built for '{module_target}' cannot run on '{self}': {reason}. "
                "Build it again for the device's own target."
            )

    def measured_on(self, device: Target) -> Target:
        """This target as it is tuned on `device`, which must be able to run it and gives it its cores."""
        if reason := device._why_cannot_run(dataclasses.replace(self, matrix_tiles=False)):
            raise TargetError(
                f"cannot tune for '{self}' on '{device}': {reason}. Tune on a device that can run it, "
                "or leave the target out to tune for this device."
            )
        tiles = self.matrix_tiles and device.matrix_tiles
        return dataclasses.replace(self, cores=device.cores, emulated=device.emulated, matrix_tiles=tiles)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @staticmethod
    def from_json(text: str) -> Target:
        try:
            fields = json.loads(text)
            target_class = backend_for(fields.get("kind", Target.kind)).target_class
            # A later release may add hints; an older reader can do without them.
            known = {
                field.name: fields[field.name]
                for field in dataclasses.fields(target_class)
                if field.name in fields
            }
            return target_class(**known)
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise TargetError(f"{text[:200]!r} does not describe a target: {error}") from None

    def __str__(self) -> str:
        return self.identity + (" (emulated)" if self.emulated else "")

    def _why_cannot_run(self, other: Target) -> str | None:
        if other.triple != self.triple:
            return "the architecture or the operating system differs"
        if missing := other._enabled - self._enabled:
            return f"the processor lacks {', '.join(ARCHITECTURES[self.architecture].leading(missing))}"
        if other.matrix_tiles and not self.matrix_tiles:
            return "the processor, or its operating system, offers no matrix tiles (AMX)"
        return None

    @cached_property
    def _enabled(self) -> frozenset[str]:
        return ARCHITECTURES[self.architecture].enabled(self.cpu, self.features)


# For each architecture, the best first: the feature, the bytes in a register, the number of registers.
_VECTOR_UNITS = {
    "x86_64": [("avx512f", 64, 32), ("avx", 32, 16), ("sse2", 16, 16)],
    "aarch64": [("neon", 16, 32)],
    "arm": [("neon", 16, 16)],
    "riscv64": [(f"zvl{bits}b", bits // 8, 32) for bits in (1024, 512, 256, 128)],
}


def _tag_options(name: str) -> Mapping[str, Any] | None:
    if name in TVM_TAGS:
        return read_options(TVM_TAGS[name])
    return TAGS[name].options if name in TAGS else None


def _advise(name: str) -> str:
    """People name hardware that is not supported, or give a triple or a CPU where a whole target is due."""
    if name in UNSUPPORTED_KINDS or name.startswith(UNSUPPORTED_TAGS):
        return "kernelfarm compiles only for CPUs that run Linux or macOS, and for NVIDIA GPUs."
    if name.startswith("nvidia/"):  # A similar name may be that of a GPU whose code this one cannot run.
        return (
            "kernelfarm needs an NVIDIA GPU of sm_75 (Turing) or later. If this is one, give its "
            "architecture, as in 'cuda -arch=sm_86'. `kernelfarm targets` lists the tags."
        )
    for architecture in ARCHITECTURES.values():
        if name in architecture.cpus:
            return f"It is a CPU: write 'llvm -mtriple={architecture.triples['linux']} -mcpu={name}'."
    with suppress(TargetError):
        architecture, system = parse_triple(name)
        return f"It is a triple: write 'llvm -mtriple={architecture.triples[system]}'."
    return suggest(name, ["native", *BACKENDS, *TAGS, *(TVM_TAGS if "/" in name else ())])
