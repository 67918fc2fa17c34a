"""The functions that define ordered stages, as users call them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ....runtime.dtypes import DType
from ....runtime.errors import suggest
from .. import reductions
from ..expression import Constant, Expression, Index, Operand
from ..linear import Linear
from ..operations import index
from ..promotion import as_expression, cast
from ..reductions import Axes, Reduce, ReduceAxis
from .checks import refuse
from .nodes import COMBINATIONS, LAST, SORT, ordered_node


def scan(
    term: Operand, axis: Expression, *, combine: str = "sum", reverse: bool = False, exclusive: bool = False
) -> Expression:
    """The running sum, prod, min or max of `term` along one of the stage's own indices.

    With `reverse` it runs from the end. An `exclusive` scan leaves out each element's own term.
    """
    value, kind = _typed(term), _combination(combine)
    if value.dtype is DType.BOOL and kind in ("sum", "prod"):
        value = cast(value, DType.INT32)
    return ordered_node(f"running_{kind}", (value, _directed("scan", axis, reverse), _flag(exclusive)))


def previous(initial: Operand) -> Expression:
    """The state before each step of a recurrence: `initial` at first, and then what kf.recur gave last."""
    return ordered_node("previous", (_typed(initial),))


def recur(state: Operand, step: Expression, *, reverse: bool = False) -> Expression:
    """The state after each step, computed from a stage of kf.previous. `step` is the stage's first index."""
    return ordered_node("recur", (_typed(state), _directed("recur", step, reverse)))


def scatter(
    term: Operand, axis: Axes, *, at: Operand | Sequence[Operand], init: Operand, combine: str | None = None
) -> Expression:
    """`init`, updated with `term` at the element `at` for each value of the reduction axes, in order.

    An update is assigned, or else combined by sum, prod, min or max. One outside the stage is dropped.
    """
    if init is None:
        refuse("kf.scatter needs an init, for the elements that no update reaches.")
    _check_axes("scatter", axis)
    reduce = getattr(reductions, "max" if combine is None else _combination(combine))(term, axis, init=init)
    assert isinstance(reduce, Reduce)
    place = map(_position, at if isinstance(at, Sequence) else (at,))
    update = ordered_node("scatter", (reduce.term, *place))
    return replace(reduce, kind=LAST if combine is None else reduce.kind, term=update, span=None)


def argsort(term: Operand, axis: Expression, *, rank: Operand, descending: bool = False) -> Expression:
    """The position along a reduction axis, as an int64, of the term that comes `rank` places into the order.

    `rank` is one of the stage's indices. Equal terms keep the order of their positions, and NaN is greatest.
    """
    if not isinstance(axis, ReduceAxis):
        refuse(f"kf.argsort cannot run over {axis!r:.80}.", "Give one axis from kf.reduce_axis.")
    node = ordered_node("argsort", (_typed(term), _position(rank), index(axis.form), _flag(descending)))
    return Reduce(SORT, node, (axis,), None, node.dtype)


def _typed(given: Operand) -> Expression:
    value = as_expression(given)
    return cast(value, value.dtype)


def _position(given: Operand) -> Expression:
    value = as_expression(given)
    return index(Linear.of(value.value)) if isinstance(value, Constant) and value.dtype.is_integer else value


def _flag(given: bool) -> Constant:
    return Constant(bool(given), DType.BOOL)


def _combination(given: Any) -> str:
    if not isinstance(given, str) or given not in COMBINATIONS:
        refuse(f"combine cannot be {given!r:.80}.", suggest(str(given), COMBINATIONS))
    return given


def _check_axes(function: str, axis: Axes) -> None:
    given = axis if isinstance(axis, Sequence) else (axis,)
    if not given or not all(isinstance(each, ReduceAxis) for each in given):
        refuse(f"kf.{function} cannot run over {axis!r:.80}.", "Give axes from kf.reduce_axis.")


def _directed(function: str, axis: Any, reverse: bool) -> Index:
    if not isinstance(axis, Index) or axis.form.low < 0:
        refuse(f"kf.{function} runs along an index of its stage, and {axis!r:.80} is not one.")
    return index(-axis.form if reverse else axis.form)
