"""A stage and its loops. Both are immutable: a primitive replaces the stage that it changes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

from ..language.linear import Extent, Linear, Variable, within
from ..language.ordered.nodes import Scatter, Sequential, Sort
from ..language.tensor import Tensor
from .joint import Joint
from .layout import Layout


@dataclass(frozen=True, eq=False, repr=False)
class Loop:
    """`extent` is the loop's extent at the root, with every size at its capacity.

    After `compute_at`, bounds inference may shrink it.
    """

    name: str
    extent: int
    is_reduction: bool
    tensor: Tensor
    #: The stage's name, which unlike the tensor's is unique.
    stage_name: str

    def __repr__(self) -> str:
        return f"loop {self.name} of stage {self.stage_name}"


class LoopKind(StrEnum):
    """How a loop runs. To mark a loop is to give it a kind other than serial."""

    SERIAL = "serial"
    PARALLEL = "parallel"
    UNROLLED = "unrolled"
    VECTORIZED = "vectorized"
    TENSORIZED = "tensorized"
    BLOCK_X, BLOCK_Y, BLOCK_Z = "blockIdx.x", "blockIdx.y", "blockIdx.z"
    THREAD_X, THREAD_Y, THREAD_Z = "threadIdx.x", "threadIdx.y", "threadIdx.z"

    @property
    def is_written_out(self) -> bool:
        """Whether the loop becomes straight-line code: it is unrolled, vectorised or tensorized."""
        return self in _WRITTEN_OUT

    @property
    def word(self) -> str:
        """Its name in a printed loop, as in `for i in range(8)`."""
        return "range" if self is LoopKind.SERIAL else self.value


_WRITTEN_OUT = (LoopKind.UNROLLED, LoopKind.VECTORIZED, LoopKind.TENSORIZED)
BLOCKS = (LoopKind.BLOCK_X, LoopKind.BLOCK_Y, LoopKind.BLOCK_Z)
THREADS = (LoopKind.THREAD_X, LoopKind.THREAD_Y, LoopKind.THREAD_Z)
#: The kinds of loop that are bound to a GPU's blocks or threads.
BOUND = frozenset(BLOCKS + THREADS)


@dataclass(frozen=True)
class Split:
    whole: Loop
    outer: Loop
    inner: Loop
    factor: int


@dataclass(frozen=True)
class Fuse:
    whole: Loop
    outer: Loop
    inner: Loop


@dataclass(frozen=True)
class PrefetchRequest:
    loop: Loop
    tensor: Tensor
    #: In iterations of the loop. None streams the tensor.
    distance: int | None


def prefetch_text(name: str, distance: int | None) -> str:
    return f"stream {name}" if distance is None else f"prefetch {name} +{distance}"


Location = Loop | Literal["root", "inlined"]


@dataclass(frozen=True, eq=False, repr=False)
class Stage:
    #: The stage's identity, by which loads and traces refer to it. It never changes.
    tensor: Tensor
    name: str
    #: The definition as the schedule has rewritten it, for example to read a cache.
    op: Tensor
    #: The root loops, one for each axis of `op`, spatial first. `relations` derive the leaf `loops`.
    roots: tuple[Loop, ...]
    loops: tuple[Loop, ...]
    relations: tuple[Split | Fuse, ...] = ()
    marks: Mapping[Loop, LoopKind] = field(default_factory=dict)
    location: Location = "root"
    accumulates_at: Loop | None = None
    intrinsic: str | None = None
    layout: Layout = field(default_factory=Layout)
    prefetches: tuple[PrefetchRequest, ...] = ()
    #: An attached stage's storage scope on a GPU: each thread's registers, or the block's shared memory.
    scope: Literal["local", "shared"] = "local"
    #: For a cooperative fetch, the vector width: how many neighbouring elements a thread takes at a time.
    cooperative: int | None = None
    #: The depth of its software pipeline: 2 is double buffering.
    buffers: int = 1
    attributes: Mapping[str, Any] = field(default_factory=dict)
    loop_attributes: Mapping[Loop, Mapping[str, Any]] = field(default_factory=dict)

    @staticmethod
    def of(tensor: Tensor, name: str) -> Stage:
        roots = tuple(
            Loop(axis.name, axis.capacity, axis in tensor.reduce_axes, tensor, name)
            for axis in tensor.axes + tensor.reduce_axes
        )
        plain = Stage(tensor, name, tensor, roots, roots)
        if not isinstance(tensor.body, Scatter | Sort):
            return plain
        # A scatter's updates go outside the dimensions that they index. A sort's rows go outside all else.
        order = plain.ordered_loops
        others = [loop for loop in roots if loop not in order]
        cut = min(
            tensor.body.dimensions(tensor.axes) if isinstance(tensor.body, Scatter) else (),
            default=len(others),
        )
        return Stage(tensor, name, tensor, roots, (*others[:cut], *order, *others[cut:]))

    @property
    def kind(self) -> str:
        return "placeholder" if self.op.body is None else "compute"

    def mark(self, loop: Loop) -> LoopKind:
        return self.marks.get(loop, LoopKind.SERIAL)

    @property
    def ordered_loops(self) -> list[Loop]:
        """The loops that must keep their order, in that order. See order.py."""
        match body := self.op.body:
            case Sequential():
                order = [self.roots[body.dimension(self.op.axes)]]
            case Scatter():
                order = [loop for loop in self.roots if loop.is_reduction]
            case Sort():
                order = [self.roots[each] for each in (*body.dimensions(self.op.axes), -1)]
            case _:
                return []
        for relation in self.relations:
            parts = [relation.outer, relation.inner]
            old, new = ([relation.whole], parts) if isinstance(relation, Split) else (parts, [relation.whole])
            if all(loop in order for loop in old):
                start = order.index(old[0])
                order[start : start + len(old)] = new
        return order

    def use_of(self, loop: Loop) -> str | None:
        """What would be lost if the loop were split or fused, as a phrase for an error; None if nothing."""
        if loop in self.marks:
            return f"it is {self.marks[loop]}"
        if loop is self.accumulates_at:
            return "the stage accumulates at it"
        if loop in self.loop_attributes or any(prefetch.loop is loop for prefetch in self.prefetches):
            return "it has an annotation or a prefetch"
        return None

    @property
    def tile_start(self) -> int:
        """How many loops enclose the accumulator, which is the register tile of a reduction.

        By default it is allocated just outside the innermost run of reduction loops. Unrolled, vectorised
        and bound loops do not end that run. A scatter or a sort starts its work at its first ordered loop.
        """
        if order := self.ordered_loops:
            return self.loops.index(order[0])
        if self.accumulates_at:
            return self.loops.index(self.accumulates_at) + 1
        start = len(self.loops)
        for position, loop in reversed(list(enumerate(self.loops))):
            # Each lane needs its own accumulator, even where every reduction loop lies further out.
            if loop.is_reduction or self.mark(loop) is LoopKind.VECTORIZED:
                start = position
            elif self.mark(loop) is not LoopKind.UNROLLED and self.mark(loop) not in BOUND:
                break
        return start

    def extents(self, region: tuple[int, ...]) -> dict[Loop, int]:
        """The extent of every loop, from the roots to the leaves, for a region of this size."""
        extents = {loop: loop.extent for loop in self.roots} | dict(zip(self.roots, region, strict=False))
        if isinstance(self.op.body, Joint):
            extents[self.roots[len(self.op.axes) - 1]] = 1  # One iteration computes all the values.
        for relation in self.relations:
            if isinstance(relation, Split):
                extents[relation.inner] = min(relation.factor, extents[relation.whole])
                extents[relation.outer] = -(-extents[relation.whole] // relation.factor)
            else:
                extents[relation.whole] = extents[relation.outer] * extents[relation.inner]
        return extents

    @property
    def live_extents(self) -> dict[Loop, Extent]:
        """For every loop at the root, how many iterations it takes to cover the run-time sizes."""
        axes = self.op.axes + self.op.reduce_axes
        extents = {loop: axis.extent for loop, axis in zip(self.roots, axes, strict=True)}
        for relation in self.relations:
            whole, outer, inner = relation.whole, relation.outer, relation.inner
            if isinstance(relation, Split):
                extents[outer] = (
                    (extents[whole] + relation.factor - 1) // relation.factor if outer.extent > 1 else 1
                )
                extents[inner] = inner.extent if outer.extent > 1 else extents[whole]
            else:
                extents[whole] = extents[outer] * inner.extent
        return extents

    def indices(
        self, variables: Mapping[Loop, Variable], extents: Mapping[Loop, int]
    ) -> tuple[list[Linear], list[tuple[Loop, Linear]]]:
        """Each root's index in terms of the leaf loops, and a guard for each split that does not divide."""
        forms = {loop: variable.form for loop, variable in variables.items()}
        guards: list[tuple[Loop, Linear]] = []
        for relation in reversed(self.relations):
            whole, outer, inner = relation.whole, relation.outer, relation.inner
            if isinstance(relation, Split):
                forms[whole] = Linear.combine([(forms[outer], relation.factor), (forms[inner], 1)])
                guards += [(whole, guard) for guard in within(forms[whole], extents[whole])]
            else:
                forms[outer], forms[inner] = forms[whole] // extents[inner], forms[whole] % extents[inner]
        return [forms[loop] for loop in self.roots], guards

    def __repr__(self) -> str:
        return f"<stage {self.name}: {self.kind}, loops {[loop.name for loop in self.loops]}>"


StageLike = Stage | Tensor | str
#: A schedule's stages by tensor. Producers come before their consumers.
Stages = Mapping[Tensor, Stage]
#: The least and the most of each of a workload's run-time sizes.
Bounds = tuple[tuple[int, int], ...]


def is_within(values: Iterable[int], bounds: Bounds) -> bool:
    return all(least <= value <= most for value, (least, most) in zip(values, bounds, strict=True))


@dataclass(frozen=True)
class RangeSchedule:
    """The stages that serve the calls whose sizes lie within some bounds."""

    bounds: Bounds
    stages: Stages
