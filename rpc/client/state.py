"""A module's state, kept on a leased device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...runtime.module.arguments import Array
from ...runtime.module.manifest import Parameter
from ...runtime.module.state import StatefulModule, with_room
from .remote import RemoteModule, RemoteTensor, upload, zeros


class RemoteState(StatefulModule[RemoteTensor]):
    """Only the other inputs and outputs travel. A crash on the device loses the state, until `reset`."""

    _module: RemoteModule

    def __call__(  # type: ignore[override]
        self,
        /,
        *inputs: object,
        out: object = None,
        threads: int | None = None,
        time_limit: float = 60.0,
        **named: object,
    ) -> Any:
        """Run on the inputs that are not state, and update that. Return the other output, or a tuple."""
        return self._call(inputs, named, out, threads=threads, time_limit=time_limit)

    def _allocate(self, room: Parameter, start: Array | None) -> RemoteTensor:
        session = self._module._session
        return (
            zeros(session, room.shape, room.dtype.numpy)
            if start is None
            else upload(session, with_room(room, start))
        )

    def _read(self, buffer: RemoteTensor) -> Array:
        return buffer.download()

    def _run(
        self, sizes: Sequence[int], inputs: Sequence[Any], outputs: Sequence[Any], **options: Any
    ) -> None:
        kernel = self._kernel.at(sizes)
        parts = [
            tensor[tuple(map(slice, parameter.shape))] if isinstance(tensor, RemoteTensor) else tensor
            for parameter, tensor in zip((*kernel.inputs, *kernel.outputs), (*inputs, *outputs), strict=True)
        ]
        names = [each.name for each in kernel.inputs] + [each.name for each in self._kernel.sizes]
        given = dict(zip(names, (*parts[: len(inputs)], *sizes), strict=True))
        self._module(given, out=tuple(parts[len(inputs) :]), **options)
