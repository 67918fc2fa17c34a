"""Loads and stores. Each back end chooses its instructions; this is the bookkeeping that they share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from ...runtime.dtypes import DType
from ..language.linear import Extent, Linear, Variable
from ..language.sizes import extent_form
from ..loops.program import Buffer
from .elements import storage_type
from .indices import Indices
from .writer import FunctionWriter, Value, literal, vector_type


class Memory(ABC):
    """Moves values in their storage type. A mask of None means every lane."""

    def __init__(self, writer: FunctionWriter, indices: Indices) -> None:
        self.writer, self.indices = writer, indices
        self.bases: dict[Buffer, Value] = {}
        self._loaded: dict[Buffer, dict[str, Value]] = {}

    def forget(self) -> None:
        """Stop reusing earlier loads. Called wherever control flow splits or joins."""
        self._loaded.clear()

    def address(self, buffer: Buffer, offset: Linear, lane: int = 0) -> Value:
        return self.indices.address(
            self.bases[buffer], storage_type(buffer.dtype), offset, lane, buffer.pitches
        )

    @abstractmethod
    def load(
        self, buffer: Buffer, offset: Linear, mask: Value | None = None, extra: Value | None = None
    ) -> Value:
        """`extra` is a gather's run-time offset. The result is a scalar if all lanes read one element."""

    @abstractmethod
    def store(self, buffer: Buffer, offset: Linear, value: Value, mask: Value | None = None) -> None:
        """A scalar value is stored to every lane."""

    def load_at(self, buffer: Buffer, address: Value, lanes: int, element: str | None = None) -> Value:
        """A plain contiguous load, which reuses an earlier result where it can."""
        element = element or storage_type(buffer.dtype)
        text = f"{vector_type(element, lanes)}, {address}, align {buffer.dtype.bytes}"
        known = self._loaded.setdefault(buffer, {})
        in_register = self._note_use(buffer, text)
        if text not in known or not in_register:
            # Only `volatile` stops LLVM from merging a reload with the first load, which would spill.
            known[text] = self.writer.effect(element, lanes, f"load {'volatile ' * (text in known)}{text}")
        return known[text]

    def _note_use(self, buffer: Buffer, load: str) -> bool:
        """Record a use of a load, and say whether its earlier result can still be in a register."""
        return True

    def clamped_offset(
        self,
        indices: Sequence[tuple[Value, DType]],
        gathers: Sequence[tuple[Extent, int]],
        pitches: Sequence[Variable] = (),
    ) -> Value:
        """The run-time offset of a gather, with each index clamped to its dimension."""
        writer, total = self.writer, literal(0, "i64")
        for (index, dtype), (extent, stride) in zip(indices, gathers, strict=True):
            if dtype.bits < 64:
                index = writer.convert("sext" if dtype.is_signed else "zext", index, "i64")
            if dtype.is_signed:
                index = writer.intrinsic("smax", index, literal(0, "i64", index.lanes))
            last, step = (
                self.indices.value(extent_form(extent) - 1),
                self.indices.pitched(Linear.of(stride), pitches),
            )
            if extent_form(extent).low < 1:
                last = writer.intrinsic("smax", last, literal(0, "i64"))
            index = writer.intrinsic("umin", index, writer.broadcast(last, index.lanes))
            index = writer.binary("mul", index, writer.broadcast(step, index.lanes))
            total = writer.binary("add", *self.indices.matched([total, index]))
        return total
