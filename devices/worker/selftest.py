"""The self-test that a device must pass before it is offered to clients."""

import numpy as np

from ...runtime.backend import backend_for
from ...runtime.dtypes import DType
from ...runtime.errors import DeviceLostError
from ...runtime.module.manifest import Kernel, Parameter
from ...runtime.module.module import Module
from ..backends.backend import Backend
from .trials import LimitedLaunch


def self_test(backend: Backend, time_limit: float) -> None:
    """Raise an error unless a vector kernel, built for the target that the device reports, works there."""
    target = backend.target
    values = np.arange(16, dtype=np.float32)
    parameter = Parameter("values", values.shape, DType.FLOAT32)
    kernel = Kernel("self_test", "self_test", (parameter,), (parameter,))
    kernel, code = backend_for(target.kind).build_self_test(target, kernel)
    module = Module(target, (kernel,), code, "")
    source, result = backend.allocate(values.nbytes), backend.allocate(values.nbytes)
    source.write(0, values.data.cast("B"))
    LimitedLaunch(backend, module, [source], [result], 1, time_limit).time(1)
    if bytes(result.read()) != (values * values).tobytes():
        raise DeviceLostError("a kernel that squares numbers gave the wrong ones")
