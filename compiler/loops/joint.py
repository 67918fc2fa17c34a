"""The loops of a joint reduction, which has a register tile for each of its values."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from .. import limits
from ..analysis.bounds import Placement
from ..analysis.masks import at_most, implied_by
from ..language.expression import Expression, variables
from ..language.linear import Linear, row_major
from ..language.reductions import Reduction
from ..stages.joint import Joint
from ..stages.refusal import refuse
from ..stages.stage import BOUND, Loop, LoopKind
from .program import Allocate, Body, Buffer, For, HorizontalReduce, If, Read, Store

#: Wraps a body in some of the stage's loops.
Nest = Callable[[Sequence[Loop], Body], Body]
#: Leaves each of a GPU's threads with the total of a tile over all of them.
AcrossThreads = Callable[[Buffer, Reduction], Body]


class _Tile:
    """One value's accumulators: an element for each iteration of `loops`."""

    def __init__(
        self, placement: Placement, name: str, like: Expression, loops: Sequence[Loop], bare: Nest
    ) -> None:
        self.loops, self._bare = loops, bare
        # Each thread of a GPU has a tile of its own.
        cells = [placement.variables[loop] for loop in loops if placement.stage.mark(loop) not in BOUND]
        self.buffer = Buffer(
            f"{placement.stage.name}_{name}", tuple(each.high + 1 for each in cells), like.dtype
        )
        self.cell = Read(self.buffer, row_major((each.form for each in cells), self.buffer.shape))

    def set(self, value: Expression, guards: tuple[Linear, ...] = ()) -> Store:
        return Store(self.buffer, self.cell.offset, value, guards)

    def fill(self, value: Expression) -> Body:
        return self._bare(self.loops, (self.set(value),))


