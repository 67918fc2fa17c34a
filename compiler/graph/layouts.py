"""Choosing the order in which each stage stores its axes.

A register tile wants its vectors along the axis that indexes the weights: the filters of a convolution, or
the channels of a depthwise one. So that axis goes innermost, which for an image is channels last (NHWC).
Every other stage keeps the order of its largest source, so nothing between two convolutions transposes.
"""

from ..language.expression import Index, Load, load_at, substitute, variables
from ..language.linear import Variable
from ..language.sizes import is_sized
from ..language.tensor import Tensor, define
from .graph import Graph
from .rewriting import Rewriter, redefined
from .structure import FEWEST_FEATURES, divisions, is_heavy, is_product, size, weight_loads


def split_grouped_axes(graph: Graph) -> Graph:
    """Give a grouped convolution an axis for its groups, where vectors of filters would straddle them.

    With 30 filters to a group, each lane would work out its own `f // 30` and gather its input. The stages
    that read the result merge the two axes again, which costs a division for each element, not each term.
    """
    rewriter = Rewriter(graph)
    for old in graph.stages:
        stage = rewriter.updated(old)
        can_merge = old not in graph.steps and all(
            not reader.reduction and all(None not in load.forms for load in reader.loads)
            for reader in graph.readers[old]
        )
        if not (can_merge and is_heavy(stage) and (grouped := _grouped_axis(graph, stage))):
            rewriter.store(old, stage)
            continue
        axis, width = grouped
        group, member = Variable("group", axis.extent // width), Variable(axis.name, width)
        parts = {group: axis.form // width, member: axis.form % width}
        axes = [part for each in stage.axes for part in (parts if each is axis else [each])]
        values = {axis: group.form * width + member.form}
        split = redefined(stage, lambda part: substitute(part, values), axes=axes)  # noqa: B023
        rewriter.credit(split, stage)
        merged = load_at(split, [parts.get(each, each.form) for each in axes])
        rewriter.inline(old, define(stage.name, stage.axes, merged))
    return rewriter.finish()


def _grouped_axis(graph: Graph, stage: Tensor) -> tuple[Variable, int] | None:
    """An axis of the weights that is divided into groups which fill no whole vectors, and their width."""
    features = {axis for load in weight_loads(graph, stage) for axis in load.variables}
    features = {axis for axis in features if not is_sized(axis.extent)}
    for division in divisions(form for load in stage.loads for form in load.forms):
        for axis in filter(features.__contains__, stage.axes):
            width = division.divisor
            # Two filters to a group, as with a depth multiplier, run well unsplit.
            is_ragged = 2 < width < axis.extent and width % FEWEST_FEATURES
            if division.dividend == axis.form and axis.extent % width == 0 and is_ragged:
                return axis, width
    return None


def choose_layouts(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)
    for old in graph.stages:
        stage = rewriter.updated(old)
        if stage.is_ordered or old in graph.steps:
            rewriter.store(old, stage)
            continue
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
    innermost = max(reversed(features), key=lambda axis: axis.capacity, default=None)
    if innermost is None or innermost.capacity < FEWEST_FEATURES:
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
