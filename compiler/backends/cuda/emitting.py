"""A kernel's launches as functions, and what the manifest says of them."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from ....runtime.cuda.target import LOCAL_BYTES_PER_THREAD, GpuTarget
from ....runtime.module import manifest
from ...llvm.writer import FunctionWriter, ModuleWriter, Value, literal
from ...loops import storage
from ...loops.program import Allocate, Body, Buffer, Program, buffers_used, stores
from ...stages.refusal import refuse
from .codegen.machine import Machine
from .codegen.ptx import Ptx
from .codegen.simulation import Simulation
from .codegen.threads import Thread
from .lowering.geometry import check_block_size
from .lowering.statements import Launch, allocated, launches

# A slot among a kernel's arguments, and an offset from it.
_Place = tuple[int, int]


@dataclass(frozen=True)
class Emitted:
    launches: tuple[manifest.Launch, ...]
    workspace_bytes: int


def emit_launches(unit: ModuleWriter, target: GpuTarget, program: Program, symbol: str) -> Emitted:
    """If the unit is for another target than the GPU, the launches are simulated there."""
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
            emitted.append(_emit(unit, target, launch, f"{symbol}${next(numbers)}", places, prepares))
    return Emitted(tuple(emitted), workspace_bytes)


def shared_memory(launch: Launch, target: GpuTarget) -> tuple[dict[Buffer, int], int]:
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
    unit: ModuleWriter,
    target: GpuTarget,
    launch: Launch,
    symbol: str,
    places: Mapping[Buffer, _Place],
    prepares: bool,
) -> manifest.Launch:
    geometry, used = launch.geometry, buffers_used(launch.body)
    offsets, shared_bytes = shared_memory(launch, target)
    parameters = [buffer for buffer in places if buffer in used]
    written = {store.buffer for store in stores(launch.body)}
    machine: Machine = (Ptx if unit.target is target else Simulation)(
        unit, geometry, [buffer in written for buffer in parameters]
    )
    bases = dict(zip(parameters, machine.pointers, strict=True))
    bases |= {buffer: _step(machine.builder, machine.shared, offset) for buffer, offset in offsets.items()}
    Thread(machine, target, geometry, bases).emit(launch.body)
    machine.define(symbol)
    arguments = tuple(places[buffer] for buffer in parameters)
    return manifest.Launch(symbol, geometry.grid, geometry.block, shared_bytes, arguments, prepares)


def emit_simulated_entry(
    unit: ModuleWriter, symbol: str, plan: list[manifest.Launch], workspace_slot: int
) -> None:
    """A function with the calling convention of a CPU's kernel, which simulates the launches in turn."""
    builder = FunctionWriter(unit)
    fault = literal(0, "i32")
    for launch in plan:
        pointers = builder.stack_slot("ptr", len(launch.arguments))
        for position, (slot, offset) in enumerate(launch.arguments):
            record, field = ("%context", 1) if slot == workspace_slot else ("%arguments", slot)
            start = builder.effect(
                "ptr", 1, f"load ptr, {_step(builder, Value(record, 'ptr'), field, 'ptr')}"
            )
            builder.write(
                f"store {_step(builder, start, offset)}, {_step(builder, pointers, position, 'ptr')}"
            )
        sizes = math.prod(launch.grid), math.prod(launch.block), launch.shared_bytes
        arguments = (
            fault,
            Value(f"@{launch.symbol}", "ptr"),
            pointers,
            *(literal(each, "i64") for each in sizes),
        )
        fault = builder.effect("i32", 1, builder.call_text("kf.simulate", "i32", *arguments))
    builder.define(symbol, f"i32 @{symbol}(ptr %arguments, ptr %shapes, ptr %context) nounwind", fault)


def _step(builder: FunctionWriter, base: Value, count: int, element: str = "i8") -> Value:
    return builder.pure("ptr", 1, f"getelementptr {element}, {base}, i64 {count}", base)
