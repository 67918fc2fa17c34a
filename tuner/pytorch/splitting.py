"""Dividing a graph of ATen operators into segments to compile, and the operators that stay in PyTorch.

Views, and whatever depends on weights alone, belong nowhere: each segment that needs one works it out itself,
and so does PyTorch. So only whole tensors pass between the two, and a result that is a view is a real one,
with the strides, the offset and the sharing of memory that it has in eager mode.
"""

import operator
from collections import defaultdict
from collections.abc import Collection, Mapping

import sympy
import torch
from torch._ops import OpOverload
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

from ...compiler import limits
from ...frontends.pytorch.expansion import Expansion, example, expand, is_arithmetic, is_item, tensors_in
from ...frontends.pytorch.lowering import Lowering
from ...frontends.pytorch.sizes import SizeValues, formula_of, symbols_in
from ...runtime.errors import Error
from ...runtime.pytorch.memory import device_of
from .capacities import can_be_size, run_time_sizes
from .options import BackendOptions
from .segment import CompiledSegment
from .subgraph import Subgraph


def split(
    module: GraphModule, weights: Collection[Node], options: BackendOptions
) -> tuple[GraphModule, dict[str, str]]:
    """A graph that calls the segments; and each operator left to PyTorch, with any special cause."""
    graph = module.graph
    sources = _symbol_sources(graph)
    expansions, unsupported = _survey(graph, sources)
    weights = {
        node
        for node in (*weights, *graph.find_nodes(op="get_attr"))
        if isinstance(fake := example(node), torch.Tensor) and not symbols_in([fake]) and fake.numel()
    }
    free = _free_nodes(graph, expansions, weights)
    levels = _levels(graph, expansions, free)
    outer = _OuterGraph(graph)
    for level in sorted(levels):
        if level % 2:
            for node in levels[level]:
                outer.copy(node)
            continue
        subgraph = _subgraph(graph, levels[level], expansions, free, weights)
        if subgraph.outputs or any(example(node) is None for node in subgraph.nodes):
            share = len(levels[level]) / sum(len(nodes) for each, nodes in levels.items() if not each % 2)
            outer.call(CompiledSegment(subgraph, options.share(share)), subgraph, sources)
    outer.copy(graph.output_node())
    return GraphModule(module, outer.graph), unsupported


def _symbol_sources(graph: Graph) -> dict[sympy.Symbol, tuple[Node, int | None]]:
    """For each size, an input that is that number, or else an input and the axis with that extent."""
    sources: dict[sympy.Symbol, tuple[Node, int | None]] = {}
    for node in graph.find_nodes(op="placeholder"):
        value = example(node)
        numbers = dict(enumerate(value.shape)) if isinstance(value, torch.Tensor) else {None: value}
        for axis, number in numbers.items():
            if isinstance(number, torch.SymInt) and formula_of(number).is_Symbol and can_be_size(number):
                sources.setdefault(formula_of(number), (node, axis))
    return sources


def _survey(
    graph: Graph, sources: Mapping[sympy.Symbol, tuple[Node, int | None]]
) -> tuple[dict[Node, Expansion], dict[str, str]]:
    """Try to lower each node by itself. Nodes that are alike are tried once."""
    calls = [each for each in graph.nodes if each.op == "call_function" and not is_arithmetic(each)]
    expansions = {node: expand(node) for node in calls if isinstance(node.target, OpOverload)}
    numbers = {
        each: example(node) if axis is None else example(node).shape[axis]
        for each, (node, axis) in sources.items()
    }
    hints = {symbol: min(max(number.node.hint, 0), limits.EXTENT) for symbol, number in numbers.items()}
    sizes = SizeValues(run_time_sizes(numbers, hints, hints, calls))
    addresses_memory = any("_strided" in str(node.target) for node in calls)
    device = device_of(tensors_in([example(each) for each in calls]))
    causes: dict[str, str | None] = {}
    unsupported = {}
    for node in calls:
        if is_item(node):
            continue
        if node not in expansions or not expansions[node].is_lowered:
            cause: str | None = ""
        elif any(each.device != device for each in tensors_in(expansions[node].result)):
            cause = f"its result is not on {device}, where the rest of the graph runs."
        elif (
            missing := symbols_in(tree_leaves([example(each) for each in (node, *node.all_input_nodes)]))
            - sources.keys()
        ):
            cause = f"it depends on {min(map(str, missing))}, which is no size of an input."
        elif (
            addresses_memory and not _is_view(node) and not all(map(_fills_memory, tensors_in(example(node))))
        ):
            cause = "the gaps in its result's memory may be read."
        else:
            if (text := Subgraph.text_of(node, {})) not in causes:
                causes[text] = _refusal(node, expansions[node], sizes)
            cause = causes[text]
        if cause is not None:
            unsupported[str(node.target)] = cause
            expansions.pop(node, None)
    return expansions, unsupported


