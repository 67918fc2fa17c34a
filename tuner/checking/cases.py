"""The cases that every candidate for a workload must pass."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from ...compiler.graph.graph import Graph
from ...compiler.language.sizes import capacity, is_sized
from ...compiler.language.tensor import Tensor
from ...compiler.language.workload import Workload
from ...compiler.reference import evaluate_stage
from ...rpc.case import Case
from ...runtime.errors import ArgumentError, suggest
from ...runtime.module.arguments import Array, check_input
from ...runtime.module.manifest import Kernel, Parameter
from .coverage import is_loose, unchecked_elements
from .inputs import VALUE_RANGES, InputGenerator, ValueRange, input_quality
from .intervals import Interval, smallest
from .ordered import combining_kind
from .perturbation import narrowed_intervals
from .sizes import has_room_for_samples, refusing_without_memory, work_of
from .spread import Sizes, capacities, distinct, resized, small_sizes
from .stages import Bounds

Arrays = Mapping[Tensor, Array]

# Inputs of this `input_quality` are taken without trying further ranges.
_GOOD_QUALITY = 0.9
_SPARSITY_ATTEMPTS = 8
#: Every trial is checked at the capacities if that is at most so many times the usual work, or this little.
MOST_TIMES_USUAL, _LITTLE_WORK = 8, 1e7
# A workload with more float sums or stages than these is deep. Attention has three sums.
_KERNEL_SUMS, _KERNEL_STAGES = 3, 12
# Tolerances of these fractions of the values are too wide. In a deep workload, an error in an early stage is
# diluted by the time that it reaches an output.
_LOOSE, _LOOSE_WHEN_DEEP = 0.04, 0.005


def make_cases(workload: Workload, given: Arrays | None = None) -> tuple[Case, ...]:
    """A realistic case, which is the one to time on, and for a workload with float sums an exact one.

    A schedule may add up a sum in any order, so on realistic inputs the tolerance of a long sum is wide
    enough to hide a missing term. On the exact case's inputs no order rounds at all, so a missing term shows.

    Those two have the usual run-time sizes. Others have small sizes, and the capacities if that is cheap.
    """
    given = dict(given or {})
    with refusing_without_memory(workload):
        cases = cases_at(workload, workload.usual_sizes, given)
        for position, output in enumerate(workload.outputs):
            if 2 * len(unchecked_elements(cases, position)) > math.prod(output.shape):
                logging.getLogger("kernelfarm").warning(
                    "most of %s's output %s cannot be checked: on these inputs, rounding alone could make it "
                    "anything. Pass inputs on which it is well conditioned.",
                    workload.name,
                    output.name,
                )
        # The weights are often far larger than all else, so the other sizes share them.
        given |= {
            each: array for each, array in zip(workload.inputs, cases[0].inputs, strict=True) if each.constant
        }
        for sizes in _sizes_of_every_trial(workload):
            cases += cases_at(workload, sizes, given)
    return tuple(cases)


def _sizes_of_every_trial(workload: Workload) -> list[Sizes]:
    if not workload.sizes:
        return []
    full = capacities(workload.sizes, workload.allows)
    is_cheap = work_of(workload.at(full)) <= max(MOST_TIMES_USUAL * work_of(workload), _LITTLE_WORK)
    return distinct(workload.sizes, small_sizes(workload.sizes, workload.allows) + [full] * is_cheap)


def cases_at(workload: Workload, sizes: Sizes, given: Arrays) -> list[Case]:
    """The cases for one value of each run-time size. The given arrays are cut or repeated to fit."""
    if not workload.sizes:
        return _make_cases(workload, given)
    fixed = workload.at(sizes)
    own = {
        new: resized(given[old], new.shape)
        for old, new in zip(workload.inputs, fixed.inputs, strict=True)
        if old in given and given[old].size
    }
    if any(0 in tensor.shape for tensor in fixed.tensors):
        values = _evaluate(fixed, InputGenerator(fixed).realistic(VALUE_RANGES[0]) | own)
        cases = [_case(fixed, values, _bounds(fixed, values, set()).intervals)]
    else:
        # A sum of fixed length has had its exact case at the usual sizes.
        has_sized_sums = any(
            is_sized(axis.extent) for stage in workload.tensors for axis in stage.reduce_axes
        )
        cases = _make_cases(fixed, own, with_exact=has_sized_sums or sizes == workload.usual_sizes)
    return [replace(case, sizes={name: sizes[name] for name in workload.usual_sizes}) for case in cases]


def _make_cases(workload: Workload, given: Arrays, *, with_exact: bool = True) -> list[Case]:
    inputs = InputGenerator(workload)
    value_range, values = _best_realistic_inputs(workload, inputs, given)
    random_signs = inputs.random_signs(value_range) - given.keys()
    realistic = [values]
    if extremes := {tensor: array for tensor, array in inputs.extremes().items() if tensor not in given}:
        drawn = {tensor: values[tensor] for tensor in workload.inputs}
        realistic.append(_evaluate(workload, drawn | extremes))
    cases = [_case(workload, each, _bounds(workload, each, random_signs).intervals) for each in realistic]
    if with_exact and _float_sums(workload):
        cases.append(_exact_case(workload, inputs, value_range))

    def narrowed_case(values: Arrays) -> Case:
        return _case(workload, values, narrowed_intervals(workload, values, random_signs))

    if _needs_estimate(workload, cases) and has_room_for_samples(workload):
        cases[: len(realistic)] = map(narrowed_case, realistic)
        if is_loose(cases[:1], _LOOSE) and inputs.later_weights - given.keys():
            # Large weights can make a network chaotic, so that it really amplifies each rounding.
            calm = _evaluate_balanced(workload, inputs, value_range, given, value_range.high / 4)
            cases.append(narrowed_case(calm))
    return cases


def _float_sums(workload: Workload) -> int:
    return sum(combining_kind(stage) == "sum" and stage.dtype.is_float for stage in workload.tensors)


def _needs_estimate(workload: Workload, cases: Sequence[Case]) -> bool:
    """The estimate costs several times what the intervals do, so a single kernel gets it only if it must."""
    stages = len(workload.tensors) - len(workload.inputs)
    if _float_sums(workload) <= _KERNEL_SUMS and stages <= _KERNEL_STAGES:
        return is_loose(cases, _LOOSE)
    # Exact inputs must be very sparse to stay exact through many sums, so they cannot stand in here.
    return is_loose(cases[:1], _LOOSE_WHEN_DEEP)


def given_inputs(workload: Workload | Graph, given: Sequence[object] | Mapping[str, object] | None) -> Arrays:
    """A user's arrays, checked and copied. None stands for a random one."""
    tensors = {tensor.name: tensor for tensor in workload.inputs}
    if isinstance(given, list | tuple):
        if len(given) != len(tensors):
            raise ArgumentError(
                f"{workload.name} has {len(tensors)} inputs ({', '.join(tensors)}), not {len(given)}."
            )
        given = dict(zip(tensors, given, strict=True))
    if not isinstance(given, Mapping | None):
        raise ArgumentError(f"inputs must be a list of arrays or a dict of them, not {type(given).__name__}.")
    arrays = {}
    for name, value in (given or {}).items():
        if name not in tensors:
            raise ArgumentError(f"{workload.name} has no input {name!r}. {suggest(str(name), tensors)}")
        if value is not None:
            parameter = Parameter(
                name, _shape_like(tensors[name], np.shape(cast(Any, value))), tensors[name].dtype
            )
            arrays[tensors[name]] = check_input(Kernel(workload.name, "", (), ()), parameter, value).copy()
    return arrays


