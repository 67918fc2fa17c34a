"""From a graph to a sequence of kernel calls."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ...runtime.module.arguments import Array
from ...runtime.module.manifest import Parameter
from ..language.tensor import Tensor
from ..language.workload import Workload
from ..naming import Names, identifier
from .constants import fold_constants
from .extraction import extract
from .fusion import align_epilogues, find_epilogues, fuse_elementwise
from .graph import Graph, Origin
from .grouping import Group, group_stages
from .layouts import choose_layouts, split_grouped_axes
from .quantised.blocks import sum_by_blocks
from .quantised.channels import group_channels
from .quantised.nibbles import pack_nibbles
from .quantised.products import sum_in_integers
from .quantised.requantising import simplify_requantising
from .scales import fold_scales, hoist_scales
from .structure import weight_loads
from .subnormals import flush_subnormal_weights
from .views import copy_outputs, drop_unit_axes, inline_views, is_alias, separate_transposes


@dataclass(frozen=True)
class KernelCall:
    #: Calls that are alike share this object.
    workload: Workload
    #: For each input of the workload, the tensor with its bytes: an input, a weight or an earlier output.
    inputs: tuple[Tensor, ...]
    #: The stored tensor. Its axes are in the order of its layout; the workload's output has the same bytes.
    output: Tensor
    origins: tuple[Origin, ...]


@dataclass(frozen=True)
class Partition:
    name: str
    inputs: tuple[Tensor, ...]
    #: Each is the output of a call of its own, unless it has no elements.
    outputs: Mapping[Parameter, Tensor]
    weights: Mapping[Tensor, Array]
    #: The outputs of calls that must be true, each with the message of the error if it is not.
    assertions: Mapping[Tensor, str]
    calls: tuple[KernelCall, ...]
    #: Whether each kernel must keep its own definition, and may take no variant that rounds otherwise.
    is_strict: bool = False

    @cached_property
    def workloads(self) -> Counter[Workload]:
        """The distinct kernels, and how often each is called."""
        return Counter(call.workload for call in self.calls)

    def with_variants(self, variants: Mapping[Workload, Sequence[Workload]]) -> "Partition":
        """Call these variants in place of each kernel. Where there are several, they run in turn."""
        calls = (replace(call, workload=each) for call in self.calls for each in variants[call.workload])
        return replace(self, calls=tuple(calls))


def simplify(graph: Graph) -> Graph:
    """A graph with the same outputs, up to rounding, in the form that the partition expects."""
    graph = fold_constants(sum_in_integers(inline_views(drop_unit_axes(copy_outputs(graph)))))
    graph = group_channels(choose_layouts(fuse_elementwise(split_grouped_axes(hoist_scales(graph)))))
    graph = align_epilogues(flush_subnormal_weights(fuse_elementwise(separate_transposes(graph))))
    return fold_constants(simplify_requantising(pack_nibbles(fold_scales(graph, find_epilogues(graph)))))


def partition(graph: Graph) -> Partition:
    graph = simplify(graph)
    aliases = _find_aliases(graph)
    names, calls = Names(), []
    distinct: dict[Workload, Workload] = {}
    for group in group_stages(graph, aliases):
        origins = sorted({origin for stage in group.stages for origin in graph.origins.get(stage, ())})
        workload, sources = extract(graph, group, graph.name)
        workload = sum_by_blocks(workload)
        if workload not in distinct:
            name = names.claim(_kernel_name(graph, group))
            distinct[workload] = Workload(workload.inputs, workload.outputs, name)
        inputs = tuple(aliases.get(source, source) for source in sources)
        calls.append(KernelCall(distinct[workload], inputs, group.stages[0], tuple(origins)))
    outputs = {output: aliases.get(tensor, tensor) for output, tensor in graph.outputs.items()}
    return Partition(graph.name, graph.inputs, outputs, graph.weights, graph.assertions, tuple(calls))


def _find_aliases(graph: Graph) -> dict[Tensor, Tensor]:
    """For each stage that needs no kernel, the tensor whose memory it shares."""
    aliases: dict[Tensor, Tensor] = {}
    # Each output is the caller's own array, so it cannot share with an input, a weight or another result.
    taken = set(graph.assertions)
    for stage in (each for each in graph.stages if is_alias(each) and each not in graph.steps):
        owner = aliases.get(stage.sources[0], stage.sources[0])
        if stage not in graph.results:
            aliases[stage] = owner
        elif owner.body is not None and owner not in taken and stage not in graph.assertions:
            aliases[stage] = owner
            taken.add(owner)
    return aliases


def _kernel_name(graph: Graph, group: Group) -> str:
    if len(group.heavy) > 1 and not weight_loads(graph, group.heavy[-1]):
        return "attention"
    reductions = [stage for stage in group.stages if stage.reduction]
    main = (group.heavy or reductions or group.stages)[0]
    origins = graph.origins.get(main)
    return identifier((max(origins).operator if origins else main.name).lower())[:32]
