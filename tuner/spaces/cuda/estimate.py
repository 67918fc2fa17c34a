"""An analytical cost model for GPUs: cycles from a schedule's loop program. It only has to rank.

Its rates are round figures for recent GPUs. They have not been fitted to measurements.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ....compiler.analysis.bounds import infer_bounds
from ....compiler.analysis.matrices import without_padding
from ....compiler.analysis.vectors import SERIES
from ....compiler.backends.cuda.backend import BACKEND
from ....compiler.backends.cuda.codegen.dot_products import GROUP, dot_product_nest
from ....compiler.backends.cuda.codegen.operands import AMPERE, ROW_BYTES, MatrixLoad, Operands, find_operands
from ....compiler.backends.cuda.emitting import shared_memory
from ....compiler.backends.cuda.lowering.banks import LINE_BYTES, Integers, count_conflicts
from ....compiler.backends.cuda.lowering.statements import (
    Barrier,
    Butterfly,
    Copy,
    GridLaunch,
    allocated,
    launches,
)
from ....compiler.language.expression import Operation
from ....compiler.language.linear import Division, Linear, Variable
from ....compiler.language.sizes import usual
from ....compiler.loops.nests import build_program
from ....compiler.loops.pitches import by_pitch
from ....compiler.loops.program import Allocate, Body, Buffer, For, HorizontalReduce, If, Read, Store
from ....compiler.loops.tidying import check_unrolled_size
from ....compiler.schedule.internals import stages_of
from ....compiler.schedule.schedule import Schedule
from ....compiler.stages.stage import BOUND, THREADS, LoopKind
from ....runtime.cuda.target import REGISTERS_PER_MULTIPROCESSOR, REGISTERS_PER_THREAD, WARP, GpuTarget
from ....runtime.dtypes import DType
from ..backend import Estimate

# What one multiprocessor does in a cycle.
_WARP_INSTRUCTIONS, _TENSOR_PRODUCTS, _L2_BYTES, _MEMORY_BYTES = 4, 1024, 32, 12
_LAUNCH, _MEMORY_LATENCY, _SHARED_LATENCY = 4000, 600, 30
_SECTOR, _MOST_BLOCKS = 32, 16
# Any mma takes as long as float16's, which has this many products.
_MMA_PRODUCTS = 16 * 8 * 16
# The instructions to divide an index by a constant, and to round a float32.
_DIVISION, _INSTRUCTIONS_TO_TF32 = 4, 3
# The instructions that go with a barrier, such as those that move a pipeline on to its next buffer.
_BARRIER = 8
# A thread's registers: a fixed number for addresses and operands, and so many for each local value.
_OVERHEAD_REGISTERS, _REGISTERS_EACH_KEPT = 32, 1.4
# The other limits overlap with the bottleneck, except for this share of them.
_EXPOSED = 0.2
# What stands in for a run-time pitch: far, and of no known alignment.
_PITCH = 1021
_INSTRUCTIONS = {
    **SERIES,
    "divide": 8,
    "sqrt": 8,
    "rsqrt": 16,
    "exp": 16,
    "log": 30,
    "tanh": 30,
    "erf": 30,
    "sigmoid": 25,
}


@dataclass
class _Work:
    """What one warp does."""

    instructions: float = 0
    products: float = 0
    #: The cycles for which it occupies shared memory or L1.
    passes: float = 0
    l2_bytes: float = 0
    #: The cycles for which it stalls on dependent loads and shuffles.
    latency: float = 0
    touched: set[Buffer] = field(default_factory=set)
    outline: list[object] = field(default_factory=list)


def estimate_on_gpu(schedule: Schedule, target: GpuTarget) -> Estimate:
    total, parts, outline = 1.0, np.zeros(4), []
    program = check_unrolled_size(BACKEND.build_loops(schedule))
    for launch in launches(program.prepare):
        shared_memory(launch, target)
    if (workload := schedule.workload).sizes:
        # The capacities decide what fits, and the usual sizes what it costs.
        for launch in launches(program.body):
            shared_memory(launch, target)
        placements = infer_bounds(workload, stages_of(schedule), as_usual=True)
        program = build_program(workload, BACKEND.nests(workload, placements))
    for launch in launches(program.body):
        work = _Work()
        _Walk(launch, work, target).visit(launch.body, ())
        cycles, activities = _cycles(launch, work, target)
        total, parts = total + cycles, parts + activities
        outline += [launch.geometry.grid, launch.geometry.block, *work.outline]
    return Estimate(total, tuple(parts.tolist()), hash(tuple(outline)), busy=float(parts[0]))


def _cycles(launch: GridLaunch, work: _Work, target: GpuTarget) -> tuple[float, list[float]]:
    warps, blocks = -(-launch.geometry.size // WARP), math.prod(launch.geometry.grid)
    kept = max((buffer.bytes for buffer in allocated(launch.body, "local")), default=0) / 4
    registers = _OVERHEAD_REGISTERS + _REGISTERS_EACH_KEPT * kept
    allowed = min(REGISTERS_PER_THREAD, REGISTERS_PER_MULTIPROCESSOR // (warps * WARP))
    resident = min(
        _MOST_BLOCKS,
        target.threads_per_multiprocessor // (warps * WARP),
        REGISTERS_PER_MULTIPROCESSOR // (min(registers, allowed) * warps * WARP),
        target.shared_bytes // max(shared_memory(launch, target)[1], 1),
    )
    each = -(-blocks // target.cores)
    computing = max(work.instructions / _WARP_INSTRUCTIONS, work.products / _TENSOR_PRODUCTS)
    activities = [each * warps * cycles for cycles in (computing, work.passes, work.l2_bytes / _L2_BYTES)]
    activities.append(sum(map(_usual_bytes, work.touched)) / (_MEMORY_BYTES * target.cores))
    # At low occupancy, no other warp hides a warp's latency.
    alone = work.latency + work.instructions + work.products * _WARP_INSTRUCTIONS / _TENSOR_PRODUCTS
    limits = [*activities, -(-each // max(resident, 1)) * alone]
    spilling = max(registers / allowed, 1) ** 4
    return _LAUNCH + spilling * (max(limits) + _EXPOSED * (sum(limits) - max(limits))), activities


def _usual_bytes(buffer: Buffer) -> int:
    return math.prod(map(usual, buffer.extents or buffer.shape)) * buffer.dtype.bytes


def _rounds(loops: tuple[For, ...]) -> int:
    """How often a statement's straight-line code is run."""
    return math.prod(loop.stop for loop in loops if not loop.mark.is_written_out)


