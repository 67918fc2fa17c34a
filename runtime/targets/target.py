"""Targets: what a module is compiled for, and what a device reports of itself."""

from __future__ import annotations

import dataclasses
import json
import re
import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from ..errors import TargetError, suggest
from .architectures import ARCHITECTURES, parse_triple
from .tags import TAGS

MAX_THREADS = 1024  # The number of slots in native/pool.ll.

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

    def __post_init__(self) -> None:
        """Validate, so that LLVM never sees a bad name, and settle on one spelling."""
        if self.kind not in _KINDS:
            raise TargetError(f"{self.kind!r} is not a kind of target. {suggest(self.kind, _KINDS)}")
        architecture, system = parse_triple(self.triple)
        enabled = architecture.enabled(self.cpu, self.features)
        object.__setattr__(self, "triple", architecture.triples[system])
        object.__setattr__(self, "features", architecture.changes(self.cpu, enabled))
        for name in _HINTS:
            if type(value := getattr(self, name)) is not int or value < 1:
                raise TargetError(f"a target's {name} must be a positive integer, not {value!r}.")

    @staticmethod
    def parse(description: str | Mapping[str, Any] | Target) -> Target:
        """The target for "native", a tag, a spelling such as "llvm -mcpu=haswell", or the same as a dict."""
        if isinstance(description, Target):
            return description
        options = _read_options(description)
        # TVM's own dicts have both, and the tag is empty unless it names the hardware.
        tag, kind = options.pop("tag", None), options.pop("kind", "llvm")
        name = _plain(tag or kind)
        if name in TAGS:
            tagged = dict(TAGS[name].options)
            features = _feature_list(tagged.get("mattr", ())) + _feature_list(options.get("mattr", ()))
            return Target.parse({**tagged, **options, **({"mattr": features} if features else {})})
        if name == "native":
            name = "llvm"
        if name not in _KINDS:
            raise TargetError(f"{name!r} is not a target. {_advise(name)}")
        return _KINDS[name](options)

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
        """The spelling that tells targets apart. It leaves out the hints."""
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
        if module_target.triple != self.triple:
            reason = "the architecture or the operating system differs"
        elif missing := module_target._enabled - self._enabled:
            reason = f"the processor lacks {', '.join(ARCHITECTURES[self.architecture].leading(missing))}"
        else:
            return
        raise TargetError(
            f"a module built for '{module_target}' cannot run on '{self}': {reason}. "
            "Build it again for the device's own target."
        )

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @staticmethod
    def from_json(text: str) -> Target:
        try:
            fields = json.loads(text)
            kind = _gpus().GpuTarget if fields.get("kind") == "cuda" else Target
            # A later release may add hints; an older reader can do without them.
            known = {
                field.name: fields[field.name] for field in dataclasses.fields(kind) if field.name in fields
            }
            return cast(Target, kind(**known))
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise TargetError(f"{text[:200]!r} does not describe a target: {error}") from None

    def __str__(self) -> str:
        return self.identity + (" (emulated)" if self.emulated else "")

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


def _read_options(description: object) -> dict[str, Any]:
    """The options of a text or a dict, under their plain names. Those that are null are left out."""
    if isinstance(description, str):
        pairs = _read_words(description)
    elif isinstance(description, Mapping):
        pairs = list(description.items())
    else:
        raise TargetError(f"a target is a string, a dict or a Target, not {description!r}.")
    options: dict[str, Any] = {}
    for key, value in pairs:
        name = _plain(key)
        if name == "mattr":
            options[name] = options.get(name, []) + _feature_list(value or ())
        elif name in options:
            raise TargetError(f"the target {description!r} gives -{name} twice.")
        elif value is not None:
            options[name] = value
    return options


def _read_words(text: str) -> list[tuple[str, Any]]:
    """Read "kind -name=value -name value ...", or a JSON object."""
    # Text from a file may start with a byte order mark, and text from a web page has other kinds of space.
    cleaned = " ".join(text.removeprefix("\ufeff").split())
    try:
        if cleaned.startswith("{"):
            return list(json.loads(cleaned).items())
        kind, *rest = shlex.split(re.sub(r" ?, (?=\+)", ",", cleaned)) or [""]
    except (ValueError, RecursionError) as error:
        raise TargetError(f"cannot read the target {text[:200]!r}: {error}") from None
    if not kind:
        raise TargetError("the target is empty. Use 'native' for this machine.")
    pairs = [("kind", kind)]
    words = iter(rest)
    for word in words:
        name, equals, value = word.lstrip("-").partition("=")
        if not (word.startswith("-") and (equals or (value := next(words, "")))):
            raise TargetError(f"cannot read {word!r} in the target {text!r}: write options as -name=value.")
        pairs.append((name, value))
    return pairs


def _plain(name: object) -> str:
    return str(name).strip().lower().replace("_", "-")


def _advise(name: str) -> str:
    """People give a triple or a CPU where a whole target is due."""
    for architecture in ARCHITECTURES.values():
        if name in architecture.cpus:
            return f"It is a CPU: write 'llvm -mtriple={architecture.triples['linux']} -mcpu={name}'."
    with suppress(TargetError):
        architecture, system = parse_triple(name)
        return f"It is a triple: write 'llvm -mtriple={architecture.triples[system]}'."
    return suggest(name, ["native", *_KINDS, *TAGS])


def _feature_list(features: object) -> list[str]:
    words = features if isinstance(features, list | tuple) else str(features).split(",")
    return [cleaned for word in words if (cleaned := str(word).strip().lower())]


def _llvm_target(options: Mapping[str, Any]) -> Target:
    from .host import host_target  # It makes a Target, so it imports this module.

    hint_options = {
        "num-cores": "cores",
        "l1-bytes": "l1_bytes",
        "l2-bytes": "l2_bytes",
        "l3-bytes": "l3_bytes",
    }
    # TVM's strings carry keys, device and model to choose its schedule templates. They describe no hardware.
    known = ["mtriple", "mcpu", "mattr", "mabi", "mfloat-abi", *hint_options, "keys", "device", "model"]
    for name in options:
        if name not in known:
            raise TargetError(f"{name!r} is not an option of an llvm target. {suggest(name, known)}")
    for name, only in (("mabi", "lp64d"), ("mfloat-abi", "hard")):
        if _plain(options.get(name, only)) != only:
            raise TargetError(f"-{name}={options[name]} is not supported; kernels use -{name}={only}.")
    hints: dict[str, Any] = {
        field: int(value) if str(value := options[name]).isdecimal() else value
        for name, field in hint_options.items()
        if name in options
    }
    features = tuple(_feature_list(options.get("mattr", ())))
    cpu = str(options.get("mcpu", "")).lower()
    if cpu == "native" or not (cpu or "mtriple" in options):
        host = host_target()
        if parse_triple(str(options.get("mtriple", host.triple))) != parse_triple(host.triple):
            raise TargetError(f"-mcpu=native means this machine, which is {host.triple}.")
        return dataclasses.replace(host, features=host.features + features, **hints) if options else host
    triple = str(options["mtriple"]) if "mtriple" in options else host_target().triple
    return Target(triple=triple, cpu=cpu or parse_triple(triple)[0].default_cpu, features=features, **hints)


def _gpus() -> Any:
    from ..cuda import target  # It extends Target, so it imports this module.

    return target


# Each kind of target, and the function that makes one from its options.
_KINDS: dict[str, Callable[[Mapping[str, Any]], Target]] = {
    "llvm": _llvm_target,
    "cuda": lambda options: _gpus().gpu_target(options),
}
