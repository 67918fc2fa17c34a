"""Modules and tensors on a leased device."""

from __future__ import annotations

import itertools
import math
import numbers
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from ...proto import session_pb2 as jobs
from ...runtime.dtypes import DType
from ...runtime.errors import ArgumentError, KernelError, TargetError, suggest
from ...runtime.module import arguments
from ...runtime.module.arguments import Array
from ...runtime.module.manifest import Kernel, Parameter
from ...runtime.module.module import Module, by_name, option_or_input
from ...runtime.module.plan import ModulePlan
from ...runtime.module.profile import Profile, plan_of
from ...runtime.module.timing import Timing
from ...runtime.module.weights import PIECE_BYTES
from ..measurement import Cause
from ..messages import read_counters, read_failure
from ..transport import limits
from .session import Blob, Session, check_seconds, check_size

# Above this size, the device is asked for the memory before the content is sent.
_RESERVE_BYTES = 16 * limits.MIB
# An agent waits in proportion to a request's time limit, and a board's link may be slow to take weights.
_LOADING_SECONDS = 300.0
_handles = itertools.count(1)


def raw(array: Array) -> memoryview:
    """An array's bytes, dense and in native byte order. If it is so already, this is a view and no copy."""
    dense = np.ascontiguousarray(array, array.dtype if array.dtype.isnative else array.dtype.newbyteorder())
    return dense.reshape(-1).view(np.uint8).data


def module_blob(module: Module) -> Blob:
    if not isinstance(module, Module):
        raise ArgumentError(
            f"a device loads a module from kf.build or kf.load, not a {type(module).__name__}"
        )
    data = b"".join(module._encode(source=False, detach=True))
    check_size("the module", len(data), limits.MODULE_BYTES)
    return Blob.of(data)


def weight_blobs(*modules: Module) -> list[Blob]:
    """The pieces of these modules' weights, each listed once. A request that uses a module must name them."""
    stored = [module._weights for module in modules if module._weights]
    pieces = {
        digest: piece for each in stored for digest, piece in zip(each.digests, each.pieces(), strict=True)
    }
    if len(pieces) + len(modules) > limits.BLOBS_IN_REQUEST:
        check_size(
            "the model",
            sum(map(len, pieces.values())),
            (limits.BLOBS_IN_REQUEST - len(modules)) * PIECE_BYTES,
        )
    return [Blob(digest, piece) for digest, piece in pieces.items()]


def load(session: Session, module: Module, emulated: bool) -> RemoteModule:
    blobs = [module_blob(module), *weight_blobs(module)]
    reply = session.ask(jobs.Request(load=jobs.Load(without_weights=True)), blobs[:1])
    if module.kernels[0].plan and "format version" in reply.failure.message:
        raise _too_old(session, "run this model")
    require_success(reply)
    if len(blobs) > 1:
        require_success(session.ask(jobs.Request(load=jobs.Load(), time_limit=_LOADING_SECONDS), blobs))
    return RemoteModule(session, blobs[0], module.kernels, emulated, blobs[1:])


def _too_old(session: Session, task: str) -> ArgumentError:
    return ArgumentError(
        f"the agent of device {session.grant.device.name} is too old to {task}. Upgrade kernelfarm there."
    )


def check_time_limit(seconds: object) -> float:
    limit = check_seconds("time_limit", seconds)
    if not limit:
        raise ArgumentError("time_limit must be more than zero")
    return min(limit, limits.TIME_LIMIT_SECONDS)


def require_success(reply: jobs.Reply) -> jobs.Reply:
    if not reply.HasField("failure"):
        return reply
    failure = read_failure(reply.failure)
    kinds = {Cause.REFUSED_TARGET: TargetError, Cause.INVALID: ArgumentError}
    raise kinds.get(failure.cause, KernelError)(failure.message)


class RemoteTensor:
    """A tensor kept on a device, until nothing refers to it, a kernel crashes there or the lease ends."""

    def __init__(self, session: Session, shape: tuple[int, ...], dtype: DType):
        self.shape, self.dtype = shape, dtype
        self._session, self._handle = session, next(_handles)
        self._bytes = math.prod(shape) * dtype.bytes
        check_size("the tensor", self._bytes, limits.TENSOR_BYTES)
        weakref.finalize(self, session.unused_tensors.append, self._handle)

    def download(self) -> Array:
        array = np.empty(self.shape, self.dtype.numpy)
        request = jobs.Request(download=jobs.Download(tensor=self._handle))
        require_success(self._session.ask(request, into=[raw(array)]))
        return array

    def __repr__(self) -> str:
        return f"<RemoteTensor {self.dtype}{list(self.shape)} on {self._session.grant.device.name}>"

    def _send(self, *payload: memoryview) -> None:
        request = jobs.Request(upload=jobs.Upload(tensor=self._handle, size=self._bytes))
        require_success(self._session.ask(request, payload=payload))


