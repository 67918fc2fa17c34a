"""Refusing a workload that is too large to check."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from ...compiler.language.workload import Workload
from ...rpc.transport.limits import BLOB_BYTES
from ...runtime.errors import ArgumentError
from ...runtime.memory import tightest_memory_limit

# Two cases and their bounds; and the float64 temporaries of the one stage that is being bounded. A control
# group kills a process that passes its limit, so these are what a float32 matrix product was seen to take.
_BYTES_FOR_AN_ELEMENT, _TEMPORARY_BYTES_FOR_AN_ELEMENT = 32, 60
# The float64 samples of a statistical estimate, for the few stages that are live at once.
_SAMPLE_BYTES_FOR_AN_ELEMENT = 256


def check_fits(workload: Workload) -> None:
    """Refuse at once a workload whose cases could not be computed here, or sent to a device."""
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
