"""Buffers between guard pages, so that a kernel's out-of-bounds write crashes instead of going unnoticed."""

from __future__ import annotations

import copy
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
    """A block of zeros with at least `guard` read-only bytes on each side, so that a write there crashes.

    Guards are whole pages, so what is left of the block's own first and last page forms its margins. The
    nearest guard pages are readable and present because masked loads that touch a missing page are very slow.
    """

    def __init__(self, size: int, guard: int = 1):
        self.size = size
        self._length, guard = (-(-length // mmap.PAGESIZE) * mmap.PAGESIZE for length in (size, guard))
        try:
            mapping = mmap.mmap(-1, self._length + 2 * guard, flags=mmap.MAP_PRIVATE)
        except OSError:
            raise MemoryError from None
        if sys.platform == "linux" and size >= _HUGE_PAGES_FROM:
            with suppress(OSError):  # This Linux has no transparent huge pages.
                mapping.madvise(mmap.MADV_HUGEPAGE)
        whole = np.frombuffer(mapping, np.uint8)
        whole[guard - 1] = whole[guard + self._length] = 0
        self._start = address(whole) + guard
        _make_read_only(self._start - guard, guard)
        _make_read_only(self._start + self._length, guard)
        offset = (self._length - size) // ALIGNMENT * ALIGNMENT
        writable = whole[guard : guard + self._length]
        self._before, self.array, self._after = np.split(writable, [offset, offset + size])
        self.margin_sizes = self._before.size, self._after.size

    def write(self, offset: int, data: memoryview) -> None:
        self.array.data[offset : offset + len(data)] = data

    def read(self) -> memoryview:
        return self.array.data

    def write_margins(self, before: bytes, after: bytes) -> None:
        self._before.data[:], self._after.data[:] = before, after

    def read_margins(self) -> tuple[bytes, bytes]:
        return self._before.tobytes(), self._after.tobytes()

    def window(self, offset: int, size: int) -> Pages:
        """Part of the block, which shares its memory and its protection."""
        part = copy.copy(self)
        part.size, part.array = size, self.array[offset : offset + size]
        return part

    def protect(self) -> None:
        self.array.flags.writeable = False
        _make_read_only(self._start, self._length)


def _make_read_only(start: int, length: int) -> None:
    if _mprotect(start, length, mmap.PROT_READ):
        raise MemoryError