def _refusal(node: Node, expansion: Expansion, sizes: SizeValues) -> str | None:
    lowering = Lowering(sizes)
    try:
        for source in node.all_input_nodes:
            if isinstance(fake := example(source), torch.Tensor):
                lowering.values[source] = lowering.input(source.name, fake)
        lowering.add(node, expansion)
    except Error as error:
        return str(error).partition("\n")[0]
    return None


def _fills_memory(tensor: torch.Tensor) -> bool:
    starts_at_0 = statically_known_true(tensor.storage_offset() == 0)
    return bool(is_non_overlapping_and_dense_or_false(tensor) and starts_at_0)


def _is_view(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.is_view


def _free_nodes(graph: Graph, expansions: Collection[Node], weights: Collection[Node]) -> set[Node]:
    """The nodes that belong nowhere."""
    free, constant = set(), set(weights)
    for node in graph.nodes:
        sources = node.all_input_nodes
        is_lowered = node in expansions and example(node) is not None
        if is_arithmetic(node) or ((is_lowered or is_item(node)) and constant.issuperset(sources)):
            constant.add(node)
        is_view = (is_lowered and _is_view(node)) or (is_item(node) and sources[0] in free)
        if node.op == "call_function" and (node in constant or is_view):
            free.add(node)
    return free


def _levels(graph: Graph, expansions: Collection[Node], free: Collection[Node]) -> dict[int, list[Node]]:
    """Even levels are segments, and PyTorch runs the odd ones. Each node is on the first that it can be.

    PyTorch's nodes keep their order, since they may draw random numbers or have other effects.
    """
    level_of: dict[Node, int] = {}
    levels, latest = defaultdict(list), -1
    for node in graph.nodes:
        level = max((level_of[source] for source in node.all_input_nodes), default=-1)
        if node.op == "call_function" and node not in free:
            if node in expansions:
                level += level % 2
            elif not is_item(node):
                level = latest = max(level | 1, latest)
            levels[level].append(node)
        level_of[node] = level
    return levels


def _subgraph(
    graph: Graph,
    own: Collection[Node],
    expansions: Mapping[Node, Expansion],
    free: Collection[Node],
    weights: Collection[Node],
) -> Subgraph:
    members, inputs, stack = set(own), set(), list(own)
    while stack:
        for source in stack.pop().all_input_nodes:
            if source in members or is_arithmetic(source):
                continue
            if source in free:
                members.add(source)
                stack.append(source)
            else:
                inputs.add(source)
    # A node leaves the segment if a node outside reads it, directly or through free nodes.
    needed, inside = set(), set(own)
    for node in reversed(graph.nodes):
        if (node in needed and node in free) or (node not in free and node not in inside):
            needed.update(node.all_input_nodes)
    return Subgraph(
        [node for node in graph.nodes if node in members],
        expansions,
        [node for node in graph.nodes if node in inputs],
        inputs.intersection(weights),
        [node for node in own if node in needed],
    )


class _OuterGraph:
    """The graph that PyTorch runs. A free node is copied into it when something there first needs it."""

    def __init__(self, original: Graph) -> None:
        self.graph = Graph()
        self._order = {node: position for position, node in enumerate(original.nodes)}
        self._copies = {node: self.graph.node_copy(node) for node in original.find_nodes(op="placeholder")}

    def copy(self, node: Node) -> Node:
        missing, stack = set(), [node]
        while stack:
            if (each := stack.pop()) not in self._copies and each not in missing:
                missing.add(each)
                stack += each.all_input_nodes
        for each in sorted(missing, key=self._order.__getitem__):
            self._copies[each] = self.graph.node_copy(each, self._copies.__getitem__)
        return self._copies[node]

    def call(
        self,
        segment: CompiledSegment,
        subgraph: Subgraph,
        sources: Mapping[sympy.Symbol, tuple[Node, int | None]],
    ) -> None:
        sizes = [
            self.copy(node) if axis is None else self.graph.call_method("size", (self.copy(node), axis))
            for node, axis in map(sources.__getitem__, subgraph.symbols)
        ]
        tensors = list(map(self.copy, subgraph.inputs))

        def kernelfarm_segment(tensors: list[torch.Tensor], sizes: tuple[int, ...]) -> list[torch.Tensor]:
            return segment(tensors, sizes)

        results = self.graph.call_function(kernelfarm_segment, (tensors, tuple(sizes)))
        for position, node in enumerate(subgraph.outputs):
            self._copies[node] = self.graph.call_function(operator.getitem, (results, position))
