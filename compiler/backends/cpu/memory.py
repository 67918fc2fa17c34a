"""A processor's vector loads and stores: contiguous, masked, shuffled, transposing, or lane by lane."""

from collections import deque
from collections.abc import Iterator

from ...analysis.accesses import AccessKind, classify_access, covering_loads
from ...analysis.vectors import has_cheap_masks, whole_lanes
from ...language.linear import Linear
from ...llvm.elements import storage_type
from ...llvm.indices import Indices
from ...llvm.memory import Memory
from ...llvm.writer import FunctionWriter, Value, literal, type_suffix, vector_type
from ...loops.pitches import PITCH
from ...loops.program import Buffer

_TRUE, _FALSE = literal(1, "i1"), literal(0, "i1")


class CpuMemory(Memory):
    def __init__(self, writer: FunctionWriter, indices: Indices) -> None:
        super().__init__(writer, indices)
        #: This function's own stack buffers. One that a parallel task captures is not the task's, or its
        #: masked stores would write back other threads' lanes.
        self.on_stack: set[Buffer] = set()
        #: While a register tile is updated: the tile, and how many registers it leaves for operands.
        self.tile: tuple[Buffer, int] | None = None
        self._operands: deque[str] = deque()

    def load(
        self, buffer: Buffer, offset: Linear, mask: Value | None = None, extra: Value | None = None
    ) -> Value:
        writer, lanes = self.writer, self.indices.lanes
        kind = classify_access(offset, self.indices.lane_variable, gathered=bool(extra and extra.lanes > 1))
        broadcast, contiguous = kind is AccessKind.BROADCAST, kind is AccessKind.CONTIGUOUS
        if (broadcast or contiguous) and not extra and (not mask or self._is_own(buffer, offset)):
            return self.load_at(buffer, self.address(buffer, offset), lanes if contiguous else 1)

        def address(lane: int) -> Value:
            place = self.address(buffer, offset, lane)
            if extra is None:
                return place
            return self.indices.step(place, storage_type(buffer.dtype), writer.extract(extra, lane))

        if broadcast:
            return self._load_scalar(buffer, address(0), mask and self._any(mask))
        if contiguous and (mask or self._is_ragged(buffer, lanes)):
            return self._load_masked(buffer, address(0), writer.broadcast(mask or _TRUE, lanes))
        if contiguous:
            return self.load_at(buffer, address(0), lanes)
        if extra is None and (picked := self._load_shuffled(buffer, offset, mask)):
            return picked
        return writer.assemble(
            [
                self._load_scalar(buffer, address(lane), mask and writer.extract(mask, lane))
                for lane in range(lanes)
            ]
        )

    def _note_use(self, buffer: Buffer, load: str) -> bool:
        """The spare registers are modelled as an LRU cache. Keeping older loads would spill the tile."""
        if self.tile is None or self.tile[0] is buffer:
            return True
        if recent := load in self._operands:
            self._operands.remove(load)
        self._operands.append(load)
        while len(self._operands) > self.tile[1]:
            self._operands.popleft()
        return recent

    def store(self, buffer: Buffer, offset: Linear, value: Value, mask: Value | None = None) -> None:
        writer, lanes, align = self.writer, self.indices.lanes, buffer.dtype.bytes
        contiguous = classify_access(offset, self.indices.lane_variable) is AccessKind.CONTIGUOUS
        if mask and contiguous and self._is_own(buffer, offset):
            old = self.load(buffer, offset)
            value, mask = writer.select(mask, writer.broadcast(value, lanes), old), None
        self._loaded.pop(buffer, None)
        if self.indices.lane_stride(offset) == -1 and not mask:
            # A reversed scan's vector lies backwards, from the address of its last lane.
            backwards = writer.shuffle(writer.broadcast(value, lanes), range(lanes)[::-1])
            writer.write(f"store {backwards}, {self.address(buffer, offset, lanes - 1)}, align {align}")
        elif lanes > 1 and not contiguous:
            discard = mask and writer.stack_slot(value.element, 1)
            for lane in range(lanes):
                place = self.address(buffer, offset, lane)
                if mask and discard:
                    place = writer.select(writer.extract(mask, lane), place, discard)
                writer.write(f"store {writer.extract(value, lane)}, {place}, align {align}")
        elif mask or self._is_ragged(buffer, lanes):
            width = whole_lanes(lanes)
            value = writer.widen(writer.broadcast(value, lanes), width, Value("poison", value.element))
            symbol = f"llvm.masked.store.{type_suffix(value.element, width)}.p0"
            arguments = (
                value,
                self.address(buffer, offset),
                writer.widen(mask or literal(1, "i1", lanes), width, _FALSE),
            )
            writer.write(writer.call_text(symbol, "void", *arguments))
        else:
            writer.write(
                f"store {writer.broadcast(value, lanes)}, {self.address(buffer, offset)}, align {align}"
            )

    def prefetch(self, place: Value, level: int) -> None:
        read, locality, data = (literal(flag, "i32") for flag in (0, 4 - level, 1))
        self.writer.write(self.writer.call_text("llvm.prefetch.p0", "void", place, read, locality, data))

    def _is_own(self, buffer: Buffer, offset: Linear) -> bool:
        """Whether even the lanes that are masked off lie in a buffer that only this call can see.

        Such an access needs no mask, which would keep the buffer from being promoted to registers.
        """
        return buffer in self.on_stack and offset.low >= 0 and offset.high < buffer.size

    def _is_ragged(self, buffer: Buffer, lanes: int) -> bool:
        """Whether to mask a vector whose length is no power of two, which LLVM would move in pieces.

        A stack buffer is never masked, as that would keep it from being promoted to registers.
        """
        return lanes.bit_count() > 1 and has_cheap_masks(self.writer.target) and buffer not in self.on_stack

    def _load_masked(self, buffer: Buffer, address: Value, mask: Value) -> Value:
        writer, element, width = self.writer, storage_type(buffer.dtype), whole_lanes(mask.lanes)
        arguments = address, writer.widen(mask, width, _FALSE), Value("zeroinitializer", element, width)
        symbol = f"llvm.masked.load.{type_suffix(element, width)}.p0"
        text = writer.call_text(symbol, vector_type(element, width), *arguments)
        known = self._loaded.setdefault(buffer, {})
        if not self._note_use(buffer, text) or text not in known:
            known[text] = writer.effect(element, width, text)
        return known[text] if width == mask.lanes else writer.shuffle(known[text], range(mask.lanes))

    def _load_scalar(self, buffer: Buffer, address: Value, wanted: Value | None) -> Value:
        if not wanted:
            return self.load_at(buffer, address, 1)
        # A masked-off load reads the buffer's first element instead, which saves a branch. If the buffer may
        # be empty, it reads a constant.
        spare = self.bases[buffer]
        if buffer.extents:
            spare = Value("@kf.zero", "ptr")
            self.writer.module_writer.symbols["kf.zero"] = f"{spare.name} = private constant i64 0, align 8"
        return self.load_at(buffer, self.writer.select(wanted, address, spare), 1)

    def _load_shuffled(self, buffer: Buffer, offset: Linear, mask: Value | None) -> Value | None:
        """A strided load as a few contiguous loads and shuffles; None if it would take too many."""
        writer, lanes = self.writer, self.indices.lanes
        terms = [self.indices.terms(offset, lane) for lane in range(lanes)]
        if any(values != terms[0][0] for values, _ in terms):
            return None
        places = [constant - terms[0][1] for _, constant in terms]
        if max(map(abs, places)) > PITCH // 2:
            return None
        if mask and not (has_cheap_masks(self.writer.target) and len(set(places)) == lanes):
            return None
        if (covering := covering_loads(places)) is None:
            return None
        starts, width = covering
        result = Value("poison", storage_type(buffer.dtype), lanes)
        for start in starts:
            address = self.address(buffer, offset + start)
            if mask:
                owners = [
                    places.index(each) if each in places else lanes for each in range(start, start + width)
                ]
                wanted = writer.shuffle(writer.broadcast(mask, lanes), owners, literal(0, "i1", lanes))
                loaded = self._load_masked(buffer, address, wanted)
            else:
                loaded = self.load_at(buffer, address, width)
            spread = writer.shuffle(loaded, [min(max(place - start, 0), width - 1) for place in places])
            order = [lane + lanes * (0 <= place - start < width) for lane, place in enumerate(places)]
            result = writer.shuffle(result, order, spread)
        return result

    def load_transposed(self, buffer: Buffer, offset: Linear, column: int) -> Value:
        """A transposing load: each lane reads a row of four elements at `offset`. This is one column."""
        indices, known = self.indices, self._loaded.setdefault(buffer, {})
        block = f"{indices.lanes} quads {indices.lane_stride(offset)} apart at {self.address(buffer, offset)}"
        if f"{block} {column}" not in known:
            known.update(
                (f"{block} {number}", each) for number, each in enumerate(self._columns(buffer, offset))
            )
        return known[f"{block} {column}"]

    def _columns(self, buffer: Buffer, offset: Linear) -> Iterator[Value]:
        """Transpose 4 x 4 blocks in registers. Eight shuffles give all four columns."""
        writer, lanes = self.writer, self.indices.lanes
        width = max(4, whole_lanes(lanes))
        quads = [
            self.load_at(buffer, self.address(buffer, offset, min(lane, lanes - 1)), 4)
            for lane in range(width)
        ]
        rows = []
        for parts in (quads[row::4] for row in range(4)):
            while len(parts) > 1:
                pairs = zip(parts[::2], parts[1::2], strict=True)
                parts = [writer.shuffle(low, range(2 * low.lanes), high) for low, high in pairs]
            rows.append(parts[0])

        def within_quads(first: Value, second: Value, picks: list[int]) -> Value:
            return writer.shuffle(
                first, [quad + pick for quad in range(0, width, 4) for pick in picks], second
            )

        for half in (0, 2):
            interleave = [half, width + half, half + 1, width + half + 1]
            upper, lower = (within_quads(rows[row], rows[row + 1], interleave) for row in (0, 2))
            for pair in (0, 2):
                whole = within_quads(upper, lower, [pair, pair + 1, width + pair, width + pair + 1])
                yield whole if width == lanes else writer.shuffle(whole, range(lanes))

    def _any(self, mask: Value) -> Value:
        if mask.lanes == 1:
            return mask
        return self.writer.call(f"llvm.vector.reduce.or.{type_suffix('i1', mask.lanes)}", "i1", 1, mask)
