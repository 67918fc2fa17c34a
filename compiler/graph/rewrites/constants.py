"""Doing at compile time all the work that depends on weights alone."""

from ...analysis.constants import is_constant
from ...language.tensor import Tensor
from ...reference import evaluate_stage
from ..graph import Graph
from ..rewriting import Rewriter


def constant_tensors(graph: Graph) -> set[Tensor]:
    """The weights, and the stages that read nothing else. A call must still write its results."""
    constants = set(graph.weights)
    for stage in graph.stages:
        if is_constant(stage, constants) and stage not in graph.results:
            constants.add(stage)
    return constants


def fold_constants(graph: Graph) -> Graph:
    """Evaluate the constant stages, and make weights of those that a call reads."""
    rewriter, constants, values = Rewriter(graph), constant_tensors(graph), dict(graph.weights)
    for stage in graph.stages:
        if stage not in constants:
            rewriter.store(stage, rewriter.updated(stage))
            continue
        values[stage] = evaluate_stage(stage, values)
        if not constants.issuperset(graph.readers[stage]):
            rewriter.store(stage, rewriter.add_weight(stage.name, values[stage], like=stage))
        for source in stage.sources:
            if graph.readers[source][-1] is stage:
                del values[source]
    return rewriter.finish()
