"""Emitting a function for each of a kernel's launches, and describing it in the manifest."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

from ....runtime.cuda.target import LOCAL_BYTES_PER_THREAD, GpuTarget
from ....runtime.module import manifest
from ...llvm.writer import FunctionWriter, ModuleWriter, Value, literal
from ...loops import storage
from ...loops.program import Allocate, Body, Buffer, Program, buffers_used, stores
from ...stages.refusal import refuse
from .codegen.machine import Machine
from .codegen.threads import Thread
from .lowering.geometry import check_block_size
from .lowering.statements import Geometry, GridLaunch, allocated, launches

# A slot among a kernel's arguments, and an offset from it.
_Place = tuple[int, int]
# Starts the function of one launch, given for each of its parameters whether the launch stores through it.
_NewMachine = Callable[[ModuleWriter, Geometry, Sequence[bool]], Machine]


def emit_launches(
    module_writer: ModuleWriter, new_machine: _NewMachine, target: GpuTarget, program: Program, symbol: str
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
                    module_writer, new_machine, target, launch, f"{symbol}${next(numbers)}", places, prepares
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
    new_machine: _NewMachine,
    target: GpuTarget,
    launch: GridLaunch,
    symbol: str,
    places: Mapping[Buffer, _Place],
    prepares: bool,
) -> manifest.Launch:
    geometry, used = launch.geometry, buffers_used(launch.body)
    offsets, shared_bytes = shared_memory(launch, target)
    parameters = [buffer for buffer in places if buffer in used]
    written = {store.buffer for store in stores(launch.body)}
    machine = new_machine(module_writer, geometry, [buffer in written for buffer in parameters])
    bases = dict(zip(parameters, machine.pointers, strict=True))
    bases |= {buffer: _step(machine.writer, machine.shared, offset) for buffer, offset in offsets.items()}
    Thread(machine, target, geometry, bases).emit(launch.body)
    machine.define(symbol)
    arguments = tuple(places[buffer] for buffer in parameters)
    return manifest.Launch(symbol, geometry.grid, geometry.block, shared_bytes, arguments, prepares)


def emit_simulated_entry(
    module_writer: ModuleWriter, symbol: str, plan: list[manifest.Launch], workspace_slot: int
) -> None:
    """A function with the calling convention of a CPU's kernel, which simulates the launches in turn."""
    writer = FunctionWriter(module_writer)
    fault = literal(0, "i32")
    for launch in plan:
        pointers = writer.stack_slot("ptr", len(launch.arguments))
        for position, (slot, offset) in enumerate(launch.arguments):
            record, field = ("%context", 1) if slot == workspace_slot else ("%arguments", slot)
            start = writer.effect("ptr", 1, f"load ptr, {_step(writer, Value(record, 'ptr'), field, 'ptr')}")
            writer.write(f"store {_step(writer, start, offset)}, {_step(writer, pointers, position, 'ptr')}")
        sizes = math.prod(launch.grid), math.prod(launch.block), launch.shared_bytes
        arguments = (
            fault,
            Value(f"@{launch.symbol}", "ptr"),
            pointers,
            *(literal(each, "i64") for each in sizes),
        )
        fault = writer.effect("i32", 1, writer.call_text("kf.simulate", "i32", *arguments))
    writer.define(symbol, f"i32 @{symbol}(ptr %arguments, ptr %shapes, ptr %context) nounwind", fault)


def _step(writer: FunctionWriter, base: Value, count: int, element: str = "i8") -> Value:
    return writer.pure("ptr", 1, f"getelementptr {element}, {base}, i64 {count}", base)
