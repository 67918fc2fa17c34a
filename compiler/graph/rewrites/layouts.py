"""Choosing the order in which each stage stores its axes.

A register tile wants its vectors along the axis that indexes the weights: the filters of a convolution, or
the channels of a depthwise one. So that axis goes innermost, which for an image is channels last (NHWC).
Every other stage starts with the order of its largest source, so nothing between convolutions transposes.
A reader that wants another innermost dimension than its source has converts as it reads. A local search over
the whole graph then changes elementwise stages' orders while that lowers the count of converted elements.
"""

from ...language.expression import Index, Load, load_at, substitute, variables
from ...language.linear import Variable
from ...language.sizes import is_sized
from ...language.tensor import Tensor, define
from ..graph import Graph
from ..rewriting import Rewriter, redefined
from ..structure import FEWEST_FEATURES, divisions, is_heavy, is_product, size, weight_loads, wraps_around

# A reduction reads each element several times, and has its registers full.
_CONVERTING_IN_A_SUM = 3
_SWEEPS = 2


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
    layouts, rewriter = _Layouts(graph), Rewriter(graph)
    for old in graph.stages:
        stage, order = rewriter.updated(old), layouts.order(old)
        axes, reduced = tuple(old.axes[dimension] for dimension in order), layouts.reduction_order(old)
        if old.is_ordered or old in graph.steps or (axes, reduced) == (old.axes, old.reduce_axes):
            rewriter.store(old, stage)
        else:
            rewriter.store(old, redefined(stage, axes=axes, reduce_axes=reduced), order)
    return rewriter.finish()


class _Layouts:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._orders: dict[Tensor, tuple[int, ...]] = {}
        movable = [
            each
            for each in graph.stages
            if not (each.is_ordered or each in graph.steps or each in graph.results)
        ]
        for stage in movable:
            self._orders[stage] = tuple(map(stage.axes.index, self._first_order(stage)))
        # A reshape is an alias only in the order that it has now.
        reshapes = {each for each in graph.stages if any(map(wraps_around, each.loads))}
        free = [
            each
            for each in reversed(movable)
            if not each.reduction and reshapes.isdisjoint([each, *graph.readers[each]])
        ]
        for _ in range(_SWEEPS):
            for stage in free:
                self._improve(stage)

    def order(self, tensor: Tensor) -> tuple[int, ...]:
        """Its dimensions, outermost first."""
        return self._orders.get(tensor) or tuple(range(len(tensor.shape)))

    def reduction_order(self, stage: Tensor) -> tuple[Variable, ...]:
        return self._in_memory_order(stage.reduce_axes, self._largest_source(stage))

    def _first_order(self, stage: Tensor) -> tuple[Variable, ...]:
        if not (is_heavy(stage) and is_product(stage)):
            return self._in_memory_order(stage.axes, self._largest_source(stage))
        weights = weight_loads(self._graph, stage)
        features = [axis for axis in stage.axes if any(axis in load.variables for load in weights)]
        innermost = max(reversed(features), key=lambda axis: axis.capacity, default=None)
        if innermost is None or innermost.capacity < FEWEST_FEATURES:
            return stage.axes
        return (*(axis for axis in stage.axes if axis is not innermost), innermost)

    def _improve(self, stage: Tensor) -> None:
        """Try as its innermost dimension each that a reader wants."""
        present = self.order(stage)
        reads = [
            (each, load) for each in self._graph.readers[stage] for load in each.loads if load.tensor is stage
        ]
        wanted = sorted(
            {each for read in reads if (each := self._wanted(*read)) is not None} - {*present[-1:]}
        )

        def converted(order: tuple[int, ...]) -> int:
            self._orders[stage] = order
            return sum(self._converted(*read) for read in (*reads, *((stage, load) for load in stage.loads)))

        others = [(*(each for each in present if each != last), last) for last in wanted]
        self._orders[stage] = min([present, *others], key=converted) if others else present

    def _converted(self, reader: Tensor, load: Load) -> int:
        if load.tensor in self._graph.weights or self._wanted(reader, load) in (
            None,
            *self.order(load.tensor)[-1:],
        ):
            return 0
        return size(load.tensor) * (_CONVERTING_IN_A_SUM if reader.reduction else 1)

    def _wanted(self, reader: Tensor, load: Load) -> int | None:
        """The dimension of a source along which its reader's last axis steps, or else its longest sum."""
        is_layer = is_heavy(reader) and (weight_loads(self._graph, reader) or not is_product(reader))
        if not reader.axes or (reader.reduction and not is_layer):
            return None
        axis = reader.axes[self.order(reader)[-1]]
        if axis not in load.variables:
            axis = max(reader.reduce_axes, key=lambda each: each.capacity, default=axis)
        steps = (number for number, form in enumerate(load.forms) if form and form.stride(axis) == 1)
        return next(steps, None) if axis.capacity >= FEWEST_FEATURES else None

    def _largest_source(self, stage: Tensor) -> Load | None:
        """Between equals, a stage goes before an input, whose layout was never chosen."""
        loads = [load for load in stage.loads if load.tensor not in self._graph.weights]
        return max(loads, key=lambda load: (size(load.tensor), load.tensor.body is not None), default=None)

    def _in_memory_order(self, axes: tuple[Variable, ...], load: Load | None) -> tuple[Variable, ...]:
        """The axes as the load lays them out, outermost first; or as they are, if it leaves one out."""
        if load is None or not load.variables.issuperset(axes):
            return axes
        indices = [load.operands[dimension] for dimension in self.order(load.tensor)]

        def depth(axis: Variable) -> tuple[int, int]:
            position = max(number for number, index in enumerate(indices) if axis in variables(index))
            index = indices[position]
            return position, -abs(index.form.terms.get(axis, 1)) if isinstance(index, Index) else -1

        return tuple(sorted(axes, key=depth))
