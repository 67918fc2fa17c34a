"""A model's stored weights: one block of bytes, already packed as its steps read them."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TypeVar

import numpy as np

from ..cores import usable_cores
from .arguments import Array, aligned_bytes

#: Weights travel to a device in pieces of this size, each known by its digest.
PIECE_BYTES = 256 << 20

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Weights:
    def __init__(self, block: Array) -> None:
        """`block` starts on a cache line, and nobody writes to it any more. It may map a file."""
        self.block = block

    @staticmethod
    def copy_of(data: bytes | memoryview) -> Weights:
        block = aligned_bytes(len(data))
        block[:] = np.frombuffer(data, np.uint8)
        return Weights(block)

    def pieces(self, size: int = PIECE_BYTES) -> list[memoryview]:
        return [self.block.data[start : start + size] for start in range(0, len(self.block), size)]

    @cached_property
    def digests(self) -> list[bytes]:
        """SHA-256 of each piece."""
        return in_parallel(lambda piece: hashlib.sha256(piece).digest(), self.pieces())

    def checksums(self, size: int) -> list[int]:
        """CRC-32 of each run of `size` bytes."""
        return in_parallel(zlib.crc32, self.pieces(size))

    def __reduce__(self) -> tuple[Callable[[bytes], Weights], tuple[bytes]]:
        return Weights.copy_of, (self.block.tobytes(),)


def in_parallel(function: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """`map` on all cores. It pays for hashing and reading, which release the interpreter's lock."""
    if (threads := min(usable_cores(), len(items))) < 2:
        return list(map(function, items))
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))
