"""What native/call.ll checks a call's arrays against. The structures have the layouts that it declares."""

import ctypes
import itertools
from collections.abc import Container, Iterator
from ctypes import POINTER, c_int64, c_void_p, py_object

from ..module.formulas import Formula
from ..module.manifest import Kernel, Parameter

_WORD = ctypes.sizeof(c_int64)


class _Dimension(ctypes.Structure):
    _fields_ = (
        ("least", c_int64),
        ("most", c_int64),
        ("offset", c_int64),
        ("size", c_void_p),
        ("pitch", c_void_p),
    )


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("dtype", py_object),
        ("rank", c_int64),
        ("dimensions", POINTER(_Dimension)),
        ("bytes", c_int64),
        ("place", c_void_p),
        ("element_bytes", c_int64),
    )


class CallDescription(ctypes.Structure):
    _fields_ = (
        ("array_type", py_object),
        ("tensors", POINTER(_Tensor)),
        ("inputs", c_int64),
        ("outputs", c_int64),
        ("prepare", c_void_p),
        ("kernel", c_void_p),
        ("arguments", c_void_p),
        ("context", c_void_p),
        ("shapes", POINTER(c_int64)),
        ("open_sizes", c_int64),
    )

    def accept(self, kernel: Kernel, bound: Container[str]) -> None:
        """Take the calls that fit this kernel. If it has sizes, `has_plain_sizes` must hold."""
        parameters = (*kernel.inputs, *kernel.outputs)
        count = len(kernel.sizes or kernel.size_values)
        shapes = (c_int64 * (count + sum(len(each.pitched) for each in parameters)))(
            *(() if kernel.sizes else kernel.shapes)
        )
        start = ctypes.addressof(shapes)
        pitches = itertools.count(start + count * _WORD, _WORD)
        tensors = []
        for position, each in enumerate(parameters):
            dimensions = (_Dimension * len(each.shape))(*_dimensions(kernel, each, start, pitches))
            place = self.arguments + position * ctypes.sizeof(c_void_p)
            if position >= len(kernel.inputs) or each.name not in bound:
                tensors.append(
                    _Tensor(each.dtype.numpy, len(each.shape), dimensions, 0, place, each.dtype.bytes)
                )
        self.tensors, self.shapes = (_Tensor * len(tensors))(*tensors), shapes
        self.open_sizes = len(kernel.sizes)


def has_plain_sizes(kernel: Kernel, bound: Container[str]) -> bool:
    """Whether native code can read the sizes: each run-time extent is one size plus a number.

    Nothing else may constrain them, and the inputs that a call gives must show them all.
    """
    extents = [
        extent for each in (*kernel.inputs, *kernel.outputs) for extent in each.extents if extent.sizes
    ]
    shown = {size for each in kernel.inputs for extent in each.extents for size in extent.sizes}
    return (
        len(shown) == len(kernel.sizes)
        and not (kernel.requirements or any(each.extents for each in kernel.inputs if each.name in bound))
        and all(_offset(kernel, extent) is not None for extent in extents)
    )


def _offset(kernel: Kernel, extent: Formula) -> int | None:
    """What the extent adds to its one size, if that is all that it does."""
    first, second = (extent.value([value] * len(kernel.sizes)) for value in (0, 1))
    is_plain = len(extent.sizes) == 1 and extent.is_linear_in(*extent.sizes) and second == first + 1
    return first if is_plain else None


def _dimensions(
    kernel: Kernel, parameter: Parameter, sizes: int, pitches: Iterator[int]
) -> Iterator[_Dimension]:
    for number, extent in enumerate(parameter.shape):
        pitch = next(pitches) if number in parameter.pitched else None
        if kernel.sizes and parameter.extents and (formula := parameter.extents[number]).sizes:
            (position,), offset = formula.sizes, _offset(kernel, formula) or 0
            size = kernel.sizes[position]
            yield _Dimension(size.least + offset, size.most + offset, offset, sizes + position * _WORD, pitch)
        else:
            yield _Dimension(extent, extent, 0, None, pitch)
