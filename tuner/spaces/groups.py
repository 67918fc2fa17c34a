"""Cutting a workload into groups of stages, each of which would make one ordinary kernel.

A convolution with its padding and its epilogue is a group, and so are a stencil and a softmax. A group's last
stage is its root, and only roots are read by other groups. The search schedules each group by itself first.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...compiler.analysis.dataflow import Use
from ...compiler.analysis.overlap import overlapping_axes
from ...compiler.language.tensor import Tensor
from ...compiler.language.workload import Workload
from .fusion import Fusion
from .variants import find_variant

# A group holds at most this many stored stages, so that one descent can visit all its decisions.
_LARGEST_GROUP = 8


@dataclass(eq=False)
class _Group:
    stages: list[Tensor] = field(default_factory=list)
    #: Whether one of the stages is a product, a sliding window or a stencil.
    reuses: bool = False


def find_roots(workload: Workload, fusion: Fusion, wholes: Sequence[Sequence[Tensor]] = ()) -> list[Tensor]:
    """The root of each group, producers first. Inlined and constant stages go with whoever reads them.

    Each of `wholes` is some stages, producers first, that one rule schedules together.
    """
    if find_variant(workload, fusion):
        return list(workload.outputs)  # One rule schedules all of it.
    reusing = _reusing_stages(workload, fusion)
    shared = {*workload.inputs, *fusion.inlined, *fusion.constants}
    groups: dict[Tensor, _Group] = {}
    for whole in wholes:
        groups.update(dict.fromkeys(whole, _Group(list(reversed(whole)), reuses=True)))
    for tensor in reversed(workload.tensors):
        is_table = not (tensor.sources or tensor.is_ordered or tensor in workload.outputs)
        if tensor in shared or tensor in groups or is_table:
            continue
        stages = [tensor, *filter(None, [fusion.epilogues.get(tensor)]), *fusion.step_of(tensor)]
        reuses, uses = not reusing.isdisjoint(stages), fusion.uses.of(tensor)
        readers = {groups[use.reader] for use in uses}
        group = readers.pop() if len(readers) == 1 and tensor not in workload.outputs else _Group()
        only_copies = tensor in fusion.copies and len(stages) == 1 and not reuses
        if group.stages and not (
            len(group.stages) < _LARGEST_GROUP
            and not tensor.is_ordered
            and all(use.is_linear for use in uses)
            and (only_copies or not (reuses or group.reuses or _ends_an_operator(stages, uses, group)))
        ):
            group = _Group()
        group.stages += stages
        group.reuses |= reuses
        groups.update(dict.fromkeys(stages, group))
    return [tensor for tensor in workload.tensors if tensor in groups and groups[tensor].stages[0] is tensor]


def _ends_an_operator(stages: Sequence[Tensor], uses: Sequence[Use], group: _Group) -> bool:
    """Whether to cut between operators that reuse nothing, as in a chain of pools or of normalisations."""
    if stages[-1].reduction:
        return any(_variables(use) & set(use.reader.reduce_axes) for use in uses)
    # A normalisation makes two passes over its rows. Whole rows that come before those are another's result.
    passes = sum(stage.reduction is not None for stage in group.stages)
    return passes >= 2 and math.prod(stages[0].capacity) >= math.prod(group.stages[0].capacity)


def _reusing_stages(workload: Workload, fusion: Fusion) -> set[Tensor]:
    """The stages that read an operand's elements for several results, and so have a tiling of their own."""
    found = set()
    for tensor in workload.tensors:
        by_reader: dict[Tensor, list[Use]] = defaultdict(list)
        for use in fusion.uses.of(tensor):
            by_reader[use.reader].append(use)
        found |= {reader for reader, uses in by_reader.items() if _is_product(uses) or _is_window(uses)}
    return found


def _is_product(uses: Sequence[Use]) -> bool:
    reader = uses[0].reader
    wide = {axis for axis in reader.axes if axis.capacity > 1}
    return any(_variables(use) & set(reader.reduce_axes) and wide - _variables(use) for use in uses)


def _is_window(uses: Sequence[Use]) -> bool:
    # A single read with no reduction, such as a reshape's, takes one element for each result.
    several = len(uses) > 1 or uses[0].reader.reduction is not None
    return several and any(
        overlapping_axes(uses, dimension)
        for dimension in range(len(uses[0].forms))
        if all((index := use.forms[dimension]) and index.terms for use in uses)
    )


def _variables(use: Use) -> set[object]:
    return {variable for index in use.forms if index for variable in index.variables}
