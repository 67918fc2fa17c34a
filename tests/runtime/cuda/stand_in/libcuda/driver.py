"""A test double for the part of libcuda that kernelfarm uses, with an interpreter of PTX for a GPU.

Its functions are called through C pointers, and keep the rules that cuda.h gives: calls need a current
context, a launch reports its fault at a later call, the fault then sticks, shared memory past 48 KiB must be
asked for, and a forked process can do nothing. Work on a stream is done as late as the rules allow, so a wait
that is missing gives a wrong answer. It cannot show that the real driver agrees, and its times count
instructions.

CUDA_STAND_IN chooses the machine: a compute capability such as "90", "no-driver" or "no-gpu".
CUDA_STAND_IN_GPUS is how many it has.
"""

import collections
import ctypes
import itertools
import os
import re
import struct
import sys
import threading
import traceback
import types
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_ulonglong, c_void_p

import numpy as np

from .ptx import Fault, Memory, parse, run

RESULTS = {
    "INVALID_VALUE": 1,
    "OUT_OF_MEMORY": 2,
    "NOT_INITIALIZED": 3,
    "NO_DEVICE": 100,
    "INVALID_IMAGE": 200,
    "INVALID_CONTEXT": 201,
    "NO_BINARY_FOR_GPU": 209,
    "INVALID_PTX": 218,
    "INVALID_HANDLE": 400,
    "NOT_FOUND": 500,
    "NOT_READY": 600,
    "ILLEGAL_ADDRESS": 700,
    "STREAM_CAPTURE_UNSUPPORTED": 900,
    "STREAM_CAPTURE_ISOLATION": 905,
    "UNKNOWN": 999,
}
_LIMITS = {1: 1024, 16: 2, 38: 4096, 39: 1536, 97: 64 << 10}
_FIRST_CONTEXT = 0x7F00_0000_0000
HANDLE, NEW, ADDRESS = c_void_p, POINTER(c_void_p), c_ulonglong


class Failure(Exception):
    def __init__(self, name, text=""):
        self.name, self.text = name, text or name.lower().replace("_", " ")


class Stream:
    def __init__(self):
        self.queue, self.done, self.captured = collections.deque(), 0, None

    def add(self, work):
        (self.queue if self.captured is None else self.captured).append(work)

    def finish(self, count=None):
        """Do the first `count` things that the stream was ever given, or all."""
        while self.queue and (count is None or self.done < count):
            self.done += 1
            try:
                self.queue.popleft()()
            except Fault as fault:
                state.fault = str(fault)
            if state.fault:
                raise Failure("ILLEGAL_ADDRESS", state.fault)


class _Contexts(threading.local):
    def __init__(self):
        self.stack = []


class _State:
    def __init__(self):
        self.process, self.fault, self.clock, self.memory = None, "", 0, Memory(64 << 20)
        self.contexts, self.lock, self.text = _Contexts(), threading.RLock(), b""
        self.default_stream, self.objects = Stream(), {}
        # Handles need all 64 bits, as the real ones do.
        self.handles = itertools.count(0x7E00_0000_0000, 16)
        #: What was called, for tests to read. A launch is there by its function's name.
        self.log = []
        #: How many bytes have gone to the GPU, and come from it.
        self.uploaded = self.downloaded = 0

    def keep(self, place, kind, **fields):
        place[0] = handle = next(self.handles)
        self.objects[handle] = kind, fields.get("value") or types.SimpleNamespace(**fields)

    def find(self, handle, kind):
        if kind == "stream" and handle in (None, 0, 1, 2):
            return self.default_stream
        if self.objects.get(handle, (None,))[0] != kind:
            raise Failure("INVALID_HANDLE")
        return self.objects[handle][1]

    def streams(self):
        return [
            self.default_stream,
            *(each for kind, each in list(self.objects.values()) if kind == "stream"),
        ]


state = _State()
_FUNCTIONS = {}


def load():
    if os.environ.get("CUDA_STAND_IN") == "no-driver":
        raise OSError("libcuda.so.1: cannot open shared object file: No such file or directory")
    return types.SimpleNamespace(**_FUNCTIONS)


