"""Running and timing a kernel's launches on a GPU."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from functools import cache, cached_property

import numpy as np

from ..backend import FastCall
from ..counters import NOT_A_CPU, Counters, none_counted
from ..module.arguments import Array
from ..module.manifest import Kernel, Launch
from ..module.timing import Timing, measure
from ..module.updating import new_outputs
from ..targets.target import Target
from .driver import Dimensions, Function, Gpu, Resource, Turns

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
        shapes = len(
            kernel.shapes if not kernel.sizes else kernel.at([size.most for size in kernel.sizes]).shapes
        )

        def function(launch: Launch) -> Function:
            parameters = len(launch.arguments) + (0 if launch.prepares else shapes)
            return gpu.function(self._library, launch.symbol, parameters, launch.shared_bytes)

        self._functions = [(function(launch), launch) for launch in kernel.launches]
        self._storage = kernel.storage
        self._launches: list[tuple[Function, Launch, Dimensions]] = []
        self.point_at(tensors)
        if not kernel.sizes:
            self.follow(kernel)
        self._pause_each_launch = _PAUSE_EACH_LAUNCH

    def point_at(self, tensors: Sequence[int]) -> None:
        """From now on, use the inputs and outputs at these addresses."""
        self._slots = [*(tensors[position] for position in self._storage), *map(int, self._blocks)]

    def follow(self, kernel: Kernel) -> None:
        """Run at the sizes of this kernel, which came from `Kernel.at`. A grid with no blocks is left out."""
        self._shapes = kernel.shapes
        self._launches = [
            (function, launch, grid)
            for function, launch in self._functions
            if not launch.prepares and all(grid := launch.grid_at(kernel.size_values))
        ]

    def prepare(self) -> None:
        for function, launch in self._functions:
            if launch.prepares:
                self._launch(function, launch, launch.grid, ())

    def run(self) -> None:
        for each in self._launches:
            self._launch(*each, self._shapes)

    def _launch(self, function: Function, launch: Launch, grid: Dimensions, shapes: Sequence[int]) -> None:
        pointers = [self._slots[slot] + offset for slot, offset in launch.arguments]
        self._gpu.launch(function, grid, launch.block, launch.shared_bytes, [*pointers, *shapes])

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
            gpu.launch(load_pause(gpu), (1, 1, 1), (1, 1, 1), 0, [round(pause * 1e9)])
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
def load_pause(gpu: Gpu) -> Function:
    """The first call may have to start the driver's compiler, which is slow."""
    return gpu.function(gpu.load(_PAUSE), "pause", 1, 0)


@cache
def _sweep_buffer(gpu: Gpu) -> tuple[Resource, int]:
    size = 4 * gpu.target.l2_bytes
    return gpu.allocate(size), size


class _Residence:
    """A kernel's code, workspace and bound inputs on a GPU. Use it inside `turns.take()`."""

    def __init__(
        self, gpu: Gpu, target: Target, kernel: Kernel, code: bytes, bound: Mapping[str, Array]
    ) -> None:
        self.gpu, self.turns, self._kernel = gpu, Turns(gpu), kernel
        self._free = [position for position, each in enumerate(kernel.inputs) if each.name not in bound]
        self._prepares_each_call = any(kernel.inputs[position].constant for position in self._free)
        self._followed = kernel
        with self.turns.take():
            self._bound = {
                position: gpu.allocate(each.bytes)
                for position, each in enumerate(kernel.inputs)
                if each.name in bound
            }
            for position, memory in self._bound.items():
                gpu.upload(int(memory), bytes_of(bound[kernel.inputs[position].name]))
            addresses = self._with_bound([0] * len(kernel.storage))
            self.invocation = GpuInvocation(gpu, target, kernel, code, addresses)
            if not self._prepares_each_call:
                self.invocation.prepare()
            gpu.wait()  # A graph that captures the first call cannot wait for this.

    @cached_property
    def tensors(self) -> list[Resource]:
        """Room for the copies of arrays from the host, at the kernel's capacity."""
        kernel = self._kernel
        return [
            self.gpu.allocate(each.bytes if kernel.storage[at] == at and at not in self._bound else 0)
            for at, each in enumerate(kernel.inputs + kernel.outputs)
        ]

    def upload(self, kernel: Kernel, arrays: Sequence[Array]) -> None:
        """Get ready for a call with these inputs and outputs. On the GPU, they are dense."""
        for position in (kernel.storage[each] for each in self._free):
            self.gpu.upload(int(self.tensors[position]), bytes_of(np.ascontiguousarray(arrays[position])))
        self.aim(kernel, list(map(int, self.tensors)))

    def aim(self, kernel: Kernel, addresses: Sequence[int]) -> None:
        """Get ready for a call on tensors that are on the GPU."""
        self.invocation.point_at(self._with_bound(addresses))
        if kernel is not self._followed:
            self.invocation.follow(kernel)
            self._followed = kernel
        if self._prepares_each_call:
            self.invocation.prepare()

    def _with_bound(self, addresses: Sequence[int]) -> Sequence[int]:
        if not self._bound:
            return addresses
        return [int(self._bound.get(position, each)) for position, each in enumerate(addresses)]


class ResidentKernel:
    """A kernel on one of this machine's GPUs. See `LoadedKernel`.

    Its bound inputs are uploaded once. Calls from several threads or streams take turns.
    """

    def __init__(
        self, gpu: Gpu, target: Target, kernel: Kernel, code: bytes, bound: Mapping[str, Array]
    ) -> None:
        self.fast_calls: list[FastCall] = []  # The copies take far longer than checking in Python does.
        self._kernel, self._residence = kernel, _Residence(gpu, target, kernel, code, bound)

    def enqueue(self, addresses: Sequence[int], stream: int) -> None:
        """Queue a call on the dense inputs and outputs at these addresses. A bound input's is ignored."""
        residence = self._residence
        with residence.turns.take(stream):
            residence.aim(self._kernel, addresses)
            residence.invocation.run()

    def at(self, kernel: Kernel) -> ResidentKernel:
        fixed = copy.copy(self)
        fixed._kernel = kernel
        return fixed

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], threads: int | None) -> None:
        residence = self._residence
        with residence.turns.take():
            residence.upload(self._kernel, [*inputs, *outputs])
            residence.invocation.run()
            for tensor, output in zip(residence.tensors[len(inputs) :], outputs, strict=True):
                dense = output if output.flags.c_contiguous else np.empty(output.shape, output.dtype)
                residence.gpu.download(bytes_of(dense), int(tensor))
                if dense is not output:
                    output[...] = dense

    def time(self, inputs: Sequence[Array], *, threads: int | None, flush: bool, seconds: float) -> Timing:
        residence = self._residence
        with residence.turns.take():
            residence.upload(self._kernel, [*inputs, *new_outputs(self._kernel, inputs)])
            return measure(
                lambda calls: residence.invocation.time(calls, flush), seconds=seconds, flush=flush
            )

    def count(self, inputs: Sequence[Array], *, threads: int | None, flush: bool, calls: int) -> Counters:
        return none_counted(NOT_A_CPU)

    def count_steps(self, inputs: Sequence[Array], *, threads: int | None, calls: int) -> list[Counters]:
        return []


def bytes_of(array: Array) -> memoryview:
    # bfloat16 cannot cross the buffer protocol as itself.
    return array.reshape(-1).view(np.uint8).data
