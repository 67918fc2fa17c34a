"""Making the epilogue of an integer sum cheap: it runs once for every few hundred 8-bit multiply-adds."""

from ....runtime.dtypes import DType
from ...language.expression import Expression, Operation, load_at, loads, nodes, rewrite, variables
from ...language.tensor import Tensor, define
from ..graph import Graph
from ..rewriting import Rewriter, redefined
from ..structure import is_product


def simplify_requantising(graph: Graph) -> Graph:
    """Multiply by the reciprocal of an output's scale, and combine scales and zero points ahead of time.

    The combinations are constant stages, left to be folded.
    """
    rewriter = Rewriter(graph)
    for old in graph.stages:
        stage = rewriter.updated(old)
        if not stage.reduction and any(
            is_product(each) and each.dtype is DType.INT32 for each in old.sources
        ):
            stage = _Epilogue(graph, stage).simplified()
        rewriter.store(old, stage)
    return rewriter.finish()


class _Epilogue:
    def __init__(self, graph: Graph, stage: Tensor) -> None:
        self._graph, self._stage = graph, stage

    def simplified(self) -> Tensor:
        return redefined(self._stage, lambda body: self._tabulated(rewrite(body, self._without_division)))

    def _is_table(self, value: Expression) -> bool:
        """Whether it depends on weights alone, and on at most one axis."""
        read = list(loads(value))
        is_plain = all(each.tensor in self._graph.weights and not each.conditional for each in read)
        return bool(read) and is_plain and len(variables(value)) <= 1

    def _without_division(self, node: Expression) -> Expression:
        match node:
            case Operation(name="nearbyint", operands=(Operation(name="divide", operands=(value, scale)),)):
                if self._is_table(scale):
                    return node.with_operands((value * (1 / scale),))
        return node

    def _tabulated(self, body: Expression) -> Expression:
        tables = {
            id(each): each for each in nodes(body) if isinstance(each, Operation) and self._is_table(each)
        }
        largest = {
            id(operand) for each in nodes(body) if id(each) not in tables for operand in each.operands
        } & tables.keys()

        def looked_up(node: Expression) -> Expression:
            if id(node) not in largest:
                return node
            axes = tuple(filter(variables(node).__contains__, self._stage.axes))
            return load_at(define("table", axes, node), [axis.form for axis in axes])

        return rewrite(body, looked_up)
