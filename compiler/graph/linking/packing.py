"""Laying out a model's weights in one block, as its kernels read them.

A kernel packs its constants with the `prepare` part of its program. For a model that part is built for this
machine, whatever the target, and is run once, here: a GPU's, in the simulator. The module keeps the result
and not the code.
"""

import zlib
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from ....runtime.cpu.running import CpuInvocation
from ....runtime.module.arguments import Array, aligned_bytes
from ....runtime.module.module import Module
from ....runtime.module.weights import Weights
from ....runtime.targets.target import Target
from ...backends.registry import backend_of
from ...language.tensor import Tensor
from ...loops.program import Buffer, Program, buffers_used
from ...loops.storage import aligned
from ..partition import Partition


@dataclass(frozen=True)
class PackedWeights:
    weights: Weights
    #: The bytes at the start that the model's own target reads. Only its host reads the rest.
    own_bytes: int
    #: For each call, the offset of every prepared buffer and of every weight that it reads raw.
    offsets: list[dict[Buffer, int]]


def pack_weights(
    partition: Partition, programs: Mapping[Hashable, Program], targets: Mapping[Hashable, Target]
) -> PackedWeights:
    """Each of the calls' functions has a program, and the target that this was lowered for."""
    packer = _Packer(programs, targets)
    read = {function: buffers_used(program.body) for function, program in programs.items()}
    calls = []
    for call in partition.calls:
        program = programs[call.function]
        sources = zip(program.parameters, call.inputs, strict=False)
        weights = {buffer: tensor for buffer, tensor in sources if tensor in partition.weights}
        calls.append((call.function, weights, [each for each in weights if each in read[call.function]]))
    block = _Block(
        sum(aligned(each.bytes) for kernel, _, raw in calls for each in (*programs[kernel].prepared, *raw))
    )
    known: dict[tuple[Hashable, tuple[Tensor, ...]], dict[Buffer, int]] = {}

    def store(on_host: bool) -> None:
        for call, (function, weights, raw) in zip(partition.calls, calls, strict=True):
            if bool(call.site) == on_host and (key := (function, tuple(weights.values()))) not in known:
                values = {buffer: _bytes_of(partition.weights[tensor]) for buffer, tensor in weights.items()}
                stored = packer.pack(function, values) | {buffer: values[buffer] for buffer in raw}
                known[key] = {buffer: block.add(content) for buffer, content in stored.items()}

    store(on_host=False)
    own_bytes = len(block.finish().block)
    store(on_host=True)
    offsets = [known[function, tuple(weights.values())] for function, weights, _ in calls]
    return PackedWeights(block.finish(), own_bytes, offsets)


def _bytes_of(array: Array) -> Array:
    return np.require(array, requirements=("C_CONTIGUOUS", "ALIGNED")).reshape(-1).view(np.uint8)


class _Packer:
    def __init__(self, programs: Mapping[Hashable, Program], targets: Mapping[Hashable, Target]) -> None:
        self._programs = {
            function: _packing_part(program, f"pack{number}")
            for number, (function, program) in enumerate(programs.items())
            if program.prepared
        }
        self._modules: dict[Hashable, Module] = {}
        for target in {targets[function] for function in self._programs}:
            emitter = backend_of(target.kind).new_packer(target)
            own = {function: each for function, each in self._programs.items() if targets[function] == target}
            module = emitter.finish([emitter.add_program(each) for each in own.values()])
            self._modules |= {function: module[each.name] for function, each in own.items()}

    def pack(self, function: Hashable, weights: Mapping[Buffer, Array]) -> dict[Buffer, Array]:
        if (program := self._programs.get(function)) is None:
            return {}
        inputs = [weights[buffer] for buffer in program.parameters if buffer.role == "input"]
        packed = {each: aligned_bytes(each.bytes) for each in program.parameters if each.role == "prepared"}
        for content in packed.values():
            content.fill(0)  # Packing may skip the padding, which must not differ from one build to the next.
        CpuInvocation(self._modules[function], inputs, list(packed.values())).run()
        return packed


def _packing_part(program: Program, name: str) -> Program:
    """A program from the constants that get packed to the prepared buffers."""
    used = buffers_used(program.prepare)
    parameters = (*(each for each in program.parameters if each in used), *program.prepared)
    return Program(name, parameters, (), (), program.prepare)


class _Block:
    """Holds each distinct content once, in the order of first use, which is the order that a call reads."""

    def __init__(self, capacity: int) -> None:
        # The part that stays unused is never touched, and so takes no memory.
        self._block, self._size = aligned_bytes(capacity), 0
        self._offsets: dict[tuple[int, int], list[int]] = defaultdict(list)

    def add(self, content: Array) -> int:
        alike = self._offsets[len(content), zlib.crc32(content.data)]
        for offset in alike:
            if np.array_equal(self._block[offset : offset + len(content)], content):
                return offset
        offset, self._size = self._size, self._size + aligned(len(content))
        self._block[offset : offset + len(content)] = content
        self._block[offset + len(content) : self._size] = 0
        alike.append(offset)
        return offset

    def finish(self) -> Weights:
        return Weights(self._block[: self._size])
