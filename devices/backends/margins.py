"""Margins of known bytes on both sides of a buffer, which show whether a kernel wrote outside it."""

import hashlib
from functools import cache
from typing import Protocol, runtime_checkable


@runtime_checkable
class Margined(Protocol):
    """A buffer with spare memory on both sides. A backend whose buffers lack it is checked without it."""

    @property
    def size(self) -> int: ...

    @property
    def margin_sizes(self) -> tuple[int, int]:
        """How many spare bytes lie just before the buffer, and how many just after it."""

    def write_margins(self, before: bytes, after: bytes) -> None: ...

    def read_margins(self) -> tuple[bytes, bytes]: ...


def mark(buffer: Margined) -> None:
    buffer.write_margins(*map(_pattern, buffer.margin_sizes))


def stray_write(buffer: Margined) -> int | None:
    """The offset from the buffer's start of a byte of its margins that changed since `mark`, if any did."""
    before, after = buffer.read_margins()
    for start, margin in ((-len(before), before), (buffer.size, after)):
        if margin != (pattern := _pattern(len(margin))):
            return start + next(place for place, byte in enumerate(margin) if byte != pattern[place])
    return None


@cache
def _pattern(size: int) -> bytes:
    """Bytes that look random, so that a kernel is unlikely to write just what was there."""
    return hashlib.shake_128(b"margin").digest(size)
