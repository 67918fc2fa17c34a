"""Emitting the microkernel: the unrolled updates of a register tile, which are most of a kernel's code."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from ...analysis.vectors import vector_lanes
from ...llvm.writer import Value
from ...loops.effects import Effect
from ...loops.program import For, Store
from ...stages.stage import LoopKind
from .values import CpuValues, spare_registers


@dataclass(frozen=True)
class TileUpdate:
    """Unrolled loops around a vector loop, around one unguarded store that accumulates."""

    unrolled: tuple[For, ...]
    vector: For
    store: Store

    @staticmethod
    def at(loop: For, values: CpuValues) -> TileUpdate | None:
        """None if the loop is anything else, or if the tile is too large for the registers."""
        unrolled = []
        while loop.mark is LoopKind.UNROLLED and len(loop.body) == 1 and isinstance(loop.body[0], For):
            unrolled.append(loop)
            loop = loop.body[0]
        match loop:
            case For(mark=LoopKind.VECTORIZED, limits=(), body=(Store(guards=(), combiner=str()) as store,)):
                update = TileUpdate(tuple(unrolled), loop, store)
                fits = spare_registers(values.writer.target, store.buffer) > 0
                fits = fits and not isinstance(store.value, Effect)
                return update if fits and update._has_disjoint_accumulators else None
        return None

    @property
    def _has_disjoint_accumulators(self) -> bool:
        """Whether any two accumulator vectors are the same or disjoint, and no operand reads them."""
        offset, lanes = self.store.offset, self.vector.variable
        rows = offset.part(lambda atom: atom is not lanes)
        return (
            offset.stride(lanes) == 1
            and rows.step % lanes.extent == 0
            and all(read.buffer is not self.store.buffer for read in self.store.accesses[1:])
        )

    def is_reduction(self, loop: For) -> bool:
        """Whether it is a reduction loop: every iteration updates the same accumulators."""
        return loop.variable not in self.store.offset.variables

    def rolled(self) -> For | None:
        """The nest with its outermost loop serial, if that is a reduction loop."""
        return (
            replace(self.unrolled[0], mark=LoopKind.SERIAL) if self.is_reduction(self.unrolled[0]) else None
        )

    def emit(self, values: CpuValues) -> None:
        """Each accumulator is loaded before its first update and stored after its last."""
        indices, vector, store = values.indices, self.vector, self.store
        width = vector_lanes(values.writer.target, store.buffer.dtype)
        variables = [loop.variable for loop in self.unrolled]
        steps = [loop for loop in self.unrolled if self.is_reduction(loop)]
        totals: dict[Value, Value] = {}
        with values.updating(store.buffer):
            for point in itertools.product(*(range(loop.start, loop.stop) for loop in self.unrolled)):
                indices.values.update(zip(variables, point, strict=True))
                last = all(indices.values[loop.variable] == loop.stop - 1 for loop in steps)
                for first in range(vector.start, vector.stop, width):
                    with indices.vector(vector.variable, first, min(width, vector.stop - first)):
                        cell = values.memory.address(store.buffer, store.offset)
                        totals[cell] = values.result(store, None, totals.get(cell))
                        if last:
                            values.write(store.buffer, store.offset, totals[cell])
        for variable in (*variables, vector.variable):
            indices.values.pop(variable, None)
