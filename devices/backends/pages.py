"""Buffers with a guard page, so that a kernel's out-of-bounds write crashes instead of going unnoticed."""

import ctypes
import mmap
import sys
from contextlib import suppress

import numpy as np

from ...runtime.module.arguments import address
from ...runtime.module.manifest import ALIGNMENT

_mprotect = ctypes.CDLL(None, use_errno=True).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
# NumPy's own threshold, so that a kernel meets the same pages here as in a user's program.
_HUGE_PAGES_FROM = 4 << 20


class Pages:
    """A block of zeros that ends at a read-only guard page, so that a kernel which overruns it crashes.

    That page is readable and present because masked loads that touch a missing page are very slow.
    """

    def __init__(self, size: int):
        self.size = size
        self._length = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        try:
            mapping = mmap.mmap(-1, self._length + mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        except OSError:
            raise MemoryError from None
        if sys.platform == "linux" and size >= _HUGE_PAGES_FROM:
            with suppress(OSError):  # This Linux has no transparent huge pages.
                mapping.madvise(mmap.MADV_HUGEPAGE)
        whole = np.frombuffer(mapping, np.uint8)
        whole[self._length] = 0
        self._start = address(whole)
        _make_read_only(self._start + self._length, mmap.PAGESIZE)
        offset = (self._length - size) // ALIGNMENT * ALIGNMENT
        self.array = whole[offset : offset + size]

    def write(self, offset: int, data: memoryview) -> None:
        self.array.data[offset : offset + len(data)] = data

    def read(self) -> memoryview:
        return self.array.data

    def protect(self) -> None:
        self.array.flags.writeable = False
        _make_read_only(self._start, self._length)


def _make_read_only(start: int, length: int) -> None:
    if _mprotect(start, length, mmap.PROT_READ):
        raise MemoryError
