"""Attention for many queries, as flash attention computes it.

    block: a tile of queries of one head, of which each warp has its own     # warps, rows
        fetch the queries
        for block of keys, up to the last that a causal mask leaves:         # keys
            fetch the keys and the values                                    # buffers
            the scores, their maximum, the exponentials and their total
            for chunk of features: exponentials times values; rescale the running sums, and add those
        divide by the total

A query's scores lie in a few neighbouring lanes, so the softmax needs only shuffles. On the tensor cores the
exponentials stay in the registers, as the next product's operand. Otherwise they pass through shared memory.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from .....compiler.analysis.followers import opened, widened_half
from .....compiler.backends.cuda.codegen.operands import AMPERE, has_tensor_cores
from .....compiler.intrinsics import half_factors_of
from .....compiler.language.expression import Load, loads
from .....compiler.language.linear import Linear, Variable, row_major
from .....compiler.language.tensor import Tensor
from .....compiler.stages.stage import Loop
from .....runtime.cuda.target import WARP
from ...extents import iterations, length
from ..plan import GpuPlan, is_multiple, up_to
from .parts import Blocks, Parts, loop_of, place_innermost

# The bytes of running sums and of scores that a thread can keep, and not spill.
_MOST_KEPT_BYTES = 640
# The bytes of one block's product with the values that a thread holds at a time.
_CHUNK_BYTES = 128
_FEWEST = 8


@dataclass(frozen=True)
class _Shape:
    """How a block is tiled. As it is made, it is the smallest there is."""

    tensor_cores: bool
    warps: int = 1
    #: The queries of one warp.
    rows: int = 16
    keys: int = 16
    buffers: int = 1

    @property
    def lanes(self) -> int:
        """Those that share a query."""
        return 4 if self.tensor_cores else 8

    def fits(self, plan: GpuPlan, parts: Parts) -> bool:
        kept = self.rows * parts.scores.dtype.bytes // WARP * (parts.feature.capacity + self.keys)
        return self.shared_bytes(parts) <= plan.target.shared_bytes and kept <= _MOST_KEPT_BYTES

    def shared_bytes(self, parts: Parts) -> int:
        queries, word = self.warps * self.rows, parts.scores.dtype.bytes
        size = max(load.dtype.bytes for load in loads(parts.scores.expressions[0], parts.value))

        def tile_bytes(rows: int, columns: int, size: int) -> int:
            """With its padding, whichever of its axes is the contiguous one."""
            rows, columns = (-(-each // 32) * 32 if each > 16 else 16 for each in (rows, columns))
            return rows * columns * size + 16 * max(rows, columns)

        depth, features = parts.depth.capacity, parts.feature.capacity
        shared = tile_bytes(queries, depth, size)
        shared += self.buffers * (tile_bytes(self.keys, depth, size) + tile_bytes(self.keys, features, size))
        return shared + (0 if self.tensor_cores else queries * (self.keys + self.lanes) * word)


def can_use_tensor_cores(plan: GpuPlan, parts: Parts) -> bool:
    factors = [*(half_factors_of(parts.scores.expressions[0]) or [None]), widened_half(parts.value)]
    return all(isinstance(each, Load) and has_tensor_cores(plan.target, each.dtype) for each in factors)


def fits_tiles(plan: GpuPlan, parts: Parts, *, tensor_cores: bool) -> bool:
    if not parts.attention.query or min(length(parts.key), length(parts.feature)) < _FEWEST:
        return False
    sides = {parts.query_of(parts.scores), parts.key}
    return _Shape(tensor_cores).fits(plan, parts) and all(
        not (load.conditional or None in load.forms or sides <= load.variables) for load in _operands(parts)
    )


def _operands(parts: Parts) -> list[Load]:
    return [load for load in parts.scores.loads if parts.depth in load.variables]


def schedule_by_tiles(plan: GpuPlan, parts: Parts, *, tensor_cores: bool) -> None:
    _Rule(plan, parts, _choose_shape(plan, parts, tensor_cores)).apply()


def _choose_shape(plan: GpuPlan, parts: Parts, tensor_cores: bool) -> _Shape:
    """Each decision has the options that fit beside the earlier ones."""
    shape, result = _Shape(tensor_cores), parts.attention.result
    query = parts.query_of(result)

    def choose(what: str, options: Sequence[int]) -> _Shape:
        shapes = {each: replace(shape, **{what: each}) for each in options}  # type: ignore[arg-type]
        fitting = [each for each in options if shapes[each].fits(plan, parts)]
        return shapes[plan.choose(parts.scores, what, fitting, estimated=False)]

    warps = up_to((4, 2, 8, 1), -(-length(query) // shape.rows))
    # Smaller blocks come first where the usual ones would leave multiprocessors idle.
    in_all = iterations(result.axes) // length(parts.feature) // shape.rows
    shape = choose("warps", sorted(warps, key=lambda each: each > 2 and in_all // each < plan.target.cores))
    shape = choose("buffers", (2, 1, 3) if plan.target.capability >= AMPERE else (1, 2))
    keys = up_to((64, 32, 128, 16) if tensor_cores else (32, 64, 16), -(-length(parts.key) // 16) * 16)
    # With a second block on the multiprocessor, one can compute while the other waits at its barrier.
    needs = {each: 2 * replace(shape, keys=each).shared_bytes(parts) for each in keys}
    shape = choose("keys", sorted(keys, key=lambda each: needs[each] > plan.target.shared_bytes))
    return choose("rows", up_to((16, 32), length(query) // shape.warps))


class _Rule:
    def __init__(self, plan: GpuPlan, parts: Parts, shape: _Shape) -> None:
        self._plan, self._schedule, self._parts, self._shape = plan, plan.schedule, parts, shape
        self._blocks = Blocks(plan, parts, shape.keys, narrow=shape.tensor_cores)
        self._query = parts.query_of(parts.attention.mixed)
        word, features = parts.scores.dtype.bytes, parts.feature.capacity
        #: How many neighbouring keys a lane has, and how many features.
        self._key_run = 2 if shape.tensor_cores else 1
        self._feature_run = 2 if shape.tensor_cores else up_to((16 // word, 2, 1), features // shape.lanes)[0]
        unit = shape.lanes * self._feature_run
        units, most = -(-features // unit), _CHUNK_BYTES * WARP // (shape.rows * word * unit)
        #: The features whose product is merged at once. Whole chunks cover them with the least to spare.
        self._chunk = unit * max(each for each in range(1, max(most, 1) + 1) if units % each == 0)

    def apply(self) -> None:
        plan, schedule, parts, blocks = self._plan, self._schedule, self._parts, self._blocks
        result, joint = parts.attention.result, blocks.joint
        _, rows = schedule.split(
            loop_of(plan, result, parts.query_of(result)), self._shape.warps * self._shape.rows
        )
        chunks, columns = schedule.split(loop_of(plan, result, parts.followed[parts.feature]), self._chunk)
        block = plan.bind(self._spread(result, rows, columns, self._feature_run, [chunks]), "blockIdx.x")
        schedule.unroll(chunks)

        (step,), rows = plan.loops(joint)[1], blocks.loop(joint, self._query)
        chunks, columns = schedule.split(blocks.loop(joint, parts.feature), self._chunk)
        self._spread(joint, rows, columns, self._feature_run, [step, chunks])
        schedule.unroll(chunks)
        schedule.compute_at(joint, block)

        self._schedule_mixing(step, chunks)
        for stage in reversed(blocks.softmax):
            schedule.compute_at(stage, step)
            self._spread(stage, blocks.loop(stage, self._query), schedule.loops(stage)[-1], self._key_run)
        self._schedule_scores(block, step)

    def _schedule_mixing(self, step: Loop, chunks: Loop) -> None:
        schedule, blocks, feature = self._schedule, self._blocks, self._parts.feature
        mixed, values = blocks.mixed, blocks.values
        schedule.compute_at(mixed, chunks)
        self._multiply(mixed, blocks.loop(mixed, self._query), blocks.loop(mixed, feature), self._feature_run)
        self._fetch(
            values, {values.axes[-1]: self._shape.keys, blocks.axis(values, feature): self._chunk}, step
        )
        if not self._shape.tensor_cores:
            (powers,) = set(mixed.sources) - {values}
            copy = schedule.cache_read(powers, mixed, scope="shared")
            self._plan.attach(copy, step)
            query = schedule.loops(copy)[powers.axes.index(blocks.axis(powers, self._query))]
            self._spread(copy, query, schedule.loops(copy)[-1], self._key_run)
            # The rows that a warp writes at once then lie side by side in the banks.
            schedule.pad_storage(copy, -1, multiple=2 * self._shape.lanes, extra=self._shape.lanes)

    def _schedule_scores(self, block: Loop, step: Loop) -> None:
        plan, parts, scores = self._plan, self._parts, self._parts.scores
        query = parts.query_of(scores)
        tiles = {query: self._shape.warps * self._shape.rows, parts.key: self._shape.keys, parts.depth: 1}
        self._schedule.compute_at(scores, step)
        for load in _operands(parts):
            reads = [each.forms for each in plan.definition(scores).loads if each.tensor is load.tensor]
            if load.forms in reads:
                copy = self._schedule.reindex(load.tensor, scores, which=reads.index(load.forms))
                used = [axis for axis in scores.reduce_axes + scores.axes if axis in load.variables]
                own = {mine: tiles[axis] for axis, mine in zip(used, copy.axes, strict=True) if axis in tiles}
                self._fetch(copy, own, step if parts.key in load.variables else block)
        self._multiply(scores, loop_of(plan, scores, query), loop_of(plan, scores, parts.key), self._key_run)

    def _multiply(self, product: Tensor, rows: Loop, columns: Loop, run: int) -> None:
        schedule, (terms,) = self._schedule, self._plan.loops(product)[1]
        if self._shape.tensor_cores:
            if terms.extent % 8:
                # The loop then runs over whole rows of ldmatrix, whose ends are filled with zeros.
                terms = schedule.fuse(*schedule.split(terms, 8))
            self._spread(product, rows, columns, run, inside=[terms])
            schedule.tensorize(terms)
        else:
            steps, terms = schedule.split(terms, math.gcd(terms.extent, 8))
            self._spread(product, rows, columns, run, inside=[steps, terms])
            schedule.unroll(terms)

    def _spread(
        self,
        stage: Tensor,
        rows: Loop,
        columns: Loop,
        run: int,
        outside: Sequence[Loop] = (),
        inside: Sequence[Loop] = (),
    ) -> list[Loop]:
        """Give each lane its rows and columns, alike in every stage. Returns the loops left around all."""
        schedule, lanes = self._schedule, self._shape.lanes
        warp, rest = schedule.split(rows, self._shape.rows)
        row_steps, row = schedule.split(rest, WARP // lanes)
        column_steps, rest = schedule.split(columns, lanes * run)
        column, last = schedule.split(rest, run)
        threads, elements = [warp, row, column], [row_steps, column_steps, last]
        others = place_innermost(self._plan, stage, [*outside, *threads, *inside, *elements])
        for loop, axis in zip(threads, "zyx", strict=True):
            schedule.bind(loop, f"threadIdx.{axis}")
        for loop in elements:
            (schedule.vectorize if loop is last and not last.is_reduction else schedule.unroll)(loop)
        return others

    def _fetch(self, copy: Tensor, tiles: dict[Variable, int], at: Loop) -> None:
        """Keep a copy in shared memory, laid out as its source is. `tiles` has the extents that are read."""
        plan, schedule = self._plan, self._schedule
        last = min(tiles, key=lambda axis: _stride(copy, axis))
        order = sorted(copy.axes, key=lambda axis: (axis in tiles, axis is last))
        schedule.set_layout(copy, [copy.axes.index(axis) for axis in order])
        schedule.reorder(*(loop_of(plan, copy, axis) for axis in order))
        plan.attach(copy, at)
        runs = (run for run in (8, 4, 2, 1) if run * copy.dtype.bytes <= 16)
        schedule.cooperate(copy, vector=next(run for run in runs if is_multiple(last.extent, run)))
        # With room for whole tiles, no read needs a guard.
        for position, axis in enumerate(order[:-1]):
            if axis in tiles:
                schedule.pad_storage(copy, position, multiple=tiles[axis])
        # Rows that lie an odd number of 16-byte units apart start in different banks.
        unit = 16 // copy.dtype.bytes
        schedule.pad_storage(copy, -1, multiple=math.lcm(2 * unit, tiles[last]), extra=unit)
        if at.is_reduction and self._shape.buffers > 1:
            schedule.double_buffer(copy, buffers=self._shape.buffers)


def _stride(copy: Tensor, axis: Variable) -> float:
    """How far apart a copy's neighbours along an axis lie in memory, through any views."""
    sources = loads(*(opened(replace(load, conditional=False)) for load in copy.loads))
    forms = (
        row_major([form or Linear.of(0) for form in load.forms], load.tensor.capacity) for load in sources
    )
    return min((abs(form.stride(axis) or math.inf) for form in forms), default=math.inf)
