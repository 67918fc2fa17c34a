"""Keeping a flattened (batch, length) as a pair of axes.

A reshape that merges a sized axis with others reads at `row // length, row % length`, and the reshape back at
`b * length + i`. Neither is affine, so each would be a gather that nothing fuses with. Here the merged axis
stays in parts, in the reshape and in every stage that carries it along, and both reshapes become identities.
Where a stage does more with such an axis, it keeps the division.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

from ... import limits
from ...language.expression import Expression, Index, Load, NonNegative, Operand, nodes, rewrite
from ...language.functions import clip
from ...language.linear import Extent, Variable
from ...language.printing import expression_text
from ...language.reshaping import exact_quotient, flattened, matching_runs, reshaped_index, unflattened
from ...language.sizes import capacity, is_sized
from ...language.tensor import Tensor, define
from ..graph import Graph
from ..rewriting import Rewriter, redefined
from .pitches import pitched

#: For each dimension of a tensor, the extents of the dimensions that now stand for it.
_Parts = list[tuple[Extent, ...]]


def unflatten_sized_axes(graph: Graph) -> Graph:
    if not graph.sizes:
        return graph
    rewriter, parts = Rewriter(graph), dict[Tensor, _Parts]()
    # A caller's array may be a prefix of a larger one, which has no such parts.
    whole = {tensor for output, tensor in graph.outputs.items() if pitched(output.shape)}
    whole |= {*graph.steps, *(stage for stage in graph.stages if stage.is_ordered)}
    for old in graph.stages:
        if not any(source in parts for source in old.sources) and not _merges_sizes(old):
            rewriter.store(old, rewriter.updated(old))
            continue
        unflatten = _reshape if _is_reshape(old) else _stage
        new, own = unflatten(old, parts, rewriter, old not in whole)
        rewriter.store(old, new)
        if len(new.shape) > len(old.shape):
            parts[old] = own
    return rewriter.finish()


def _merges_sizes(stage: Tensor) -> bool:
    return _is_reshape(stage) and any(
        len(old) > 1 and is_sized(*(stage.shape[axis] for axis in new))
        for old, new in matching_runs(stage.sources[0].shape, stage.shape)
    )


def _is_reshape(stage: Tensor) -> bool:
    load = stage.body
    if (
        not isinstance(load, Load)
        or stage.reduction
        or math.prod(load.tensor.shape) != math.prod(stage.shape)
    ):
        return False
    index = reshaped_index([Index(axis.form) for axis in stage.axes], load.tensor.shape, stage.shape)
    names = {axis.name for axis in stage.axes}
    return len(names) == len(stage.axes) and expression_text(load.tensor[tuple(index)]) == expression_text(
        load
    )


def _reshape(
    old: Tensor, parts: Mapping[Tensor, _Parts], rewriter: Rewriter, may_split: bool
) -> tuple[Tensor, _Parts]:
    source = rewriter.successor(old.sources[0])
    own = _refined(old.shape, source.shape)
    if not may_split or sum(map(len, own)) > limits.RANK:
        own = [(extent,) for extent in old.shape]
    axes = [part for axis, extents in zip(old.axes, own, strict=True) for part in _split(axis, extents)]
    index = reshaped_index([Index(axis.form) for axis in axes], source.shape, [each.extent for each in axes])
    return define(old.name, tuple(axes), source[tuple(index)]), own


def _refined(shape: Sequence[Extent], source: Sequence[Extent]) -> _Parts:
    """The shape with each sized extent cut wherever one of the source's dimensions ends inside it."""
    ends = [math.prod(source[:number]) for number in range(1, len(source))]
    parts, before = [], 1
    for extent in shape:
        own, left = [], extent
        for end in ends if is_sized(extent) else ():
            part = exact_quotient(end, before)
            if (
                part is not None
                and part not in (1, left)
                and (rest := exact_quotient(left, part)) is not None
            ):
                own.append(part)
                before, left = end, rest
        parts.append((*own, left))
        before *= left
    return parts


def _stage(
    old: Tensor, parts: Mapping[Tensor, _Parts], rewriter: Rewriter, may_split: bool
) -> tuple[Tensor, _Parts]:
    split: dict[Variable, list[Variable]] = {}
    for group in (old.axes, old.reduce_axes) if may_split else ():
        found = {axis: _split(axis, _carried_parts(old, axis, parts)) for axis in group}
        split |= found if sum(map(len, found.values())) <= limits.RANK else {}
    by_form = {axis.form: own for axis, own in split.items() if len(own) > 1}

    def indices(given: Expression, extents: Sequence[Extent]) -> Iterable[Operand]:
        if not isinstance(given, Index) or not (own := by_form.get(given.form)):
            return [given] if len(extents) == 1 else unflattened(_inside(given, extents), extents)
        index, own_extents = [Index(each.form) for each in own], [each.extent for each in own]
        if math.prod(extents) == math.prod(own_extents):
            return reshaped_index(index, extents, own_extents)
        return unflattened(flattened(index, own_extents), extents)

    def changed(node: Expression) -> Expression:
        if not isinstance(node, Load):
            return node
        dimensions = parts.get(node.tensor) or [(extent,) for extent in node.tensor.shape]
        pairs = zip(node.operands, dimensions, strict=True)
        return rewriter.successor(node.tensor)[tuple(each for pair in pairs for each in indices(*pair))]

    axes, reduced = (
        [part for axis in group for part in split.get(axis, [axis])] for group in (old.axes, old.reduce_axes)
    )
    own = [tuple(part.extent for part in split.get(axis, [axis])) for axis in old.axes]
    return redefined(old, lambda part: rewrite(part, changed), axes, reduced), own


def _inside(position: Expression, extents: Sequence[Extent]) -> Expression:
    """An index that depends on data is clamped to its dimension, which is not the same as to each part."""
    return position if isinstance(position, Index) else clip(position, 0, math.prod(extents) - 1)


def _carried_parts(stage: Tensor, axis: Variable, parts: Mapping[Tensor, _Parts]) -> Sequence[Extent]:
    """The parts of a dimension that the axis runs along, if the stage uses it only as a whole index."""
    candidates = (
        extents
        for load in stage.loads
        for form, extents in zip(load.forms, parts.get(load.tensor, ()), strict=False)
        if form == axis.form and len(extents) > 1 and math.prod(extents) == axis.extent
    )
    # Only an index of a load is replaced, so the axis may appear nowhere else.
    users = [node for node in nodes(*stage.expressions) if not isinstance(node, Load)]
    values = [*stage.expressions, *(operand for node in users for operand in node.operands)]
    indices = [index for load in stage.loads for index in load.operands]
    is_used_otherwise = any(
        isinstance(node, Index | NonNegative) and axis in node.form.variables
        for node in (*values, *(each for each in indices if getattr(each, "form", None) != axis.form))
    )
    return (
        (axis.extent,)
        if is_used_otherwise or capacity(axis.extent) == 1
        else next(candidates, (axis.extent,))
    )


def _split(axis: Variable, extents: Sequence[Extent]) -> list[Variable]:
    if len(extents) == 1:
        return [axis]
    return [Variable(f"{axis.name}_{number}", extent) for number, extent in enumerate(extents)]
