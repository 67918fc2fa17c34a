"""Building the loop program from the inferred bounds. A tail is still a guard on a statement here."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from .. import limits
from ..analysis.accesses import StoredRegion
from ..analysis.bounds import Placement
from ..interface import pitched_dimensions
from ..intrinsics import is_small_product
from ..language.expression import Expression, Load, Operation, non_negative, rewrite
from ..language.linear import Linear, Variable, row_major, within
from ..language.operations import fold_all, select
from ..language.promotion import constant
from ..language.reductions import Reduction
from ..language.sizes import extent_form, is_sized, size_variables, sizes_in
from ..language.tensor import Tensor
from ..language.workload import Workload
from ..stages.joint import Joint
from ..stages.refusal import refuse
from ..stages.stage import BOUND, Location, Loop, LoopKind
from .joint import JointLoops
from .pitches import pitched_shape
from .program import (
    Allocate,
    Body,
    Buffer,
    For,
    HorizontalReduce,
    If,
    Program,
    Read,
    Statement,
    Store,
    transform,
)


def build_program(workload: Workload, nests: "Nests") -> Program:
    roots = nests.attached["root"]
    ahead = [placement for placement in roots if placement.prepared]
    program = Program(
        workload.name,
        tuple(nests.buffers[tensor] for tensor in workload.inputs + workload.outputs),
        tuple(buffer for buffer in nests.buffers.values() if buffer.role == "prepared"),
        nests.sequence(ahead),
        nests.sequence([placement for placement in roots if not placement.prepared]),
        sizes_in(*(size.form for size in workload.sizes)),
    )
    return program.map(lambda body: transform(body, _unless_idle)) if workload.updates else program


def _unless_idle(statement: Statement) -> Body:
    """Nothing, for a store of what is there already, such as the init of a scatter in place."""
    match statement:
        case Store(value=Read(operands=()) as read, combiner=None):
            return () if (read.buffer, read.offset) == (statement.buffer, statement.offset) else (statement,)
    return (statement,)


class Nests:
    """Builds each stage's buffer and loop nest. A back end may subclass it."""

    def __init__(self, workload: Workload, placements: Mapping[Tensor, Placement]) -> None:
        self.placements = placements
        self._regions = {
            tensor: StoredRegion.of(tensor, placements) for tensor in (*workload.inputs, *placements)
        }
        self.buffers = {
            tensor: Buffer(tensor.name, tensor.capacity, tensor.dtype, "input") for tensor in workload.inputs
        }
        self.attached: dict[Location, list[Placement]] = defaultdict(list)
        read_in_calls = {
            load.tensor for each in placements.values() if not each.prepared for load in each.loads
        }
        for tensor, placement in placements.items():
            stage = placement.stage
            self.attached[stage.location].append(placement)
            buffer = _sized(Buffer(stage.name, self._regions[tensor].shape, tensor.dtype))
            if tensor in workload.outputs:
                buffer = replace(buffer, role="output")
            elif placement.prepared and tensor in read_in_calls:
                buffer = replace(buffer, role="prepared")
            self.buffers[tensor] = buffer
        self._updates = workload.updates
        for tensor in workload.inputs + workload.outputs:
            self._follow_sizes(tensor, tensor.capacity)
        self._updated_by = {old: new for new, old in workload.updates.items()}

    def _follow_sizes(self, tensor: Tensor, in_memory: tuple[int, ...]) -> None:
        """Lay out a parameter as the caller's array is, and not for its capacity."""
        if (pitched := pitched_dimensions(tensor, self._updates)) or is_sized(*tensor.shape):
            pitches = tuple(Variable(f"{tensor.name}_pitch{each}", limits.TENSOR_BYTES) for each in pitched)
            region = replace(self._regions[tensor], shape=pitched_shape(in_memory, pitched))
            last = region.offset([extent_form(extent) - 1 for extent in tensor.shape])
            self.buffers[tensor] = replace(
                self.buffers[tensor], extents=tensor.shape, pitches=pitches, last=last
            )
            self._regions[tensor] = region

    def set_extents_in_memory(self, parameter: Tensor, extents: tuple[int, ...]) -> None:
        """Give a parameter the strides of a larger array."""
        self._regions[parameter] = replace(self._regions[parameter], shape=extents)
        self.buffers[parameter] = replace(self.buffers[parameter], has_gaps=True)
        self._follow_sizes(parameter, extents)

    def sequence(self, producers: Sequence[Placement], rest: Body = ()) -> Body:
        """The producers' loop nests in order, and then `rest`, inside the allocation of their buffers."""
        body = tuple(statement for producer in producers for statement in self._stage(producer)) + rest
        buffers = [self.buffers[producer.stage.tensor] for producer in producers]
        scratch = tuple(buffer for buffer in buffers if buffer.role == "scratch")
        return (Allocate(scratch, body),) if scratch else body

    def _stage(self, placement: Placement) -> Body:
        stage, buffer = placement.stage, self.buffers[placement.stage.tensor]
        if isinstance(placement.body, Joint):
            region, row = self._regions[stage.tensor], placement.coordinates[:-1]
            places = (region.offset([*row, Linear.of(each)]) for each in range(len(placement.body.values)))
            loops = JointLoops(
                placement,
                self._lowered,
                partial(self._nest, placement),
                partial(self._bare_nest, placement),
                self.attached.get,
            )
            return self._joint(placement, loops, [Read(buffer, place) for place in places])
        offset = self._regions[stage.tensor].offset(placement.coordinates)
        store = Store(buffer, offset, self._lowered(placement.body), placement.spatial_guards)
        if stage.op.reduction is None:
            return self._nest(placement, stage.loops, (store,))
        tile = self._tile(placement, stage.op.reduction, store)
        return self._nest(placement, stage.loops[: stage.tile_start], (tile,))

    def _joint(self, placement: Placement, loops: JointLoops, results: Sequence[Read]) -> Body:
        return loops.build(results)

    def _tile(self, placement: Placement, reduction: Reduction, term: Store) -> Allocate:
        """A reduction's register tile: initialise it, accumulate into it, and write it back."""
        stage, variables, guards = placement.stage, placement.variables, placement.spatial_guards
        outer, inner = stage.loops[: stage.tile_start], stage.loops[stage.tile_start :]
        spatial = [loop for loop in inner if not loop.is_reduction]
        lanes = [loop for loop in inner if loop.is_reduction and stage.mark(loop) is LoopKind.VECTORIZED]
        # Each thread of a GPU has a tile of its own.
        cells = [variables[loop] for loop in spatial + lanes if stage.mark(loop) not in BOUND]
        shape = tuple(variable.extent for variable in cells)
        tile = _sized(Buffer(f"{stage.name}_tile", shape, stage.tensor.dtype))
        cell = row_major((variable.form for variable in cells), shape)

        total: Expression = Read(tile, cell)
        if lanes:
            if shape[-1] > limits.REDUCTION_LANES:
                refuse(
                    f"cannot vectorize {lanes[0]}: it would keep {shape[-1]} partial results.",
                    f"Split it, and vectorize an inner part of at most {limits.REDUCTION_LANES}.",
                )
            first_lane = cell.substitute({variables[lanes[0]]: Linear.of(0)})
            total = HorizontalReduce(reduction.combiner, tile, first_lane, shape[-1])
        later = replace(term, value=total, combiner=reduction.combiner)
        if placement.init is not None:
            total = Operation(reduction.combiner, (self._lowered(placement.init), total), total.dtype)
        finish = self._bare_nest(placement, spatial, (replace(term, value=total),))
        # Reduction loops outside the tile revisit the same outputs. The first visit, where all of them are 0,
        # stores the tile, and later ones combine it with what is stored.
        visits = Linear.combine((variables[loop].form, 1) for loop in outer if loop.is_reduction)
        if visits.terms:
            finish = (If(visits - 1, self._bare_nest(placement, spatial, (later,)), finish),)

        clear = Store(tile, cell, reduction.identity(tile.dtype), guards)
        update = Store(tile, cell, term.value, guards + placement.reduction_guards, reduction.combiner)
        body = self._bare_nest(placement, spatial + lanes, (clear,)) + self._nest(placement, inner, (update,))
        return Allocate((tile,), body + finish)

    def _nest(self, placement: Placement, loops: Sequence[Loop], body: Body) -> Body:
        """Wrap a body in loops, with everything that is attached to them."""
        stage = placement.stage
        for loop in reversed(loops):
            prefetches = tuple(
                (self.buffers[each.tensor], each.distance)
                for each in stage.prefetches
                if each.loop is loop and each.tensor in self.buffers
            )
            is_tensorized = stage.mark(loop) is LoopKind.TENSORIZED
            wrapped = replace(
                _loop(placement, loop, self.sequence(self.attached[loop], body)),
                prefetches=prefetches,
                intrinsic=stage.intrinsic if is_tensorized else None,
                has_small_products=is_tensorized and is_small_product(stage.op.body),
                attributes=stage.loop_attributes.get(loop, {}),
                needs=_on_sizes(
                    placement.reduction_guards if loop.is_reduction else placement.spatial_guards
                ),
                runs_once=loop.is_reduction and stage.loops.index(loop) < stage.tile_start,
            )
            body = (wrapped,)
        return body

    @staticmethod
    def _bare_nest(placement: Placement, loops: Sequence[Loop], body: Body) -> Body:
        for loop in reversed(loops):
            body = (_loop(placement, loop, body),)
        return body

    def _lowered(self, expression: Expression) -> Expression:
        return rewrite(expression, lambda node: self._read(node) if isinstance(node, Load) else node)

    def _read(self, load: Load) -> Expression:
        # Through one buffer, the passes and LLVM see that an update's loads and stores meet.
        stored = self._updated_by.get(load.tensor, load.tensor)
        buffer, region = self.buffers[stored], self._regions[stored]
        coordinates, indices, gathers = region.coordinates(load.forms), [], []
        guards: list[Linear] = []
        has_elements: list[Linear] = []
        for dimension, (form, extent) in enumerate(zip(load.forms, load.tensor.shape, strict=True)):
            if form is None:
                indices.append(load.operands[dimension])
                gathers.append((extent, math.prod(region.shape[dimension + 1 :])))
                has_elements += within(Linear.of(0), extent)
            elif load.conditional:
                # A scratch buffer has room for its whole region, and the caller's array only for the sizes.
                guards += within(
                    coordinates[dimension], extent if buffer.extents else region.extents[dimension]
                )
        offset, conditional = region.offset(coordinates), load.conditional or bool(has_elements)
        read = Read(buffer, offset, (*guards, *has_elements), conditional, tuple(indices), tuple(gathers))
        if has_elements:
            return select(
                fold_all("and", list(map(non_negative, has_elements))), read, constant(0, read.dtype)
            )
        return read


def _loop(placement: Placement, loop: Loop, body: Body) -> For:
    variable = placement.variables[loop]
    needs = () if loop.is_reduction else _on_sizes(placement.spatial_guards)
    return For(variable, 0, variable.extent, body, placement.stage.mark(loop), needs=needs)


def _on_sizes(guards: tuple[Linear, ...]) -> tuple[Linear, ...]:
    return tuple(guard for guard in guards if size_variables(guard))


def _sized(buffer: Buffer) -> Buffer:
    if buffer.bytes > limits.TENSOR_BYTES:
        refuse(
            f"{buffer.name} would be stored as {list(buffer.shape)}, past the limit on the size of a tensor."
        )
    return buffer
