"""Loads and stores, contiguous where the offset allows and lane by lane where it does not."""

from collections import deque
from collections.abc import Iterator, Sequence

from ...runtime.dtypes import DType
from ..analysis.accesses import AccessKind, classify_access, covering_loads
from ..analysis.vectors import has_cheap_masks, whole_lanes
from ..language.linear import Linear
from ..loops.program import Buffer
from .elements import storage_type
from .indices import Indices
from .writer import FunctionWriter, Value, literal, type_suffix, vector_type

_TRUE, _FALSE = literal(1, "i1"), literal(0, "i1")


class Memory:
    """Moves values in their storage type. A mask of None means every lane."""

    def __init__(self, builder: FunctionWriter, indices: Indices) -> None:
        self.builder, self.indices = builder, indices
        self.bases: dict[Buffer, Value] = {}
        #: This function's own stack buffers. One that a parallel task captures is not the task's, or its
        #: masked stores would write back other threads' lanes.
        self.on_stack: set[Buffer] = set()
        #: While a tile is updated: the tile, and how many registers it leaves for operands.
        self.tile: tuple[Buffer, int] | None = None
        self._loaded: dict[Buffer, dict[str, Value]] = {}
        self._operands: deque[str] = deque()

    def forget(self) -> None:
        """Stop reusing earlier loads. Called wherever control flow splits or joins."""
        self._loaded.clear()

    def address(self, buffer: Buffer, offset: Linear, lane: int = 0) -> Value:
        return self.indices.address(self.bases[buffer], storage_type(buffer.dtype), offset, lane)

    def load(
        self, buffer: Buffer, offset: Linear, mask: Value | None = None, extra: Value | None = None
    ) -> Value:
        """`extra` is added to the offset. The result is a scalar if all lanes read one element."""
        builder, lanes = self.builder, self.indices.lanes
        kind = classify_access(offset, self.indices.lane_variable, gathered=bool(extra and extra.lanes > 1))
        broadcast, contiguous = kind is AccessKind.BROADCAST, kind is AccessKind.CONTIGUOUS
        if (broadcast or contiguous) and not extra and (not mask or self._is_own(buffer, offset)):
            return self.load_at(buffer, self.address(buffer, offset), lanes if contiguous else 1)

        def address(lane: int) -> Value:
            place = self.address(buffer, offset, lane)
            if extra is None:
                return place
            return self.indices.step(place, storage_type(buffer.dtype), builder.extract(extra, lane))

        if broadcast:
            return self._load_scalar(buffer, address(0), mask and self._any(mask))
        if contiguous and (mask or self._is_ragged(buffer, lanes)):
            return self._load_masked(buffer, address(0), builder.broadcast(mask or _TRUE, lanes))
        if contiguous:
            return self.load_at(buffer, address(0), lanes)
        if extra is None and (picked := self._load_picked(buffer, offset, mask)):
            return picked
        return builder.assemble(
            [
                self._load_scalar(buffer, address(lane), mask and builder.extract(mask, lane))
                for lane in range(lanes)
            ]
        )

    def load_at(self, buffer: Buffer, address: Value, lanes: int, element: str | None = None) -> Value:
        element = element or storage_type(buffer.dtype)
        text = f"{vector_type(element, lanes)}, {address}, align {buffer.dtype.bytes}"
        known = self._loaded.setdefault(buffer, {})
        in_register = self._note_use(buffer, text)
        if text not in known or not in_register:
            # Holding on to an operand of long ago would spill the tile. Only `volatile` keeps LLVM from it.
            known[text] = self.builder.effect(element, lanes, f"load {'volatile ' * (text in known)}{text}")
        return known[text]

    def _note_use(self, buffer: Buffer, load: str) -> bool:
        """Whether an earlier result of this load can still be in a register."""
        if self.tile is None or self.tile[0] is buffer:
            return True
        if recent := load in self._operands:
            self._operands.remove(load)
        self._operands.append(load)
        while len(self._operands) > self.tile[1]:
            self._operands.popleft()
        return recent

    def store(self, buffer: Buffer, offset: Linear, value: Value, mask: Value | None = None) -> None:
        builder, lanes, align = self.builder, self.indices.lanes, buffer.dtype.bytes
        contiguous = classify_access(offset, self.indices.lane_variable) is AccessKind.CONTIGUOUS
        if mask and contiguous and self._is_own(buffer, offset):
            old = self.load(buffer, offset)
            value, mask = builder.select(mask, builder.broadcast(value, lanes), old), None
        self._loaded.pop(buffer, None)
        if lanes > 1 and not contiguous:
            discard = mask and builder.stack_slot(value.element, 1)
            for lane in range(lanes):
                place = self.address(buffer, offset, lane)
                if mask and discard:
                    place = builder.select(builder.extract(mask, lane), place, discard)
                builder.write(f"store {builder.extract(value, lane)}, {place}, align {align}")
        elif mask or self._is_ragged(buffer, lanes):
            width = whole_lanes(lanes)
            value = builder.widen(builder.broadcast(value, lanes), width, Value("poison", value.element))
            symbol = f"llvm.masked.store.{type_suffix(value.element, width)}.p0"
            arguments = (
                value,
                self.address(buffer, offset),
                builder.widen(mask or literal(1, "i1", lanes), width, _FALSE),
            )
            builder.write(builder.call_text(symbol, "void", *arguments))
        else:
            builder.write(
                f"store {builder.broadcast(value, lanes)}, {self.address(buffer, offset)}, align {align}"
            )

    def prefetch(self, buffer: Buffer, offset: Linear) -> None:
        read, keep_close, data = (literal(flag, "i32") for flag in (0, 3, 1))
        place = self.address(buffer, offset)
        self.builder.write(self.builder.call_text("llvm.prefetch.p0", "void", place, read, keep_close, data))

    def clamped_offset(
        self, indices: Sequence[tuple[Value, DType]], gathers: Sequence[tuple[int, int]]
    ) -> Value:
        """What data-dependent indices add to an offset, once each is held to its dimension."""
        builder, total = self.builder, literal(0, "i64")
        for (index, dtype), (extent, stride) in zip(indices, gathers, strict=True):
            if dtype.bits < 64:
                index = builder.convert("sext" if dtype.is_signed else "zext", index, "i64")
            if dtype.is_signed:
                index = builder.intrinsic("smax", index, literal(0, "i64", index.lanes))
            index = builder.intrinsic("umin", index, literal(extent - 1, "i64", index.lanes))
            index = builder.binary("mul", index, literal(stride, "i64", index.lanes))
            total = builder.binary("add", *self.indices.matched([total, index]))
        return total

    def _is_own(self, buffer: Buffer, offset: Linear) -> bool:
        """Whether even the lanes that are masked off lie in a buffer that only this call can see.

        Such an access needs no mask, which would keep the buffer from living in registers.
        """
        return buffer in self.on_stack and offset.low >= 0 and offset.high < buffer.size

    def _is_ragged(self, buffer: Buffer, lanes: int) -> bool:
        """Whether to mask off the end of a register, where LLVM would move the lanes piece by piece.

        That would keep a buffer on the stack from living in registers.
        """
        return lanes.bit_count() > 1 and has_cheap_masks(self.builder.target) and buffer not in self.on_stack

    def _load_masked(self, buffer: Buffer, address: Value, mask: Value) -> Value:
        builder, element, width = self.builder, storage_type(buffer.dtype), whole_lanes(mask.lanes)
        arguments = address, builder.widen(mask, width, _FALSE), Value("zeroinitializer", element, width)
        symbol = f"llvm.masked.load.{type_suffix(element, width)}.p0"
        text = builder.call_text(symbol, vector_type(element, width), *arguments)
        known = self._loaded.setdefault(buffer, {})
        if not self._note_use(buffer, text) or text not in known:
            known[text] = builder.effect(element, width, text)
        return known[text] if width == mask.lanes else builder.shuffle(known[text], range(mask.lanes))

    def _load_scalar(self, buffer: Buffer, address: Value, wanted: Value | None) -> Value:
        # The first element is always there to be read, which saves a branch.
        return self.load_at(
            buffer, self.builder.select(wanted, address, self.bases[buffer]) if wanted else address, 1
        )

    def _load_picked(self, buffer: Buffer, offset: Linear, mask: Value | None) -> Value | None:
        """If a few whole vectors cover the lanes' elements, load those and pick the elements out."""
        builder, lanes = self.builder, self.indices.lanes
        terms = [self.indices.terms(offset, lane) for lane in range(lanes)]
        if any(values != terms[0][0] for values, _ in terms):
            return None
        places = [constant - terms[0][1] for _, constant in terms]
        if mask and not (has_cheap_masks(self.builder.target) and len(set(places)) == lanes):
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
                wanted = builder.shuffle(builder.broadcast(mask, lanes), owners, literal(0, "i1", lanes))
                loaded = self._load_masked(buffer, address, wanted)
            else:
                loaded = self.load_at(buffer, address, width)
            spread = builder.shuffle(loaded, [min(max(place - start, 0), width - 1) for place in places])
            order = [lane + lanes * (0 <= place - start < width) for lane, place in enumerate(places)]
            result = builder.shuffle(result, order, spread)
        return result

    def load_transposed(self, buffer: Buffer, offset: Linear, column: int) -> Value:
        """One of four columns: each lane has four neighbouring elements, from `offset` on."""
        indices, known = self.indices, self._loaded.setdefault(buffer, {})
        block = f"{indices.lanes} quads {indices.lane_stride(offset)} apart at {self.address(buffer, offset)}"
        if f"{block} {column}" not in known:
            known.update(
                (f"{block} {number}", each) for number, each in enumerate(self._columns(buffer, offset))
            )
        return known[f"{block} {column}"]

    def _columns(self, buffer: Buffer, offset: Linear) -> Iterator[Value]:
        """All four come out of the same eight shuffles."""
        builder, lanes = self.builder, self.indices.lanes
        width = max(4, whole_lanes(lanes))
        quads = [
            self.load_at(buffer, self.address(buffer, offset, min(lane, lanes - 1)), 4)
            for lane in range(width)
        ]
        rows = []
        for parts in (quads[row::4] for row in range(4)):
            while len(parts) > 1:
                pairs = zip(parts[::2], parts[1::2], strict=True)
                parts = [builder.shuffle(low, range(2 * low.lanes), high) for low, high in pairs]
            rows.append(parts[0])

        def within_quads(first: Value, second: Value, picks: list[int]) -> Value:
            return builder.shuffle(
                first, [quad + pick for quad in range(0, width, 4) for pick in picks], second
            )

        for half in (0, 2):
            interleave = [half, width + half, half + 1, width + half + 1]
            upper, lower = (within_quads(rows[row], rows[row + 1], interleave) for row in (0, 2))
            for pair in (0, 2):
                whole = within_quads(upper, lower, [pair, pair + 1, width + pair, width + pair + 1])
                yield whole if width == lanes else builder.shuffle(whole, range(lanes))

    def _any(self, mask: Value) -> Value:
        if mask.lanes == 1:
            return mask
        return self.builder.call(f"llvm.vector.reduce.or.{type_suffix('i1', mask.lanes)}", "i1", 1, mask)
