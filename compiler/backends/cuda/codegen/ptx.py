"""A launch as a function for LLVM's NVPTX back end.

Pointers stay generic: the back end works out which of them are global, shared or local.
"""

from collections.abc import Sequence

from .....runtime.dtypes import DType
from ....llvm.elements import storage_type
from ....llvm.writer import FunctionWriter, ModuleWriter, Value, literal
from ....loops.program import Buffer
from ....stages.stage import BLOCKS, LoopKind
from ..lowering.statements import Geometry
from .machine import MemoryAccess

_SHARED = "kf_shared"
# LLVM names float16's mma by the type of its sums, and the others by those of their operands.
_MMA_SUFFIXES = {
    DType.FLOAT16: "f32.f32",
    DType.BFLOAT16: "bf16",
    DType.FLOAT32: "tf32",
    DType.INT8: "s8",
    DType.UINT8: "u8",
}


class Ptx:
    def __init__(
        self, module_writer: ModuleWriter, geometry: Geometry, written: Sequence[bool], shapes: int
    ) -> None:
        """`written` says whether the launch stores through each pointer. `shapes` integers follow them."""
        self.writer, self._geometry, self._written = FunctionWriter(module_writer), geometry, written
        module_writer.symbols[_SHARED] = f"@{_SHARED} = external addrspace(3) global [0 x i8], align 16"
        self.shared = self.writer.pure("ptr", 1, f"addrspacecast ptr addrspace(3) @{_SHARED} to ptr")
        self.pointers: Sequence[Value] = [Value(f"%pointer{number}", "ptr") for number in range(len(written))]
        self.shapes: Sequence[Value] = [Value(f"%shape{number}", "i64") for number in range(shapes)]

    def index(self, axis: LoopKind) -> Value:
        register = f"{'ctaid' if axis in BLOCKS else 'tid'}.{axis[-1]}"
        return self.writer.convert(
            "zext", self.writer.call(f"llvm.nvvm.read.ptx.sreg.{register}", "i32", 1), "i64"
        )

    def local(self, buffer: Buffer) -> Value:
        return self.writer.stack_slot(storage_type(buffer.dtype), buffer.size)

    def place(self, access: MemoryAccess, is_store: bool) -> str:
        return f"{access.address}, align {access.alignment}"

    def barrier(self) -> None:
        self._do("barrier.cta.sync.aligned.all", literal(0, "i32"))

    def shuffle(self, word: Value, distance: int, members: Value) -> Value:
        arguments = members, word, literal(distance, "i32"), literal(31, "i32")
        return self._results("shfl.sync.bfly.i32", "i32", 1, *arguments)[0]

    def copy(self, destination: MemoryAccess, source: MemoryAccess) -> None:
        """As assembly, since LLVM's intrinsic takes no offsets, nor the predicate that asks for zeros."""
        size, places = destination.size, (self._in_space(destination, 3), self._in_space(source, 1))
        operands = [f"{place.type} elementtype([{size} x i8]) {place.name}" for place in places]
        # Only a copy of 16 bytes may bypass L1.
        text, constraints = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global $0, $1, {size}", "=*m,*m"
        if source.wanted is not None:
            operands.append(str(self.writer.binary("xor", source.wanted, literal(1, "i1"))))
            text, constraints = f"{text}, $2", f"{constraints},b"
        self.writer.write(f'call void asm sideeffect "{text};", "{constraints}"({", ".join(operands)})')

    def commit_copies(self) -> None:
        self._do("cp.async.commit.group")

    def wait_for_copies(self, pending: int) -> None:
        self._do("cp.async.wait.group", literal(pending, "i32"))

    def load_matrices(self, row: MemoryAccess, count: int, transposed: bool) -> list[Value]:
        name = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.b16.p3"
        return self._results(name, "i32", count, self._in_space(row, 3))

    def multiply_matrices(
        self, dtypes: tuple[DType, DType], a: Sequence[Value], b: Sequence[Value], c: Sequence[Value]
    ) -> list[Value]:
        words, shape = [*a, *b], f"m{4 * len(c)}n8k{16 * len(b) // dtypes[0].bytes}"
        if dtypes[0] is DType.FLOAT16:
            words = [self.writer.pure("half", 2, f"bitcast {word} to <2 x half>", word) for word in words]
        suffix = ".".join(_MMA_SUFFIXES[dtype] for dtype in dict.fromkeys(dtypes))
        # A warp must run it together. LLVM does not know that, and could copy it into both sides of a branch.
        name = f"mma.{shape}.row.col.{suffix}"
        return self._results(name, c[0].element, len(c), *words, *c, attribute=" convergent")

    def round_to_tf32(self, word: Value) -> Value:
        return self.writer.call(
            "llvm.nvvm.f2tf32.rna", "i32", 1, self.writer.convert("bitcast", word, "float")
        )

    def dot_product(self, dtypes: tuple[DType, DType], a: Value, b: Value, total: Value) -> Value:
        signs = ".".join("s" if dtype.is_signed else "u" for dtype in dtypes)
        return self._results(f"idp4a.{signs}", "i32", 1, a, b, total)[0]

    def define(self, symbol: str) -> None:
        parameters = ", ".join(
            f"ptr noalias {'' if written else 'readonly '}align 16 {pointer.name}"
            for pointer, written in zip(self.pointers, self._written, strict=True)
        )
        parameters = ", ".join(filter(None, [parameters, *map(str, self.shapes)]))
        # Told the block's size, ptxas keeps the registers within what a multiprocessor has.
        block = ",".join(map(str, self._geometry.block))
        self.writer.define(
            symbol, f'ptx_kernel void @{symbol}({parameters}) nounwind "nvvm.reqntid"="{block}"'
        )

    def _in_space(self, access: MemoryAccess, space: int) -> Value:
        return self.writer.convert("addrspacecast", access.address, f"ptr addrspace({space})")

    def _do(self, name: str, *arguments: Value) -> None:
        self.writer.write(self.writer.call_text(f"llvm.nvvm.{name}", "void", *arguments))

    def _results(
        self, name: str, element: str, count: int, *arguments: Value, attribute: str = ""
    ) -> list[Value]:
        writer = self.writer
        kind = element if count == 1 else f"{{{', '.join([element] * count)}}}"
        result = writer.effect(kind, 1, writer.call_text(f"llvm.nvvm.{name}", kind, *arguments) + attribute)
        if count == 1:
            return [result]
        return [writer.pure(element, 1, f"extractvalue {result}, {item}", result) for item in range(count)]
