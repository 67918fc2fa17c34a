"""Loads and stores of one thread, each as wide as its alignment allows."""

import itertools
import math
from collections.abc import Sequence
from typing import cast

from ....language.linear import Linear
from ....llvm.elements import storage_type
from ....llvm.indices import Indices, Terms
from ....llvm.memory import Memory
from ....llvm.writer import FunctionWriter, Value, literal, vector_type
from ....loops.pitches import by_pitch
from ....loops.program import Buffer
from .machine import Machine, MemoryAccess

WIDEST = 16


class GpuIndices(Indices):
    def congruence(self, form: Linear, lane: int = 0) -> tuple[int, int]:
        """`(modulus, remainder)`: the form is always the remainder plus a multiple of the modulus."""
        unknown = (
            coefficient
            for atom, coefficient in form.terms.items()
            if any(isinstance(self.values[variable], Value) for variable in atom.variables)
        )
        return math.gcd(*unknown), self.terms(form, lane)[1]

    def alignment(self, buffer: Buffer, offset: Linear, lane: int = 0) -> int:
        """In bytes. Every buffer starts at a multiple of the widest access."""
        parts = by_pitch(offset) if buffer.pitches else (offset,)
        step = math.gcd(*(number for part in parts for number in self.congruence(part, lane)))
        return math.gcd(step * buffer.dtype.bytes, WIDEST)

    def lanes_agree(self, form: Linear) -> bool:
        """Whether `form >= 0` holds for all lanes or for none, as where a tail ends with a whole vector."""
        if (stride := self.lane_stride(form)) is None:
            return False
        step, first = self.congruence(form)
        last = first + stride * (self.lanes - 1)
        return first // step == last // step if step else (first < 0) == (last < 0)

    def test(self, form: Linear) -> bool | Value:
        if self.lanes > 1 and not self.lanes_agree(form):
            return super().test(form)
        if isinstance(number := self.scalar(form), int):
            return number >= 0
        # What the innermost loop changes stands alone on one side, so that unrolled iterations share it.
        moving = self._moving(form, self._depth(form))
        # A GPU's registers have 32 bits.
        element = "i32" if max(-form.low, form.high, -moving.low, moving.high) < 2**30 else "i64"
        sides = (self._narrow(self.value(side), element) for side in (form - moving, -moving))
        return self.writer.compare("icmp sge", *sides)

    def test_together(self, forms: Sequence[Linear]) -> bool | Value:
        """`test_all` for forms on which the lanes agree, in three instructions of the innermost loop.

        Each form gets a bit field of one word, whose top bit is set where the form is below 0. What the loop
        does not change is clamped to the range in which it matters, so the fields are narrow. A convolution
        then tests the four borders of its image with one addition and one mask.
        """
        depth = max(map(self._depth, forms), default=0)
        moving = [self._moving(form, depth) for form in forms]
        widths = [(part.high - part.low).bit_length() for part in moving]
        if sum(map(bool, widths)) < 2 or sum(widths) + len(widths) > 32:
            return self.test_all(forms)
        writer, fixed, change, failures, shift = self.writer, literal(0, "i64"), Linear.of(0), 0, 0
        for form, part, width in zip(forms, moving, widths, strict=True):
            start = writer.intrinsic("smin", self.value(form - part), literal(-part.low, "i64"))
            start = writer.intrinsic("smax", start, literal(-part.high - 1, "i64"))
            field = writer.binary("sub", literal(2**width - 1, "i64"), start)
            fixed = writer.binary("add", fixed, writer.binary("shl", field, literal(shift, "i64")))
            change, failures, shift = (
                change - part * 2**shift,
                failures | 1 << shift + width,
                shift + width + 1,
            )
        word = writer.binary("add", self._narrow(fixed, "i32"), self._word(change))
        return writer.compare(
            "icmp eq", writer.binary("and", word, literal(failures, "i32")), literal(0, "i32")
        )

    def _word(self, form: Linear) -> Value:
        """The form's low 32 bits. LLVM would leave a sum of several terms in 64, at twice the cost."""
        terms, constant = self.terms(form)
        total = literal(constant % 2**32, "i32")
        for value, factor in terms:
            term = self.writer.binary("mul", self._narrow(value, "i32"), literal(factor % 2**32, "i32"))
            total = self.writer.binary("add", total, term)
        return total

    def _depth(self, form: Linear) -> int:
        """That of the innermost loop which changes the form."""
        return max((value.level for value, _ in self.terms(form)[0]), default=0)

    def _moving(self, form: Linear, depth: int) -> Linear:
        """The terms that the loop at this depth changes."""
        return form.part(lambda atom: self._depth(Linear({atom: 1})) == depth > 0)

    def _address(self, base: Value, element: str, terms: Terms, constant: int) -> Value:
        """One step for each loop, so that the addresses in a loop share the sum of its terms."""
        levels = itertools.groupby(sorted(terms, key=lambda term: term[0].level), lambda term: term[0].level)
        sums = (self._sum(tuple(group), 0) for _, group in levels)
        return super()._address(base, element, tuple((cast(Value, each), 1) for each in sums), constant)


