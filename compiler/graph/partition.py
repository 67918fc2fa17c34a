"""From a graph to a sequence of kernel calls."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ...runtime.module.arguments import Array
from ...runtime.module.manifest import Kernel, Parameter
from ...runtime.module.plan import Site
from .. import limits
from ..backends.backend import KernelStyle
from ..language.linear import Extent, Linear
from ..language.sizes import Size, extent_form, with_sizes
from ..language.tensor import Tensor
from ..language.workload import Workload
from ..naming import Names, identifier
from .extraction import extract
from .graph import Graph, Origin
from .grouping import Group, group_stages
from .joins import Joins, Place, find_joins
from .quantised.blocks import sum_by_blocks
from .quantised.channels import group_channels
from .quantised.nibbles import pack_nibbles
from .quantised.products import sum_in_integers
from .quantised.requantising import simplify_requantising
from .rewrites.attention import divide_after_mixing, simplify_scores
from .rewrites.constants import fold_constants
from .rewrites.fusion import align_epilogues, find_epilogues, fuse_elementwise
from .rewrites.layouts import choose_layouts, split_grouped_axes
from .rewrites.precision import reduce_precision
from .rewrites.projections import merge_projections
from .rewrites.scales import fold_scales, hoist_scales
from .rewrites.subnormals import flush_subnormal_weights
from .rewrites.views import copy_outputs, drop_unit_axes, inline_views, is_alias, separate_transposes
from .sized.merging import merge_sized_axes
from .sized.pitches import pitched
from .sized.state import deferred_copy, in_place, only_appends
from .sized.unflattening import unflatten_sized_axes
from .structure import weight_loads


@dataclass(frozen=True)
class KernelCall:
    #: Calls that are alike share this object.
    workload: Workload
    #: For each input of the workload, the tensor with its bytes: an input, a weight or an earlier output.
    inputs: tuple[Tensor, ...]
    #: The stored tensor. Its axes are in the order of its layout; the workload's output has the same bytes.
    output: Tensor
    origins: tuple[Origin, ...]
    #: The value of each of the workload's sizes, in terms of the model's.
    sizes: tuple[Extent, ...] = ()
    #: By its position, the extents in memory of each parameter that has gaps between its rows.
    in_memory: tuple[tuple[int, tuple[int, ...]], ...] = ()
    #: None where the model's own target runs it. See linking/splitting.py for the others.
    site: Site | None = None

    @property
    def function(self) -> Hashable:
        """Equal for the calls that can run the same code."""
        return self.workload, self.in_memory, self.site

    def of_variant(self, variant: Workload) -> "KernelCall":
        """A variant has the same sizes, but may use them in another order."""
        values = dict(zip(self.workload.usual_sizes, self.sizes, strict=True))
        return replace(self, workload=variant, sizes=tuple(values[size.name] for size in variant.sizes))

    def in_model(self, form: Linear) -> Linear:
        """A form of the workload's sizes, as one of the model's."""
        pairs = zip(self.workload.sizes, self.sizes, strict=True)
        return with_sizes(form, {next(iter(own.form.variables)): extent_form(value) for own, value in pairs})


@dataclass(frozen=True)
class Partition:
    name: str
    inputs: tuple[Tensor, ...]
    #: Each is the output of a call of its own, unless it has no elements or its pieces have places in it.
    outputs: Mapping[Parameter, Tensor]
    weights: Mapping[Tensor, Array]
    #: The outputs of calls that must be true, each with the message of the error if it is not.
    assertions: Mapping[Tensor, str]
    calls: tuple[KernelCall, ...]
    sizes: tuple[Size, ...]
    signature: Kernel
    #: The tensors that lie inside another.
    places: Mapping[Tensor, Place]
    #: The names of the model's nodes, including those that need no step.
    nodes: frozenset[str]
    #: Whether each kernel must keep its own definition, and may take no variant that rounds otherwise.
    is_strict: bool = False

    @cached_property
    def workloads(self) -> Counter[Workload]:
        """The distinct kernels that the model's own target runs, and how often each is called."""
        return Counter(call.workload for call in self.calls if call.site is None)

    @cached_property
    def host_workloads(self) -> list[Workload]:
        """Those that it leaves to the CPU beside it."""
        return list(dict.fromkeys(call.workload for call in self.calls if call.site is Site.CPU))

    def with_variants(self, variants: Mapping[Workload, Sequence[Workload]]) -> "Partition":
        """Call these variants in place of each kernel. Where there are several, they run in turn."""
        calls = (
            call.of_variant(each)
            for call in self.calls
            for each in ([call.workload] if call.site else variants[call.workload])
        )
        return replace(self, calls=tuple(calls))


def simplify(graph: Graph, style: KernelStyle) -> Graph:
    """A graph with the same outputs, up to rounding, in the form that the partition expects."""
    graph = unflatten_sized_axes(copy_outputs(graph))
    graph = fold_constants(sum_in_integers(inline_views(drop_unit_axes(graph))))
    graph = group_channels(choose_layouts(fuse_elementwise(split_grouped_axes(hoist_scales(graph)))))
    graph = divide_after_mixing(separate_transposes(graph))
    graph = align_epilogues(flush_subnormal_weights(simplify_scores(fuse_elementwise(graph))))
    graph = simplify_requantising(pack_nibbles(fold_scales(graph, find_epilogues(graph))))
    graph = merge_projections(fold_constants(graph), style.most_merged_rows)
    return reduce_precision(graph, has_tf32=style.has_tf32)


