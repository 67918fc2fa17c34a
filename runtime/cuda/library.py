"""NVIDIA's driver as a C library: the functions and constants of cuda.h that kernelfarm uses.

The names are the library's own symbols. A test holds every signature and number here to the header.
"""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_ulonglong, c_void_p
from enum import IntEnum
from functools import cache
from typing import Any

from ..errors import KernelError, TargetError

FILE_NAME = "libcuda.so.1"

# A context, module, function, stream, event or graph is a pointer to something opaque.
_HANDLE, _NEW_HANDLE, _ADDRESS = c_void_p, POINTER(c_void_p), c_ulonglong

#: The parameters of each function. They all return a CUresult.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuInit": (c_uint,),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_NEW_HANDLE, c_int),
    "cuCtxPushCurrent_v2": (_HANDLE,),
    "cuCtxPopCurrent_v2": (_NEW_HANDLE,),
    "cuCtxSynchronize": (),
    "cuMemAlloc_v2": (POINTER(_ADDRESS), c_size_t),
    "cuMemFree_v2": (_ADDRESS,),
    "cuMemsetD8Async": (_ADDRESS, c_ubyte, c_size_t, _HANDLE),
    "cuMemcpyHtoDAsync_v2": (_ADDRESS, c_void_p, c_size_t, _HANDLE),
    "cuMemcpyDtoHAsync_v2": (c_void_p, _ADDRESS, c_size_t, _HANDLE),
    "cuMemcpyDtoDAsync_v2": (_ADDRESS, _ADDRESS, c_size_t, _HANDLE),
    "cuModuleLoadDataEx": (_NEW_HANDLE, c_void_p, c_uint, POINTER(c_int), POINTER(c_void_p)),
    "cuModuleUnload": (_HANDLE,),
    "cuModuleGetFunction": (_NEW_HANDLE, _HANDLE, c_char_p),
    "cuFuncSetAttribute": (_HANDLE, c_int, c_int),
    "cuLaunchKernel": (_HANDLE, *[c_uint] * 7, _HANDLE, c_void_p, c_void_p),
    "cuEventCreate": (_NEW_HANDLE, c_uint),
    "cuEventDestroy_v2": (_HANDLE,),
    "cuEventRecord": (_HANDLE, _HANDLE),
    "cuEventQuery": (_HANDLE,),
    "cuEventSynchronize": (_HANDLE,),
    "cuEventElapsedTime": (POINTER(c_float), _HANDLE, _HANDLE),
    "cuStreamCreate": (_NEW_HANDLE, c_uint),
    "cuStreamDestroy_v2": (_HANDLE,),
    "cuStreamSynchronize": (_HANDLE,),
    "cuStreamWaitEvent": (_HANDLE, _HANDLE, c_uint),
    "cuStreamBeginCapture_v2": (_HANDLE, c_int),
    "cuStreamEndCapture": (_HANDLE, _NEW_HANDLE),
    "cuStreamIsCapturing": (_HANDLE, POINTER(c_int)),
    "cuGraphInstantiateWithFlags": (_NEW_HANDLE, _HANDLE, c_ulonglong),
    "cuGraphLaunch": (_HANDLE, _HANDLE),
    "cuGraphDestroy": (_HANDLE,),
    "cuGraphExecDestroy": (_HANDLE,),
}


class Result(IntEnum):
    """Each is CUDA_ERROR_ and its name."""

    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    INVALID_IMAGE = 200
    NO_BINARY_FOR_GPU = 209
    INVALID_PTX = 218
    JIT_COMPILER_NOT_FOUND = 221
    UNSUPPORTED_PTX_VERSION = 222
    JIT_COMPILATION_DISABLED = 223
    INVALID_SOURCE = 300
    SHARED_OBJECT_SYMBOL_NOT_FOUND = 302
    SHARED_OBJECT_INIT_FAILED = 303
    NOT_FOUND = 500
    NOT_READY = 600


class Attribute(IntEnum):
    """Each is CU_DEVICE_ATTRIBUTE_ and its name."""

    MAX_THREADS_PER_BLOCK = 1
    MULTIPROCESSOR_COUNT = 16
    L2_CACHE_SIZE = 38
    MAX_THREADS_PER_MULTIPROCESSOR = 39
    COMPUTE_CAPABILITY_MAJOR = 75
    COMPUTE_CAPABILITY_MINOR = 76
    MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97


class Constant(IntEnum):
    """Each is CU_ and its name."""

    EVENT_DISABLE_TIMING = 2
    FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
    JIT_ERROR_LOG_BUFFER = 5
    JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 6
    STREAM_CAPTURE_MODE_RELAXED = 2
    STREAM_LEGACY = 1
    STREAM_NON_BLOCKING = 1
    STREAM_PER_THREAD = 2


class DriverError(KernelError):
    """A call of the driver failed. A kernel's fault is reported by a later call, and by all after that."""

    result = 0


class Library:
    """Each name in SIGNATURES is a method, which raises DriverError or MemoryError if it fails."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(FILE_NAME)
        except OSError as error:
            raise TargetError(
                f"this machine has no driver for an NVIDIA GPU ({error}). Install NVIDIA's driver, or build "
                "with simulate=True to run without a GPU."
            ) from None

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name not in SIGNATURES:
            raise AttributeError(name)
        function = self._find(name)

        def checked(*arguments: object) -> None:
            if result := function(*arguments):
                raise self._failure(name, result)

        setattr(self, name, checked)
        return checked

    def _find(self, name: str) -> Any:
        if (function := getattr(self._library, name, None)) is None:
            raise TargetError(f"the GPU's driver is too old to have {name}. Install a newer one.")
        function.argtypes = SIGNATURES[name]
        return function

    def _failure(self, name: str, result: int) -> Exception:
        if result == Result.OUT_OF_MEMORY:
            return MemoryError("the GPU is out of memory")
        label, meaning = c_char_p(), c_char_p()
        self._find("cuGetErrorName")(result, label)
        self._find("cuGetErrorString")(result, meaning)
        error = DriverError(
            f"the GPU reports: {name.removesuffix('_v2')} failed: "
            f"{(meaning.value or b'unknown error').decode()} ({(label.value or b'%d' % result).decode()})"
        )
        error.result = result
        return error


@cache
def load_library() -> Library:
    """This does not start the driver, so a process may still fork afterwards."""
    return Library()
