"""Forward error bounds on whole stages, which hold for any order in which a schedule may reduce."""

import functools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ...compiler.analysis.followers import Follower, find_follower, widened_half
from ...compiler.language.expression import Constant, Expression, Load, Operation, loads, nodes, variables
from ...compiler.language.ordered.nodes import LAST, Previous, Recur, Sort
from ...compiler.language.ordered.recurrences import step_of
from ...compiler.language.reductions import Reduction
from ...compiler.language.tensor import Tensor
from ...compiler.reference import evaluate_stage
from ...compiler.reference.arithmetic import Array
from ...compiler.reference.blocks import Block, blocks
from ...compiler.reference.products import LONGEST_SUM, contract
from ...runtime.dtypes import DType
from . import ordered
from .intervals import Interval, any_of, bound_block, fits, smallest
from .ordered import Gather, combining_kind
from .recurrences import recurrence_interval

_BLOCK_POINTS = 2**16
# A sum of terms with random signs exceeds this many standard deviations with a chance of 3e-14 (Hoeffding).
_DEVIATIONS = 8.0
# Terms up to this many quanta count as the small integers that the exact case is made of.
_SMALL_TERM = 16
# The likely error of a sum of n terms with random signs, in units of sqrt(n) roundoffs of its partial sums.
_LIKELY_ROUNDOFFS = 2.0
_ORDERINGS: dict[str, np.ufunc] = {"min": np.minimum, "max": np.maximum, "all": np.minimum, "any": np.maximum}


