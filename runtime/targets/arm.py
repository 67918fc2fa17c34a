"""What Linux says of an Arm processor: each core's part number, and the features in HWCAP."""

import re

# Bits of AT_HWCAP, and from 64 up of AT_HWCAP2, as in the kernel's asm/hwcap.h.
CAPABILITY_BITS = {
    "aarch64": {"lse": 8, "fullfp16": 10, "sha3": 17, "dotprod": 20, "sve": 22, "fp16fml": 23}
    | {"sve2": 65, "i8mm": 77, "bf16": 78, "cssc": 98, "sve2p1": 100, "mops": 107},
    "arm": {"neon": 12, "vfp4d16": 16, "hwdiv-arm": 17, "d32": 19},
}
_ARM_LIMITED = "0x41"
# Arm's own cores by part number. Of those that share a chip, the faster come later.
_PARTS = {
    "0xc05": "cortex-a5", "0xc07": "cortex-a7", "0xc08": "cortex-a8", "0xc09": "cortex-a9",
    "0xc0e": "cortex-a17", "0xc0f": "cortex-a15", "0xd04": "cortex-a35", "0xd03": "cortex-a53",
    "0xd05": "cortex-a55", "0xd46": "cortex-a510", "0xd80": "cortex-a520", "0xd07": "cortex-a57",
    "0xd08": "cortex-a72", "0xd09": "cortex-a73", "0xd0a": "cortex-a75", "0xd0b": "cortex-a76",
    "0xd0c": "neoverse-n1", "0xd0d": "cortex-a77", "0xd41": "cortex-a78", "0xd42": "cortex-a78ae",
    "0xd47": "cortex-a710", "0xd49": "neoverse-n2", "0xd81": "cortex-a720", "0xd44": "cortex-x1",
    "0xd40": "neoverse-v1", "0xd4f": "neoverse-v2",
}  # fmt: skip

# A core's implementer and part number.
Part = tuple[str, str]


def capabilities(architecture: str, hwcap: int, hwcap2: int) -> dict[str, bool]:
    """Whether the processor has each feature that the two words tell of."""
    bits = hwcap | hwcap2 << 64
    return {name: bool(bits >> bit & 1) for name, bit in CAPABILITY_BITS[architecture].items()}


def core_parts(cpuinfo: str) -> dict[int, Part]:
    """Each core's part, from /proc/cpuinfo. It is empty for other architectures."""
    parts: dict[int, Part] = {}
    for paragraph in cpuinfo.split("\n\n"):
        fields = dict(
            re.findall(r"^(processor|CPU implementer|CPU part)\s*: *(\w+)", paragraph, re.MULTILINE)
        )
        if "CPU part" in fields:
            core = int(fields.get("processor", len(parts)))
            parts[core] = fields.get("CPU implementer", ""), fields["CPU part"]
    return parts


def cpu_name(part: Part) -> str | None:
    """LLVM's name for one of Arm's own cores."""
    implementer, number = part
    return _PARTS.get(number) if implementer == _ARM_LIMITED else None


def speed_rank(part: Part) -> int | None:
    return list(_PARTS).index(part[1]) + 1 if cpu_name(part) else None