def _exported(*parameters, needs="context", logged=True):
    def export(function):
        def call(*arguments):
            try:
                if needs and state.process != os.getpid():
                    raise Failure("NOT_INITIALIZED", "initialization error")
                if needs == "context" and not state.contexts.stack:
                    raise Failure("INVALID_CONTEXT")
                if needs == "context" and state.fault:
                    raise Failure("ILLEGAL_ADDRESS", state.fault)
                with state.lock:
                    if needs == "context" and logged:
                        state.log.append(function.__name__.removesuffix("_v2"))
                    function(*arguments)
            except Failure as failure:
                state.text = failure.text.encode()
                return RESULTS[failure.name]
            except BaseException:  # It cannot pass through C.
                state.text = traceback.format_exc().encode()
                return RESULTS["UNKNOWN"]
            return 0

        _FUNCTIONS[function.__name__] = ctypes.CFUNCTYPE(c_int, *parameters)(call)
        return function

    return export


def _capability():
    return int(os.environ.get("CUDA_STAND_IN", "90"))


_NAMES = {number: f"CUDA_ERROR_{name}".encode() for name, number in RESULTS.items()}


@_exported(c_int, POINTER(c_char_p), needs=None)
def cuGetErrorName(result, text):
    text[0] = _NAMES[result]


@_exported(c_int, POINTER(c_char_p), needs=None)
def cuGetErrorString(result, text):
    text[0] = state.text


@_exported(c_uint, needs=None)
def cuInit(flags):
    if os.environ.get("CUDA_STAND_IN") == "no-gpu":
        raise Failure("NO_DEVICE", "no CUDA-capable device is detected")
    if state.process not in (None, os.getpid()):
        raise Failure("NOT_INITIALIZED", "initialization error")
    state.process = os.getpid()


@_exported(POINTER(c_int), needs="driver")
def cuDeviceGetCount(count):
    count[0] = int(os.environ.get("CUDA_STAND_IN_GPUS", "1"))


@_exported(POINTER(c_int), c_int, needs="driver")
def cuDeviceGet(device, number):
    device[0] = number


