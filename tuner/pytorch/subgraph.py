"""The nodes of one segment: as a model, as text for the cache, and run in PyTorch."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import sympy
import torch
from torch.fx import Node, map_arg
from torch.utils._pytree import tree_leaves, tree_map

from ...frontends.model import Model
from ...frontends.pytorch.expansion import Expansion, example, is_item
from ...frontends.pytorch.lowering import Lowering, array_of, blamed
from ...frontends.pytorch.sizes import SYMBOLIC, SizeValues, formula_of, symbols_in
from ...runtime.errors import Error
from ...runtime.pytorch.memory import device_of


@dataclass(frozen=True, eq=False)
class Subgraph:
    #: Producers first.
    nodes: Sequence[Node]
    expansions: Mapping[Node, Expansion]
    #: The tensors that it reads from outside, and those of them that seldom change.
    inputs: Sequence[Node]
    weights: Collection[Node]
    outputs: Sequence[Node]

    @cached_property
    def numbers(self) -> dict[sympy.Symbol, torch.SymInt]:
        """For each size that it depends on, some number that does. That knows the size's bounds."""
        values = tree_leaves([example(each) for node in self.nodes for each in (node, *node.all_input_nodes)])
        flat = (
            n for each in values for n in ((*each.shape, *each.stride()) if torch.is_tensor(each) else [each])
        )
        return {symbol: number for number in flat for symbol in sorted(symbols_in([number]), key=str)}

    @cached_property
    def device(self) -> torch.device:
        """Where it runs. An input may be elsewhere, as a number that is wrapped in a tensor is."""
        return device_of(tree_leaves([example(each) for each in (*self.outputs, *self.nodes, *self.inputs)]))

    @cached_property
    def symbols(self) -> list[sympy.Symbol]:
        return list(self.numbers)

    @cached_property
    def text(self) -> str:
        """All that decides what it computes, but for the values of its inputs."""
        places = {node: position for position, node in enumerate((*self.inputs, *self.nodes))}
        lines = [
            *(_described(example(node)) for node in self.inputs),
            *(self.text_of(node, places) for node in self.nodes),
        ]
        return "\n".join([*lines, str([places[node] for node in self.outputs])])

    @staticmethod
    def text_of(node: Node, places: Mapping[Node, int]) -> str:
        arguments = map_arg(
            (node.args, node.kwargs), lambda each: (places.get(each), _described(example(each)))
        )
        used = [item.args[1] for item in node.users if is_item(item) and item.users]
        return f"{node.target}{arguments!r} {used} {_described(example(node))}"

    def model(self, sizes: SizeValues, weights: Mapping[int, torch.Tensor]) -> Model:
        """`weights` are by position among the inputs. The rest, and the outputs, are in `memory_order`."""
        lowering = Lowering(sizes)
        for position, node in enumerate(self.inputs):
            if position in weights:
                lowering.values[node] = lowering.builder.weight(
                    array_of(weights[position], node.name), node.name
                )
            else:
                lowering.values[node] = lowering.input(f"input{position}", example(node), memory_order(node))
        for node in self.nodes:
            try:
                lowering.add_item(node) if is_item(node) else lowering.add(node, self.expansions[node])
            except Error as error:
                raise blamed(error, node) from error.__cause__
        outputs = {}
        for position, node in enumerate(self.outputs):
            outputs[f"output{position}"] = lowering.output(node, memory_order(node))
        return Model._of(lowering.builder.finish("graph", outputs))

    def run_eagerly(self, tensors: Sequence[torch.Tensor], sizes: SizeValues) -> list[torch.Tensor]:
        values = dict(zip(self.inputs, tensors, strict=True))
        for node in self.nodes:
            positional, named = map_arg(
                (node.args, node.kwargs),
                lambda each: values[each] if each in values else sizes.value(example(each)),
            )
            values[node] = node.target(*positional, **named)
        return [values[node] for node in self.outputs]


def memory_order(node: Node) -> list[int] | None:
    """A tensor's axes from the outermost in memory to the innermost, unless that is how they stand anyway."""
    fake = example(node)
    shape, strides = (
        [n.node.hint if isinstance(n, SYMBOLIC) else n for n in each] for each in (fake.shape, fake.stride())
    )
    long = [axis for axis, extent in enumerate(shape) if extent > 1]
    moved = iter(sorted(long, key=lambda axis: -strides[axis]))
    order = [next(moved) if axis in long else axis for axis in range(len(shape))]
    return None if order == sorted(order) or 0 in shape or 0 in strides else order


def _described(value: Any) -> str:
    def plain(each: Any) -> Any:
        if isinstance(each, torch.Tensor):
            return (
                each.dtype,
                each.device,
                each.layout,
                *map(plain, (*each.shape, *each.stride(), each.storage_offset())),
            )
        return formula_of(each) if isinstance(each, SYMBOLIC) else each

    return repr(tree_map(plain, value))