class Bounds:
    """Each tensor's interval, stage by stage. The inputs in `random_signs` have independent signs."""

    def __init__(self, inputs: Mapping[Tensor, Array], random_signs: Collection[Tensor]) -> None:
        self.intervals = {tensor: Interval.point(array) for tensor, array in inputs.items()}
        self._references, self._random_signs = dict(inputs), random_signs
        self._origins = {tensor: {tensor} for tensor in inputs}
        # The largest partial sum of small integers, over the largest that its dtype holds exactly. Above 1,
        # some order of summing rounds.
        self.overflow = 0.0

    def add(self, stage: Tensor, reference: Array) -> None:
        assert stage.body is not None
        self._origins[stage] = set().union(*(self._origins[source] for source in stage.sources))
        self._references[stage], kind = reference, combining_kind(stage)
        with np.errstate(all="ignore"):
            if not reference.size:
                interval = Interval(reference, reference, None)
            elif isinstance(stage.body, Recur):
                interval = recurrence_interval(stage, self._references, self.intervals, self._one_step)
            elif isinstance(stage.body, Sort):
                interval = ordered.sort_interval(stage, reference, self.intervals)
            elif kind == LAST:
                interval = ordered.assignment_interval(stage, self.intervals)
            elif kind is None:
                body = stage.body.value if isinstance(stage.body, Previous) else stage.body
                interval = self._elementwise(stage, body)
            elif kind in _ORDERINGS:
                interval = self._extreme(stage, _ORDERINGS[kind], reference)
            elif not stage.dtype.is_float:
                interval = self._integer_total(stage, reference)
            else:
                interval = self._sum(stage, reference) if kind == "sum" else self._product(stage, reference)
            same = interval.is_point or np.array_equal(interval.low, interval.high)
        self.intervals[stage] = Interval(
            interval.low, interval.low if same else interval.high, any_of(interval.unbounded)
        )

    def _one_step(self, recurrence: Tensor, carried: Array, interval: Interval) -> Interval:
        """The new state in every step at once, given the state that each starts from."""
        assert isinstance(recurrence.body, Recur)
        carry, *others = step_of(recurrence)
        inner = Bounds(self._references | {carry: carried}, ())
        inner.intervals = self.intervals | {carry: interval}
        for stage in (*others, replace(recurrence, body=recurrence.body.value)):
            inner.add(stage, evaluate_stage(stage, inner._references))
        return inner.intervals[stage]

    def _bound(self, stage: Tensor, expression: Expression, block: Block) -> Interval:
        return bound_block(expression, block, self.intervals)

    def _elementwise(self, stage: Tensor, body: Expression) -> Interval:
        low, high, unbounded = (
            np.zeros(stage.shape, dtype) for dtype in (body.dtype.numpy, body.dtype.numpy, bool)
        )
        for block in blocks(stage.axes, [stage.axes], _BLOCK_POINTS):
            part, region = self._bound(stage, body, block), _region(stage, block)
            low[region], high[region] = part.low, part.high
            if part.unbounded is not None:
                unbounded[region] = part.unbounded
        return Interval(low, high, unbounded)

    def _terms(self, stage: Tensor) -> Iterator[tuple[Gather, Interval]]:
        """A reduction's terms, block by block, and then its init as one more."""
        assert stage.body is not None
        if stage.is_ordered:
            yield from ordered.terms(stage, self.intervals)
            return
        space = stage.axes + stage.reduce_axes
        for block in blocks(space, [space], _BLOCK_POINTS):
            yield functools.partial(_gather, stage, block), self._bound(stage, stage.body, block)
        yield from self._init(stage)

    def _init(self, stage: Tensor) -> Iterator[tuple[Gather, Interval]]:
        if stage.reduction and stage.reduction.init is not None:
            for part in blocks(stage.axes, [stage.axes], _BLOCK_POINTS):
                block = part | {axis: range(1) for axis in stage.reduce_axes}
                yield (
                    functools.partial(_gather, stage, block),
                    self._bound(stage, stage.reduction.init, block),
                )

    def _extreme(self, stage: Tensor, choose: np.ufunc, reference: Array) -> Interval:
        lowest, highest = (-np.inf, np.inf) if stage.dtype.is_float else stage.dtype.limits
        start = np.full(stage.shape, lowest if choose is np.maximum else highest, stage.dtype.numpy)
        low, high, last, unbounded = start, start.copy(), reference.copy(), np.zeros(stage.shape, bool)
        finds_position = _finds_position(stage)
        for gather, terms in self._terms(stage):
            gather(choose, low, terms.low)
            gather(choose, high, terms.high)
            gather(np.logical_or, unbounded, terms.unbounded)
            if finds_position:
                gather(np.maximum, last, np.where(terms.low == highest, -1, terms.low))
        # Rounding may decide which term wins an argmax, but the winner is among those whose intervals allow
        # it.
        return Interval(low, np.minimum(high, last) if finds_position else high, unbounded)

    def _integer_total(self, stage: Tensor, reference: Array) -> Interval:
        """Integer arithmetic wraps the same in any order, so a total is exact unless a term is uncertain."""
        sources = (self.intervals[source] for source in stage.sources)
        uses_floats = any(node.dtype.is_float for node in nodes(*stage.expressions))
        if not uses_floats and all(source.is_point and source.unbounded is None for source in sources):
            return Interval.point(reference)
        if combining_kind(stage) == "sum":
            width, centre = self._add_up(stage).width, reference.astype(np.float64)
            is_bounded = fits(centre - width, centre + width, stage.dtype)
            radius = np.where(is_bounded, width, 0).astype(reference.dtype)
            low, high = np.asarray(reference - radius), np.asarray(reference + radius)
            return Interval(low, high, np.asarray(~is_bounded & (width != 0)))
        unbounded = np.zeros(stage.shape, bool)
        for gather, terms in self._terms(stage):
            gather(np.logical_or, unbounded, any_of(terms.unbounded, terms.uncertain))
        return Interval(reference, reference, unbounded)

    def _product(self, stage: Tensor, reference: Array) -> Interval:
        growth, shrinkage, uncertainty = (np.zeros(stage.shape) for _ in range(3))
        for gather, terms in self._terms(stage):
            size, width = _size(terms), _width(terms)
            gather(np.add, growth, np.maximum(np.log(size), 0))
            gather(np.add, shrinkage, np.maximum(-np.log(size), 0))
            gather(np.add, uncertainty, width / np.maximum(size - width, 0))
        limits = stage.dtype.finfo
        relative = np.expm1(uncertainty + self._count(stage) * float(limits.eps))
        # In some order, the partial product might overflow or underflow.
        unbounded = ~(np.maximum(growth, shrinkage) < -math.log(limits.smallest_normal))
        return _around(reference, np.abs(reference.astype(np.float64)) * relative, unbounded)

    def _sum(self, stage: Tensor, reference: Array) -> Interval:
        """The standard bound on n additions: about n unit roundoffs times the largest partial sum."""
        sums, count = self._add_up(stage), self._count(stage)
        limits = stage.dtype.finfo
        unit = float(limits.eps) / 2
        # No partial sum, in any order, exceeds the sum of the positive terms or that of the negative ones.
        partial = (sums.size + sums.width + np.abs(reference.astype(np.float64)) * (1 + unit)) / 2
        if self._has_random_signs(stage):
            partial = np.minimum(partial, _DEVIATIONS * np.sqrt(sums.size * sums.largest) + sums.largest)
        # Each addition is off by at most a unit roundoff of the partial sum, and never by more than what it
        # adds.
        rounding = np.minimum(np.expm1(np.minimum(count * unit, 50)) * partial, 2 * sums.size)
        rounding += 2 * unit * sums.size
        rounding = self._narrowed(stage, reference, rounding) + count * smallest(stage.dtype)
        if sums.quantum >= smallest(stage.dtype):
            # All terms are multiples of the quantum, so while partial sums stay small enough none is rounded.
            load = partial / (sums.quantum / unit)
            rounding = np.where(load < 1, 0.0, rounding)
            if sums.largest <= _SMALL_TERM * sums.quantum:
                self.overflow = max(self.overflow, float(np.max(load)))
        if follower := find_follower(stage):
            rounding = rounding + self._in_one_pass(follower, sums.size) * unit
            if follower.kind == "softmax" and (half := widened_half(follower.payload)) is not None:
                rounding = rounding + self._in_half_floats(follower, half.dtype, sums.size)
        return _around(reference, sums.width + rounding, ~(partial + rounding < float(limits.max)))

    def _in_one_pass(self, follower: Follower, size: Array) -> Array:
        """The further roundoffs of a sum that is computed together with the reduction that it follows."""
        stage, count = follower.stage, self._count(follower.stage)
        if follower.kind == "softmax":
            # The sum is rescaled whenever the maximum rises, which for random terms is about log(n) times.
            return np.asarray(8 * (2 * np.log2(count) + 4) * size)
        # Deviations are taken from a running mean, which is rounded even where the whole mean is not.
        squares = self._add_up(
            replace(stage, body=follower.term * follower.term, reduction=Reduction("sum", stage.reduce_axes))
        ).size
        return np.asarray(8 * np.sqrt(count * size * squares))

    def _in_half_floats(self, follower: Follower, half: DType, size: Array) -> Array:
        """The error from rounding each exponential to its factor's dtype, as the tensor cores need."""
        stage = follower.stage
        factors = self._add_up(
            replace(stage, body=follower.payload, reduction=Reduction("sum", stage.reduce_axes))
        )
        # An exponential may be subnormal there. It is then off by a share of the largest, which is 1.
        return np.asarray(float(half.finfo.eps) / 2 * size + smallest(half) / 2 * factors.size)

    def _count(self, stage: Tensor) -> Array | int:
        """How many terms reach each element, with one more for an init."""
        if not stage.is_ordered:
            return math.prod(axis.extent for axis in stage.reduce_axes) + 1
        count = np.ones(stage.shape)
        for gather, _ in self._terms(stage):
            gather(np.add, count, np.ones(()))
        return count

    def _narrowed(self, stage: Tensor, reference: Array, rounding: Array) -> Array:
        """The error to allow for a sum's additions, given their worst case."""
        return rounding

    def _add_up(self, stage: Tensor, power: int = 1) -> "_Sums":
        """The terms' magnitudes are raised to `power` first."""
        sums = _Sums(np.zeros(stage.shape), np.zeros(stage.shape))
        term = stage.body
        is_product = isinstance(term, Operation) and term.name == "multiply"
        if is_product:
            self._add_up_products(stage, sums, power)
        for gather, terms in self._init(stage) if is_product else self._terms(stage):
            size = _size(terms, power)
            gather(np.add, sums.size, size)
            if not terms.is_point or terms.unbounded is not None:
                gather(np.add, sums.width, _width(terms))
            sums.note(float(size.max()), _quantum(terms))
        return sums

    def _add_up_products(self, stage: Tensor, sums: "_Sums", power: int) -> None:
        """Sum the magnitudes by matrix multiplication, because visiting each term would take minutes."""
        assert stage.body is not None
        factors, reduced = stage.body.operands, stage.reduce_axes
        arrays = [stage.axes, *(variables(factor) | set(reduced) for factor in factors)]
        for block in blocks(stage.axes + reduced, arrays, LONGEST_SUM):
            left, right = (self._bound(stage, factor, block) for factor in factors)
            left_size, right_size = _size(left, power), _size(right, power)
            lengths, region = tuple(len(block[axis]) for axis in reduced), _region(stage, block)
            sums.size[region] += contract(left_size, right_size, lengths)
            for factor, other_size in ((left, right_size), (right, left_size)):
                if not factor.is_point or factor.unbounded is not None:
                    sums.width[region] += contract(_width(factor), other_size, lengths)
            sums.note(float(left_size.max() * right_size.max()), _quantum(left) * _quantum(right))

    def _has_random_signs(self, stage: Tensor) -> bool:
        """Whether the terms' signs are independent: each has its own random input element as a factor."""
        assert stage.body is not None
        reduced = set(stage.reduce_axes)
        for factor in _factors(stage.body):
            if isinstance(factor, Load) and factor.tensor in self._random_signs:
                readers = [load for load in loads(stage.body) if factor.tensor in self._origins[load.tensor]]
                moving = [form for form in factor.forms if form is not None and form.variables & reduced]
                # With one reduced axis in each dimension, and undivided, no two terms read the same element.
                own = [
                    form.variables & reduced for form in moving if form.variables & reduced <= set(form.terms)
                ]
                is_separate = all(len(axes) == 1 for axes in own) and set().union(*own) == reduced
                uses = sum(operand is factor for node in nodes(stage.body) for operand in node.operands)
                if len(readers) == 1 and uses <= 1 and is_separate:
                    return True
        return False


