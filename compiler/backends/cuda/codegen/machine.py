"""The instructions that only a GPU has. ptx.py writes them for one, and simulation.py for this machine."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from .....runtime.dtypes import DType
from ....llvm.writer import FunctionWriter, Value
from ....loops.program import Buffer
from ....stages.stage import LoopKind


class MemoryAccess(NamedTuple):
    """One load or store of a thread. Its size and alignment are in bytes."""

    buffer: Buffer
    base: Value
    address: Value
    size: int
    alignment: int
    #: The predicate. Where it is false, the value is unused, and a load's address is the buffer's start.
    wanted: Value | None
    #: The bytes that the buffer spans in this call.
    limit: Value


class Machine(Protocol):
    """Writes the function of one launch. The PTX ISA defines each instruction."""

    writer: FunctionWriter
    #: The start of the block's shared memory.
    shared: Value
    #: The launch's parameters: pointers, and then the call's sizes and pitches.
    pointers: Sequence[Value]
    shapes: Sequence[Value]

    def index(self, axis: LoopKind) -> Value:
        """blockIdx or threadIdx, as an i64."""

    def local(self, buffer: Buffer) -> Value:
        """Allocate uninitialised thread-local memory."""

    def place(self, access: MemoryAccess, is_store: bool) -> str:
        """The pointer and the alignment, as a load or a store spells them."""

    def barrier(self) -> None:
        """bar.sync"""

    def shuffle(self, word: Value, distance: int, members: Value) -> Value:
        """shfl.sync.bfly: the i32 of the lane whose number differs from this one's in the given bit."""

    def copy(self, destination: MemoryAccess, source: MemoryAccess) -> None:
        """cp.async. Where the source is not wanted, it is not read, and zeros stand for it."""

    def commit_copies(self) -> None:
        """cp.async.commit_group"""

    def wait_for_copies(self, pending: int) -> None:
        """cp.async.wait_group"""

    def load_matrices(self, row: MemoryAccess, count: int, transposed: bool) -> list[Value]:
        """ldmatrix.m8n8.b16: an i32 of each matrix. Lanes 8 m to 8 m + 7 give the rows of matrix m."""

    def multiply_matrices(
        self, dtypes: tuple[DType, DType], a: Sequence[Value], b: Sequence[Value], c: Sequence[Value]
    ) -> list[Value]:
        """mma.sync.row.col, with 4 rows for each sum in `c`, and 16 bytes along k for each i32 in `b`.

        The sums are int32 for 8-bit integers, and otherwise float32. float32 operands are TF32.
        """

    def round_to_tf32(self, word: Value) -> Value:
        """cvt.rna.tf32.f32, from and to the bits in an i32."""

    def dot_product(self, dtypes: tuple[DType, DType], a: Value, b: Value, total: Value) -> Value:
        """dp4a"""

    def define(self, symbol: str) -> None:
        """Finish the function."""