def partition(given: Graph, style: KernelStyle) -> Partition:
    graph = simplify(given, style)
    aliases = _find_aliases(graph)
    outputs = {output: aliases.get(tensor, tensor) for output, tensor in graph.outputs.items()}
    # The caller's array for such an output may be a prefix of a larger one, or still hold the old state.
    apart = {outputs[each] for each in outputs if pitched(each.shape) or each.name in graph.updates}
    joins = find_joins(graph, aliases, apart, style.alignment)
    calls = _Calls(graph, aliases, outputs, joins, style)
    for group in group_stages(graph, aliases.keys() | joins.wholes, style):
        calls.add(group)
    for output in outputs:
        if (old := graph.updates.get(output.name)) and not calls.update_in_place(outputs[output], old):
            outputs[output] = deferred_copy(outputs[output])
            calls.has_gaps |= {outputs[output]} if pitched(output.shape) else set()
            calls.add(Group([outputs[output]]))
    shared = calls.shared()
    needs = (call.in_model(form) for call in shared for form in call.workload.requirements)
    signature = replace(given, assumptions=(*given.assumptions, *needs)).signature
    return Partition(
        graph.name,
        graph.inputs,
        outputs,
        graph.weights,
        graph.assertions,
        shared,
        given.sizes,
        signature,
        joins.places,
        frozenset(origin.name for origins in given.origins.values() for origin in origins),
    )


class _Calls:
    def __init__(
        self,
        graph: Graph,
        aliases: Mapping[Tensor, Tensor],
        outputs: Mapping[Parameter, Tensor],
        joins: Joins,
        style: KernelStyle,
    ) -> None:
        self._graph, self._aliases, self._joins, self._style = graph, aliases, joins, style
        self._calls: list[KernelCall] = []
        self.has_gaps = {tensor for tensor in graph.inputs if pitched(tensor.shape)}
        self.has_gaps |= {tensor for output, tensor in outputs.items() if pitched(output.shape)}
        self._state = {tensor for output, tensor in outputs.items() if output.name in graph.updates}

    def add(self, group: Group) -> None:
        graph, output = self._graph, group.stages[0]
        origins = sorted({origin for stage in group.stages for origin in graph.origins.get(stage, ())})
        workload, sources = extract(graph, group, _kernel_name(graph, group), self._joins.with_gaps)
        inputs = tuple(self._aliases.get(source, source) for source in sources)
        sizes: tuple[Extent, ...] = workload.sizes
        tensors = dict(enumerate((*inputs, output)))
        joined = {
            position: self._joins.places[each].inner_extents
            for position, each in tensors.items()
            if each in self._joins.with_gaps
        }
        if output not in self._state:
            rigid = {position: limits.RANK for position, each in tensors.items() if each in self.has_gaps}
            rigid |= {position: len(extents) for position, extents in joined.items()}
            workload, sizes = merge_sized_axes(workload, rigid)
        parameters = (*workload.inputs, *workload.outputs)
        in_memory = tuple(
            (position, parameters[position].capacity[: -len(extents)] + extents)
            for position, extents in joined.items()
        )
        call = KernelCall(workload, inputs, output, tuple(origins), sizes, in_memory)
        self._calls.append(call.of_variant(sum_by_blocks(workload)) if self._style.sums_by_blocks else call)

    def update_in_place(self, new: Tensor, old: Tensor) -> bool:
        """Let the call that computes the new state write it over the old, if nothing needs the old later."""
        number = next(number for number, call in enumerate(self._calls) if call.output is new)
        call, later = self._calls[number], self._calls[number + 1 :]
        workload = in_place(
            call.workload, [position for position, each in enumerate(call.inputs) if each is old]
        )
        if workload is None:
            return False
        # A call that an assertion stops must leave the state as it was.
        is_needed = any(old in each.inputs or each.output in self._graph.assertions for each in later)
        if is_needed and not only_appends(workload):
            return False
        self._calls[number] = replace(call, workload=workload)
        return True

    def shared(self) -> tuple[KernelCall, ...]:
        """The calls, with one named workload for all that are alike."""
        names, distinct = Names(), dict[Workload, Workload]()
        for workload in (call.workload for call in self._calls):
            if workload not in distinct:
                name = names.claim(workload.name)
                distinct[workload] = Workload(
                    workload.inputs, workload.outputs, name, updates=workload.updates
                )
        return tuple(replace(call, workload=distinct[call.workload]) for call in self._calls)


def _find_aliases(graph: Graph) -> dict[Tensor, Tensor]:
    """For each stage that needs no kernel, the tensor whose memory it shares."""
    aliases: dict[Tensor, Tensor] = {}
    # Each output is the caller's own array, so it cannot share with an input, a weight or another result.
    taken = {stage for stage in graph.results if stage in graph.assertions or not is_alias(stage)}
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
