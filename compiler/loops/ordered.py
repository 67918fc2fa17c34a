"""Building the loop nests of scans, recurrences, scatters and sorts."""

from collections.abc import Sequence
from dataclasses import replace

from ...runtime.dtypes import DType
from ..analysis.bounds import Placement
from ..language.expression import Expression, Index, load_at, non_negative
from ..language.linear import Linear, Variable, row_major, within
from ..language.operations import fold_all, index, operate, select
from ..language.ordered.keys import sort_key
from ..language.ordered.nodes import LAST, Previous, Recur, Scan, Scatter, Sort
from ..language.promotion import cast, constant
from ..stages.order import covered_ranges, skipped_loops
from ..stages.stage import BOUND, Loop
from .effects import Offered, Running, Scattered, Sorted, entry_words, sort_capacity
from .nests import Nests
from .program import Allocate, Body, Buffer, Read, Store

_ZERO = Linear.of(0)


class OrderedNests(Nests):
    """A node's flags are read from the stage's definition, and its operands from the placement's body."""

    def _stage(self, placement: Placement) -> Body:
        match node := placement.stage.op.body:
            case Scan():
                return self._scan(placement, node)
            case Scatter():
                return self._scatter(placement, node)
            case Sort():
                return self._sort(placement, node)
            case Previous():
                placement = replace(placement, body=self._carried(placement))
            case Recur():
                placement = replace(placement, body=placement.body.operands[0])
        return super()._stage(placement)

    def _store(self, placement: Placement, value: Expression) -> Store:
        tensor = placement.stage.tensor
        offset = self._regions[tensor].offset(placement.coordinates)
        return Store(self.buffers[tensor], offset, value, placement.spatial_guards)

    def _carried(self, carry: Placement) -> Expression:
        """What the recurrence stored in the step before, or the initial state if there was none."""
        stage = carry.stage
        while isinstance(stage.location, Loop):
            stage = self.placements[stage.location.tensor].stage
        assert isinstance(stage.op.body, Recur)
        step, *others = carry.element
        last = step + 1 if stage.op.body.is_reversed else step - 1
        exists = fold_all(
            "and", [constant(True, DType.BOOL), *map(non_negative, within(last, stage.op.shape[0]))]
        )
        state = replace(load_at(stage.tensor, [last, *others]), conditional=True)
        return select(exists, state, carry.body.operands[0])

    def _scan(self, placement: Placement, scan: Scan) -> Body:
        """Each element of the loops inside the first ordered one has a running total of its own."""
        stage, order = placement.stage, placement.stage.ordered_loops
        start = stage.loops.index(order[0])
        across = [loop for loop in stage.loops[start:] if loop not in order and stage.mark(loop) not in BOUND]
        shape = tuple(placement.variables[loop].extent for loop in across)
        totals = Buffer(f"{stage.name}_total", shape, scan.dtype)
        cell = row_major((placement.variables[loop].form for loop in across), shape)
        clear = self._bare_nest(
            placement, across, (Store(totals, cell, scan.reduction.identity(scan.dtype)),)
        )
        operands = self._lowered(placement.body.operands[0]), Read(totals, cell)
        step = self._store(placement, Running(operands, scan.dtype, scan.reduction, scan.is_exclusive))
        run = self._nest(placement, stage.loops[start:], (step,))
        return self._nest(placement, stage.loops[:start], (Allocate((totals,), clear + run),))

    def _scatter(self, placement: Placement, scatter: Scatter) -> Body:
        """Store the init, and then apply the updates that fall within what the inner loops cover."""
        stage, reduction = placement.stage, placement.stage.op.reduction
        assert reduction
        assert placement.init is not None
        outer, inner = stage.loops[: stage.tile_start], stage.loops[stage.tile_start :]
        clear = self._store(placement, self._lowered(placement.init))
        body = self._bare_nest(placement, [loop for loop in inner if not loop.is_reduction], (clear,))

        term, *given = self._lowered(placement.body).operands
        coordinates, dimensions = list(placement.coordinates), scatter.dimensions(stage.op.axes)
        values = [_as_place(given[dimension]) for dimension in dimensions]
        if values:
            values[0] = select(
                _is_covered(placement, dict(zip(dimensions, values, strict=True))), values[0], -1
            )
        places = tuple(Variable(f"place{each}", stage.op.shape[each]) for each in dimensions)
        for dimension, place in zip(dimensions, places, strict=True):
            coordinates[dimension] = place.form
        update = Store(
            clear.buffer,
            self._regions[stage.tensor].offset(coordinates),
            Scattered((term, *values), term.dtype, places),
            _term_guards(placement),
            None if reduction.kind == LAST else reduction.combiner,
        )
        return self._nest(placement, outer, body + self._term_nest(placement, inner, (update,)))

    def _sort(self, placement: Placement, sort: Sort) -> Body:
        """Offer each term of a row to the entries, sort those that stay, and store their positions."""
        stage, body = placement.stage, self._lowered(placement.body)
        assert isinstance(body, Sort)
        outer, inner = stage.loops[: stage.tile_start], stage.loops[stage.tile_start :]
        key, wanted = sort_key(body), sort.rank.high + 1
        capacity, words = sort_capacity(stage.op), entry_words(key.dtype)
        # A merge sort moves the entries from one half of their buffer to the other.
        entries = Buffer(f"{stage.name}_entries", (2, capacity, words), DType.INT64)
        count, bar = (
            Buffer(f"{stage.name}_count", (), DType.INT64),
            Buffer(f"{stage.name}_bar", (), key.dtype),
        )
        first, counted = sort.position - stage.op.reduce_axes[0].form, Read(count, _ZERO)

        operands = key, Index(body.position - first), Read(entries, _ZERO), counted
        offer = Store(bar, _ZERO, Offered(operands, key.dtype, wanted, capacity), _term_guards(placement))
        position = cast(cast(Read(entries, body.rank * words), DType.UINT32), DType.INT64) + index(first)
        result = self._store(placement, position)
        row = (
            Store(count, _ZERO, constant(0, count.dtype)),
            Store(bar, _ZERO, constant(key.dtype.limits[1], key.dtype)),
            *self._term_nest(placement, inner, (offer,)),
            Store(entries, _ZERO, Sorted((counted,), key.dtype, capacity)),
            *self._bare_nest(placement, [loop for loop in inner if not loop.is_reduction], (result,)),
        )
        return self._nest(placement, outer, (Allocate((entries, count, bar), row),))

    def _term_nest(self, placement: Placement, loops: Sequence[Loop], body: Body) -> Body:
        """The loops around the terms of a scatter or a sort. What is attached to a skipped one runs once."""
        skipped = skipped_loops(placement.stage)
        for loop in reversed(loops):
            is_skipped = loop in skipped
            body = (
                self.sequence(self.attached[loop], body)
                if is_skipped
                else self._nest(placement, [loop], body)
            )
        return body


