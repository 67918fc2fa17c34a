"""A module's state, kept in a GPU's memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from ..module.arguments import Array, allocate
from ..module.manifest import Parameter
from ..module.state import InProcessState, with_room
from .driver import Resource
from .running import ResidentKernel, bytes_of


@dataclass(frozen=True)
class _Buffer:
    memory: Resource
    room: Parameter

    @property
    def shape(self) -> tuple[int, ...]:
        return self.room.shape


class GpuState(InProcessState[_Buffer]):
    """Only the other inputs and outputs are copied in a call."""

    def _allocate(self, room: Parameter, start: Array | None) -> _Buffer:
        gpu = cast(ResidentKernel, self._module._loaded).gpu
        with gpu.current():
            memory = gpu.allocate(room.bytes)
            if start is None:
                gpu.fill(int(memory), 0, room.bytes)
            else:
                gpu.upload(int(memory), bytes_of(with_room(room, start)))
        return _Buffer(memory, room)

    def _read(self, buffer: _Buffer) -> Array:
        gpu, array = cast(ResidentKernel, self._module._loaded).gpu, allocate(buffer.room)
        with gpu.current():
            gpu.download(bytes_of(array), int(buffer.memory))
        return array

    def _passed(self, tensors: Sequence[Any]) -> Sequence[Any]:
        return [each.memory if isinstance(each, _Buffer) else each for each in tensors]
