"""The cases that every candidate for a workload must pass."""

import logging
import math
from collections.abc import Mapping, Sequence

import numpy as np

from ...compiler.language.tensor import Tensor
from ...compiler.language.workload import Workload
from ...compiler.reference import evaluate_stage
from ...rpc.case import Case, tolerances_of
from ...rpc.transport.limits import BLOB_BYTES
from ...runtime.errors import ArgumentError, suggest
from ...runtime.memory import HOST_MEMORY_BYTES
from ...runtime.module.arguments import Array, check_input
from ...runtime.module.manifest import Kernel, Parameter
from .inputs import VALUE_RANGES, InputGenerator, ValueRange, input_quality
from .intervals import Interval, smallest
from .stages import Bounds

Arrays = Mapping[Tensor, Array]

# Inputs of this `input_quality` are taken without trying further ranges.
_GOOD_QUALITY = 0.9
_SPARSITY_ATTEMPTS = 8
# Two cases, their bounds, and float64 copies while those are computed.
_BYTES_FOR_AN_ELEMENT = 48


def check_fits(workload: Workload) -> None:
    """Refuse at once a workload whose cases could not be computed here, or sent to a device."""
    sizes = {tensor: math.prod(tensor.shape) for tensor in workload.tensors}
    for tensor in workload.inputs + workload.outputs:
        # An output travels with a float64 tolerance for each element.
        if sizes[tensor] * (8 if tensor.body is not None else tensor.dtype.bytes) > BLOB_BYTES:
            raise ArgumentError(
                f"{tensor} is too large to tune: the limit is {BLOB_BYTES >> 30} GiB for an input, and "
                f"{BLOB_BYTES // 8:,} elements for an output."
            )
    needed = _BYTES_FOR_AN_ELEMENT * sum(sizes.values())
    if needed > HOST_MEMORY_BYTES:
        raise ArgumentError(
            f"checking {workload.name} would take about {needed / 1e9:.0f} GB of memory, and this machine "
            f"has {HOST_MEMORY_BYTES / 1e9:.0f}. Tune it at a smaller size."
        )


def make_cases(workload: Workload, given: Arrays | None = None) -> tuple[Case, ...]:
    """A realistic case, which is the one to time on, and for a workload with float sums an exact one.

    A schedule may add up a sum in any order, so on realistic inputs the tolerance of a long sum is wide
    enough to hide a missing term. On the exact case's inputs no order rounds at all, so a missing term shows.
    """
    given, inputs = given or {}, InputGenerator(workload)
    value_range, values = _best_realistic_inputs(workload, inputs, given)
    cases = [
        _case(workload, values, _bounds(workload, values, inputs.random_signs(value_range) - given.keys()))
    ]
    if any(
        stage.reduction and stage.reduction.kind == "sum" and stage.dtype.is_float
        for stage in workload.tensors
    ):
        cases.append(_exact_case(workload, inputs, value_range))
    for position, output in enumerate(workload.outputs):
        if min(np.mean(np.isinf(tolerances_of(case)[position].absolute)) for case in cases) > 0.5:
            logging.getLogger("kernelfarm").warning(
                "most of %s's output %s cannot be checked: on these inputs, rounding alone could make it "
                "anything. Pass inputs on which it is well conditioned.",
                workload.name,
                output.name,
            )
    return tuple(cases)


def given_inputs(workload: Workload, given: Sequence[object] | Mapping[str, object] | None) -> Arrays:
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
            parameter = Parameter(name, tensors[name].shape, tensors[name].dtype)
            arrays[tensors[name]] = check_input(Kernel(workload.name, "", (), ()), parameter, value).copy()
    return arrays


def _best_realistic_inputs(
    workload: Workload, inputs: InputGenerator, given: Arrays
) -> tuple[ValueRange, Arrays]:
    best: tuple[float, ValueRange, Arrays] | None = None
    for value_range in VALUE_RANGES:
        values = _evaluate(workload, {**inputs.realistic(value_range), **given})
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
    return _case(workload, values, bounds)


def _evaluate(workload: Workload, inputs: Arrays) -> Arrays:
    values = dict(inputs)
    for stage in workload.tensors[len(workload.inputs) :]:
        values[stage] = evaluate_stage(stage, values)
    return values


def _bounds(workload: Workload, values: Arrays, random_signs: set[Tensor]) -> Bounds:
    bounds = Bounds({tensor: values[tensor] for tensor in workload.inputs}, random_signs)
    for stage in workload.tensors[len(workload.inputs) :]:
        bounds.add(stage, values[stage])
    return bounds


def _case(workload: Workload, values: Arrays, bounds: Bounds) -> Case:
    return Case(
        tuple(values[tensor] for tensor in workload.inputs),
        tuple(values[tensor] for tensor in workload.outputs),
        tuple(_tolerance(tensor, values[tensor], bounds.intervals[tensor]) for tensor in workload.outputs),
        tuple(tensor.name for tensor in workload.outputs),
    )


def _tolerance(output: Tensor, expected: Array, interval: Interval) -> Array | float:
    """For each element, the distance from the reference to the further end of its interval."""
    least = smallest(output.dtype) if output.dtype.is_float else 0.0
    if interval.is_point and interval.unbounded is None:
        return least
    low, centre, high = (array.astype(np.float64) for array in (interval.low, expected, interval.high))
    with np.errstate(invalid="ignore", over="ignore"):
        # The device's own subtraction rounds, hence the margin. Where the output is known to be infinite or
        # NaN the differences are NaN, which fmax ignores.
        tolerance = np.fmax(np.fmax(high - centre, centre - low) * (1 + 2.0**-20), least)
    return np.asarray(
        tolerance if interval.unbounded is None else np.where(interval.unbounded, np.inf, tolerance)
    )
