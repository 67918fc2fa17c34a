"""Reading a model's file, and the tensors that it holds or points to."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir
from google.protobuf.message import DecodeError

from ...runtime.dtypes import DType
from ...runtime.errors import ArgumentError, DefinitionError
from ...runtime.module.arguments import Array
from . import limits

_LFS_POINTER = b"version https://git-lfs"
_DTYPES: dict[int, DType] = {onnx.helper.np_dtype_to_tensor_dtype(dtype.numpy): dtype for dtype in DType}
#: The number by which ONNX knows each dtype.
ELEMENT_TYPES = {dtype: number for number, dtype in _DTYPES.items()}
#: The types of numbers that take at most a byte, and that the language lacks.
NARROW_DTYPES: dict[int, np.dtype[Any]] = {
    number: dtype
    for number in onnx.helper.get_all_tensor_dtypes()
    if number not in _DTYPES and (dtype := onnx.helper.tensor_dtype_to_np_dtype(number)).itemsize == 1
}


def element_type_of(element_type: int) -> DType | np.dtype[Any]:
    return NARROW_DTYPES[element_type] if element_type in NARROW_DTYPES else dtype_of(element_type)


def dtype_of(element_type: int) -> DType:
    if element_type not in _DTYPES:
        names = {number: name.lower() for name, number in onnx.TensorProto.DataType.items()}
        raise DefinitionError(f"the element type {names.get(element_type, element_type)} is not supported.")
    return _DTYPES[element_type]


def read_model(path: Path) -> onnx.ModelProto:
    """The model, without its external data."""
    try:
        # Opening a pipe would wait for its writer.
        if path.exists() and not path.is_file():
            raise ArgumentError(f"{path} is not a file. Give the path of the .onnx file itself.")
        if (size := path.stat().st_size) > limits.FILE_BYTES:
            raise ArgumentError(
                f"{path} has {size:,} bytes, past the limit of 2 GiB for an ONNX file. "
                "Save the model with its weights as external data."
            )
        content = path.read_bytes()
    except (OSError, ValueError) as error:
        raise ArgumentError(f"cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    _refuse_pointer(path, content)
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError:
        raise ArgumentError(
            f"{path} is truncated, damaged, nested too deeply, or not an ONNX model. "
            "Download or export it again."
        ) from None
    # The opsets follow the graph, so a file that is cut off just there still parses.
    if not model.HasField("graph") or not model.opset_import:
        raise ArgumentError(f"{path} is empty, truncated or not an ONNX model: it lacks a graph or an opset.")
    return model


def _refuse_pointer(path: Path, content: bytes) -> None:
    if content.startswith(_LFS_POINTER):
        raise ArgumentError(f"{path} is a Git LFS pointer. Fetch the real file with `git lfs pull`.")


def read_tensor(tensor: onnx.TensorProto, model_file: Path | None) -> Array:
    """A tensor's value. External data is memory-mapped, and copied only if it is not aligned."""
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("an extent is negative")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            array = _external(tensor, model_file)
        else:
            array = onnx_ir.serde.deserialize_tensor(tensor).numpy()
    except (ValueError, TypeError, OSError, AssertionError, onnx_ir.serde.SerdeError) as error:
        raise ArgumentError(f"tensor {tensor.name!r} of shape {tensor.dims} is damaged: {error}.") from None
    return np.require(array, requirements=["C", "A"])


def read_sparse_tensor(tensor: onnx.SparseTensorProto, model_file: Path | None) -> Array:
    values, indices = read_tensor(tensor.values, model_file), read_tensor(tensor.indices, model_file)
    try:
        if math.prod(tensor.dims) * values.itemsize > limits.FOLDED_BYTES:
            raise ValueError(f"it is past the limit of {limits.FOLDED_BYTES >> 30} GiB")
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        np.put(dense, indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape), values)
    except (ValueError, TypeError, IndexError) as error:
        raise ArgumentError(f"cannot read sparse tensor {tensor.values.name!r}: {error}.") from None
    return dense


def _external(tensor: onnx.TensorProto, model_file: Path | None) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = entries.get("location", ""), int(entries.get("offset", 0))
    where = f"tensor {tensor.name!r} has its data in {location!r}"
    if model_file is None:
        raise ArgumentError(f"{where}, but a ModelProto has no folder. Give the path of the model's file.")
    folder = model_file.parent.resolve()
    path = folder / location
    if not _is_inside(path, model_file):
        raise ArgumentError(f"{where}, which is outside the model's folder. Copy the data beside the model.")
    if not path.is_file():
        raise ArgumentError(f"{where}, which is missing from {folder}. Keep that file beside the model.")
    with path.open("rb") as file:
        _refuse_pointer(path, file.read(len(_LFS_POINTER)))
    dtype = onnx_ir.DataType(tensor.data_type)
    length = math.ceil(math.prod(tensor.dims) * dtype.bitwidth / 8)
    if offset < 0 or int(entries.get("length", length)) != length:
        raise ValueError(f"it takes {length} bytes, but its external data is {entries}")
    if (size := path.stat().st_size) < offset + length:
        raise ArgumentError(f"{where}, which is truncated: it has {size:,} bytes of {offset + length:,}.")
    if not length:
        return np.empty(tuple(tensor.dims), dtype.numpy())
    content = np.asarray(np.memmap(path, np.uint8, "r", offset, (length,)))
    if dtype.bitwidth < 8:
        return onnx_ir.PackedTensor(content, dtype, shape=onnx_ir.Shape(tensor.dims)).numpy()
    return content.view(dtype.numpy()).reshape(tuple(tensor.dims))


def _is_inside(path: Path, model_file: Path) -> bool:
    folder, real = model_file.parent.resolve(), Path(os.path.realpath(path))
    if not Path(os.path.normpath(path)).is_relative_to(folder):
        return False
    # A model hub's cache makes every file a link into one store, the model's own file included.
    return real.is_relative_to(folder) or real.parent == model_file.resolve().parent
