"""Running a kernel with every array between two pages that cannot be touched."""

import ctypes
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
        self.margins = []

    def bytes(self, size, contents=None):
        """With `contents`, the memory is read-only."""
        page = mmap.PAGESIZE
        room = -(-max(size, 1) // page) * page
        whole = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
        usable, start = whole[page:-page], room - size if self.at_end else 0
        usable[:] = self.poison
        self.margins += [usable[:start], usable[start + size :]]
        if contents is not None:
            usable[start : start + size] = np.frombuffer(contents, np.uint8)
            _protect(usable, mmap.PROT_READ)
        _protect(whole[:page], 0)
        _protect(whole[-page:], 0)
        return usable[start : start + size]

    def array(self, parameter, contents=None):
        return self.bytes(parameter.bytes, contents).view(parameter.dtype.numpy).reshape(parameter.shape)

    def aligned_bytes(self, size):
        return self.bytes(-(-max(size, 1) // ALIGNMENT) * ALIGNMENT)


def _protect(block, access):
    assert _mprotect(block.ctypes.data, block.size, access) == 0, ctypes.get_errno()


def run_guarded(module, inputs, threads):
    """The outputs of two runs, with different poison: one finds overruns, and the other underruns."""
    (kernel,) = module.kernels
    cpu.preload()
    for arena in (_Arena(0xFF, at_end=True), _Arena(0x5A, at_end=False)):
        copies = [
            arena.array(each, array.tobytes()) for each, array in zip(kernel.inputs, inputs, strict=True)
        ]
        outputs = [arena.array(each) for each in kernel.outputs]
        # The workspace and the prepared constants get guard pages too.
        with mock.patch.object(cpu, "aligned_bytes", arena.aligned_bytes):
            cpu.CpuInvocation(module, copies, outputs, threads=threads).run()
        assert all((margin == arena.poison).all() for margin in arena.margins), "wrote outside an array"
        yield outputs
