"""What the CPU rules know about one candidate while they schedule it."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass

from .....compiler.analysis.dataflow import Uses
from .....compiler.analysis.packing import Packing
from .....compiler.analysis.vectors import vector_lanes
from .....compiler.language.linear import Variable
from .....compiler.language.tensor import Tensor
from .....compiler.schedule.schedule import Schedule
from .....compiler.stages.stage import Loop
from .....runtime.dtypes import DType
from .....runtime.targets.target import Target
from ...fusion import Fusion, is_always_prepared
from ...plan import Plan

#: A loop with its role, such as "rows_block", and the axis that it steps along.
OuterLoop = tuple[str, Loop, Variable]


@dataclass(frozen=True)
class AttachPoint:
    """A loop at which a producer may be computed, with compute_at. attaching.py has an example.

    The label names the loop's role, not its depth, so it means the same loop when other decisions change.
    """

    label: str
    loop: Loop
    #: The axes that the loop steps along.
    axes: frozenset[Variable]
    #: Those of the axes that it pins: they were not split, so they have a single value in each iteration.
    pins: frozenset[Variable]


class CpuPlan(Plan):
    def __init__(
        self,
        schedule: Schedule,
        fusion: Fusion,
        roots: Set[Tensor],
        target: Target,
        threads: int,
        packing: Packing | None = None,
    ) -> None:
        super().__init__(schedule)
        self.target, self.threads = target, threads
        #: How the constants must be packed, if another schedule that shares them has settled that.
        self.packing = packing
        self.fusion, self.constants = fusion, set(fusion.constants)
        #: The last stage of each group; see groups.py.
        self.roots = roots
        #: The reads made by the stages that have been visited.
        self.uses = Uses()
        #: The attach points around each stage's statement, outermost first, with those of its consumers.
        self.attach_points: dict[Tensor, list[AttachPoint]] = {}
        #: For an axis of a producer, the axes of its consumers, near and far, by which it is indexed.
        self.indexed_by: dict[Variable, frozenset[Variable]] = {}
        #: For an axis of a producer, those of them along which successive steps read overlapping ranges.
        self.overlaps: dict[Variable, frozenset[Variable]] = {}
        #: The axes along which an attached stage computes a single element at a time.
        self.pinned: set[Variable] = set()
        #: The stages that rules added to pack an operand, and to change the signedness of one.
        self.copies: set[Tensor] = set()
        self.conversions: set[Tensor] = set()
        #: The stages in a recurrence's step, each with the point outside of which it cannot be computed.
        self.steps: dict[Tensor, AttachPoint] = {}
        #: The loops over steps within which the threads share each stage.
        self.shared_steps: set[Loop] = set()

    def is_tuned(self, tensor: Tensor) -> bool:
        """A constant stage runs once, ahead of the timed calls, so no measurement judges its schedule."""
        return tensor not in self.constants

    def add_stage(self, tensor: Tensor, parent: Tensor, role: str) -> None:
        super().add_stage(tensor, parent, role)
        if is_always_prepared(tensor, self.constants):
            self.constants.add(tensor)
        for source in filter(self.steps.__contains__, tensor.sources):
            self.steps[tensor] = self.steps[source]

    def lanes(self, dtype: DType) -> int:
        return vector_lanes(self.target, dtype)

    def is_wide(self, axis: Variable) -> bool:
        """Whether the region that the stage computes has more than one element along the axis."""
        return axis.capacity > 1 and axis not in self.pinned

    def needs_parallel_loop(self, tensor: Tensor) -> bool:
        """An attached stage does not, as it runs inside its consumer's, unless threads share each step."""
        return self.threads > 1 and self.schedule.stage(tensor).location in ("root", *self.shared_steps)

    def add_attach_point(
        self, tensor: Tensor, role: str, loop: Loop, axes: Iterable[Variable], parts: Sequence[Loop] = ()
    ) -> None:
        """Let producers be computed at a loop. `parts` are the loops that it was fused from."""
        stage = self.schedule.stage(tensor)
        pins = (
            axis for axis, root in zip(stage.op.axes, stage.roots, strict=False) if root in (loop, *parts)
        )
        if loop.extent > 1:
            self.attach_points[tensor].append(
                AttachPoint(f"{self.labels[tensor]}.{role}", loop, frozenset(axes), frozenset(pins))
            )

    def finish_outer_loops(self, tensor: Tensor, loops: Sequence[OuterLoop], parallel: int) -> None:
        """Fuse the first `parallel` loops into a parallel one. It and the others become attach points."""
        if shared := loops[:parallel]:
            parts = [loop for _, loop, _ in shared]
            fused = self.schedule.fuse(*parts) if len(parts) > 1 else parts[0]
            self.schedule.parallel(fused)
            axes = (axis for _, loop, axis in shared if loop.extent > 1)
            self.add_attach_point(tensor, shared[-1][0], fused, axes, parts)
        for role, loop, axis in loops[parallel:]:
            self.add_attach_point(tensor, role, loop, [axis])
