"""Attention, a block of queries at a time, with one query in each lane of every vector.

    for head, for block of queries:                 # queries: how many register tiles wide a block is
        copy the queries, transposed
        for block of keys, for tile of queries:     # keys; skipped where all of them are masked
            for rows of keys: the register tile of scores, and its scale and mask
            the block's maximum, its exponentials and their sum
            for rows of features: the register tile of exponentials times values
            rescale the running sums, and add the block's
        divide by the total, and transpose into the result

Each product then broadcasts single elements of the keys or the values, so those are read where they lie: with
any strides, from one merged projection, and once for all the heads of a group. The softmax reduces across
vectors, never along one. A few keys are taken all at once, with no running softmax.
"""

from .....compiler.analysis.dataflow import indices_allow_inlining
from .....compiler.language.expression import Load
from .....compiler.language.linear import Division, Variable
from .....compiler.language.sizes import usual
from .....compiler.language.tensor import Tensor
from .....compiler.stages.joint import Joint
from .....compiler.stages.layout import LayoutAxis
from .....compiler.stages.stage import Loop
from ...attention import Attention, followed_axes, is_product
from .elementwise import finish_vectors, order, split_for_vectors
from .plan import CpuPlan
from .tiles import size_options

# The most keys whose scores are kept at once, for one block of queries.
_MOST_KEYS = 512
# The features whose running sums are rescaled by one exponential.
_MERGED_ROWS = 8


def schedule_attention(plan: CpuPlan, attention: Attention) -> None:
    """The copies of its operands are left to the other rules."""
    _Rule(plan, attention).apply()


