"""A GPU, through NVIDIA's driver: its memory, code, streams, events and graphs."""

from __future__ import annotations

import ctypes
import os
import re
import threading
import warnings
import weakref
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import c_float, c_int, c_ulonglong, c_void_p
from functools import cache, cached_property

import numpy as np

from ..errors import ArgumentError, BuildError, DeviceLostError, TargetError
from ..targets.host import host_target
from .assembling import unpack
from .library import Attribute, Constant, DriverError, Result, load_library
from .target import GpuTarget, newest_architecture, spelled_as_host

Dimensions = tuple[int, int, int]

# A function must opt in to use more dynamic shared memory than this.
_DEFAULT_SHARED_BYTES = 48 << 10
_LOG_BYTES = 4096
# What the driver says of code that it cannot load. Any other failure is not the code's.
_REFUSALS = frozenset(each for each in Result if Result.INVALID_IMAGE <= each < Result.NOT_FOUND)
_FORKED = (
    "CUDA does not work in a process that was forked from one that had already used it. Start the process "
    "with multiprocessing's 'spawn' or 'forkserver' method, or fork before the GPU is first used."
)


class Resource:
    """Something of the driver's that is released when this is dropped. `int()` is its address or handle."""

    __slots__ = ("__weakref__", "_value")

    def __init__(self, value: int) -> None:
        self._value = value

    def __int__(self) -> int:
        return self._value


class _Queue(threading.local):
    """Where this thread's work goes."""

    stream = 0


def open_gpu(number: int) -> Gpu:
    gpu = _open_gpu(number)
    gpu.check_process()
    return gpu


@cache
def _open_gpu(number: int) -> Gpu:
    return Gpu(number)


