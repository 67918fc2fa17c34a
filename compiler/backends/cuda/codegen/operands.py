"""Where the operands of a tensorized loop lie, as the matrices that mma.sync's fragments are made of.

In the accumulator fragment, lane 4 g + t of a warp holds two rows, chosen by g, of two columns, chosen by t.
(The PTX ISA calls these groupID and threadID_in_group.) So where a schedule already gives each thread such
elements, mma computes just what the thread's own loops would, and only the operands are loaded differently.

Whatever the dtype, an operand's fragment is made of matrices with 8 rows of 16 bytes along k. A lane holds
word t of row g of each. Code generation loads by this analysis and the search's estimate counts by it.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from .....runtime.cuda.target import WARP, GpuTarget
from .....runtime.dtypes import DType
from .....runtime.errors import ScheduleError
from ....intrinsics import matrix_factors_of
from ....language.linear import Linear, Variable, within
from ....loops.program import Buffer, For, Read, Store, stores
from ....stages.refusal import refuse
from ..lowering.fragments import Fragment
from ..lowering.statements import Geometry

ROW_BYTES = 16
#: The first architecture with mma for bfloat16 and TF32, and whose mma takes two matrices along k.
AMPERE = 80
#: The values of the loops inside the tensorized one.
Iteration = dict[Variable, Linear]
#: The threadIdx that each bound loop's variable equals; None if the loop is shorter than the block.
Aliases = Mapping[Variable, Linear | None]


@dataclass(frozen=True)
class Matrix:
    """Element (row, step) is `buffer[offset]`, or 0 where a guard is below 0. `step` is the k index."""

    buffer: Buffer
    offset: Linear
    guards: tuple[Linear, ...]


class MatrixLoad(NamedTuple):
    """Some matrices, and the offset that each lane gives ldmatrix; None for one that is loaded by element."""

    matrices: Sequence[Matrix]
    start: Linear | None = None
    transposed: bool = False


def has_tensor_cores(target: GpuTarget, dtype: DType) -> bool:
    """Whether the GPU has an mma for operands of this dtype. float32 stands for TF32."""
    return target.capability >= AMPERE or dtype not in (DType.BFLOAT16, DType.FLOAT32)


def find_operands(loop: For, target: GpuTarget, geometry: Geometry, aliases: Aliases) -> "Operands | None":
    """None if the loop is not one for this GPU's tensor cores."""
    *_, last = stores(loop.body)
    factors = matrix_factors_of(last.value)
    if not factors or not has_tensor_cores(target, factors[0].dtype):
        for fragment in (each for each in factors or () if isinstance(each, Fragment)):
            refuse(
                f"only tensor cores can read {fragment.buffer.name} from other threads' registers, and "
                f"'{target}' has none for {fragment.dtype}.",
                'Give that stage the scope "shared".',
            )
        return None
    if last.buffer.dtype.is_float:
        return Operands(loop, geometry, aliases)
    try:
        return Operands(loop, geometry, aliases) if loop.stop >= ROW_BYTES else None
    except ScheduleError:
        return None  # Integers have dp4a, which asks nothing of the lanes.


