"""Checking a caller's arrays against a kernel, and turning them into what the kernel expects."""

import ctypes
import functools
from collections.abc import Iterable, Mapping, Sequence
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np

from ..cores import MAX_THREADS
from ..errors import ArgumentError, suggest
from ..pytorch.tensors import is_tensor, mark_written, tensor_as_array
from .manifest import ALIGNMENT, Kernel, Parameter
from .sizes import pitches_of

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

_BYTE = np.dtype(np.uint8)
_pointer_at = ctypes.c_size_t.from_address
_DATA_OFFSET = object.__basicsize__


def address(array: Array) -> int:
    """Where an array's data starts. This is C's PyArray_DATA; `array.ctypes.data` takes ten times as long."""
    return _pointer_at(id(array) + _DATA_OFFSET).value


def prefix(shape: Iterable[int]) -> tuple[slice | EllipsisType, ...]:
    """The index of an array's first elements, up to this shape. It gives a view even of a scalar."""
    return (*map(slice, shape), ...)


def aligned_bytes(size: int) -> Array:
    """Uninitialised memory that starts on a cache line."""
    return _aligned((size,), _BYTE, size)


def allocate(parameter: Parameter) -> Array:
    """An uninitialised array for a parameter, that starts on a cache line."""
    return _aligned(parameter.shape, parameter.dtype.numpy, parameter.bytes)


def aligned_copy(parameter: Parameter, array: Array) -> Array:
    copy = allocate(parameter)
    copy[...] = array
    return copy


def check_threads(threads: object) -> int:
    if (
        isinstance(threads, bool)
        or not isinstance(threads, int | np.integer)
        or not 1 <= int(threads) <= MAX_THREADS
    ):
        raise ArgumentError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}.")
    return int(threads)


def check_inputs(
    kernel: Kernel,
    positional: Sequence[object],
    named: Mapping[str, object] = {},
    bound: Mapping[str, Array] = {},
) -> list[Array]:
    """All of a kernel's inputs, in its order. Positional values fill the inputs that are not `bound`."""
    return [
        bound[parameter.name] if parameter.name in bound else check_input(kernel, parameter, value)
        for parameter, value in zip(kernel.inputs, in_order(kernel, positional, named, bound), strict=True)
    ]


def in_order(
    kernel: Kernel, positional: Sequence[object], named: Mapping[str, object], bound: Mapping[str, object]
) -> Sequence[object]:
    """What was given for each of a kernel's inputs, unchecked."""
    if not named and not bound and len(positional) == len(kernel.inputs):
        return positional
    free = [parameter.name for parameter in kernel.inputs if parameter.name not in bound]
    if len(positional) > len(free):
        raise ArgumentError(
            f"{kernel.name} takes {len(free)} inputs ({', '.join(free)}) but got {len(positional)}. "
            "Pass arrays for its outputs as out=."
        )
    given = dict(zip(free, positional, strict=False))
    for name, value in named.items():
        if name in given or name in bound:
            raise ArgumentError(
                f"input {name} of {kernel.name} is already {'bound' if name in bound else 'given'}."
            )
        if name not in free:
            known = [*free, *(size.name for size in kernel.sizes)]
            raise ArgumentError(f"{kernel.name} has no input {name!r}. {suggest(name, known)}")
        given[name] = value
    if len(given) < len(free):
        raise ArgumentError(f"{kernel.name} is missing input {', '.join(n for n in free if n not in given)}.")
    return [bound[each.name] if each.name in bound else given[each.name] for each in kernel.inputs]


def shape_of(kernel: Kernel, parameter: Parameter, value: Any) -> tuple[int, ...] | None:
    """The shape of what was given for a parameter, if that depends on sizes."""
    if not parameter.extents:
        return None
    if isinstance(shape := getattr(value, "shape", None), tuple):
        return shape
    return tuple(_as_array(value, parameter, f"{parameter.name} of {kernel.name}", is_input=True).shape)


def shapes_of_call(
    kernel: Kernel, inputs: Sequence[object], out: object
) -> tuple[tuple[int, ...] | None, ...]:
    """`shape_of` each input, and of each array in `out`."""
    values = (*inputs, *(out if isinstance(out, tuple | list) else () if out is None else (out,)))
    return tuple(
        [shape_of(kernel, *pair) for pair in zip(kernel.inputs + kernel.outputs, values, strict=False)]
    )


def split_sizes(kernel: Kernel, named: Mapping[str, object]) -> tuple[dict[str, object], dict[str, object]]:
    """The named arguments that are inputs, and those that are sizes."""
    sizes = {size.name: named[size.name] for size in kernel.sizes if size.name in named}
    return {name: value for name, value in named.items() if name not in sizes}, sizes


def check_input(kernel: Kernel, parameter: Parameter, value: object) -> Array:
    """The value as an array, which is a copy only if the kernel cannot use its layout."""
    array = _checked_array(kernel, parameter, value, "input")
    return array if _has_usable_layout(parameter, array) else aligned_copy(parameter, array)


def check_outputs(kernel: Kernel, out: object) -> list[Array]:
    """The arrays that a caller gave as `out`. They may have any layout."""
    values = out if isinstance(out, tuple | list) else (out,)
    check_output_count(kernel, values)
    arrays: list[Array] = []
    for parameter, value in zip(kernel.outputs, values, strict=True):
        array = check_output(kernel, parameter, value)
        if arrays and any(np.shares_memory(array, earlier) for earlier in arrays):
            raise ArgumentError(f"output {parameter.name} of {kernel.name} overlaps another output.")
        arrays.append(array)
    mark_written(values)
    return arrays


