"""Expanding inlined stages into their readers."""

from collections.abc import Mapping
from dataclasses import replace

from .. import limits
from ..language.expression import Expression, Load, nodes, rewrite, substituted
from ..language.linear import Linear, Variable
from ..language.tensor import Tensor
from ..stages.stage import Stages

# An inlined stage, the index at which it is read, and whether that read is conditional.
_Instance = tuple[Tensor, tuple[Linear | None, ...], bool]


def instantiate(
    expression: Expression, values: dict[Variable, Linear], stages: Stages, positions: Mapping[Tensor, int]
) -> Expression:
    """The expression at the given values of its axes, with every inlined stage expanded.

    Each distinct read is expanded once and then shared, so a chain of stages that each read the last one
    twice grows linearly and not exponentially.
    """
    root = rewrite(expression, lambda node: substituted(node, values))
    instances: dict[_Instance, Expression] = {}
    pending, size = [root], 0
    while pending:
        parts = nodes(pending.pop())
        if (size := size + len(parts)) > limits.EXPRESSION_NODES:
            raise limits.LimitError(f"inlining gives it more than {limits.EXPRESSION_NODES} operations.")
        for load in parts:
            if isinstance(load, Load) and stages[load.tensor].location == "inlined":
                key = (load.tensor, load.forms, load.conditional)
                if key not in instances:
                    instances[key] = _body_at(load, stages[load.tensor].op)
                    pending.append(instances[key])
    if not instances:
        return root

    def expand(node: Expression) -> Expression:
        return (
            instances.get((node.tensor, node.forms, node.conditional), node)
            if isinstance(node, Load)
            else node
        )

    for key in sorted(instances, key=lambda key: positions[key[0]]):
        instances[key] = rewrite(instances[key], expand)
    return rewrite(root, expand)


def _body_at(load: Load, definition: Tensor) -> Expression:
    values = {axis: form for axis, form in zip(definition.axes, load.forms, strict=True) if form is not None}

    def change(node: Expression) -> Expression:
        # A conditional read may be out of bounds, and then so may the loads that replace it.
        if load.conditional and isinstance(node, Load):
            return replace(node, conditional=True)
        return substituted(node, values)

    return rewrite(definition.expressions[0], change)
