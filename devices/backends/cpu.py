"""The backend that runs kernels in the worker itself."""

from collections.abc import Sequence
from typing import cast

from ...runtime.cpu import running as cpu
from ...runtime.cpu.streaming import StreamedCalls
from ...runtime.module.arguments import Array
from ...runtime.module.module import Module
from ...runtime.targets.host import host_target
from ...runtime.targets.target import Target
from .backend import BoundKernel, DeviceBuffer
from .pages import Pages

# Several rows of any likely tensor. Guards take address space, but no memory.
_GUARD_BYTES = 1 << 20


def _arrays(buffers: Sequence[DeviceBuffer]) -> list[Array]:
    return [cast(Pages, buffer).array for buffer in buffers]


class CpuBackend:
    @staticmethod
    def preload() -> None:
        cpu.preload()

    @property
    def target(self) -> Target:
        return host_target()

    def allocate(self, size: int) -> DeviceBuffer:
        return Pages(size, _GUARD_BYTES)

    def launch(
        self, module: Module, inputs: Sequence[DeviceBuffer], outputs: Sequence[DeviceBuffer], threads: int
    ) -> BoundKernel:
        return cpu.CpuInvocation(module, _arrays(inputs), _arrays(outputs), threads=threads)

    def launch_unchecked(
        self, module: Module, inputs: Sequence[DeviceBuffer], outputs: Sequence[DeviceBuffer], threads: int
    ) -> BoundKernel:
        if not module.kernels[0].size_values:
            return self.launch(module, inputs, outputs, threads)
        return cpu.CpuInvocation(module, _arrays(inputs), _arrays(outputs), threads=threads, poisoned=False)

    def streamed(self, kernel: BoundKernel, streamed_bytes: int) -> BoundKernel:
        return StreamedCalls(cast(cpu.CpuInvocation, kernel), streamed_bytes)
