"""Fusing elementwise stages with each other, and pairing them with the reductions that they finish."""

import math

from ...analysis.dataflow import Uses
from ...language.expression import Load, load_at, nodes, rewrite, substitute
from ...language.tensor import Tensor
from ..graph import Graph
from ..rewriting import Rewriter, axis_values, redefined
from ..structure import FEWEST_FEATURES, divisions, flat_offset, is_heavy, keeps_sized_axes, size
from .views import is_alias

# Fusion stops before one stage passes this many nodes, past which it would spill registers.
_LARGEST_STAGE = 200


def fuse_elementwise(graph: Graph) -> Graph:
    """Inline each elementwise stage whose values are all used once, by one other elementwise stage.

    An activation is then one stage, whether its file gave it as one node or as nine.
    """
    uses, inlined, sizes = Uses(), set(), {}
    for stage in reversed(graph.stages):
        reads, sizes[stage] = uses.of(stage), len(nodes(*stage.expressions))
        stays = stage.reduction or stage.is_ordered or stage in graph.results
        if len(reads) == 1 and not (stays or is_alias(stage)):
            reader, forms = reads[0].reader, reads[0].forms
            is_once = not reader.reduction and size(reader) <= size(stage)
            is_affine = None not in forms and not divisions(forms)
            if is_once and is_affine and sizes[reader] + sizes[stage] <= _LARGEST_STAGE:
                inlined.add(stage)
                sizes[reader] += sizes[stage]
        (uses.add_inlined if stage in inlined else uses.add_stored)(stage, stage)
    rewriter = Rewriter(graph)
    for stage in graph.stages:
        (rewriter.inline if stage in inlined else rewriter.store)(stage, rewriter.updated(stage))
    return rewriter.finish()


def find_epilogues(graph: Graph) -> dict[Tensor, Tensor]:
    """For an elementwise stage, a heavy reduction that it alone reads, one element for each of its own.

    Of two such reductions, as where a residual joins, it takes the later: the earlier is stored by then.
    """
    epilogues = {}
    for stage in filter(is_heavy, graph.stages):
        readers = graph.readers[stage]
        if len(readers) == 1 and not readers[0].reduction and stage not in graph.results:
            first, *others = (load for load in readers[0].loads if load.tensor is stage)
            is_paired = _is_one_to_one(first, readers[0]) and all(
                load.forms == first.forms for load in others
            )
            is_paired &= not readers[0].is_ordered and graph.steps.get(stage) is graph.steps.get(readers[0])
            if is_paired and not _shortens_vectors(stage, readers[0]):
                epilogues[readers[0]] = stage
    return epilogues


def _shortens_vectors(reduction: Tensor, epilogue: Tensor) -> bool:
    """Whether the epilogue splits the reduction's axes and ends in a short one, as a pixel shuffle does."""
    is_split = len(epilogue.shape) > len(reduction.shape) > 0
    return is_split and epilogue.capacity[-1] < FEWEST_FEATURES <= reduction.capacity[-1] // 2


def align_epilogues(graph: Graph) -> Graph:
    """Redefine each reduction over the axes of its epilogue, which absorbs any transpose between the two."""
    rewriter, epilogues = Rewriter(graph), find_epilogues(graph)
    for old in graph.stages:
        new = stage = rewriter.updated(old)
        if old in epilogues:
            reduction = rewriter.successor(epilogues[old])
            new, aligned = _aligned(stage, reduction)
            rewriter.credit(aligned, reduction)
        rewriter.store(old, new)
    return rewriter.finish()


def _aligned(epilogue: Tensor, reduction: Tensor) -> tuple[Tensor, Tensor]:
    values = axis_values(reduction, next(load for load in epilogue.loads if load.tensor is reduction))
    aligned = redefined(reduction, lambda part: substitute(part, values), axes=epilogue.axes)
    total = load_at(aligned, [axis.form for axis in epilogue.axes])
    return redefined(
        epilogue,
        lambda body: rewrite(
            body, lambda node: total if isinstance(node, Load) and node.tensor is reduction else node
        ),
    ), aligned


def _is_one_to_one(load: Load, reader: Tensor) -> bool:
    """Whether the reader's elements and the tensor's are the same, up to a permutation and splits of axes."""
    if (offset := flat_offset(load)) is None or size(reader) != size(load.tensor):
        return False
    inner_first = sorted(reader.axes, key=lambda axis: offset.terms.get(axis, 0))
    return keeps_sized_axes(load, inner_first[::-1]) and all(
        offset.terms.get(axis) == math.prod(inner.capacity for inner in inner_first[:number])
        for number, axis in enumerate(inner_first)
    )