@_exported(POINTER(c_int), c_int, c_int, needs="driver")
def cuDeviceGetAttribute(value, attribute, device):
    value[0] = (_LIMITS | {75: _capability() // 10, 76: _capability() % 10})[attribute]


@_exported(NEW, c_int, needs="driver")
def cuDevicePrimaryCtxRetain(context, device):
    context[0] = _FIRST_CONTEXT + device


@_exported(HANDLE, needs="driver")
def cuCtxPushCurrent_v2(context):
    assert context >= _FIRST_CONTEXT
    state.contexts.stack.append(context)


@_exported(NEW, needs="driver")
def cuCtxPopCurrent_v2(context):
    context[0] = state.contexts.stack.pop()


@_exported(logged=False)
def cuCtxSynchronize():
    for stream in state.streams():
        _synchronize(stream)


def _synchronize(stream):
    if stream.captured is not None:
        stream.captured.append(None)  # The capture is spoiled.
        raise Failure("STREAM_CAPTURE_UNSUPPORTED")
    stream.finish()


@_exported(POINTER(ADDRESS), c_size_t)
def cuMemAlloc_v2(address, size):
    if not size:
        raise Failure("INVALID_VALUE")
    if (start := state.memory.allocate(size)) is None:
        raise Failure("OUT_OF_MEMORY")
    address[0] = start


@_exported(ADDRESS, logged=False)
def cuMemFree_v2(address):
    state.memory.free(address)


def _span(address, size):
    if address + size > len(state.memory.valid) or not state.memory.valid[address : address + size].all():
        raise Failure("INVALID_VALUE")
    return state.memory.bytes[address : address + size]


def _on_host(address, size):
    return np.frombuffer((c_ubyte * size).from_address(address), np.uint8)


def _queue_copy(stream, destination, source):
    state.find(stream, "stream").add(lambda: np.copyto(destination, source))


@_exported(ADDRESS, c_ubyte, c_size_t, HANDLE)
def cuMemsetD8Async(address, byte, size, stream):
    _queue_copy(stream, _span(address, size), np.uint8(byte))


@_exported(ADDRESS, c_void_p, c_size_t, HANDLE)
def cuMemcpyHtoDAsync_v2(address, source, size, stream):
    state.uploaded += size
    _queue_copy(stream, _span(address, size), _on_host(source, size))


@_exported(c_void_p, ADDRESS, c_size_t, HANDLE)
def cuMemcpyDtoHAsync_v2(destination, address, size, stream):
    state.downloaded += size
    _queue_copy(stream, _on_host(destination, size), _span(address, size))


@_exported(ADDRESS, ADDRESS, c_size_t, HANDLE)
def cuMemcpyDtoDAsync_v2(destination, source, size, stream):
    _queue_copy(stream, _span(destination, size), _span(source, size))


def _ptx_beside(image):
    """The double cannot run machine code. It checks a cubin, and runs the PTX of the caller that has both."""
    header = ctypes.string_at(image, 64)
    machine, flags = struct.unpack_from("<H", header, 18)[0], struct.unpack_from("<I", header, 48)[0]
    if machine != 190:
        raise Failure("INVALID_IMAGE", "device kernel image is invalid")
    built = flags >> (8 if header[8] >= 8 else 0) & 0xFF
    if built // 10 != _capability() // 10 or built > _capability():
        raise Failure("NO_BINARY_FOR_GPU", "no kernel image is available for execution on the device")
    frames = (frame.f_locals for frame, _ in traceback.walk_stack(sys._getframe()))
    ptx, cubin = next((each["ptx"], each["cubin"]) for each in frames if "cubin" in each)
    assert ctypes.string_at(image, len(cubin)) == cubin
    assert all(name + b"\0" in cubin for name in re.findall(rb"\.entry ([\w$]+)", ptx))
    return ptx


@_exported(NEW, c_void_p, c_uint, POINTER(c_int), POINTER(c_void_p))
def cuModuleLoadDataEx(module, image, count, options, values):
    is_cubin = ctypes.string_at(image, 4) == b"\x7fELF"
    text = (_ptx_beside(image) if is_cubin else ctypes.string_at(image)).decode()
    if int(re.search(r"\.target sm_(\d+)", text)[1]) > _capability():
        given = {options[each]: values[each] for each in range(count)}
        log = b"ptxas fatal: the target is newer than the device"[: given[6] - 1] + b"\0"
        ctypes.memmove(given[5], log, len(log))
        raise Failure("INVALID_PTX", "a PTX JIT compilation failed")
    state.log.append("cubin" if is_cubin else "ptx")
    state.keep(module, "module", entries=parse(text, state.memory), context=state.contexts.stack[-1])


@_exported(HANDLE, logged=False)
def cuModuleUnload(module):
    state.find(module, "module")
    del state.objects[module]


@_exported(NEW, HANDLE, c_char_p)
def cuModuleGetFunction(function, module, name):
    if (entry := state.find(module, "module").entries.get(name.decode())) is None:
        raise Failure("NOT_FOUND", "named symbol not found")
    state.keep(function, "function", module=module, entry=entry, most_shared=48 << 10)


@_exported(HANDLE, c_int, c_int)
def cuFuncSetAttribute(function, attribute, value):
    assert attribute == 8
    state.find(function, "function").most_shared = value


@_exported(HANDLE, *[c_uint] * 7, HANDLE, POINTER(POINTER(c_ulonglong)), c_void_p, logged=False)
def cuLaunchKernel(handle, *rest):
    grid, block, (shared_bytes, stream, pointers, extra) = rest[:3], rest[3:6], rest[6:]
    function = state.find(handle, "function")
    entry = function.entry
    if state.find(function.module, "module").context != state.contexts.stack[-1]:
        raise Failure("INVALID_HANDLE")
    if shared_bytes > function.most_shared or entry.block not in (None, block) or 0 in grid or extra:
        raise Failure("INVALID_VALUE", "invalid argument")
    arguments = [pointers[each][0] for each in range(len(entry.parameters))]

    def launch():
        if function.module not in state.objects:
            raise Fault("the function's module has been unloaded")
        steps = run(entry, grid, block, shared_bytes, arguments, state.memory, state.clock)
        state.clock += 1000 * steps

    state.log.append(entry.name)
    state.find(stream, "stream").add(launch)


@_exported(NEW, c_uint, logged=False)
def cuEventCreate(event, flags):
    state.keep(event, "event", timed=not flags & 2, stream=None)


@_exported(HANDLE, logged=False)
def cuEventDestroy_v2(event):
    state.find(event, "event")
    del state.objects[event]


@_exported(HANDLE, HANDLE)
def cuEventRecord(event, stream):
    event, stream = state.find(event, "event"), state.find(stream, "stream")
    if stream.captured is not None:
        raise Failure("STREAM_CAPTURE_UNSUPPORTED", "the double captures no events")
    stream.add(lambda: setattr(event, "nanoseconds", state.clock))
    event.stream, event.count = stream, stream.done + len(stream.queue)


@_exported(HANDLE)
def cuEventQuery(event):
    event = state.find(event, "event")
    if event.stream and event.stream.done < event.count:
        raise Failure("NOT_READY")


@_exported(HANDLE)
def cuEventSynchronize(event):
    event = state.find(event, "event")
    event.stream.finish(event.count)


@_exported(POINTER(c_float), HANDLE, HANDLE, logged=False)
def cuEventElapsedTime(milliseconds, *events):
    start, end = (state.find(each, "event") for each in events)
    if not (start.timed and end.timed):
        raise Failure("INVALID_HANDLE")
    for each in events:
        cuEventQuery(each)
    milliseconds[0] = (end.nanoseconds - start.nanoseconds) / 1e6


@_exported(NEW, c_uint)
def cuStreamCreate(stream, flags):
    assert flags == 1, "the double has no streams that are ordered with the default one"
    state.keep(stream, "stream", value=Stream())


@_exported(HANDLE, logged=False)
def cuStreamDestroy_v2(stream):
    state.find(stream, "stream").finish()
    del state.objects[stream]


@_exported(HANDLE)
def cuStreamSynchronize(stream):
    _synchronize(state.find(stream, "stream"))


@_exported(HANDLE, HANDLE, c_uint)
def cuStreamWaitEvent(stream, event, flags):
    stream, event = state.find(stream, "stream"), state.find(event, "event")
    if stream.captured is not None:
        raise Failure("STREAM_CAPTURE_ISOLATION")
    if other := event.stream:
        stream.add(lambda count=event.count: other.finish(count))


@_exported(HANDLE, c_int)
def cuStreamBeginCapture_v2(stream, mode):
    if (stream := state.find(stream, "stream")) is state.default_stream:
        raise Failure("STREAM_CAPTURE_UNSUPPORTED")
    stream.captured = []


@_exported(HANDLE, NEW)
def cuStreamEndCapture(stream, graph):
    stream = state.find(stream, "stream")
    work, stream.captured = stream.captured, None
    if None in work:
        raise Failure("STREAM_CAPTURE_UNSUPPORTED", "operation failed due to a previous error during capture")
    state.keep(graph, "graph", work=work)


@_exported(HANDLE, POINTER(c_int), logged=False)
def cuStreamIsCapturing(stream, status):
    status[0] = state.find(stream, "stream").captured is not None


@_exported(NEW, HANDLE, c_ulonglong)
def cuGraphInstantiateWithFlags(ready, graph, flags):
    state.keep(ready, "ready graph", work=state.find(graph, "graph").work)


@_exported(HANDLE, HANDLE)
def cuGraphLaunch(ready, stream):
    if (stream := state.find(stream, "stream")).captured is not None:
        raise Failure("STREAM_CAPTURE_UNSUPPORTED")
    stream.queue.extend(state.find(ready, "ready graph").work)


@_exported(HANDLE, logged=False)
def cuGraphDestroy(graph):
    state.find(graph, "graph")
    del state.objects[graph]


@_exported(HANDLE, logged=False)
def cuGraphExecDestroy(ready):
    state.find(ready, "ready graph")
    del state.objects[ready]
