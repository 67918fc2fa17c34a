"""Emitting a tensorized loop with mma.sync. operands.py says which element belongs in which register."""

import itertools
from collections.abc import Sequence

from .....runtime.cuda.target import WARP, GpuTarget
from .....runtime.dtypes import DType
from ....language.linear import Linear
from ....llvm.elements import storage_type
from ....llvm.values import Values
from ....llvm.writer import Value
from ..lowering.statements import Geometry
from .memory import GpuMemory
from .operands import AMPERE, ROW_BYTES, Matrix, MatrixLoad, Operands


class TensorCores:
    def __init__(self, values: Values, memory: GpuMemory, operands: Operands, target: GpuTarget) -> None:
        self._values, self._memory, self._operands, self._target = values, memory, operands, target

    def emit(self, geometry: Geometry) -> None:
        operands, indices, thread = self._operands, self._memory.indices, geometry.thread
        for variable, form in (
            (operands.warp, thread // WARP),
            (operands.lane, thread % WARP),
            (operands.g, thread % WARP // 4),
            (operands.t, thread % 4),
        ):
            indices.values[variable] = indices.scalar(form)
        for first in operands.steps:
            left = self._words(operands.left(first, operands.row_pairs))
            right = self._words(operands.right(first, operands.column_pairs))
            for (m, rows), (n, columns) in itertools.product(
                enumerate(operands.row_pairs), enumerate(operands.column_pairs)
            ):
                cells = [operands.store.offset.substitute(row | column) for row in rows for column in columns]
                self._multiply(left[4 * m : 4 * m + 4], right[2 * n : 2 * n + 2], cells)

    def _multiply(self, a: list[Value], b: list[Value], cells: list[Linear]) -> None:
        """A row that is alone stands in for the other too, whose results are dropped."""
        operands, multiply = self._operands, self._memory.machine.multiply_matrices
        buffer, dtypes = operands.store.buffer, (operands.a.dtype, operands.b.dtype)
        sums = [self._values.read(buffer, cell) for cell in cells] * (4 // len(cells))
        if self._target.capability >= AMPERE:
            sums = multiply(dtypes, a, b, sums)
        else:
            for left, right in ((a[:2], b[:1]), (a[2:], b[1:])):
                if buffer.dtype.is_float:
                    sums = multiply(dtypes, left, right, sums)
                else:
                    sums = multiply(dtypes, left[:1], right, sums[:2]) + multiply(
                        dtypes, left[1:], right, sums[2:]
                    )
        for cell, total in zip(cells, sums, strict=False):
            self._values.write(buffer, cell, total)

    def _words(self, matrices: Sequence[Matrix]) -> list[Value]:
        words = [word for load in self._operands.loads(matrices) for word in self._load(load)]
        if matrices[0].buffer.dtype is DType.FLOAT32:
            return list(map(self._memory.machine.round_to_tf32, words))
        return words

    def _load(self, load: MatrixLoad) -> list[Value]:
        memory, buffer = self._memory, load.matrices[0].buffer
        if load.start is not None:
            row = memory.access(buffer, load.start, 0, ROW_BYTES // buffer.dtype.bytes)
            return memory.machine.load_matrices(row, len(load.matrices), load.transposed)
        word = memory.writer.assemble(list(map(self._element, self._operands.elements(load.matrices[0]))))
        return [memory.writer.pure("i32", 1, f"bitcast {word} to i32", word)]

    def _element(self, element: Matrix) -> Value:
        memory, zero = self._memory, Value("zeroinitializer", storage_type(element.buffer.dtype))
        wanted = all(guard.high >= 0 for guard in element.guards) and memory.indices.test_all(element.guards)
        if isinstance(wanted, Value):
            return memory.writer.select(wanted, memory.load(element.buffer, element.offset, wanted), zero)
        return memory.load(element.buffer, element.offset) if wanted else zero
