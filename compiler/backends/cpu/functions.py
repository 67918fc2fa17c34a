"""A kernel's functions and their control flow. runtime/module/manifest.py has the calling convention."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from ... import limits
from ...analysis.vectors import SERIES, vector_lanes
from ...language.expression import Operation
from ...language.linear import Linear, Variable
from ...llvm.elements import storage_type
from ...llvm.statements import Statements
from ...llvm.writer import FunctionWriter, ModuleWriter, Value, literal
from ...loops import storage
from ...loops.program import (
    Allocate,
    Body,
    For,
    PacedPrefetch,
    Prefetch,
    Program,
    Statement,
    Store,
    buffers_used,
    stores,
    transform,
)
from ...stages.stage import LoopKind
from .dot_products import emit_dot_products
from .matrix_tiles import MatrixUpdate, is_hint
from .memory import CpuMemory
from .prefetching import emit_paced_prefetch
from .tiles import TileUpdate
from .values import CpuValues
from .workspace import plan_allocation

_ARGUMENTS, _CONTEXT, _CLOSURE = (Value(name, "ptr") for name in ("%arguments", "%context", "%closure"))
_SHAPES = Value("%shapes", "ptr")
_BEGIN, _END, _THREAD = (Value(name, "i64") for name in ("%begin", "%end", "%thread"))


@dataclass(frozen=True)
class EntryPoint:
    """What an entry point shares with the tasks of its parallel loops."""

    module_writer: ModuleWriter
    symbol: str
    workspace_bytes: int
    per_thread_bytes: int
    tasks: Iterator[int] = field(default_factory=itertools.count)


def emit_entry(entry: EntryPoint, program: Program, body: Body) -> None:
    writer = FunctionWriter(entry.module_writer)
    function = _CpuStatements(entry, writer, _field(writer, _CONTEXT, 1))
    used = buffers_used(body)
    for position, buffer in enumerate(program.parameters):
        if buffer in used:
            function.memory.bases[buffer] = _field(writer, _ARGUMENTS, position)
    if program.prepared:
        block = _field(writer, _ARGUMENTS, len(program.parameters))
        for buffer, offset in storage.side_by_side(program.prepared)[0].items():
            function.memory.bases[buffer] = function.indices.step(block, "i8", literal(offset, "i64"))
    for position, variable in enumerate(program.shapes if body is program.body else ()):
        function.indices.values[variable] = _field(writer, _SHAPES, position, "i64", "i64")
    function.emit(body)
    header = f"i32 @{entry.symbol}({_ARGUMENTS}, {_SHAPES}, {_CONTEXT}) nounwind"
    writer.define(entry.symbol, header, literal(0, "i32"))


def _field(
    writer: FunctionWriter, record: Value, position: int, element: str = "ptr", slot: str = "ptr"
) -> Value:
    place = writer.pure("ptr", 1, f"getelementptr {slot}, {record}, i64 {position}", record)
    return writer.effect(element, 1, f"load {element}, {place}")


def _has_long_chain(store: Store) -> bool:
    return not store.combiner and any(
        isinstance(node, Operation) and node.name in SERIES for node in store.nodes
    )


def _guarded(statement: Statement, guard: Linear) -> Statement:
    return (
        replace(statement, guards=(guard, *statement.guards)) if isinstance(statement, Store) else statement
    )


class _CpuStatements(Statements):
    values: CpuValues
    memory: CpuMemory

    def __init__(self, entry: EntryPoint, writer: FunctionWriter, workspace: Value) -> None:
        super().__init__(CpuValues(writer))
        self.entry = entry
        self._workspace, self._workspace_used = workspace, 0
        #: While the loops of an update on matrix tiles are written: the update, and what its registers hold.
        self._matrix: MatrixUpdate | None = None
        self._in_tiles: dict[int, Value] = {}

    def _special(self, statement: Statement) -> None:
        if isinstance(statement, PacedPrefetch):
            emit_paced_prefetch(statement, self.memory)
        elif isinstance(statement, Prefetch):
            self.memory.prefetch(self.memory.address(statement.buffer, statement.offset), statement.level)
        elif isinstance(statement, For):
            self._parallel_loop(statement)

    def _store(self, store: Store) -> None:
        """Guards that are uniform across the lanes become a branch, and the others a mask."""
        if not store.guards:
            self.values.store(store, None)
            return
        varying = [guard for guard in store.guards if self.indices.lane_stride(guard) != 0]
        runs = self.indices.test_all([guard for guard in store.guards if guard not in varying])
        mask = runs is not False and self.indices.test_all(varying)
        if mask is False:
            return
        write = functools.partial(self.values.store, store, None if mask is True else mask)
        if isinstance(runs, Value):
            self.writer.branch(runs, write)
            self.memory.forget()
        else:
            write()

    def _allocate(self, allocate: Allocate) -> None:
        offsets, size = plan_allocation(allocate)
        for buffer in allocate.buffers:
            if buffer in offsets:
                offset = literal(self._workspace_used + offsets[buffer], "i64")
                self.memory.bases[buffer] = self.indices.step(self._workspace, "i8", offset)
            else:
                self.memory.bases[buffer] = self.writer.stack_slot(storage_type(buffer.dtype), buffer.size)
                self.memory.on_stack.add(buffer)
        self._workspace_used += size
        self.emit(self._after_matrix_update(allocate))
        self._workspace_used -= size
        for buffer in allocate.buffers:
            del self.memory.bases[buffer]

    def _after_matrix_update(self, allocate: Allocate) -> Body:
        """If matrix tiles can hold this register tile, write its sum. Returns what is left to write."""
        end = next((number for number, each in enumerate(allocate.body[1:], 2) if not is_hint(each)), 0)
        clear, steps = allocate.body[:1], allocate.body[1:end]
        update = MatrixUpdate.within(steps, self.writer.target)
        if update is None or [(each.buffer, each.combiner) for each in stores(clear)] != [
            (update.store.buffer, None)
        ]:
            return allocate.body
        self._matrix, self._in_tiles = update, {}
        update.emit(self.values, lambda: self.emit(steps))
        self._matrix = None
        return allocate.body[end:]

    def _serial_loop(self, loop: For) -> None:
        if self._matrix and loop is self._matrix.rows:
            self._matrix.step(self.values, self._in_tiles)
            return
        self._in_tiles = {}
        super()._serial_loop(loop)
        self._in_tiles = {}

    def _unrolled_loop(self, loop: For) -> None:
        if self._matrix and loop is self._matrix.rows:
            self._serial_loop(loop)
            return
        if loop.mark is LoopKind.TENSORIZED and emit_dot_products(self.values, loop):
            return
        if not self._matrix and (update := TileUpdate.at(loop, self.values)):
            # Unrolling the reduction in a cold tail would slow the build, and not speed the kernel by 1%.
            if self.in_rare_code and (rolled := update.rolled()):
                self._serial_loop(rolled)
            else:
                update.emit(self.values)
            return
        match loop.body:
            case (For(mark=LoopKind.VECTORIZED, limits=(), body=(Store(guards=()),)),):
                self.values.unrolled_loop = loop
        for value in range(loop.start, loop.stop):
            self._iteration(loop, value)
        self.values.unrolled_loop = None

    def _vector_loop(self, loop: For) -> None:
        """Full vectors, in a loop if there are many, and then one narrower vector for the tail."""
        inside = list(stores(loop.body))
        width = min(vector_lanes(self.writer.target, store.buffer.dtype) for store in inside)
        if loop.limits:
            self._limited_vector_loop(loop, width)
            return
        if not self.values.unrolled_loop and any(map(_has_long_chain, inside)):
            # LLVM splits a wide vector into interleaved registers, which hides the latency of the chain.
            width *= next(factor for factor in (4, 2, 1) if factor == 1 or loop.stop % (factor * width) == 0)
        rest = loop.start
        if loop.stop - loop.start > limits.UNROLLED_VECTORS * width:
            rest = loop.stop - (loop.stop - loop.start) % width
            with (
                self._counting(literal(loop.start, "i64"), literal(rest, "i64"), width) as counter,
                self.indices.vector(loop.variable, counter, width),
            ):
                self.emit(loop.body)
        for first in range(rest, loop.stop, width):
            with self.indices.vector(loop.variable, first, min(width, loop.stop - first)):
                self.emit(loop.body)
        self.indices.values.pop(loop.variable, None)

    def _limited_vector_loop(self, loop: For, width: int) -> None:
        """Full vectors up to a run-time limit, and then one masked vector."""
        writer, zero = self.writer, literal(0, "i64")
        stop = writer.intrinsic("smax", self._bound("smin", loop.stop, loop.limits), zero)
        rest = zero
        for lanes in (4 * width, width) if any(map(_has_long_chain, stores(loop.body))) else (width,):
            start, rest = rest, writer.binary("and", stop, literal(-lanes, "i64"))
            with (
                self._counting(start, rest, lanes) as counter,
                self.indices.vector(loop.variable, counter, lanes),
            ):
                self.emit(loop.body)
        # The masked lanes may lie past the loop's own extent, and so past the end of a stack buffer.
        on_stack, self.memory.on_stack = self.memory.on_stack, set()
        end = Variable("end", loop.stop + 1)
        self.indices.values[end], guard = stop, end.form - 1 - loop.variable.form
        with self._counting(rest, stop, width) as counter, self.indices.vector(loop.variable, counter, width):
            self.emit(transform(loop.body, lambda each: (_guarded(each, guard),)))
        self.memory.on_stack = on_stack
        del self.indices.values[loop.variable], self.indices.values[end]

    def _parallel_loop(self, loop: For) -> None:
        """Outline the body as a task. Its closure holds the workspace, the buffers and the loop counters."""
        entry, writer = self.entry, self.writer
        used = buffers_used(loop.body)
        buffers = {buffer: base for buffer, base in self.memory.bases.items() if buffer in used}
        counters = {
            variable: value for variable, value in self.indices.values.items() if isinstance(value, Value)
        }
        captured = [self._workspace, *buffers.values(), *counters.values()]
        closure = writer.stack_slot("i64", len(captured))
        for position, value in enumerate(captured):
            writer.write(f"store {value}, {self.indices.step(closure, 'i64', literal(position, 'i64'))}")

        inner = FunctionWriter(entry.module_writer)
        workspace, *copies = (
            _field(inner, _CLOSURE, position, value.element, "i64") for position, value in enumerate(captured)
        )
        own = inner.binary("mul", _THREAD, literal(entry.per_thread_bytes, "i64"))
        own = inner.binary("add", own, literal(entry.workspace_bytes, "i64"))
        task = _CpuStatements(
            entry, inner, inner.pure("ptr", 1, f"getelementptr i8, {workspace}, {own}", workspace, own)
        )
        task.memory.bases.update(zip(buffers, copies, strict=False))
        task.indices.values.update(self.indices.values)
        task.indices.values.update(zip(counters, copies[len(buffers) :], strict=True))
        with task._counting(_BEGIN, _END) as counter:
            task._iteration(loop, task._nth_value(loop, counter))
        symbol = f"{entry.symbol}.task{next(entry.tasks)}"
        inner.define(symbol, f"internal void @{symbol}({_CLOSURE}, {_BEGIN}, {_END}, {_THREAD}) nounwind")

        parallel_for = _field(writer, _CONTEXT, 0)
        count = self._trip_count(loop)
        writer.write(f"call void {parallel_for.name}({_CONTEXT}, ptr @{symbol}, {closure}, {count})")
        self.memory.forget()
