"""A model as the compiler sees it: stages as in a workload, with values for the weights."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ...runtime.module.arguments import Array
from ...runtime.module.manifest import Parameter
from ..language.ordered.recurrences import needs, steps_among
from ..language.tensor import Tensor, producers_first
from ..reference import evaluate_stage


@dataclass(frozen=True, order=True)
class Origin:
    """The node of a model's file that a stage came from."""

    position: int
    name: str
    operator: str


@dataclass(frozen=True, eq=False)
class Graph:
    name: str
    #: Placeholders. One with no elements is never read.
    inputs: tuple[Tensor, ...]
    #: What the caller sees of each output, and the tensor with those bytes. Rewrites may change its shape.
    outputs: Mapping[Parameter, Tensor]
    #: The value of every other placeholder.
    weights: Mapping[Tensor, Array]
    #: Boolean scalars that must be true in every call, each with the message of the error if it is not.
    assertions: Mapping[Tensor, str] = field(default_factory=dict)
    origins: Mapping[Tensor, frozenset[Origin]] = field(default_factory=dict)

    @cached_property
    def results(self) -> dict[Tensor, None]:
        """What a call must compute, as an ordered set."""
        return dict.fromkeys((*self.assertions, *self.outputs.values()))

    @cached_property
    def tensors(self) -> list[Tensor]:
        """All that the results depend on, producers first."""
        return producers_first(self.results)

    @cached_property
    def stages(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.body is not None]

    @cached_property
    def readers(self) -> Mapping[Tensor, list[Tensor]]:
        readers = defaultdict(list)
        for stage in self.stages:
            for source in stage.sources:
                readers[source].append(stage)
        return readers

    @cached_property
    def steps(self) -> Mapping[Tensor, Tensor]:
        """The stages that a recurrence computes in each of its steps, each with that recurrence."""
        return steps_among(self.stages)

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        """The outputs by the NumPy reference. It does not test the assertions."""
        values = {**self.weights, **dict(zip(self.inputs, inputs, strict=True))}
        last_reader = {source: stage for stage in self.stages for source in needs(stage)}
        for stage in self.stages:
            values[stage] = evaluate_stage(stage, values)
            for source in needs(stage):
                if last_reader[source] is stage and source not in self.results:
                    del values[source]
        return [values[tensor].reshape(output.shape) for output, tensor in self.outputs.items()]
