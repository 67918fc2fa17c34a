"""The first trials of a workload with several groups of stages, found in time linear in their number.

One descent over a long chain could try only a few options of each stage. So each group is cut out and gets
the descent that it would get as a kernel by itself. Then short runs of groups are cut out together, and are
fused where the estimate promises a clear gain.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from ...compiler.language.tensor import Tensor
from ...compiler.language.workload import Workload
from ..spaces.fusion import find_fusion
from ..spaces.groups import find_roots
from ..spaces.plan import word_of
from .descent import better, descend, starting_points
from .pieces import Piece, cut_out
from .points import Decisions, Point, Points

# The most groups that are fused. Attention has four.
_LONGEST_FUSION = 4
# A fused run must be estimated at less than this share of its groups apart, as the estimate is only so exact.
_CLEAR_GAIN = 0.85
# How many points the descent of a fused run may estimate.
_FUSION_BUDGET = 60


class Stagewise:
    def __init__(self, workload: Workload, points: Points) -> None:
        self._workload, self._points = workload, points
        fusion = find_fusion(workload)
        self._roots = find_roots(workload, fusion, points.wholes)
        self._stored = frozenset(self._roots)
        self._positions = {tensor: position for position, tensor in enumerate(workload.tensors)}
        self._readers = {root: fusion.uses.readers(root) for root in self._roots}
        # A network repeats its layers, and equal pieces are searched once.
        self._alone: dict[Workload, Decisions] = {}
        self._fused: dict[Workload, Decisions | None] = {}

    def openings(self) -> Iterator[Point]:
        """The point with the fusions that pay and the one with none, best first. Nothing for one group."""
        if len(self._roots) < 2:
            return
        apart = {root: self._schedule_alone(root) for root in self._roots}
        chosen, start = [], 0
        while start < len(self._roots):
            length, decisions = self._fuse_from(start, apart)
            chosen.append(decisions)
            start += length
        points = (self._points.unfused(_joined(parts)) for parts in (chosen, list(apart.values())))
        yield from sorted(filter(None, points), key=lambda point: point.estimate.cycles)

    def _piece(self, run: Sequence[Tensor]) -> Piece:
        return cut_out(run[-1], self._stored.difference(run), self._positions)

    def _schedule_alone(self, root: Tensor) -> Decisions:
        piece = self._piece([root])
        if piece.workload not in self._alone:
            points = self._points.for_piece(piece.workload)
            origin = points.at({})
            decisions = descend(points, starting_points(points, origin)[0]).decisions if origin else {}
            self._alone[piece.workload] = decisions
        return piece.to_whole(self._alone[piece.workload])

    def _fuse_from(self, start: int, apart: dict[Tensor, Decisions]) -> tuple[int, Decisions]:
        """How many groups to fuse from here on, and their decisions. At most two runs are tried."""
        following = self._roots[start : start + _LONGEST_FUSION]
        runs = [following[:end] for end in range(len(following), 1, -1) if self._is_closed(following[:end])]
        for run in runs[:1] + runs[1:][-1:]:
            piece = self._piece(run)
            if piece.workload not in self._fused:
                inherited = piece.from_whole(_joined([apart[root] for root in run]))
                self._fused[piece.workload] = _fuse(self._points.for_piece(piece.workload), inherited)
            if (decisions := self._fused[piece.workload]) is not None:
                return len(run), piece.to_whole(decisions)
        return 1, apart[following[0]]

    def _is_closed(self, run: Sequence[Tensor]) -> bool:
        """Whether the last group's result is all that anything outside the run needs."""
        inside = set(self._piece(run).labels.values())
        return all(
            root not in self._workload.outputs
            and all(str(self._positions[reader]) in inside for reader in self._readers[root])
            and all(reader not in self._stored or reader in run for reader in self._readers[root])
            for root in run[:-1]
        )


def _fuse(points: Points, inherited: Decisions) -> Decisions | None:
    """Decisions that clearly beat the `inherited` ones, which the groups chose alone, if any are found."""
    apart = points.unfused(inherited)
    # Fusion saves trips to memory, launches and waits for threads, but no arithmetic.
    if apart is None or apart.estimate.busy > _CLEAR_GAIN * apart.estimate.cycles:
        return None
    points.limit_recomputation(apart)
    majors = {key: option for key, option in inherited.items() if key in points.major}
    starts = [point for overrides in (inherited, majors) if (point := points.at(overrides))] or [apart]
    point = min(starts, key=lambda start: start.estimate.cycles)
    # The decisions that no group had by itself join the groups. Consumers come first among them.
    for key in [key for key in apart.decisions if key not in inherited and word_of(key) == "at"]:
        for option in point.options.get(key, ()):
            point = better(points, point, {**point.overrides, key: option})
    if point.estimate.cycles >= apart.estimate.cycles:
        return None
    point = descend(points, point, _FUSION_BUDGET)
    return point.decisions if point.estimate.cycles < _CLEAR_GAIN * apart.estimate.cycles else None


def _joined(parts: Sequence[Decisions]) -> dict[Any, Any]:
    return {key: option for part in parts for key, option in part.items()}
