"""Loads and stores, contiguous where the offset allows and lane by lane where it does not."""

from collections.abc import Sequence

from ...runtime.dtypes import DType
from ..language.linear import Linear
from ..lowering.program import Buffer
from .builder import Builder, Value, literal, type_suffix, vector_type
from .elements import storage_type
from .indices import Indices

# Up to this stride, one wide load and a shuffle beat a load for each lane.
_WIDEST_SHUFFLED_STRIDE = 4


class Memory:
    """Moves values in their storage type. A mask of None means every lane."""

    def __init__(self, builder: Builder, indices: Indices) -> None:
        self.builder, self.indices = builder, indices
        self.bases: dict[Buffer, Value] = {}
        self._loaded: dict[Buffer, dict[str, Value]] = {}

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
        stride = self.indices.lane_stride(offset) if extra is None or extra.lanes == 1 else None

        def address(lane: int) -> Value:
            place = self.address(buffer, offset, lane)
            if extra is None:
                return place
            return self.indices.step(place, storage_type(buffer.dtype), builder.extract(extra, lane))

        if stride == 0:
            return self._load_scalar(buffer, address(0), mask and self._any(mask))
        if stride == 1 and mask:
            kind = vector_type(element := storage_type(buffer.dtype), lanes)
            arguments = address(0), builder.broadcast(mask, lanes), Value("zeroinitializer", element, lanes)
            symbol = f"llvm.masked.load.{type_suffix(element, lanes)}.p0"
            return builder.effect(element, lanes, builder.call_text(symbol, kind, *arguments))
        if stride is not None and not mask and abs(stride) <= _WIDEST_SHUFFLED_STRIDE:
            return self._load_strided(buffer, address(0 if stride > 0 else lanes - 1), stride, lanes)
        return builder.assemble(
            [
                self._load_scalar(buffer, address(lane), mask and builder.extract(mask, lane))
                for lane in range(lanes)
            ]
        )

    def load_at(self, buffer: Buffer, address: Value, lanes: int, element: str | None = None) -> Value:
        element = element or storage_type(buffer.dtype)
        text = f"load {vector_type(element, lanes)}, {address}, align {buffer.dtype.bytes}"
        known = self._loaded.setdefault(buffer, {})
        if text not in known:
            known[text] = self.builder.effect(element, lanes, text)
        return known[text]

    def store(self, buffer: Buffer, offset: Linear, value: Value, mask: Value | None = None) -> None:
        builder, lanes, align = self.builder, self.indices.lanes, buffer.dtype.bytes
        self._loaded.pop(buffer, None)
        if lanes > 1 and self.indices.lane_stride(offset) != 1:
            discard = mask and builder.stack_slot(value.element, 1)
            for lane in range(lanes):
                place = self.address(buffer, offset, lane)
                if mask and discard:
                    place = builder.select(builder.extract(mask, lane), place, discard)
                builder.write(f"store {builder.extract(value, lane)}, {place}, align {align}")
        elif mask:
            symbol = f"llvm.masked.store.{type_suffix(value.element, lanes)}.p0"
            arguments = builder.broadcast(value, lanes), self.address(buffer, offset), mask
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

    def _load_scalar(self, buffer: Buffer, address: Value, wanted: Value | None) -> Value:
        # The first element is always there to be read, which saves a branch.
        return self.load_at(
            buffer, self.builder.select(wanted, address, self.bases[buffer]) if wanted else address, 1
        )

    def _load_strided(self, buffer: Buffer, lowest: Value, stride: int, lanes: int) -> Value:
        """Cover the lanes' elements with two vectors that meet or overlap, and pick them out."""
        if stride == 1:
            return self.load_at(buffer, lowest, lanes)
        places = [abs(stride) * lane for lane in range(lanes)][:: 1 if stride > 0 else -1]
        span = max(places) + 1
        width = min(lanes * -(-span // (2 * lanes)), span)
        second = self.indices.step(lowest, storage_type(buffer.dtype), literal(span - width, "i64"))
        low, high = self.load_at(buffer, lowest, width), self.load_at(buffer, second, width)
        return self.builder.shuffle(
            low, [place if place < width else place + 2 * width - span for place in places], high
        )

    def _any(self, mask: Value) -> Value:
        if mask.lanes == 1:
            return mask
        return self.builder.call(f"llvm.vector.reduce.or.{type_suffix('i1', mask.lanes)}", "i1", 1, mask)
