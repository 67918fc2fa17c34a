"""What an ordered stage must look like. A saved workload passes the same checks as a new one."""

from typing import NoReturn

from ....runtime.dtypes import DType
from ....runtime.errors import DefinitionError
from ...diagnostics import explain
from ..expression import Constant, Expression, Index, nodes, variables
from ..linear import Linear, Variable
from ..reductions import COMBINERS, Reduction
from ..sizes import extent_form, is_size
from .nodes import COMBINATIONS, LAST, SORT, Ordered, Previous, Scan, Scatter, Sequential, Sort


def refuse(cause: str, remedy: str = "") -> NoReturn:
    raise DefinitionError(explain(cause, remedy))


def refuse_as_operand(name: str, node: Ordered) -> NoReturn:
    refuse(f"stage {name} computes with the result of kf.{node.function}.", "Give that a stage of its own.")


def checked_order(
    name: str, axes: tuple[Variable, ...], body: Expression, reduction: Reduction | None
) -> Expression:
    """The body of a new stage. Along an axis of one element there is no order, so the node is left out."""
    init = [reduction.init] if reduction and reduction.init is not None else []
    for node in nodes(body, *init):
        is_placed = node is body and bool(reduction) == isinstance(node, Scatter | Sort)
        if isinstance(node, Ordered) and not is_placed:
            refuse_as_operand(name, node)
    match body, reduction:
        case Scatter(), Reduction():
            _check_scatter(name, axes, body, reduction)
        case Sort(), Reduction():
            _check_sort(name, axes, body, reduction)
        case _, Reduction(kind=kind) if kind not in COMBINERS:
            refuse(f"stage {name} cannot reduce by {kind}.")
        case Sequential(), _:
            return _checked_sequence(name, axes, body)
        case Previous(), _ if not axes:
            refuse(f"stage {name} is the state of a recurrence, so it needs a first axis for the steps.")
        case Previous(), _ if not axes[0].high:
            return body.value
    return body


def _checked_sequence(name: str, axes: tuple[Variable, ...], body: Sequential) -> Expression:
    is_scan, given = isinstance(body, Scan), body.operands[1]
    allowed = [form for axis in (axes if is_scan else axes[:1]) for form in (axis.form, -axis.form)]
    # The rewrites of a model drop an axis of one element, which leaves a 0 here.
    if not isinstance(given, Index) or (given.form not in allowed and (given.form.low or given.form.high)):
        which = "one of its own indices" if is_scan else "its first index"
        refuse(f"stage {name} must run along {which}, but runs along {given}.")
    if not isinstance(body, Scan):
        return body if body.direction.terms else body.value
    is_logical = body.dtype is DType.BOOL and body.reduction.kind in ("sum", "prod")
    if is_logical or not isinstance(body.operands[2], Constant):
        refuse(f"stage {name} is not a scan that kf.scan makes.")
    if body.direction.terms:
        return body
    return body.reduction.identity(body.dtype) if body.is_exclusive else body.value


def _check_scatter(name: str, axes: tuple[Variable, ...], body: Scatter, reduction: Reduction) -> None:
    if reduction.init is None or reduction.kind not in (*COMBINATIONS, LAST):
        refuse(f"stage {name} is not a scatter that kf.scatter makes.")
    if len(body.place) != len(axes) or not all(each.dtype.is_integer for each in body.place):
        refuse(f"stage {name} has {len(axes)} dimensions, so `at` needs as many integers, not {body.place}.")
    used = variables(body)
    for axis in (axes[number] for number in body.dimensions(axes) if axes[number] in used):
        refuse(
            f"stage {name} scatters along {axis.name}, so only its init may use that index.",
            "Index the updates with the reduction axes.",
        )


def _check_sort(name: str, axes: tuple[Variable, ...], body: Sort, reduction: Reduction) -> None:
    _, rank, position, descending = body.operands
    is_whole = reduction.kind == SORT and reduction.init is None and len(reduction.axes) == 1
    if not (is_whole and isinstance(descending, Constant) and isinstance(position, Index)) or (
        not all(map(is_size, (position.form - reduction.axes[0].form).variables))
    ):
        refuse(f"stage {name} is not a sort that kf.argsort makes.")
    is_first = isinstance(rank, Index) and not (rank.form.low or rank.form.high)
    if not (is_first or (isinstance(rank, Index) and any(rank.form == axis.form for axis in axes))):
        refuse(f"the rank in stage {name} must be one of its own indices, or 0, but is {rank}.")
    if not body.rank.variables.isdisjoint(variables(body.value)):
        refuse(f"the terms that stage {name} sorts cannot depend on the rank, {rank}.")


def enough_terms(
    name: str, axes: tuple[Variable, ...], sort: Sort, reduction: Reduction
) -> tuple[Linear, ...]:
    """What a sort requires of the sizes in a call, so that it has a term for each rank."""
    ranks, terms = next((axes[each].extent for each in sort.dimensions(axes)), 1), reduction.axes[0].extent
    if (spare := extent_form(terms) - extent_form(ranks)).high < 0:
        refuse(f"stage {name} takes {ranks} ranks of only {terms} terms.")
    return (spare,) if spare.low < 0 else ()
