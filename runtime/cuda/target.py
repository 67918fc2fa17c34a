"""The target of an NVIDIA GPU: its architecture, its limits, and the hints that steer the search."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

from ..errors import TargetError, suggest
from ..targets.target import Target

WARP = 32
# These are the same on every architecture from sm_75 on.
THREADS_PER_BLOCK = 1024
BLOCK_LIMITS = (1024, 1024, 64)
GRID_LIMITS = (2**31 - 1, 65535, 65535)
REGISTERS_PER_THREAD = 255
REGISTERS_PER_MULTIPROCESSOR = 65536
LOCAL_BYTES_PER_THREAD = 512 << 10

# For each architecture that LLVM knows: the KiB of shared memory that a block may use, and the threads that a
# multiprocessor holds. Then, for a typical card of the kind, its multiprocessors and its MiB of L2.
_ARCHITECTURES = {
    "sm_75": (64, 1024, 40, 4),
    "sm_80": (163, 2048, 108, 40),
    "sm_86": (99, 1536, 82, 6),
    "sm_87": (163, 1536, 16, 4),
    "sm_89": (99, 1536, 128, 72),
    "sm_90": (227, 2048, 132, 50),
    "sm_100": (227, 2048, 148, 126),
    "sm_103": (227, 2048, 148, 126),
    "sm_110": (227, 1536, 20, 32),
    "sm_120": (99, 1536, 170, 96),
    "sm_121": (99, 1536, 48, 24),
}
_OPTIONS = {
    "num-cores": "cores",
    "l2-bytes": "l2_bytes",
    "max-shared-memory-per-block": "shared_bytes",
    "max-threads-per-block": "threads_per_block",
    "max-num-threads": "threads_per_block",
    "max-threads-per-multiprocessor": "threads_per_multiprocessor",
}


@dataclass(frozen=True, kw_only=True)
class GpuTarget(Target):
    """`cpu` is the architecture, such as "sm_90", and `cores` counts multiprocessors."""

    kind: str = "cuda"
    triple: str = "nvptx64-nvidia-cuda"
    # What one block may use. A schedule is held to these when it is built.
    shared_bytes: int
    threads_per_block: int = THREADS_PER_BLOCK
    threads_per_multiprocessor: int
    # The target of the CPU beside it, for a model's steps that run there. By default it is this machine's.
    host: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        _check_architecture(self.cpu)
        object.__setattr__(self, "triple", GpuTarget.triple)
        object.__setattr__(self, "features", ())
        for name in _OPTIONS.values():
            if type(value := getattr(self, name)) is not int or value < 1:
                raise TargetError(f"a target's {name} must be a positive integer, not {value!r}.")

    @cached_property
    def capability(self) -> int:
        """The compute capability as one number, such as 86."""
        return int(self.cpu.removeprefix("sm_"))

    @cached_property
    def architecture(self) -> str:
        return "nvptx64"

    @cached_property
    def system(self) -> str:
        return "cuda"

    @cached_property
    def identity(self) -> str:
        return f"cuda -arch={self.cpu}"

    @cached_property
    def vector_bytes(self) -> int:
        """The widest load or store of one thread."""
        return 16

    @cached_property
    def vector_registers(self) -> int:
        return REGISTERS_PER_THREAD // 4

    def measured_on(self, device: Target) -> Target:
        """A kernel must fit the limits of both GPUs, and a later architecture may have the lower ones."""
        target = super().measured_on(device)
        limits = ("shared_bytes", "threads_per_block")
        fields: dict[str, Any] = {name: min(getattr(self, name), getattr(device, name)) for name in limits}
        fields["host"] = self.host or cast(GpuTarget, device).host
        return replace(target, **fields)

    def _why_cannot_run(self, other: Target) -> str | None:
        """A driver JIT-compiles PTX for its own GPU, so code for an earlier architecture runs too."""
        if not isinstance(other, GpuTarget):
            return "it is not for a GPU"
        return "the GPU's architecture is older" if other.capability > self.capability else None

    @cached_property
    def _enabled(self) -> frozenset[str]:
        """What the emitter tests for: fused multiply-add, conversions of float16, and two instructions."""
        return frozenset(("fma", "f16c", "ex2", *["max.NaN"] * (self.capability >= 80)))


def newest_architecture(capability: int) -> str:
    """The architecture to compile for, for a GPU of this compute capability."""
    usable = [name for name in _ARCHITECTURES if int(name.removeprefix("sm_")) <= capability]
    if not usable:
        raise TargetError(f"the GPU is an sm_{capability}, and kernelfarm needs sm_75 or later.")
    return usable[-1]


def gpu_target(options: Mapping[str, Any], own_target: Callable[[], GpuTarget]) -> Target:
    """With no architecture, it is this machine's own GPU."""
    # TVM's nvptx kind, which LLVM compiles too, has the architecture as its CPU.
    if str(options.get("mcpu", "")).lower().startswith("sm"):
        options = {"arch": options["mcpu"]} | {name: options[name] for name in options if name != "mcpu"}
    # TVM's strings carry the last ones. They are the same for every GPU, or describe no hardware.
    known = [
        "arch",
        "host-target",
        *_OPTIONS,
        "thread-warp-size",
        "registers-per-block",
        "keys",
        "device",
        "model",
    ]
    known += ["mtriple"] if str(options.get("mtriple")).startswith("nvptx64") else []
    for name in options:
        if name not in known:
            raise TargetError(f"{name!r} is not an option of a cuda target. {suggest(name, known)}")
    fields: dict[str, Any] = {}
    for name in options.keys() & _OPTIONS.keys():
        fields[_OPTIONS[name]] = int(value) if str(value := options[name]).isdecimal() else value
    if "host-target" in options:
        if isinstance(host := Target.parse(options["host-target"]), GpuTarget):
            raise TargetError(f"a cuda target's -host-target must be a CPU, not '{host}'.")
        fields["host"] = spelled_as_host(host)
    if "arch" in options:
        return replace(_typical_card(str(options["arch"])), **fields)
    try:
        own = own_target()
    except TargetError as error:
        raise TargetError(
            "a cuda target needs its architecture, as in 'cuda -arch=sm_90', or else a GPU here to take it "
            f"from; but {error}"
        ) from None
    return replace(own, **fields)


def _typical_card(name: str) -> GpuTarget:
    # A suffix such as that of sm_90a unlocks instructions that kernels do not use.
    architecture = re.sub(r"^(?:sm_?|compute_)?(\d+)\.?(\d)[af]?$", r"sm_\1\2", name.lower())
    _check_architecture(architecture)
    shared, threads, cores, l2 = _ARCHITECTURES[architecture]
    return GpuTarget(
        cpu=architecture,
        shared_bytes=shared << 10,
        threads_per_multiprocessor=threads,
        cores=cores,
        l2_bytes=l2 << 20,
    )


def spelled_as_host(cpu: Target) -> str:
    """What `GpuTarget.host` holds for a CPU."""
    return f"{cpu.identity} -num-cores={cpu.cores}"


def _check_architecture(name: str) -> None:
    if name not in _ARCHITECTURES:
        raise TargetError(
            f"{name!r} is not a supported GPU architecture. Known: {', '.join(_ARCHITECTURES)}."
        )
