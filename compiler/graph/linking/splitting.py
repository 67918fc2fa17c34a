"""Moving some of a GPU model's steps to the CPU, and placing the copies between the two memories.

Every tensor of the partition, the model's inputs and outputs included, stays in the GPU's memory. A step on
the CPU reads and writes mirrors of them. A tensor is copied to its mirror once, before its first reader on
the CPU; and a mirror is copied back only if something on the GPU needs it. Weights are never copied.

A transfer moves one run of bytes. So a tensor with gaps between its rows passes through a dense one on the
GPU, by a kernel of its own.
"""

import difflib
import fnmatch
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from ....runtime.errors import ArgumentError
from ....runtime.module.plan import Site
from ....runtime.text import escaped
from ...language.tensor import Tensor, compute
from ...language.workload import Workload
from ...naming import Names
from ..partition import KernelCall, Partition
from ..sized.pitches import given_pitches

_LISTED = 5
_COPY_NAMES = {None: "strided_copy", Site.TO_CPU: "download", Site.TO_GPU: "upload"}


def nodes_named(partition: Partition, patterns: Sequence[str]) -> set[str]:
    """Each pattern is a node's name or, if no node has that name, has wildcards as a shell's do."""
    found: set[str] = set()
    for pattern in patterns:
        exact = [pattern] if pattern in partition.nodes else []
        if not (matches := exact or [each for each in partition.nodes if fnmatch.fnmatchcase(each, pattern)]):
            # A large model has too many nodes to list.
            nearest = ", ".join(difflib.get_close_matches(pattern, partition.nodes, _LISTED, cutoff=0))
            raise ArgumentError(
                escaped(
                    f"{partition.name} has no node {pattern!r} to run on the CPU. The nearest: {nearest}."
                )
            )
        found.update(matches)
    return found


def split(partition: Partition, nodes: Collection[str], runs_on_gpu: Callable[[Workload], bool]) -> Partition:
    """A step goes to the CPU if any of these nodes was fused into it, or if the GPU cannot run its kernel."""
    refused = {each for each in partition.workloads if not runs_on_gpu(each)}
    moved = [
        call.workload in refused or any(origin.name in nodes for origin in call.origins)
        for call in partition.calls
    ]
    if not any(moved):
        return partition
    staying = [call for call, is_moved in zip(partition.calls, moved, strict=True) if not is_moved]
    splitter = _Splitter(partition, {source for call in staying for source in call.inputs})
    for call, is_moved in zip(partition.calls, moved, strict=True):
        if is_moved:
            splitter.add_on_cpu(call)
        else:
            splitter.calls.append(call)
    # An assertion is tested where it is computed.
    results = {call.output for call in staying}
    assertions = {
        tensor if tensor in results else splitter.mirrors[tensor]: message
        for tensor, message in partition.assertions.items()
    }
    return replace(partition, calls=tuple(splitter.calls), assertions=assertions)


class _Splitter:
    def __init__(self, partition: Partition, read_on_gpu: set[Tensor]) -> None:
        given = (*partition.inputs, *partition.outputs.values())
        self._pitched = given_pitches(partition.signature, given).keys()
        self._needed_on_gpu = {*read_on_gpu, *given, *partition.places}
        self._names = Names(*(each.name for each in partition.workloads))
        self._copies: dict[tuple[Workload, Site | None], Workload] = {}
        self.mirrors = {weight: weight for weight in partition.weights}
        self.calls: list[KernelCall] = []

    def add_on_cpu(self, call: KernelCall) -> None:
        workload, in_memory = call.workload, dict(call.in_memory)
        for position, (own, source) in enumerate(zip(workload.inputs, call.inputs, strict=True)):
            if source not in self.mirrors:
                self.mirrors[source] = self._download(call, own, source, in_memory.get(position))
        self.mirrors[call.output] = result = replace(call.output)
        inputs = tuple(self.mirrors[source] for source in call.inputs)
        # The state stays on the GPU, so the CPU computes its new value apart from the old.
        apart = Workload(workload.inputs, workload.outputs, workload.name) if workload.updates else workload
        self.calls.append(KernelCall(apart, inputs, result, call.origins, call.sizes, site=Site.CPU))
        if call.output in self._needed_on_gpu:
            self._upload(call, result, in_memory.get(len(inputs)))

    def _download(
        self, call: KernelCall, own: Tensor, source: Tensor, extents: tuple[int, ...] | None
    ) -> Tensor:
        dense = source
        if extents or source in self._pitched:
            dense = _like(source)
            self._copy(call, own, source, dense, None, ((0, extents),) if extents else ())
        self._copy(call, own, dense, mirror := _like(source), Site.TO_CPU)
        return mirror

    def _upload(self, call: KernelCall, result: Tensor, extents: tuple[int, ...] | None) -> None:
        (own,), has_gaps = call.workload.outputs, bool(extents) or call.output in self._pitched
        dense = replace(call.output) if has_gaps else call.output
        self._copy(call, own, result, dense, Site.TO_GPU)
        if has_gaps:
            self._copy(call, own, dense, call.output, None, ((1, extents),) if extents else ())

    def _copy(
        self,
        call: KernelCall,
        own: Tensor,
        source: Tensor,
        destination: Tensor,
        site: Site | None,
        in_memory: tuple[tuple[int, tuple[int, ...]], ...] = (),
    ) -> None:
        """Add a step that copies a tensor, which `call` knows as its workload's parameter `own`."""
        data = Tensor("input", own.shape, own.dtype)
        copy = Workload([data], [compute(own.shape, lambda *index: data[index], "output")])
        if (copy, site) not in self._copies:
            self._copies[copy, site] = Workload(
                copy.inputs, copy.outputs, self._names.claim(_COPY_NAMES[site])
            )
        # Copies that are alike may call their sizes by different names, but have them in the same order.
        sizes = call.of_variant(copy).sizes
        self.calls.append(
            KernelCall(self._copies[copy, site], (source,), destination, (), sizes, in_memory, site)
        )


def _like(tensor: Tensor) -> Tensor:
    """A new stage that stands for a copy. A model's input has no axes for the plan to name."""
    return (
        replace(tensor)
        if tensor.body is not None
        else compute(tensor.shape, lambda *i: tensor[i], tensor.name)
    )
