"""A launch as a coroutine for this machine. simulator.ll runs one for each thread of a block, in turns."""

import itertools
from collections.abc import Sequence
from functools import partial
from importlib import resources

from .....runtime.dtypes import DType
from ....llvm.elements import storage_type
from ....llvm.maths.conversions import widen
from ....llvm.maths.number import Number, define_once
from ....llvm.writer import FunctionWriter, ModuleWriter, Value, literal
from ....loops.program import Buffer
from ....stages.stage import BLOCKS, THREADS, LoopKind
from ..lowering.statements import Geometry
from .machine import MemoryAccess

IMPORTS = frozenset(("aligned_alloc", "calloc", "free"))

_SELF, _POINTERS = Value("%self", "ptr"), Value("%pointers", "ptr")
BLOCK, THREAD = Value("%block", "i64"), Value("%thread", "i64")
# The kinds of access that kf.touch tells apart.
_GLOBAL, _READ, _WRITE, _COPY = range(4)
# The lowest bit of a float32 that TF32 keeps, and the bits of a GPU's NaN.
_TF32_STEP, _NAN = 0x2000, 0x7FFF_FFFF
_DEFINED = "frame touch post peek pause copy commit wait row mma simulate"


def add_simulator(module_writer: ModuleWriter) -> None:
    declared = ["llvm.memset.p0.i64", *(f"kf.{name}" for name in _DEFINED.split())]
    module_writer.symbols.update(dict.fromkeys(declared, ""))
    module_writer.symbols["kf.simulate"] = resources.files(__package__).joinpath("simulator.ll").read_text()


def _add_products(dtypes: tuple[DType, DType], total: Number, *words: Number) -> Number:
    """Add the products of the elements in two words to a sum. All three come as their bits."""

    def element(word: Number, dtype: DType) -> Number:
        if dtype is DType.FLOAT32:
            return (word & -_TF32_STEP).view(dtype)
        narrow = word.convert("trunc", dtype)
        return widen(narrow) if dtype.is_float else narrow.resize(DType.INT32)

    total = total.view(DType.FLOAT32 if dtypes[0].is_float else DType.INT32)
    for shift in range(0, 32, dtypes[0].bits):
        a, b = (element(word >> shift, dtype) for word, dtype in zip(words, dtypes, strict=True))
        total += a * b
    return total.bits


