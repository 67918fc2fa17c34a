"""Building the loop nests for a GPU: a launch for each stage at the root."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ....analysis.bounds import Placement
from ....analysis.masks import at_most
from ....language.expression import Expression, Load, rewrite
from ....language.linear import Linear, Variable, within
from ....language.ordered.nodes import Recur
from ....language.reductions import Reduction
from ....language.sizes import capacity
from ....language.tensor import Tensor
from ....language.workload import Workload
from ....loops.joint import JointLoops
from ....loops.limiting import limit_of
from ....loops.ordered import OrderedNests
from ....loops.program import Allocate, Body, Buffer, For, Read, Store
from ....stages.refusal import refuse
from ....stages.stage import THREADS, Loop, LoopKind
from .combining import combine_across_threads
from .exponentials import by_instruction
from .fetching import cooperative_fetch, guards_of_terms, tensorized_operands, zero_filled
from .fragments import Fragment, FragmentLoad, with_fragments
from .geometry import plan_geometries, thread_loops
from .pipelining import pipeline
from .spreading import PerThreadLayout, computed_whole, without_tails
from .statements import Barrier, GridLaunch, map_reads, map_stores


class GpuNests(OrderedNests):
    def __init__(self, workload: Workload, placements: Mapping[Tensor, Placement]) -> None:
        self._geometries = plan_geometries(placements)
        self._zero_filled = tensorized_operands(placements)
        self._thread_axes = {
            placement.variables[loop]: mark
            for placement in placements.values()
            for mark, loop in thread_loops(placement).items()
        }
        #: For a joint reduction's loop, the iterations from which on a mask hides every term from a block.
        self._limits: dict[Loop, tuple[Linear, ...]] = {}
        placements = _with_per_thread_layouts(placements, self._thread_axes)
        self._whole = computed_whole(placements)
        super().__init__(
            workload, {**placements, **{each: without_tails(placements[each]) for each in self._whole}}
        )
        for tensor, buffer in self.buffers.items():
            stage = placements[tensor].stage if tensor in placements else None
            attached = stage and isinstance(stage.location, Loop)
            self.buffers[tensor] = replace(buffer, scope=stage.scope if stage and attached else "global")

    def _stage(self, placement: Placement) -> Body:
        stage = placement.stage
        buffer, geometry = self.buffers[stage.tensor], self._geometries[stage.tensor]
        body = super()._stage(zero_filled(placement) if stage.tensor in self._zero_filled else placement)
        if stage.cooperative:
            return self._cooperative_fetch(placement, body, stage.cooperative)
        if buffer.scope != "local":
            # Of the threads that have computed an element, one stores it.
            extents = {
                mark: placement.variables[loop].extent
                for mark, loop in thread_loops(placement).items()
                if not loop.is_reduction
            }
            alone = tuple(
                guard
                for mark, thread in zip(THREADS, geometry.threads, strict=True)
                for guard in within(thread.form, extents.get(mark, 1))
            )
            body = map_stores(
                body,
                lambda store: (
                    replace(store, guards=alone + store.guards) if store.buffer is buffer else store
                ),
            )
        return (GridLaunch((), by_instruction(body), geometry),) if buffer.scope == "global" else body

    def _read(self, load: Load) -> Expression:
        is_whole = load.tensor in self._whole
        # A guard that differs among the threads would move the stage from registers to local memory.
        read = super()._read(replace(load, conditional=False) if is_whole else load)
        if is_whole and load.conditional and isinstance(read, Read):
            read = _kept_in_bounds(read)
        return Fragment.of(read) if isinstance(load, FragmentLoad) else read

    def _cooperative_fetch(self, placement: Placement, body: Body, vector: int) -> Body:
        stage, geometry = placement.stage, self._geometries[placement.stage.tensor]
        if stage.marks or any(self.attached[loop] for loop in stage.loops):
            refuse(
                f"the threads cooperate on stage {stage.name}, so its loops cannot be marked or attached to.",
                "Reorder them if need be, and inline what it reads.",
            )
        return cooperative_fetch(placement, body, vector, geometry)

    def _nest(self, placement: Placement, loops: Sequence[Loop], body: Body) -> Body:
        stage = placement.stage
        for loop in reversed(loops):
            if isinstance(stage.op.body, Recur) and loop is stage.ordered_loops[-1]:
                # The next step reads from global memory what the block's other threads stored in this one.
                body = (*body, Barrier())
            (wrapped,) = super()._nest(placement, [loop], body)
            assert isinstance(wrapped, For)
            wrapped = replace(wrapped, limits=self._limits.get(loop, ()))
            ahead = {
                self.buffers[each.stage.tensor]: each.stage.buffers
                for each in self.attached[loop]
                if each.stage.buffers > 1
            }
            body = (pipeline(wrapped, ahead) if ahead else wrapped,)
        return body

    def _reducing_threads(self, placement: Placement) -> tuple[set[LoopKind], tuple[Linear, ...]]:
        """The axes of threads that share a reduction, and the guards under which a thread's terms count."""
        geometry = self._geometries[placement.stage.tensor]
        across = {mark: loop for mark, loop in thread_loops(placement).items() if loop.is_reduction}
        # A thread beyond a reduction loop's extent repeats the last iteration, which must not count twice.
        counts = tuple(
            guard
            for mark, thread in zip(THREADS, geometry.threads, strict=True)
            if mark in across
            for guard in within(thread.form, placement.variables[across[mark]].extent)
        )
        return set(across), counts

    def _joint(self, placement: Placement, loops: JointLoops, results: Sequence[Read]) -> Body:
        (across, counts), geometry = (
            self._reducing_threads(placement),
            self._geometries[placement.stage.tensor],
        )

        def combine(tile: Buffer, reduction: Reduction) -> Body:
            return combine_across_threads(tile, reduction, across, geometry, ()) if across else ()

        for loop, conditions in loops.skips().items():
            # The threads of a block must agree on where a loop ends, because it may hold a barrier.
            common = (at_most(each, set(self._thread_axes)) for each in conditions)
            limits = (limit_of(each, placement.variables[loop]) for each in common if each.low < 0)
            self._limits[loop] = tuple(each for each in limits if each is not None)
        return loops.build(results, combine, counts)

    def _within_sizes(self, node: Expression) -> Expression:
        """A load from the caller's array, guarded in each dimension."""
        if isinstance(node, Load) and self.buffers[node.tensor].extents:
            return replace(node, conditional=True)
        return node

    def _tile(self, placement: Placement, reduction: Reduction, term: Store) -> Allocate:
        """A thread computes its whole register tile, so that only the write-back is guarded in a tail."""
        if placement.spatial_guards:
            if any(self.buffers[load.tensor].extents for load in placement.loads):
                term = replace(term, value=self._lowered(rewrite(placement.body, self._within_sizes)))
            term = map_reads(term, _kept_in_bounds)
        allocate = super()._tile(placement, reduction, term)
        (tile,), geometry = allocate.buffers, self._geometries[placement.stage.tensor]
        across, counts = self._reducing_threads(placement)
        guards = counts + guards_of_terms(placement, self.placements, self._zero_filled)

        def change(store: Store) -> Store:
            if store.buffer is not tile:
                return store
            return replace(store, guards=guards if store.combiner else ())

        *accumulate, finish = allocate.body
        rest: Body = (finish,)
        if placement.stage.tensor in self._whole:
            rest = map_stores(rest, lambda store: replace(store, guards=()))
        if across:
            rest = combine_across_threads(tile, reduction, across, geometry, rest)
        return replace(allocate, body=map_stores(tuple(accumulate), change) + rest)


def _kept_in_bounds(read: Read) -> Read:
    """Guard a read to stay in its buffer. Past a tail its value is unused, but it must not fault."""
    if read.buffer.extents:
        return read
    reach = sum((capacity(extent) - 1) * stride for extent, stride in read.gathers)
    return replace(read, guards=read.guards + within(read.offset, read.buffer.size - reach), conditional=True)


def _with_per_thread_layouts(
    placements: Mapping[Tensor, Placement], axes: Mapping[Variable, LoopKind]
) -> dict[Tensor, Placement]:
    spread = {}
    for tensor, placement in placements.items():
        stage = placement.stage
        is_spread = any(not loop.is_reduction for loop in thread_loops(placement).values())
        if is_spread and stage.scope == "local" and isinstance(stage.location, Loop):
            layout = PerThreadLayout(placement=placement, thread_axes=axes)
            reads = (load for each in placements.values() for load in each.loads if load.tensor is tensor)
            if any(None in load.forms for load in reads):
                layout.refuse()
            spread[tensor] = replace(placement, stage=replace(stage, layout=layout))
    return {tensor: with_fragments(each, spread) for tensor, each in {**placements, **spread}.items()}
