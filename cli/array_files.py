"""Reading and writing a kernel's arrays as NumPy's .npy and .npz files."""

import io
import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Protocol

import ml_dtypes  # noqa: F401  # It teaches NumPy the name bfloat16.
import numpy as np

from ..runtime.dtypes import DType
from ..runtime.errors import ArgumentError, suggest
from ..runtime.files import write_atomically
from ..runtime.module.arguments import Array


class Input(Protocol):
    """A workload's tensor, or a kernel's parameter."""

    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> DType: ...


def read_inputs(path: Path, inputs: Sequence[Input], *, partial: bool = False) -> dict[str, Array]:
    """The file's arrays, under the names of the inputs that they are for. `partial` lets some be missing."""
    dtypes = {each.name: each.dtype for each in inputs}
    listed = f"The inputs are: {', '.join(dtypes) or 'none'}."
    positional, named = _load(path)
    count = len(positional) + len(named)
    # An input may itself have one of the names that numpy.savez makes up.
    if positional.keys() <= dtypes.keys():
        positional, named = {}, positional | named
    if count > len(dtypes):
        raise ArgumentError(f"{path} holds more arrays ({count}) than there are inputs. {listed}")
    arrays = dict(zip(dtypes, positional.values(), strict=False))
    for name, array in named.items():
        if name not in dtypes:
            raise ArgumentError(f"{path} holds {name!r:.80}, which is not an input. {suggest(name, dtypes)}")
        if name in arrays:
            raise ArgumentError(f"{path} holds input {name} both by position and by name. {listed}")
        arrays[name] = array
    if not partial and (missing := [name for name in dtypes if name not in arrays]):
        raise ArgumentError(
            f"{path} has no array for {', '.join(missing)}. {listed} Save them together with numpy.savez."
        )
    return {name: _restored(array, dtypes[name]) for name, array in arrays.items()}


def read_shapes(path: Path, names: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """The shapes of the file's arrays for the inputs of these names, which are in the order of a call."""
    positional, named = _load(path)
    arrays = (
        positional if positional.keys() <= set(names) else dict(zip(names, positional.values(), strict=False))
    )
    return {name: array.shape for name, array in (arrays | named).items() if name in names}


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write an .npz file or, if that is the path's suffix, an .npy file of the only array."""
    check_destination(path, list(arrays))
    content = io.BytesIO()
    if _is_npy(path):
        _save(content, *arrays.values())
    else:
        # Not numpy.savez, whose own keywords an array's name could collide with.
        with zipfile.ZipFile(content, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    _save(member, array)
    write_atomically(path, content.getvalue())


def check_destination(path: Path, names: Sequence[str]) -> None:
    if _is_npy(path) and len(names) != 1:
        raise ArgumentError(f"{path} can hold only one array, not {', '.join(names)}. Name an .npz file.")


def _is_npy(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def _load(path: Path) -> tuple[dict[str, Array], dict[str, Array]]:
    """The arrays that were saved by position, in order, and those that were saved by name."""
    try:
        content = path.expanduser().read_bytes()
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}.") from None
    try:
        if content.startswith(np.lib.format.MAGIC_PREFIX):
            return {"": np.load(io.BytesIO(content))}, {}
        with np.lib.npyio.NpzFile(io.BytesIO(content)) as archive:
            # An archive that was packed again may also hold folders, and the notes of a file manager.
            named = {name: value for name, value in archive.items() if isinstance(value, np.ndarray)}
        if not named:
            raise ValueError("it holds no arrays")
    except (
        *(zipfile.BadZipFile, zlib.error, tokenize.TokenError),
        *(ValueError, EOFError, MemoryError, RuntimeError, SyntaxError, TypeError),
    ) as error:
        raise ArgumentError(
            f"cannot read {path} as an .npz or .npy file, as numpy.savez and numpy.save write them: {error}"
        ) from None
    positional: dict[str, Array] = {}
    while (name := f"arr_{len(positional)}") in named:
        positional[name] = named.pop(name)
    return positional, named


def _save(file: IO[bytes], array: Array) -> None:
    """numpy.save calls bfloat16 two raw bytes. Its name serves any reader that has imported ml_dtypes."""
    if array.dtype.name != "bfloat16":
        np.save(file, array)
        return
    header = {"descr": "bfloat16", "fortran_order": False, "shape": array.shape}
    np.lib.format.write_array_header_1_0(file, header)
    file.write(array.tobytes())


def _restored(array: Array, dtype: DType) -> Array:
    """bfloat16 may come as the raw bytes that NumPy saves for it, or as float32 that needs no rounding."""
    if dtype is DType.BFLOAT16 and array.dtype == "V2":
        return array.view(dtype.numpy)
    if dtype is DType.BFLOAT16 and array.dtype == np.float32:
        narrow = array.astype(dtype.numpy)
        if np.array_equal(narrow.astype(np.float32), array, equal_nan=True):
            return narrow
    return array
