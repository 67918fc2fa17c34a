"""Primitives that compute several reductions in one pass. stages/joint.py explains why that is legal."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ...analysis.followers import Follower, find_follower, is_alike
from ...language.expression import Expression, load_at, substitute
from ...language.functions import exp
from ...language.linear import Linear, Variable
from ...language.operations import fold_all, operate, select
from ...language.promotion import constant
from ...language.reductions import Reduction
from ...language.tensor import Tensor
from ...stages.joint import MOMENTS, Joint
from ...stages.layout import Layout
from ...stages.refusal import refuse
from ...stages.stage import Loop, Stage, StageLike
from ..instruction import instruction
from .adding import add_stage, conditionally, fresh, redefine, rewritable

if TYPE_CHECKING:
    from ..schedule import Schedule


@instruction(stages=("stages",))
def reduce_together(schedule: Schedule, stages: StageLike | Sequence[StageLike]) -> Tensor:
    """Compute a reduction in one pass with the earlier one whose result its terms need, in a new stage.

    Name the later one: the position of an argmax, the sum of squared deviations from a mean, or one or more
    sums of `w * exp(x - max(x))`. The old stages become elementwise, and read the new one's last dimension.

        peak[i] = max(x[i, k])                   ->    joint[i, :] = softmax(x[i, k], 1)
        total[i] = sum(exp(x[i, k] - peak[i]))         peak[i] = joint[i, 0]
                                                       total[i] = joint[i, 1] * exp(joint[i, 0] - peak[i])
    """
    given = stages if isinstance(stages, tuple) else (stages,)
    followers = [
        _follower(schedule, tensor) for tensor in dict.fromkeys(schedule.stage(each).tensor for each in given)
    ]
    if not followers:
        refuse("reduce_together needs at least one stage.")
    widest = max(followers, key=lambda each: len(each.stage.shape))
    leader, model = _at_root(schedule, widest.leader), schedule.stage(widest.stage).op
    axes = dict(zip(model.axes, fresh(model.axes), strict=True))
    reduced = fresh(model.reduce_axes)
    places = [_place(schedule, each, widest) for each in followers]

    def moved(expression: Expression, follower: Follower, place: dict[Variable, Variable]) -> Expression:
        pairs = zip(schedule.stage(follower.stage).op.reduce_axes, reduced, strict=True)
        values = {own: axes[axis].form for axis, own in place.items()} | {old: new.form for old, new in pairs}
        return substitute(expression, values)

    terms, payloads = (
        [moved(getattr(each, part), each, place) for each, place in zip(followers, places, strict=True)]
        for part in ("term", "payload")
    )
    assert all(is_alike(terms[0], term) for term in terms)
    one, zero = (constant(value, terms[0].dtype) for value in (1, 0))
    body = Joint.of(widest.kind, [one, terms[0], zero] if widest.kind == "moments" else [terms[0], *payloads])
    joint = _add_joint(schedule, f"{leader.name}_joint", tuple(axes.values()), body, reduced, before=leader)
    for number, (follower, place) in enumerate(zip(followers, places, strict=True), start=1):
        values = _values(joint, [place[axis].form if axis in place else Linear.of(0) for axis in model.axes])
        _replace(schedule, follower.stage, _result(follower, values, number))
    _redefine_leader(schedule, widest, joint, model.axes)
    _sort_stages(schedule)
    _inline_unread(schedule)
    return joint


def _follower(schedule: Schedule, tensor: Tensor) -> Follower:
    stage = _at_root(schedule, tensor)
    if (found := find_follower(tensor, lambda each: schedule.stage(each).op)) is None:
        refuse(
            f"cannot reduce stage {stage.name} together with another: it does not follow one.",
            "Name the position of an argmin or argmax, or a float32 or float64 sum of (x - mean) ** 2 or "
            "of w * exp(x - max).",
        )
    return found


def _at_root(schedule: Schedule, tensor: Tensor) -> Stage:
    stage = rewritable(schedule, tensor, "reduce_together")
    if isinstance(stage.location, Loop):
        refuse(f"cannot reduce_together stage {stage.name}: it is attached.", "Use reduce_together first.")
    return stage


def _place(schedule: Schedule, follower: Follower, widest: Follower) -> dict[Variable, Variable]:
    """For each axis of the widest follower that this one has too, its own."""
    op = schedule.stage(follower.stage).op
    if follower is widest:
        return {axis: axis for axis in op.axes}
    pairs = {
        theirs: own for theirs, own in zip(widest.shared, follower.shared, strict=False) if theirs and own
    }
    if (
        (follower.kind, follower.leader, widest.kind) != ("softmax", widest.leader, "softmax")
        or follower.is_blocked
        or widest.is_blocked
        or any(axis.form.terms and axis not in pairs.values() for axis in op.axes)
    ):
        refuse(
            f"cannot reduce {op.name} together with {widest.stage.name}.",
            "Only sums of exponentials join, of one maximum. All but one must have just the axes of that.",
        )
    return pairs


def _values(joint: Tensor, index: Sequence[Linear]) -> list[Expression]:
    body = joint.body
    assert isinstance(body, Joint)
    return [
        body.unpacked(load_at(joint, [*index, Linear.of(each)]), each) for each in range(len(body.values))
    ]


def _result(follower: Follower, values: Sequence[Expression], number: int) -> Expression:
    """The follower as it was defined, which was relative to its own base, be that what it may."""
    if follower.kind == "moments":
        return MOMENTS.squares_about(values, follower.base)
    if follower.kind == "softmax":
        return values[number] * exp(values[0] - follower.base)
    return Joint.of(follower.kind, values).kind.rebased(values, [follower.base])[0]


def _replace(schedule: Schedule, tensor: Tensor, total: Expression) -> None:
    """Make a reduction elementwise, given the total of its terms."""
    stage = schedule.stage(tensor)
    reduction = stage.op.reduction
    assert reduction is not None
    body = total if reduction.init is None else operate(reduction.combiner, reduction.init, total)
    redefine(schedule, stage, body, None)


def _redefine_leader(schedule: Schedule, widest: Follower, joint: Tensor, axes: Sequence[Variable]) -> None:
    leader = schedule.stage(widest.leader)
    index = {theirs: own.form for theirs, own in zip(widest.shared, leader.op.axes, strict=True)}
    if widest.is_blocked:
        index[axes[-1]] = (blocks := Variable(axes[-1].name, axes[-1].extent)).form
    total = _values(joint, [index.get(axis, Linear.of(0)) for axis in axes])[widest.kind == "moments"]
    if widest.is_blocked and leader.op.reduction:
        redefine(schedule, leader, total, replace(leader.op.reduction, axes=(blocks,)))
    else:
        _replace(schedule, leader.tensor, total)


def _add_joint(
    schedule: Schedule,
    name: str,
    axes: tuple[Variable, ...],
    body: Joint,
    reduced: tuple[Variable, ...],
    *,
    before: Stage,
) -> Tensor:
    reduction, all_axes = Reduction(body.kind.follower, reduced), (*axes, Variable("values", 1))
    shape = (*(axis.extent for axis in axes), len(body.values))
    joint = add_stage(schedule, name, all_axes, body, reduction, before=before, like=before, shape=shape)
    # With each value in a plane of its own, a vector of results is contiguous.
    schedule._update(schedule.stage(joint), layout=Layout((len(axes), *range(len(axes)))))
    return joint


def _sort_stages(schedule: Schedule) -> None:
    """Put each stage after those that it now reads, moving as few as possible."""
    order: dict[Tensor, Stage] = {}
    stack = [(tensor, False) for tensor in reversed(schedule._stages)]
    while stack:
        tensor, is_ready = stack.pop()
        if is_ready:
            order[tensor] = schedule._stages[tensor]
        elif tensor not in order:
            stack += [
                (tensor, True),
                *((source, False) for source in reversed(schedule.stage(tensor).op.sources)),
            ]
    schedule._stages = order


def _inline_unread(schedule: Schedule) -> None:
    """A stage that only the followers read is never computed, but as a reader it would bar attachments."""
    needed = set(schedule.workload.outputs)
    owners = {stage.location.tensor for stage in schedule.stages if isinstance(stage.location, Loop)}
    for stage in reversed(schedule.stages):
        if stage.tensor in needed:
            needed.update(stage.op.sources)
        elif stage.op.axes and not (stage.op.reduction or stage.op.is_ordered or stage.tensor in owners):
            schedule._update(stage, location="inlined")


def factor_joint(
    schedule: Schedule,
    old: Stage,
    term: Joint,
    tails: Sequence[Expression],
    axes: tuple[Variable, ...],
    rest: tuple[Variable, ...],
) -> Tensor:
    """rfactor's two stages for a joint reduction. The last of `axes` numbers the parts."""
    values = list(term.values)
    if tails:
        is_inside = fold_all("and", list(tails))
        values = [select(is_inside, conditionally(each), term.identity(at)) for at, each in enumerate(values)]
    body, own = Joint.of(term.name, values, term.matters), (*axes[:-2], axes[-1])
    partial = _add_joint(
        schedule, f"{old.name}_partial", own, body, rest or (Variable("only", 1),), before=old
    )
    across = Variable(axes[-1].name, axes[-1].extent)
    merged = Joint.of(term.name, _values(partial, [axis.form for axis in (*old.op.axes[:-1], across)]))
    redefine(schedule, old, merged, Reduction(term.kind.follower, (across,)))
    return partial