def check_output_count(kernel: Kernel, values: Sequence[object]) -> None:
    if len(values) != len(kernel.outputs):
        names = ", ".join(parameter.name for parameter in kernel.outputs)
        raise ArgumentError(
            f"out= needs one array for each output of {kernel.name} ({names}), not {len(values)}."
        )


def check_output(kernel: Kernel, parameter: Parameter, value: object) -> Array:
    array = _checked_array(kernel, parameter, value, "output")
    if not array.flags.writeable:
        raise ArgumentError(f"output {parameter.name} of {kernel.name} is read-only.")
    if _overlaps_itself(array):
        raise ArgumentError(
            f"output {parameter.name} of {kernel.name} has elements that share memory, as in an expanded "
            f"or broadcast array (its strides are {array.strides}). Pass an array of its own."
        )
    return array


def from_dlpack(value: Any, subject: str, *, is_input: bool = True) -> Array:
    """Another library's tensor as an array, which shares its memory wherever that holds its values."""
    try:
        # PyTorch can negate or conjugate a view by setting a bit, which DLPack does not carry.
        for bit, resolve in (("is_neg", "resolve_neg"), ("is_conj", "resolve_conj")):
            if hasattr(value, resolve) and getattr(value, bit)():
                if not is_input:
                    raise ArgumentError(
                        f"{subject} is a view whose memory does not hold its values: {bit}() is true. "
                        f"Pass the tensor that its {resolve}() returns."
                    )
                value = getattr(value, resolve)()
        return tensor_as_array(value) if is_tensor(value) else np.from_dlpack(value)
    except ArgumentError:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{subject} cannot be read through DLPack: {error}") from None


def can_write_directly(parameter: Parameter, output: Array, inputs: Sequence[Array]) -> bool:
    """Whether a kernel may be given this very array. If not, it writes elsewhere and the result is copied."""
    return _has_usable_layout(parameter, output) and not any(
        np.may_share_memory(output, array) for array in inputs
    )


def as_result(outputs: Sequence[object]) -> Any:
    """What a call returns: the output, or a tuple if there are several."""
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _aligned(shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> Array:
    try:
        block = np.empty(size + ALIGNMENT, _BYTE)
    except (MemoryError, ValueError):
        raise ArgumentError(f"cannot allocate {size:,} bytes for a kernel.") from None
    return np.ndarray(shape, dtype, block, -address(block) % ALIGNMENT)


def _has_usable_layout(parameter: Parameter, array: Array) -> bool:
    """Whether an array is dense, or a prefix of a dense one along the dimensions that have pitches."""
    flags = array.flags
    is_laid_out = flags.c_contiguous or (parameter.pitched and pitches_of(parameter, array) is not None)
    return bool(is_laid_out) and flags.aligned and array.dtype.isnative


def _overlaps_itself(array: Array) -> bool:
    if array.flags.forc:
        return False
    steps = sorted((abs(step), extent) for step, extent in zip(array.strides, array.shape, strict=True))
    reach = array.itemsize
    for step, extent in steps:
        if extent > 1 and step < reach:
            break
        reach += step * (extent - 1)
    else:
        return False
    # The dimensions interleave, which they can do without touching, so each element's place is compared.
    offsets = functools.reduce(np.add.outer, [step * np.arange(extent) for step, extent in steps])
    return bool((np.diff(np.sort(offsets, axis=None)) < array.itemsize).any())


def _checked_array(kernel: Kernel, parameter: Parameter, value: object, role: str) -> Array:
    dtype = parameter.dtype.numpy
    if type(value) is np.ndarray and value.shape == parameter.shape and value.dtype == dtype:
        return value
    subject = f"{role} {parameter.name} of {kernel.name}"
    array = _as_array(value, parameter, subject, is_input=role == "input")
    if array.shape != parameter.shape:
        raise ArgumentError(f"{subject} must have shape {parameter.shape}, not {array.shape}.")
    if array.dtype.newbyteorder("=") != dtype:
        method = f"to(torch.{parameter.dtype})" if is_tensor(value) else f"astype('{parameter.dtype}')"
        advice = f" Convert it with .{method}." if role == "input" else ""
        raise ArgumentError(f"{subject} must have dtype {parameter.dtype}, not {array.dtype.name}.{advice}")
    return array


def _as_array(value: Any, parameter: Parameter, subject: str, *, is_input: bool) -> Array:
    if isinstance(value, np.ma.MaskedArray):
        raise ArgumentError(
            f"{subject} is a masked array, and a kernel would ignore the mask. Use .filled()."
        )
    if isinstance(value, np.ndarray) or (is_input and isinstance(value, np.generic)):
        return np.asarray(value)
    if hasattr(value, "__dlpack__"):
        return from_dlpack(value, subject, is_input=is_input)
    if is_input and isinstance(value, int | float):
        dtype = parameter.dtype
        lowest, highest = dtype.limits
        if dtype.is_float or (isinstance(value, int) and lowest <= value <= highest):
            return np.asarray(value, dtype.numpy)
        raise ArgumentError(f"{subject} has dtype {dtype}, which cannot hold {value!r}.")
    raise ArgumentError(f"{subject} must be a NumPy array or support DLPack; got {type(value).__name__}.")
