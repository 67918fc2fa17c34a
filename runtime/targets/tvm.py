"""TVM's names for hardware, and the options of its targets that mean nothing here."""

import logging
from collections.abc import Mapping
from typing import Any

# What TVM has called some options, in one version or another.
OPTION_SYNONYMS = {
    "target": "mtriple",
    "l2-cache-size-bytes": "l2-bytes",
    "shared-memory-per-block": "max-shared-memory-per-block",
}

# These set up TVM's own code generator, runtime or libraries. Some are flags, which need no value.
IGNORED_OPTIONS = frozenset(
    """host libs link-params system-lib runtime executor interface-api unpacked-api workspace-byte-alignment
    constants-byte-alignment from-device target-device-type opt-level o cl-opt jit vector-width
    max-function-args fast-math fast-math-nnan fast-math-ninf fast-math-nsz fast-math-arcp fast-math-contract
    fast-math-reassoc""".split()  # noqa: SIM905
)

# CPUs that TVM's LLVM knows and ours does not, each with an earlier one whose code it runs.
_EARLIER_CPUS = {"apple-latest": "apple-m1", "spacemit-x100": "spacemit-x60"}

# The architectures that a target's `device` or `keys` can stand for.
ARCHITECTURES_OF_KEY = {"arm-cpu": ("aarch64", "arm"), "riscv-cpu": ("riscv64",), "x86": ("x86_64",)}

UNSUPPORTED_KINDS = ("c", "hexagon", "metal", "opencl", "rocm", "trn", "vulkan", "webgpu")
# The beginnings of tags for other accelerators, for Android phones and for microcontrollers.
UNSUPPORTED_TAGS = ("qcom/", "apple/", "aws/trn", "arm/mate", "arm/p20", "arm/pixel", "riscv/sifive-e")

_C5_CORES = {"large": 1, "xlarge": 2, "2xlarge": 4, "4xlarge": 8, "9xlarge": 18, "18xlarge": 36}
_CPU_TAGS = {
    "raspberry-pi/4b-aarch64": "raspberry-pi-4",
    "arm/rasp4b64": "raspberry-pi-4",
    "arm/rasp4b": "armv7 -mcpu=cortex-a72 -l2-bytes=1048576 -l3-bytes=1048576",
    "arm/rasp3b": "armv7",
    "arm/pynq": "armv7 -num-cores=2",
    "arm/stm32mp1": "armv7 -mcpu=cortex-a7 -num-cores=2",
    "arm/beagleai": "armv7 -mcpu=cortex-a15 -num-cores=2",
    "arm/rk3399": "aarch64",
    "arm/ultra96": "aarch64",
    "arm/thunderx": "aarch64 -mcpu=thunderxt88 -mattr=+lse",
    "riscv/sifive-u54": "riscv64 -mcpu=sifive-u54",
    "riscv/sifive-u74": "riscv64 -mcpu=sifive-u74",
    "riscv/licheepi3a": "riscv64 -mcpu=spacemit-x60 -num-cores=8",
    "riscv/spacemit-k3": "riscv64 -mcpu=spacemit-x100 -num-cores=8",
    "aws/cpu/c5.12xlarge": "x86-64-avx512 -mcpu=cascadelake -num-cores=24",
    "aws/cpu/c5.24xlarge": "x86-64-avx512 -mcpu=cascadelake -num-cores=48",
    **{
        f"aws/cpu/c5.{size}": f"x86-64-avx512 -mcpu=skylake-avx512 -num-cores={cores}"
        for size, cores in _C5_CORES.items()
    },
}

# The GPUs that TVM names and that have no tag here: by architecture, their multiprocessors and MiB of L2.
_GPUS: dict[str, dict[str, tuple[int, float]]] = {
    "sm_75": {
        "rtx-2060": (30, 3), "rtx-2070": (36, 4), "rtx-2080": (46, 4), "rtx-2080-ti": (68, 5.5),
        "titan-rtx": (72, 6), "quadro-rtx-4000": (36, 4), "quadro-rtx-5000": (48, 4),
        "quadro-rtx-6000": (72, 6), "quadro-rtx-8000": (72, 6), "rtx-3000": (30, 3), "rtx-4000": (40, 4),
        "rtx-5000": (48, 4), "t1000": (14, 1), "t2000": (16, 1),
    },
    "sm_80": {"a30": (56, 24)},
    "sm_86": {
        "rtx-3060": (28, 3), "rtx-3070": (46, 4), "rtx-3070-ti": (48, 4), "rtx-3080": (68, 5),
        "rtx-3080-ti": (80, 6), "rtx-3090-ti": (84, 6), "rtx-a6000": (84, 6), "a2": (10, 2), "a10g": (80, 6),
        "a16": (10, 2), "a40": (84, 6),
    },
    "sm_87": {"jetson-orin-nano": (8, 2), "jetson-agx-orin-32gb": (14, 4), "jetson-agx-orin-64gb": (16, 4)},
    "sm_100": {"b100": (148, 126)},
    "sm_110": {"jetson-agx-thor": (20, 32)},
    "sm_120": {"rtx-5060-ti": (36, 32)},
}  # fmt: skip

# TVM's tags, less the brand names that `without_brands` drops, each spelt as a target of ours.
TVM_TAGS = _CPU_TAGS | {
    f"nvidia/{name}": f"cuda -arch={architecture} -num-cores={cores} -l2-bytes={int(l2 * 2**20)}"
    for architecture, gpus in _GPUS.items()
    for name, (cores, l2) in gpus.items()
}


def without_brands(tag: str) -> str:
    """What TVM calls nvidia/geforce-rtx-4090 or nvidia/nvidia-a100 is nvidia/rtx-4090 or nvidia/a100."""
    for brand in ("nvidia", "geforce", "tesla"):
        tag = tag.replace(f"nvidia/{brand}-", "nvidia/", 1)
    return tag


def meaningful_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out or replace what has no meaning here, and say so."""
    note = logging.getLogger("kernelfarm").warning
    if ignored := [f"-{name}" for name in options if name in IGNORED_OPTIONS]:
        note("ignoring the target's %s, which only TVM has a use for.", ", ".join(ignored))
    # TVM derives each "feature.has_..." from the CPU and its features, as a Target does.
    kept = {
        name: value
        for name, value in options.items()
        if name not in IGNORED_OPTIONS and name.partition(".")[0] not in ("feature", "features")
    }
    if earlier := _EARLIER_CPUS.get(str(kept.get("mcpu")).lower()):
        note("compiling for %s in place of %s, which this LLVM does not know.", earlier, kept["mcpu"])
        kept["mcpu"] = earlier
    return kept
