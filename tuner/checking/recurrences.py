"""Bounds on a recurrence.

Intervals would grow by a factor with each step, while real errors mostly fade. So intervals only bound what
one step adds, given the reference's state. Running the steps again with such errors shows how they spread.
"""

from collections.abc import Callable, Mapping

import numpy as np

from ...compiler.language.ordered.nodes import Recur
from ...compiler.language.ordered.recurrences import step_of
from ...compiler.language.tensor import Tensor
from ...compiler.reference import evaluate_stage
from ...compiler.reference.arithmetic import Array
from ...compiler.reference.ordered import run_steps
from .intervals import Interval, smallest

_RANDOM_RUNS = 2
# The safety factor. It is small because each step's error is already its worst case.
_SAFETY = 4.0
# A step that can make an error this many times larger has a discontinuity, such as a floor, within reach.
_JUMP = 256.0

#: Given a recurrence, and the value and the interval of each step's carry: the interval of each new state.
OneStep = Callable[[Tensor, Array, Interval], Interval]


def recurrence_interval(
    recurrence: Tensor,
    references: Mapping[Tensor, Array],
    intervals: Mapping[Tensor, Interval],
    one_step: OneStep,
) -> Interval:
    assert isinstance(recurrence.body, Recur)
    reference, carry = references[recurrence], step_of(recurrence)[0]
    forwards = slice(None, None, -1 if recurrence.body.is_reversed else 1)

    def carried(initial: Array, states: Array) -> Array:
        return np.concatenate([initial[forwards][:1], states[forwards][:-1]])[forwards]

    def after(low: Array, high: Array) -> Interval:
        start = intervals[carry]
        ends = carried(start.low, low), carried(start.high, high)
        unbounded = None if start.unbounded is None else carried(start.unbounded, np.zeros(low.shape, bool))
        given = Interval(ends[0], ends[0] if start.is_point and low is high else ends[1], unbounded)
        return one_step(recurrence, carried(references[carry], reference), given)

    def from_first(flags: Array) -> Array:
        """All of every step from the first that has a flag."""
        steps = np.logical_or.accumulate(_by_step(flags)[forwards].any(1))[forwards]
        return np.broadcast_to(steps.reshape(-1, *[1] * (flags.ndim - 1)), reference.shape)

    local = after(reference, reference)
    lost = np.zeros(reference.shape, bool) if local.unbounded is None else local.unbounded
    if local.is_point or not recurrence.dtype.is_float:
        return Interval(reference, reference, from_first(lost | local.uncertain))
    radius = _spread(recurrence, references, local.radius(reference))
    centre = reference.astype(np.float64)
    low, high = ((centre + sign * radius).astype(reference.dtype) for sign in (-1, 1))
    largest = _by_step(np.fmax(radius, carried(np.zeros(radius.shape), radius))).max(1, keepdims=True)
    jumps = _by_step(after(low, high).radius(reference)) > _JUMP * largest
    return Interval(low, high, from_first(lost | ~np.isfinite(radius) | jumps.reshape(reference.shape)))


def _spread(recurrence: Tensor, references: Mapping[Tensor, Array], error: Array) -> Array:
    """How far each state may be off, if each step adds this much."""
    centre, random = references[recurrence].astype(np.float64), np.random.default_rng(0)
    # Even an exact operation rounds differently once its operands differ.
    noise = np.maximum(error, np.abs(centre) * float(recurrence.dtype.finfo.eps) + smallest(recurrence.dtype))
    # One run has errors that all point away from zero, as those of a biased rounding do.
    directions = [np.sign(centre), *(random.choice([-1.0, 1.0], centre.shape) for _ in range(_RANDOM_RUNS))]

    def deviation(errors: Array) -> Array:
        def disturb(step: int, state: Array) -> Array:
            return np.asarray(state + errors[step]).astype(state.dtype)

        return np.asarray(np.abs(run_steps(recurrence, references, evaluate_stage, disturb) - centre))

    growth = _by_step(np.max([deviation(each * noise) for each in directions], 0) / noise)
    # A few runs may lie close by chance, so no element counts as steadier than a typical one of its step.
    growth = np.maximum(growth, np.maximum(np.median(growth, 1, keepdims=True), 1))
    return np.asarray(_SAFETY * noise * growth.reshape(noise.shape))


def _by_step(array: Array) -> Array:
    return array.reshape(len(array), -1)
