"""A segment at run time. It is compiled at its first call, when its weights have values."""

import functools
import operator
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...compiler import limits
from ...compiler.language.sizes import capacity
from ...frontends.pytorch.expansion import example
from ...frontends.pytorch.sizes import SizeValues
from ...runtime.backend import backend_for
from ...runtime.errors import ArgumentError, BuildError, DefinitionError, ScheduleError
from ...runtime.module.arguments import from_dlpack
from ...runtime.module.module import Module
from ...runtime.pytorch.memory import CPU, allocate_on
from ...runtime.pytorch.threads import pytorch_threads
from ...runtime.targets.target import Target
from . import cache
from .capacities import run_time_sizes
from .instances import Instance, Instances
from .options import BackendOptions
from .subgraph import Subgraph, memory_order
from .weights import WeightWatch, digests


class CompiledSegment:
    def __init__(self, subgraph: Subgraph, options: BackendOptions) -> None:
        self._subgraph, self._options = subgraph, options
        self._input_orders = list(map(memory_order, subgraph.inputs))
        self._output_orders = list(map(memory_order, subgraph.outputs))
        self._layouts = functools.lru_cache(256)(self._output_layouts)
        self._instances = Instances(
            [at for at, node in enumerate(subgraph.inputs) if node in subgraph.weights]
        )
        self._addressed = _addressed_inputs(subgraph)
        self._lock = threading.Lock()
        self._is_tuned = self._has_failed = False

    def __call__(self, tensors: Sequence[torch.Tensor], sizes: tuple[int, ...]) -> list[torch.Tensor]:
        threads = pytorch_threads()
        if (
            self._has_failed
            # Dynamo also makes a module's integer arguments dynamic, and those may be negative or huge.
            or not all(0 <= each <= limits.EXTENT for each in sizes)
            or any(tensors[position].storage_offset() for position in self._addressed)
        ):
            return self._run_eagerly(tensors, sizes)
        with self._lock:
            instance = self._instances.find(tensors)
            if (
                instance is None
                or instance.threads != threads
                or any(map(operator.gt, sizes, instance.capacities))
            ):
                instance = self._compile(tensors, sizes, threads, instance)
        if instance is None:
            return self._run_eagerly(tensors, sizes)
        results = [allocate_on(self._subgraph.device, *each) for each in self._layouts(sizes)]
        inputs = [_stored(tensors[position], self._input_orders[position]) for position in instance.passed]
        outputs = tuple(map(_stored, results, self._output_orders))
        named = {name: sizes[position] for name, position in instance.named_sizes.items()}
        try:
            instance.module(*inputs, out=outputs, threads=threads, **named)
        except ArgumentError:
            # An index is out of range, say. PyTorch raises the error that its users expect.
            return self._run_eagerly(tensors, sizes)
        return results

    def _fixed(self, sizes: tuple[int, ...]) -> SizeValues:
        return SizeValues(dict(zip(self._subgraph.symbols, sizes, strict=True)))

    def _run_eagerly(self, tensors: Sequence[torch.Tensor], sizes: tuple[int, ...]) -> list[torch.Tensor]:
        return self._subgraph.run_eagerly(tensors, self._fixed(sizes))

    def _output_layouts(self, sizes: tuple[int, ...]) -> list[tuple[Any, ...]]:
        values = self._fixed(sizes)
        fakes = map(example, self._subgraph.outputs)
        return [(values.shape(each), tuple(map(values.value, each.stride())), each.dtype) for each in fakes]

    def _named_sizes(self, module: Module) -> dict[str, int]:
        kernel, names = module._kernel, list(map(str, self._subgraph.symbols))
        shown = {each.number for given in kernel.inputs for each in given.extents if each.operator == "size"}
        return {each.name: names.index(each.name) for n, each in enumerate(kernel.sizes) if n not in shown}

    def _compile(
        self, tensors: Sequence[torch.Tensor], sizes: tuple[int, ...], threads: int, former: Instance | None
    ) -> Instance | None:
        subgraph, options = self._subgraph, self._options
        weights = {position: tensors[position] for position in self._instances.packed}
        passed = [position for position in range(len(tensors)) if position not in weights]
        usual = dict(zip(subgraph.symbols, sizes, strict=True))
        floors = dict(zip(subgraph.symbols, former.capacities if former else sizes, strict=True))
        extents, contents = (
            run_time_sizes(subgraph.numbers, usual, floors, subgraph.nodes),
            digests([*weights.values()]),
        )
        capacities = [capacity(extents[symbol]) for symbol in subgraph.symbols]
        target = _target_of(subgraph.device)
        description = repr(
            [subgraph.text, sizes, capacities, passed, contents, int(threads), target, options.identity()]
        )
        module = cache.find(options.cache, description) if options.cache else None
        if module is None:
            inputs = [_stored(tensors[position].cpu(), self._input_orders[position]) for position in passed]
            # New weights or capacities leave the kernels much as they were, so the records still serve.
            tunes = options.measures and not self._is_tuned
            try:
                module = options.build(
                    subgraph.model(SizeValues(extents), weights),
                    target,
                    int(threads) if subgraph.device == CPU else None,
                    inputs,
                    tunes=tunes,
                )
            except (BuildError, DefinitionError, ScheduleError) as error:
                warnings.warn(f"kernelfarm leaves a graph to PyTorch: {error}", stacklevel=1)
                self._has_failed = True
                return None
            self._is_tuned |= tunes
            if options.cache:
                cache.store(options.cache, description, module)
        watch, named = WeightWatch([*weights.values()], contents), self._named_sizes(module)
        instance = Instance(module, watch, passed, named, threads, capacities)
        self._instances.add(tensors, instance)
        return instance


def _addressed_inputs(subgraph: Subgraph) -> list[int]:
    """The positions of the inputs that must begin where their memory does, as they did when traced.

    `as_strided` counts its offset from there, and Dynamo does not guard on where a tensor begins.
    """
    if not any("as_strided" in str(node.target) for node in subgraph.nodes):
        return []
    offsets = (example(node).storage_offset() for node in subgraph.inputs)
    return [position for position, offset in enumerate(offsets) if statically_known_true(offset == 0)]


def _target_of(device: torch.device) -> Target:
    return Target.parse("native") if device == CPU else backend_for(device.type).own_target(device.index)


def _stored(tensor: torch.Tensor, order: Sequence[int] | None) -> Any:
    """What the module takes for a tensor: its memory, with the axes in that order."""
    if tensor.is_cuda:
        return tensor if order is None else tensor.permute(order)
    array = from_dlpack(tensor, "a tensor")
    return array if order is None else array.transpose(order)
