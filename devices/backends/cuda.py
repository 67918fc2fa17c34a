"""The backend that runs kernels on an NVIDIA GPU.

A fault leaves a process unable to use the GPU, so it costs a worker. The next worker opens the GPU afresh.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import numpy as np

from ...rpc.compare import Tolerance
from ...runtime.cuda.driver import Gpu, open_gpu
from ...runtime.cuda.library import load_library
from ...runtime.cuda.running import invocation_of
from ...runtime.cuda.target import GpuTarget
from ...runtime.cuda.timing import load_pause
from ...runtime.errors import KernelError
from ...runtime.module.arguments import Array
from ...runtime.module.module import Module
from .backend import BoundKernel, Crash, DeviceBuffer, OutputCheck
from .cuda_checks import ResidentCase

# A GPU has no guard pages, so a stray write is seen only within these margins. They keep a buffer aligned.
_MARGIN_BYTES = 16 << 10


@contextmanager
def _using(gpu: Gpu) -> Iterator[None]:
    try:
        with gpu.current():
            yield
    except KernelError as error:
        raise Crash(None, str(error)) from None


class GpuBuffer:
    margin_sizes = _MARGIN_BYTES, _MARGIN_BYTES

    def __init__(self, gpu: Gpu, size: int) -> None:
        self.size, self._gpu = size, gpu
        self._original: Any = None
        self._copy: memoryview | None = None
        with _using(gpu):
            self._memory = gpu.allocate(size + 2 * _MARGIN_BYTES)
            self.address = int(self._memory) + _MARGIN_BYTES
            gpu.fill(self.address, 0, size)

    def write(self, offset: int, data: memoryview) -> None:
        with _using(self._gpu):
            self._gpu.upload(self.address + offset, data)

    def read(self) -> memoryview:
        if self._copy is None:
            self._copy = np.empty(self.size, np.uint8).data
        with _using(self._gpu):
            self._gpu.download(self._copy, self.address)
        return self._copy

    def write_margins(self, before: bytes, after: bytes) -> None:
        self.write(-len(before), memoryview(before))
        self.write(self.size, memoryview(after))

    def read_margins(self) -> tuple[bytes, bytes]:
        before, after = bytearray(_MARGIN_BYTES), bytearray(_MARGIN_BYTES)
        with _using(self._gpu):
            self._gpu.download(memoryview(before), self.address - _MARGIN_BYTES)
            self._gpu.download(memoryview(after), self.address + self.size)
        return bytes(before), bytes(after)

    def protect(self) -> None:
        """The GPU cannot be kept from writing, so a second copy undoes whatever a kernel wrote."""
        with _using(self._gpu):
            self._original = self._gpu.allocate(self.size)
            self._gpu.copy(int(self._original), self.address, self.size)

    def restore(self) -> None:
        if self._original is not None:
            self._gpu.copy(self.address, int(self._original), self.size)


class GpuOutputCheck:
    def __init__(self, gpu: Gpu, buffer: GpuBuffer, case: ResidentCase) -> None:
        self._gpu, self._buffer, self._case = gpu, buffer, case

    def poison(self) -> None:
        with _using(self._gpu):
            self._case.poison(self._buffer.address)

    def passes(self) -> bool:
        with _using(self._gpu):
            return self._case.matches(self._buffer.address)


class GpuBoundKernel:
    def __init__(self, gpu: Gpu, module: Module, buffers: Sequence[GpuBuffer], threads: int) -> None:
        self._gpu, self._buffers, self._threads = gpu, buffers, threads
        with _using(gpu):
            for buffer in buffers:
                buffer.restore()
            addresses = [buffer.address for buffer in buffers]
            self._invocation = invocation_of(gpu, module._contents(), addresses)
            self._invocation.prepare()
            load_pause(gpu)  # Later, it would count against the kernel's time limit.
            gpu.wait()

    def time(self, calls: int, flush: bool = False) -> float:
        with _using(self._gpu):
            return self._invocation.time(calls, flush, self._threads)


class CudaBackend:
    def __init__(self, number: str) -> None:
        self._gpu = open_gpu(int(number))

    @staticmethod
    def preload() -> None:
        load_library()

    @property
    def target(self) -> GpuTarget:
        return self._gpu.target

    def allocate(self, size: int) -> DeviceBuffer:
        return GpuBuffer(self._gpu, size)

    def output_check(
        self, buffer: GpuBuffer, start: Array, expected: Array, tolerance: Tolerance
    ) -> OutputCheck:
        with _using(self._gpu):
            return GpuOutputCheck(self._gpu, buffer, ResidentCase(self._gpu, start, expected, tolerance))

    def launch(
        self, module: Module, inputs: Sequence[DeviceBuffer], outputs: Sequence[DeviceBuffer], threads: int
    ) -> BoundKernel:
        return GpuBoundKernel(self._gpu, module, cast(list[GpuBuffer], [*inputs, *outputs]), threads)
