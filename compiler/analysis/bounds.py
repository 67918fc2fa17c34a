"""Bounds inference: the region that each stage computes, and its expressions over its own loops.

Consumers are visited first. A region is a base that moves with the enclosing loops, plus a constant extent.
Where a tensor's extent is a run-time size, its region is sized for the capacity, and guarded by the size.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from .. import limits
from ..language.expression import Expression, Load, NonNegative, loads
from ..language.linear import Division, Extent, Linear, Variable, within
from ..language.ordered.nodes import Scan, Sequential
from ..language.sizes import (
    capacity,
    extent_form,
    extent_of,
    is_sized,
    size_variables,
    sizes_in,
    usual,
    with_sizes,
)
from ..language.tensor import Tensor
from ..language.workload import Workload
from ..naming import Names
from ..stages.joint import Guarded, Joint
from ..stages.refusal import refuse
from ..stages.stage import THREADS, Loop, LoopKind, Stage, Stages
from .attachment import check_nesting
from .constants import constant_tensors
from .inlining import instantiate
from .updates import appended_dimension

# The tensor cores load their operands as matrices with this many rows and columns.
_MATRIX_SIDE = 8


@dataclass(frozen=True)
class Placement:
    """What bounds inference finds for one stored stage."""

    stage: Stage
    #: The variables of the loops around the stage, outermost first.
    enclosing: tuple[Variable, ...]
    base: tuple[Linear, ...]
    region: tuple[int, ...]
    variables: Mapping[Loop, Variable]
    #: The element being computed, counted from `base`.
    coordinates: tuple[Linear, ...]
    #: Tail and boundary conditions: an iteration runs only if each of these forms is at least 0.
    spatial_guards: tuple[Linear, ...]
    reduction_guards: tuple[Linear, ...]
    body: Expression
    init: Expression | None
    loads: tuple[Load, ...]
    #: Whether it is constant, and so is computed once, ahead of the calls.
    prepared: bool

    @property
    def element(self) -> list[Linear]:
        return [start + coordinate for start, coordinate in zip(self.base, self.coordinates, strict=True)]


def infer_bounds(workload: Workload, stages: Stages, *, as_usual: bool = False) -> dict[Tensor, Placement]:
    """The placement of every stage that is stored and read, producers first.

    With `as_usual`, loops and regions are for the usual sizes and not the capacities. That is for estimates.
    """
    positions = {tensor: position for position, tensor in enumerate(stages)}
    constants = constant_tensors(workload, stages)
    reads: dict[Tensor, list[Load]] = defaultdict(list)
    placements: dict[Tensor, Placement] = {}
    scopes: dict[Tensor, Names] = {}
    for tensor, stage in reversed(list(stages.items())):
        needed = reads[tensor] or tensor in workload.outputs
        if stage.kind == "placeholder" or stage.location == "inlined" or not needed:
            continue
        if 0 in tensor.capacity:
            refuse(
                f"stage {stage.name} has no elements.", "Build the workload with its sizes, and call it at 0."
            )
        enclosing: tuple[Variable, ...] = ()
        prepared = tensor in constants
        if isinstance(at := stage.location, Loop):
            owner = placements[at.tensor]
            enclosing = owner.enclosing + tuple(owner.variables.values())[: owner.stage.loops.index(at) + 1]
            prepared = owner.prepared
        scopes[tensor] = scopes[at.tensor] if isinstance(at, Loop) else Names()
        check_nesting(stage, len(enclosing))
        fixed = frozenset(enclosing)
        if stage.scope == "shared":
            # One copy serves all the threads of a block, so the region is relaxed over the thread loops.
            fixed -= {
                variable
                for other in placements.values()
                for loop, variable in other.variables.items()
                if other.stage.mark(loop) in THREADS
            }
        try:
            placement = _place(
                stage,
                enclosing,
                fixed,
                reads[tensor],
                scopes[tensor],
                prepared,
                stages,
                positions,
                _kept(tensor, workload),
                _usual_length if as_usual else capacity,
            )
        except limits.LimitError as error:
            refuse(
                f"stage {stage.name} grows too large: {error}", "Inline fewer stages, or fuse fewer loops."
            )
        placements[tensor] = _with_usual_guards(placement) if as_usual and workload.sizes else placement
        for load in placement.loads:
            reads[load.tensor].append(load)
    return dict(reversed(placements.items()))


def _usual_length(extent: Extent) -> int:
    return max(usual(extent), 1)


def _with_usual_guards(placement: Placement) -> Placement:
    def settled(guards: tuple[Linear, ...]) -> tuple[Linear, ...]:
        values = {size: Linear.of(size.usual) for size in sizes_in(*guards)}
        return tuple(dict.fromkeys(left for guard in guards if (left := with_sizes(guard, values)).low < 0))

    return replace(
        placement,
        spatial_guards=settled(placement.spatial_guards),
        reduction_guards=settled(placement.reduction_guards),
    )


def _kept(tensor: Tensor, workload: Workload) -> dict[int, Linear]:
    """For an output that is appended to in place, the dimension and how much of it is there already."""
    old = workload.updates.get(tensor)
    if old is None or (dimension := appended_dimension(tensor, old)) is None:
        return {}
    return {dimension: extent_form(old.shape[dimension])}


def _place(
    stage: Stage,
    enclosing: tuple[Variable, ...],
    fixed: frozenset[Variable],
    reads: list[Load],
    names: Names,
    prepared: bool,
    stages: Stages,
    positions: Mapping[Tensor, int],
    kept: Mapping[int, Linear],
    length_of: Callable[[Extent], int],
) -> Placement:
    shape = stage.tensor.shape
    spans = [
        hull([load.forms[dimension] for load in reads], fixed, extent)
        if enclosing
        else (Linear.of(0), extent)
        for dimension, extent in enumerate(map(length_of, shape))
    ]
    if enclosing and _feeds_tensor_cores(stage, stages):
        for dimension, (_, extent) in enumerate(spans):
            # The tile is filled with zeros past its tensor, so that the last matrix can be loaded whole.
            rounded = -(-extent // _MATRIX_SIDE) * _MATRIX_SIDE
            needed = hull([load.forms[dimension] for load in reads], fixed, rounded + 1)
            spans[dimension] = needed if needed == (Linear.of(0), rounded) else spans[dimension]
    order = stage.op.body
    if isinstance(order, Scan):
        # Any one element needs all that come before it.
        spans[order.dimension(stage.op.axes)] = Linear.of(0), length_of(shape[order.dimension(stage.op.axes)])
    if isinstance(order, Joint):
        spans[-1] = Linear.of(0), len(order.values)
    base, region = tuple(start for start, _ in spans), tuple(extent for _, extent in spans)
    computed = list(region)
    for dimension, length in kept.items():
        computed[dimension] = max(1, length_of(extent_of(extent_form(shape[dimension]) - length)))
    extents = stage.extents((*computed, *(length_of(axis.extent) for axis in stage.op.reduce_axes)))
    variables = {loop: Variable(names.claim(loop.name), extents[loop]) for loop in stage.loops}
    forms, tails = stage.indices(variables, extents)
    if isinstance(order, Sequential) and order.is_reversed:
        along = order.dimension(stage.op.axes)
        forms[along] = extent_form(shape[along]) - 1 - forms[along]
    for dimension, length in kept.items():
        forms[dimension] += length
    coordinates = tuple(forms[: len(shape)])
    element = [start + coordinate for start, coordinate in zip(base, coordinates, strict=True)]
    # A region of constant size may extend past the ends of its tensor, so those iterations are guarded.
    overhang = [
        guard for index, extent in zip(element, shape, strict=True) for guard in within(index, extent)
    ]
    spatial = [guard for loop, guard in tails if not loop.is_reduction] + overhang
    reduction = [guard for loop, guard in tails if loop.is_reduction]
    for form, axis in zip(forms[len(shape) :], stage.op.reduce_axes, strict=True):
        reduction += within(form, axis.extent) if is_sized(axis.extent) else ()
    values = dict(zip(stage.op.axes + stage.op.reduce_axes, element + forms[len(shape) :], strict=True))
    term, *others = stage.op.expressions
    if isinstance(term, Guarded) and stage.op.reduction and isinstance(test := term.operands[0], NonNegative):
        term, end = term.unguarded, test.form.substitute(values)
        reduction += [end] * (end.low < 0)
    body, *init = (instantiate(part, values, stages, positions) for part in (term, *others))
    tile = {variable for loop, variable in variables.items() if stage.mark(loop).is_written_out}
    return Placement(
        stage=stage,
        enclosing=enclosing,
        base=base,
        region=region,
        variables=variables,
        coordinates=coordinates,
        spatial_guards=tuple(dict.fromkeys(_undivided(guard, tile) for guard in _needed(spatial))),
        reduction_guards=tuple(_undivided(guard, tile) for guard in _needed(reduction)),
        body=body,
        init=init[0] if init else None,
        loads=tuple(loads(body, *init)),
        prepared=prepared,
    )


def _feeds_tensor_cores(stage: Stage, stages: Stages) -> bool:
    return bool(stage.cooperative) and any(
        LoopKind.TENSORIZED in each.marks.values() and stage.tensor in each.op.sources
        for each in stages.values()
    )


def _needed(guards: list[Linear]) -> list[Linear]:
    """The guards, less those against a capacity where one against the size says more."""
    sized = [guard for guard in guards if size_variables(guard)]
    return [each for each in guards if each in sized or not any((each - other).low >= 0 for other in sized)]


def _undivided(guard: Linear, tile: set[Variable]) -> Linear:
    """The same guard with no unrolled or vector variable in a quotient: `x // 4 < 7` becomes `x < 28`."""
    for atom, coefficient in guard.terms.items():
        if (
            isinstance(atom, Division)
            and not atom.remainder
            and abs(coefficient) == 1
            and atom.variables & tile
        ):
            rest = (guard - Linear({atom: coefficient})) * atom.divisor
            if rest.variables.isdisjoint(tile):
                plain = rest + atom.dividend if coefficient > 0 else rest - atom.dividend + (atom.divisor - 1)
                return _undivided(plain, tile)
    return guard


def hull(indices: Sequence[Linear | None], fixed: frozenset[Variable], extent: int) -> tuple[Linear, int]:
    """The start and length of an interval that covers the indices, relaxed over all but `fixed`."""
    whole = Linear.of(0), extent
    spans = [relax(index, fixed | size_variables(index)) for index in indices if index is not None]
    if len(spans) < len(indices) or any(start.terms != spans[0][0].terms for start, _ in spans):
        return whole
    low = min(start.constant for start, _ in spans)
    length = max(start.constant + width for start, width in spans) - low + 1
    return whole if length >= extent else (Linear(spans[0][0].terms, low), length)


def relax(form: Linear, fixed: frozenset[Variable]) -> tuple[Linear, int]:
    """`(start, width)` such that `start <= form <= start + width`, with only `fixed` variables in `start`."""
    parts, width = [], 0
    for atom, coefficient in form.terms.items():
        if atom.variables <= fixed:
            start, spread = Linear({atom: 1}), 0
        elif isinstance(atom, Division) and not atom.remainder:
            lowest, reach = relax(atom.dividend, fixed)
            start, spread = lowest // atom.divisor, ((lowest % atom.divisor).high + reach) // atom.divisor
        else:
            start, spread = Linear.of(atom.low), atom.high - atom.low
        parts.append((start if coefficient > 0 else start + spread, coefficient))
        width += abs(coefficient) * spread
    return Linear.combine(parts, form.constant), width
