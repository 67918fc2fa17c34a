"""Building the loop program from the inferred bounds. A tail is still a guard on a statement here."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from .. import limits
from ..analysis.accesses import StoredRegion
from ..analysis.bounds import Placement
from ..language.expression import Expression, Load, Operation, rewrite
from ..language.linear import Linear, row_major, within
from ..language.reductions import Reduction
from ..language.tensor import Tensor
from ..language.workload import Workload
from ..stages.refusal import refuse
from ..stages.stage import BOUND, Location, Loop, LoopKind
from .program import Allocate, Body, Buffer, For, HorizontalReduce, If, Program, Read, Store


def build_program(workload: Workload, nests: "Nests") -> Program:
    roots = nests.attached["root"]
    ahead = [placement for placement in roots if placement.prepared]
    return Program(
        workload.name,
        tuple(nests.buffers[tensor] for tensor in workload.inputs + workload.outputs),
        tuple(buffer for buffer in nests.buffers.values() if buffer.role == "prepared"),
        nests.sequence(ahead),
        nests.sequence([placement for placement in roots if not placement.prepared]),
    )


class Nests:
    """Builds each stage's buffer and loop nest. A back end may subclass it."""

    def __init__(self, workload: Workload, placements: Mapping[Tensor, Placement]) -> None:
        self.placements = placements
        self._regions = {
            tensor: StoredRegion.of(tensor, placements) for tensor in (*workload.inputs, *placements)
        }
        self.buffers = {
            tensor: Buffer(tensor.name, tensor.shape, tensor.dtype, "input") for tensor in workload.inputs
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

    def sequence(self, producers: Sequence[Placement], rest: Body = ()) -> Body:
        """The producers' loop nests in order, and then `rest`, inside the allocation of their buffers."""
        body = tuple(statement for producer in producers for statement in self._stage(producer)) + rest
        buffers = [self.buffers[producer.stage.tensor] for producer in producers]
        scratch = tuple(buffer for buffer in buffers if buffer.role == "scratch")
        return (Allocate(scratch, body),) if scratch else body

    def _stage(self, placement: Placement) -> Body:
        stage, buffer = placement.stage, self.buffers[placement.stage.tensor]
        offset = self._regions[stage.tensor].offset(placement.coordinates)
        store = Store(buffer, offset, self._lowered(placement.body), placement.spatial_guards)
        if stage.op.reduction is None:
            return self._nest(placement, stage.loops, (store,))
        tile = self._tile(placement, stage.op.reduction, store)
        return self._nest(placement, stage.loops[: stage.tile_start], (tile,))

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
            wrapped = replace(
                _loop(placement, loop, self.sequence(self.attached[loop], body)),
                prefetches=prefetches,
                intrinsic=stage.intrinsic if stage.mark(loop) is LoopKind.TENSORIZED else None,
                attributes=stage.loop_attributes.get(loop, {}),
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

    def _read(self, load: Load) -> Read:
        buffer, region = self.buffers[load.tensor], self._regions[load.tensor]
        coordinates, indices, gathers = region.coordinates(load.forms), [], []
        guards: list[Linear] = []
        for dimension, (form, extent) in enumerate(zip(load.forms, region.extents, strict=True)):
            if form is None:
                indices.append(load.operands[dimension])
                gathers.append((extent, math.prod(buffer.shape[dimension + 1 :])))
            elif load.conditional:
                guards += within(coordinates[dimension], extent)
        offset = region.offset(coordinates)
        return Read(buffer, offset, tuple(guards), load.conditional, tuple(indices), tuple(gathers))


def _loop(placement: Placement, loop: Loop, body: Body) -> For:
    variable = placement.variables[loop]
    return For(variable, 0, variable.extent, body, placement.stage.mark(loop))


def _sized(buffer: Buffer) -> Buffer:
    if buffer.bytes > limits.TENSOR_BYTES:
        refuse(
            f"{buffer.name} would be stored as {list(buffer.shape)}, past the limit on the size of a tensor."
        )
    return buffer
