"""The axes of an attention, and the stages that it has once its keys are taken in blocks."""

from dataclasses import dataclass

from .....compiler.analysis.followers import find_follower
from .....compiler.language.expression import Constant, Expression, variables
from .....compiler.language.linear import Variable
from .....compiler.language.tensor import Tensor
from .....compiler.stages.stage import Loop
from ...attention import Attention, followed_axes
from ..plan import GpuPlan


@dataclass(frozen=True)
class Parts:
    attention: Attention
    #: The axis of the scores that counts the keys, and that of the second product which only the values have.
    key: Variable
    feature: Variable
    #: What the exponentials multiply.
    value: Expression
    #: For an axis of any of its stages, that of the result.
    followed: dict[Variable, Variable]

    @property
    def scores(self) -> Tensor:
        return self.attention.scores

    @property
    def depth(self) -> Variable:
        return self.scores.reduce_axes[0]

    def query_of(self, stage: Tensor) -> Variable:
        return next(axis for axis in stage.axes if self.followed.get(axis) is self.attention.query)


def find_parts(attention: Attention) -> Parts | None:
    """None unless a running softmax can serve it, with one product of its exponentials."""
    followers = {each: find_follower(each) for each in attention.sums}
    values = {
        stage: each.payload
        for stage, each in followers.items()
        if each and not isinstance(each.payload, Constant)
    }
    if list(values) != [attention.mixed] or any(each and each.is_blocked for each in followers.values()):
        return None
    followed, (value,), (terms,) = (
        followed_axes(attention.stages),
        values.values(),
        attention.mixed.reduce_axes,
    )
    keys = [axis for axis in attention.scores.axes if axis not in followed and axis.extent == terms.extent]
    of_scores = {followed.get(axis) for axis in attention.scores.axes} | {None}
    features = [
        axis
        for axis in attention.mixed.axes
        if axis in variables(value) and followed.get(axis) not in of_scores
    ]
    return (
        Parts(attention, keys[-1], features[-1], value, followed)
        if keys and features and terms.high
        else None
    )


class Blocks:
    """Takes the keys in blocks, and inlines all but the scores, the result and the stages named here."""

    def __init__(self, plan: GpuPlan, parts: Parts, size: int, *, narrow: bool = False) -> None:
        self._plan, schedule, attention = plan, plan.schedule, parts.attention
        #: The running softmax.
        self.joint = schedule.reduce_together(list(attention.sums))
        for stage in attention.stages[1:-1]:
            schedule.compute_inline(stage)
        added = schedule.block_softmax(self.joint, size, padded=True, narrow=narrow)
        plan.done.update(attention.stages, added, [self.joint])
        #: The block's values, filled up with zeros, and their product with its exponentials.
        self.values = next(each for each in added[1:] if set(added).isdisjoint(each.sources))
        self.mixed = next(each for each in added if self.values in each.sources)
        #: The masked scores, their maximum, the exponentials and their total, producers first.
        self.softmax = [each for each in added if each not in (self.values, self.mixed)]
        # The joint stage has the second product's axes, and the others have some of those.
        own = dict(zip(self.joint.axes, attention.mixed.axes, strict=False))
        self._axes = {
            axis: own.get(to) for axis, to in followed_axes([*added, self.joint], plan.definition).items()
        }

    def axis(self, stage: Tensor, like: Variable) -> Variable:
        """A new stage's axis for one of the second product's."""
        return next(axis for axis in stage.axes if self._axes.get(axis) is like)

    def loop(self, stage: Tensor, like: Variable) -> Loop:
        return loop_of(self._plan, stage, self.axis(stage, like))


def loop_of(plan: GpuPlan, stage: Tensor, axis: Variable) -> Loop:
    """The loop that a spatial axis began with."""
    return plan.schedule.stage(stage).roots[stage.axes.index(axis)]


def place_innermost(plan: GpuPlan, stage: Tensor, loops: list[Loop]) -> list[Loop]:
    """Returns the stage's other loops, which now lie outside these."""
    others = [loop for loop in plan.schedule.loops(stage) if loop not in loops]
    plan.schedule.reorder(*others, *loops)
    return others
