"""Running a kernel with every array between two pages that cannot be touched."""

import ctypes
import math
import mmap
from unittest import mock

import numpy as np
from kernelfarm.runtime.cpu import running as cpu
from kernelfarm.runtime.module.manifest import ALIGNMENT

_mprotect = ctypes.CDLL(None, use_errno=True).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class _Arena:
    """Hands out poisoned memory that touches the guard page after it, or the one before it."""

    def __init__(self, poison, at_end):
        self.poison, self.at_end = poison, at_end
        self.margins, self.gaps = [], []

    def bytes(self, size):
        page = mmap.PAGESIZE
        room = -(-max(size, 1) // page) * page
        whole = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
        usable, start = whole[page:-page], room - size if self.at_end else 0
        usable[:] = self.poison
        self.margins += [usable[:start], usable[start + size :]]
        self._latest = usable
        _protect(whole[:page], 0)
        _protect(whole[-page:], 0)
        # An empty slice would point at the start of its array, wherever it was cut.
        return usable[start : start + size] if size else whole[len(whole) - page :][:0]

    def array(self, parameter, shape, contents=None):
        """The first `shape` of an array for the parameter. Its last element is the last of the memory."""
        dtype = parameter.dtype.numpy
        strides = [math.prod(parameter.shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
        size = 0 if 0 in shape else int(np.dot(np.subtract(shape, 1), strides)) + dtype.itemsize
        block = self.bytes(size)
        array = np.ndarray(shape, dtype, block, 0, strides) if size else block.view(dtype).reshape(shape)
        if contents is not None:
            array[(*map(slice, contents.shape), ...)] = contents
        if size > array.nbytes:
            is_gap = np.ones(size, bool)
            np.ndarray((*shape, dtype.itemsize), bool, is_gap, 0, (*strides, 1))[...] = False
            self.gaps.append((block, is_gap))
        return array

    def protect_latest(self):
        _protect(self._latest, mmap.PROT_READ)

    def is_intact(self):
        """Whether all that lies around the arrays is still poison."""
        around = [*self.margins, *(block[is_gap] for block, is_gap in self.gaps)]
        return all((each == self.poison).all() for each in around)

    def aligned_bytes(self, size):
        return self.bytes(-(-max(size, 1) // ALIGNMENT) * ALIGNMENT)


def _protect(block, access):
    assert _mprotect(block.ctypes.data, block.size, access) == 0, ctypes.get_errno()


def run_guarded(module, inputs, threads, sizes=None):
    """The outputs of runs with different poison: one finds overruns, and the other underruns.

    Where there are pitches, a third run has each array as a prefix of a larger one.
    """
    (kernel,) = module.kernels
    values = [sizes[size.name] for size in kernel.sizes]
    parameters = [each.at(values) for each in (*kernel.inputs, *kernel.outputs)]
    runs = [(_Arena(0xFF, at_end=True), {}), (_Arena(0x5A, at_end=False), {})]
    if larger := {place: _larger(each, place) for place, each in enumerate(parameters) if each.pitched}:
        runs.append((_Arena(0xFF, at_end=True), larger))
    cpu.preload()
    for arena, stored in runs:
        fixed = module._at(values, stored)
        updated = {len(inputs) + new: inputs[old] for new, old in kernel.updates}
        arrays = []
        for place, parameter in enumerate((*fixed._kernel.inputs, *fixed._kernel.outputs)):
            contents = inputs[place] if place < len(inputs) else updated.get(place)
            arrays.append(arena.array(parameter, parameters[place].shape, contents))
            if place < len(inputs):
                arena.protect_latest()
        # The workspace and the prepared constants get guard pages too.
        with mock.patch.object(cpu, "aligned_bytes", arena.aligned_bytes):
            cpu.CpuInvocation(fixed, arrays[: len(inputs)], arrays[len(inputs) :], threads=threads).run()
        assert arena.is_intact(), "wrote outside an array"
        yield arrays[len(inputs) :]


def _larger(parameter, place):
    spare = {dimension: 1 + (place + dimension) % 3 for dimension in parameter.pitched}
    return tuple(extent + spare.get(dimension, 0) for dimension, extent in enumerate(parameter.shape))
