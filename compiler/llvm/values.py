"""Evaluating a statement's expression and storing it, for one element or one vector of them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from ...runtime.dtypes import DType
from ...runtime.targets.target import Target
from ..analysis.accesses import TRANSPOSED_COLUMNS, AccessKind, classify_access
from ..analysis.vectors import is_multiply_add, vector_lanes, whole_lanes
from ..language.expression import Constant, Expression, Index, NonNegative, Operation
from ..language.linear import Linear
from ..language.promotion import constant
from ..language.reductions import COMBINERS, Reduction
from ..loops.program import Buffer, For, HorizontalReduce, Read, Store
from .elements import emit_constant, emit_multiply_add, emit_operation, from_storage, storage_type, to_storage
from .indices import Indices
from .memory import Memory
from .writer import FunctionWriter, Value, literal


def spare_registers(target: Target, tile: Buffer) -> int:
    return target.vector_registers - tile.size // vector_lanes(target, tile.dtype)


class Values:
    def __init__(self, builder: FunctionWriter) -> None:
        self.builder = builder
        self.indices = Indices(builder)
        self.memory = Memory(builder, self.indices)
        #: An unrolled loop that runs the present statement in every one of its iterations.
        self.sweep: For | None = None

    @contextmanager
    def updating(self, tile: Buffer) -> Iterator[None]:
        """Within the block, operands must share the registers with this tile."""
        spare = spare_registers(self.builder.target, tile)
        self.memory.tile = (tile, max(spare, 4)) if spare > 0 else None
        yield
        self.memory.tile = None

    def store(self, store: Store, mask: Value | None) -> None:
        with self.updating(store.buffer) if store.combiner else nullcontext():
            self.write(store.buffer, store.offset, self.result(store, mask), mask)

    def result(self, store: Store, mask: Value | None, total: Value | None = None) -> Value:
        """What a store writes. `total` is what it combines with, if that need not be loaded."""
        value, dtype = store.value, store.buffer.dtype
        if not store.combiner:
            return self.evaluate(store.nodes, mask)[id(value)]
        fused = is_multiply_add(store.combiner, value)
        known = self.evaluate(store.nodes[:-1] if fused else store.nodes, mask)
        total = total or self.read(store.buffer, store.offset, mask)
        if not fused:
            return self.combine(store.combiner, dtype, total, known[id(value)])
        factors = [known[id(factor)] for factor in value.operands]
        return emit_multiply_add(self.builder, dtype, *self.indices.matched([*factors, total]))

    def read(self, buffer: Buffer, offset: Linear, mask: Value | None = None) -> Value:
        return from_storage(self.builder, self.memory.load(buffer, offset, mask), buffer.dtype)

    def write(self, buffer: Buffer, offset: Linear, value: Value, mask: Value | None = None) -> None:
        self.memory.store(buffer, offset, to_storage(self.builder, value, buffer.dtype), mask)

    def combine(self, combiner: str, dtype: DType, total: Value, value: Value) -> Value:
        # The operands stand for values that are not constants, which is all that an emitter asks of them.
        operand = Read(Buffer("", (), dtype), Linear.of(0))
        operation = Operation(combiner, (operand, operand), dtype)
        return emit_operation(self.builder, operation, self.indices.matched([total, value]))

    def evaluate(self, nodes: Sequence[Expression], mask: Value | None) -> dict[int, Value]:
        """The value of each node, by its id. What is the same in every lane stays a scalar."""
        known: dict[int, Value] = {}
        for node in nodes:
            operands = [known[id(operand)] for operand in node.operands]
            match node:
                case Operation():
                    value = emit_operation(self.builder, node, self.indices.matched(operands))
                case Read():
                    value = self._read(node, operands, mask)
                case Constant():
                    value = emit_constant(node)
                case Index():
                    value = self.indices.per_lane(node.form, storage_type(node.dtype))
                case NonNegative():
                    outcome = self.indices.test(node.form)
                    value = literal(int(outcome), "i1") if isinstance(outcome, bool) else outcome
                case HorizontalReduce():
                    value = self._across(node)
            known[id(node)] = value
        return known

    def _read(self, read: Read, gathered: list[Value], mask: Value | None) -> Value:
        if self.memory.tile and not (mask or read.guards or gathered or read.conditional):
            return self.read(read.buffer, read.offset)  # Most of a kernel's text comes this way.
        wanted = self.indices.test_all(read.guards, mask)
        if wanted is False:
            return emit_constant(constant(0, read.dtype))
        indices = [(value, operand.dtype) for value, operand in zip(gathered, read.operands, strict=True)]
        extra = self.memory.clamped_offset(indices, read.gathers) if gathered else None
        loaded = self._transposed(read) or self.memory.load(
            read.buffer, read.offset, None if wanted is True else wanted, extra
        )
        if read.buffer.role == "scratch" and (read.conditional or mask):
            # To LLVM, unwritten stack memory is undef, which could slip through a clamp or a zero test.
            loaded = self.builder.pure(loaded.element, loaded.lanes, f"freeze {loaded}", loaded)
        return from_storage(self.builder, loaded, read.dtype)

    def _transposed(self, read: Read) -> Value | None:
        """This iteration's column of a transposing load, or None if the read is of another kind."""
        loop, columns = self.sweep, TRANSPOSED_COLUMNS
        if self.memory.tile or not loop or loop.stop < columns or read.guards or read.gathers:
            return None
        kind = classify_access(read.offset, self.indices.lane_variable, unrolled=loop.variable)
        iteration = self.indices.values[loop.variable]
        if kind is not AccessKind.TRANSPOSING or not isinstance(iteration, int):
            return None
        # The last group of columns overlaps the one before it, so that it reads nothing past the loop's end.
        column = iteration - min(iteration // columns * columns, loop.stop - columns)
        return self.memory.load_transposed(read.buffer, read.offset - column, column)

    def _across(self, across: HorizontalReduce) -> Value:
        """Combine whole registers first, and then the halves of what is left."""
        builder, buffer, dtype = self.builder, across.buffer, across.dtype
        width = min(vector_lanes(builder.target, dtype), whole_lanes(across.lanes))
        kind = next(kind for kind, combiner in COMBINERS.items() if combiner == across.combiner)
        identity = emit_constant(Reduction(kind, ()).identity(dtype))
        parts = []
        for start in range(0, across.lanes, width):
            lanes = min(width, across.lanes - start)
            loaded = self.memory.load_at(buffer, self.memory.address(buffer, across.offset + start), lanes)
            parts.append(builder.widen(from_storage(builder, loaded, dtype), width, identity))
        while len(parts) > 1:
            parts.append(self.combine(across.combiner, dtype, parts.pop(0), parts.pop(0)))
        (total,) = parts
        while (half := total.lanes // 2) > 1:
            low, high = (builder.shuffle(total, range(start, start + half)) for start in (0, half))
            total = self.combine(across.combiner, dtype, low, high)
        ends = [builder.extract(total, lane) for lane in range(total.lanes)]
        return self.combine(across.combiner, dtype, *ends) if half else total
