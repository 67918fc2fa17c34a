"""Evaluating a statement's expression and storing it, for one element or one vector of them."""

from collections.abc import Mapping, Sequence

from ...runtime.dtypes import DType
from ..analysis.vectors import is_multiply_add, vector_lanes, whole_lanes
from ..language.expression import Constant, Expression, Index, NonNegative, Operation
from ..language.linear import Linear
from ..language.lookups import Lookup
from ..language.promotion import constant
from ..language.reductions import COMBINERS, Reduction
from ..loops.effects import Effect
from ..loops.program import Buffer, HorizontalReduce, Read, Store
from .choices import settle_choices
from .effects import emit_effect
from .elements import emit_constant, emit_multiply_add, emit_operation, from_storage, storage_type, to_storage
from .lookups import emit_lookup
from .memory import Memory
from .writer import Value, literal


class Values:
    def __init__(self, memory: Memory) -> None:
        self.writer, self.indices, self.memory = memory.writer, memory.indices, memory

    def store(self, store: Store, mask: Value | None) -> None:
        if isinstance(store.value, Effect):
            emit_effect(self, store, store.value, mask)
        else:
            self.write(store.buffer, store.offset, self.result(store, mask), mask)

    def result(self, store: Store, mask: Value | None, total: Value | None = None) -> Value:
        """What a store writes. `total` is the accumulator's value, if it is already in a register."""
        value, dtype = store.value, store.buffer.dtype
        if not store.combiner:
            return self._evaluate_chosen(store, mask)
        fused = is_multiply_add(store.combiner, value)
        known = self.evaluate(store.nodes[:-1] if fused else store.nodes, mask)
        total = total or self.read(store.buffer, store.offset, mask)
        if not fused:
            return self.combine(store.combiner, dtype, total, known[id(value)])
        factors = [known[id(factor)] for factor in value.operands]
        return emit_multiply_add(self.writer, dtype, *self.indices.matched([*factors, total]))

    def _evaluate_chosen(self, store: Store, mask: Value | None) -> Value:
        nodes, taken = settle_choices(store, self.indices) if store.conditions else (store.nodes, None)
        return self.evaluate(nodes, mask, taken)[id(store.value)]

    def read(self, buffer: Buffer, offset: Linear, mask: Value | None = None) -> Value:
        return from_storage(self.writer, self.memory.load(buffer, offset, mask), buffer.dtype)

    def write(self, buffer: Buffer, offset: Linear, value: Value, mask: Value | None = None) -> None:
        self.memory.store(buffer, offset, to_storage(self.writer, value, buffer.dtype), mask)

    def combine(self, combiner: str, dtype: DType, total: Value, value: Value) -> Value:
        # Placeholders: `emit_operation` looks only at an operand's dtype, and at whether it is a constant.
        operand = Read(Buffer("", (), dtype), Linear.of(0))
        operation = Operation(combiner, (operand, operand), dtype)
        return emit_operation(self.writer, operation, self.indices.matched([total, value]))

    def evaluate(
        self, nodes: Sequence[Expression], mask: Value | None, taken: Mapping[int, Expression] | None = None
    ) -> dict[int, Value]:
        """The value of each node, by its id. A value that is uniform across lanes stays a scalar."""
        known: dict[int, Value] = {}
        for node in nodes:
            if taken and id(node) in taken:
                known[id(node)] = known[id(taken[id(node)])]
                continue
            operands = [known[id(operand)] for operand in node.operands]
            match node:
                case Lookup():
                    value = emit_lookup(self.memory, node, operands)
                case Operation():
                    value = emit_operation(self.writer, node, self.indices.matched(operands))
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
                    value = self._reduce_lanes(node)
            known[id(node)] = value
        return known

    def _read(self, read: Read, gathered: list[Value], mask: Value | None) -> Value:
        wanted = self.indices.test_all(read.guards, mask)
        if wanted is False:
            return emit_constant(constant(0, read.dtype))
        indices = [(value, operand.dtype) for value, operand in zip(gathered, read.operands, strict=True)]
        extra = self.memory.clamped_offset(indices, read.gathers, read.buffer.pitches) if gathered else None
        loaded = self._load(read, None if wanted is True else wanted, extra)
        if read.buffer.role == "scratch" and (read.conditional or mask):
            # To LLVM, unwritten stack memory is undef, which could slip through a clamp or a zero test.
            loaded = self.writer.pure(loaded.element, loaded.lanes, f"freeze {loaded}", loaded)
        return from_storage(self.writer, loaded, read.dtype)

    def _load(self, read: Read, mask: Value | None, extra: Value | None) -> Value:
        return self.memory.load(read.buffer, read.offset, mask, extra)

    def _reduce_lanes(self, node: HorizontalReduce) -> Value:
        """A horizontal reduction: combine whole registers first, and then halve the last one repeatedly."""
        writer, buffer, dtype = self.writer, node.buffer, node.dtype
        width = min(vector_lanes(writer.target, dtype), whole_lanes(node.lanes))
        kind = next(kind for kind, combiner in COMBINERS.items() if combiner == node.combiner)
        identity = emit_constant(Reduction(kind, ()).identity(dtype))
        parts = []
        for start in range(0, node.lanes, width):
            lanes = min(width, node.lanes - start)
            loaded = self.memory.load_at(buffer, self.memory.address(buffer, node.offset + start), lanes)
            parts.append(writer.widen(from_storage(writer, loaded, dtype), width, identity))
        while len(parts) > 1:
            parts.append(self.combine(node.combiner, dtype, parts.pop(0), parts.pop(0)))
        (total,) = parts
        while (half := total.lanes // 2) > 1:
            low, high = (writer.shuffle(total, range(start, start + half)) for start in (0, half))
            total = self.combine(node.combiner, dtype, low, high)
        ends = [writer.extract(total, lane) for lane in range(total.lanes)]
        return self.combine(node.combiner, dtype, *ends) if half else total