def _as_place(given: Expression) -> Expression:
    """A signed integer that a vector holds many of. A uint64 that turns negative was outside in any case."""
    return cast(given, DType.INT32 if given.dtype.limits[1] <= DType.INT32.limits[1] else DType.INT64)


def _at_start(placement: Placement, form: Linear) -> Linear:
    return form.substitute({placement.variables[loop]: _ZERO for loop in skipped_loops(placement.stage)})


def _term_guards(placement: Placement) -> tuple[Linear, ...]:
    guards = (_at_start(placement, guard) for guard in placement.spatial_guards + placement.reduction_guards)
    return tuple(guard for guard in guards if guard.low < 0)


def _is_covered(placement: Placement, places: dict[int, Expression]) -> Expression:
    """Whether an update lies inside the tensor, and in the range that this iteration is responsible for."""
    stage, tests = placement.stage, []
    ranges, extents = covered_ranges(stage), stage.extents(placement.region)
    for dimension, place in places.items():
        start = _at_start(placement, placement.coordinates[dimension])
        tests += [
            operate("less_equal", index(start), place),
            operate("less", place, stage.op.shape[dimension]),
        ]
        if start.terms:
            width = extents[ranges[dimension][0]] if dimension in ranges else 1
            tests.append(operate("less", place, index(start + width)))
    return fold_all("and", tests)
