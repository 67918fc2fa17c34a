"""A simulation that also counts bank conflicts. Threads log their accesses, and NumPy compares the lanes'."""

import ctypes
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .....runtime.cuda.target import WARP
from ....llvm.writer import ModuleWriter, Value, literal
from ..lowering.banks import count_conflicts
from ..lowering.statements import Geometry
from .machine import MemoryAccess
from .simulation import BLOCK, THREAD, Simulation

# An entry's fields: the site, the block, the thread, the iteration of the loops around it, and the address.
_FIELDS, _ENTRIES = 5, 1 << 16
_SCRAMBLE = 0x1F3D_5B79_A2C4_E681

_NOTE = """
define internal void @kf.note(i64 %site, i64 %block, i64 %thread, i64 %iteration, i64 %address) nounwind {{
entry:
  %count = load i64, ptr {count}
  %one = insertvalue [5 x i64] poison, i64 %site, 0
  %two = insertvalue [5 x i64] %one, i64 %block, 1
  %three = insertvalue [5 x i64] %two, i64 %thread, 2
  %four = insertvalue [5 x i64] %three, i64 %iteration, 3
  %five = insertvalue [5 x i64] %four, i64 %address, 4
  %place = getelementptr [5 x i64], ptr {entries}, i64 %count
  store [5 x i64] %five, ptr %place
  %more = add i64 %count, 1
  store i64 %more, ptr {count}
  %is_full = icmp eq i64 %more, {capacity}
  br i1 %is_full, label %empty, label %done
empty:
  call void {empty}()
  br label %done
done:
  ret void
}}"""


class _Site(NamedTuple):
    """One load or store in the code. If it is not aligned to its size, it is several of the smaller size."""

    launch: int
    buffer: str
    size: int
    pieces: int
    lanes: int


class ConflictLog:
    """The code that is emitted for a log holds its addresses, so the log must outlive that code's calls."""

    def __init__(self) -> None:
        self.sites: list[_Site] = []
        self._entries, self._count = np.zeros((_ENTRIES, _FIELDS), np.int64), np.zeros(1, np.int64)
        #: The entries of the block that is still running.
        self._open = self._entries[:0]
        self._conflicts = Counter[str]()
        self._when_full = ctypes.CFUNCTYPE(None)(lambda: self._empty(is_over=False))

    @property
    def function(self) -> str:
        places = {
            "count": self._count.ctypes.data,
            "entries": self._entries.ctypes.data,
            "empty": ctypes.cast(self._when_full, ctypes.c_void_p).value,
        }
        pointers = {name: f"inttoptr (i64 {address} to ptr)" for name, address in places.items()}
        return _NOTE.format(capacity=_ENTRIES, **pointers)

    def totals(self) -> dict[str, int]:
        """The conflicts so far, for each shared buffer."""
        self._empty(is_over=True)
        return {site.buffer: self._conflicts[site.buffer] for site in self.sites}

    def _empty(self, *, is_over: bool) -> None:
        entries = np.concatenate([self._open, self._entries[: self._count[0]]])
        launches = np.array([site.launch for site in self.sites], np.int64)[entries[:, 0]]
        is_open = (entries[:, 1] == entries[-1:, 1]) & (launches == launches[-1:]) & (not is_over)
        self._count[0], self._open, entries = 0, entries[is_open], entries[~is_open]
        entries = entries[np.argsort(entries[:, 0], kind="stable")]
        numbers, starts = np.unique(entries[:, 0], return_index=True)
        for number, own in zip(numbers, np.split(entries, starts[1:]), strict=False):
            site = self.sites[number]
            _, block, thread, iteration, address = own[(own[:, 4] >= 0) & (own[:, 2] % WARP < site.lanes)].T
            if len(address):
                warps = block * WARP + thread // WARP
                accesses = np.unique(iteration * _SCRAMBLE + warps, return_inverse=True)[1]
                conflicts = count_conflicts(accesses, thread % WARP, address, site.size)
                self._conflicts[site.buffer] += site.pieces * conflicts


class CountingSimulation(Simulation):
    def __init__(
        self,
        log: ConflictLog,
        module_writer: ModuleWriter,
        geometry: Geometry,
        written: Sequence[bool],
        shapes: int,
    ) -> None:
        super().__init__(module_writer, geometry, written, shapes)
        module_writer.symbols["kf.note"] = log.function
        self._log, self._launch, self._lanes = log, len(log.sites), WARP

    def load_matrices(self, row: MemoryAccess, count: int, transposed: bool) -> list[Value]:
        self._lanes = 8 * count  # The other lanes' addresses are ignored.
        words = super().load_matrices(row, count, transposed)
        self._lanes = WARP
        return words

    def _touch(self, access: MemoryAccess, kind: int) -> Value:
        if access.buffer.scope == "shared":
            self._note(access)
        return super()._touch(access, kind)

    def _note(self, access: MemoryAccess) -> None:
        writer, size, site = (
            self.writer,
            min(access.size, access.alignment),
            literal(len(self._log.sites), "i64"),
        )
        self._log.sites.append(
            _Site(self._launch, access.buffer.name, size, access.size // size, self._lanes)
        )
        # All threads run each loop equally often, so its counters tell which lanes' accesses are one warp's.
        iteration = literal(0, "i64")
        for counter in writer.counters:
            iteration = writer.binary(
                "add", writer.binary("mul", iteration, literal(_SCRAMBLE, "i64")), counter
            )
        address = writer.binary(
            "sub", *(writer.convert("ptrtoint", each, "i64") for each in (access.address, self.shared))
        )
        if access.wanted:
            address = writer.select(access.wanted, address, literal(-1, "i64"))
        writer.write(writer.call_text("kf.note", "void", site, BLOCK, THREAD, iteration, address))