class WatchedBounds(Bounds):
    """Bounds that also note the elements of the latest stage in which rounding decides a discontinuity."""

    jumps: Array

    def add(self, stage: Tensor, reference: Array) -> None:
        self.jumps = np.zeros(stage.shape, bool)
        super().add(stage, reference)

    def _bound(self, stage: Tensor, expression: Expression, block: Block) -> Interval:
        def note(points: Array) -> None:
            self.jumps[_region(stage, block)] |= points.any(tuple(range(len(stage.axes), points.ndim)))

        return bound_block(expression, block, self.intervals, note)


class LocalErrors(Bounds):
    """The error that each stage adds by itself, if all that it reads is exact."""

    def of(self, stage: Tensor, reference: Array) -> Array:
        self.add(stage, reference)
        interval, self.intervals[stage] = self.intervals[stage], Interval.point(reference)
        return interval.radius(reference)

    def _narrowed(self, stage: Tensor, reference: Array, rounding: Array) -> Array:
        """In 16 bits the worst case is as large as the sum. With random signs, roundings mostly cancel."""
        if stage.dtype.bytes > 2 or not self._has_random_signs(stage):
            return rounding
        partial = np.sqrt(self._add_up(stage, power=2).size) + np.abs(reference.astype(np.float64))
        unit = float(stage.dtype.finfo.eps) / 2
        return np.asarray(
            np.minimum(rounding, _LIKELY_ROUNDOFFS * np.sqrt(self._count(stage)) * unit * partial)
        )