class GpuMemory(Memory):
    """A GPU has no masked accesses. A masked-off load reads the start of its buffer instead.

    If that buffer may be empty, the load is branched around.
    """

    indices: GpuIndices

    def __init__(self, writer: FunctionWriter, indices: GpuIndices, machine: Machine) -> None:
        super().__init__(writer, indices)
        self.machine = machine

    def load(
        self, buffer: Buffer, offset: Linear, mask: Value | None = None, extra: Value | None = None
    ) -> Value:
        writer, lanes, stride = self.writer, self.indices.lanes, self.indices.lane_stride(offset)
        uniform = extra is None and (mask is None or mask.lanes == 1)
        if uniform and stride == 0:
            return self._load(buffer, offset, 0, 1, mask)
        if uniform and stride == 1 and buffer.size >= lanes:
            return self._load(buffer, offset, 0, lanes, mask)
        return writer.assemble(
            [
                self._load(
                    buffer,
                    offset,
                    lane,
                    1,
                    mask and writer.extract(mask, lane),
                    extra and writer.extract(extra, lane),
                )
                for lane in range(lanes)
            ]
        )

    def store(self, buffer: Buffer, offset: Linear, value: Value, mask: Value | None = None) -> None:
        assert mask is None
        writer, lanes = self.writer, self.indices.lanes
        self._loaded.pop(buffer, None)
        if self.indices.lane_stride(offset) == 1:
            pieces = [writer.broadcast(value, lanes)]
        else:
            pieces = [writer.extract(value, lane) for lane in range(lanes)]
        for lane, piece in enumerate(pieces):
            writer.write(
                f"store {piece}, {self.machine.place(self.access(buffer, offset, lane, piece.lanes), True)}"
            )

    def access(
        self, buffer: Buffer, offset: Linear, lane: int, count: int, wanted: Value | None = None
    ) -> MemoryAccess:
        base, address = self.bases[buffer], self.address(buffer, offset, lane)
        if wanted:
            address = self.writer.select(wanted, address, base)
        size = count * buffer.dtype.bytes
        limit = literal(buffer.bytes, "i64")
        if buffer.last is not None:
            limit = self.indices.pitched((buffer.last + 1) * buffer.dtype.bytes, buffer.pitches)
        alignment = self.indices.alignment(buffer, offset, lane)
        return MemoryAccess(buffer, base, address, size, alignment, wanted, limit)

    def _load(
        self,
        buffer: Buffer,
        offset: Linear,
        lane: int,
        count: int,
        wanted: Value | None,
        extra: Value | None = None,
    ) -> Value:
        element = storage_type(buffer.dtype)
        kind = vector_type(element, count)
        test, wanted = (wanted, None) if buffer.extents else (None, wanted)
        access = self.access(buffer, offset, lane, count, wanted)
        if extra:
            address = self.indices.step(access.address, element, extra)
            access = access._replace(address=address, alignment=buffer.dtype.bytes)
        known, key = self._loaded.setdefault(buffer, {}), f"{count} {access.address} {test}"

        def load() -> Value:
            return self.writer.effect(element, count, f"load {kind}, {self.machine.place(access, False)}")

        if key not in known and test:
            slot = self.writer.stack_slot(element, count)
            self.writer.write(f"store {kind} zeroinitializer, {slot}")
            self.writer.branch(test, lambda: self.writer.write(f"store {load()}, {slot}"))
            known[key] = self.writer.effect(element, count, f"load {kind}, {slot}")
        elif key not in known:
            known[key] = load()
        return known[key]
