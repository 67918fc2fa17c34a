"""Queueing a model's launches, as a CUDA graph where that pays.

A graph fixes the addresses, the sizes and the grids of its launches, and takes longer to make than they do.
So steps are captured when they come a second time with the same tensors and sizes, and replayed from then on.

A caller's tensors may lie elsewhere in every call, and a decoder's cache is longer in every call. Most steps
depend on neither. Each run of such steps has graphs of its own, which serve when the whole has none.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from itertools import groupby

from ...module.manifest import Launch, StepCall
from ..driver import Function, Gpu, Resource

# The combinations of tensors and sizes that each run of steps remembers.
_KEPT = 128
# Fewer steps are launched about as fast one by one.
_FEWEST_STEPS = 3


class GpuStep:
    """One step's launches. `bases` and `shapes` are the model's, as the manifest describes them."""

    def __init__(
        self, gpu: Gpu, call: StepCall, launches: Sequence[tuple[Function, Launch]], verdict: int | None
    ) -> None:
        """An assertion's result is copied to the address `verdict`, since later steps reuse its memory."""
        self._gpu, self._call, self._verdict = gpu, call, verdict
        # A step has no block of prepared constants: each is an argument of its own.
        slots = (*call.arguments, call.workspace, call.workspace)
        self._launches = [
            (function, launch, [(slots[slot].base, slots[slot].offset + at) for slot, at in launch.arguments])
            for function, launch in launches
        ]
        #: The positions of the bases and the shapes that it uses.
        self.bases = {each.base for each in slots}
        self.shapes = {position for formula in call.shapes for position in formula.sizes}

    def enqueue(self, bases: Sequence[int], shapes: Sequence[int]) -> None:
        own = [formula.value(shapes) for formula in self._call.shapes]
        for function, launch, places in self._launches:
            if all(grid := launch.grid_at(own)):
                pointers = [bases[base] + offset for base, offset in places]
                self._gpu.launch(function, grid, launch.block, launch.shared_bytes, pointers + own)
        if self._verdict is not None:
            result = self._call.arguments[-1]
            self._gpu.copy(self._verdict, bases[result.base] + result.offset, 1)


class Replayed:
    """Steps in a row, with the graphs that have been made of them."""

    def __init__(self, gpu: Gpu, parts: Sequence[GpuStep | Replayed]) -> None:
        self._gpu, self._parts = gpu, parts
        self.bases: set[int] = set().union(*(part.bases for part in parts))
        self.shapes: set[int] = set().union(*(part.shapes for part in parts))
        # The latest is last. What has come only once has no graph yet.
        self._graphs: dict[tuple[int, ...], Resource | None] = {}

    @staticmethod
    def of(gpu: Gpu, steps: Sequence[GpuStep], given: Container[int]) -> Replayed:
        """`given` are the bases that the caller chooses."""
        parts: list[GpuStep | Replayed] = []
        for is_outer, group in groupby(steps, lambda step: any(base in given for base in step.bases)):
            run = list(group)
            parts += [Replayed(gpu, run)] if _FEWEST_STEPS <= len(run) < len(steps) and not is_outer else run
        return Replayed(gpu, parts)

    def enqueue(self, bases: Sequence[int], shapes: Sequence[int]) -> None:
        def launch_each() -> None:
            for part in self._parts:
                part.enqueue(bases, shapes)

        if self._gpu.is_capturing():  # A graph cannot be launched into another.
            launch_each()
            return
        key = (*[bases[each] for each in self.bases], *[shapes[each] for each in self.shapes])
        if key in self._graphs:
            graph = self._graphs[key] = self._graphs.pop(key) or self._gpu.capture(launch_each)
            self._gpu.replay(graph)
            return
        if len(self._graphs) == _KEPT:
            del self._graphs[next(iter(self._graphs))]
        self._graphs[key] = None
        launch_each()
