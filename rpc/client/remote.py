"""Modules and tensors on a leased device."""

from __future__ import annotations

import copy
import itertools
import math
import numbers
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from ...proto import session_pb2 as jobs
from ...runtime.dtypes import DType
from ...runtime.errors import ArgumentError, KernelError, TargetError, suggest
from ...runtime.module import arguments, updating
from ...runtime.module.arguments import Array, prefix
from ...runtime.module.manifest import Kernel, Parameter
from ...runtime.module.module import Module, by_name, option_or_input
from ...runtime.module.plan import ModulePlan
from ...runtime.module.profile import Profile, plan_of
from ...runtime.module.sizes import Shape, check_stored, sizes_from_shapes
from ...runtime.module.timing import Timing
from ...runtime.module.weights import PIECE_BYTES
from ..measurement import Cause
from ..messages import read_counters, read_failure
from ..transport import limits
from .session import Blob, Session, check_seconds, check_size

if TYPE_CHECKING:
    from .state import RemoteState

# Above this size, the device is asked for the memory before the content is sent.
_RESERVE_BYTES = 16 * limits.MIB
# An agent waits in proportion to a request's time limit, and a board's link may be slow to take weights.
_LOADING_SECONDS = 300.0
_handles = itertools.count(1)
# In place of `out`, for a call whose outputs nobody gets.
_TIMED = object()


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
    if "format version" in reply.failure.message:
        raise _too_old(session, "run this model" if module.kernels[0].plan else "run this module")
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
        # For a prefix, the tensor that owns the memory.
        self._whole: RemoteTensor | None = None

    def __getitem__(self, key: slice | tuple[slice, ...]) -> RemoteTensor:
        """A prefix that shares the tensor's memory, as in `cache[:, :n]`."""
        parts = key if isinstance(key, tuple) else (key,)
        if len(parts) > len(self.shape) or not all(
            isinstance(part, slice)
            and part.start in (None, 0)
            and part.step in (None, 1)
            and isinstance(part.stop, numbers.Integral | None)
            for part in parts
        ):
            raise ArgumentError(f"a tensor on a device gives only prefixes, such as [:, :5], not {key!r:.80}")
        prefix = copy.copy(self)
        prefix.shape = (
            *(len(range(extent)[part]) for extent, part in zip(self.shape, parts, strict=False)),
            *self.shape[len(parts) :],
        )
        prefix._whole = self._whole or self
        return prefix

    def download(self) -> Array:
        if self._whole:
            return self._whole.download()[prefix(self.shape)].copy()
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
        request, payload, outputs = self._request(inputs, named, threads, time_limit, out)
        # Results arrive in arrays of their own, so that a failure half way leaves the caller's untouched.
        local = [output for output in outputs if isinstance(output, np.ndarray)]
        are_new = out is None and not self._kernel.updates
        arrivals = local if are_new else [np.empty(each.shape, each.dtype.name) for each in local]
        require_success(self._session.ask(request, self._blobs, payload, [raw(each) for each in arrivals]))
        if not are_new:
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
        request, payload, _ = self._request(inputs, named, threads, time_limit)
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
        request, payload, _ = self._request(inputs, named, threads, time_limit)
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

    def with_state(self, values: Mapping[str, object] = {}, /, **named: object) -> RemoteState:
        """A new state on the device, for this module's calls to update in place. See `Module.with_state`."""
        from .state import RemoteState  # which imports this module

        state = RemoteState(self, self._kernel, {})
        state.reset(values, **named)
        return state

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
        self,
        inputs: Sequence[object],
        named: Mapping[str, object],
        threads: int | None,
        time_limit: float,
        out: object = _TIMED,
    ) -> tuple[jobs.Request, list[memoryview], Sequence[Array | RemoteTensor]]:
        """A call, its payload, and where its outputs go."""
        declared = kernel = self._kernel
        inputs, named = by_name(tuple(inputs), named)
        named, named_sizes = arguments.split_sizes(kernel, named)
        given = arguments.in_order(kernel, inputs, named, {})
        if kernel.sizes:
            shapes = arguments.shapes_of_call(kernel, given, None if out is _TIMED else out)
            kernel = kernel.at(sizes_from_shapes(kernel, shapes, named_sizes))
        for parameter in (*kernel.inputs, *kernel.outputs):
            check_size(parameter.name, parameter.bytes, limits.TENSOR_BYTES)
        tensors = [
            self._check(parameter, value)
            if isinstance(value, RemoteTensor)
            else arguments.check_input(kernel, parameter, value)
            for parameter, value in zip(kernel.inputs, given, strict=True)
        ]
        if out is None and kernel.updates:
            out = updating.default_outputs(declared, kernel, given)
        outputs = [] if out is _TIMED else self._outputs(kernel, out)
        call = jobs.Call(
            kernel=kernel.name,
            threads=0 if threads is None else arguments.check_threads(threads),
            inputs=map(_handle, tensors),
            outputs=[*map(_handle, outputs)] or [0] * len(kernel.outputs),
            sizes=kernel.size_values,
            stored={
                position: jobs.Shape(extents=shape)
                for position, shape in _stored(kernel, [*tensors, *outputs]).items()
            },
        )
        payload = [raw(each) for each in tensors if isinstance(each, np.ndarray)]
        return jobs.Request(call=call, time_limit=check_time_limit(time_limit)), payload, outputs

    def _outputs(self, kernel: Kernel, out: object) -> Sequence[Array | RemoteTensor]:
        if out is None:
            return [arguments.allocate(parameter) for parameter in kernel.outputs]
        values = out if isinstance(out, tuple | list) else (out,)
        kept = {position: each for position, each in enumerate(values) if isinstance(each, RemoteTensor)}
        if not kept:
            return arguments.check_outputs(kernel, out)
        # State may stay on the device while the other results come back.
        if len(values) != len(kernel.outputs) or (len(kept) < len(values) and not kernel.updates):
            raise ArgumentError(
                f"out= needs arrays for all {len(kernel.outputs)} outputs, or tensors for all"
            )
        others = [position for position in range(len(values)) if position not in kept]
        returning = replace(kernel, outputs=tuple(kernel.outputs[position] for position in others))
        arrays = iter(arguments.check_outputs(returning, [values[position] for position in others]))
        return [
            self._check(parameter, kept[position]) if position in kept else next(arrays)
            for position, parameter in enumerate(kernel.outputs)
        ]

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


def _stored(kernel: Kernel, tensors: Sequence[Array | RemoteTensor]) -> dict[int, Shape]:
    """By position, the whole shape of each kept tensor of which the call gets only a prefix."""
    stored = {
        position: each._whole.shape
        for position, each in enumerate(tensors)
        if isinstance(each, RemoteTensor) and each._whole
    }
    check_stored(kernel, stored)
    for position in stored:
        owner = kernel.storage[position]
        if owner >= len(tensors) or _handle(tensors[position]) != _handle(tensors[owner]):
            raise ArgumentError(
                f"{kernel.name} updates {kernel.inputs[position].name}, which is part of a larger tensor. "
                "Give a part of that same tensor in out=."
            )
    return stored
