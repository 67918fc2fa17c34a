"""Emitting a tensorized loop with mma.sync.

In the accumulator fragment, lane 4 g + t of a warp holds two rows, chosen by g, of two columns, chosen by t.
(The PTX ISA calls these groupID and threadID_in_group.) So where a schedule already gives each thread such
elements, mma computes just what the thread's own loops would, and only the operands are loaded differently.
Their fragments are made of 8 x 8 matrices, of which a lane holds row g, columns 2 t and 2 t + 1.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

from .....runtime.cuda.target import WARP, GpuTarget
from .....runtime.dtypes import DType
from ....intrinsics import half_factors_of
from ....language.linear import Linear, Variable, within
from ....llvm.values import Values
from ....llvm.writer import Value, literal
from ....loops.program import Buffer, For, Read, Store, stores
from ....stages.refusal import refuse
from ..lowering.statements import Geometry
from .memory import GpuMemory

_FIRST_WITH_DEPTH_16 = 80
_Iteration = dict[Variable, Linear]


@dataclass(frozen=True)
class _Matrix:
    """Element (row, step) is `buffer[offset]`, or 0 where a guard is below 0. `step` is the k index."""

    buffer: Buffer
    offset: Linear
    guards: tuple[Linear, ...]


class TensorCores:
    def __init__(
        self, values: Values, memory: GpuMemory, geometry: Geometry, aliases: Mapping[Variable, Linear | None]
    ) -> None:
        self._values, self._memory, self._geometry = values, memory, geometry
        self._aliases = {variable: form for variable, form in aliases.items() if form is not None}
        self._clamped = aliases.keys() - self._aliases.keys()
        self._warp = Variable("warp", max(geometry.size // WARP, 1))
        self._g, self._t = Variable("g", 8), Variable("t", 4)
        self._row, self._step, self._lane = Variable("row", 8), Variable("step", 8), Variable("lane", WARP)
        thread = self._warp.form * WARP + self._g.form * 4 + self._t.form
        x, y, z = geometry.threads
        self._in_warp = {
            x: thread % x.extent,
            y: thread // x.extent % y.extent,
            z: thread // (x.extent * y.extent),
        }

    def emit(self, loop: For, target: GpuTarget) -> bool:
        """Return False, having written nothing, if the GPU has no instruction for the dtype."""
        *_, last = stores(loop.body)
        factors = half_factors_of(last.value)
        if not factors or (factors[0].dtype is DType.BFLOAT16 and target.capability < _FIRST_WITH_DEPTH_16):
            return False
        inner, store = self._take_apart(loop)
        a, b = self._operands(loop, factors, store)
        rows, columns = (self._iterations(loop, inner, each, other) for each, other in ((a, b), (b, a)))
        if len(rows) * len(columns) != math.prod(each.extent for each in inner):
            self._refuse(loop, "one of the loops inside it moves neither operand")
        indices, thread = self._memory.indices, self._geometry.thread
        for variable, form in (
            (self._warp, thread // WARP),
            (self._lane, thread % WARP),
            (self._g, thread % WARP // 4),
            (self._t, thread % 4),
        ):
            indices.values[variable] = indices.scalar(form)
        row_pairs, column_pairs = (list(zip(each[::2], each[1::2], strict=True)) for each in (rows, columns))
        for first in range(0, loop.stop, 16):
            halves = [{loop.variable: self._step.form + start} for start in (first, first + 8)]
            left = self._load(
                [
                    self._left(a, loop, store, row | half)
                    for pair in row_pairs
                    for half in halves
                    for row in pair
                ]
            )
            right = self._load(
                [self._right(b, loop, store, pair, half) for pair in column_pairs for half in halves]
            )
            for (m, row_pair), (n, column_pair) in itertools.product(
                enumerate(row_pairs), enumerate(column_pairs)
            ):
                cells = [store.offset.substitute(row | column) for row in row_pair for column in column_pair]
                self._multiply(
                    a.dtype, left[4 * m : 4 * m + 4], right[2 * n : 2 * n + 2], store, cells, target
                )
        return True

    def _multiply(
        self,
        dtype: DType,
        a: list[Value],
        b: list[Value],
        store: Store,
        cells: list[Linear],
        target: GpuTarget,
    ) -> None:
        sums = [self._values.read(store.buffer, cell) for cell in cells]
        steps = [(a, b)] if target.capability >= _FIRST_WITH_DEPTH_16 else [(a[:2], b[:1]), (a[2:], b[1:])]
        for left, right in steps:
            sums = self._memory.machine.multiply_matrices(dtype, left, right, sums)
        for cell, total in zip(cells, sums, strict=True):
            self._values.write(store.buffer, cell, total)

    def _take_apart(self, loop: For) -> tuple[list[Variable], Store]:
        inner, body = [], loop.body
        while True:
            match body:
                case (For() as nested,) if nested.mark.is_written_out:
                    inner.append(nested.variable)
                    body = nested.body
                case (Store() as store,):
                    return inner, store
                case _:
                    self._refuse(loop, "it must hold only unrolled loops, with nothing attached to them")

    def _by_lane(self, form: Linear) -> Linear:
        return form.substitute(self._aliases).substitute(self._in_warp)

    def _operands(self, loop: For, factors: Sequence[object], store: Store) -> tuple[Read, Read]:
        """Operand A, which is indexed by the rows, and then operand B, which is indexed by the columns."""
        reads = [each for each in factors if isinstance(each, Read) and not each.gathers]
        if len(reads) < 2 or any(read.buffer.scope == "local" for read in reads):
            self._refuse(loop, "each operand must be read straight from a shared stage or from global memory")
        threads = {self._warp, self._g, self._t}
        used = [self._by_lane(read.offset).variables for read in reads]
        if self._geometry.size % WARP or any(each & self._clamped for each in used):
            self._refuse(loop, "its threads must be whole warps, and fill the block")
        if any(self._by_lane(guard).variables & (threads | self._clamped) for guard in store.guards):
            self._refuse(loop, "the reduction is also spread over threads")
        first, second = (1, 0) if self._t in used[0] or self._g in used[1] else (0, 1)
        if self._t in used[first] or self._g in used[second]:
            self._refuse(loop, "one operand must not depend on lane % 4, and the other not on lane // 4")
        return reads[first], reads[second]

    def _iterations(self, loop: For, inner: list[Variable], operand: Read, other: Read) -> list[_Iteration]:
        own = [variable for variable in inner if variable in operand.offset.variables]
        found = [
            dict(zip(own, map(Linear.of, values), strict=True))
            for values in itertools.product(*(range(variable.extent) for variable in own))
        ]
        if len(found) % 2 or not other.offset.variables.isdisjoint(own):
            self._refuse(loop, "the loops inside it must cover an even number of rows and of columns")
        return found

    def _forms(self, read: Read, loop: For, store: Store, at: _Iteration) -> list[Linear]:
        """The read's offset, followed by its guards."""
        forms = [self._by_lane(form).substitute(at) for form in (read.offset, *read.guards, *store.guards)]
        return [*forms, *within(at[loop.variable], loop.stop)]

    def _left(self, read: Read, loop: For, store: Store, at: _Iteration) -> _Matrix:
        offset, *guards = (
            form.substitute({self._g: self._row.form}) for form in self._forms(read, loop, store, at)
        )
        return _Matrix(read.buffer, offset, tuple(guard for guard in guards if guard.low < 0))

    def _right(
        self, read: Read, loop: For, store: Store, pair: Sequence[_Iteration], half: _Iteration
    ) -> _Matrix:
        """Row 2 t + p of the matrix is what the lanes with that t would read for column p of the pair."""
        row, forms = self._row.form, []
        for even, odd in zip(
            *(self._forms(read, loop, store, column | half) for column in pair), strict=True
        ):
            if (apart := odd - even).terms:
                self._refuse(loop, "the two columns of a pair must lie a fixed distance apart")
            forms.append(even.substitute({self._t: row // 2}) + row % 2 * apart.constant)
        return _Matrix(read.buffer, forms[0], tuple(guard for guard in forms[1:] if guard.low < 0))

    def _load(self, matrices: Sequence[_Matrix]) -> list[Value]:
        words: list[Value] = []
        while rest := matrices[len(words) :]:
            groups = (self._load_together(rest[:count]) for count in (4, 2) if count <= len(rest))
            words += next((group for group in groups if group), []) or [self._load_by_element(rest[0])]
        return words

    def _load_together(self, matrices: Sequence[_Matrix]) -> list[Value] | None:
        """ldmatrix needs rows of 16 aligned bytes in shared memory, along k or, if transposed, across it."""
        first, lane = matrices[0], self._lane.form
        apart = [matrix.offset - first.offset for matrix in matrices]
        if (
            first.buffer.scope != "shared"
            or any(each.guards for each in matrices)
            or any(each.terms for each in apart)
        ):
            return None
        shifts = [each.constant for each in apart] + [0, apart[1].constant] * (len(apart) == 2)
        if shifts[3] != shifts[1] + shifts[2]:
            return None
        for along, across in ((self._step, self._row), (self._row, self._step)):
            if first.offset.stride(along) == 1:
                start = first.offset.substitute({along: Linear.of(0), across: lane % 8})
                start += lane // 8 % 2 * shifts[1] + lane // 16 * shifts[2]
                if (row := self._memory.access(first.buffer, start, 0, 8)).alignment == row.size:
                    return self._memory.machine.load_matrices(row, len(matrices), along is self._row)
        return None

    def _load_by_element(self, matrix: _Matrix) -> Value:
        writer, zero, halves = self._memory.writer, literal(0, "i16"), []
        for step in (self._t.form * 2, self._t.form * 2 + 1):
            at = {self._row: self._g.form, self._step: step}
            guards = [guard.substitute(at) for guard in matrix.guards]
            wanted = all(guard.high >= 0 for guard in guards) and self._memory.indices.test_all(guards)
            mask = wanted if isinstance(wanted, Value) else None
            half = self._memory.load(matrix.buffer, matrix.offset.substitute(at), mask) if wanted else zero
            halves.append(writer.select(mask, half, zero) if mask else half)
        pair = writer.assemble(halves)
        return writer.pure("i32", 1, f"bitcast {pair} to i32", pair)

    @staticmethod
    def _refuse(loop: For, reason: str) -> NoReturn:
        refuse(
            f"loop {loop.variable.name} cannot use the tensor cores: {reason}.",
            "Give lane 4 g + t of each warp an even number of rows by g, and of columns by t.",
        )
