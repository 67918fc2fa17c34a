"""Running and timing a kernel's launches on a GPU."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

import numpy as np

from ..backend import FastCall
from ..counters import NOT_A_CPU, Counters, none_counted
from ..module.arguments import Array
from ..module.file import Contents
from ..module.manifest import Kernel, Launch
from ..module.timing import Timing, measure
from ..module.updating import new_outputs
from ..targets.target import Target
from .driver import Dimensions, Function, Gpu, Resource, Turns
from .models.invocation import ModelInvocation
from .timing import Stopwatch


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
        self._stopwatch, self._may_repeat = Stopwatch(gpu), not kernel.updates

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

    def run(self, threads: int | None = None) -> None:
        """Only a model has a use for `threads`, in its steps on the CPU."""
        for each in self._launches:
            self._launch(*each, self._shapes)

    def _launch(self, function: Function, launch: Launch, grid: Dimensions, shapes: Sequence[int]) -> None:
        pointers = [self._slots[slot] + offset for slot, offset in launch.arguments]
        self._gpu.launch(function, grid, launch.block, launch.shared_bytes, [*pointers, *shapes])

    def time(self, calls: int, flush: bool = False, threads: int | None = None) -> float:
        """The mean seconds of a call, by the GPU's clock. With `flush`, each starts with a cold L2."""
        return self._stopwatch.time(self.run, len(self._launches), calls, flush, may_repeat=self._may_repeat)


def invocation_of(gpu: Gpu, contents: Contents, tensors: Sequence[int]) -> GpuInvocation | ModelInvocation:
    """For a module of one kernel, or a model."""
    (kernel,) = contents.kernels
    if kernel.plan:
        return ModelInvocation(gpu, contents, tensors)
    return GpuInvocation(gpu, contents.target, kernel, contents.code, tensors)


class _Residence:
    """A kernel's code, workspace and bound inputs on a GPU. Use it inside `turns.take()`."""

    def __init__(self, gpu: Gpu, contents: Contents, bound: Mapping[str, Array]) -> None:
        (kernel,) = contents.kernels
        self.gpu, self.turns, self._kernel = gpu, Turns(gpu), kernel
        self._free = [position for position, each in enumerate(kernel.inputs) if each.name not in bound]
        self._prepares_each_call = any(kernel.inputs[position].constant for position in self._free)
        self._followed = kernel
        self._rooms: dict[int, Resource] = {}
        with self.turns.take():
            self._bound = {
                position: gpu.allocate(each.bytes)
                for position, each in enumerate(kernel.inputs)
                if each.name in bound
            }
            for position, memory in self._bound.items():
                gpu.upload(int(memory), bytes_of(bound[kernel.inputs[position].name]))
            addresses = self._with_bound([0] * len(kernel.storage))
            self.invocation = invocation_of(gpu, contents, addresses)
            if not self._prepares_each_call:
                self.invocation.prepare()
            gpu.wait()  # A graph that captures the first call cannot wait for this.

    def room(self, position: int) -> int:
        """The address for the copy of an array from the host. It has room for the kernel's capacity."""
        if position not in self._rooms:
            parameters = self._kernel.inputs + self._kernel.outputs
            self._rooms[position] = self.gpu.allocate(parameters[position].bytes)
        return int(self._rooms[position])

    def upload(self, kernel: Kernel, tensors: Sequence[Array | Resource]) -> None:
        """Get ready for a call with these inputs and outputs. The copy of an array is dense."""
        addresses = [
            int(tensor) if isinstance(tensor := self._bound.get(at, tensors[at]), Resource) else self.room(at)
            for at in kernel.storage
        ]
        for position in (kernel.storage[each] for each in self._free):
            if not isinstance(array := tensors[position], Resource):
                self.gpu.upload(addresses[position], bytes_of(np.ascontiguousarray(array)))
        self.aim(kernel, addresses)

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

    def __init__(self, gpu: Gpu, contents: Contents, bound: Mapping[str, Array]) -> None:
        self.fast_calls: list[FastCall] = []  # The copies take far longer than checking in Python does.
        self.gpu, self._kernel, self._residence = gpu, contents.kernels[0], _Residence(gpu, contents, bound)

    def enqueue(self, addresses: Sequence[int], stream: int, threads: int | None = None) -> None:
        """Queue a call on the dense inputs and outputs at these addresses. A bound input's is ignored."""
        residence = self._residence
        with residence.turns.take(stream):
            residence.aim(self._kernel, addresses)
            residence.invocation.run(threads)

    def at(self, kernel: Kernel) -> ResidentKernel:
        fixed = copy.copy(self)
        fixed._kernel = kernel
        return fixed

    def run(
        self, inputs: Sequence[Array | Resource], outputs: Sequence[Array | Resource], threads: int | None
    ) -> None:
        """A tensor of the state is on the GPU already, and stays there."""
        residence = self._residence
        with residence.turns.take():
            residence.upload(self._kernel, [*inputs, *outputs])
            residence.invocation.run(threads)
            for position, output in enumerate(outputs, len(inputs)):
                if isinstance(output, Resource):
                    continue
                dense = output if output.flags.c_contiguous else np.empty(output.shape, output.dtype)
                residence.gpu.download(bytes_of(dense), residence.room(position))
                if dense is not output:
                    output[...] = dense

    def time(self, inputs: Sequence[Array], *, threads: int | None, flush: bool, seconds: float) -> Timing:
        residence = self._residence
        with residence.turns.take():
            residence.upload(self._kernel, [*inputs, *new_outputs(self._kernel, inputs)])
            return measure(
                lambda calls: residence.invocation.time(calls, flush, threads), seconds=seconds, flush=flush
            )

    def count(self, inputs: Sequence[Array], *, threads: int | None, flush: bool, calls: int) -> Counters:
        return none_counted(NOT_A_CPU)

    def count_steps(self, inputs: Sequence[Array], *, threads: int | None, calls: int) -> list[Counters]:
        return []


def bytes_of(array: Array) -> memoryview:
    # bfloat16 cannot cross the buffer protocol as itself.
    return array.reshape(-1).view(np.uint8).data
