"""A model as the compiler sees it: stages as in a workload, with values for the weights."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property

from ...runtime.errors import ArgumentError
from ...runtime.module.arguments import Array
from ...runtime.module.manifest import Kernel, Parameter
from ...runtime.module.sizes import read_sizes
from ..interface import interface_of
from ..language.linear import Extent, Linear
from ..language.ordered.recurrences import needs, steps_among
from ..language.sizes import Size, extent_at, extent_form, sizes_in
from ..language.specializing import specialize
from ..language.tensor import Tensor, producers_first
from ..reference import evaluate_stage


class Precision(StrEnum):
    """What the operands of a graph's float32 products are rounded to. See precision.py."""

    FLOAT32 = "float32"
    TF32 = "tf32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"

    @staticmethod
    def parse(name: object) -> "Precision":
        if not isinstance(name, str) or name not in tuple(Precision):
            raise ArgumentError(f"the precision must be one of {', '.join(Precision)}, not {name!r:.80}.")
        return Precision(name)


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
    #: Here, unlike in a module, a parameter's shape holds the sizes themselves.
    outputs: Mapping[Parameter, Tensor]
    #: The value of every other placeholder.
    weights: Mapping[Tensor, Array]
    #: Boolean scalars that must be true in every call, each with the message of the error if it is not.
    assertions: Mapping[Tensor, str] = field(default_factory=dict)
    origins: Mapping[Tensor, frozenset[Origin]] = field(default_factory=dict)
    #: For the name of each output that is state, the input whose memory it takes over.
    updates: Mapping[str, Tensor] = field(default_factory=dict)
    #: Forms of sizes that must be at least 0, beyond what the stages themselves require.
    assumptions: tuple[Linear, ...] = ()
    precision: Precision = Precision.FLOAT32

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

    @cached_property
    def sizes(self) -> tuple[Size, ...]:
        """The run-time sizes, in the order of the inputs that give them."""
        found = [size for tensor in (*self.inputs, *self.tensors) for size in tensor.sizes]
        return tuple(Size(each.form) for each in dict.fromkeys([*found, *sizes_in(*self.assumptions)]))

    @cached_property
    def requirements(self) -> tuple[Linear, ...]:
        """What each call must keep at 0 or above. Shapes are sums of extents, so none may be negative."""
        extents = (extent_form(extent) for tensor in (*self.inputs, *self.tensors) for extent in tensor.shape)
        needs = (form for stage in self.stages for form in stage.requirements)
        return tuple(dict.fromkeys(form for form in (*self.assumptions, *needs, *extents) if form.low < 0))

    @cached_property
    def signature(self) -> Kernel:
        """How the model is called: the part of its manifest entry that does not depend on the code."""
        outputs = [Tensor(each.name, each.shape, each.dtype) for each in self.outputs]
        inputs = {each: replace(each, constant=False) for each in self.inputs}
        updates = {each: inputs[self.updates[each.name]] for each in outputs if each.name in self.updates}
        fields = interface_of(list(inputs.values()), outputs, self.sizes, self.requirements, updates)
        return Kernel(self.name, "", **fields)

    def at(self, sizes: Mapping[str, int]) -> "Graph":
        """The graph of one call. It may have empty tensors, and so is only to be evaluated."""
        values: dict[str, Extent] = {each.name: sizes.get(each.name, each.usual) for each in self.sizes}
        copies = specialize(list(dict.fromkeys((*self.inputs, *self.tensors))), values)
        outputs = {
            replace(output, shape=tuple(extent_at(each, values) for each in output.shape)): copies[tensor]
            for output, tensor in self.outputs.items()
        }
        assertions = {copies[tensor]: message for tensor, message in self.assertions.items()}
        inputs = tuple(copies[each] for each in self.inputs)
        return Graph(self.name, inputs, outputs, self.weights, assertions, precision=self.precision)

    def evaluate(self, inputs: Sequence[Array], sizes: Mapping[str, int] = {}) -> list[Array]:
        """The outputs by the NumPy reference. It does not test the assertions.

        Sizes are read from the inputs' shapes. `sizes` gives those that cannot be.
        """
        if self.sizes:
            found = zip(self.sizes, read_sizes(self.signature, inputs, given=sizes), strict=True)
            return self.at({size.name: value for size, value in found}).evaluate(inputs)
        values = {**self.weights, **dict(zip(self.inputs, inputs, strict=True))}
        last_reader = {source: stage for stage in self.stages for source in needs(stage)}
        for stage in self.stages:
            values[stage] = evaluate_stage(stage, values)
            for source in needs(stage):
                if last_reader[source] is stage and source not in self.results:
                    del values[source]
        return [values[tensor].reshape(output.shape) for output, tensor in self.outputs.items()]
