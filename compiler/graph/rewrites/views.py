"""Making views cost nothing.

Most views (transposes, slices, broadcasts, and reshapes that split an axis) are affine index maps, and are
inlined into their readers. A reshape that merges axes would bring `//` and `%` into inner loops, so it stays
a stage until the layouts are known. It then becomes an alias: another shape for the same memory.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from ....runtime.module.manifest import Parameter
from ...language.expression import Constant, Expression, Index, Load, Operation, load_at, substitute
from ...language.linear import Linear, Variable
from ...language.operations import operate
from ...language.ordered.nodes import Previous, Recur, Scatter, Sort
from ...language.sizes import is_size, is_sized, size_variables
from ...language.tensor import Tensor, define
from ..graph import Graph
from ..rewriting import Rewriter, redefined
from ..structure import (
    dense_offset,
    divisions,
    flat_offset,
    gathered,
    keeps_sized_axes,
    size,
    viewed,
    wraps_around,
)
from .constants import constant_tensors

# Views that merge axes are composed with each other up to this many quotients and remainders.
_MOST_DIVISIONS = 16


def copy_outputs(graph: Graph) -> Graph:
    """Give each output a stage of its own, so that only this copy has to keep the row-major layout.

    Most copies later fuse with their producers or become aliases. They stay for an output that is an input,
    a weight or a repeat. State gets no copy, so that its readers find it where it is kept.
    """

    def copy(tensor: Tensor) -> Tensor:
        axes = tuple(Variable(f"i{number}", extent) for number, extent in enumerate(tensor.shape))
        return (
            define("output", axes, load_at(tensor, [axis.form for axis in axes])) if size(tensor) else tensor
        )

    outputs: dict[Parameter, Tensor] = {}
    for output, tensor in graph.outputs.items():
        is_state = output.name in graph.updates and tensor.body is not None
        is_free = tensor not in outputs.values() and tensor not in graph.assertions
        outputs[output] = tensor if is_state and is_free else copy(tensor)
    return replace(graph, outputs=outputs)


def drop_unit_axes(graph: Graph) -> Graph:
    """Remove every axis of extent 1. Reshapes that only add or remove those become identities."""
    rewriter = Rewriter(graph)
    for old in graph.stages:
        new = stage = rewriter.updated(old)
        if isinstance(stage.body, Scatter | Previous | Recur):
            # An update may lie outside even an axis of one element, and a state must keep its carry's shape.
            rewriter.store(old, stage)
            continue
        kept = [number for number, extent in enumerate(stage.shape) if extent != 1]
        axes = tuple(stage.axes[number] for number in kept)
        reduced = [axis for axis in stage.reduce_axes if axis.extent != 1 or isinstance(stage.body, Sort)]
        if stage.reduction and not reduced:
            term, *init = stage.expressions
            new = define(stage.name, axes, operate(stage.reduction.combiner, *init, term) if init else term)
        elif (len(axes), len(reduced)) != (len(stage.axes), len(stage.reduce_axes)):
            new = redefined(stage, axes=axes, reduce_axes=reduced)
        rewriter.store(old, new, kept)
    return rewriter.finish()


def inline_views(graph: Graph) -> Graph:
    rewriter, constants, stored = Rewriter(graph), constant_tensors(graph), {*graph.results, *gathered(graph)}
    for old in graph.stages:
        stage = rewriter.updated(old)
        if (load := viewed(stage)) is not None:
            composes = not wraps_around(load) or all(viewed(each) is not None for each in graph.readers[old])
            # A slice of a weight is folded instead, so that the rest of the weight can be dropped.
            is_slice_of_weight = old in constants and size(stage) < size(load.tensor)
            free = composes and len(divisions(load.forms)) <= _MOST_DIVISIONS and not is_slice_of_weight
        else:
            free = _is_number(stage.expressions[0]) and not stage.reduction
        if free and old not in stored:
            rewriter.inline(old, stage)
        else:
            rewriter.store(old, stage)
    return rewriter.finish()


def _is_number(body: Expression) -> bool:
    """Whether it is a constant, or as cheap to work out from the sizes."""
    while isinstance(body, Operation) and body.name == "cast":
        body = body.operands[0]
    return isinstance(body, Constant) or (isinstance(body, Index) and bool(size_variables(body.form)))


def separate_transposes(graph: Graph) -> Graph:
    """Where a view both reorders elements and merges axes, make it an affine copy and then an alias.

    Joining the heads of an attention is the usual case. The copy then fuses with its producer, which writes
    its results in the order that the alias needs:

        joined[i, k] = heads[k // 64, i, k % 64]      ->      copy[i, h, d] = heads[h, i, d]
                                                              joined[i, k] = copy[i, k // 64, k % 64]
    """
    rewriter = Rewriter(graph)
    for old in graph.stages:
        stage = rewriter.updated(old)
        load = viewed(stage)
        is_both = load is not None and wraps_around(load) and not is_alias(stage)
        if is_both and old not in graph.steps and (split := _split_axes(stage)):
            parts, affine = split
            copy = define(stage.name, tuple(part for axis in stage.axes for part in parts[axis]), affine)
            rewriter.credit(copy, stage)
            index = (_unravelled(axis.form, [part.capacity for part in parts[axis]]) for axis in stage.axes)
            stage = define(stage.name, stage.axes, load_at(copy, [form for forms in index for form in forms]))
        rewriter.store(old, stage)
    return rewriter.finish()


def is_alias(stage: Tensor) -> bool:
    """Whether a stage has the same bytes, in the same order, as its source."""
    if (load := viewed(stage)) is None or size(stage) != size(load.tensor):
        return False
    if not keeps_sized_axes(load, stage.axes):
        return False
    if list(load.forms) == _unravelled(dense_offset(stage.axes), load.tensor.capacity):
        return True
    # A composition of views may spell the same indices in another way.
    if not (split := _split_axes(stage)):
        return False
    parts, affine = split
    return flat_offset(affine) == dense_offset(part for axis in stage.axes for part in parts[axis])


def _split_axes(view: Tensor) -> tuple[dict[Variable, list[Variable]], Load] | None:
    """The parts into which a view's axes split so that it needs no division, and its load over those."""
    if (load := viewed(view)) is None:
        return None
    parts = {axis: [axis] for axis in view.axes}
    while found := divisions(load.forms):
        cuts = (
            (axis, division.divisor // coefficient)
            for division in found
            for axis, coefficient in division.dividend.terms.items()
            if isinstance(axis, Variable) and coefficient > 0 and division.divisor % coefficient == 0
            if not is_sized(axis.extent) and not is_size(axis)
        )
        cut = next(((axis, by) for axis, by in cuts if 1 < by < axis.extent and axis.extent % by == 0), None)
        if cut is None:
            return None
        axis, by = cut
        outer, inner = Variable(f"{axis.name}_outer", axis.extent // by), Variable(f"{axis.name}_inner", by)
        owner = next(each for each in parts.values() if axis in each)
        owner[owner.index(axis) : owner.index(axis) + 1] = outer, inner
        indices = (substitute(index, {axis: outer.form * by + inner.form}) for index in load.operands)
        load = Load(load.tensor, tuple(indices))
    return parts, load


def _unravelled(offset: Linear, shape: Sequence[int]) -> list[Linear]:
    """The indices of the element at an offset in a row-major tensor."""
    return [offset // math.prod(shape[number + 1 :]) % extent for number, extent in enumerate(shape)]
