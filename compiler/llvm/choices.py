"""Leaving out the side of a select that an unrolled iteration never takes.

LLVM would drop it too, but only after it was written: six times the text, for a choice among six sums.
"""

from ..language.expression import Expression, NonNegative, Operation
from ..loops.program import Store
from .indices import Indices


def settle_choices(store: Store, indices: Indices) -> tuple[list[Expression], dict[int, Expression]]:
    """The nodes that are needed, operands first; and by its id, the side that each settled select takes."""
    needed, taken = {id(store.value)}, {}
    for node in reversed(store.nodes):
        if id(node) not in needed:
            continue
        operands = node.operands
        if isinstance(node, Operation) and node.name == "select" and isinstance(operands[0], NonNegative):
            outcome = indices.test(operands[0].form)
            if isinstance(outcome, bool):
                taken[id(node)] = operands[1 if outcome else 2]
                operands = (taken[id(node)],)
        needed.update(map(id, operands))
    return [node for node in store.nodes if id(node) in needed], taken
