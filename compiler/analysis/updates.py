"""Outputs that take over an input's memory: what need not be written, and what must be read from a copy."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ..language.expression import Expression, Load, NonNegative, Operation, loads, substitute
from ..language.linear import Linear
from ..language.proofs import implies
from ..language.sizes import extent_form
from ..language.tensor import Tensor
from ..stages.stage import Loop

if TYPE_CHECKING:
    from .bounds import Placement


def appended_dimension(new: Tensor, old: Tensor) -> int | None:
    """The dimension in which an output extends the input that it updates, if it leaves that unchanged."""
    longer = [number for number, (a, b) in enumerate(zip(new.shape, old.shape, strict=True)) if a != b]
    if len(longer) != 1 or (length := extent_form(old.shape[longer[0]])).low < 0:
        return None
    element = [axis.form for axis in new.axes]
    is_old = length - 1 - element[longer[0]]
    stage = new
    while stage.body is not None and not stage.reduction:
        value = _chosen(substitute(stage.body, dict(zip(stage.axes, element, strict=True))), is_old)
        if not isinstance(value, Load) or not _same(value.forms, element, is_old):
            return None
        stage = value.tensor
    return longer[0] if stage is old else None


def _same(forms: Sequence[Linear | None], element: Sequence[Linear], fact: Linear) -> bool:
    return len(forms) == len(element) and all(
        form is not None and implies([fact], form - own) and implies([fact], own - form)
        for form, own in zip(forms, element, strict=True)
    )


def _chosen(value: Expression, fact: Linear) -> Expression:
    """What an expression's outermost selects come to, where the fact holds."""
    while isinstance(value, Operation) and value.name == "select":
        test, taken, otherwise = value.operands
        if (outcome := _outcome(test, fact)) is None:
            break
        value = taken if outcome else otherwise
    return value


def _outcome(test: Expression, fact: Linear) -> bool | None:
    match test:
        case NonNegative(form=form):
            return True if implies([fact], form) else False if implies([fact], -form - 1) else None
        case Operation(name="and" | "or", operands=operands):
            outcomes, deciding = {_outcome(each, fact) for each in operands}, test.name == "or"
            return deciding if deciding in outcomes else None if None in outcomes else not deciding
    return None


def is_read_too_late(new: Tensor, old: Tensor, placements: Mapping[Tensor, "Placement"]) -> bool:
    """Whether a schedule could use an element of the input after the output has overwritten it."""
    if appended_dimension(new, old) is not None:
        return False
    roots: dict[Tensor, Tensor] = {}
    for tensor, placement in reversed(list(placements.items())):
        at = placement.stage.location
        roots[tensor] = roots[at.tensor] if isinstance(at, Loop) else tensor
    order = {tensor: position for position, tensor in enumerate(placements)}
    # These hold old values, each of which may flow only into the element of the output that has its index.
    carriers = {old}
    for tensor, placement in placements.items():
        reads = [load for load in placement.loads if load.tensor in carriers]
        if not reads or order[roots[tensor]] < order[new]:
            continue
        if roots[tensor] is not new or any(list(load.forms) != placement.element for load in reads):
            return True
        if tensor is not new:
            carriers.add(tensor)
        # A reduction with a loop outside its tile stores partial results before it has read all its terms.
        # A scan, a scatter or a sort moves values from one element to another.
        outer = placement.stage.loops[: placement.stage.tile_start]
        is_term = any(load.tensor in carriers for load in loads(placement.body))
        is_revisited = tensor is new and any(loop.is_reduction for loop in outer)
        if is_term and (is_revisited or placement.stage.op.is_ordered):
            return True
    return False
