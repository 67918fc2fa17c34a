"""The cycles that stages wait for memory: each loop's footprint, and the misses that it causes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from .....compiler.language.linear import Variable
from .....compiler.language.tensor import Tensor
from .....compiler.stages.order import skipped_loops
from .....compiler.stages.stage import Loop
from .....runtime.targets.target import Target
from .nests import BufferAccess, Nest

_LINE = 64
_PAGE = 4096
# Bytes a cycle that refill the first, second and third level.
_BANDWIDTHS = (32.0, 20.0, 10.0)
# How many interleaved sequential streams the hardware prefetcher tracks.
_FOLLOWED_RUNS = 12
# For each level, the prefetcher's delay at the start of a run, in bytes of bandwidth; and the worst slowdown.
_RESTARTS, _SLOWEST = (0, 128, 1024), 5.0
# Reading along one run is this much slower than along many at once, and how many runs give the full speed.
_LONE_RUN, _ENOUGH_RUNS = 0.4, 8


@dataclass
class _Stream:
    """The footprint of one access over the loops visited so far, from the innermost outwards."""

    owner: Tensor
    access: BufferAccess
    #: The length of a contiguous run in bytes, and the `[stride, count]` of each dimension that repeats it.
    run: float
    repeats: list[list[float]]
    #: Bytes that miss each cache.
    misses: list[float]
    #: The bytes for which the prefetcher can follow a run, before it must find the next.
    followed: float = math.inf
    #: The footprint, in whole cache lines.
    bytes: float = _LINE
    #: For weights that no loop outside the register tile reuses, how many runs the tile reads side by side.
    abreast: float | None = None

    @property
    def crowding(self) -> float:
        """Conflict misses: runs a large power of two apart share few cache sets, as if they were larger."""
        if not self.repeats:
            return 1.0
        return max(1.0, math.gcd(_PAGE, *(int(stride) for stride, _ in self.repeats)) / max(self.run, _LINE))

    def extend(self, variable: Variable) -> None:
        stride = self.access.strides.get(variable, 0) * self.access.tensor.dtype.bytes
        if self.access.gathered and not stride:
            stride = self.bytes
        if not stride:
            return
        if stride <= max(self.run, _LINE):
            self.run += stride * variable.high
        elif repeat := next((each for each in self.repeats if each[0] <= stride <= each[0] * each[1]), None):
            repeat[1] += stride / repeat[0] * variable.high
        else:
            self.repeats.append([stride, variable.extent])
        runs = math.prod(count for _, count in self.repeats)
        if self.followed == math.inf and runs > _FOLLOWED_RUNS:
            self.followed = max(self.run, _LINE)
        # A run that starts anywhere in a line reaches into one more.
        alignment = math.gcd(_LINE, int(self.run), *(int(stride) for stride, _ in self.repeats))
        lines = max(_LINE, self.run + _LINE - alignment)
        self.bytes = min(lines * runs, max(self.access.size * self.access.tensor.dtype.bytes, _LINE))


def waits(nests: Sequence[Nest], target: Target) -> dict[Tensor, tuple[float, ...]]:
    """For each stage, the cycles spent refilling each level of cache in a call with warm caches."""
    capacities = (target.l1_bytes, target.l2_bytes, target.l3_bytes)
    attached: dict[object, list[Nest]] = defaultdict(list)
    for nest in nests:
        attached[nest.placement.stage.location].append(nest)

    def visit(nest: Nest) -> list[_Stream]:
        owner = nest.store.tensor
        distinct = {(each.tensor, *each.strides.items()): each for each in (*nest.loads.values(), nest.store)}
        streams = [
            _Stream(
                owner, each, each.tensor.dtype.bytes, [], [_LINE] * 3, abreast=1 if each.is_constant else None
            )
            for each in distinct.values()
        ]
        loop: Loop
        skipped = skipped_loops(nest.placement.stage)
        for loop, variable in reversed(list(nest.placement.variables.items())):
            if loop in attached:
                streams = [stream for producer in attached[loop] for stream in visit(producer)] + streams
                _share(streams, capacities)
            if variable.extent > 1 and loop not in skipped:
                _repeat(streams, variable, capacities)
                _count_abreast(streams, variable, nest.placement.stage.mark(loop).is_written_out)
        return streams

    streams = [stream for nest in attached["root"] for stream in visit(nest)]
    footprint = _footprint(streams)
    result = {nest.store.tensor: [0.0] * 3 for nest in nests}
    for stream in streams:
        for level, capacity in enumerate(capacities):
            # Weights that are used once miss in full, however their rows lie across cache lines.
            missed = (stream.bytes if stream.abreast else stream.misses[level]) * _evicted(
                footprint, capacity
            )
            slowdown = min(1 + _RESTARTS[level] / stream.followed, _SLOWEST)
            if level and stream.abreast:
                slowdown *= 1 + _LONE_RUN / min(stream.abreast, _ENOUGH_RUNS)
            result[stream.owner][level] += missed * slowdown / _BANDWIDTHS[level]
    return {tensor: tuple(levels) for tensor, levels in result.items()}


def _footprint(streams: Sequence[_Stream]) -> float:
    largest: dict[Tensor, float] = {}
    for stream in streams:
        largest[stream.access.tensor] = max(largest.get(stream.access.tensor, 0), stream.bytes)
    return sum(largest.values())


def _evicted(footprint: float, capacity: int) -> float:
    """The share of data that is gone from a cache after this many other bytes have passed through."""
    share = (footprint / capacity - 0.6) / 0.7
    return 0.0 if share < 0 else 1.0 if share > 1 else share


def _repeat(streams: Sequence[_Stream], variable: Variable, capacities: Sequence[int]) -> None:
    """Wrap the streams in a loop. Data that an iteration reuses from the last misses only if evicted."""
    footprint = _footprint(streams)
    for stream in streams:
        before = stream.bytes
        pressure = max(footprint, before * stream.crowding)
        stream.extend(variable)
        growth = min(stream.bytes / before, variable.extent)
        for level, capacity in enumerate(capacities):
            stream.misses[level] *= growth + (variable.extent - growth) * _evicted(pressure, capacity)


def _count_abreast(streams: Sequence[_Stream], variable: Variable, is_in_tile: bool) -> None:
    for stream in streams:
        if stream.abreast and is_in_tile:
            stream.abreast = math.prod(count for _, count in stream.repeats)
        elif not stream.access.strides.get(variable):
            stream.abreast = None


def _share(streams: Sequence[_Stream], capacities: Sequence[int]) -> None:
    """Within one iteration, a stage finds in the cache what an earlier stage touched."""
    footprint = _footprint(streams)
    first: dict[Tensor, Tensor] = {}
    for stream in streams:
        if first.setdefault(stream.access.tensor, stream.owner) is not stream.owner:
            for level, capacity in enumerate(capacities):
                stream.misses[level] *= _evicted(footprint, capacity)