class Simulation:
    def __init__(
        self, module_writer: ModuleWriter, geometry: Geometry, written: Sequence[bool], shapes: int
    ) -> None:
        """After the pointers come the shapes and then the grid's dimensions, in slots of the same width."""
        self.writer = writer = FunctionWriter(module_writer)
        self._geometry, self._sites = geometry, itertools.count(1)
        writer.write("%id = call token @llvm.coro.id(i32 0, ptr null, ptr null, ptr null)")
        writer.write("%size = call i64 @llvm.coro.size.i64()")
        writer.write(f"%frame = call ptr @kf.frame({_SELF}, i64 %size)")
        writer.write("%handle = call ptr @llvm.coro.begin(token %id, ptr %frame)")
        self.shared = Value("%shared", "ptr")
        slots = []
        for number, kind in enumerate(["ptr"] * len(written) + ["i64"] * (shapes + len(BLOCKS))):
            place = writer.pure("ptr", 1, f"getelementptr ptr, {_POINTERS}, i64 {number}")
            slots.append(writer.effect(kind, 1, f"load {kind}, {place}"))
        self.pointers: Sequence[Value] = slots[: len(written)]
        self.shapes: Sequence[Value] = slots[len(written) : -len(BLOCKS)]
        self._grid = slots[-len(BLOCKS) :]

    def index(self, axis: LoopKind) -> Value:
        whole, sizes, axes = (
            (BLOCK, self._grid, BLOCKS)
            if axis in BLOCKS
            else (THREAD, [literal(each, "i64") for each in self._geometry.block], THREADS)
        )
        position = axes.index(axis)
        for size in sizes[:position]:
            whole = self.writer.binary("udiv", whole, size)
        return self.writer.binary("urem", whole, sizes[position])

    def local(self, buffer: Buffer) -> Value:
        """The buffer is filled with NaN, like shared memory.

        The fill also makes LLVM keep the buffer in the coroutine's frame. Without it, the buffer would be
        lost if each iteration of a loop suspended first and then wrote one element.
        """
        writer = self.writer
        slot = writer.stack_slot(storage_type(buffer.dtype), buffer.size)
        fill = slot, literal(-1, "i8"), literal(buffer.bytes, "i64"), literal(0, "i1")
        writer.write(writer.call_text("llvm.memset.p0.i64", "void", *fill))
        return slot

    def place(self, access: MemoryAccess, is_store: bool) -> str:
        # The caller's arrays are aligned only to their elements, so alignment is checked, and not assumed.
        address = (
            access.address
            if access.buffer.scope == "local"
            else self._touch(access, _WRITE if is_store else _READ)
        )
        return f"{address}, align 1"

    def barrier(self) -> None:
        self._pause(is_barrier=True)

    def shuffle(self, word: Value, distance: int, members: Value) -> Value:
        self._post([word])
        return self._call("peek", "i32", literal(distance, "i64"), members)

    def copy(self, destination: MemoryAccess, source: MemoryAccess) -> None:
        read = size = literal(destination.size, "i32")
        if source.wanted:
            read = self.writer.select(source.wanted, size, literal(0, "i32"))
            source = source._replace(address=self.writer.select(source.wanted, source.address, source.base))
        self._do("copy", self._touch(destination, _COPY), self._touch(source, _READ), read, size)

    def commit_copies(self) -> None:
        self._do("commit")

    def wait_for_copies(self, pending: int) -> None:
        self._do("wait", literal(pending, "i32"))

    def load_matrices(self, row: MemoryAccess, count: int, transposed: bool) -> list[Value]:
        words = self.writer.effect("i32", 4, f"load <4 x i32>, {self.place(row, False)}")
        self._post([self.writer.extract(words, lane) for lane in range(4)])
        flag = literal(int(transposed), "i1")
        return [self._call("row", "i32", literal(matrix, "i64"), flag) for matrix in range(count)]

    def multiply_matrices(
        self, dtypes: tuple[DType, DType], a: Sequence[Value], b: Sequence[Value], c: Sequence[Value]
    ) -> list[Value]:
        zero, adder = literal(0, "i32"), Value(f"@{self._adder(dtypes)}", "ptr")
        self._post([*a, *[zero] * (4 - len(a)), *b, *[zero] * (2 - len(b))])
        sums = (self.writer.convert("bitcast", total, "i32") for total in c)
        results = [
            self._call("mma", "i32", adder, literal(item, "i64"), each) for item, each in enumerate(sums)
        ]
        return [self.writer.convert("bitcast", each, c[0].element) for each in results]

    def round_to_tf32(self, word: Value) -> Value:
        bits = Number(self.writer, word, DType.UINT32)
        return (bits + _TF32_STEP // 2 & -_TF32_STEP).unless(bits.view(DType.FLOAT32).is_nan, _NAN).value

    def dot_product(self, dtypes: tuple[DType, DType], a: Value, b: Value, total: Value) -> Value:
        return self.writer.effect("i32", 1, self.writer.call_text(self._adder(dtypes), "i32", total, a, b))

    def _adder(self, dtypes: tuple[DType, DType]) -> str:
        """The symbol of `_add_products` for these dtypes."""
        symbol, word = (
            f"kf.add_products.{dtypes[0]}.{dtypes[1]}",
            Number(self.writer, literal(0, "i32"), DType.UINT32),
        )
        define_once(symbol, "noinline", partial(_add_products, dtypes), [word] * 3, 1)
        return symbol

    def define(self, symbol: str) -> None:
        self._do("pause", literal(-1, "i32"))
        for line in (
            "br label %leave",
            "leave:",
            "call void @llvm.coro.end(ptr %handle, i1 false, token none)",
        ):
            self.writer.write(line)
        parameters = f"{_SELF}, {_POINTERS}, {self.shared}, {BLOCK}, {THREAD}"
        header = f"internal ptr @{symbol}({parameters}) presplitcoroutine nounwind"
        self.writer.define(symbol, header, Value("%handle", "ptr"))

    def _touch(self, access: MemoryAccess, kind: int) -> Value:
        kinds = literal(_GLOBAL if access.buffer.scope == "global" else kind, "i32")
        size, alignment = literal(access.size, "i64"), literal(access.alignment, "i64")
        limit = access.limit
        if access.wanted and access.buffer.extents:
            # A copy that is not wanted reads nothing, so its buffer may be empty.
            limit = self.writer.select(access.wanted, limit, size)
        if access.wanted:
            kinds = self.writer.select(access.wanted, kinds, literal(_GLOBAL, "i32"))
        return self._call("touch", "ptr", access.address, access.base, limit, size, alignment, kinds)

    def _post(self, words: Sequence[Value]) -> None:
        """Publish some words to the rest of the warp, and suspend until every lane has done so."""
        for position, word in enumerate(words):
            self._do("post", literal(position, "i64"), word)
        self._pause(is_barrier=False)

    def _pause(self, *, is_barrier: bool) -> None:
        site = 2 * next(self._sites) + is_barrier
        self._do("pause", literal(site, "i32"))
        state = self.writer.effect("i8", 1, "call i8 @llvm.coro.suspend(token none, i1 false)")
        self.writer.write(f"switch {state}, label %leave [i8 0, label %site{site}]")
        self.writer.write(f"site{site}:")

    def _call(self, name: str, result: str, *arguments: Value) -> Value:
        return self.writer.effect(result, 1, self.writer.call_text(f"kf.{name}", result, _SELF, *arguments))

    def _do(self, name: str, *arguments: Value) -> None:
        self.writer.write(self.writer.call_text(f"kf.{name}", "void", _SELF, *arguments))
