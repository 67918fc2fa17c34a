"""If, and the other choices that an input makes."""

from collections.abc import Callable

from .....compiler import nn
from .....compiler.language.tensor import Tensor
from .....runtime.errors import DefinitionError
from ...builder import size_of
from ...registry import NodeContext, lowering
from ...values import Subgraph, Value


@lowering("If", folds=False)
def if_(
    node: NodeContext, condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph
) -> tuple[Value, ...]:
    """Where only a call can tell, both branches run, and one's results are kept. They must then be alike."""
    if not node.builder.is_constant(condition):
        try:
            return _both(node, nn.reshape(condition, ()), then_branch, else_branch)
        except DefinitionError as error:
            what = f"its branches cannot both run ({str(error).rstrip('.')}), so its condition"
            node.assertions.clear()
    else:
        what = "its condition"
    return then_branch() if node.needed(condition, what).item() else else_branch()


def _both(
    node: NodeContext, condition: Tensor, then_branch: Subgraph, else_branch: Subgraph
) -> tuple[Value, ...]:
    results = []
    for is_taken, branch in ((True, then_branch), (False, else_branch)):
        with node.assertions_inside() as assertions:
            results.append(branch())
        for holds, fault in assertions.items():
            node.assertions[nn.where(condition, *((holds, True) if is_taken else (True, holds)))] = fault
    return tuple(_either(condition, a, b) for a, b in zip(*results, strict=True))


def _either(condition: Tensor, a: Value, b: Value) -> Value:
    def select(a: Value, b: Value) -> Tensor:
        if not (isinstance(a, Tensor) and isinstance(b, Tensor) and (a.shape, a.dtype) == (b.shape, b.dtype)):
            raise DefinitionError("their results differ in shape or type")
        return nn.where(condition, a, b, name="if") if size_of(a) else a

    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        return list(map(select, a, b))
    return select(a, b)


def along_given_axis(
    node: NodeContext, axis: Tensor, rank: int, count: int, function: Callable[[int], Tensor]
) -> Tensor:
    """`function` of an axis that an input gives, among the first `count` of a tensor of some rank.

    If that input is not constant and does not decide the result's shape, each axis is computed.
    """
    if not node.builder.is_constant(axis):
        results, given = [function(each) for each in range(count)], nn.reshape(axis, ())
        if len({each.shape for each in results}) == 1:
            number = nn.elementwise(lambda axis: axis + rank * (axis < 0), given, name="axis")
            valid = nn.elementwise(lambda axis: (axis >= 0) & (axis < count), number, name="in_range")
            node.assertions[valid] = "its axis is out of range."
            choices = nn.concat([nn.unsqueeze(each, 0) for each in results])
            return nn.gather(choices, number, name="chosen")
    return function(node.needed(axis, "its input axis").item())