def _shape_like(tensor: Tensor, given: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that an array must have. A run-time extent is as given, if that is within its capacity."""
    if len(given) != len(tensor.shape):
        return tensor.capacity
    return tuple(
        min(own, capacity(extent)) if is_sized(extent) else extent
        for extent, own in zip(tensor.shape, given, strict=True)
    )


def _best_realistic_inputs(
    workload: Workload, inputs: InputGenerator, given: Arrays
) -> tuple[ValueRange, Arrays]:
    best: tuple[float, ValueRange, Arrays] | None = None
    for value_range in VALUE_RANGES:
        values = _evaluate_balanced(workload, inputs, value_range, given, value_range.high)
        score = input_quality(workload, values)
        # A later range is less typical of real data, so it must be clearly better.
        if best is None or score > 1.2 * best[0]:
            best = score, value_range, values
        if score >= _GOOD_QUALITY or len(given) == len(workload.inputs):
            break
    assert best
    return best[1:]


def _exact_case(workload: Workload, inputs: InputGenerator, value_range: ValueRange) -> Case:
    """Inputs have no zeros, unless a sum outgrows its dtype's exact integers: then they are made sparser."""
    density = 1.0
    for _ in range(_SPARSITY_ATTEMPTS):
        values = _evaluate(workload, inputs.exact(value_range, density))
        bounds = _bounds(workload, values, inputs.random_signs(value_range))
        if not 1 <= bounds.overflow < math.inf:
            break
        density *= 0.85 / math.sqrt(bounds.overflow)
    return _case(workload, values, bounds.intervals)


def _evaluate(workload: Workload, inputs: Arrays) -> Arrays:
    values = dict(inputs)
    for stage in workload.tensors[len(workload.inputs) :]:
        values[stage] = evaluate_stage(stage, values)
    return values


def _evaluate_balanced(
    workload: Workload, inputs: InputGenerator, value_range: ValueRange, given: Arrays, size: float
) -> Arrays:
    """Evaluate the workload, rescaling the random weights of each later layer to give results of `size`."""
    values = {**inputs.realistic(value_range), **given}
    for stage in workload.tensors[len(workload.inputs) :]:
        values[stage] = evaluate_stage(stage, values)
        weights = inputs.rebalanced(stage, values, size)
        if weights.keys() - given.keys():
            values |= weights
            values[stage] = evaluate_stage(stage, values)
    return values


def _bounds(workload: Workload, values: Arrays, random_signs: set[Tensor]) -> Bounds:
    bounds = Bounds({tensor: values[tensor] for tensor in workload.inputs}, random_signs)
    for stage in workload.tensors[len(workload.inputs) :]:
        bounds.add(stage, values[stage])
    return bounds


def _case(workload: Workload, values: Arrays, intervals: Mapping[Tensor, Interval]) -> Case:
    return Case(
        tuple(values[tensor] for tensor in workload.inputs),
        tuple(values[tensor] for tensor in workload.outputs),
        tuple(_tolerance(tensor, values[tensor], intervals[tensor]) for tensor in workload.outputs),
        tuple(tensor.name for tensor in workload.outputs),
    )


def _tolerance(output: Tensor, expected: Array, interval: Interval) -> Array | float:
    """For each element, the distance from the reference to the further end of its interval."""
    least = smallest(output.dtype) if output.dtype.is_float else 0.0
    if interval.is_point and interval.unbounded is None:
        return least
    # The device's own subtraction rounds, hence the margin.
    with np.errstate(over="ignore"):
        tolerance = np.maximum(interval.radius(expected) * (1 + 2.0**-20), least)
    return np.asarray(
        tolerance if interval.unbounded is None else np.where(interval.unbounded, np.inf, tolerance)
    )
