"""A test double for the part of pycuda.driver that kernelfarm uses, with an interpreter of PTX for a GPU.

It keeps the rules that pycuda's source and the driver API's documentation give: calls need a current context,
a launch reports its fault at a later call, the fault then sticks, and shared memory past 48 KiB must be asked
for. It cannot show that the real driver agrees, and its times count instructions.

CUDA_STAND_IN chooses the machine: a compute capability such as "90", "no-driver" or "no-gpu".
"""

import atexit
import enum
import os
import re
import threading
import weakref

import numpy as np

from .ptx import Fault, Memory, parse, run

if os.environ.get("CUDA_STAND_IN") == "no-driver":
    raise ImportError("libcuda.so.1: cannot open shared object file: No such file or directory")


class Error(Exception): ...


class LogicError(Error): ...


class MemoryError(Error): ...


class RuntimeError(Error): ...


class _State:
    def __init__(self):
        self.process, self.depth, self.fault, self.clock, self.memory = None, 0, "", 0, Memory(64 << 20)
        self.owner = None
        #: What was called, for tests to read.
        self.log = []


state = _State()
atexit.register(lambda: state.depth and os.abort())

device_attribute = enum.Enum(
    "device_attribute",
    "MULTIPROCESSOR_COUNT L2_CACHE_SIZE MAX_SHARED_MEMORY_PER_BLOCK_OPTIN MAX_THREADS_PER_BLOCK "
    "MAX_THREADS_PER_MULTIPROCESSOR",
)
function_attribute = enum.Enum("function_attribute", "MAX_DYNAMIC_SHARED_SIZE_BYTES")
_LIMITS = dict(zip(device_attribute, (2, 4096, 64 << 10, 1024, 1536), strict=True))


def _call(name):
    if state.process != os.getpid() or not state.depth:
        raise LogicError(f"{name} failed: invalid device context")
    if state.fault:
        raise LogicError(f"{name} failed: {state.fault}")
    state.log.append(name)


def init():
    if os.environ.get("CUDA_STAND_IN") == "no-gpu":
        raise RuntimeError("cuInit failed: no CUDA-capable device is detected")
    if state.process not in (None, os.getpid()):
        raise LogicError("cuInit failed: initialization error")
    state.process = os.getpid()


class Context:
    def push(self):
        state.depth += 1

    @staticmethod
    def pop():
        state.depth -= 1

    @staticmethod
    def synchronize():
        _call("cuCtxSynchronize")


class Device:
    def __init__(self, number):
        assert number == 0

    @staticmethod
    def count():
        return 1

    def retain_primary_context(self):
        state.owner = threading.current_thread()
        return Context()

    def compute_capability(self):
        return divmod(int(os.environ.get("CUDA_STAND_IN", "90")), 10)

    def get_attribute(self, attribute):
        return _LIMITS[attribute]


class DeviceAllocation:
    def __init__(self, address):
        self._address = address
        weakref.finalize(self, _free, address)

    def __int__(self):
        return self._address


def _free(address):
    """pycuda leaks it, unless the context is current or this thread is the one that made the context."""
    if state.depth or threading.current_thread() is state.owner:
        state.memory.free(address)


def mem_alloc(size):
    _call("cuMemAlloc")
    if not size:
        raise LogicError("cuMemAlloc failed: invalid argument")
    if (address := state.memory.allocate(size)) is None:
        raise MemoryError("cuMemAlloc failed: out of memory")
    return DeviceAllocation(address)


def _span(name, address, size):
    _call(name)
    if not state.memory.valid[address : address + size].all():
        raise LogicError(f"{name} failed: invalid argument")
    return state.memory.bytes[address : address + size]


def memset_d8(address, byte, size):
    _span("cuMemsetD8", address, size)[:] = byte


def memcpy_htod(address, source):
    _span("cuMemcpyHtoD", address, source.nbytes)[:] = np.frombuffer(source, np.uint8)


def memcpy_dtoh(destination, address):
    np.frombuffer(destination, np.uint8)[:] = _span("cuMemcpyDtoH", address, destination.nbytes)


def memcpy_dtod(destination, source, size):
    _span("cuMemcpyDtoD", destination, size)[:] = _span("cuMemcpyDtoD", source, size)


def module_from_buffer(image):
    _call("cuModuleLoadDataEx")
    if image.startswith(b"\x7fELF"):
        raise RuntimeError(
            "cuModuleLoadDataEx failed: no kernel image is available for execution on the device"
        )
    assert image.endswith(b"\0"), "the driver reads PTX up to a zero byte"
    text = image[:-1].decode()
    if int(re.search(r"\.target sm_(\d+)", text)[1]) > int(os.environ.get("CUDA_STAND_IN", "90")):
        raise LogicError("cuModuleLoadDataEx failed: a PTX JIT compilation failed")
    return Module(parse(text, state.memory))


class Module:
    def __init__(self, entries):
        self._entries = entries

    def get_function(self, name):
        _call("cuModuleGetFunction")
        if name not in self._entries:
            raise LogicError("cuModuleGetFunction failed: named symbol not found")
        return Function(self, self._entries[name])


class Function:
    def __init__(self, module, entry):
        self._module, self._entry, self._most_shared = weakref.ref(module), entry, 48 << 10

    def set_attribute(self, attribute, value):
        _call("cuFuncSetAttribute")
        assert attribute is function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._most_shared = value

    def prepare(self, formats):
        assert formats == "P" * len(self._entry.parameters)
        return self

    def prepared_async_call(self, grid, block, stream, *arguments, shared_size=0):
        _call("cuLaunchKernel")
        assert type(grid) is type(block) is tuple and stream is None and self._module()
        if shared_size > self._most_shared or self._entry.block not in (None, block):
            raise LogicError("cuLaunchKernel failed: invalid argument")
        state.log[-1] = self._entry.name
        try:
            steps = run(self._entry, grid, block, shared_size, arguments, state.memory, state.clock)
            state.clock += 1000 * steps
        except Fault as fault:
            state.fault = str(fault)


class Event:
    def record(self):
        _call("cuEventRecord")
        self._nanoseconds = state.clock
        return self

    def query(self):
        _call("cuEventQuery")
        return False

    def synchronize(self):
        _call("cuEventSynchronize")
        return self

    def time_since(self, start):
        return (self._nanoseconds - start._nanoseconds) / 1e6
