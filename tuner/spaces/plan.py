"""What the rules of every target share while they schedule one candidate: its decisions and its stage order.

A decision is named by its stage's label and a word, as in `2.tile`. Stored traces are resumed by those names,
so neither the names nor the spelling of their options may change.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from ...compiler.language.tensor import Tensor
from ...compiler.schedule.internals import stages_of
from ...compiler.schedule.schedule import Schedule
from ...compiler.stages.stage import Loop
from .backend import Declarations
from .extents import length

Option = TypeVar("Option")


class Plan:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        #: Stages are labelled by position, so that decisions carry over to a renamed or resized workload.
        self.labels = {tensor: str(position) for position, tensor in enumerate(schedule.workload.tensors)}
        #: The stages that rfactor made to hold partial results. The last axis of each numbers the parts.
        self.partials: set[Tensor] = set()
        self.declarations = Declarations()

    def choose(
        self,
        tensor: Tensor,
        what: str,
        options: Iterable[Option],
        *,
        major: bool = False,
        estimated: bool = True,
    ) -> Option:
        """Sample one decision about a stage. Give the most promising option first.

        A decision is `major` if it changes what many later ones mean, as the choice of a tile's axes does.
        It is not `estimated` if only a measurement can judge it.
        """
        distinct = list(dict.fromkeys(options))
        if len(distinct) == 1 or not self.is_tuned(tensor):
            return distinct[0]
        name = f"{self.labels[tensor]}.{what}"
        if major:
            self.declarations.major.add(name)
        if not estimated:
            self.declarations.unestimated.add(name)
        return self.schedule.sample_choice(distinct, name=name)

    def is_tuned(self, tensor: Tensor) -> bool:
        """Whether the stage's decisions are searched. If not, each takes its first option."""
        return True

    def add_stage(self, tensor: Tensor, parent: Tensor, role: str) -> None:
        """Label a stage that a rule made for `parent`, such as a packed copy of its operand."""
        self.labels[tensor] = f"{self.labels[parent]}.{role}"

    def add_partial(self, tensor: Tensor, parent: Tensor) -> None:
        self.add_stage(tensor, parent, "partial")
        self.partials.add(tensor)

    def definition(self, tensor: Tensor) -> Tensor:
        """The stage's present definition, which rfactor and the caching primitives rewrite."""
        return self.schedule.stage(tensor).op

    def length(self, loop: Loop) -> int:
        """A loop's extent at the root, with each run-time size at its usual value."""
        stage = self.schedule.stage(loop.tensor)
        if not self.schedule.workload.sizes:
            return loop.extent
        return stage.extents(tuple(map(length, stage.op.axes + stage.op.reduce_axes)))[loop]

    def consumers_first(self) -> Iterator[Tensor]:
        """Each computed stage, after all that read it, so that it can be attached to their loops.

        A rule may add stages meanwhile. They come before the stage being visited, so they get their turn.
        """
        visited = 0
        while visited < len(stages := stages_of(self.schedule)):
            visited += 1
            if (stage := list(stages.values())[-visited]).kind != "placeholder":
                yield stage.tensor


def word_of(name: str | int) -> str:
    """What a decision is about, whatever its stage: `at` for `2.operand1.at`."""
    return str(name).rpartition(".")[2]


def relabel(decisions: Mapping[Any, Any], labels: Mapping[str, str]) -> dict[Any, Any]:
    """The decisions about the stages in `labels`, under their new labels. An attach point has one too."""

    def renamed(text: Any) -> Any:
        label, dot, rest = text.partition(".") if isinstance(text, str) else ("", "", "")
        return f"{labels[label]}.{rest}" if dot and label in labels else text

    return {
        renamed(name): renamed(option)
        for name, option in decisions.items()
        if name.partition(".")[0] in labels
    }
