"""Scans, scatters, sorts and recurrences in NumPy. Terms come as an array over the stage's `term_axes`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..language.expression import substitute
from ..language.linear import Linear
from ..language.ordered.nodes import Previous, Recur, Scan, Sort
from ..language.ordered.recurrences import step_of
from ..language.tensor import Tensor
from .arithmetic import Array


def accumulate(stage: Tensor, combine: np.ufunc, total: Array, terms: Array) -> None:
    """Combine into each element of `total` the terms that the scan has met by then."""
    scan = stage.body
    assert isinstance(scan, Scan)
    direction, dimension, skipped = (
        -1 if scan.is_reversed else 1,
        scan.dimension(stage.axes),
        scan.is_exclusive,
    )
    total, terms = (np.moveaxis(each, dimension, 0)[::direction] for each in (total, terms))
    running = combine.accumulate(terms[: len(terms) - skipped], 0, total.dtype)
    total[int(skipped) :] = combine(total[int(skipped) :], running)


def scatter(place: Sequence[Array], combine: np.ufunc | None, total: Array, terms: Array) -> None:
    """Apply the updates that lie inside `total`, in row-major order. With no `combine`, assign them."""
    inside, offsets = np.ones(terms.shape, bool), np.zeros(terms.shape, np.int64)
    for position, extent in zip(place, total.shape, strict=True):
        inside &= (position >= 0) & (position < extent)
        offsets = offsets * extent + position.astype(np.int64)
    flat, offsets, terms = total.reshape(-1), offsets[inside], terms[inside]
    if combine is None:
        # NumPy does not say which of several assignments to one element wins.
        offsets, last = np.unique(offsets[::-1], return_index=True)
        flat[offsets] = terms[::-1][last]
    else:
        combine.at(flat, offsets, terms)


def sort_order(sort: Sort, terms: Array) -> Array:
    """The positions along the last axis, in the order of their terms. NumPy too puts NaN after infinity."""
    terms = terms if terms.dtype.kind in "biu" else terms.astype(np.float64)
    if not sort.is_descending:
        return np.argsort(terms, kind="stable")
    return int(terms.shape[-1]) - 1 - np.argsort(terms[..., ::-1], kind="stable")[..., ::-1]


def by_rank(stage: Tensor, rows: Array) -> Array:
    """An array of the sort's shape, from one that has all ranks along its last axis."""
    assert isinstance(stage.body, Sort)
    for dimension in stage.body.dimensions(stage.axes):
        return np.array(np.moveaxis(rows[..., : stage.shape[dimension]], -1, dimension), order="C")
    return np.array(rows[..., 0], order="C")


def sorted_positions(stage: Tensor, terms: Array) -> Array:
    assert isinstance(stage.body, Sort)
    return by_rank(stage, sort_order(stage.body, terms).astype(np.int64) + stage.body.position.constant)


def run_steps(
    recurrence: Tensor,
    sources: Mapping[Tensor, Array],
    evaluate: Callable[[Tensor, Mapping[Tensor, Array]], Array],
    disturb: Callable[[int, Array], Array] = lambda step, state: state,
) -> Array:
    """A recurrence's states. The checker may `disturb` each, to see how far an error spreads."""
    assert isinstance(recurrence.body, Recur)
    stages, values = step_of(recurrence), dict(sources)
    states = np.empty(recurrence.shape, recurrence.dtype.numpy)
    state = None
    for step in range(len(states))[:: -1 if recurrence.body.is_reversed else 1]:
        for stage in stages:
            is_carried = stage is stages[0] and state is not None
            value = state if is_carried else evaluate(_at_step(stage, step), values)
            # A step reads only its own part of these stages, so that part may stand for all the others.
            values[stage] = np.broadcast_to(np.asarray(value), stage.shape)
        states[step] = state = disturb(step, evaluate(_at_step(recurrence, step), values))
    return states


def _at_step(stage: Tensor, step: int) -> Tensor:
    body, *init = (substitute(part, {stage.axes[0]: Linear.of(step)}) for part in stage.expressions)
    reduction = stage.reduction and replace(stage.reduction, init=init[0] if init else None)
    body = body.value if isinstance(body, Previous | Recur) else body
    return replace(stage, shape=stage.shape[1:], axes=stage.axes[1:], body=body, reduction=reduction)
