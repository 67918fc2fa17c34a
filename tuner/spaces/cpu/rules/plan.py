"""What the rules share while they schedule one candidate: decisions, and the places to attach a producer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from .....compiler.analysis.vectors import vector_lanes
from .....compiler.language.linear import Variable
from .....compiler.language.tensor import Tensor
from .....compiler.schedule.schedule import Schedule
from .....compiler.stages.stage import Loop
from .....runtime.dtypes import DType
from .....runtime.targets.target import Target
from ...dataflow import Dataflow, Uses

Option = TypeVar("Option")


@dataclass(frozen=True)
class AttachPoint:
    """A loop at which producers may be computed, and the axes that it steps along.

    The label says what the loop is for, so it means the same place when other decisions change.
    """

    label: str
    loop: Loop
    axes: frozenset[Variable]
    #: Those of the axes that have a single value in each iteration.
    pins: frozenset[Variable]


class Plan:
    def __init__(self, schedule: Schedule, dataflow: Dataflow, target: Target, threads: int) -> None:
        self.schedule, self.target, self.threads = schedule, target, threads
        self.uses = Uses()
        self.constant = set(dataflow.constant)
        #: Decisions are named by position, so that they carry over to a renamed or resized workload.
        self.labels = {tensor: str(position) for position, tensor in enumerate(schedule.workload.tensors)}
        #: The spots around each stage's statement, outermost first.
        self.spots: dict[Tensor, list[AttachPoint]] = {}
        #: For an axis of an attached stage, the axes of its consumers that move its region.
        self.drivers: dict[Variable, frozenset[Variable]] = {}
        #: The axes of attached stages along which a region has only one element.
        self.pinned: set[Variable] = set()
        #: The stages that rules added to pack an operand, to convert one, and to hold partial results.
        self.copies: set[Tensor] = set()
        self.conversions: set[Tensor] = set()
        self.partials: set[Tensor] = set()

    def choose(self, tensor: Tensor, what: str, options: Iterable[Option]) -> Option:
        distinct = list(dict.fromkeys(options))
        # How constants are prepared is not timed, so there is nothing to learn about it.
        if len(distinct) == 1 or tensor in self.constant:
            return distinct[0]
        return self.schedule.sample_choice(distinct, name=f"{self.labels[tensor]}.{what}")

    def adopt(self, tensor: Tensor, parent: Tensor, role: str) -> None:
        """Take note of a stage that a rule added."""
        self.labels[tensor] = f"{self.labels[parent]}.{role}"
        if tensor.sources and self.constant.issuperset(tensor.sources):
            self.constant.add(tensor)

    def lanes(self, dtype: DType) -> int:
        return vector_lanes(self.target, dtype)

    def is_wide(self, axis: Variable) -> bool:
        return axis.extent > 1 and axis not in self.pinned

    def offer(
        self, tensor: Tensor, role: str, loop: Loop, axes: Iterable[Variable], parts: Sequence[Loop] = ()
    ) -> None:
        """Let producers be computed at a loop. `parts` are the loops that it was fused from."""
        stage = self.schedule.stage(tensor)
        pins = (
            axis for axis, root in zip(stage.op.axes, stage.roots, strict=False) if root in (loop, *parts)
        )
        if loop.extent > 1:
            self.spots[tensor].append(
                AttachPoint(f"{self.labels[tensor]}.{role}", loop, frozenset(axes), frozenset(pins))
            )

    def is_shared_out(self, tensor: Tensor) -> bool:
        """Whether the stage must bring its own parallel loop."""
        return self.threads > 1 and self.schedule.stage(tensor).location == "root"

    def offer_outer(self, tensor: Tensor, loops: Sequence[tuple[str, Loop, Variable]], parallel: int) -> None:
        """Offer a stage's outermost loops, having fused the first few into one parallel loop."""
        if shared := loops[:parallel]:
            parts = [loop for _, loop, _ in shared]
            fused = self.schedule.fuse(*parts) if len(parts) > 1 else parts[0]
            self.schedule.parallel(fused)
            self.offer(
                tensor, shared[-1][0], fused, (axis for _, loop, axis in shared if loop.extent > 1), parts
            )
        for role, loop, axis in loops[parallel:]:
            self.offer(tensor, role, loop, [axis])

    def place(self, tensor: Tensor) -> bool:
        """Choose where a stage is computed. False if that is inside its readers' statements."""
        schedule, uses = self.schedule, self.uses.of(tensor)
        stage, self.spots[tensor] = schedule.stage(tensor), []
        if tensor in schedule.workload.outputs or not uses:
            return True
        inlinable = not (
            stage.op.reduction or stage.layout.axes or stage.layout.padding or tensor in self.copies
        )
        inlinable = inlinable and all(use.is_linear for use in uses)
        if inlinable and all(use.reader in self.copies | self.conversions for use in uses):
            schedule.compute_inline(tensor)
            return False
        paths = zip(*(self.spots[use.reader] for use in uses), strict=False)
        shared = [spots[0] for spots in paths if len(set(spots)) == 1]
        for dimension, axis in enumerate(stage.op.axes):
            self.drivers[axis] = frozenset.intersection(
                *(self._drivers_of(form.variables if (form := use.forms[dimension]) else ()) for use in uses)
            )
        moving = self._drivers_of(stage.op.axes)
        # The first choice is the deepest loop at which no element is computed twice over.
        depth = next((number for number, spot in enumerate(shared) if not spot.axes <= moving), len(shared))
        labels = ["root", *(spot.label for spot in shared)]
        first = "root" if tensor in self.constant else labels[depth]
        label = self.choose(tensor, "at", [first, *labels, *["inlined"] * inlinable])
        if label == "inlined":
            schedule.compute_inline(tensor)
        elif label != "root":
            self.spots[tensor] = shared[: labels.index(label)]
            schedule.compute_at(tensor, self.spots[tensor][-1].loop)
            pins = frozenset().union(*(spot.pins for spot in self.spots[tensor]))
            for dimension, axis in enumerate(stage.op.axes):
                plain = all((form := use.forms[dimension]) and len(form.terms) == 1 for use in uses)
                if plain and not pins.isdisjoint(self.drivers[axis]):
                    self.pinned.add(axis)
        return label != "inlined"

    def _drivers_of(self, axes: Iterable[Variable]) -> frozenset[Variable]:
        return frozenset().union(*(self.drivers.get(axis, frozenset()) | {axis} for axis in axes))


def block_sizes(extent: int, unit: int, *, near: int) -> list[int]:
    """Multiples of `unit` that cut an extent into nearly equal blocks, those nearest to `near` first."""
    units = -(-extent // unit)
    counts = [
        count for power in range(units.bit_length()) for count in (2**power, 3 * 2**power) if count <= units
    ]
    sizes = {-(-units // count) * unit for count in (*counts, units)}
    if units <= 64:
        sizes |= {size * unit for size in range(1, units) if units % size == 0}
    return sorted(sizes, key=lambda size: (max(size / near, near / size), size))
