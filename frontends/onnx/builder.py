"""A graph while it is imported: its weights, and which of its tensors are known before any call."""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...compiler.graph.graph import Graph, Origin
from ...compiler.graph.sized.state import checked_state
from ...compiler.language.linear import Extent
from ...compiler.language.ordered.recurrences import needs
from ...compiler.language.promotion import as_dtype
from ...compiler.language.sizes import capacity
from ...compiler.language.tensor import Tensor, placeholder, producers_first
from ...compiler.nn.comparing import Comparer
from ...compiler.reference import evaluate_stage
from ...runtime.dtypes import DType
from ...runtime.errors import ArgumentError, DefinitionError, suggest
from ...runtime.module.arguments import Array
from ...runtime.module.manifest import Parameter
from ...runtime.text import escaped
from . import limits
from .symbolic.evaluation import MOST_ELEMENTS, Evaluator, Unknown, tensor_of


def size_of(tensor: Tensor) -> int:
    """The most elements that it can have."""
    return math.prod(tensor.capacity)


def empty(shape: Sequence[Extent], dtype: DType) -> Tensor:
    """A weight with no elements, which needs no value. Its other extents may be sizes."""
    if min(map(capacity, shape)) < 0:
        raise DefinitionError(f"the shape {list(shape)} has a negative extent.")
    return Tensor("constant", tuple(shape), dtype, constant=True)


class GraphBuilder:
    """Every value is a tensor. A constant is a weight, or a stage that reads only constants and no size.

    The language has no empty tensors, so one is always a weight here, and no stage may read it.
    """

    def __init__(self) -> None:
        self.assertions: dict[Tensor, str] = {}
        #: It holds what has been assumed of the run-time sizes.
        self.comparer = Comparer()
        #: For each result of a ReduceSum, its terms, its axes and whether it kept them.
        self.sums: dict[Tensor, tuple[Tensor, Sequence[int], bool]] = {}
        self._inputs: list[Tensor] = []
        #: The value of each weight, and of each constant stage that has been asked for.
        self._values: dict[Tensor, Array] = {}
        self._is_constant: dict[Tensor, bool] = {}
        self._reads_inputs: dict[Tensor, bool] = {}
        self._origins: dict[Tensor, frozenset[Origin]] = {}
        self._evaluator = Evaluator(self.known)

    def input(self, name: str, shape: tuple[Extent, ...], dtype: DType) -> Tensor:
        if 0 in shape:
            self._inputs.append(Tensor(name, shape, dtype))
            return self.adopted(empty(shape, dtype))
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

    def adopted(self, tensor: Tensor) -> Tensor:
        """An operator's result. If it came from `empty`, it is now a weight."""
        if 0 in tensor.shape:
            self._values[tensor] = np.empty(tensor.capacity, tensor.dtype.numpy)
        return tensor

    def is_constant(self, tensor: Tensor) -> bool:
        known = self._is_constant
        for each in _new_tensors([tensor], known):
            if each.body is None:
                known[each] = each in self._values
            else:
                known[each] = all(known[source] for source in each.sources) and not each.sizes
        return known[tensor]

    def reads_inputs(self, tensor: Tensor) -> bool:
        """Whether it depends on the values of the model's inputs, and not only on their shapes."""
        known = self._reads_inputs
        for each in _new_tensors([tensor], known):
            known[each] = any(map(known.get, each.sources)) or (
                each.body is None and each not in self._values
            )
        return known[tensor]

    def known(self, tensor: Tensor) -> Array | None:
        return self.value(tensor) if self.is_constant(tensor) else None

    def simplified(self, stage: Tensor) -> Tensor | Array:
        """A small stage that follows from the sizes, as a constant or as a stage that reads nothing."""
        if size_of(stage) > MOST_ELEMENTS or self.is_constant(stage) or self.reads_inputs(stage):
            return stage
        if isinstance(values := self._evaluator.array(stage), Unknown):
            return stage
        return tensor_of(values, stage.dtype) if values.dtype == object else values

    def symbolic_value(self, tensor: Tensor) -> Array | Unknown:
        """The value of a tensor that reads no input. It may hold sizes, and may rest on new assumptions."""
        return Evaluator(self.known, self.comparer).array(tensor)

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
        return self.known(tensor)

    def credit(self, results: Iterable[Tensor], origin: Origin) -> None:
        """Record that a node made these tensors, and all behind them that no earlier node made."""
        made = _new_tensors(results, self._origins)
        self._origins.update(dict.fromkeys(made, frozenset({origin})))
        # A shape may rest on what a stage requires, even if nothing reads that stage.
        for form in (form for each in made for form in each.requirements):
            self.comparer.assumptions += [] if form in self.comparer.assumptions else [form]

    def finish(self, name: str, outputs: Mapping[str, Tensor], state: Mapping[str, str] = {}) -> Graph:
        tensors = producers_first([*self.assertions, *outputs.values()])
        return Graph(
            name,
            tuple(self._inputs),
            {Parameter(label, each.shape, each.dtype): each for label, each in outputs.items()},
            {each: self._values[each] for each in tensors if each.body is None and each in self._values},
            self.assertions,
            {each: self._origins[each] for each in tensors if each.body is not None},
            self._updates(outputs, state),
            tuple(self.comparer.assumptions),
        )

    def _updates(self, outputs: Mapping[str, Tensor], state: object) -> Mapping[str, Tensor]:
        if not isinstance(state, Mapping):
            raise ArgumentError(f"state must map names of inputs to names of outputs, but is {state!r:.80}.")
        inputs = {each.name: each for each in self._inputs}
        for pair in state.items():
            for name, role, known in zip(pair, ("input", "output"), (inputs, outputs), strict=True):
                if not isinstance(name, str) or name not in known:
                    hint = escaped(suggest(str(name), known))
                    raise ArgumentError(f"state has {name!r:.80}, which is no {role} of the model. {hint}")
        return checked_state([(inputs[old], new, outputs[new]) for old, new in state.items()])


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
