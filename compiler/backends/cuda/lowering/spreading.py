"""A local stage whose loops are bound to threads: each thread keeps only the elements that it computes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from ....analysis.bounds import Placement
from ....language.linear import Linear, Variable, row_major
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
        for loop, mark in stage.marks.items():
            if mark in THREADS and not loop.is_reduction and variables[loop].high:
                same = (each for each in forms[loop].variables if self.thread_axes.get(each) is mark)
                if not any(each.form == forms[loop] and each.high == variables[loop].high for each in same):
                    self.refuse()
        return row_major([*value, *(forms[loop] for loop in self._kept)], shape)

    def refuse(self) -> NoReturn:
        name = self.placement.stage.name
        refuse(
            f"stage {name} is local and spread over threads, but a thread may read what another computed.",
            f'Split and bind it just as its readers are, or use s.set_scope({name}, "shared").',
        )
