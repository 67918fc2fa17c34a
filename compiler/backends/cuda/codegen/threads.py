"""The code of one thread of a launch."""

import itertools
from collections.abc import Mapping

from .....runtime.cuda.target import WARP, GpuTarget
from ....analysis.matrices import without_padding
from ....language.linear import Linear, Variable
from ....llvm.elements import from_storage, to_storage
from ....llvm.statements import Statements
from ....llvm.values import Values
from ....llvm.writer import Value, literal
from ....loops.program import Allocate, Buffer, For, Read, Statement, Store, stores
from ....stages.stage import BLOCKS, THREADS, LoopKind
from ..lowering.statements import Barrier, Butterfly, CommitCopies, Copy, Geometry, WaitForCopies
from .dot_products import dot_product_nest, emit_dot_products
from .machine import Machine
from .memory import WIDEST, GpuIndices, GpuMemory
from .operands import find_operands
from .tensor_cores import TensorCores

_LONGEST_VECTOR_LOOP = 128
_FIRST_WITH_ASYNCHRONOUS_COPIES = 80


class Thread(Statements):
    indices: GpuIndices
    memory: GpuMemory

    def __init__(
        self, machine: Machine, target: GpuTarget, geometry: Geometry, bases: Mapping[Buffer, Value]
    ) -> None:
        """`bases` has the global and the shared buffers."""
        self.machine, self._target, self._geometry = machine, target, geometry
        indices = GpuIndices(machine.writer)
        super().__init__(Values(GpuMemory(machine.writer, indices, machine)))
        self.memory.bases.update(bases)
        for mark, thread in zip(THREADS, geometry.threads, strict=True):
            indices.values[thread] = machine.index(mark)
        #: The threadIdx that each bound loop's variable equals; None if the loop is shorter than the block.
        self._aliases: dict[Variable, Linear | None] = {}
        self._has_asynchronous_copies = target.capability >= _FIRST_WITH_ASYNCHRONOUS_COPIES

    def _special(self, statement: Statement) -> None:
        match statement:
            case For():
                self._bound_loop(statement)
            case Barrier():
                self.machine.barrier()
                self.memory.forget()
            case Butterfly():
                self._butterfly(statement)
            case CommitCopies() if self._has_asynchronous_copies:
                self.machine.commit_copies()
            case WaitForCopies() if self._has_asynchronous_copies:
                self.machine.wait_for_copies(statement.pending)

    def _bound_loop(self, loop: For) -> None:
        index, variable = self.machine.index(loop.mark), loop.variable
        if loop.mark in BLOCKS:
            index = self._nth_value(loop, index)
        else:
            thread = self._geometry.threads[THREADS.index(loop.mark)]
            if variable.extent == thread.extent:
                self._aliases[variable] = thread.form
            else:
                self._aliases[variable] = None
                index = self.writer.intrinsic("umin", index, literal(variable.high, "i64"))
        self._iteration(loop, index)

    def _allocate(self, allocate: Allocate) -> None:
        for buffer in allocate.buffers:
            if buffer.scope == "local":
                self.memory.bases[buffer] = self.machine.local(buffer)
        self.emit(allocate.body)

    def _unrolled_loop(self, loop: For) -> None:
        if loop.mark is LoopKind.TENSORIZED:
            if operands := find_operands(loop, self._target, self._geometry, self._aliases):
                TensorCores(self.values, self.memory, operands, self._target).emit(self._geometry)
                return
            if nest := dot_product_nest(loop):
                emit_dot_products(self.values, self.machine, loop, *nest)
                return
        for value in range(loop.start, loop.stop):
            self._iteration(loop, value)

    def _vector_loop(self, loop: For) -> None:
        """Vectors of up to 16 bytes. One whose lanes differ on a guard is scalarised."""
        if loop.stop > _LONGEST_VECTOR_LOOP or loop.limits:
            self._serial_loop(loop)
            return
        inside = list(stores(loop.body))
        width = WIDEST // min(access.buffer.dtype.bytes for store in inside for access in store.accesses)
        first = loop.start
        while first < loop.stop:
            lanes = 1 << min(width, loop.stop - first).bit_length() - 1
            with self.indices.vector(loop.variable, first, lanes):
                whole = all(self.indices.lanes_agree(guard) for store in inside for guard in store.guards)
                if whole := whole and not any(map(self._copies_lane_by_lane, inside)):
                    self.emit(loop.body)
            for lane in range(0 if whole else lanes):
                self._iteration(loop, first + lane)
            first += lanes
        self.indices.values.pop(loop.variable, None)

    def _store(self, store: Store) -> None:
        def write() -> None:
            if not self._copy(store):
                self.values.store(store, None)

        runs = self.indices.test_all(store.guards)
        if isinstance(runs, Value):
            self.writer.branch(runs, write)
            self.memory.forget()
        elif runs:
            write()

    def _source(self, store: Store) -> tuple[Read, list[Linear]] | None:
        """The read that could become a cp.async, and the conditions that fail where zeros stand for it."""
        if not (isinstance(store, Copy) and self._has_asynchronous_copies):
            return None
        read, conditions = without_padding(store.value)
        # Where all the selects around a load choose it, it lies within its tensor, so its guards add nothing.
        return (read, conditions or [*read.guards]) if isinstance(read, Read) and not read.gathers else None

    def _moves_at_once(self, store: Store, read: Read, conditions: list[Linear]) -> bool:
        indices, size = self.indices, self.indices.lanes * store.buffer.dtype.bytes
        return (
            size in (4, 8, 16)
            and all(map(indices.lanes_agree, conditions))
            and all(
                (indices.lanes == 1 or indices.lane_stride(each.offset) == 1)
                and indices.alignment(each.buffer, each.offset) >= size
                and each.buffer.bytes >= size
                for each in (store, read)
            )
        )

    def _copies_lane_by_lane(self, store: Store) -> bool:
        """Whether to use scalar asynchronous copies, which are faster than one synchronous vector load."""
        source = self._source(store)
        return bool(source and store.buffer.dtype.bytes >= 4 and not self._moves_at_once(store, *source))

    def _copy(self, store: Store) -> bool:
        if not (source := self._source(store)) or not self._moves_at_once(store, *source):
            return False
        (read, conditions), lanes = source, self.indices.lanes
        if (wanted := self.indices.test_together(conditions)) is False:
            return False
        origin = self.memory.access(read.buffer, read.offset, 0, lanes)
        self.machine.copy(
            self.memory.access(store.buffer, store.offset, 0, lanes),
            origin if wanted is True else origin._replace(wanted=wanted),
        )
        return True

    def _butterfly(self, butterfly: Butterfly) -> None:
        writer, buffer, width = self.writer, butterfly.buffer, butterfly.width
        members = literal(-1, "i32")
        if self._geometry.size % WARP:
            # The last warp is partial, so the member mask has only the threads that reduce together.
            first = self.indices.per_lane(self._geometry.thread % WARP // width * width, "i32")
            members = writer.binary("shl", literal((1 << width) - 1, "i32"), first)
        for cell in map(Linear.of, range(buffer.size)):
            total = self.values.read(buffer, cell)
            for distance in itertools.takewhile(lambda each: each < width, (1, 2, 4, 8, 16)):
                other = self._shuffle(to_storage(writer, total, buffer.dtype), buffer, distance, members)
                other = from_storage(writer, other, buffer.dtype)
                total = self.values.combine(butterfly.combiner, buffer.dtype, total, other)
            self.values.write(buffer, cell, total)

    def _shuffle(self, value: Value, buffer: Buffer, distance: int, members: Value) -> Value:
        """A shuffle moves 32 bits."""
        writer, bits = self.writer, buffer.dtype.bits
        if bits < 32:
            word = self.machine.shuffle(writer.convert("zext", value, "i32"), distance, members)
            return writer.convert("trunc", word, value.element)
        count = bits // 32
        words = writer.pure("i32", count, f"bitcast {value} to {Value('', 'i32', count).type}", value)
        moved = writer.assemble(
            [self.machine.shuffle(writer.extract(words, lane), distance, members) for lane in range(count)]
        )
        return writer.pure(value.element, 1, f"bitcast {moved} to {value.element}", moved)
