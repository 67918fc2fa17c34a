"""What can be told from a graph's nodes alone: their order, their number, and which operators are missing."""

import functools
import graphlib
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx

from ...runtime.errors import DefinitionError
from ...runtime.text import escaped
from . import limits
from .registry import OperatorTable

#: The version of each domain.
Opsets = Mapping[str, int]
#: A model's own functions, by domain, name and overload.
Functions = Mapping[tuple[str, str, str], onnx.FunctionProto]

_MOST_NODES_SHOWN = 3


def domain_of(owner: onnx.NodeProto | onnx.FunctionProto | onnx.OperatorSetIdProto) -> str:
    return "" if owner.domain == "ai.onnx" else owner.domain


def function_key(node: onnx.NodeProto) -> tuple[str, str, str]:
    return domain_of(node), node.op_type, node.overload


def name_of(node: onnx.NodeProto) -> str:
    """A node that has no name goes by its first output's."""
    return str(node.name or next(filter(None, node.output), node.op_type))


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(each): each.version for each in imports}


@functools.lru_cache(maxsize=4096)
def schema_of(domain: str, operator: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(operator, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def _subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (each.g for each in node.attribute if each.HasField("g"))


def names_read(node: onnx.NodeProto) -> list[str]:
    """The names that a node reads: its inputs, and what its subgraphs take from outside."""
    names = [name for name in node.input if name]
    for graph in _subgraphs(node):
        own = {each.name for each in graph.input} | {each.name for each in graph.initializer}
        own.update(each.values.name for each in graph.sparse_initializer)
        own.update(name for inner in graph.node for name in inner.output)
        inside = [name for inner in graph.node for name in names_read(inner)]
        names += [name for name in (*inside, *(each.name for each in graph.output)) if name not in own]
    return names


def needed_nodes(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[str], given: Container[str]
) -> tuple[list[int], set[str]]:
    """The positions of the nodes that the outputs depend on, producers first, and the names that are read."""
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers:
                raise DefinitionError(f"the graph defines {name!r} twice, once in node {name_of(node)!r}.")
            producers[name] = position
    sources: dict[int, list[int]] = {}
    pending = [(name, "the graph's outputs") for name in outputs]
    read = {name for name, _ in pending}
    while pending:
        name, reader = pending.pop()
        if name not in producers:
            if name not in given:
                raise DefinitionError(f"nothing in the graph defines {name!r}, which is needed by {reader}.")
        elif (position := producers[name]) not in sources:
            names, reader = names_read(nodes[position]), f"node {name_of(nodes[position])!r}"
            sources[position] = [producers[each] for each in names if each in producers]
            read.update(names)
            pending += [(each, reader) for each in names]
    if all(source < position for position, own in sources.items() for source in own):
        return sorted(sources), read
    try:
        return list(graphlib.TopologicalSorter(sources).static_order()), read
    except graphlib.CycleError as error:
        cycle = " -> ".join(repr(name_of(nodes[position])) for position in error.args[1][:8])
        raise DefinitionError(f"the graph has a cycle, through the nodes {cycle}.") from None


@dataclass
class Survey:
    """A look at every node before any is imported, so that one error can list all that is missing."""

    functions: Functions
    operators: OperatorTable
    #: The nodes of each operator that is not supported.
    _missing: dict[tuple[str, str], list[str]] = field(default_factory=lambda: defaultdict(list))
    #: One inside a branch does not count until that branch is taken.
    _is_fatal: bool = False
    _function_nodes: dict[tuple[tuple[str, str, str], bool], int] = field(default_factory=dict)

    def check(self, nodes: Sequence[onnx.NodeProto], opsets: Opsets) -> None:
        self._count(nodes, opsets, depth=0, in_branch=False)
        if not self._is_fatal:
            return
        lines = ["these operators are not supported:"]
        for (domain, operator), names in self._missing.items():
            others = len(names) - _MOST_NODES_SHOWN
            shown = ", ".join(map(repr, names[:_MOST_NODES_SHOWN])) + f" and {others} more" * (others > 0)
            lines.append(f"  {operator} of domain {domain or 'ai.onnx'}, in node {shown}")
        example = ".".join(filter(None, map(str, next(iter(self._missing)))))
        lines.append(f"Supply each as a function over tensors, with operators={{{example!r}: function}}.")
        lines.append("Or cut the model before them with onnx.utils.extract_model.")
        raise DefinitionError("\n".join(map(escaped, lines)))

    def _count(self, nodes: Sequence[onnx.NodeProto], opsets: Opsets, depth: int, in_branch: bool) -> int:
        check_nesting(depth)
        count = len(nodes)
        for node in nodes:
            key = function_key(node)
            if key[:2] not in self.operators and (function := self.functions.get(key)):
                if (key, in_branch) not in self._function_nodes:
                    inner = {**opsets, **opsets_of(function.opset_import)}
                    size = self._count(function.node, inner, depth + 1, in_branch)
                    self._function_nodes[key, in_branch] = size
                count += self._function_nodes[key, in_branch]
            elif key[:2] not in self.operators and not has_body(schema_of(*key[:2], opsets.get(key[0], 1))):
                self._missing[key[:2]].append(name_of(node))
                self._is_fatal |= not in_branch
            count += sum(self._count(graph.node, opsets, depth + 1, True) for graph in _subgraphs(node))
            check_node_count(count)
        return count


def has_body(schema: Any) -> bool:
    """Whether the standard defines an operator in terms of others."""
    return schema is not None and bool(schema.has_function or schema.has_context_dependent_function)


def check_node_count(count: int) -> None:
    if count > limits.NODES:
        raise DefinitionError(f"the model is past the limit of {limits.NODES:,} nodes, functions included.")


def check_nesting(depth: int) -> None:
    if depth > limits.NESTING:
        raise DefinitionError(
            f"subgraphs and functions nest past the limit of {limits.NESTING}, or a function calls itself."
        )