class JointLoops:
    def __init__(
        self,
        placement: Placement,
        lower: Callable[[Expression], Expression],
        nest: Nest,
        bare: Nest,
        attached: Callable[[Loop], object],
    ) -> None:
        """`nest` brings along all that is attached to the loops, and `bare` does not."""
        self._bare = bare
        assert isinstance(placement.body, Joint)
        self._placement, self._joint, self._nest, stage = placement, placement.body, nest, placement.stage
        self._terms = lower(self._joint).operands[:-1]
        self._inner = stage.loops[stage.tile_start :]
        self._lanes = [
            each for each in self._inner if each.is_reduction and stage.mark(each) is LoopKind.VECTORIZED
        ]
        if self._lanes and placement.variables[self._lanes[0]].high >= limits.REDUCTION_LANES:
            refuse(
                f"cannot vectorize {self._lanes[0]}: it would keep too many partial results.",
                f"Split it, and vectorize an inner part of at most {limits.REDUCTION_LANES}.",
            )
        self._spatial = [loop for loop in self._inner if not loop.is_reduction]
        #: The loops inside all that reduce or have a stage attached. They apply one term to the tile.
        self._last = list(
            itertools.takewhile(lambda each: not (each.is_reduction or attached(each)), self._inner[::-1])
        )[::-1]

    def build(
        self,
        results: Sequence[Read],
        across_threads: AcrossThreads | None = None,
        counts: tuple[Linear, ...] = (),
    ) -> Body:
        """`results` are the values' places in the stage's buffer. A term counts only where `counts` hold."""
        stage = self._placement.stage
        tiles = [self._tile(f"tile{at}", term, self._loops_of(at)) for at, term in enumerate(self._terms)]
        skips = {} if across_threads else self.skips()
        body = tuple(each for at, tile in enumerate(tiles) for each in tile.fill(self._joint.identity(at)))
        body += self._skipping(
            self._inner[: len(self._inner) - len(self._last)], self._update(tiles, counts), skips
        )
        totals, others = tiles, []
        if self._lanes:
            totals = [self._tile(f"total{at}", each.cell, self._spatial) for at, each in enumerate(tiles)]
            body += self._across_lanes(tiles, totals)
        if across_threads:
            others = [self._tile(f"own{at}", each.cell, each.loops) for at, each in enumerate(totals)]
            body += self._across_threads(totals, others, across_threads)
        buffers = tuple(dict.fromkeys(tile.buffer for tile in (*tiles, *totals, *others)))
        tile = Allocate(buffers, body + self._finish([total.cell for total in totals], results))
        return self._nest(stage.loops[: stage.tile_start], (tile,))

    def _tile(self, name: str, like: Expression, loops: Sequence[Loop]) -> _Tile:
        return _Tile(self._placement, name, like, loops, self._bare)

    def _loops_of(self, number: int) -> list[Loop]:
        """A value that is the same along one of the last loops is kept once, as attention's maximum is."""
        placement, leaders = self._placement, len(self._joint.kind.leaders)
        used = variables(*self._joint.values[:leaders], self._joint.values[number])
        for guard in placement.reduction_guards:
            used |= guard.variables
        # A guard that keeps the value's own loads in bounds needs all of its loops.
        while missing := [
            each for each in placement.spatial_guards if used & each.variables and each.variables - used
        ]:
            used |= missing[0].variables
        kept = (loop for loop in self._spatial if loop not in self._last or placement.variables[loop] in used)
        return [*kept, *self._lanes]

    def _update(self, tiles: Sequence[_Tile], counts: tuple[Linear, ...]) -> Body:
        """Followers are stored first, as they need the old leaders. Those with equal loops share a nest."""
        placement = self._placement
        merged = self._joint.kind.merged([tile.cell for tile in tiles], self._terms)
        nests: list[tuple[list[Loop], list[Store]]] = []
        for tile, value in reversed(list(zip(tiles, merged, strict=True))):
            loops = [loop for loop in self._last if loop in tile.loops]
            absent = {placement.variables[loop] for loop in self._last if loop not in loops}
            guards = tuple(guard for guard in placement.spatial_guards if guard.variables.isdisjoint(absent))
            if not nests or nests[-1][0] != loops:
                nests.append((loops, []))
            nests[-1][1].append(tile.set(value, counts + guards + placement.reduction_guards))
        return tuple(each for loops, stores in nests for each in self._nest(loops, tuple(stores)))

    def skips(self) -> dict[Loop, list[Linear]]:
        """For a loop in the tile, the conditions without which one of its iterations changes nothing."""
        own, forms = self._placement.variables, implied_by(self._joint.matters)
        return {
            loop: [
                at_most(form, {own[each] for each in self._inner[position + 1 :]})
                for form in forms
                if own[loop] in form.variables
            ]
            for position, loop in enumerate(self._inner)
            if self._placement.stage.mark(loop) is LoopKind.SERIAL
        }

    def _skipping(self, loops: Sequence[Loop], body: Body, skips: dict[Loop, list[Linear]]) -> Body:
        """The loops around a body. A skipped iteration leaves out the stages that are attached there too."""
        for loop in reversed(loops):
            body = self._nest([loop], body)
            for condition in (each for each in skips.get(loop, ()) if each.low < 0):
                assert isinstance(body[0], For)
                body = (replace(body[0], body=(If(condition, body[0].body),)),)
        return body

    def _across_lanes(self, tiles: Sequence[_Tile], totals: Sequence[_Tile]) -> Body:
        kind, lane = self._joint.kind, self._placement.variables[self._lanes[0]]

        def reduced(number: int) -> Body:
            tile, combiner = tiles[number], kind.reduction(number).combiner
            first = tile.cell.offset.substitute({lane: Linear.of(0)})
            return totals[number].fill(HorizontalReduce(combiner, tile.buffer, first, lane.high + 1))

        return self._in_two_steps(reduced, tiles, tiles, totals)

    def _across_threads(
        self, tiles: Sequence[_Tile], copies: Sequence[_Tile], combine: AcrossThreads
    ) -> Body:
        copying = tuple(
            each for copy, tile in zip(copies, tiles, strict=True) for each in copy.fill(tile.cell)
        )
        return copying + self._in_two_steps(
            lambda number: combine(tiles[number].buffer, self._joint.kind.reduction(number)),
            copies,
            tiles,
            tiles,
        )

    def _in_two_steps(
        self,
        reduced: Callable[[int], Body],
        parts: Sequence[_Tile],
        shares: Sequence[_Tile],
        totals: Sequence[_Tile],
    ) -> Body:
        """Reduce the leaders, rebase each part's followers on them into `shares`, and reduce those."""
        kind, count = self._joint.kind, len(self._joint.kind.leaders)
        body = tuple(each for number in range(count) for each in reduced(number))
        rebased = kind.rebased([part.cell for part in parts], [total.cell for total in totals[:count]])
        for number, value in enumerate(rebased, start=count):
            body += shares[number].fill(value) + reduced(number)
        return body

    def _finish(self, totals: Sequence[Expression], results: Sequence[Read]) -> Body:
        placement, joint, stage = self._placement, self._joint, self._placement.stage

        def stored(values: Sequence[Expression]) -> Body:
            pairs = reversed(list(zip(results, values, strict=True)))
            stores = (
                Store(to.buffer, to.offset, joint.packed(each), placement.spatial_guards)
                for to, each in pairs
            )
            return self._bare(self._spatial, tuple(stores))

        # Reduction loops outside the tile revisit the same results, as in a plain reduction.
        outer = stage.loops[: stage.tile_start]
        visits = Linear.combine((placement.variables[loop].form, 1) for loop in outer if loop.is_reduction)
        if not visits.terms:
            return stored(totals)
        earlier = [joint.unpacked(result, number) for number, result in enumerate(results)]
        return (If(visits - 1, stored(joint.kind.merged(earlier, totals)), stored(totals)),)
