"""Running and timing a kernel's launches on a GPU."""

from __future__ import annotations

import copy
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
from ..module.updating import new_outputs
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
        slots = [*(tensors[position] for position in kernel.storage), *map(int, self._blocks)]
        shapes = len(
            kernel.shapes if not kernel.sizes else kernel.at([size.most for size in kernel.sizes]).shapes
        )

        def bound(launch: Launch) -> tuple[Any, Launch, list[int]]:
            parameters = len(launch.arguments) + (0 if launch.prepares else shapes)
            function = gpu.function(self._library, launch.symbol, parameters, launch.shared_bytes)
            return function, launch, [slots[slot] + offset for slot, offset in launch.arguments]

        self._functions = [bound(launch) for launch in kernel.launches]
        self._preparing = [
            (function, launch.grid, launch.block, launch.shared_bytes, pointers)
            for function, launch, pointers in self._functions
            if launch.prepares
        ]
        self._launches: list[tuple[Any, ...]] = []
        if not kernel.sizes:
            self.follow(kernel)
        self._pause_each_launch = _PAUSE_EACH_LAUNCH

    def follow(self, kernel: Kernel) -> None:
        """Run at the sizes of this kernel, which came from `Kernel.at`. A grid with no blocks is left out."""
        self._launches = [
            (function, grid, launch.block, launch.shared_bytes, [*pointers, *kernel.shapes])
            for function, launch, pointers in self._functions
            if not launch.prepares and all(grid := launch.grid_at(kernel.size_values))
        ]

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


class _Residence:
    """A kernel's code and tensors on this machine's first GPU, with room for its capacity."""

    def __init__(self, target: Target, kernel: Kernel, code: bytes, bound: Mapping[str, Array]) -> None:
        self.gpu, self.lock = open_gpu(0), threading.Lock()
        self._free = [position for position, each in enumerate(kernel.inputs) if each.name not in bound]
        self._prepares_each_call = any(kernel.inputs[position].constant for position in self._free)
        with self.gpu.current():
            self.tensors = [
                self.gpu.allocate(each.bytes if kernel.storage[position] == position else 0)
                for position, each in enumerate(kernel.inputs + kernel.outputs)
            ]
            for tensor, parameter in zip(self.tensors, kernel.inputs, strict=False):
                if parameter.name in bound:
                    self.gpu.upload(int(tensor), _bytes_of(bound[parameter.name]))
            self.invocation = GpuInvocation(self.gpu, target, kernel, code, list(map(int, self.tensors)))
            if not self._prepares_each_call:
                self.invocation.prepare()

    def __del__(self) -> None:
        """Unless the context is current, pycuda frees memory only in the thread that first used the GPU."""
        if "tensors" in vars(self):
            with suppress(Error), self.gpu.current():
                vars(self).clear()

    def upload(self, kernel: Kernel, arrays: Sequence[Array]) -> None:
        """Get ready for a call with these inputs and outputs. On the GPU, they are dense."""
        for position in (kernel.storage[each] for each in self._free):
            self.gpu.upload(int(self.tensors[position]), _bytes_of(np.ascontiguousarray(arrays[position])))
        if kernel.size_values:
            self.invocation.follow(kernel)
        if self._prepares_each_call:
            self.invocation.prepare()


class ResidentKernel:
    """A kernel on this machine's first GPU, called with NumPy arrays. See `LoadedKernel`.

    Its bound inputs are uploaded once. Calls from several threads take turns.
    """

    def __init__(self, target: Target, kernel: Kernel, code: bytes, bound: Mapping[str, Array]) -> None:
        self.fast_calls: list[FastCall] = []  # The copies take far longer than checking in Python does.
        self._kernel, self._residence = kernel, _Residence(target, kernel, code, bound)

    def at(self, kernel: Kernel) -> ResidentKernel:
        fixed = copy.copy(self)
        fixed._kernel = kernel
        return fixed

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], threads: int | None) -> None:
        residence = self._residence
        with residence.lock, residence.gpu.current():
            residence.upload(self._kernel, [*inputs, *outputs])
            residence.invocation.run()
            for tensor, output in zip(residence.tensors[len(inputs) :], outputs, strict=True):
                dense = output if output.flags.c_contiguous else np.empty(output.shape, output.dtype)
                residence.gpu.download(_bytes_of(dense), int(tensor))
                if dense is not output:
                    output[...] = dense

    def time(self, inputs: Sequence[Array], *, threads: int | None, flush: bool, seconds: float) -> Timing:
        residence = self._residence
        with residence.lock, residence.gpu.current():
            residence.upload(self._kernel, [*inputs, *new_outputs(self._kernel, inputs)])
            return measure(
                lambda calls: residence.invocation.time(calls, flush), seconds=seconds, flush=flush
            )

    def count(self, inputs: Sequence[Array], *, threads: int | None, flush: bool, calls: int) -> Counters:
        return none_counted(NOT_A_CPU)

    def count_steps(self, inputs: Sequence[Array], *, threads: int | None, calls: int) -> list[Counters]:
        return []


def _bytes_of(array: Array) -> memoryview:
    # bfloat16 cannot cross the buffer protocol as itself.
    return array.reshape(-1).view(np.uint8).data
