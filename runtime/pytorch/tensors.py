"""PyTorch's tensors as arrays. Importing this does not import PyTorch."""

import ctypes
import importlib.util
import re
import sys
from collections.abc import Callable, Iterable
from ctypes import POINTER, PYFUNCTYPE, c_char_p, c_void_p, py_object
from functools import cache
from importlib import resources
from typing import Any

import numpy as np

from ..dtypes import DType
from ..errors import ArgumentError

#: DLPack's code for each kind of number.
DLPACK_KINDS = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}
# Places in the tables of C functions, which DLPack's major version 1 and NumPy's ABI fix.
_DESCRIBE_TENSOR, _NEW_ARRAY, _SET_BASE = 5, 94, 282


class _Tools(ctypes.Structure):
    """The same layout as %tools in view.ll."""

    _fields_ = (
        ("tensor_type", py_object),
        ("array_type", py_object),
        ("is_neg", py_object),
        ("false", py_object),
        ("dtypes", POINTER(py_object)),
        ("describe_tensor", c_void_p),
        ("new_array", c_void_p),
        ("set_base", c_void_p),
    )


def require_pytorch(feature: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise ArgumentError(f"{feature} needs PyTorch. Install it with: pip install 'kernelfarm[torch]'")


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def viewer() -> Callable[[Any], Any] | None:
    """A function that gives a tensor as an array over its memory, and returns anything else as it is.

    It also returns a tensor that no array can show, such as a sparse or an empty one. There is no such
    function until PyTorch is imported.
    """
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)
    return None if tensor_type is None else _load_viewer(tensor_type)[0]


def tensor_as_array(tensor: Any) -> Any:
    """An array over the tensor's memory. Where there can be none, PyTorch or NumPy raises the cause."""
    if (view := viewer()) and (array := view(tensor)) is not tensor:
        return array
    from .memory import address_of

    torch, plain = sys.modules["torch"], tensor.detach()
    if plain.is_cpu and plain.layout is torch.strided and plain.numel() and not address_of(plain):
        raise BufferError(f"a {type(tensor).__name__} like this one has no memory of its own.")
    is_bfloat16 = plain.dtype is torch.bfloat16
    array = np.from_dlpack(plain.view(torch.int16) if is_bfloat16 else plain)
    return array.view(DType.BFLOAT16.numpy) if is_bfloat16 else array


def mark_written(outputs: Iterable[object]) -> None:
    """Tell autograd that the tensors among the outputs change, as PyTorch's own `out=` does."""
    if tensors := list(filter(is_tensor, outputs)):
        sys.modules["torch"]._C._increment_version(tensors)


@cache
def _load_viewer(tensor_type: type) -> tuple[Callable[[Any], Any] | None, _Tools | None]:
    """The function, and what the cache must keep alive for it."""
    from ..llvm import compile_object, load_object
    from ..targets.host import host_target

    if (capsule := getattr(tensor_type, "__dlpack_c_exchange_api__", None)) is None:
        return None, None
    dlpack = _table(capsule, b"dlpack_exchange_api")
    numpy = _table(sys.modules["numpy._core._multiarray_umath"]._ARRAY_API, None)
    dtypes: Any = (py_object * (256 * 32))()
    for dtype in DType:
        dtypes[DLPACK_KINDS[dtype.rstrip("0123456789")] * 32 + dtype.bytes] = dtype.numpy
    functions = dlpack[_DESCRIBE_TENSOR], numpy[_NEW_ARRAY], numpy[_SET_BASE]
    tools = _Tools(tensor_type, np.ndarray, sys.intern("is_neg"), False, dtypes, *functions)
    ir = resources.files(__package__).joinpath("view.ll").read_text()
    code = compile_object(ir, host_target(), imports=re.findall(r"declare \w+ @(\w+)", ir))
    make = load_object(code, ["kf_make_view"], permanent=True)["kf_make_view"]
    return PYFUNCTYPE(py_object, py_object)(make)(ctypes.addressof(tools)), tools


def _table(capsule: object, name: bytes | None) -> Any:
    contents = PYFUNCTYPE(POINTER(c_void_p), py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
    return contents(capsule, name)
