"""Finding the buffers and the sizes for one call that a client asked for."""

from collections.abc import Callable

import numpy as np

from ...proto import session_pb2 as wire
from ...runtime.errors import ArgumentError
from ...runtime.module.arguments import prefix
from ...runtime.module.manifest import Parameter
from ...runtime.module.module import Module
from ...runtime.module.sizes import check_sizes, check_stored
from ..backends.backend import DeviceBuffer


def set_up_call(
    module: Module,
    call: wire.Call,
    kept: Callable[[int], DeviceBuffer],
    allocate: Callable[[int, bool], DeviceBuffer],
) -> tuple[Module, list[DeviceBuffer], list[DeviceBuffer]]:
    """The module at the call's sizes, its inputs and its outputs.

    `kept` finds a tensor by its handle. `allocate` takes a size, and whether the payload fills the buffer.
    """
    (kernel,), sizes = module.kernels, tuple(call.sizes)
    stored = {position: tuple(shape.extents) for position, shape in call.stored.items()}
    check_sizes(kernel, sizes)
    check_stored(kernel.at(sizes), stored)
    handles = [*call.inputs, *call.outputs]
    users = [(handle, owner) for handle, owner in zip(handles, kernel.storage, strict=True) if handle]
    if any(len({owner for each, owner in users if each == handle}) > 1 for handle in call.outputs if handle):
        raise ArgumentError("a tensor that is an output cannot also be an input, or another output")
    kernel = kernel.at(sizes, stored)
    inputs, outputs = (
        [
            kept(handle) if handle else allocate(each.bytes, is_input)
            for each, handle in zip(parameters, given, strict=True)
        ]
        for parameters, given, is_input in (
            (kernel.inputs, call.inputs, True),
            (kernel.outputs, call.outputs, False),
        )
    )
    for new, old in kernel.updates:
        if inputs[old] is not outputs[new]:
            _copy_into_prefix(inputs[old], kernel.inputs[old], outputs[new], kernel.outputs[new])
        inputs[old], stored[old] = outputs[new], kernel.outputs[new].shape
    return module._at(sizes, stored), inputs, outputs


def _copy_into_prefix(source: DeviceBuffer, old: Parameter, target: DeviceBuffer, new: Parameter) -> None:
    whole = np.frombuffer(target.read(), new.dtype.numpy).reshape(new.shape).copy()
    whole[prefix(old.shape)] = np.frombuffer(source.read(), old.dtype.numpy).reshape(old.shape)
    target.write(0, whole.reshape(-1).view(np.uint8).data)
