"""The entries of a sort: keeping the least of many, and a merge sort with no branch on data.

An entry is one integer, with a key in its high half and a position in its low half. So no two are equal, and
equal keys come out in the order of their positions.
"""

from dataclasses import dataclass, replace

from ...runtime.dtypes import DType
from .writer import FunctionWriter, Value, literal

_ZERO, _ONE, _NOT_POISON = literal(0, "i64"), literal(1, "i64"), literal(0, "i1")


@dataclass(frozen=True)
class Entries:
    writer: FunctionWriter
    #: Room for twice the capacity, which is a power of two.
    base: Value
    key: DType
    capacity: int

    @property
    def _element(self) -> str:
        return f"i{2 * self.key.bits}"

    def offer(
        self, keys: Value, positions: Value, mask: Value | None, count: Value, bar: Value, wanted: int
    ) -> None:
        """Append each lane whose key is at most the bar. `count` and `bar` are pointers."""
        writer = self.writer
        admitted = writer.compare(
            "icmp sle", keys, writer.broadcast(self._load(bar, keys.element), keys.lanes)
        )
        admitted = writer.binary("and", admitted, writer.broadcast(mask, keys.lanes)) if mask else admitted
        lanes = writer.pure(f"i{keys.lanes}", 1, f"bitcast {admitted} to i{keys.lanes}", admitted)
        lanes = lanes if keys.lanes == 64 else writer.convert("zext", lanes, "i64")

        def append_each() -> None:
            pending = self._variable(lanes)
            with writer.loop(_ZERO, writer.intrinsic("ctpop", lanes)):
                left = self._load(pending)
                self._store(pending, writer.binary("and", left, writer.binary("sub", left, _ONE)))
                lane = writer.intrinsic("cttz", left, _NOT_POISON)
                self._append(
                    self._entry(self._pick(keys, lane), self._pick(positions, lane)), count, bar, wanted
                )

        writer.branch(writer.compare("icmp ne", lanes, _ZERO), append_each)

    def _append(self, entry: Value, count: Value, bar: Value, wanted: int) -> None:
        writer, capacity = self.writer, literal(self.capacity, "i64")

        def make_room() -> None:
            self.sort(capacity)
            self._store(count, literal(wanted, "i64"))
            last = self._load(self._at(literal(wanted - 1, "i64")), self._element)
            key = writer.binary("ashr", last, literal(self.key.bits, self._element))
            key = writer.convert("trunc", key, f"i{self.key.bits}")
            # A later term loses a tie, so it must lie below the last key to be of use.
            self._store(bar, writer.intrinsic("ssub.sat", key, literal(1, key.element)))

        writer.branch(writer.compare("icmp eq", self._load(count), capacity), make_room)
        used = self._load(count)
        self._store(self._at(used), entry)
        self._store(count, writer.binary("add", used, _ONE))

    def sort(self, count: Value) -> None:
        symbol, module_writer = f"kf.sort.{self._element}.{self.capacity}", self.writer.module_writer
        if symbol not in module_writer.symbols:
            inner = replace(self, writer=FunctionWriter(module_writer), base=Value("%entries", "ptr"))
            inner._merge_sort(Value("%count", "i64"))
            inner.writer.define(
                symbol, f"internal void @{symbol}(ptr %entries, i64 %count) noinline nounwind"
            )
        self.writer.write(self.writer.call_text(symbol, "void", self.base, count))

    def _merge_sort(self, count: Value) -> None:
        """Pad the entries to a power of two, and merge runs from one half of the buffer into the other."""
        writer, capacity = self.writer, literal(self.capacity, "i64")
        last = writer.intrinsic("usub.sat", count, _ONE)
        passes = writer.binary("sub", literal(64, "i64"), writer.intrinsic("ctlz", last, _NOT_POISON))
        size = writer.binary("shl", _ONE, passes)

        def half(number: Value) -> Value:
            return writer.binary("mul", writer.binary("and", number, _ONE), capacity)

        with writer.loop(count, size) as padding:
            self._store(self._at(padding), literal(2 ** (2 * self.key.bits - 1) - 1, self._element))
        with writer.loop(_ZERO, passes) as done:
            later = writer.binary("add", done, _ONE)
            with writer.loop(_ZERO, writer.binary("lshr", size, later)) as pair:
                start = writer.binary("shl", pair, later)
                source, target = (self._at(writer.binary("add", half(each), start)) for each in (done, later))
                self._merge(source, target, writer.binary("shl", _ONE, done))
        with writer.loop(_ZERO, writer.intrinsic("umin", half(passes), count)) as each:
            self._store(
                self._at(each), self._load(self._at(writer.binary("add", each, capacity)), self._element)
            )

    def _merge(self, source: Value, target: Value, width: Value) -> None:
        """Merge two runs of `width` from both ends at once. In as many steps, no end can leave its run."""
        writer = self.writer
        end = writer.binary("sub", writer.binary("add", width, width), _ONE)
        heads = self._variable(_ZERO), self._variable(width)
        tails = self._variable(writer.binary("sub", width, _ONE)), self._variable(end)

        def take(cursors: tuple[Value, Value], prefers_left: str, move: str, place: Value) -> None:
            indices = [self._load(cursor) for cursor in cursors]
            left, right = (self._load(self._at(each, source), self._element) for each in indices)
            is_left = writer.compare(f"icmp {prefers_left}", left, right)
            self._store(self._at(place, target), writer.select(is_left, left, right))
            moved = writer.convert("zext", is_left, "i64")
            for cursor, index, by in zip(
                cursors, indices, (moved, writer.binary("xor", moved, _ONE)), strict=True
            ):
                self._store(cursor, writer.binary(move, index, by))

        with writer.loop(_ZERO, width) as step:
            take(heads, "sle", "add", step)
            take(tails, "sgt", "sub", writer.binary("sub", end, step))

    def _entry(self, key: Value, position: Value) -> Value:
        high, low = (self.writer.convert("zext", each, self._element) for each in (key, position))
        return self.writer.binary(
            "or", self.writer.binary("shl", high, literal(self.key.bits, self._element)), low
        )

    def _pick(self, vector: Value, lane: Value) -> Value:
        if vector.lanes == 1:
            return vector
        return self.writer.pure(vector.element, 1, f"extractelement {vector}, {lane}", vector, lane)

    def _at(self, index: Value, base: Value | None = None) -> Value:
        base = base or self.base
        return self.writer.pure("ptr", 1, f"getelementptr {self._element}, {base}, {index}", base, index)

    def _variable(self, initial: Value) -> Value:
        """A pointer to a value that a loop changes. LLVM keeps it in a register."""
        slot = self.writer.stack_slot(initial.element, 1)
        self._store(slot, initial)
        return slot

    def _load(self, pointer: Value, element: str = "i64") -> Value:
        return self.writer.effect(element, 1, f"load {element}, {pointer}")

    def _store(self, pointer: Value, value: Value) -> None:
        self.writer.write(f"store {value}, {pointer}")