class Operands:
    def __init__(self, loop: For, geometry: Geometry, aliases: Aliases) -> None:
        self.loop, self._geometry = loop, geometry
        self._aliases = {variable: form for variable, form in aliases.items() if form is not None}
        self._clamped = aliases.keys() - self._aliases.keys()
        self.warp, self.lane = Variable("warp", max(geometry.size // WARP, 1)), Variable("lane", WARP)
        self.g, self.t = Variable("g", 8), Variable("t", 4)
        thread = self.warp.form * WARP + self.g.form * 4 + self.t.form
        x, y, z = geometry.threads
        self._in_warp = {
            x: thread % x.extent,
            y: thread // x.extent % y.extent,
            z: thread // (x.extent * y.extent),
        }
        inner, self.store = self._take_apart()
        #: Operand A is indexed by the rows, and operand B by the columns.
        self.a, self.b = self._reads()
        self._row, self._step = Variable("row", 8), Variable("step", ROW_BYTES // self.a.dtype.bytes)
        rows, columns = self._iterations(inner, self.a, self.b), self._iterations(inner, self.b, self.a)
        if len(rows) * len(columns) != math.prod(each.extent for each in inner):
            self._refuse("one of the loops inside it moves neither operand")
        if len(columns) % 2:
            self._refuse("the loops inside it must cover an even number of columns")
        #: The rows and the columns of each mma. The last row may be alone.
        self.row_pairs, self.column_pairs = (
            [each[first : first + 2] for first in range(0, len(each), 2)] for each in (rows, columns)
        )

    @property
    def steps(self) -> range:
        """The first term of each mma."""
        return range(0, self.loop.stop, 2 * self._step.extent)

    def left(self, first: int, pairs: Sequence[Sequence[Iteration]]) -> list[Matrix]:
        """Four matrices for each pair of rows, in the order of mma's registers."""
        return [
            self._left(row | half)
            for pair in pairs
            for half in self._halves(first)
            for row in (pair[0], pair[-1])
        ]

    def right(self, first: int, pairs: Sequence[Sequence[Iteration]]) -> list[Matrix]:
        """Two matrices for each pair of columns."""
        return [self._right(pair, half) for pair in pairs for half in self._halves(first)]

    def loads(self, matrices: Sequence[Matrix]) -> list[MatrixLoad]:
        """The fewest loads that cover the matrices, in order."""
        found: list[MatrixLoad] = []
        while matrices:
            groups = (self._together(matrices[:count]) for count in (4, 2, 1) if count <= len(matrices))
            found.append(next(filter(None, groups), MatrixLoad(matrices[:1])))
            matrices = matrices[len(found[-1].matrices) :]
        return found

    def elements(self, matrix: Matrix) -> list[Matrix]:
        """The elements of a lane's word, lowest first, each in terms of g and t."""
        count = self._step.extent // 4
        places = ({self._row: self.g.form, self._step: self.t.form * count + each} for each in range(count))
        return [
            Matrix(
                matrix.buffer,
                matrix.offset.substitute(at),
                tuple(each.substitute(at) for each in matrix.guards),
            )
            for at in places
        ]

    def _halves(self, first: int) -> list[Iteration]:
        return [{self.loop.variable: self._step.form + start} for start in (first, first + self._step.extent)]

    def _take_apart(self) -> tuple[list[Variable], Store]:
        inner, body = [], self.loop.body
        while True:
            match body:
                case (For() as nested,) if nested.mark.is_written_out or nested.stop == 1:
                    inner.append(nested.variable)
                    body = nested.body
                case (Store() as store,):
                    return inner, store
                case _:
                    self._refuse("it must hold only unrolled loops, with nothing attached to them")

    def _by_lane(self, form: Linear) -> Linear:
        return form.substitute(self._aliases).substitute(self._in_warp)

    def _reads(self) -> tuple[Read, Read]:
        factors = matrix_factors_of(self.store.value) or ()
        reads = [each for each in factors if isinstance(each, Read) and not each.gathers]
        in_registers = [each for each in reads if each.buffer.scope == "local"]
        if len(reads) < 2 or not all(isinstance(each, Fragment) for each in in_registers):
            self._refuse("each operand must be read straight from a shared stage or from global memory")
        threads = {self.warp, self.g, self.t}
        used = [self._by_lane(read.offset).variables for read in reads]
        if self._geometry.size % WARP or any(each & self._clamped for each in used):
            self._refuse("its threads must be whole warps, and fill the block")
        if any(self._by_lane(guard).variables & (threads | self._clamped) for guard in self.store.guards):
            self._refuse("the reduction is also spread over threads")
        first, second = (1, 0) if self.t in used[0] or self.g in used[1] else (0, 1)
        if self.t in used[first] or self.g in used[second]:
            self._refuse("one operand must not depend on lane % 4, and the other not on lane // 4")
        if isinstance(reads[second], Fragment):
            self._refuse("only the operand that the rows index can stay in registers")
        return reads[first], reads[second]

    def _iterations(self, inner: list[Variable], operand: Read, other: Read) -> list[Iteration]:
        own = [variable for variable in inner if variable in operand.offset.variables]
        if not other.offset.variables.isdisjoint(own):
            self._refuse("one of the loops inside it moves both operands")
        return [
            dict(zip(own, map(Linear.of, values), strict=True))
            for values in itertools.product(*(range(variable.extent) for variable in own))
        ]

    def _forms(self, read: Read, at: Iteration) -> list[Linear]:
        """The read's offset, followed by its guards."""
        forms = (
            self._by_lane(form).substitute(at) for form in (read.offset, *read.guards, *self.store.guards)
        )
        return [*forms, *within(at[self.loop.variable], self.loop.stop)]

    def _left(self, at: Iteration) -> Matrix:
        offset, *guards = (form.substitute({self.g: self._row.form}) for form in self._forms(self.a, at))
        return Matrix(self.a.buffer, offset, tuple(guard for guard in guards if guard.low < 0))

    def _right(self, pair: Sequence[Iteration], half: Iteration) -> Matrix:
        """Row 2 t + p of the matrix is what the lanes with that t would read for column p of the pair."""
        row, forms = self._row.form, []
        for even, odd in zip(*(self._forms(self.b, column | half) for column in pair), strict=True):
            if (apart := odd - even).terms:
                self._refuse("the two columns of a pair must lie a fixed distance apart")
            forms.append(even.substitute({self.t: row // 2}) + row % 2 * apart.constant)
        return Matrix(self.b.buffer, forms[0], tuple(guard for guard in forms[1:] if guard.low < 0))

    def _together(self, matrices: Sequence[Matrix]) -> MatrixLoad | None:
        """ldmatrix needs rows of 16 aligned bytes in shared memory. It transposes only 16-bit elements."""
        first, lane, size = matrices[0], self.lane.form, matrices[0].buffer.dtype.bytes
        apart = [matrix.offset - first.offset for matrix in matrices]
        if (
            first.buffer.scope != "shared"
            or any(each.guards for each in matrices)
            or any(each.terms for each in apart)
        ):
            return None
        shifts = [each.constant for each in apart] * (4 // len(apart))
        if shifts[3] != shifts[1] + shifts[2]:
            return None
        for along, across in ((self._step, self._row), (self._row, self._step))[: 1 + (size == 2)]:
            if first.offset.stride(along) == 1:
                start = first.offset.substitute({along: Linear.of(0), across: lane % 8})
                start += lane // 8 % 2 * shifts[1] + lane // 16 * shifts[2]
                if math.gcd(start.step, start.constant) * size % ROW_BYTES == 0:
                    return MatrixLoad(matrices, start, along is self._row)
        return None

    def _refuse(self, reason: str) -> NoReturn:
        refuse(
            f"loop {self.loop.variable.name} cannot use the tensor cores: {reason}.",
            "Give lane 4 g + t of each warp its rows by g, and an even number of columns by t.",
        )
