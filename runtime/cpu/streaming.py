"""Timing a kernel as it runs inside a model: with cold weights and warm activations.

Between two uses of a layer's weights, all the model's other weights pass through the caches. So each timed
call here reads another copy of the constants, and a copy's turn comes again only after that many bytes. The
weights then come from whichever level of memory they would in the model, which a flush could not arrange.
"""

from functools import lru_cache

import numpy as np

from ..counters import Counters
from ..module.arguments import Array, aligned_bytes
from ..module.manifest import ALIGNMENT
from ..targets.host import host_target
from .counting import Timer, count_calls
from .running import CpuInvocation

# Limits on the copies of one kernel's constants. Reading a shared buffer makes up for the rest of the model.
_MOST_COPIES, _MOST_COPIED_BYTES = 256, 16 << 20


class StreamedCalls:
    def __init__(self, invocation: CpuInvocation, streamed_bytes: int) -> None:
        """`streamed_bytes` pass through the caches between two uses of the constants."""
        self._frame = frame = invocation._frame
        self._tensors = tensors = invocation._tensors
        target = host_target()
        # Past twice the caches' size, more bytes would make nothing colder.
        distance = min(streamed_bytes, 2 * (target.l3_bytes + target.cores * target.l2_bytes))
        constants = [position for position, each in enumerate(frame._kernel.inputs) if each.constant]
        # A constant is read either packed or in place.
        read = max(frame.prepared.nbytes, sum(tensors[position].nbytes for position in constants), 1)
        self._count = max(1, min(min(distance, _MOST_COPIED_BYTES) // read, _MOST_COPIES))
        self._constants = {position: _copies(tensors[position], self._count) for position in constants}
        self._prepared = _copies(frame.prepared, self._count)
        self._others = _other_weights(distance)[: max(0, distance - self._count * read)]
        self._next = 0

    def time(self, calls: int, flush: bool = False) -> float:
        """The mean seconds of one call."""
        return sum(self._time_one(flush, self._frame.time) for _ in range(calls)) / calls

    def count(self, calls: int, flush: bool = False) -> Counters:
        return count_calls(self._frame, lambda time: [self._time_one(flush, time) for _ in range(calls)])

    def _time_one(self, flush: bool, time: Timer) -> float:
        frame, number = self._frame, self._next
        self._next = (number + 1) % self._count
        if number == 0:
            self._others[::ALIGNMENT].max(initial=0)
            # That has evicted the activations too, and idle threads may have gone to sleep.
            frame.point_at(self._tensors)
            frame.point_at_prepared(frame.prepared)
            frame.run()
        tensors = list(self._tensors)
        for position, copies in self._constants.items():
            tensors[position] = copies[number]
        frame.point_at(tensors)
        frame.point_at_prepared(self._prepared[number])
        return time(1, tensors, flush)


def _copies(array: Array, count: int) -> Array:
    """A row of bytes for each copy, which starts on a cache line."""
    content = array.reshape(-1).view(np.uint8)
    stride = max(-(-len(content) // ALIGNMENT), 1) * ALIGNMENT
    rows = aligned_bytes(count * stride).reshape(count, stride)
    rows[:, : len(content)] = content
    return rows


@lru_cache(maxsize=1)
def _other_weights(size: int) -> Array:
    buffer = aligned_bytes(size)
    buffer.fill(1)  # Untouched pages all map to one page of zeros, which would evict nothing.
    return buffer
