"""What the owner of a device can choose."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..runtime.memory import HOST_MEMORY_BYTES


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """Which `Backend` the workers use, and what they may take."""

    # "module:Class". Each worker makes one, with `options` as its keyword arguments.
    backend: str = "kernelfarm.devices.backends.cpu:CpuBackend"
    options: Mapping[str, str] = field(default_factory=dict)
    # Kernels run inside the worker, on this machine's cores. It is then pinned to some, and confined by
    # Landlock. It is False for a backend that starts programs or opens a driver.
    on_host: bool = True
    memory_bytes: int = HOST_MEMORY_BYTES * 3 // 4


def gpu_hardware(number: int) -> Hardware:
    return Hardware(
        backend="kernelfarm.devices.backends.cuda:CudaBackend", options={"number": str(number)}, on_host=False
    )


#: For each kind of target, this machine's own hardware of that kind.
OWN_HARDWARE = {"llvm": Hardware(), "cuda": gpu_hardware(0)}


@dataclass(frozen=True, kw_only=True)
class AgentSettings:
    # None means the one that the credentials name.
    tracker: str | None
    key: str
    # None means the host's name and a number that no other agent here has.
    name: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    # None means an even share of the cores that no other agent here has named.
    cores: tuple[int, ...] | None = None
    credentials: Path | None = None
    hardware: Hardware = field(default_factory=Hardware)
    cache_bytes: int = min(HOST_MEMORY_BYTES // 4, 4 << 30)
    # A shell command that power-cycles the board, and the seconds that the board may need to come back.
    power_cycle: str | None = None
    boot_seconds: float = 60.0
