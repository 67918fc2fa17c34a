"""Which definitions of a kernel are worth trying on a target, by a count of their work."""

import math

from ...runtime.targets.target import Target
from ..analysis.vectors import vector_lanes
from ..graph.partition import Partition
from ..language.workload import Workload
from .transforms import TAPS
from .winograd import Convolution, find_convolution, with_winograd

_TILE_SIZES = (2, 4)
# The bytes of weights that one core gets from main memory in a cycle.
_BYTES_A_CYCLE = 6
# The cycles of the two transforms, for each vector of a tile's points.
_TRANSFORM_CYCLES = 5
# Arithmetic overlaps with the wait for weights, except for this share of whichever is shorter.
_EXPOSED = 0.3
# A variant is worth measuring if it is estimated within this factor of the best.
_SHORTLIST = 1.3


def shortlists(partition: Partition, target: Target) -> dict[Workload, list[Workload]]:
    """For each kernel, the definitions that it may have."""
    return {
        each: [each] if partition.is_strict else variants_of(each, target) for each in partition.workloads
    }


def variants_of(workload: Workload, target: Target) -> list[Workload]:
    """The most promising first. The workload itself is among them, unless it is clearly beaten."""
    if (convolution := find_convolution(workload)) is None:
        return [workload]
    lanes = vector_lanes(target, convolution.stage.dtype)
    cycles = {size: _cycles(convolution, size, lanes) for size in (1, *_TILE_SIZES)}
    sizes = [
        size
        for size in sorted(cycles, key=cycles.__getitem__)
        if cycles[size] <= _SHORTLIST * min(cycles.values())
    ]
    return [workload if size == 1 else with_winograd(workload, convolution, size) for size in sizes]


def _cycles(convolution: Convolution, size: int, lanes: int) -> float:
    """A tile of size 1 stands for the direct convolution."""
    channels, filters = convolution.channel.extent, convolution.filters
    points = math.prod(convolution.tiles(size)) * (size + TAPS - 1) ** 2
    vectors_in, vectors_out = -(-channels // lanes), -(-filters // lanes)
    products = points * channels * vectors_out / 2
    waiting = (size + TAPS - 1) ** 2 * channels * filters * convolution.stage.dtype.bytes / _BYTES_A_CYCLE
    transforms = 0 if size == 1 else points * (vectors_in + vectors_out) * _TRANSFORM_CYCLES
    return max(products, waiting) + _EXPOSED * min(products, waiting) + transforms
