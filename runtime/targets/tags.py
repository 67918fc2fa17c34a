"""Short names for common hardware. A tag stands for a target's options, and more may follow it."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Tag:
    hardware: str
    options: Mapping[str, str | int]


def _cpu(
    hardware: str, triple: str, cpu: str, cores: int, kibibytes: tuple[int, int, int], features: str = ""
) -> Tag:
    """`kibibytes` are the sizes of L1, L2 and L3. Where there is no L3, it repeats L2."""
    caches = {f"l{level}-bytes": size << 10 for level, size in enumerate(kibibytes, start=1)}
    return Tag(
        hardware,
        {"kind": "llvm", "mtriple": triple, "mcpu": cpu, "mattr": features, "num-cores": cores, **caches},
    )


def _gpu(hardware: str, architecture: str, multiprocessors: int, l2_mebibytes: int) -> Tag:
    options: dict[str, str | int] = {"num-cores": multiprocessors, "l2-bytes": l2_mebibytes << 20}
    return Tag(hardware, {"kind": "cuda", "arch": architecture, **options})


_X86 = "x86_64-linux-gnu"
_ARM64 = "aarch64-linux-gnu"
_ARM32 = "armv7-linux-gnueabihf"
_RISCV = "riscv64-linux-gnu"
_MAC = "arm64-apple-macos"

TAGS = {
    "x86-64": _cpu("any 64-bit PC", _X86, "x86-64", 4, (32, 256, 4096)),
    "x86-64-avx2": _cpu("Intel Haswell, AMD Zen and later", _X86, "x86-64-v3", 4, (32, 256, 8192)),
    "x86-64-avx512": _cpu("Intel Skylake Xeon, AMD Zen 4 and later", _X86, "x86-64-v4", 8, (32, 1024, 16384)),
    "aarch64": _cpu("any 64-bit Arm board", _ARM64, "generic", 4, (32, 512, 1024)),
    "armv7": _cpu("any 32-bit Arm board with NEON", _ARM32, "generic", 4, (32, 512, 512), "+neon"),
    "riscv64": _cpu("any RV64GC board", _RISCV, "generic-rv64", 4, (32, 512, 2048)),
    "riscv64-v": _cpu(
        "RV64GC with vectors of 128 bits or more", _RISCV, "generic-rv64", 4, (32, 512, 512), "+v"
    ),
    "raspberry-pi-4": _cpu("Raspberry Pi 4, 64-bit system", _ARM64, "cortex-a72", 4, (32, 1024, 1024)),
    "raspberry-pi-5": _cpu("Raspberry Pi 5, 64-bit system", _ARM64, "cortex-a76", 4, (64, 512, 2048)),
    "jetson-orin": _cpu("the CPU of NVIDIA Jetson Orin", _ARM64, "cortex-a78ae", 6, (64, 256, 2048)),
    "graviton2": _cpu("AWS Graviton2", _ARM64, "neoverse-n1", 4, (64, 1024, 32768)),
    "graviton3": _cpu("AWS Graviton3", _ARM64, "neoverse-v1", 4, (64, 1024, 32768)),
    "graviton4": _cpu("AWS Graviton4", _ARM64, "neoverse-v2", 4, (64, 2048, 36864), "+sha3"),
    "apple-m1": _cpu("Mac with Apple M1", _MAC, "apple-m1", 4, (128, 12288, 12288)),
    "apple-m2": _cpu("Mac with Apple M2", _MAC, "apple-m2", 4, (128, 16384, 16384)),
    "apple-m3": _cpu("Mac with Apple M3", _MAC, "apple-m3", 4, (128, 16384, 16384)),
    "apple-m4": _cpu("Mac with Apple M4", _MAC, "apple-m4", 4, (128, 16384, 16384)),
    "intel-mac": _cpu("Mac with an Intel CPU", "x86_64-apple-macos", "haswell", 4, (32, 256, 6144)),
    "nvidia/t4": _gpu("NVIDIA T4", "sm_75", 40, 4),
    "nvidia/a100": _gpu("NVIDIA A100", "sm_80", 108, 40),
    "nvidia/a10": _gpu("NVIDIA A10", "sm_86", 72, 6),
    "nvidia/rtx-3090": _gpu("NVIDIA GeForce RTX 3090", "sm_86", 82, 6),
    "nvidia/jetson-agx-orin": _gpu("the GPU of NVIDIA Jetson AGX Orin", "sm_87", 16, 4),
    "nvidia/l4": _gpu("NVIDIA L4", "sm_89", 58, 48),
    "nvidia/rtx-4090": _gpu("NVIDIA GeForce RTX 4090", "sm_89", 128, 72),
    "nvidia/h100": _gpu("NVIDIA H100 and H200", "sm_90", 132, 50),
    "nvidia/b200": _gpu("NVIDIA B200", "sm_100", 148, 126),
    "nvidia/rtx-5090": _gpu("NVIDIA GeForce RTX 5090", "sm_120", 170, 96),
}