def upload(session: Session, value: Any) -> RemoteTensor:
    if isinstance(value, np.ma.MaskedArray):
        raise ArgumentError("a kernel would ignore a masked array's mask. Upload its .filled().")
    foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
    array = arguments.from_dlpack(value, "the tensor to upload") if foreign else np.asarray(value)
    tensor = RemoteTensor(session, array.shape, _dtype(array.dtype))
    if array.nbytes > _RESERVE_BYTES:
        tensor._send()
    tensor._send(raw(array))
    return tensor


def zeros(session: Session, shape: int | Sequence[int], dtype: npt.DTypeLike) -> RemoteTensor:
    extents = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if not all(isinstance(extent, numbers.Integral) and extent >= 0 for extent in extents):
        raise ArgumentError(f"a shape is made of whole numbers, zero or more, not {shape!r}")
    tensor = RemoteTensor(session, tuple(map(int, extents)), _dtype(dtype))
    tensor._send()
    return tensor


def _dtype(dtype: npt.DTypeLike) -> DType:
    try:
        return DType(dtype if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype).name)
    except (TypeError, ValueError):
        raise ArgumentError(f"a tensor cannot have dtype {dtype}. {suggest(str(dtype), DType)}") from None


class RemoteModule:
    """A module on a device, called and timed as a local one is. `Device.load` makes one.

    Any input or output may be a RemoteTensor. A run that crashes, or takes more than `time_limit` seconds,
    raises KernelError. The lease and the module outlive that, but the device's tensors do not.
    """

    def __init__(
        self,
        session: Session,
        blob: Blob,
        kernels: tuple[Kernel, ...],
        emulated: bool,
        weights: Sequence[Blob] = (),
    ):
        self._session, self._kernels, self._emulated = session, kernels, emulated
        self._blobs = [blob, *weights]

    def __call__(
        self,
        /,
        *inputs: object,
        out: object = None,
        threads: int | None = None,
        time_limit: float = 60.0,
        **named: object,
    ) -> Any:
        """Run the kernel on inputs given by position or name. Return its output, or a tuple of several."""
        request, payload = self._request(inputs, named, threads, time_limit)
        outputs = self._outputs(out)
        request.call.outputs.extend(map(_handle, outputs))
        # Results arrive in arrays of their own, so that a failure half way leaves the caller's untouched.
        local = [output for output in outputs if isinstance(output, np.ndarray)]
        arrivals = local if out is None else [np.empty(each.shape, each.dtype.name) for each in local]
        require_success(self._session.ask(request, self._blobs, payload, [raw(each) for each in arrivals]))
        if out is not None:
            for output, arrival in zip(local, arrivals, strict=True):
                output[...] = arrival
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def time(
        self,
        /,
        *inputs: object,
        threads: int | None = None,
        flush: bool = False,
        seconds: float = 0.2,
        counters: bool = False,
        time_limit: float = 60.0,
        **named: object,
    ) -> Timing:
        """Time the kernel on the device for about `seconds`, with its constant inputs already packed."""
        counters, named = option_or_input(self._kernel, counters, named)
        request, payload = self._request(inputs, named, threads, time_limit)
        request.call.outputs.extend(0 for _ in self._kernel.outputs)
        request.call.seconds, request.call.flush = check_seconds("seconds", seconds), bool(flush)
        request.call.counters = counters
        reply = require_success(self._session.ask(request, self._blobs, payload))
        counted = read_counters(reply.timings[0].counters) if counters else None
        return Timing(tuple(reply.timings[0].samples), self._emulated, counted)

    @property
    def plan(self) -> ModulePlan:
        return plan_of(self._kernel)

    def profile(
        self,
        /,
        *inputs: object,
        threads: int | None = None,
        seconds: float = 0.5,
        counters: bool = False,
        time_limit: float = 60.0,
        **named: object,
    ) -> Profile:
        """Time each step inside whole calls on the device, for about `seconds`."""
        counters, named = option_or_input(self._kernel, counters, named)
        request, payload = self._request(inputs, named, threads, time_limit)
        request.call.outputs.extend(0 for _ in self._kernel.outputs)
        request.call.seconds, request.call.profile = (
            check_seconds("seconds", seconds),
            bool(self._kernel.plan),
        )
        request.call.counters = counters
        reply = require_success(self._session.ask(request, self._blobs, payload))
        if len(reply.timings) != len(self.plan.steps):
            raise _too_old(self._session, "profile a model")
        profile = Profile.of(self.plan, [each.seconds for each in reply.timings], self._emulated)
        if not counters:
            return profile
        by_step = [read_counters(each.counters) for each in reply.timings if each.HasField("counters")]
        whole = reply.counters if request.call.profile else reply.timings[0].counters
        return profile._with_counters(read_counters(whole), by_step)

    def __getitem__(self, name: str) -> RemoteModule:
        """One of the module's kernels, as a module."""
        kernels = {kernel.name: kernel for kernel in self._kernels}
        if name not in kernels:
            raise ArgumentError(f"the module has no kernel {name!r}. {suggest(str(name), kernels)}")
        return RemoteModule(self._session, self._blobs[0], (kernels[name],), self._emulated, self._blobs[1:])

    def __repr__(self) -> str:
        names = ", ".join(kernel.name for kernel in self._kernels)
        return f"<RemoteModule {names} on {self._session.grant.device.name}>"

    @property
    def _kernel(self) -> Kernel:
        if len(self._kernels) > 1:
            names = [kernel.name for kernel in self._kernels]
            raise ArgumentError(
                f"the module has several kernels ({', '.join(names)}). Choose one: module[{names[0]!r}]."
            )
        return self._kernels[0]

    def _request(
        self, inputs: Sequence[object], named: Mapping[str, object], threads: int | None, time_limit: float
    ) -> tuple[jobs.Request, list[memoryview]]:
        kernel = self._kernel
        inputs, named = by_name(tuple(inputs), named)
        for parameter in (*kernel.inputs, *kernel.outputs):
            check_size(parameter.name, parameter.bytes, limits.TENSOR_BYTES)
        names = [parameter.name for parameter in kernel.inputs]
        given = dict(zip(names, inputs, strict=False)) | {
            name: named.get(name) for name in names[len(inputs) :]
        }
        kept = {name: value for name, value in given.items() if isinstance(value, RemoteTensor)}
        # `check_inputs` treats a tensor that is on the device as an input that is already bound.
        arrays = arguments.check_inputs(
            kernel,
            [
                value
                for name, value in itertools.zip_longest(names[: len(inputs)], inputs)
                if name not in kept
            ],
            {
                name: value
                for name, value in named.items()
                if name not in kept or name in names[: len(inputs)]
            },
            dict.fromkeys(kept, np.empty(0)),
        )
        call = jobs.Call(
            kernel=kernel.name, threads=0 if threads is None else arguments.check_threads(threads)
        )
        for parameter in kernel.inputs:
            call.inputs.append(
                self._check(parameter, kept[parameter.name])._handle if parameter.name in kept else 0
            )
        payload = [raw(array) for name, array in zip(names, arrays, strict=True) if name not in kept]
        return jobs.Request(call=call, time_limit=check_time_limit(time_limit)), payload

    def _outputs(self, out: object) -> Sequence[Array | RemoteTensor]:
        kernel = self._kernel
        if out is None:
            return [arguments.allocate(parameter) for parameter in kernel.outputs]
        values = out if isinstance(out, tuple | list) else (out,)
        if not any(isinstance(value, RemoteTensor) for value in values):
            return arguments.check_outputs(kernel, out)
        if len(values) != len(kernel.outputs) or not all(isinstance(each, RemoteTensor) for each in values):
            raise ArgumentError(
                f"out= needs arrays for all {len(kernel.outputs)} outputs, or tensors for all"
            )
        return [self._check(*pair) for pair in zip(kernel.outputs, values, strict=True)]

    def _check(self, parameter: Parameter, tensor: RemoteTensor) -> RemoteTensor:
        if tensor._session is not self._session:
            raise ArgumentError(f"the tensor given for {parameter.name} belongs to another lease")
        if (tensor.shape, tensor.dtype) != (parameter.shape, parameter.dtype):
            raise ArgumentError(
                f"{parameter.name} of {self._kernel.name} must be {parameter.dtype}{list(parameter.shape)}, "
                f"not {tensor.dtype}{list(tensor.shape)}"
            )
        return tensor


def _handle(value: Array | RemoteTensor) -> int:
    return value._handle if isinstance(value, RemoteTensor) else 0
