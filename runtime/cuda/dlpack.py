"""Where another library's tensor lies on a GPU: read through DLPack, or straight from a PyTorch tensor."""

from __future__ import annotations

import ctypes
import math
from contextlib import suppress
from ctypes import (
    POINTER,
    PYFUNCTYPE,
    c_char_p,
    c_int,
    c_int32,
    c_int64,
    c_uint8,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
    py_object,
)
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import ArgumentError
from ..pytorch.tensors import DLPACK_KINDS, is_tensor
from .library import Constant

# From dlpack.h: the two kinds of device whose memory a GPU reads, and a flag.
_CUDA, _CUDA_MANAGED, _READ_ONLY = 2, 13, 1
_KIND_NAMES = {code: name for name, code in DLPACK_KINDS.items()}
_is_capsule = PYFUNCTYPE(c_int, py_object, c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_contents = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class _Tensor(ctypes.Structure):
    """DLTensor, with which the unversioned DLManagedTensor begins."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    """DLManagedTensorVersioned."""

    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager_ctx", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("dl_tensor", _Tensor),
    )


@dataclass(slots=True)
class GpuTensor:
    address: int
    shape: tuple[int, ...]
    dtype: str
    #: Whether it is row-major with no gaps, and its memory holds its values.
    is_dense: bool
    is_writable: bool
    #: What keeps the memory alive.
    owner: Any


def gpu_number(value: Any) -> int | None:
    """Which GPU holds the value; None for anything that is on none."""
    if isinstance(value, np.ndarray):
        return None
    if is_tensor(value):
        return int(value.device.index) if value.is_cuda else None
    if not hasattr(value, "__dlpack_device__"):
        return None
    kind, number = value.__dlpack_device__()
    return int(number) if kind in (_CUDA, _CUDA_MANAGED) else None


def stream_of(value: Any) -> int | None:
    """The stream that its library works on at present, if it tells. CuPy does, in its array interface."""
    if is_tensor(value):
        from ..pytorch.memory import current_stream

        return current_stream(value.device)
    with suppress(AttributeError, KeyError, RuntimeError, TypeError):
        stream = int(value.__cuda_array_interface__["stream"])
        return 0 if stream == Constant.STREAM_LEGACY else stream
    return None


def describe(value: Any, subject: str, stream: int) -> GpuTensor:
    """DLPack has the library order `stream` after its own work. PyTorch must be on that stream already."""
    try:
        return _describe_pytorch(value) if is_tensor(value) else _describe_capsule(_export(value, stream))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{subject} cannot be read through DLPack: {error}") from None


def _describe_pytorch(tensor: Any) -> GpuTensor:
    """Its attributes are quicker than a capsule, and reading them does not count as a write."""
    from ..pytorch.memory import address_of

    if not (address := address_of(tensor)) and tensor.numel():
        raise BufferError(f"a {type(tensor).__name__} like this one has no memory of its own.")
    dtype, is_dense = str(tensor.dtype).removeprefix("torch."), tensor.is_contiguous() and not tensor.is_neg()
    return GpuTensor(address, tuple(tensor.shape), dtype, is_dense, True, tensor)


def _export(value: Any, stream: int) -> Any:
    stream = stream or int(Constant.STREAM_LEGACY)  # DLPack forbids 0 as ambiguous.
    try:
        return value.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # The library is older than DLPack 1.0.
        return value.__dlpack__(stream=stream)


def _describe_capsule(capsule: Any) -> GpuTensor:
    """The capsule keeps its name, so it is still the one to release the tensor, when it is dropped."""
    if _is_capsule(capsule, b"dltensor_versioned"):
        managed = _Versioned.from_address(_contents(capsule, b"dltensor_versioned"))
        if managed.major != 1:
            raise BufferError(f"it has version {managed.major} of DLPack, and not version 1.")
        tensor, is_writable = managed.dl_tensor, not managed.flags & _READ_ONLY
    else:
        tensor, is_writable = _Tensor.from_address(_contents(capsule, b"dltensor")), True
    shape, kind = tuple(tensor.shape[: tensor.ndim]), _KIND_NAMES.get(tensor.code)
    if kind is None or tensor.lanes != 1:
        raise BufferError(f"its type, of code {tensor.code} with {tensor.lanes} lanes, is not supported.")
    is_dense = (
        not tensor.strides
        or 0 in shape
        or all(n == 1 or tensor.strides[axis] == math.prod(shape[axis + 1 :]) for axis, n in enumerate(shape))
    )
    dtype = kind if kind == "bool" else f"{kind}{tensor.bits}"
    return GpuTensor((tensor.data or 0) + tensor.byte_offset, shape, dtype, is_dense, is_writable, capsule)
