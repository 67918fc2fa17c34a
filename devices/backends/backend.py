"""All that a kind of device must provide. Checking, timing policy and time limits are built on top of it.

A backend lives in one worker, for one lease. It frees a buffer or a bound kernel on garbage collection.
When the lease ends or a run passes its limit, the worker's whole process group is killed without warning.

A backend raises `Crash` if a kernel brought down something other than the worker itself, DeviceLostError if
the hardware is out of reach, and MemoryError if it has no room. If its class has a static method `preload()`,
the fork server calls it once before it forks any worker; it must start no thread. If it has a method
`keep_weights(module)`, that gets each module with weights before its first launch, under no time limit.
If it has a method `streamed(kernel, streamed_bytes)`, that gives the bound kernel whose constants are as cold
as inside a model that reads so many bytes in each call. Without one, a model's kernels are timed warm.
If it has a method `launch_unchecked`, that takes the place of `launch` for a client's own calls. It need not
poison the workspace, which at a small size may take far longer than the kernel.
If it has a method `output_check(buffer, start, expected, tolerance)`, that gives an `OutputCheck` that works
on the device. Without one, an output is poisoned from the host and read back after each run.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from ..settings import Hardware

if TYPE_CHECKING:
    from ...runtime.module.module import Module
    from ...runtime.targets.target import Target


class Crash(Exception):
    """A kernel crashed. The worker reports it and is replaced."""

    def __init__(self, signal: str | None, detail: str = ""):
        super().__init__(f"the kernel crashed{f' with {signal}' if signal else ''}{detail and f': {detail}'}")
        self.signal = signal


class DeviceBuffer(Protocol):
    """Memory on the device, aligned to 64 bytes."""

    @property
    def size(self) -> int: ...

    def write(self, offset: int, data: memoryview) -> None: ...

    def read(self) -> memoryview:
        """The whole content. It need only stay valid until the next write or run."""

    def protect(self) -> None:
        """Make the buffer read-only.

        A kernel that writes to it must crash, or else its writes must be undone before the next kernel runs.
        """


class OutputCheck(Protocol):
    """One output's buffer in one case."""

    def poison(self) -> None:
        """Fill the buffer with what it is to hold before a run."""

    def passes(self) -> bool:
        """True only if `rpc.compare` would find nothing wrong. Otherwise the host reads it, and says what."""


class BoundKernel(Protocol):
    """A kernel with its arguments, its workspace and its prepared constants.

    Where there are counters, it also has `count(calls, flush)`, which gives a `Counters`. It may then have
    `count_steps(calls)`, which gives one for each step if this is a model's profiling entry point.
    """

    def time(self, calls: int, flush: bool = False) -> float:
        """Run the kernel `calls` times, and return the mean seconds. `flush` empties the caches first."""


class Backend(Protocol):
    @property
    def target(self) -> Target: ...

    def allocate(self, size: int) -> DeviceBuffer:
        """A buffer filled with zeros. The size may be zero."""

    def launch(
        self, module: Module, inputs: Sequence[DeviceBuffer], outputs: Sequence[DeviceBuffer], threads: int
    ) -> BoundKernel:
        """The module has one kernel, suits the target, and fits these buffers, which `allocate` made.

        The kernel's shapes are fixed, and its `shapes` are what to pass it. An input that it updates has the
        same buffer as the output.
        """


def backend_class(hardware: Hardware) -> Any:
    module, _, name = hardware.backend.partition(":")
    return getattr(importlib.import_module(module), name)
