"""Intervals that stay tight in a deep workload, because a statistical estimate narrows them at each stage.

Interval arithmetic assumes that all errors conspire, so each dense layer of n inputs widens it by about
sqrt(n), while real errors hardly grow. Here the workload is also evaluated a few times in float64, with each
stage's own rounding error added as noise. The spread of these samples shows how errors really propagate.

Samples would miss a rare flip of a comparison, a floor or a quantisation. So the intervals, computed from the
narrowed ones of a stage's sources, say where a flip is possible. Such an element keeps its whole interval,
which also becomes its noise.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from ...compiler.language.expression import Expression, Operation, nodes, rewrite
from ...compiler.language.lookups import Lookup
from ...compiler.language.tensor import Tensor
from ...compiler.language.workload import Workload
from ...compiler.reference import evaluate_stage
from ...compiler.reference.arithmetic import Array
from ...runtime.dtypes import DType
from .intervals import Interval, smallest
from .stages import LocalErrors, WatchedBounds

_SAMPLES = 8
# The safety factor: an element may be off by this many times the samples' root-mean-square deviation.
_SAFETY = 10.0
# Noise has a part that is each element's own, and one that moves a whole stage towards zero or away from it,
# as a biased rounding does. They differ by 1, so they never cancel to less than the error they stand for.
_INDEPENDENT, _COMMON = 1.4, 0.4
# These depend on a float's bits, so they have no counterpart in float64.
_ON_BITS = {"reinterpret", "nextafter"}


def narrowed_intervals(
    workload: Workload, values: Mapping[Tensor, Array], random_signs: Collection[Tensor]
) -> Mapping[Tensor, Interval]:
    """The interval of each tensor, given the reference `values` of all of them."""
    inputs = {tensor: values[tensor] for tensor in workload.inputs}
    bounds, local_errors = WatchedBounds(inputs, random_signs), LocalErrors(inputs, random_signs)
    samples = [dict(inputs) for _ in range(_SAMPLES)]
    random = np.random.default_rng(0)
    stages = workload.tensors[len(inputs) :]
    last_reader = {source: stage for stage in stages for source in stage.sources}
    for stage in stages:
        reference = values[stage]
        bounds.add(stage, reference)
        interval, local_error = bounds.intervals[stage], local_errors.of(stage, reference)
        with np.errstate(all="ignore"):
            if interval.is_point or not stage.dtype.is_float or stage.is_ordered or _reads_bits(stage):
                drawn = [_either_end(interval, random) for _ in samples]
            else:
                error = np.where(bounds.jumps, interval.radius(reference), local_error)
                drawn = _perturbed(stage, samples, reference, interval, error, random)
                bounds.intervals[stage] = _narrowed(interval, reference, drawn, bounds.jumps)
        for sample, array in zip(samples, drawn, strict=True):
            sample[stage] = array
            for source in stage.sources:
                if last_reader[source] is stage:
                    del sample[source]
    return bounds.intervals


def _reads_bits(stage: Tensor) -> bool:
    return any(isinstance(node, Operation) and node.name in _ON_BITS for node in nodes(*stage.expressions))


def _either_end(interval: Interval, random: np.random.Generator) -> Array:
    if interval.is_point:
        return interval.low
    return np.where(_signs(interval.low.shape, random) < 0, interval.low, interval.high)


def _signs(shape: tuple[int, ...], random: np.random.Generator) -> Array:
    return np.asarray(2 * random.integers(0, 2, shape, np.int8) - 1)


def _perturbed(
    stage: Tensor,
    samples: list[dict[Tensor, Array]],
    reference: Array,
    interval: Interval,
    error: Array,
    random: np.random.Generator,
) -> list[Array]:
    """The stage in each sample. Its noise times the safety factor is at least `error`."""
    centre, low, high = (array.astype(np.float64) for array in (reference, interval.low, interval.high))
    # Even an exact operation rounds differently once its operands differ.
    rounding = np.abs(centre) * float(stage.dtype.finfo.eps) / 8 + smallest(stage.dtype) / 4
    noise, wide, drawn = np.maximum(error / _SAFETY, rounding), _in_float64(stage), []
    for sample in samples:
        direction = _INDEPENDENT * _signs(stage.shape, random) + _COMMON * _signs((), random) * np.sign(
            centre
        )
        value = evaluate_stage(wide, sample) + noise * direction
        drawn.append(np.where(np.isfinite(value), np.clip(value, low, high), centre))
    return drawn


def _in_float64(stage: Tensor) -> Tensor:
    def widen(node: Expression) -> Expression:
        is_float = isinstance(node, Operation) and node.dtype.is_float
        if is_float and isinstance(node, Lookup):
            return Operation("cast", (node,), DType.FLOAT64)
        return replace(node, dtype=DType.FLOAT64) if is_float else node  # type: ignore[type-var]

    def widened(root: Expression) -> Expression:
        wide = rewrite(root, widen)
        return wide if wide.dtype is DType.FLOAT64 else Operation("cast", (wide,), DType.FLOAT64)

    assert stage.body is not None
    reduction = stage.reduction
    if reduction and reduction.init is not None:
        reduction = replace(reduction, init=widened(reduction.init))
    return replace(stage, dtype=DType.FLOAT64, body=widened(stage.body), reduction=reduction)


def _narrowed(interval: Interval, reference: Array, drawn: list[Array], jumps: Array) -> Interval:
    centre, radius = reference.astype(np.float64), interval.radius(reference)
    is_smooth = (radius > 0) & np.isfinite(radius) & ~jumps
    if interval.unbounded is not None:
        is_smooth &= ~interval.unbounded
    if not is_smooth.any():
        return interval
    # Variances are relative to the radius, so that those of different elements can be pooled.
    variance = np.asarray(sum(np.square((sample - centre) / radius) for sample in drawn) / len(drawn))
    variance[is_smooth] = _at_least_pooled(variance[is_smooth], radius[is_smooth])
    allowed = _SAFETY * np.sqrt(variance) * radius
    low, high = (np.asarray(end).astype(reference.dtype) for end in (centre - allowed, centre + allowed))
    return Interval(
        np.where(is_smooth, np.maximum(low, interval.low), interval.low),
        np.where(is_smooth, np.minimum(high, interval.high), interval.high),
        interval.unbounded,
    )


def _at_least_pooled(variance: Array, radius: Array) -> Array:
    """A few samples may lie close by chance, so no element counts as steadier than the mean of its like.

    Those are the elements with a similar radius. In one pool, rows that are nearly exact, and so have nothing
    to narrow, would keep the others from being narrowed. The stage's mean counts as a member of each pool.
    """
    exponents = np.frexp(radius)[1] // 2
    pools = exponents - exponents.min()
    means = (np.bincount(pools, variance) + variance.mean()) / (np.bincount(pools) + 1)
    return np.asarray(np.maximum(variance, means[pools]))
