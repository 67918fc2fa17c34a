"""Every call of pycuda. Work goes to the default stream, so it runs in the order in which it was given."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from typing import Any

from ..errors import ArgumentError, BuildError, DeviceLostError, KernelError, TargetError
from .assembling import unpack
from .target import GpuTarget, newest_architecture

Dimensions = tuple[int, int, int]

# A function must opt in to use more dynamic shared memory than this.
_DEFAULT_SHARED_BYTES = 48 << 10


def import_pycuda() -> Any:
    """It starts neither a thread nor the driver, so a process may fork afterwards."""
    try:
        return importlib.import_module("pycuda.driver")
    except ImportError as error:
        if (error.name or "").partition(".")[0] == "pycuda" and isinstance(error, ModuleNotFoundError):
            raise TargetError(
                "running on a GPU needs pycuda: pip install 'kernelfarm[cuda]', which needs the CUDA "
                "toolkit and a C++ compiler. To run without a GPU, build with simulate=True."
            ) from None
        raise TargetError(
            f"pycuda cannot load the GPU's driver ({error}). Install NVIDIA's driver."
        ) from None


def open_gpu(number: int) -> Gpu:
    return _open_gpu(number, os.getpid())


@cache
def _open_gpu(number: int, process: int) -> Gpu:
    """A context is of no use after a fork, so each process has its own."""
    return Gpu(number)


class Gpu:
    """All calls but the constructor belong inside `with gpu.current()`."""

    def __init__(self, number: int) -> None:
        self._cuda = cuda = import_pycuda()
        try:
            cuda.init()
            if not 0 <= number < (count := cuda.Device.count()):
                raise TargetError(f"there is no GPU {number}: this machine has {count}, counted from 0.")
            self._device = device = cuda.Device(number)
        except cuda.Error as error:
            raise TargetError(
                f"cannot open GPU {number}: {error}. Install NVIDIA's driver, and check it with nvidia-smi."
            ) from None

        def attribute(name: str) -> int:
            return int(device.get_attribute(getattr(cuda.device_attribute, name)))

        major, minor = device.compute_capability()
        self.target = GpuTarget(
            cpu=newest_architecture(10 * major + minor),
            cores=attribute("MULTIPROCESSOR_COUNT"),
            l2_bytes=attribute("L2_CACHE_SIZE"),
            shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            threads_per_block=attribute("MAX_THREADS_PER_BLOCK"),
            threads_per_multiprocessor=attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
        )

    @cached_property
    def _context(self) -> Any:
        """The primary context, which PyTorch uses too. It takes memory, so it is made only when needed."""
        return self._device.retain_primary_context()

    @contextmanager
    def current(self) -> Iterator[None]:
        """pycuda aborts a process that exits with a context still pushed, so each use pushes and pops it.

        A kernel's fault is reported by whichever call comes next, and by all after it.
        """
        try:
            self._context.push()
        except self._cuda.Error as error:
            raise DeviceLostError(f"the GPU does not answer: {error}") from None
        try:
            yield
        except self._cuda.MemoryError:
            raise MemoryError("the GPU is out of memory") from None
        except self._cuda.Error as error:
            raise KernelError(f"the GPU reports: {error}") from None
        finally:
            # After a fault this may fail too, and must not hide the cause.
            with suppress(self._cuda.Error):
                self._cuda.Context.pop()

    def allocate(self, size: int) -> Any:
        """Aligned to 256 bytes, and freed when the result is dropped. `int()` of it is its address."""
        return self._cuda.mem_alloc(max(size, 1))

    def fill(self, address: int, byte: int, size: int) -> None:
        if size:
            self._cuda.memset_d8(address, byte, size)

    def upload(self, address: int, data: memoryview) -> None:
        if data.nbytes:
            self._cuda.memcpy_htod(address, data)

    def download(self, space: memoryview, address: int) -> None:
        if space.nbytes:
            self._cuda.memcpy_dtoh(space, address)

    def copy(self, destination: int, source: int, size: int) -> None:
        if size:
            self._cuda.memcpy_dtod(destination, source, size)

    def load(self, code: bytes) -> Any:
        """A cubin suits one GPU family and needs a driver as new as its ptxas. PTX is the fallback."""
        ptx, cubin = unpack(code)
        reason = ""
        for image in (cubin, ptx + b"\0") if cubin else (ptx + b"\0",):
            try:
                return self._cuda.module_from_buffer(image)
            except self._cuda.MemoryError:
                raise
            except self._cuda.Error as error:
                reason = str(error)
        raise BuildError(f"the GPU's driver cannot load the module: {reason}")

    def function(self, library: Any, symbol: str, parameters: int, shared_bytes: int) -> Any:
        """Its parameters are all 64 bits wide. It is valid while `library` lives."""
        if shared_bytes > self.target.shared_bytes:
            raise TargetError(
                f"the kernel needs {shared_bytes:,} bytes of shared memory, and this GPU gives a block "
                f"{self.target.shared_bytes:,}. Build it again for the device's own target."
            )
        try:
            function = library.get_function(symbol)
        except self._cuda.LogicError as error:
            raise ArgumentError(f"cannot find the function {symbol} in the module: {error}") from None
        if shared_bytes > _DEFAULT_SHARED_BYTES:
            function.set_attribute(self._cuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
        return function.prepare("P" * parameters)

    @staticmethod
    def launch(
        function: Any, grid: Dimensions, block: Dimensions, shared_bytes: int, arguments: Sequence[int]
    ) -> None:
        function.prepared_async_call(grid, block, None, *arguments, shared_size=shared_bytes)

    def mark(self) -> Any:
        """Record a CUDA event, which takes a timestamp once all earlier work is done."""
        return self._cuda.Event().record()

    @staticmethod
    def has_passed(mark: Any) -> bool:
        return bool(mark.query())

    @staticmethod
    def seconds_between(start: Any, end: Any) -> float:
        end.synchronize()
        return float(end.time_since(start)) / 1e3

    def wait(self) -> None:
        self._cuda.Context.synchronize()