def _unpitched(buffer: Buffer, offset: Linear) -> Linear:
    if not buffer.pitches:
        return offset
    return Linear.combine((form, _PITCH**count) for count, form in enumerate(by_pitch(offset)))


def _starts(buffer: Buffer, offset: Linear, lanes: Mapping[Variable, Integers]) -> Integers:
    """The byte at which each lane's access starts, in the first iteration."""
    values: dict[Variable, object] = {**dict.fromkeys(offset.variables, 0), **lanes}
    return np.atleast_1d(offset.evaluate(values)).astype(np.int64) * buffer.dtype.bytes


def _passes(buffer: Buffer, starts: Integers, width: int) -> int:
    """The cycles for which a warp's access occupies shared memory or L1."""
    if buffer.scope != "shared":
        return len(set(starts // LINE_BYTES))
    conflicts = count_conflicts(
        np.zeros_like(starts), np.arange(len(starts)), starts - starts.min() // LINE_BYTES * LINE_BYTES, width
    )
    return -(-len(set(starts)) * width // LINE_BYTES) + conflicts


class _Walk:
    """Adds up the work of a launch's first warp, with its bank conflicts and its coalescing."""

    def __init__(self, launch: GridLaunch, work: _Work, target: GpuTarget) -> None:
        self._work, self._target, self._geometry = work, target, launch.geometry
        geometry = launch.geometry
        self._aliases: dict[Variable, Linear | None] = {}
        thread = np.arange(min(WARP, geometry.size))
        x, y, _ = geometry.block
        self._by_axis = dict(zip(THREADS, (thread % x, thread // x % y, thread // (x * y)), strict=True))
        #: The value of each thread variable in each lane of the first warp.
        self._lanes = dict(zip(geometry.threads, self._by_axis.values(), strict=True))

    def visit(self, body: Body, loops: tuple[For, ...]) -> None:
        work, times = self._work, math.prod(loop.stop for loop in loops)
        for statement in body:
            match statement:
                case For(mark=LoopKind.TENSORIZED) if operands := find_operands(
                    statement, self._target, self._geometry, self._aliases
                ):
                    self._multiply_matrices(operands, loops, times)
                case For():
                    work.outline += [(statement.stop, statement.mark)] * (statement.stop > 1)
                    if statement.mark in THREADS:
                        self._lanes[statement.variable] = self._by_axis[statement.mark].clip(
                            0, statement.stop - 1
                        )
                        thread = self._geometry.threads[THREADS.index(statement.mark)]
                        self._aliases[statement.variable] = (
                            thread.form if thread.extent == statement.stop else None
                        )
                    work.instructions += (
                        times
                        * statement.stop
                        * 3
                        * (statement.mark is LoopKind.SERIAL)
                        * (statement.stop > 1)
                    )
                    self.visit(statement.body, loops if statement.mark in BOUND else (*loops, statement))
                case If():
                    self.visit(statement.body, loops)
                case Allocate():
                    work.outline += [(buffer.shape, buffer.scope) for buffer in statement.buffers]
                    self.visit(statement.body, loops)
                case Butterfly():
                    steps = times * math.log2(statement.width)
                    work.instructions += 2 * steps * statement.buffer.size
                    work.latency += steps * _SHARED_LATENCY
                case Barrier():
                    work.instructions += times * _BARRIER
                    work.latency += times * _SHARED_LATENCY
                case Copy(ahead=False):
                    pass  # The loop skips as many fetches at its end as its prologue makes.
                case Store():
                    self._store(statement, loops, times)

    def _multiply_matrices(self, operands: Operands, loops: tuple[For, ...], times: int) -> None:
        """The first loads of each operand stand for the rest."""
        work, steps, dtype = self._work, times * len(operands.steps), operands.a.dtype
        rows, columns = operands.row_pairs, operands.column_pairs
        work.instructions += steps * len(rows) * len(columns)
        work.products += steps * len(rows) * len(columns) * _MMA_PRODUCTS
        work.latency += _rounds(loops) * _SHARED_LATENCY
        work.outline += [operands.loop.stop, len(rows), len(columns)]
        for sample, count in (
            (operands.left(0, rows[:1]), 4 * len(rows)),
            (operands.right(0, columns[:2]), 2 * len(columns)),
        ):
            work.instructions += steps * count * _INSTRUCTIONS_TO_TF32 * (dtype is DType.FLOAT32)
            for load in operands.loads(sample):
                self._load_matrices(operands, load, steps * count / len(sample))

    def _load_matrices(self, operands: Operands, load: MatrixLoad, times: float) -> None:
        work, buffer, lane = self._work, load.matrices[0].buffer, np.arange(WARP)
        if load.start is None:
            # Each element is tested, loaded and inserted into its word.
            elements = operands.elements(load.matrices[0])
            work.instructions += times * (len(elements) * (2 + len(elements[0].guards)) - 1)
            starts = _starts(buffer, elements[0].offset, {operands.g: lane // 4, operands.t: lane % 4})
            passes = len(elements) * _passes(buffer, starts, buffer.dtype.bytes)
        else:
            work.instructions += times
            starts = _starts(buffer, load.start, {operands.lane: lane[: 8 * len(load.matrices)]})
            passes = _passes(buffer, starts, ROW_BYTES)
        work.passes += times * passes
        work.outline.append((buffer.scope, load.start is None, load.transposed, passes))
        if buffer.scope == "global":
            work.touched.add(buffer)
            work.l2_bytes += times * _SECTOR * len(set(starts // _SECTOR))

    def _store(self, store: Store, loops: tuple[For, ...], times: int) -> None:
        work = self._work
        value, conditions = without_padding(store.value)
        lanes = [loop.variable for loop in loops[-1:] if loop.mark is LoopKind.VECTORIZED]
        # Zeros stand for a whole vector at once, if its lanes agree on where they do.
        is_plain = isinstance(value, Read) and all(
            lane not in (form // lane.extent).variables for form in conditions for lane in lanes
        )
        if is_plain:
            # A fetch also adds to a 64-bit address, which takes two instructions.
            each = min(len(conditions), 4) + 2 * (store.buffer.scope == "shared")
            work.instructions += times / math.prod(lane.extent for lane in lanes) * each
        elif any(loop.mark is LoopKind.TENSORIZED and dot_product_nest(loop) for loop in loops):
            work.instructions += times / GROUP
        else:
            operations = sum(
                _INSTRUCTIONS.get(node.name, 1) for node in store.nodes if isinstance(node, Operation)
            )
            work.instructions += times * operations * max(1, store.buffer.dtype.bytes // 4)
        work.instructions += times * (is_plain and bool(store.combiner))
        scopes = {node.buffer.scope for node in store.nodes if isinstance(node, Read)}
        if "global" in scopes:
            is_asynchronous = isinstance(store, Copy) and is_plain and self._target.capability >= AMPERE
            work.latency += (
                _rounds(loops) * _MEMORY_LATENCY / (store.buffer.shape[0] ** 2 if is_asynchronous else 1)
            )
        elif "shared" in scopes:
            work.latency += _rounds(loops) * _SHARED_LATENCY
        for access in store.accesses:
            self._access(access, loops, is_tested=is_plain and access is value)

    def _access(
        self, access: Store | Read | HorizontalReduce, loops: tuple[For, ...], *, is_tested: bool
    ) -> None:
        """`is_tested` says that the cost of its guards has been counted."""
        work, buffer, offset = self._work, access.buffer, _unpitched(access.buffer, access.offset)
        moving = [loop for loop in loops if loop.variable in offset.variables]
        # Straight-line code loads each element once.
        count = math.prod(loop.stop for loop in loops if loop in moving or not loop.mark.is_written_out)
        if buffer.scope == "local":
            # An index that is not a constant moves a buffer from registers to local memory.
            work.passes += count * any(not loop.mark.is_written_out for loop in moving)
            return
        run = max(
            (each.stop for each in moving if each.mark.is_written_out and offset.stride(each.variable) == 1),
            default=1,
        )
        others = (step for atom, step in offset.terms.items() if abs(step) > 1)
        width = math.gcd(run * buffer.dtype.bytes, 16, *(step * buffer.dtype.bytes for step in others))
        count = count * buffer.dtype.bytes // width
        starts = _starts(buffer, offset, self._lanes)
        work.outline.append((buffer.scope, width, len(set(starts)), int(starts.max())))
        work.instructions += count * (1 + len(getattr(access, "guards", ())) / 2 * (not is_tested))
        for atom in offset.terms:
            if isinstance(atom, Division) and atom.divisor & atom.divisor - 1:
                work.instructions += _DIVISION * math.prod(
                    each.stop for each in moving if each.variable in atom.variables
                )
        work.passes += count * _passes(buffer, starts, width)
        if buffer.scope == "shared":
            return
        work.touched.add(buffer)
        sectors = len(set(starts // _SECTOR)) * _SECTOR
        # What a thread's next loads take from the same sector comes from L1.
        work.l2_bytes += count * (
            sectors if run * buffer.dtype.bytes == width else min(sectors, len(set(starts)) * width)
        )
