"""Deciding which stages share a kernel.

A kernel is one of these, and stores one tensor:

- a heavy reduction, with the padding of its input and its elementwise epilogue;
- a chain of statistics and elementwise stages over the same rows, such as a norm or a softmax;
- attention, which is such a chain between two products of activations;
- a scan, a scatter or a sort, with the light stages before it; or a recurrence with its step;
- a depthwise convolution or a pool, with a cheap layer before it (see windows.py);
- elementwise stages.

Stages are visited consumers first, and one can join a kernel only if all its readers are in that kernel. So
kernels form no cycle, and nothing is computed twice.
"""

from collections.abc import Container
from dataclasses import dataclass, field

from ..backends.backend import KernelStyle
from ..language.ordered.nodes import Recur
from ..language.tensor import Tensor
from .graph import Graph
from .rewrites.fusion import find_epilogues
from .structure import gathered, is_heavy, is_product, is_statistic, weight_loads, wraps_around
from .windows import find_fed_window

# The search's time and the checker's bounds both grow with a workload's stages.
_MOST_STAGES = 12


@dataclass(eq=False)
class Group:
    #: Consumers first, so the first is the one that is stored.
    stages: list[Tensor] = field(default_factory=list)
    heavy: list[Tensor] = field(default_factory=list)


def group_stages(graph: Graph, aliases: Container[Tensor], style: KernelStyle) -> list[Group]:
    """The groups, producers first. An alias is in none, and its source is stored."""
    rules = _Rules(graph, style)
    groups: list[Group] = []
    group_of: dict[Tensor, Group] = {}
    for stage in reversed(graph.stages):
        if stage in aliases:
            continue
        readers = {group_of.get(reader) for reader in graph.readers[stage]}
        group = readers.pop() if len(readers) == 1 else None
        if group is None or not rules.joins(stage, group):
            groups.append(group := Group())
        group_of[stage] = group
        group.stages.append(stage)
        if (heavy := rules.heavy_part(stage)) and heavy not in group.heavy:
            group.heavy.append(heavy)
    return groups[::-1]


class _Rules:
    def __init__(self, graph: Graph, style: KernelStyle) -> None:
        self._graph, self._epilogues = graph, find_epilogues(graph)
        self._stored = {
            *graph.results,
            *gathered(graph),
            *(stage for stage in graph.stages if stage.is_ordered),
        }
        self._stored |= {load.tensor for stage in graph.stages for load in stage.loads if wraps_around(load)}
        windows = graph.stages if style.feeds_windows else []
        found = (find_fed_window(stage, graph.readers.__getitem__, graph.weights) for stage in windows)
        #: The stages that are computed inside a window's kernel.
        self._feeding = {
            stage
            for each in found
            if each and self._stored.isdisjoint((*each.between, each.product)) and is_heavy(each.window)
            for stage in (*each.between, each.product)
        }
        #: The statistics, and the elementwise stages that follow from them.
        self._row_chains: set[Tensor] = set()
        for stage in graph.stages:
            follows = not self.heavy_part(stage) and not self._row_chains.isdisjoint(stage.sources)
            if follows or is_statistic(stage):
                self._row_chains.add(stage)

    def heavy_part(self, stage: Tensor) -> Tensor | None:
        """The heavy reduction that the stage is, or is the epilogue of."""
        if stage in self._graph.steps:
            return None
        return stage if is_heavy(stage) else self._epilogues.get(stage)

    def joins(self, stage: Tensor, group: Group) -> bool:
        """Whether a stage is computed in the kernel that has all its readers."""
        if isinstance(group.stages[0].body, Recur):
            return stage in self._graph.steps
        if stage in group.heavy or stage in self._feeding:
            return True
        if stage in self._stored or len(group.stages) >= _MOST_STAGES:
            return False
        could_be_attention = len(group.heavy) == 1 and self._multiplies_activations(group.heavy[0])
        if heavy := self.heavy_part(stage):
            feeds_statistic = any(map(is_statistic, self._graph.readers[stage]))
            return could_be_attention and feeds_statistic and self._multiplies_activations(heavy)
        # A zero point, which fills the border, and a scale are single numbers.
        wide = [load for load in stage.loads if load.variables]
        is_padding = len(wide) == 1 and wide[0].conditional and not stage.reduction
        return not group.heavy or is_padding or (could_be_attention and stage in self._row_chains)

    def _multiplies_activations(self, stage: Tensor) -> bool:
        return is_product(stage) and not weight_loads(self._graph, stage)
