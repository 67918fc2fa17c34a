"""Giving an 8-bit convolution the operand that dot-product instructions take: four channels side by side.

Inner layers have that already. A network's first has three channels, each in a plane of its own.
"""

from ...intrinsics import sum_factors
from ...language.expression import Expression, Index, Load, load_at, substitute
from ...language.functions import cast, if_then_else
from ...language.linear import Variable
from ...language.reductions import Reduction
from ...language.sizes import is_sized
from ...language.tensor import Tensor, define
from ..graph import Graph
from ..rewriting import Rewriter
from ..structure import divisions, is_heavy

_GROUP = 4


def group_channels(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)
    for old in graph.stages:
        stage = rewriter.updated(old)
        rewriter.store(old, stage if old in graph.steps else _with_grouped_channels(graph, stage) or stage)
    return rewriter.finish()


def _with_grouped_channels(graph: Graph, stage: Tensor) -> Tensor | None:
    factors = [each for each in sum_factors(stage) if isinstance(each, Load) and each.dtype.bytes == 1]
    if len(factors) != 2 or len(stage.expressions) > 1 or len(stage.reduce_axes) < 2 or not is_heavy(stage):
        return None
    image, weight = sorted(factors, key=lambda load: load.tensor in graph.weights)
    if weight.tensor not in graph.weights or any(
        None in each.forms or divisions(each.forms) for each in factors
    ):
        return None
    channels = [
        axis for axis in stage.reduce_axes if all(_dimension(load, axis) is not None for load in factors)
    ]
    if len(channels) != 1 or is_sized(channels[0].extent):
        return None
    (channel,) = channels
    if channel.extent % _GROUP == 0 and image.forms[-1] == channel.form:
        return None
    grouped = Variable(channel.name, -(-channel.extent // _GROUP) * _GROUP)
    first, second = (cast(_innermost(load, channel, grouped), stage.dtype) for load in (image, weight))
    over = (*(axis for axis in stage.reduce_axes if axis is not channel), grouped)
    return define(stage.name, stage.axes, first * second, Reduction("sum", over))


def _dimension(load: Load, axis: Variable) -> int | None:
    """The dimension that the axis alone indexes, from end to end."""
    found = [number for number, form in enumerate(load.forms) if form and axis in form.variables]
    is_whole = len(found) == 1 and load.forms[found[0]] == axis.form
    return found[0] if is_whole and load.tensor.shape[found[0]] == axis.extent else None


def _innermost(load: Load, channel: Variable, grouped: Variable) -> Expression:
    """The same element of a copy whose channels are last, and are filled up with zeros."""
    source, dimension = load.tensor, _dimension(load, channel)
    axes = [Variable(f"i{number}", extent) for number, extent in enumerate(source.shape)]
    assert dimension is not None
    axes[dimension] = own = Variable(grouped.name, grouped.extent)
    element: Expression = load_at(source, [axis.form for axis in axes])
    is_padding = any(each.conditional for each in source.loads) and not (
        source.reduction or source.is_ordered
    )
    if source.body is not None and is_padding:
        # One copy pads the image too.
        element = substitute(source.body, {old: new.form for old, new in zip(source.axes, axes, strict=True)})
    element = if_then_else(Index(own.form) < channel.extent, element, cast(0, source.dtype))
    copy = define(source.name, (*axes[:dimension], *axes[dimension + 1 :], own), element)
    return Load(copy, (*load.operands[:dimension], *load.operands[dimension + 1 :], Index(grouped.form)))
