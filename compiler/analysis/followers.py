"""Recognising a reduction that follows another over the same terms, so that one pass can compute both.

stages/joint.py lists the kinds. They are found by structure, through any elementwise stages between the two.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ...runtime.dtypes import DType
from ..language.expression import Constant, Expression, Load, Operation, loads, substitute, variables
from ..language.linear import Linear, Variable
from ..language.promotion import constant
from ..language.softmax_exp import paired_forms, unflushed
from ..language.tensor import Tensor

#: A stage's present definition, which a schedule may have rewritten.
Definitions = Callable[[Tensor], Tensor]

# How many stages may lie between a follower and its leader, and how many ways to pair their axes are tried.
_FARTHEST, _MOST_PAIRINGS = 4, 256


@dataclass(frozen=True)
class Follower:
    """Its expressions are over the follower's axes."""

    kind: str
    stage: Tensor
    leader: Tensor
    #: The follower's axis for each of the leader's. It is None for an axis of one element.
    shared: tuple[Variable | None, ...]
    #: What the leader reduces, and what stands for its result in the follower: the maximum, or the mean.
    term: Expression
    base: Expression
    #: The position of a term, or the factor of its exponential. For the moments it is the term itself.
    payload: Expression
    #: Whether the follower is the partial sums of blocks, along its last axis, of which the leader spans all.
    is_blocked: bool = False


def find_follower(stage: Tensor, definitions: Definitions = lambda tensor: tensor) -> Follower | None:
    op = definitions(stage)
    if op.reduction is None or op.is_ordered:
        return None
    matcher = _Matcher(op, definitions)
    for kind, term, base, payload in matcher.patterns():
        if not matcher.varies(base) and (found := matcher.leader(kind, term, base)):
            return Follower(found[0], stage, found[1], found[2], term, base, payload, found[3])
    return None


def widened_half(value: Expression) -> Expression | None:
    """The half float that a float32 was widened from, if any."""
    match value:
        case Operation(name="cast", dtype=DType.FLOAT32, operands=(half,)):
            return half if half.dtype in (DType.FLOAT16, DType.BFLOAT16) else None
    return None


def is_alike(a: Expression, b: Expression) -> bool:
    pairs = paired_forms(a, b)
    return pairs is not None and all(first == second for first, second in pairs)


def opened(node: Expression, definitions: Definitions = lambda tensor: tensor) -> Expression:
    """The expression that a load of an elementwise stage stands for, through any number of such stages."""
    while isinstance(node, Load) and not node.conditional and None not in node.forms:
        op = definitions(node.tensor)
        if op.body is None or op.reduction or op.is_ordered:
            break
        node = substitute(
            op.body, {axis: form for axis, form in zip(op.axes, node.forms, strict=True) if form}
        )
    return node


class _Matcher:
    def __init__(self, op: Tensor, definitions: Definitions) -> None:
        self._op, self._definitions = op, definitions

    def varies(self, expression: Expression) -> bool:
        return not variables(expression).isdisjoint(self._op.reduce_axes)

    def _operands(self, node: Expression, name: str) -> tuple[Expression, ...]:
        """None, unless the node is that operation or a load of a stage that is."""
        node = opened(node, self._definitions)
        return node.operands if isinstance(node, Operation) and node.name == name else ()

    def patterns(self) -> Iterator[tuple[str, Expression, Expression, Expression]]:
        """Each reading of the term: a kind, with the leader's term, the base and the payload."""
        body, reduction = self._op.expressions[0], self._op.reduction
        assert reduction is not None
        if reduction.kind == "min":
            yield from _position_in(body)
        if reduction.kind != "sum" or body.dtype not in (DType.FLOAT32, DType.FLOAT64):
            return
        factors = self._operands(body, "multiply")
        if factors and is_alike(*factors) and (difference := self._operands(factors[0], "subtract")):
            yield "moments", difference[0], difference[1], difference[0]
        for power, weight in (factors, factors[::-1]) if factors else [(body, constant(1, body.dtype))]:
            for argument in self._operands(power, "exp"):
                if difference := self._operands(unflushed(argument), "subtract"):
                    yield "softmax", difference[0], difference[1], weight

    def leader(
        self, kind: str, term: Expression, base: Expression
    ) -> tuple[str, Tensor, tuple[Variable | None, ...], bool] | None:
        """Among the stages that lead to `base`, a reduction of the same terms."""
        wanted = {"moments": ("sum",), "softmax": ("max",), "position": ("max", "min")}[kind]
        level = [load.tensor for load in loads(base)]
        for _ in range(_FARTHEST):
            for tensor in level:
                op = self._definitions(tensor)
                if op.reduction is None or op.reduction.kind not in wanted or op.is_ordered:
                    continue
                for shared, values, is_blocked in self._pairings(op, may_block=kind == "softmax"):
                    if is_alike(substitute(op.expressions[0], values), term):
                        name = f"arg{op.reduction.kind}" if kind == "position" else kind
                        return name, tensor, shared, is_blocked
            level = list(
                dict.fromkeys(each for tensor in level for each in self._definitions(tensor).sources)
            )
        return None

    def _pairings(
        self, leader: Tensor, *, may_block: bool
    ) -> Iterator[tuple[tuple[Variable | None, ...], dict[Variable, Linear], bool]]:
        own, reduced = self._op.axes, self._op.reduce_axes
        extents = [axis.extent for axis in leader.reduce_axes]
        is_blocked = extents != [axis.extent for axis in reduced]
        along = [axis.form for axis in reduced]
        if is_blocked:
            counts = [axis.high + 1 for axis in (*own[-1:], *reduced)]
            if not (may_block and len(counts) == 2 and own and extents == [math.prod(counts)]):
                return
            own, along = own[:-1], [own[-1].form * counts[1] + along[0]]
        options = [
            [each for each in own if each.extent == axis.extent] if axis.form.terms else [None]
            for axis in leader.axes
        ]
        for shared in itertools.islice(itertools.product(*options), _MOST_PAIRINGS):
            pairs = [(axis, other.form) for axis, other in zip(leader.axes, shared, strict=True) if other]
            if len({form for _, form in pairs}) == len(pairs):
                yield shared, dict(pairs) | dict(zip(leader.reduce_axes, along, strict=True)), is_blocked


def _position_in(body: Expression) -> Iterator[tuple[str, Expression, Expression, Expression]]:
    """The second stage of an argmin or an argmax."""
    match body:
        case Operation(
            name="select", operands=(Operation(name="or") as test, place, Constant(value=nowhere))
        ):
            match test.operands:
                case Operation(name="equal", operands=(term, best)), Operation(
                    name="not_equal"
                ) as is_nan if (
                    body.dtype.is_integer
                    and nowhere == body.dtype.limits[1]
                    and all(is_alike(term, each) for each in is_nan.operands)
                ):
                    yield "position", term, best, place
