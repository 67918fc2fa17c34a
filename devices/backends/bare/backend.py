"""The backend for a board without Python, or an emulator. It drives executor.c, which runs there."""

from __future__ import annotations

import dataclasses
import shlex
import struct
import weakref
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from typing import cast

from ....runtime import counters
from ....runtime.cpu import support
from ....runtime.errors import ArgumentError, BuildError, TargetError
from ....runtime.export.linking import link_shared
from ....runtime.module.module import Module
from ....runtime.module.weights import Weights
from ....runtime.targets.target import Target
from ..backend import DeviceBuffer
from . import detection
from .connection import Connection, Opcode

# Enough to keep the fastest candidates loaded while they are timed against each other.
_LIBRARIES_KEPT = 16
# Read-only memory lies on both sides of a buffer. The board's pages have one of these sizes.
_PAGE_SIZES = (4 << 10, 16 << 10, 64 << 10)
_GUARD_BYTES = _PAGE_SIZES[-1]


class BareBackend:
    """Give `ssh` (a host, with any options) or `emulator` (a command). An emulator needs a `target` too."""

    def __init__(self, *, ssh: str = "", emulator: str = "", target: str = ""):
        claimed = Target.parse(target) if target else None
        if claimed and claimed.system != "linux":
            raise TargetError(f"the executor runs on Linux only, not on '{claimed}'.")
        if claimed and emulator:
            self._connection = Connection.emulated(_words(emulator), claimed.architecture)
        else:
            self._connection = Connection.over_ssh(_words(ssh))
        self.close = weakref.finalize(self, self._connection.close)
        greeting, read_file = self._connection.greeting, cache(self._connection.read_file)
        detected = detection.detect(greeting, read_file)
        if claimed:
            detection.check_claim(claimed, detected, greeting, read_file)
        if cores := detection.cores_to_pin(read_file):
            mask = sum(1 << core for core in cores)
            self._connection.send(Opcode.PIN, payload=mask.to_bytes(8 * (max(cores) // 64 + 1), "little"))
            claimed = claimed and dataclasses.replace(claimed, cores=min(claimed.cores, len(cores)))
        self.target = dataclasses.replace(claimed or detected, emulated=bool(emulator) or detected.emulated)
        self._load = lru_cache(_LIBRARIES_KEPT)(_Library)
        self._weights: weakref.WeakKeyDictionary[Weights, _Memory] = weakref.WeakKeyDictionary()

    def allocate(self, size: int) -> _Memory:
        return _Memory(self._connection, size)

    def keep_weights(self, module: Module) -> _Memory:
        """The board's copy of a model's weights, which stays there for as long as the worker has them."""
        weights = module._contents().require_weights()
        if weights not in self._weights:
            memory = self.allocate(len(weights.block))
            memory.write(0, weights.block.data)
            memory.protect()
            self._weights[weights] = memory
        return self._weights[weights]

    def launch(
        self, module: Module, inputs: Sequence[DeviceBuffer], outputs: Sequence[DeviceBuffer], threads: int
    ) -> _BareBoundKernel:
        library = self._load(self._connection, module.code, module.target)
        return _BareBoundKernel(self, library, module, cast(list[_Memory], [*inputs, *outputs]), threads)

    @cached_property
    def sweep_buffer(self) -> _Memory | None:
        size = support.sweep_bytes(self.target)
        return self.allocate(size) if size else None


class _Memory:
    def __init__(self, connection: Connection, size: int):
        self._connection = connection
        self.size = size
        # Even an empty buffer has an address, and a byte to flush.
        self.mapped_size = max(size, 1)
        ends = [-(-self.mapped_size // page) * page for page in _PAGE_SIZES]
        whole = ends[-1] + 2 * _GUARD_BYTES
        connection.send(Opcode.ALLOCATE, size=whole)
        if not (start := connection.receive_word()):
            raise MemoryError
        weakref.finalize(self, connection.send_later, Opcode.RELEASE, start, whole)
        self.address = start + _GUARD_BYTES
        connection.send(Opcode.PROTECT, start, _GUARD_BYTES)
        # Linux ignores the requests that do not start at one of its pages.
        for end in set(ends):
            connection.send(Opcode.PROTECT, self.address + end, whole - _GUARD_BYTES - end)
        self.margin_sizes = 0, ends[0] - size

    def write(self, offset: int, data: memoryview) -> None:
        if not 0 <= offset <= self.size - data.nbytes:
            raise ArgumentError(f"{data.nbytes} bytes at {offset} do not fit in a buffer of {self.size}")
        self._connection.send(Opcode.WRITE, self.address + offset, data.nbytes, data)

    def read(self) -> memoryview:
        self._connection.send(Opcode.READ, self.address, self.size)
        return memoryview(self._connection.receive(self.size))

    def write_margins(self, before: bytes, after: bytes) -> None:
        if after:
            self._connection.send(Opcode.WRITE, self.address + self.size, len(after), after)

    def read_margins(self) -> tuple[bytes, bytes]:
        if not (size := self.margin_sizes[1]):
            return b"", b""
        self._connection.send(Opcode.READ, self.address + self.size, size)
        return b"", bytes(self._connection.receive(size))

    def protect(self) -> None:
        self._connection.send(Opcode.PROTECT, self.address, self.mapped_size)

    def poison(self) -> None:
        self._connection.send(Opcode.POISON, self.address, self.size)


class _Library:
    def __init__(self, connection: Connection, code: bytes, target: Target):
        self.connection = connection
        connection.send(Opcode.LOAD, payload=link_shared(code, target))
        self._address = connection.receive_word(running_kernel=True)
        if not self._address:
            raise BuildError(f"the board cannot load the module: {connection.receive_text()}")
        weakref.finalize(self, connection.send_later, Opcode.UNLOAD, self._address)

    def find(self, symbol: str) -> int:
        self.connection.send(Opcode.FIND, self._address, payload=symbol.encode())
        if not (address := self.connection.receive_word()):
            raise BuildError(f"the module's code has no function {symbol!r}")
        return address


class _BareBoundKernel:
    def __init__(
        self, backend: BareBackend, library: _Library, module: Module, tensors: list[_Memory], threads: int
    ):
        (kernel,) = module.kernels
        self._backend, self._library, self._threads = backend, library, threads
        self._kernel, self._function = kernel, library.find(kernel.symbol)
        self._workspace = backend.allocate(kernel.workspace_bytes(threads))
        prepared = (
            backend.keep_weights(module) if kernel.weight_bytes else backend.allocate(kernel.prepared_bytes)
        )
        self._arguments = [*tensors, prepared]
        # Fresh zeros could be mistaken for padding that the kernel should have written.
        self._workspace.poison()
        if not kernel.weight_bytes:
            prepared.poison()
        if kernel.prepare_symbol:
            self._call(library.find(kernel.prepare_symbol), 1, [])

    def time(self, calls: int, flush: bool = False) -> float:
        return self._call(self._function, calls, self._flushed() if flush else []) / calls / 1e9

    def count(self, calls: int, flush: bool = False) -> counters.Counters:
        connection, names = self._library.connection, list(counters.EVENTS)
        regions = self._flushed() if flush else []
        for label, name in enumerate(names):
            connection.send(Opcode.OPEN_COUNTER, label, payload=counters.attributes(name))
        errors = {name: connection.receive_word() for name in names}
        readings: dict[str, list[counters.Reading]] = {name: [] for name in names if not errors[name]}
        self._call(self._function, calls, regions)
        connection.send(Opcode.CLOSE_COUNTERS)
        gains = connection.receive(32 * connection.receive_word())
        for label, count, wanted, counting in struct.iter_unpack("<4Q", gains):
            readings[names[label]].append((count, wanted, counting))
        missing = {name: counters.why_not(name, error) for name, error in errors.items() if error}
        return counters.summarise(readings, missing, calls)

    def _flushed(self) -> list[_Memory]:
        sweep = self._backend.sweep_buffer
        return [sweep] if sweep else [*self._arguments, self._workspace]

    def _call(self, function: int, calls: int, regions: Sequence[_Memory]) -> int:
        shapes = self._kernel.shapes
        words = [
            calls,
            self._threads,
            self._workspace.address,
            len(self._arguments),
            len(shapes),
            len(regions),
        ]
        words += [*(memory.address for memory in self._arguments), *shapes]
        words += [word for memory in regions for word in (memory.address, memory.mapped_size)]
        connection = self._library.connection
        connection.send(Opcode.TIME, function, payload=struct.pack(f"<{len(words)}Q", *words))
        nanoseconds = int.from_bytes(connection.receive(8, running_kernel=True), "little", signed=True)
        if nanoseconds < 0:
            raise self._kernel.error_for(-nanoseconds)
        return nanoseconds


def _words(command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise ArgumentError(f"cannot read {command!r}: {error}.") from None
    if not words:
        raise ArgumentError(
            "a bare board needs --ssh with a host, or --emulator with a command and --target."
        )
    return words
