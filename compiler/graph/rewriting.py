"""Rebuilding a graph, producers first. Tensors are immutable, so changing one redefines all its readers."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ...runtime.module.arguments import Array
from ..language.expression import (
    Constant,
    Expression,
    Index,
    Load,
    NonNegative,
    Operation,
    rewrite,
    substitute,
)
from ..language.linear import Linear, Variable
from ..language.lookups import Lookup
from ..language.reductions import Reduction
from ..language.tensor import Tensor, define
from ..language.workload import Workload
from .graph import Graph, Origin


class Rewriter:
    """A pass visits `graph.stages` in order, and says what becomes of each with `store` or `inline`."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        #: For each old stage that is still stored: its successor, and the old dimension behind each new one.
        self._stored: dict[Tensor, tuple[Tensor, Sequence[int]]] = {}
        self._inlined: dict[Tensor, Tensor] = {}
        self._updates: dict[Tensor, Tensor] = {}
        self._weights = dict(graph.weights)
        self._origins = dict(graph.origins)

    def updated(self, stage: Tensor) -> Tensor:
        """The stage as it reads the successors of its sources."""
        if not any(source in self._stored or source in self._inlined for source in stage.sources):
            return stage
        new = redefined(stage, lambda part: rewrite(part, self._redirected))
        absorbed = [self._inlined[source] for source in stage.sources if source in self._inlined]
        if absorbed:
            new = redefined(new, _with_common_subexpressions)
        self.credit(new, stage, *absorbed)
        self._updates[stage] = new
        return new

    def store(self, old: Tensor, new: Tensor, dimensions: Sequence[int] | None = None) -> None:
        """Put `new` in the place of `old`. Its dimensions are these of the old one; by default, all."""
        if new is not old:
            self._stored[old] = new, range(len(old.shape)) if dimensions is None else dimensions
            if new.body is not None and new not in self._origins:
                self.credit(new, self._updates.get(old, old))

    def inline(self, old: Tensor, new: Tensor) -> None:
        """Put the body of `new`, which has the axes of `old`, in the place of each load of `old`."""
        self._inlined[old] = new

    def successor(self, old: Tensor) -> Tensor:
        return self._stored[old][0] if old in self._stored else old

    def add_weight(self, name: str, value: Array, like: Tensor) -> Tensor:
        weight = Tensor(name, like.shape, like.dtype, constant=True)
        self._weights[weight] = value
        return weight

    def credit(self, new: Tensor, *parts: Tensor) -> None:
        """Note that `new` does the work of the nodes that these stages came from."""
        nothing: frozenset[Origin] = frozenset()
        self._origins[new] = nothing.union(*(self._origins.get(part, ()) for part in parts))

    def finish(self) -> Graph:
        graph = replace(
            self._graph,
            outputs={output: self.successor(tensor) for output, tensor in self._graph.outputs.items()},
            assertions={
                self.successor(tensor): message for tensor, message in self._graph.assertions.items()
            },
        )
        # Weights that nothing reads any more may be large, so they are let go.
        return replace(
            graph,
            weights={tensor: self._weights[tensor] for tensor in graph.tensors if tensor in self._weights},
            origins={tensor: self._origins[tensor] for tensor in graph.stages if tensor in self._origins},
        )

    def _redirected(self, node: Expression) -> Expression:
        if isinstance(node, Load) and node.tensor in self._stored:
            new, dimensions = self._stored[node.tensor]
            return Load(new, tuple(node.operands[dimension] for dimension in dimensions))
        if isinstance(node, Load) and node.tensor in self._inlined:
            definition = self._inlined[node.tensor]
            assert definition.body is not None
            return substitute(definition.body, axis_values(definition, node))
        return node


def axis_values(stage: Tensor, load: Load) -> dict[Variable, Linear]:
    """What each axis of a stage stands for in a load of it whose indices are all linear."""
    return {axis: form for axis, form in zip(stage.axes, load.forms, strict=True) if form is not None}


def redefined(
    stage: Tensor,
    change: Callable[[Expression], Expression] = lambda part: part,
    axes: Sequence[Variable] | None = None,
    reduce_axes: Sequence[Variable] | None = None,
) -> Tensor:
    """The stage with its body and its init changed, perhaps over other axes."""
    body, *init = map(change, stage.expressions)
    reduced = stage.reduce_axes if reduce_axes is None else tuple(reduce_axes)
    reduction = stage.reduction and Reduction(stage.reduction.kind, reduced, init[0] if init else None)
    return define(stage.name, stage.axes if axes is None else tuple(axes), body, reduction)


def rebuilt(workload: Workload, change: Callable[[Tensor], Tensor]) -> Workload:
    """The workload with each stage changed, after its sources were. A stage must keep its shape."""
    new: dict[Tensor, Tensor] = {}

    def redirected(node: Expression) -> Expression:
        return (
            Load(new[node.tensor], node.operands) if isinstance(node, Load) and node.tensor in new else node
        )

    for old in workload.tensors[len(workload.inputs) :]:
        is_stale = not new.keys().isdisjoint(old.sources)
        stage = change(redefined(old, lambda part: rewrite(part, redirected)) if is_stale else old)
        if stage is not old:
            new[old] = stage
    outputs = [new.get(each, each) for each in workload.outputs]
    return Workload(workload.inputs, outputs, workload.name) if new else workload


def _with_common_subexpressions(root: Expression) -> Expression:
    """Merge equal nodes. Otherwise inlining would double a shared producer at each fork and join."""
    known: dict[object, Expression] = {}

    def merged(node: Expression) -> Expression:
        match node:
            case Constant():
                label: object = repr(node.value)
            case Index() | NonNegative():
                label = node.form
            case Load():
                label = node.tensor
            case Lookup():
                label = node.literals
            case Operation():
                label = node.name
        return known.setdefault((type(node), node.dtype, label, *map(id, node.operands)), node)

    return rewrite(root, merged)
