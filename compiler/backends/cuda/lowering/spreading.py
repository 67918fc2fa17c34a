"""A local stage whose loops are bound to threads: each thread keeps only the elements that it computes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn

from ....analysis.bounds import Placement
from ....language.expression import Expression, Load, rewrite
from ....language.expression import variables as variables_in
from ....language.linear import Linear, Variable, row_major
from ....language.tensor import Tensor
from ....stages.joint import Joint
from ....stages.layout import Layout
from ....stages.refusal import refuse
from ....stages.stage import THREADS, Loop, LoopKind, Split


@dataclass(frozen=True, kw_only=True)
class PerThreadLayout(Layout):
    """Indexes an element by the loops that compute it, leaving out those that are bound to threads.

    Recovering those loops from a read's index also proves that the thread which reads is the one that wrote.

    """

    placement: Placement = field(compare=False)
    #: The axis of each variable, of any stage, that is bound to threads.
    thread_axes: Mapping[Variable, LoopKind] = field(compare=False)

    @property
    def _kept(self) -> list[Loop]:
        stage = self.placement.stage
        return [loop for loop in stage.loops if not loop.is_reduction and stage.mark(loop) not in THREADS]

    def shape(self, region: Sequence[int]) -> tuple[int, ...]:
        kept = tuple(self.placement.variables[loop].extent for loop in self._kept)
        return (region[-1], *kept) if isinstance(self.placement.body, Joint) else kept

    def offset(self, coordinates: Sequence[Linear], shape: Sequence[int]) -> Linear:
        stage, variables = self.placement.stage, self.placement.variables
        extents = stage.extents(self.placement.region)
        # A joint reduction's last dimension holds its values, and no loop counts those.
        value = list(coordinates[-1:]) if isinstance(self.placement.body, Joint) else []
        forms = dict(
            zip(stage.roots, [*coordinates[:-1], Linear.of(0)] if value else coordinates, strict=False)
        )
        for step in stage.relations:
            if step.whole.is_reduction:
                continue
            if isinstance(step, Split):
                forms[step.outer], forms[step.inner] = (
                    forms[step.whole] // step.factor,
                    forms[step.whole] % step.factor,
                )
            else:
                forms[step.whole] = forms[step.outer] * extents[step.inner] + forms[step.inner]
        matters = self._axes_of(value[0].constant) if value else variables.values()
        for loop, mark in stage.marks.items():
            if (
                mark in THREADS
                and not loop.is_reduction
                and variables[loop].high
                and variables[loop] in matters
            ):
                same = (each for each in forms[loop].variables if self.thread_axes.get(each) is mark)
                if not any(each.form == forms[loop] and each.high == variables[loop].high for each in same):
                    self.refuse()
        return row_major([*value, *(forms[loop] for loop in self._kept)], shape)

    def _axes_of(self, number: int) -> frozenset[Variable]:
        """What one of a joint reduction's values depends on. Along any other axis, every thread has it."""
        joint = self.placement.body
        assert isinstance(joint, Joint)
        return variables_in(*joint.values[: len(joint.kind.leaders)], joint.values[number])

    def refuse(self) -> NoReturn:
        name = self.placement.stage.name
        refuse(
            f"stage {name} is local and spread over threads, but a thread may read what another computed.",
            f'Split and bind it just as its readers are, or use s.set_scope({name}, "shared").',
        )


def computed_whole(placements: Mapping[Tensor, Placement]) -> set[Tensor]:
    """The stages of a blocked joint reduction that fill all of a thread's registers, even in a tail.

    A register that a guard might leave unwritten would stay live from each block of terms to the next.
    """
    spread = {
        tensor: each for tensor, each in placements.items() if isinstance(each.stage.layout, PerThreadLayout)
    }
    found: set[Tensor] = set()
    for joint, placement in spread.items():
        inside = {tensor for tensor, each in spread.items() if each.stage.location in placement.stage.loops}
        if inside and isinstance(placement.body, Joint):
            found |= {joint, *inside}
    return found


def without_tails(placement: Placement) -> Placement:
    """The stage with guards on its loads, and none on its stores. A plain reduction's tile sees to that."""
    if not placement.spatial_guards or (
        placement.stage.op.reduction and not isinstance(placement.body, Joint)
    ):
        return placement

    def guarded(node: Expression) -> Expression:
        return replace(node, conditional=True) if isinstance(node, Load) else node

    return replace(placement, body=rewrite(placement.body, guarded), spatial_guards=())
