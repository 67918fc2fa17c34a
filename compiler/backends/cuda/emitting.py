"""Emitting a function for each of a kernel's launches, and describing it in the manifest."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

from ....runtime.cpu.formula_ir import FormulaWriter
from ....runtime.cuda.target import LOCAL_BYTES_PER_THREAD, GpuTarget
from ....runtime.module import manifest
from ...interface import formula_of
from ...language.linear import Variable
from ...language.sizes import Size
from ...llvm.writer import FunctionWriter, ModuleWriter, Value, literal
from ...loops import storage
from ...loops.program import Allocate, Body, Buffer, For, Program, buffers_used, stores, walk
from ...stages.refusal import refuse
from ...stages.stage import BLOCKS
from .codegen.machine import Machine
from .codegen.threads import Thread
from .lowering.geometry import check_block_size
from .lowering.statements import Geometry, GridLaunch, allocated, launches

# A slot among a kernel's arguments, and an offset from it.
_Place = tuple[int, int]
# Starts the function of one launch, given for each pointer whether the launch stores through it, and how many
# entries the call's shapes have.
NewMachine = Callable[[ModuleWriter, Geometry, Sequence[bool], int], Machine]


def emit_launches(
    module_writer: ModuleWriter, new_machine: NewMachine, target: GpuTarget, program: Program, symbol: str
) -> tuple[tuple[manifest.Launch, ...], int]:
    """Write a function for each launch. Returns their manifest entries, and the size of the workspace."""
    count = len(program.parameters)
    places = {buffer: (slot, 0) for slot, buffer in enumerate(program.parameters)}
    places |= {
        buffer: (count, offset) for buffer, offset in storage.side_by_side(program.prepared)[0].items()
    }
    emitted, numbers, workspace_bytes = [], itertools.count(), 0
    for body, prepares in ((program.prepare, True), (program.body, False)):
        offsets, size = _plan_workspace(body)
        places |= {buffer: (count + 1, offset) for buffer, offset in offsets.items()}
        workspace_bytes = max(workspace_bytes, size)
        for launch in launches(body):
            # No name that a user can give has a "$".
            emitted.append(
                _emit(
                    module_writer,
                    new_machine,
                    target,
                    launch,
                    f"{symbol}${next(numbers)}",
                    places,
                    None if prepares else program,
                )
            )
    return tuple(emitted), workspace_bytes


def shared_memory(launch: GridLaunch, target: GpuTarget) -> tuple[dict[Buffer, int], int]:
    """An offset for each shared buffer, and their joint size. Refuses a launch that the GPU cannot hold."""
    *_, name = (store.buffer.name for store in stores(launch.body))
    check_block_size(launch.geometry, name, target.threads_per_block)
    offsets, size = storage.side_by_side(allocated(launch.body, "shared"))
    if size > target.shared_bytes:
        parts = ", ".join(f"{buffer.name} {buffer.bytes:,}" for buffer in offsets)
        refuse(
            f"the launch of stage {name} needs {size:,} bytes of shared memory ({parts}); "
            f"'{target}' gives a block {target.shared_bytes:,}.",
            "Attach the shared stages to an inner loop, or use smaller tiles.",
        )
    if (local := sum(buffer.bytes for buffer in allocated(launch.body, "local"))) > LOCAL_BYTES_PER_THREAD:
        refuse(
            f"the launch of stage {name} needs {local:,} bytes for each thread; "
            f"the limit is {LOCAL_BYTES_PER_THREAD:,}.",
            "Attach the local stages to an inner loop, or leave them at the root.",
        )
    return offsets, size


def _plan_workspace(body: Body) -> tuple[dict[Buffer, int], int]:
    match body:
        case (Allocate(buffers=(_, *_)) as allocate,):
            return storage.overlay(allocate, set(allocate.buffers))
    return {}, 0


def _emit(
    module_writer: ModuleWriter,
    new_machine: NewMachine,
    target: GpuTarget,
    launch: GridLaunch,
    symbol: str,
    places: Mapping[Buffer, _Place],
    program: Program | None,
) -> manifest.Launch:
    """`program` is None for a launch that prepares constants, which gets no shapes."""
    geometry, used = launch.geometry, buffers_used(launch.body)
    offsets, shared_bytes = shared_memory(launch, target)
    parameters = [buffer for buffer in places if buffer in used]
    written = {store.buffer for store in stores(launch.body)}
    shapes = program.shapes if program else ()
    machine = new_machine(module_writer, geometry, [buffer in written for buffer in parameters], len(shapes))
    bases = dict(zip(parameters, machine.pointers, strict=True))
    bases |= {buffer: _step(machine.writer, machine.shared, offset) for buffer, offset in offsets.items()}
    thread = Thread(machine, target, geometry, bases)
    thread.indices.values.update(zip(shapes, machine.shapes, strict=True))
    thread.emit(launch.body)
    machine.define(symbol)
    arguments = tuple(places[buffer] for buffer in parameters)
    factors = _grid_factors(launch, program.sizes) if program else ()
    return manifest.Launch(
        symbol, geometry.grid, geometry.block, shared_bytes, arguments, program is None, grid_factors=factors
    )


def _grid_factors(launch: GridLaunch, sizes: Sequence[Variable]) -> tuple[manifest.GridFactor, ...]:
    declared = [Size(size.form) for size in sizes]
    bound = {each.mark: each for each in walk(launch.body) if isinstance(each, For) and each.mark in BLOCKS}
    return tuple(
        manifest.GridFactor(BLOCKS.index(mark), formula_of(digit.limit, declared), digit.radix)
        for mark, loop in bound.items()
        for digit in loop.digits
    )


def emit_simulated_entry(
    module_writer: ModuleWriter, symbol: str, plan: list[manifest.Launch], workspace_slot: int, shapes: int
) -> None:
    """A function with the calling convention of a CPU's kernel, which simulates the launches in turn."""
    writer = FunctionWriter(module_writer)
    fault = literal(0, "i32")
    places = (_step(writer, Value("%shapes", "ptr"), number, "i64") for number in range(shapes))
    given = [writer.effect("i64", 1, f"load i64, {place}") for place in places]
    for launch, grid in zip(plan, _simulated_grids(writer, plan), strict=True):
        pointers = writer.stack_slot("ptr", len(launch.arguments) + shapes + len(grid))
        for position, number in enumerate([*given, *grid], len(launch.arguments)):
            writer.write(f"store {number}, {_step(writer, pointers, position, 'ptr')}")
        for position, (slot, offset) in enumerate(launch.arguments):
            record, field = ("%context", 1) if slot == workspace_slot else ("%arguments", slot)
            start = writer.effect("ptr", 1, f"load ptr, {_step(writer, Value(record, 'ptr'), field, 'ptr')}")
            writer.write(f"store {_step(writer, start, offset)}, {_step(writer, pointers, position, 'ptr')}")
        sizes = math.prod(launch.block), launch.shared_bytes
        arguments = (
            fault,
            Value(f"@{launch.symbol}", "ptr"),
            pointers,
            functools.reduce(functools.partial(writer.binary, "mul"), grid),
            *(literal(each, "i64") for each in sizes),
        )
        fault = writer.effect("i32", 1, writer.call_text("kf.simulate", "i32", *arguments))
    writer.define(symbol, f"i32 @{symbol}(ptr %arguments, ptr %shapes, ptr %context) nounwind", fault)


def _simulated_grids(writer: FunctionWriter, plan: list[manifest.Launch]) -> list[list[Value]]:
    """What `Launch.grid_at` gives, as code."""
    formulas, grids = FormulaWriter("%shapes"), []
    counts = {each: formulas.value(each.count) for launch in plan for each in launch.grid_factors}
    for line in formulas.lines:
        writer.write(line)
    for launch in plan:
        varying = {factor.axis for factor in launch.grid_factors}
        grid = [literal(1 if axis in varying else extent, "i64") for axis, extent in enumerate(launch.grid)]
        for factor in launch.grid_factors:
            count = writer.intrinsic("smin", Value(counts[factor], "i64"), literal(factor.most, "i64"))
            grid[factor.axis] = writer.binary(
                "mul", grid[factor.axis], writer.intrinsic("smax", count, literal(0, "i64"))
            )
        grids.append(grid)
    return grids


def _step(writer: FunctionWriter, base: Value, count: int, element: str = "i8") -> Value:
    return writer.pure("ptr", 1, f"getelementptr {element}, {base}, i64 {count}", base)