@dataclass
class _Sums:
    # For each element, the sum of its terms' magnitudes and of the widths of their intervals.
    size: Array
    width: Array
    # Over all terms: the largest magnitude, and their quantum, as `_quantum` defines it.
    largest: float = 0.0
    quantum: float = math.inf

    def note(self, largest: float, quantum: float) -> None:
        self.largest = max(self.largest, largest if largest == largest else math.inf)
        self.quantum = min(self.quantum, quantum if quantum == quantum else 0.0)


def _region(stage: Tensor, block: Block) -> tuple[slice, ...]:
    return tuple(slice(block[axis].start, block[axis].stop) for axis in stage.axes)


def _gather(stage: Tensor, block: Block, combine: np.ufunc, total: Array, terms: Array | None) -> None:
    """Reduce a block's terms into their part of `total`."""
    if terms is not None:
        every = np.broadcast_to(terms, [len(span) for span in block.values()])
        region = _region(stage, block)
        total[region] = combine(
            total[region], combine.reduce(every, tuple(range(len(stage.axes), every.ndim)))
        )


def _size(interval: Interval, power: int = 1) -> Array:
    size = np.abs(interval.low, dtype=np.float64)
    if not interval.is_point:
        size = np.maximum(size, np.abs(interval.high, dtype=np.float64))
    return size if power == 1 else size**power


