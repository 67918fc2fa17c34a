"""Timing work on a GPU by its own clock."""

import time
from collections.abc import Callable
from functools import cache

from .driver import Function, Gpu, Resource

# The driver's queue holds about a thousand launches. Past that, a launch would wait for the pause to end.
_MOST_QUEUED = 256
_PAUSE_EACH_LAUNCH, _LONGEST_PAUSE = 20e-6, 0.05

# A kernel that spins for so many nanoseconds, to hold the stream while the timed launches are queued.
_PAUSE = b"""
.version 6.3
.target sm_75
.address_size 64
.visible .entry pause(.param .u64 nanoseconds)
{
    .reg .pred %early;
    .reg .u64 %end, %now;
    ld.param.u64 %end, [nanoseconds];
    mov.u64 %now, %globaltimer;
    add.u64 %end, %end, %now;
again:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %early, %now, %end;
    @%early bra again;
    ret;
}
"""


class Stopwatch:
    """Use it inside `gpu.current()`. With `flush`, each call starts with a cold L2."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._pause_each_launch = gpu, _PAUSE_EACH_LAUNCH

    def time(
        self, enqueue: Callable[[], None], launches: int, calls: int, flush: bool, *, may_repeat: bool
    ) -> float:
        """The mean seconds of a call of so many launches, with the host's overhead off the clock.

        Calls that the host queued too slowly are made again, unless they must not be, as when they update an
        input.
        """
        batch = 1 if flush else max(1, _MOST_QUEUED // max(1, launches))
        counts = (min(batch, calls - done) for done in range(0, calls, batch))
        return sum(self._time(enqueue, launches, count, flush, may_repeat) for count in counts) / calls

    def time_with_host(self, run: Callable[[], None], calls: int, flush: bool) -> float:
        """The mean seconds of a call that the host takes part in, by the host's clock."""
        total = 0.0
        for _ in range(calls):
            if flush:
                self._flush()
            self._gpu.wait()
            started = time.perf_counter()
            run()
            self._gpu.wait()
            total += time.perf_counter() - started
        return total / calls

    def pause(self, launches: int) -> float:
        """Hold the stream while the host queues so many launches. Returns the seconds that it will."""
        seconds = min((launches + 4) * self._pause_each_launch, _LONGEST_PAUSE)
        self._gpu.launch(load_pause(self._gpu), (1, 1, 1), (1, 1, 1), 0, [round(seconds * 1e9)])
        return seconds

    def _time(
        self, enqueue: Callable[[], None], launches: int, calls: int, flush: bool, may_repeat: bool
    ) -> float:
        gpu = self._gpu
        while True:
            if flush:
                self._flush()
            pause, start = self.pause(calls * launches), gpu.mark()
            for _ in range(calls):
                enqueue()
            end, late = gpu.mark(), gpu.has_passed(start)
            seconds = gpu.seconds_between(start, end)
            # A long run keeps the GPU busy by itself.
            if not late or pause == _LONGEST_PAUSE or seconds > _LONGEST_PAUSE:
                return seconds
            self._pause_each_launch *= 2
            if not may_repeat:
                return seconds

    def _flush(self) -> None:
        sweep, size = _sweep_buffer(self._gpu)
        self._gpu.fill(int(sweep), 0, size)


@cache
def load_pause(gpu: Gpu) -> Function:
    """The first call may have to start the driver's compiler, which is slow."""
    return gpu.function(gpu.load(_PAUSE), "pause", 1, 0)


@cache
def _sweep_buffer(gpu: Gpu) -> tuple[Resource, int]:
    size = 4 * gpu.target.l2_bytes
    return gpu.allocate(size), size
