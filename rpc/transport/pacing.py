"""Choosing how much of a payload goes into each frame, by how fast the link has proved to be.

A keepalive ping waits behind whatever is already in flight, and gRPC lets a whole frame of each stream be in
flight. Large frames are cheaper to relay, but on a slow link they would hold a ping up until it timed out.
"""

import time

from . import limits

_SMALLEST_BYTES = 64 * limits.KIB
_SECONDS_A_FRAME = 0.25
# Buffers swallow the first few frames at once, however slow the link, so a frame is at most an eighth
# of what has gone before.
_FEWEST_FRAMES = 8


class Pace:
    """The progress of one payload."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._sent = 0

    def advance(self, size: int) -> None:
        self._sent += size

    def frame_bytes(self) -> int:
        frames = max((time.monotonic() - self._start) / _SECONDS_A_FRAME, _FEWEST_FRAMES)
        return min(max(int(self._sent / frames), _SMALLEST_BYTES), limits.CHUNK_BYTES)
