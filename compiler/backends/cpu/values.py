"""Evaluating statements on a processor, where registers are scarce and a strided load may be transposed."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from ....runtime.targets.target import Target
from ...analysis.accesses import TRANSPOSED_COLUMNS, AccessKind, classify_access
from ...analysis.vectors import vector_lanes
from ...llvm.indices import Indices
from ...llvm.values import Values
from ...llvm.writer import FunctionWriter, Value
from ...loops.program import Buffer, For, Read, Store
from .memory import CpuMemory


def spare_registers(target: Target, tile: Buffer) -> int:
    return target.vector_registers - tile.size // vector_lanes(target, tile.dtype)


class CpuValues(Values):
    memory: CpuMemory

    def __init__(self, writer: FunctionWriter) -> None:
        super().__init__(CpuMemory(writer, Indices(writer)))
        #: The unrolled loop directly around the present vector loop, if that holds one unguarded store.
        self.unrolled_loop: For | None = None

    @contextmanager
    def updating(self, tile: Buffer) -> Iterator[None]:
        """Within the block, loaded operands have only the registers that this register tile leaves."""
        spare = spare_registers(self.writer.target, tile)
        self.memory.tile = (tile, max(spare, 4)) if spare > 0 else None
        yield
        self.memory.tile = None

    def store(self, store: Store, mask: Value | None) -> None:
        with self.updating(store.buffer) if store.combiner else nullcontext():
            super().store(store, mask)

    def _read(self, read: Read, gathered: list[Value], mask: Value | None) -> Value:
        if self.memory.tile and not (mask or read.guards or gathered or read.conditional):
            return self.read(read.buffer, read.offset)  # A fast path, which most of a kernel's loads take.
        return super()._read(read, gathered, mask)

    def _load(self, read: Read, mask: Value | None, extra: Value | None) -> Value:
        return self._transposed(read) or super()._load(read, mask, extra)

    def _transposed(self, read: Read) -> Value | None:
        """This iteration's column of a transposing load, or None if the read is of another kind."""
        loop, columns = self.unrolled_loop, TRANSPOSED_COLUMNS
        if self.memory.tile or not loop or loop.stop < columns or read.guards or read.gathers:
            return None
        kind = classify_access(read.offset, self.indices.lane_variable, unrolled=loop.variable)
        iteration = self.indices.values[loop.variable]
        if kind is not AccessKind.TRANSPOSING or not isinstance(iteration, int):
            return None
        # The last group of columns overlaps the one before it, so that it reads nothing past the loop's end.
        column = iteration - min(iteration // columns * columns, loop.stop - columns)
        return self.memory.load_transposed(read.buffer, read.offset - column, column)
