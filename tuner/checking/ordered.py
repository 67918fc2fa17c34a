"""Bounds on scans, scatters and sorts. The first two combine terms as reductions do, with their bounds."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ...compiler.language.expression import Expression
from ...compiler.language.linear import Variable
from ...compiler.language.ordered.nodes import Scan, Scatter, Sort
from ...compiler.language.tensor import Tensor
from ...compiler.reference import ordered
from ...compiler.reference.arithmetic import Array
from .intervals import Interval, any_of, bound_block

#: Combines some terms, unless they are None, into those elements of a stage's totals that they reach.
Gather = Callable[[np.ufunc, Array, Array | None], None]
_Intervals = Mapping[Tensor, Interval]


def combining_kind(stage: Tensor) -> str | None:
    """The kind of a stage's reduction or scan."""
    reduction = stage.body.reduction if isinstance(stage.body, Scan) else stage.reduction
    return reduction.kind if reduction else None


def terms(stage: Tensor, intervals: _Intervals) -> Iterator[tuple[Gather, Interval]]:
    """The terms of a scan, or of a scatter that combines."""
    if isinstance(stage.body, Scan):
        own = _everywhere(stage.body.value, stage.axes, intervals)
        yield _gather(functools.partial(ordered.accumulate, stage), stage.shape), own
        return
    assert stage.reduction
    yield _gather(_in_place, stage.shape), _everywhere(stage.expressions[1], stage.axes, intervals)
    updates = _Updates(stage, intervals)
    term, shape = updates.term, updates.term.low.shape
    yield _gather(functools.partial(ordered.scatter, updates.certain), shape), term
    # An update that rounding may send to either of two neighbours counts, for each, as perhaps absent.
    identity = np.array(stage.reduction.identity(stage.dtype).value, stage.dtype.numpy)
    perhaps = Interval(np.minimum(term.low, identity), np.maximum(term.high, identity), term.unbounded)
    for place in updates.doubtful:
        yield _gather(functools.partial(ordered.scatter, place), shape), perhaps
    if updates.is_lost:
        anything = np.full(stage.shape, identity)
        yield _gather(_in_place, stage.shape), Interval(anything, anything, np.ones(stage.shape, bool))


def assignment_interval(stage: Tensor, intervals: _Intervals) -> Interval:
    """The interval of a scatter that assigns."""
    updates, init = _Updates(stage, intervals), _everywhere(stage.expressions[1], stage.axes, intervals)
    low, high, unbounded = (np.array(each, order="C") for each in _parts(init))
    for total, term in zip((low, high, unbounded), _parts(updates.term), strict=True):
        ordered.scatter(updates.certain, None, total, term)
    for place in updates.doubtful:
        ordered.scatter(place, None, unbounded, np.ones(place[0].shape, bool))
    return Interval(low, high, np.asarray(unbounded | updates.is_lost))


def sort_interval(stage: Tensor, reference: Array, intervals: _Intervals) -> Interval:
    """A rank is settled if rounding cannot swap its term with any other. Otherwise it may be anything."""
    assert isinstance(stage.body, Sort)
    term = _everywhere(stage.body.value, stage.term_axes, intervals)
    if term.is_point and term.unbounded is None:
        return Interval.point(reference)
    order = ordered.sort_order(stage.body, term.low)
    low, high, unbounded = (np.take_along_axis(each, order, -1) for each in _parts(term))
    is_exact = ~(low < high)
    low, high = (np.nan_to_num(end.astype(np.float64), nan=np.inf) for end in (low, high))
    low, high = (-high, -low) if stage.body.is_descending else (low, high)
    unsettled = _meets_earlier(low, high, is_exact)
    unsettled |= _meets_earlier(-high[..., ::-1], -low[..., ::-1], is_exact[..., ::-1])[..., ::-1]
    return Interval(
        reference, reference, ordered.by_rank(stage, unsettled | unbounded.any(-1, keepdims=True))
    )


def _meets_earlier(low: Array, high: Array, is_exact: Array) -> Array:
    """Where an interval reaches an earlier one in its row. Two exact terms keep their order even if equal."""

    def reaches(ends: Array) -> Array:
        met = np.zeros(low.shape, bool)
        met[..., 1:] = np.fmax.accumulate(ends, -1)[..., :-1] >= low[..., 1:]
        return met

    return np.where(is_exact, reaches(np.where(is_exact, np.nan, high)), reaches(high))


class _Updates:
    """A scatter's terms, and where they go. A place of -1 leaves an update out."""

    def __init__(self, stage: Tensor, intervals: _Intervals) -> None:
        assert isinstance(stage.body, Scatter)
        self.term, *place = (_everywhere(each, stage.term_axes, intervals) for each in stage.body.operands)
        low, high = (
            [end.astype(np.int64) for end in ends]
            for ends in ([p.low for p in place], [p.high for p in place])
        )
        spread = sum(
            (last - first.astype(np.float64) for first, last in zip(low, high, strict=True)), np.zeros(())
        )
        #: The places of the updates that rounding cannot move, and both places of those that it can.
        self.certain = [np.where(spread == 0, each, -1) for each in low]
        self.doubtful = [
            [np.where(spread == 1, each, -1) for each in ends] for ends in (low, high) if spread.any()
        ]
        #: Whether some update could land further afield.
        self.is_lost = bool((spread > 1).any()) or any_of(*(each.unbounded for each in place)) is not None


def _everywhere(root: Expression, axes: Sequence[Variable], intervals: _Intervals) -> Interval:
    found = bound_block(root, {axis: range(axis.extent) for axis in axes}, intervals)
    low, high, unbounded = (np.broadcast_to(each, [axis.extent for axis in axes]) for each in _parts(found))
    return Interval(low, low if found.is_point else high, any_of(unbounded))


def _parts(interval: Interval) -> tuple[Array, Array, Array]:
    unbounded = np.zeros(interval.low.shape, bool) if interval.unbounded is None else interval.unbounded
    return interval.low, interval.high, unbounded


def _in_place(combine: np.ufunc, total: Array, terms: Array) -> None:
    total[...] = combine(total, terms)


def _gather(apply: Callable[[np.ufunc, Array, Array], None], shape: Sequence[int]) -> Gather:
    def gather(combine: np.ufunc, total: Array, terms: Array | None) -> None:
        if terms is not None:
            apply(combine, total, np.broadcast_to(terms, shape))

    return gather
