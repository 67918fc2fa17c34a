"""A graph while it is imported: its weights, and which of its tensors are known before any call."""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...compiler.graph.graph import Graph, Origin
from ...compiler.language.ordered.recurrences import needs
from ...compiler.language.promotion import as_dtype
from ...compiler.language.tensor import Tensor, placeholder, producers_first
from ...compiler.reference import evaluate_stage
from ...runtime.dtypes import DType
from ...runtime.errors import DefinitionError
from ...runtime.module.arguments import Array
from ...runtime.module.manifest import Parameter
from . import limits


def size_of(tensor: Tensor) -> int:
    return math.prod(tensor.shape)


class GraphBuilder:
    """Every value is a tensor. A constant is a weight, or a stage that reads only constants.

    The language has no empty tensors, so one is always a weight here, and no stage may read it.
    """

    def __init__(self) -> None:
        self.assertions: dict[Tensor, str] = {}
        self._inputs: list[Tensor] = []
        #: The value of each weight, and of each constant stage that has been asked for.
        self._values: dict[Tensor, Array] = {}
        self._is_constant: dict[Tensor, bool] = {}
        self._origins: dict[Tensor, frozenset[Origin]] = {}

    def input(self, name: str, shape: tuple[int, ...], dtype: DType) -> Tensor:
        if 0 in shape:
            self._inputs.append(Tensor(name, shape, dtype))
            return self.weight(np.empty(shape, dtype.numpy))
        self._inputs.append(replace(placeholder(shape, dtype, "the input"), name=name))
        return self._inputs[-1]

    def weight(self, array: Array, name: str = "constant") -> Tensor:
        name, dtype = name if name and name.isprintable() else "constant", as_dtype(array.dtype)
        if array.size:
            tensor = placeholder(array.shape, dtype, name, constant=True)
        else:
            tensor = Tensor(name, array.shape, dtype, constant=True)
        self._values[tensor] = np.require(array, requirements=["C", "A"])
        return tensor

    def is_constant(self, tensor: Tensor) -> bool:
        known = self._is_constant
        for each in _new_tensors([tensor], known):
            is_stage = each.body is not None
            known[each] = all(known[source] for source in each.sources) if is_stage else each in self._values
        return known[tensor]

    def value(self, tensor: Tensor) -> Array:
        """The value of a constant, worked out now if it is a stage."""
        stages = _new_tensors([tensor], self._values)
        last_reader = {source: stage for stage in stages for source in needs(stage)}
        values = {source: self._values[source] for source in last_reader if source in self._values}
        for stage in stages:
            if size_of(stage) * stage.dtype.bytes > limits.FOLDED_BYTES:
                limit = f"{limits.FOLDED_BYTES >> 30} GiB"
                raise DefinitionError(f"a constant of shape {stage.shape} is past the limit of {limit}.")
            values[stage] = evaluate_stage(stage, values)
            for source in needs(stage):
                if last_reader[source] is stage:
                    del values[source]
        if stages:
            self._values[tensor] = values[tensor]
        return self._values[tensor]

    def deciding_value(self, tensor: Tensor) -> Array | None:
        """The value of a tensor that decides a shape, or None if only a call could tell."""
        return self.value(tensor) if self.is_constant(tensor) else None

    def credit(self, results: Iterable[Tensor], origin: Origin) -> None:
        """Record that a node made these tensors, and all behind them that no earlier node made."""
        self._origins.update(dict.fromkeys(_new_tensors(results, self._origins), frozenset({origin})))

    def finish(self, name: str, outputs: Mapping[str, Tensor]) -> Graph:
        tensors = producers_first([*self.assertions, *outputs.values()])
        return Graph(
            name,
            tuple(self._inputs),
            {Parameter(label, each.shape, each.dtype): each for label, each in outputs.items()},
            {each: self._values[each] for each in tensors if each.body is None and each in self._values},
            self.assertions,
            {each: self._origins[each] for each in tensors if each.body is not None},
        )


def _new_tensors(roots: Iterable[Tensor], old: Container[Tensor]) -> Sequence[Tensor]:
    """The roots and all that they read, producers first. The walk stops at old tensors, so it stays short."""
    order: dict[Tensor, None] = {}
    stack = [(tensor, False) for tensor in roots]
    while stack:
        tensor, sources_done = stack.pop()
        if sources_done:
            order[tensor] = None
        elif tensor not in order and tensor not in old:
            stack += [(tensor, True), *((source, False) for source in tensor.sources)]
    return list(order)
