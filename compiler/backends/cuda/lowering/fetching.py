"""Cooperative fetches: how a block's threads share a tile's elements, and what they put past its tensor."""

import math
from collections.abc import Mapping, Set
from dataclasses import replace

from ....analysis.bounds import Placement
from ....intrinsics import matrix_factors_of
from ....language.expression import Expression, Load
from ....language.linear import Linear, Variable, within
from ....language.sizes import size_variables
from ....language.tensor import Tensor
from ....loops.program import Body, For, stores
from ....schedule.primitives.adding import zero_unless
from ....stages.stage import LoopKind
from .banks import LINE_BYTES
from .statements import Geometry, substitute

_MOST_UNROLLED_ROUNDS = 16
_WIDEST = 16
# Shared memory serves this many threads' widest accesses at once.
_TOGETHER = LINE_BYTES // _WIDEST


def cooperative_fetch(placement: Placement, body: Body, vector: int, geometry: Geometry) -> Body:
    """Replace a stage's loops by rounds, in each of which each thread takes one vector."""
    name, (store,) = placement.stage.name, stores(body)
    *outer, last = [each for each in placement.variables.values() if each.high] or [Variable("only", 1)]
    lane = Variable(f"{name}_lane", min(vector, last.extent))
    runs, size = -(-last.extent // lane.extent), store.buffer.dtype.bytes
    pitch = (store.offset.stride(outer[-1]) or 0) * size if outer else 0
    # In a tile that is padded for ldmatrix, the threads that write at once take whole rows, or stay in one.
    is_padded = lane.extent * size == _WIDEST and pitch % (2 * _WIDEST) == _WIDEST and pitch > runs * _WIDEST
    if is_padded:
        runs += -runs % min(_TOGETHER, 1 << (runs - 1).bit_length())
    count = runs * math.prod(each.extent for each in outer)
    turn = Variable(f"{name}_round", -(-count // geometry.size))
    run = turn.form * geometry.size + geometry.thread
    values, rest = {last: (run % runs if outer else run) * lane.extent + lane.form}, run // runs
    if is_padded and runs < _TOGETHER and outer[-1].extent % _TOGETHER == 0:
        rest = _interleaved(rest, runs)
    for variable in reversed(outer):
        values[variable] = rest if variable is outer[0] else rest % variable.extent
        rest //= variable.extent
    (store,) = stores(substitute(body, values))
    store = replace(store, guards=within(run, count) + within(values[last], last.extent) + store.guards)
    needs = tuple(guard for guard in store.guards if size_variables(guard))
    mark = LoopKind.UNROLLED if turn.extent <= _MOST_UNROLLED_ROUNDS else LoopKind.SERIAL
    lanes = For(lane, 0, lane.extent, (store,), LoopKind.VECTORIZED)
    return (For(turn, 0, turn.extent, (lanes,), mark, needs=needs),)


def _interleaved(row: Linear, runs: int) -> Linear:
    """Which row comes at this place in the order of the fetch.

    Neighbouring short rows of a padded tile share banks, and those that are `runs` apart do not.
    """
    each = _TOGETHER // runs
    return row // _TOGETHER * _TOGETHER + row % each * runs + row // each % runs


def tensorized_operands(placements: Mapping[Tensor, Placement]) -> set[Tensor]:
    """The cooperative stages that a tensorized loop multiplies. They hold zeros past their tensors."""
    return {
        factor.tensor
        for placement in placements.values()
        if LoopKind.TENSORIZED in placement.stage.marks.values()
        for factor in matrix_factors_of(placement.body) or ()
        if isinstance(factor, Load) and factor.tensor in placements
        if placements[factor.tensor].stage.cooperative
    }


def zero_filled(placement: Placement) -> Placement:
    """The stage with a zero for each element of its region that lies outside its tensor."""
    sides = zip(placement.element, placement.stage.tensor.shape, strict=True)
    inside = [guard for index, extent in sides for guard in within(index, extent)]
    return replace(
        placement,
        body=zero_unless(inside, placement.body),
        spatial_guards=tuple(guard for guard in placement.spatial_guards if guard not in inside),
    )


def guards_of_terms(
    placement: Placement, placements: Mapping[Tensor, Placement], filled: Set[Tensor]
) -> tuple[Linear, ...]:
    """A reduction's guards, less those that fail only where both operands are filled with zeros."""

    def reads_zero(factor: Expression, guard: Linear) -> bool:
        if not (isinstance(factor, Load) and factor.tensor in filled):
            return False
        tile = placements[factor.tensor]
        return any(
            form is not None and guard in within(form, extent) and not within(form - start, length)
            for form, extent, start, length in zip(
                factor.forms, factor.tensor.shape, tile.base, tile.region, strict=True
            )
        )

    factors = matrix_factors_of(placement.body) if filled else None
    return tuple(
        guard
        for guard in placement.reduction_guards
        if not (factors and all(reads_zero(factor, guard) for factor in factors))
    )
