"""Calls on tensors that are on a GPU already. They are queued on the caller's stream, and copy nothing.

An argument that a kernel cannot use where it lies gets a temporary, so a call may mix in the host's arrays.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from ..backend import LoadedKernel
from ..errors import ArgumentError
from ..module import arguments, updating
from ..module.arguments import Array
from ..module.manifest import ALIGNMENT, Kernel, Parameter
from ..pytorch.tensors import is_tensor, mark_written
from .dlpack import GpuTensor, describe, gpu_number, stream_of
from .driver import open_gpu
from .running import ResidentKernel, bytes_of


class GpuMemory:
    """See `OwnMemory`."""

    def to_host(self, value: Any, parameter: Parameter, subject: str) -> object:
        if gpu_number(value) is None:
            return value
        if is_tensor(value):
            return value.detach().cpu()
        call = _Call([value])
        tensor = call.checked(value, parameter, subject)
        call.download(array := arguments.allocate(parameter), tensor.address)
        return array

    def call(
        self,
        load: Callable[[int], LoadedKernel],
        declared: Kernel,
        kernel: Kernel,
        given: Sequence[object],
        out: object,
        bound: Mapping[str, Array],
        threads: int | None,
    ) -> Sequence[object] | None:
        outputs = out if isinstance(out, tuple | list) else () if out is None else (out,)
        if not (on_gpu := [each for each in (*given, *outputs) if gpu_number(each) is not None]):
            return None
        call = _Call(on_gpu)
        if out is None:
            outputs = updating.default_outputs(declared, kernel, given, call.new_output)
        call.run(cast(ResidentKernel, load(call.gpu.number)), kernel, given, outputs, bound, threads)
        return outputs


class _Call:
    def __init__(self, on_gpu: Sequence[Any]) -> None:
        if len(numbers := {cast(int, gpu_number(each)) for each in on_gpu}) > 1:
            raise ArgumentError(f"a call's tensors must be on one GPU, but these are on {sorted(numbers)}.")
        self.gpu = open_gpu(numbers.pop())
        self._device = next((each.device for each in on_gpu if is_tensor(each)), None)
        # PyTorch goes first, since it is not asked through DLPack to wait for another stream.
        leaders = [*filter(is_tensor, on_gpu)][:1] + [each for each in on_gpu if not is_tensor(each)]
        streams = list(map(stream_of, leaders))
        self._stream = streams[0] or 0
        # A library on another stream, or on one that it does not tell, could read or free a tensor too soon.
        self._waits = set(streams) != {self._stream}
        self._afterwards: list[Callable[[], object]] = []

    def new_output(self, parameter: Parameter) -> Any:
        """DLPack has no way to allocate, so only PyTorch's callers get new tensors on the GPU."""
        if self._device is None:
            return arguments.allocate(parameter)
        from ..pytorch.memory import allocate_on, layout

        return allocate_on(self._device, *layout(parameter.shape, parameter.dtype))

    def run(
        self,
        loaded: ResidentKernel,
        kernel: Kernel,
        given: Sequence[object],
        outputs: Sequence[object],
        bound: Mapping[str, Array],
        threads: int | None,
    ) -> None:
        inputs = {
            position: self._input(kernel, parameter, value)
            for position, (parameter, value) in enumerate(zip(kernel.inputs, given, strict=True))
            if parameter.name not in bound
        }
        arguments.check_output_count(kernel, outputs)
        written = [self._output(kernel, position, value, inputs) for position, value in enumerate(outputs)]
        for position, (parameter, tensor) in enumerate(zip(kernel.outputs, written, strict=True)):
            if any(map(partial(_overlap, parameter, tensor), kernel.outputs[:position], written)):
                raise ArgumentError(f"output {parameter.name} of {kernel.name} overlaps another output.")
        for new, old in kernel.updates:
            if inputs[old].address != written[new].address:
                self._copy_prefix(written[new], inputs[old], kernel.outputs[new].dtype.bytes)
        addresses = [inputs[each].address if each in inputs else 0 for each in range(len(given))]
        loaded.enqueue(addresses + [each.address for each in written], self._stream, threads)
        for step in self._afterwards:
            step()
        self._afterwards.clear()  # They refer to this object, and a cycle would hold on to the tensors.
        mark_written(outputs)
        if self._waits:
            with self.gpu.current(self._stream):
                self.gpu.wait()

    def checked(self, value: Any, parameter: Parameter, subject: str) -> GpuTensor:
        tensor = describe(value, subject, self._stream)
        if tensor.shape != parameter.shape:
            raise ArgumentError(f"{subject} must have shape {parameter.shape}, not {tensor.shape}.")
        if tensor.dtype != parameter.dtype:
            raise ArgumentError(f"{subject} must have dtype {parameter.dtype}, not {tensor.dtype}.")
        if not (tensor.is_dense or is_tensor(value)):
            raise ArgumentError(f"{subject} must be dense and row-major on the GPU. Pass a contiguous copy.")
        return tensor

    def download(self, array: Array, address: int) -> None:
        dense = np.empty(array.shape, array.dtype.newbyteorder("="))
        with self.gpu.current(self._stream):
            self.gpu.download(bytes_of(dense), address)
        array[...] = dense

    def _input(self, kernel: Kernel, parameter: Parameter, value: Any) -> GpuTensor:
        if gpu_number(value) is None:
            array = np.ascontiguousarray(arguments.check_input(kernel, parameter, value))
            temporary = self._temporary(parameter)
            with self.gpu.current(self._stream):
                self.gpu.upload(temporary.address, bytes_of(array))
            return temporary
        tensor = self.checked(value, parameter, f"input {parameter.name} of {kernel.name}")
        if _is_usable(tensor):
            return tensor
        self._copy(temporary := self._temporary(parameter), tensor, parameter.bytes)
        return temporary

    def _output(
        self, kernel: Kernel, position: int, value: Any, inputs: Mapping[int, GpuTensor]
    ) -> GpuTensor:
        parameter = kernel.outputs[position]
        if gpu_number(value) is None:
            array, temporary = arguments.check_output(kernel, parameter, value), self._temporary(parameter)
            self._afterwards.append(partial(self.download, array, temporary.address))
            return temporary
        tensor = self.checked(value, parameter, subject := f"output {parameter.name} of {kernel.name}")
        if not tensor.is_writable:
            raise ArgumentError(f"{subject} is read-only.")
        if not tensor.is_dense and any(
            n > 1 and not step for n, step in zip(value.shape, value.stride(), strict=True)
        ):
            raise ArgumentError(f"{subject} has elements that share memory, as in an expanded tensor.")
        updated = dict(kernel.updates).get(position)
        if _is_usable(tensor) and not any(
            _overlap(parameter, tensor, kernel.inputs[at], other)
            for at, other in inputs.items()
            if not (at == updated and _begins(other, tensor))
        ):
            return tensor
        temporary = self._temporary(parameter)
        self._afterwards.append(partial(self._copy, tensor, temporary, parameter.bytes))
        return temporary

    def _temporary(self, parameter: Parameter) -> GpuTensor:
        """PyTorch reuses memory in the order of a stream. Our own is freed only once the GPU is idle."""
        if self._device is not None:
            return describe(self.new_output(parameter), parameter.name, self._stream)
        with self.gpu.current(self._stream):
            memory = self.gpu.allocate(parameter.bytes)
        return GpuTensor(int(memory), parameter.shape, parameter.dtype, True, True, memory)

    def _copy(self, destination: GpuTensor, source: GpuTensor, size: int) -> None:
        if destination.is_dense and source.is_dense:
            with self.gpu.current(self._stream):
                self.gpu.copy(destination.address, source.address, size)
        else:
            destination.owner.detach().copy_(source.owner.detach())

    def _copy_prefix(self, whole: GpuTensor, part: GpuTensor, element_bytes: int) -> None:
        """An output that updates an input begins with its content, and may be longer along any axis."""
        outer = max(_longer_axes(part, whole), default=0)
        run, pitch = (math.prod(each.shape[outer:]) * element_bytes for each in (part, whole))
        with self.gpu.current(self._stream):
            for number, index in enumerate(np.ndindex(part.shape[:outer])):
                row = int(np.ravel_multi_index(index, whole.shape[:outer])) if outer else 0
                self.gpu.copy(whole.address + row * pitch, part.address + number * run, run)


def _is_usable(tensor: GpuTensor) -> bool:
    return tensor.is_dense and not tensor.address % ALIGNMENT


def _longer_axes(part: GpuTensor, whole: GpuTensor) -> Iterable[int]:
    return (axis for axis, extent in enumerate(part.shape) if extent != whole.shape[axis])


def _begins(part: GpuTensor, whole: GpuTensor) -> bool:
    """Whether one dense tensor lies just where its elements belong in another."""
    outer = max(_longer_axes(part, whole), default=0)
    return part.address == whole.address and math.prod(part.shape[:outer]) == 1


def _overlap(first: Parameter, one: GpuTensor, second: Parameter, other: GpuTensor) -> bool:
    return max(one.address, other.address) < min(one.address + first.bytes, other.address + second.bytes)