def _width(interval: Interval) -> Array:
    width = interval.high.astype(np.float64) - interval.low.astype(np.float64)
    return width if interval.unbounded is None else np.where(interval.unbounded, np.inf, width)


def _quantum(interval: Interval) -> float:
    """The largest power of two that divides every value, or 0 unless all have few significant bits."""
    if not interval.is_point or not DType(interval.low.dtype.name).is_float:
        return 0.0
    for values in (interval.low.flat[:64].astype(np.float64), interval.low.astype(np.float64)):
        largest = float(np.abs(values).max())
        if not 1e-200 < largest < math.inf and largest:
            return 0.0
        # Values that fill their mantissa are not worth it: their sums are rounded anyway.
        scale = 2.0 ** (min(20, DType(interval.low.dtype.name).finfo.nmant + 1) - math.frexp(largest)[1])
        whole = (scaled := values * scale).astype(np.int32)
        if not np.array_equal(whole, scaled):
            return 0.0
    bits = int(np.bitwise_or.reduce(whole, axis=None))
    return (bits & -bits) / scale if bits else math.inf


def _around(reference: Array, radius: Array, unbounded: Array) -> Interval:
    centre = reference.astype(np.float64)
    low, high = (np.asarray(end).astype(reference.dtype) for end in (centre - radius, centre + radius))
    return Interval(low, high, np.asarray(unbounded | ~(np.isfinite(low) & np.isfinite(high))))


def _factors(term: Expression) -> Iterator[Expression]:
    pending, seen = [term], set()
    while pending:
        if id(node := pending.pop()) in seen:
            continue
        seen.add(id(node))
        keeps_sign = isinstance(node, Operation) and node.name in ("multiply", "negative", "cast")
        if keeps_sign and node.dtype.is_float:
            pending += node.operands
        else:
            yield node


def _finds_position(stage: Tensor) -> bool:
    """Whether this is the second half of an argmin or argmax: the first index of the extreme value."""
    body, lengths = stage.body, [axis.extent for axis in stage.reduce_axes]
    if not (isinstance(body, Operation) and body.name == "select" and stage.dtype.is_signed):
        return False
    nowhere = body.operands[2]
    bests = (
        side.tensor
        for node in nodes(body.operands[0])
        if isinstance(node, Operation) and node.name == "equal"
        for side in node.operands
        if isinstance(side, Load) and side.tensor.reduction and side.tensor.reduction.kind in ("min", "max")
    )
    return (
        stage.reduction is not None
        and stage.reduction.kind == "min"
        and isinstance(nowhere, Constant)
        and nowhere.value == stage.dtype.limits[1]
        and any([axis.extent for axis in best.reduce_axes] == lengths for best in bests)
    )
