"""An operand of the tensor cores that a warp already has in its registers, as attention has its weights.

In the fragment of operand A, lane 4 g + t holds terms 2 t and 2 t + 1 of each 8, which is just how it holds
the columns of an accumulator. So one product's result can be the next one's operand, and stay in registers.
"""

from collections.abc import Container
from dataclasses import dataclass, fields, replace

from ....analysis.bounds import Placement
from ....intrinsics import half_factors_of
from ....language.expression import Expression, Load, rewrite, substitute
from ....language.linear import Variable
from ....language.tensor import Tensor
from ....loops.program import Read
from ....stages.stage import LoopKind
from .geometry import thread_loops


@dataclass(frozen=True, eq=False, repr=False)
class FragmentLoad(Load):
    """Its indices are those of the element that this lane gives mma in place of the term's."""


@dataclass(frozen=True, eq=False, repr=False)
class Fragment(Read):
    """What a `FragmentLoad` is lowered to. It has the right value only as an operand of mma."""

    @staticmethod
    def of(read: Expression) -> "Fragment":
        return Fragment(*(getattr(read, each.name) for each in fields(Read)))


def with_fragments(placement: Placement, spread: Container[Tensor]) -> Placement:
    """The stage with each such operand read as a fragment. Threads keep parts of the stages in `spread`."""
    terms = [
        placement.variables[loop]
        for loop, mark in placement.stage.marks.items()
        if mark is LoopKind.TENSORIZED
    ]
    factors, across = half_factors_of(placement.body), thread_loops(placement).get(LoopKind.THREAD_X)
    if not (terms and factors and across) or terms[0].extent % 8 or placement.variables[across].extent % 4:
        return placement
    k, x, t = terms[0], placement.variables[across], Variable("t", 4)
    by_lane = {x: Variable("g", x.extent // 4).form * 4 + t.form}

    def change(node: Expression) -> Expression:
        if not (isinstance(node, Load) and node.tensor in spread and any(node is each for each in factors)):
            return node
        if any(form is None or t in form.substitute(by_lane).variables for form in node.forms):
            return node
        own = substitute(node, {k: k.form // 8 * 8 + x.form % 4 * 2 + k.form % 2})
        return FragmentLoad(node.tensor, own.operands)

    return replace(placement, body=rewrite(placement.body, change))
