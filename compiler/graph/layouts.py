"""Choosing the order in which each stage stores its axes.

A register tile wants its vectors along the axis that indexes the weights: the filters of a convolution, or
the channels of a depthwise one. So that axis goes innermost, which for an image is channels last (NHWC).
Every other stage keeps the order of its largest source, so nothing between two convolutions transposes.
"""

from ..language.expression import Index, Load, variables
from ..language.linear import Variable
from ..language.tensor import Tensor
from .graph import Graph
from .rewriting import Rewriter, redefined
from .structure import is_heavy, is_product, size, weight_loads

# Fewer features than this would leave most lanes of a vector empty.
_FEWEST_FEATURES = 8


def choose_layouts(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)
    for old in graph.stages:
        stage = rewriter.updated(old)
        source = _largest_source(graph, stage)
        axes = stage.axes if old in graph.results else _spatial_order(graph, stage, source)
        reduced = _in_memory_order(stage.reduce_axes, source)
        if (axes, reduced) == (stage.axes, stage.reduce_axes):
            rewriter.store(old, stage)
        else:
            new = redefined(stage, axes=axes, reduce_axes=reduced)
            rewriter.store(old, new, [stage.axes.index(axis) for axis in axes])
    return rewriter.finish()


def _spatial_order(graph: Graph, stage: Tensor, source: Load | None) -> tuple[Variable, ...]:
    if not (is_heavy(stage) and is_product(stage)):
        return _in_memory_order(stage.axes, source)
    weights = weight_loads(graph, stage)
    features = [axis for axis in stage.axes if any(axis in load.variables for load in weights)]
    innermost = max(reversed(features), key=lambda axis: axis.extent, default=None)
    if innermost is None or innermost.extent < _FEWEST_FEATURES:
        return stage.axes
    return (*(axis for axis in stage.axes if axis is not innermost), innermost)


def _largest_source(graph: Graph, stage: Tensor) -> Load | None:
    """Between equals, a stage goes before an input, whose layout was never chosen."""
    loads = [load for load in stage.loads if load.tensor not in graph.weights]
    return max(loads, key=lambda load: (size(load.tensor), load.tensor.body is not None), default=None)


def _in_memory_order(axes: tuple[Variable, ...], load: Load | None) -> tuple[Variable, ...]:
    """The axes as the load lays them out, outermost first; or as they are, if it leaves one out."""
    if load is None or not load.variables.issuperset(axes):
        return axes

    def depth(axis: Variable) -> tuple[int, int]:
        dimension = max(number for number, index in enumerate(load.operands) if axis in variables(index))
        index = load.operands[dimension]
        return dimension, -abs(index.form.terms.get(axis, 1)) if isinstance(index, Index) else -1

    return tuple(sorted(axes, key=depth))
