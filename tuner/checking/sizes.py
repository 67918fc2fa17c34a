"""Refusing a workload that is too large to check."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ...compiler.language.tensor import Tensor
from ...compiler.language.workload import Workload, stage_operations
from ...rpc.transport.limits import BLOB_BYTES
from ...runtime.errors import ArgumentError
from ...runtime.memory import tightest_memory_limit
from ..spaces.extents import elements

# Two cases and their bounds; and the float64 temporaries of the one stage that is being bounded. A control
# group kills a process that passes its limit, so these are what a float32 matrix product was seen to take.
_BYTES_FOR_AN_ELEMENT, _TEMPORARY_BYTES_FOR_AN_ELEMENT = 32, 60
# The float64 samples of a statistical estimate, for the few stages that are live at once.
_SAMPLE_BYTES_FOR_AN_ELEMENT = 256
# Rough rates of the reference evaluation, in which NumPy's products are fast and all else is not.
_OPERATIONS_FOR_AN_ELEMENT, _WORK_A_SECOND = 100, 2e9
_EVALUATIONS_IN_A_CHECK = 4


def check_fits(workload: Workload) -> None:
    """Refuse at once a workload whose cases could not be computed here, or sent to a device."""
    workload = workload.at({}) if workload.sizes else workload
    for tensor in workload.inputs + workload.outputs:
        # An output travels with a float64 tolerance for each element.
        if math.prod(tensor.shape) * (8 if tensor.body is not None else tensor.dtype.bytes) > BLOB_BYTES:
            raise ArgumentError(
                f"{tensor} is too large to tune: the limit is {BLOB_BYTES >> 30} GiB for an input, and "
                f"{BLOB_BYTES // 8:,} elements for an output."
            )
    needed = _BYTES_FOR_AN_ELEMENT * sum(math.prod(tensor.shape) for tensor in workload.tensors)
    needed += _TEMPORARY_BYTES_FOR_AN_ELEMENT * _largest_float_stage(workload)
    room, limit = tightest_memory_limit()
    if needed > room:
        raise ArgumentError(
            f"checking {workload.name} would take about {needed / 2**30:.1f} GiB of memory, and {limit}. "
            "Tune it at a smaller size, or with more memory."
        )


def work_of(workload: Workload) -> float:
    """A measure of the cost of a case, in operations. Each stored element counts for many."""
    return workload.operations + _OPERATIONS_FOR_AN_ELEMENT * sum(map(elements, workload.tensors))


def can_check(workload: Workload, seconds: float) -> bool:
    """Whether the workload's cases fit in memory, and take about this long at most to compute."""
    try:
        check_fits(workload)
    except ArgumentError:
        return False
    return work_of(workload) <= seconds * _WORK_A_SECOND


def can_evaluate(stages: Sequence[Tensor], seconds: float) -> bool:
    """As `can_check`, for a model's reference. That works out no bounds, and frees tensors as it goes."""
    work = sum(stage_operations(stage) + _OPERATIONS_FOR_AN_ELEMENT * elements(stage) for stage in stages)
    needed = _TEMPORARY_BYTES_FOR_AN_ELEMENT * max(map(elements, stages), default=0)
    return work <= seconds * _EVALUATIONS_IN_A_CHECK * _WORK_A_SECOND and needed < tightest_memory_limit()[0]


def has_room_for_samples(workload: Workload) -> bool:
    return _SAMPLE_BYTES_FOR_AN_ELEMENT * _largest_float_stage(workload) < tightest_memory_limit()[0]


def _largest_float_stage(workload: Workload) -> int:
    stages = workload.tensors[len(workload.inputs) :]
    return max((math.prod(stage.shape) for stage in stages if stage.dtype.is_float), default=0)


@contextmanager
def refusing_without_memory(workload: Workload) -> Iterator[None]:
    """`check_fits` only estimates, so an allocation can still fail."""
    try:
        yield
    except MemoryError:
        raise ArgumentError(
            f"memory ran out while preparing to check {workload.name}: "
            f"{tightest_memory_limit()[1]}. Tune it at a smaller size, or with more memory."
        ) from None