class Gpu:
    """All work belongs inside `with gpu.current(stream)`. It runs in the order in which it was given."""

    def __init__(self, number: int) -> None:
        self.number, self._process, self._queue = number, os.getpid(), _Queue()
        self._cuda = cuda = load_library()
        # What waits to be released, and the lock of whoever is releasing or capturing.
        self._dropped: list[tuple[Callable[..., None], int]] = []
        self._releasing = threading.Lock()
        count, self._device = c_int(), c_int()
        try:
            cuda.cuInit(0)
            cuda.cuDeviceGetCount(count)
            if not 0 <= number < count.value:
                raise TargetError(
                    f"there is no GPU {number}: this machine has {count.value}, counted from 0."
                )
            cuda.cuDeviceGet(self._device, number)
        except DriverError as error:
            advice = (
                "Check with nvidia-smi that there is one, and that CUDA_VISIBLE_DEVICES does not hide it."
            )
            advice = _FORKED if error.result == Result.NOT_INITIALIZED else advice
            raise TargetError(f"cannot open GPU {number}; {error}. {advice}") from None
        major = self._attribute(Attribute.COMPUTE_CAPABILITY_MAJOR)
        self._capability = 10 * major + self._attribute(Attribute.COMPUTE_CAPABILITY_MINOR)
        self.target = GpuTarget(
            cpu=newest_architecture(self._capability),
            cores=self._attribute(Attribute.MULTIPROCESSOR_COUNT),
            l2_bytes=self._attribute(Attribute.L2_CACHE_SIZE),
            shared_bytes=self._attribute(Attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
            threads_per_block=self._attribute(Attribute.MAX_THREADS_PER_BLOCK),
            threads_per_multiprocessor=self._attribute(Attribute.MAX_THREADS_PER_MULTIPROCESSOR),
            host=spelled_as_host(host_target()),
        )

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise TargetError(f"cannot use GPU {self.number}. {_FORKED}")

    @contextmanager
    def current(self, stream: int = 0) -> Iterator[None]:
        """Send this thread's work to a CUstream of the GPU's primary context. 0 is the default stream."""
        self.check_process()
        try:
            self._cuda.cuCtxPushCurrent_v2(self._context)
        except DriverError as error:
            raise DeviceLostError(f"GPU {self.number} does not answer; {error}") from None
        outer, self._queue.stream = self._queue.stream, stream
        try:
            yield
        finally:
            self._queue.stream = outer
            # After a fault this may fail too, and must not hide the cause.
            with suppress(DriverError):
                self._cuda.cuCtxPopCurrent_v2(c_void_p())

    def allocate(self, size: int) -> Resource:
        """Memory that is aligned to 256 bytes."""
        self._cuda.cuMemAlloc_v2(address := c_ulonglong(), max(size, 1))
        return self._own(address.value, self._cuda.cuMemFree_v2)

    def fill(self, address: int, byte: int, size: int) -> None:
        if size:
            self._cuda.cuMemsetD8Async(address, byte, size, self._queue.stream)

    def upload(self, address: int, data: memoryview) -> None:
        """This waits, since the GPU reads page-locked memory only when the copy's turn comes."""
        if data.nbytes:
            self._cuda.cuMemcpyHtoDAsync_v2(address, _host_address(data), data.nbytes, self._queue.stream)
            self.wait()

    def download(self, space: memoryview, address: int) -> None:
        if space.nbytes:
            self._cuda.cuMemcpyDtoHAsync_v2(_host_address(space), address, space.nbytes, self._queue.stream)
            self.wait()

    def copy(self, destination: int, source: int, size: int) -> None:
        if size:
            self._cuda.cuMemcpyDtoDAsync_v2(destination, source, size, self._queue.stream)

    def load(self, code: bytes) -> Resource:
        """The cubin if it is for this GPU, else the PTX. A cubin that is refused is reported."""
        ptx, cubin = unpack(code)
        if cubin and self._suits_cubin_of(ptx):
            try:
                return self._load(cubin)
            except BuildError as error:
                warnings.warn(
                    f"{error} It compiles the module's PTX instead, which takes longer and may give other "
                    "machine code. Update the driver, or build with a ptxas that is no newer than it.",
                    RuntimeWarning,
                    stacklevel=1,
                )
        return self._load(ptx)

    def function(self, library: Resource, symbol: str, parameters: int, shared_bytes: int) -> Function:
        """Its parameters are all 64 bits wide."""
        if shared_bytes > self.target.shared_bytes:
            raise TargetError(
                f"the kernel needs {shared_bytes:,} bytes of shared memory, and this GPU gives a block "
                f"{self.target.shared_bytes:,}. Build it again for the device's own target."
            )
        try:
            self._cuda.cuModuleGetFunction(handle := c_void_p(), int(library), symbol.encode())
        except DriverError as error:
            if error.result != Result.NOT_FOUND:
                raise
            raise ArgumentError(f"cannot find the function {symbol} in the module; {error}") from None
        if shared_bytes > _DEFAULT_SHARED_BYTES:
            attribute = Constant.FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._cuda.cuFuncSetAttribute(handle, attribute, shared_bytes)
        return Function(handle, parameters, library)

    def launch(
        self,
        function: Function,
        grid: Dimensions,
        block: Dimensions,
        shared_bytes: int,
        arguments: Sequence[int],
    ) -> None:
        # The driver reads as many as the function has, whatever it is given.
        assert len(arguments) == function.parameters
        values = array("q", arguments)
        start, count = values.buffer_info()
        pointers = array("Q", range(start, start + 8 * count, 8))
        self._cuda.cuLaunchKernel(
            function.handle, *grid, *block, shared_bytes, self._queue.stream, pointers.buffer_info()[0], None
        )

    def new_event(self, *, timed: bool) -> Resource:
        self._cuda.cuEventCreate(event := c_void_p(), 0 if timed else Constant.EVENT_DISABLE_TIMING)
        return self._own(event.value, self._cuda.cuEventDestroy_v2, waits=False)

    def mark(self, event: Resource | None = None) -> Resource:
        """Record a CUDA event, which passes once all earlier work is done. A new one takes a timestamp."""
        event = event or self.new_event(timed=True)
        self._cuda.cuEventRecord(int(event), self._queue.stream)
        return event

    def has_passed(self, mark: Resource) -> bool:
        try:
            self._cuda.cuEventQuery(int(mark))
        except DriverError as error:
            if error.result != Result.NOT_READY:
                raise
            return False
        return True

    def seconds_between(self, start: Resource, end: Resource) -> float:
        self._cuda.cuEventSynchronize(int(end))
        self._cuda.cuEventElapsedTime(milliseconds := c_float(), int(start), int(end))
        return milliseconds.value / 1e3

    def wait_for(self, mark: Resource) -> None:
        """Hold later work until a mark of another stream has passed. The host does not wait."""
        self._cuda.cuStreamWaitEvent(self._queue.stream, int(mark), 0)

    def wait(self) -> None:
        self._cuda.cuStreamSynchronize(self._queue.stream)

    def new_stream(self) -> Resource:
        """A stream that is in no order with the default one."""
        self._cuda.cuStreamCreate(stream := c_void_p(), Constant.STREAM_NON_BLOCKING)
        return self._own(stream.value, self._cuda.cuStreamDestroy_v2, waits=False)

    def capture(self, work: Callable[[], None]) -> Resource:
        """A graph of the launches, fills and copies that `work` asks for, none of which run now.

        It holds their addresses, and does not keep their memory or their code alive.
        """
        cuda, graph, ready = self._cuda, c_void_p(), c_void_p()
        stream = self.new_stream()  # The default stream cannot be captured.
        try:
            with self._releasing, self.current(int(stream)):
                cuda.cuStreamBeginCapture_v2(int(stream), Constant.STREAM_CAPTURE_MODE_RELAXED)
                try:
                    work()
                except BaseException:
                    with suppress(DriverError):
                        cuda.cuStreamEndCapture(int(stream), graph)
                    raise
                cuda.cuStreamEndCapture(int(stream), graph)
            cuda.cuGraphInstantiateWithFlags(ready, graph, 0)
        finally:
            if graph:
                with suppress(DriverError):
                    cuda.cuGraphDestroy(graph)
            self._release_dropped()
        return self._own(ready.value, cuda.cuGraphExecDestroy, waits=False)

    def replay(self, graph: Resource) -> None:
        self._cuda.cuGraphLaunch(int(graph), self._queue.stream)

    def is_capturing(self) -> bool:
        """Whether work is going into a graph, such as that of a caller inside `torch.cuda.graph`."""
        if self._queue.stream in (0, Constant.STREAM_LEGACY):
            return False
        self._cuda.cuStreamIsCapturing(self._queue.stream, status := c_int())
        return bool(status.value)

    @cached_property
    def _context(self) -> c_void_p:
        """The primary context, which PyTorch uses too. It takes memory, so it is made only when needed."""
        self._cuda.cuDevicePrimaryCtxRetain(context := c_void_p(), self._device)
        return context

    def _attribute(self, attribute: Attribute) -> int:
        self._cuda.cuDeviceGetAttribute(value := c_int(), attribute, self._device)
        return value.value

    def _suits_cubin_of(self, ptx: bytes) -> bool:
        """A cubin runs on GPUs of its own major version, from its minor version on."""
        named = re.search(rb"^\.target sm_(\d+)", ptx, re.MULTILINE)
        built = int(named[1]) if named else self._capability
        return built // 10 == self._capability // 10 and built <= self._capability

    def _load(self, image: bytes) -> Resource:
        """The driver reads PTX up to a zero byte, which Python keeps after any bytes."""
        log, library = ctypes.create_string_buffer(_LOG_BYTES), c_void_p()
        options = (c_int * 2)(Constant.JIT_ERROR_LOG_BUFFER, Constant.JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
        values = (c_void_p * 2)(ctypes.addressof(log), _LOG_BYTES)
        try:
            self._cuda.cuModuleLoadDataEx(library, image, len(options), options, values)
        except DriverError as error:
            if error.result not in _REFUSALS:
                raise
            form = "cubin" if image.startswith(b"\x7fELF") else "PTX"
            reason = f"{error}. {log.value.decode(errors='replace')}".strip()
            raise BuildError(f"the GPU's driver refused the module's {form}; {reason}") from None
        return self._own(library.value, self._cuda.cuModuleUnload)

    def _own(self, value: int | None, release: Callable[..., None], *, waits: bool = True) -> Resource:
        """With `waits`, it is released only after all queued work, which may be using it."""
        assert value
        resource = Resource(value)
        # At exit the driver may be gone already, and the system frees everything.
        weakref.finalize(resource, self._drop, release, value, waits).atexit = False
        return resource

    def _drop(self, release: Callable[..., None], value: int, waits: bool) -> None:
        if os.getpid() != self._process:
            return
        if waits:
            self._dropped.append((release, value))
            self._release_dropped()
        else:
            with suppress(DriverError, DeviceLostError), self.current():
                release(value)

    def _release_dropped(self) -> None:
        """Garbage is collected at any time, but waiting for the GPU would spoil a capture."""
        while self._dropped and self._releasing.acquire(blocking=False):
            dropped, self._dropped = self._dropped, []
            try:
                with suppress(DriverError, DeviceLostError), self.current():
                    self._cuda.cuCtxSynchronize()
                    for release, value in dropped:
                        release(value)
            finally:
                self._releasing.release()


class Function:
    """A kernel's entry point, which keeps its library loaded."""

    def __init__(self, handle: c_void_p, parameters: int, library: Resource) -> None:
        self.handle, self.parameters, self._library = handle, parameters, library


class Turns:
    """Orders the calls that share some memory on a GPU, whichever threads and streams they come from."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._lock = gpu, threading.RLock()
        # The latest turn's stream, and the event at its end.
        self._stream = 0
        self._end: Resource | None = None

    @contextmanager
    def take(self, stream: int = 0) -> Iterator[None]:
        """As `gpu.current(stream)`, after the work of all earlier turns."""
        gpu = self._gpu
        with gpu.current(stream), self._lock:
            # A graph may not depend on an event outside it. Whoever replays it orders it.
            if gpu.is_capturing():
                yield
                return
            if self._end is None:
                self._end = gpu.new_event(timed=False)
            elif stream != self._stream or stream == Constant.STREAM_PER_THREAD:
                gpu.wait_for(self._end)
            try:
                yield
            finally:
                self._stream = stream
                with suppress(DriverError):  # After a fault, which must not be hidden.
                    gpu.mark(self._end)


def _host_address(data: memoryview) -> int:
    return np.frombuffer(data, np.uint8).ctypes.data
