"""Running and timing a kernel's launches on a GPU."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from ..backend import FastCall
from ..counters import NOT_A_CPU, Counters, none_counted
from ..errors import Error
from ..module.arguments import Array
from ..module.manifest import Kernel, Launch
from ..module.timing import Timing, measure
from ..targets.target import Target
from .driver import Gpu, open_gpu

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


class GpuInvocation:
    """A kernel with its tensors on the GPU. Use it inside `gpu.current()`."""

    def __init__(self, gpu: Gpu, target: Target, kernel: Kernel, code: bytes, tensors: Sequence[int]) -> None:
        """`tensors` are the addresses of the inputs, then the outputs."""
        gpu.target.check_runs(target)
        self._gpu = gpu
        self._library = gpu.load(code)
        sizes = kernel.prepared_bytes, kernel.common_bytes
        self._blocks = [gpu.allocate(size) for size in sizes]
        # Fresh memory may hold another kernel's intermediate results, and hide a fault in this one.
        for block, size in zip(self._blocks, sizes, strict=True):
            gpu.fill(int(block), 0xFF, size)
        slots = [*tensors, *map(int, self._blocks)]

        def bound(launch: Launch) -> tuple[Any, ...]:
            function = gpu.function(self._library, launch.symbol, len(launch.arguments), launch.shared_bytes)
            arguments = [slots[slot] + offset for slot, offset in launch.arguments]
            return function, launch.grid, launch.block, launch.shared_bytes, arguments

        self._preparing = [bound(launch) for launch in kernel.launches if launch.prepares]
        self._launches = [bound(launch) for launch in kernel.launches if not launch.prepares]
        self._pause_each_launch = _PAUSE_EACH_LAUNCH

    def prepare(self) -> None:
        for launch in self._preparing:
            self._gpu.launch(*launch)

    def run(self) -> None:
        for launch in self._launches:
            self._gpu.launch(*launch)

    def time(self, calls: int, flush: bool = False) -> float:
        """The mean seconds of a call, by the GPU's clock. With `flush`, each starts with a cold L2."""
        batch = 1 if flush else max(1, _MOST_QUEUED // max(1, len(self._launches)))
        return sum(self._time(min(batch, calls - done), flush) for done in range(0, calls, batch)) / calls

    def _time(self, calls: int, flush: bool) -> float:
        """Queue the calls behind a pause kernel, so that the host's launch overhead is off the clock."""
        gpu = self._gpu
        while True:
            if flush:
                sweep, size = _sweep_buffer(gpu)
                gpu.fill(int(sweep), 0, size)
            pause = min((calls * len(self._launches) + 4) * self._pause_each_launch, _LONGEST_PAUSE)
            gpu.launch(load_pause(gpu)[1], (1, 1, 1), (1, 1, 1), 0, [round(pause * 1e9)])
            start = gpu.mark()
            for _ in range(calls):
                self.run()
            end, late = gpu.mark(), gpu.has_passed(start)
            seconds = gpu.seconds_between(start, end)
            # A long run keeps the GPU busy by itself.
            if not late or pause == _LONGEST_PAUSE or seconds > _LONGEST_PAUSE:
                return seconds
            self._pause_each_launch *= 2


@cache
def load_pause(gpu: Gpu) -> tuple[Any, Any]:
    """The first call may have to start the driver's compiler, which is slow."""
    library = gpu.load(_PAUSE)
    return library, gpu.function(library, "pause", 1, 0)


@cache
def _sweep_buffer(gpu: Gpu) -> tuple[Any, int]:
    size = 4 * gpu.target.l2_bytes
    return gpu.allocate(size), size


class ResidentKernel:
    """A kernel on this machine's first GPU, called with NumPy arrays. See `LoadedKernel`.

    Its bound inputs are uploaded once. Calls from several threads take turns.
    """

    def __init__(self, target: Target, kernel: Kernel, code: bytes, bound: Mapping[str, Array]) -> None:
        self._gpu = open_gpu(0)
        self.fast_calls: list[FastCall] = []  # The copies take far longer than checking in Python does.
        self._lock = threading.Lock()
        self._free = [position for position, each in enumerate(kernel.inputs) if each.name not in bound]
        self._prepares_each_call = any(kernel.inputs[position].constant for position in self._free)
        with self._gpu.current():
            self._tensors = [self._gpu.allocate(each.bytes) for each in kernel.inputs + kernel.outputs]
            for tensor, parameter in zip(self._tensors, kernel.inputs, strict=False):
                if parameter.name in bound:
                    self._gpu.upload(int(tensor), _bytes_of(bound[parameter.name]))
            addresses = [int(tensor) for tensor in self._tensors]
            self._invocation = GpuInvocation(self._gpu, target, kernel, code, addresses)
            if not self._prepares_each_call:
                self._invocation.prepare()

    def __del__(self) -> None:
        """Unless the context is current, pycuda frees memory only in the thread that first used the GPU."""
        if "_tensors" in vars(self):
            with suppress(Error), self._gpu.current():
                vars(self).clear()

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], threads: int | None) -> None:
        with self._lock, self._gpu.current():
            self._upload(inputs)
            self._invocation.run()
            for tensor, output in zip(self._tensors[len(inputs) :], outputs, strict=True):
                self._gpu.download(_bytes_of(output), int(tensor))

    def time(self, inputs: Sequence[Array], *, threads: int | None, flush: bool, seconds: float) -> Timing:
        with self._lock, self._gpu.current():
            self._upload(inputs)
            return measure(lambda calls: self._invocation.time(calls, flush), seconds=seconds, flush=flush)

    def count(self, inputs: Sequence[Array], *, threads: int | None, flush: bool, calls: int) -> Counters:
        return none_counted(NOT_A_CPU)

    def count_steps(self, inputs: Sequence[Array], *, threads: int | None, calls: int) -> list[Counters]:
        return []

    def _upload(self, inputs: Sequence[Array]) -> None:
        for position in self._free:
            self._gpu.upload(int(self._tensors[position]), _bytes_of(inputs[position]))
        if self._prepares_each_call:
            self._invocation.prepare()


def _bytes_of(array: Array) -> memoryview:
    # bfloat16 cannot cross the buffer protocol as itself.
    return array.reshape(-1).view(np.uint8).data
