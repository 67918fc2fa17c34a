"""Which loops enclose each stage after `compute_at`, and whether its readers can see it there."""

from .. import limits
from ..language.expression import loads
from ..language.ordered.nodes import Previous, Recur
from ..language.tensor import Tensor
from ..stages.order import check_location
from ..stages.refusal import refuse
from ..stages.stage import Loop, LoopKind, Stage, Stages
from .dataflow import Uses


def enclosing_loops(stages: Stages) -> dict[Tensor, tuple[Loop, ...]]:
    """The loops around each stage, outermost first. Refuses a stage with a reader outside its loop."""
    uses = Uses.among(stages)
    around: dict[Tensor, tuple[Loop, ...]] = {}
    for tensor, stage in reversed(list(stages.items())):
        at = stage.location
        around[tensor] = ()
        if not isinstance(at, Loop):
            continue
        check_location(stage)
        owner = stages[at.tensor]
        if at not in owner.loops or owner.location == "inlined":
            refuse(
                f"stage {stage.name} is computed at {at}, which this step would remove.",
                f"Reshape the loops of {owner.name} first, and attach {stage.name} afterwards.",
            )
        if owner.mark(at) in (LoopKind.VECTORIZED, LoopKind.TENSORIZED):
            refuse(
                f"stage {stage.name} cannot be computed at {at}, which is {owner.mark(at)}.",
                "Attach it at an outer loop.",
            )
        for reader in uses.readers(tensor):
            if reader is not at.tensor and at not in around[reader]:
                refuse(
                    f"stage {stage.name} cannot be computed at {at}: "
                    f"stage {stages[reader].name} reads it outside that loop.",
                    f"Attach {stages[reader].name} at or inside that loop first, or inline it, "
                    f"or leave {stage.name} at the root.",
                )
        depth = owner.loops.index(at) + 1
        if depth > owner.tile_start and tensor in _read_by_init(owner, stages):
            refuse(
                f"stage {stage.name} cannot be computed at {at}: the init of the reduction reads it "
                "outside that loop.",
                "Attach it outside the reduction loops.",
            )
        around[tensor] = around[at.tensor] + owner.loops[:depth]
        check_nesting(stage, len(around[tensor]))
        if isinstance(stage.op.body, Previous):
            _check_carry(stage, around[tensor], stages)
    return around


def _check_carry(carry: Stage, around: tuple[Loop, ...], stages: Stages) -> None:
    """What reads the carry lies inside the carry's loop, so this keeps the whole step inside the steps."""
    root = stages[around[0].tensor]
    if not isinstance(root.op.body, Recur) or root.ordered_loops[-1] not in around:
        refuse(
            f"stage {carry.name} carries the state of a recurrence, so it must be computed in each step.",
            "Attach it at or inside the recurrence's last ordered loop.",
        )


def check_nesting(stage: Stage, enclosing: int) -> None:
    if enclosing + len(stage.loops) > limits.LOOP_NESTING:
        refuse(f"the loops of stage {stage.name} would be nested more than {limits.LOOP_NESTING} deep.")


def _read_by_init(stage: Stage, stages: Stages) -> set[Tensor]:
    found = {load.tensor for load in loads(*stage.op.expressions[1:])}
    for tensor in reversed(list(stages)) if found else ():
        if tensor in found and stages[tensor].location == "inlined":
            found.update(stages[tensor].op.sources)
    return found