class _Rule:
    def __init__(self, plan: CpuPlan, attention: Attention) -> None:
        assert attention.query
        self._plan, self._schedule, self._attention, self._query = (
            plan,
            plan.schedule,
            attention,
            attention.query,
        )
        scores, lanes = attention.scores, plan.lanes(attention.scores.dtype)
        sizes = size_options(96, usual(attention.query.extent), lanes, plan.target.vector_registers)
        self._rows, vectors = plan.choose(
            scores, "tile", [size for size in sizes if size[0] > 2] or sizes, estimated=False
        )
        self._width = vectors * lanes
        self._keys = plan.choose(scores, "keys", _key_blocks(attention), estimated=False)
        tiles = [
            count
            for count in (4, 2, 8, 1)
            if count == 1 or 4 * count * self._width <= usual(attention.query.extent)
        ]
        #: The queries that share each block of keys while it is in the cache.
        self._queries = self._width * plan.choose(
            scores, "queries", tiles if self._keys else [1], estimated=False
        )
        self._unroll = plan.choose(scores, "unroll", [2, 4, 1], estimated=False)
        self._stages = list(attention.stages)
        self._followed = followed_axes(attention.stages)

    def apply(self) -> None:
        plan, schedule, result = self._plan, self._schedule, self._attention.result
        self._prepare_operands()
        if self._keys:
            self._run_softmax()
        self._add(schedule.cache_write(result), "local")
        self._stages = [stage.tensor for stage in schedule.stages if stage.tensor in self._stages]
        self._followed = followed_axes(self._stages, plan.definition)
        # A stage is computed at the loop that its last reader offers, if anything still reads it.
        offers = {result: self._schedule_result()}
        for stage in reversed(self._stages[:-1]):
            readers = [each for each in offers if stage in plan.definition(each).sources]
            if readers and schedule.stage(stage).location == "inlined":
                offers[stage] = offers[readers[0]]
            elif readers:
                schedule.compute_at(stage, offers[readers[0]])
                offers[stage] = self._schedule_stage(stage) or offers[readers[0]]
            plan.attach_points[stage] = plan.attach_points[result]
        for stage in self._stages[:-1]:
            for axis in plan.definition(stage).axes:
                plan.indexed_by[axis] = frozenset(filter(None, [self._followed.get(axis)]))

    def _add(self, stage: Tensor, role: str) -> None:
        self._plan.add_stage(stage, self._attention.result, role)
        self._stages.append(stage)

    def _query_of(self, stage: Tensor) -> Variable:
        axes = self._plan.definition(stage).axes
        return next(axis for axis in axes if self._followed.get(axis) is self._query)

    def _rows_of(self, stage: Tensor) -> Variable | None:
        """A product's axis that only its other operand has: the keys, or the values' features."""
        op, query = self._plan.definition(stage), self._query_of(stage)
        shared = frozenset().union(*(load.variables for load in op.loads if query in load.variables))
        return max(
            (axis for axis in op.axes if axis not in shared and axis.high),
            key=lambda axis: axis.high,
            default=None,
        )

    def _prepare_operands(self) -> None:
        """Copy what differs from query to query, such as a mask, so that a block's queries are neighbours."""
        for stage in self._attention.stages[: self._attention.stages.index(self._attention.mixed) + 1]:
            query = self._query_of(stage)
            for number, load in enumerate(stage.loads if is_product(stage) or not stage.reduction else ()):
                if load.tensor in self._stages or load.conditional or None in load.forms:
                    continue
                self._inline_views(load.tensor)
                is_across = (
                    query in load.variables and len(load.variables & {*stage.axes, *stage.reduce_axes}) > 1
                )
                if is_across or (is_product(stage) and self._should_pack(stage, number, load)):
                    self._copy(stage, number, query)

    def _inline_views(self, tensor: Tensor) -> None:
        """A slice, a transpose or a repeat of heads only changes where an element is read."""
        plan = self._plan
        while isinstance(view := tensor.body, Load) and not tensor.reduction:
            is_kept = tensor in plan.constants or tensor in self._schedule.workload.outputs
            if is_kept or not indices_allow_inlining(tensor, plan.fusion.uses.of(tensor)):
                return
            self._schedule.compute_inline(tensor)
            tensor = view.tensor

    def _should_pack(self, stage: Tensor, number: int, load: Load) -> bool:
        """A copy of the keys or the values converts half floats once, and brings a head's rows together."""
        if any(isinstance(atom, Division) for form in load.forms if form for atom in form.terms):
            return False  # It would hold each head of a group again.
        styles = ["copy", "none"] if load.dtype is not stage.dtype else ["none", "copy"]
        return self._plan.choose(stage, f"operand{number}", styles, estimated=False) == "copy"

    def _copy(self, stage: Tensor, number: int, query: Variable) -> None:
        plan, op = self._plan, self._plan.definition(stage)
        load, rows = op.loads[number], self._rows_of(stage)
        if load.tensor in plan.copies:
            return  # An equal load has brought it about.
        widens = is_product(op) and load.dtype.is_float and load.dtype.bytes < op.dtype.bytes
        which = sum(each.tensor is load.tensor for each in op.loads[:number])
        copy = self._schedule.reindex(
            load.tensor, stage, dtype=str(op.dtype) if widens else None, which=which
        )
        axes = [axis for axis in op.reduce_axes + op.axes if axis in load.variables]
        # The keys' copy ends with the features, and so does that of the values.
        last = (
            [*op.reduce_axes, rows][:: -1 if stage is self._attention.scores else 1] if op.reduction else []
        )
        first = sorted(
            (axis for axis in axes if axis not in last),
            key=lambda axis: (axis is not query, self._followed.get(axis) is None),
        )
        layout: list[LayoutAxis] = [axes.index(axis) for axis in (*first, *last) if axis in axes]
        self._schedule.set_layout(
            copy, [*layout, (axes.index(query), self._width)] if query in axes else layout
        )
        plan.add_stage(copy, stage, f"operand{number}")
        plan.copies.add(copy)

    def _run_softmax(self) -> None:
        schedule, attention = self._schedule, self._attention
        joint = schedule.reduce_together(list(attention.sums))
        self._add(joint, "joint")
        for stage in attention.stages[1:-1]:
            if stage.reduction:
                schedule.compute_inline(stage)
        for number, stage in enumerate(schedule.block_softmax(joint, self._keys)):
            self._add(stage, f"block{number}")

    def _schedule_result(self) -> Loop:
        """Returns the loop over blocks of queries."""
        plan, result, query = self._plan, self._attention.result, self._query
        loops = dict(zip(result.axes, self._schedule.loops(result), strict=True))
        shared = {self._followed.get(axis) for axis in self._attention.scores.axes} - {query}
        blocks, loops[query] = self._schedule.split(loops[query], self._queries)
        outer = [(f"batch{at}", loops[axis], axis) for at, axis in enumerate(result.axes) if axis in shared]
        outer.append(("queries", blocks, query))
        nest = [(loops[axis], axis) for axis in result.axes if axis not in shared and axis.high]
        order(plan, result, [loop for _, loop, _ in outer] + [loop for loop, _ in nest])
        rest, inner = split_for_vectors(plan, result, nest, query)
        order(plan, result, [loop for _, loop, _ in outer] + [loop for loop, _ in rest] + inner)
        finish_vectors(plan, inner)
        plan.attach_points[result] = []
        depths = range(len(outer), 0, -1) if plan.needs_parallel_loop(result) else ()
        plan.finish_outer_loops(result, outer, plan.choose(result, "parallel", [*depths, 0]))
        return self._schedule.stage(result).loops[-len(rest) - len(inner) - 1]

    def _schedule_stage(self, stage: Tensor) -> Loop | None:
        """Returns a loop of its own at which its producers are to be computed, if it has one."""
        plan, schedule, op = self._plan, self._schedule, self._plan.definition(stage)
        query, is_joint = self._query_of(stage), isinstance(op.body, Joint)
        others = [at for at, axis in enumerate(op.axes) if axis is not query]
        others = others[-1:] + others[:-1] if is_joint else others
        schedule.set_layout(stage, [op.axes.index(query), *others, (op.axes.index(query), self._width)])
        loops = dict(zip(op.axes + op.reduce_axes, schedule.loops(stage), strict=True))
        terms, (columns, lanes) = (
            [loops[axis] for axis in op.reduce_axes],
            schedule.split(loops[query], self._width),
        )
        rows: list[Loop] = []
        if is_joint:
            features = [loops[axis] for axis in op.axes if self._is_feature(axis)]
            if features:
                features[-1], *rows = schedule.split(features[-1], _MERGED_ROWS)
            order(plan, stage, [loops[op.axes[-1]], *terms, columns, *features, *rows, lanes])
            schedule.accumulate_at(loops[op.axes[-1]])
            finish_vectors(plan, [*rows, lanes])
            return columns
        rows_axis = self._rows_of(stage) if op.reduction else self._rows_of_source(stage)
        tiles: list[Loop] = []
        if rows_axis:
            tiles, rows = ([each] for each in schedule.split(loops[rows_axis], self._rows))
        if rows and terms and self._unroll > 1:
            terms[0], step = schedule.split(terms[0], self._unroll)
            rows.insert(0, step)
        others_first = [loops[axis] for axis in op.axes if axis is not query and axis is not rows_axis]
        order(plan, stage, [columns, *others_first, *tiles, *terms, *rows, lanes])
        finish_vectors(plan, [*rows, lanes])
        return tiles[0] if tiles and not op.reduction else None

    def _is_feature(self, axis: Variable) -> bool:
        of_scores = {self._followed.get(each) for each in self._attention.scores.axes}
        return axis.high > 0 and self._followed.get(axis) not in of_scores - {None}

    def _rows_of_source(self, stage: Tensor) -> Variable | None:
        """If the stage reads nothing of this attention but a product, its axis along the product's rows."""
        plan, chain = self._plan, [stage]
        for member in chain:
            if member is stage or self._schedule.stage(member).location == "inlined":
                chain += [each for each in plan.definition(member).sources if each in self._stages]
        stored = {each for each in chain[1:] if self._schedule.stage(each).location != "inlined"}
        if stored != {self._attention.scores} or plan.fusion.uses.readers(self._attention.scores) != [stage]:
            return None
        rows = self._rows_of(self._attention.scores)
        return rows and followed_axes([each for each in self._stages if each in chain], plan.definition).get(
            rows
        )


def _key_blocks(attention: Attention) -> list[int]:
    """The keys to take at a time. 0 stands for all of them."""
    keys = attention.mixed.reduce_axes[0].capacity
    blocks = [size for size in (128, 96, 192, 64, 256, 48) if 2 * size <= keys and attention.sums]
    if not blocks or keys > _MOST_KEYS:
        return blocks or [0]
    return [*blocks, 0] if attention.is_masked else [0, *blocks]
