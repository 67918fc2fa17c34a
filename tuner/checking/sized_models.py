"""The checks of a whole model at each of the run-time sizes that it is tried at."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from ...compiler.graph.graph import Graph
from ...compiler.language.sizes import value_at
from ...compiler.language.tensor import Tensor
from ...runtime.errors import ArgumentError
from ...runtime.module.arguments import Array
from ..units import sizes_text
from .models import ModelCheck, model_inputs
from .sizes import can_evaluate
from .spread import Sizes, large_sizes, resized, small_sizes


@dataclass(frozen=True)
class ModelChecks:
    usual: ModelCheck
    others: tuple[ModelCheck, ...] = ()
    #: The sizes that could not be checked, in words.
    unchecked: str | None = None


def usual_inputs(graph: Graph, given: Mapping[Tensor, Array]) -> list[Array]:
    return _inputs(graph, graph.at({}), given) if graph.sizes else model_inputs(graph, given)


def model_checks(graph: Graph, inputs: list[Array], seconds: float) -> ModelChecks:
    """`inputs` have the usual sizes. The reference may take about `seconds` at the largest ones."""
    if not graph.sizes:
        return ModelChecks(ModelCheck(graph, inputs))

    def allows(sizes: Sizes) -> bool:
        return all(value_at(form, sizes) >= 0 for form in graph.requirements)

    largest, beyond = large_sizes(
        graph.sizes, allows, lambda sizes: can_evaluate(graph.at(sizes).stages, seconds / len(graph.sizes))
    )
    given, others, notes = dict(zip(graph.inputs, inputs, strict=True)), [], [beyond]
    for sizes in small_sizes(graph.sizes, allows) + largest:
        fixed = graph.at(sizes)
        # An empty cache is worth a check. An empty batch gives nothing to compare.
        if all(math.prod(output.shape) for output in fixed.outputs):
            try:
                others.append(ModelCheck(fixed, _inputs(graph, fixed, given), sizes))
            except ArgumentError:
                notes.append(f"no inputs were found that it accepts at {sizes_text(sizes)}")
    usual = ModelCheck(graph.at({}), inputs, {size.name: size.usual for size in graph.sizes})
    return ModelChecks(usual, tuple(others), "; ".join(filter(None, notes)) or None)


def _inputs(graph: Graph, fixed: Graph, given: Mapping[Tensor, Array]) -> list[Array]:
    pairs = zip(graph.inputs, fixed.inputs, strict=True)
    own = {new: resized(given[old], new.shape) for old, new in pairs if old in given and given[old].size}
    return model_inputs(fixed, own)
