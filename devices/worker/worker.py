"""The process that runs uploaded code. It answers its agent's requests, one at a time, for one lease."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from ...proto import session_pb2 as wire
from ...rpc.measurement import Measurement
from ...rpc.messages import write_counters, write_failure, write_timing
from ...rpc.transport import limits
from ...runtime.errors import ArgumentError, DeviceLostError, Error, TargetError
from ...runtime.module import file as module_file
from ...runtime.module import timing
from ...runtime.module.arguments import Array
from ...runtime.module.module import Module, module_of
from ...runtime.module.profile import time_steps
from ...runtime.module.weights import Weights
from ..backends.backend import Backend, Crash, DeviceBuffer, backend_class
from ..backends.pages import Pages
from ..settings import Hardware
from .calls import set_up_call
from .selftest import self_test
from .trials import LimitedLaunch, Trials, WrongOutput

# LLVM's JIT keeps about 10 KB for each module that it has ever loaded.
MODULES_BEFORE_RETIRING = 1000
PROBLEMS_KEPT = 4

Answer = tuple[wire.Reply, Sequence[DeviceBuffer]]


class Link:
    """The worker's end of its socket. Raises EOFError when the agent has closed the other."""

    def __init__(self, connection: socket.socket):
        self._connection = connection
        self._unread = 0

    def receive(self) -> wire.Request:
        length = int.from_bytes(self._read(memoryview(bytearray(4))), "little")
        request = wire.Request.FromString(bytes(self._read(memoryview(bytearray(length)))))
        self._unread = request.payload_bytes + sum(blob.size for blob in request.blobs if blob.attached)
        return request

    def fill(self, buffer: DeviceBuffer) -> None:
        """Move the next part of the payload into a buffer."""
        if buffer.size > self._unread:
            raise ArgumentError("the payload is shorter than the tensors that it should hold")
        for offset in range(0, buffer.size, len(self._scratch)):
            chunk = self._read(self._scratch[: buffer.size - offset])
            self._unread -= len(chunk)
            buffer.write(offset, chunk)

    def send(self, reply: wire.Reply, payload: Sequence[memoryview]) -> None:
        while self._unread:
            self._unread -= len(self._read(self._scratch[: self._unread]))
        reply.payload_bytes = sum(map(len, payload))
        message = reply.SerializeToString()
        self._connection.sendall(len(message).to_bytes(4, "little") + message)
        for part in payload:
            self._connection.sendall(part)

    @cached_property
    def _scratch(self) -> memoryview:
        return Pages(limits.CHUNK_BYTES).read()

    def _read(self, space: memoryview) -> memoryview:
        rest = space
        while rest:
            if not (count := self._connection.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise EOFError
            rest = rest[count:]
        return space


def serve(connection: socket.socket, hardware: Hardware) -> None:
    link = Link(connection)
    handler = RequestHandler(link, hardware)
    with suppress(EOFError, ConnectionError):
        while True:
            link.send(*handler.answer(link.receive()))


class RequestHandler:
    """Holds what one lease has uploaded, and runs its requests on the backend."""

    def __init__(self, link: Link, hardware: Hardware):
        self._link, self._hardware = link, hardware
        self._blobs: dict[bytes, Pages] = {}
        self._modules: dict[bytes, Module] = {}
        # Models' weights, by the digests of their pieces.
        self._weights: dict[tuple[bytes, ...], Weights] = {}
        self._problems: dict[object, Trials] = {}
        self._tensors: dict[int, DeviceBuffer] = {}
        self._modules_loaded = 0
        self._fault = ""
        try:
            self._backend: Backend = backend_class(hardware)(**hardware.options)
        except Exception as error:  # Whatever it is, it becomes the reason for the device's quarantine.
            self._fault = str(error) or repr(error)

    def answer(self, request: wire.Request) -> tuple[wire.Reply, list[memoryview]]:
        failure, retire = wire.Failure, False
        try:
            if self._fault:
                raise DeviceLostError(self._fault)
            # The agent assumes that every blob it sent was kept, so a worker that fails here is replaced.
            retire = True
            self._update(request)
            retire = False
            reply, buffers = self._run(request)
            reply.retire = self._modules_loaded >= MODULES_BEFORE_RETIRING and not self._tensors
            return reply, [buffer.read() for buffer in buffers]
        except WrongOutput as wrong:
            # A kernel with a wrong output may also have written out of bounds, so retire the worker.
            problem, retire = write_failure(wrong.failure), not self._tensors
        except Crash as crash:
            problem, retire = (
                failure(cause=failure.CRASH, message=str(crash), signal=crash.signal or ""),
                True,
            )
        except DeviceLostError as error:
            problem = failure(cause=failure.DEVICE_FAULT, message=str(error))
        except TargetError as error:
            problem = failure(cause=failure.REFUSED_TARGET, message=str(error))
        except MemoryError as error:
            limit = f"a worker may use {self._hardware.memory_bytes >> 20:,} MiB of main memory"
            message = f"the device is out of memory ({str(error) or 'an allocation failed'}); {limit}"
            problem = failure(cause=failure.INVALID, message=message)
        except (Error, ValueError, IndexError) as error:
            message = str(error) if isinstance(error, Error) else f"the request is malformed: {error}"
            problem = failure(cause=failure.INVALID, message=message)
        return wire.Reply(failure=problem, retire=retire), []

    def _update(self, request: wire.Request) -> None:
        for handle in request.free_tensors:
            self._tensors.pop(handle, None)
        for digest in request.forget_blobs:
            del self._blobs[digest]
            self._modules.pop(digest, None)
            self._forget_weights(digest)
        for blob in request.blobs:
            if blob.attached:
                pages = self._blobs[blob.digest] = Pages(blob.size)
                self._link.fill(pages)
                pages.protect()

    def _run(self, request: wire.Request) -> Answer:
        match request.WhichOneof("job"):
            case "self_test":
                self_test(self._backend, request.time_limit)
                return wire.Reply(target=self._backend.target.to_json()), []
            case "load":
                blob = request.blobs[request.load.module]
                is_awaited = request.load.without_weights and blob.digest not in self._modules
                if not (is_awaited and self._decode(blob).detached):
                    self._module(request, request.load.module)
            case "upload":
                self._tensors.pop(request.upload.tensor, None)
                self._tensors[request.upload.tensor] = self._allocate(
                    request.upload.size, bool(request.payload_bytes)
                )
            case "download":
                return wire.Reply(), [self._tensor(request.download.tensor)]
            case "call":
                return self._call(request, request.call)
            case "measure":
                job = request.measure
                positions = [job.candidate, job.rival] if job.HasField("rival") else [job.candidate]
                trials, (module, *rival) = self._trials(request, job.problem, positions)
                return _timings(
                    trials.measure(module, rival[0] if rival else None, request.time_limit, job.once)
                )
            case "race":
                trials, modules = self._trials(request, request.race.problem, request.race.modules)
                return _timings(
                    trials.race(modules, request.race.seconds, request.time_limit, request.race.counters)
                )
        return wire.Reply(), []

    def _call(self, request: wire.Request, call: wire.Call) -> Answer:
        module = self._module(request, call.module)[call.kernel]
        module, inputs, outputs = set_up_call(module, call, self._tensor, self._allocate)
        if call.profile:
            return self._profile(request, module, inputs, outputs)
        launch = LimitedLaunch(
            self._backend, module, inputs, outputs, call.threads, request.time_limit, is_checked=False
        )
        if not call.HasField("seconds"):
            launch.time(1)
            return wire.Reply(), [
                buffer for buffer, handle in zip(outputs, call.outputs, strict=True) if not handle
            ]
        times = timing.measure(
            lambda calls: launch.time(calls, call.flush), seconds=call.seconds, flush=call.flush
        )
        # An hour's samples would not fit in a message.
        samples = times.samples[:: 1 + len(times.samples) // 10_000]
        counters = launch.count(call.seconds, times.median, call.flush) if call.counters else None
        return _timings([Measurement(seconds=times.median, samples=samples, counters=counters)])

    def _profile(
        self, request: wire.Request, module: Module, inputs: list[DeviceBuffer], outputs: list[DeviceBuffer]
    ) -> Answer:
        if not module.kernels[0].plan:
            raise ArgumentError("only a model has steps to profile")
        profiler, call = module._profiler, request.call
        stamps = self._allocate(profiler.kernels[0].outputs[-1].bytes, False)
        launch = LimitedLaunch(
            self._backend, profiler, inputs, [*outputs, stamps], call.threads, request.time_limit
        )

        def timestamps() -> Array:
            launch.time(1)
            return np.frombuffer(stamps.read(), np.int64)

        times = time_steps(timestamps, call.seconds)
        reply, _ = answer = _timings([Measurement(seconds=each) for each in times])
        if call.counters:
            reply.counters.CopyFrom(write_counters(whole := launch.count(call.seconds, sum(times))))
            by_step = launch.count_steps(call.seconds, sum(times)) if whole else []
            for step, counters in zip(reply.timings, by_step, strict=False):
                step.counters.CopyFrom(write_counters(counters))
        return answer

    def _allocate(self, size: int, from_payload: bool) -> DeviceBuffer:
        if size > limits.TENSOR_BYTES:
            raise ArgumentError(
                f"a tensor has {size:,} bytes, and the limit is {limits.TENSOR_BYTES >> 20:,} MiB"
            )
        buffer = self._backend.allocate(size)
        if from_payload:
            self._link.fill(buffer)
        return buffer

    def _tensor(self, handle: int) -> DeviceBuffer:
        if handle not in self._tensors:
            raise ArgumentError(
                "the tensor was lost when the device's worker crashed or was stopped. Upload it again."
            )
        return self._tensors[handle]

    def _module(self, request: wire.Request, position: int) -> Module:
        blob = request.blobs[position]
        if blob.digest not in self._modules:
            contents = self._decode(blob)
            module = module_of(contents)
            if contents.detached:
                module = module._with_weights(self._joined(contents.detached))
                if hasattr(self._backend, "keep_weights"):
                    self._backend.keep_weights(module)
            self._modules[blob.digest] = module
            self._modules_loaded += 1
        return self._modules[blob.digest]

    def _decode(self, blob: wire.Blob) -> module_file.Contents:
        if blob.size > limits.MODULE_BYTES:
            raise ArgumentError(f"a module may have at most {limits.MODULE_BYTES >> 20} MiB")
        contents = module_file.decode(bytes(self._blobs[blob.digest].read()), "the data")
        self._backend.target.check_runs(contents.target)
        return contents

    def _joined(self, digests: tuple[bytes, ...]) -> Weights:
        """Weights from their pieces. Each then becomes a part of the whole, so none is held twice."""
        if digests not in self._weights:
            if not all(digest in self._blobs for digest in digests):
                raise ArgumentError("the request does not list the weights of its module")
            whole = self._blobs[digests[0]]
            if len(digests) > 1:
                whole, offset = Pages(sum(self._blobs[digest].size for digest in digests)), 0
                for digest in digests:
                    whole.write(offset, self._blobs[digest].read())
                    self._blobs[digest] = whole.window(offset, self._blobs[digest].size)
                    offset += self._blobs[digest].size
                whole.protect()
            self._weights[digests] = Weights(whole.array)
        return self._weights[digests]

    def _forget_weights(self, piece: bytes) -> None:
        for digests in [each for each in self._weights if piece in each]:
            weights = self._weights.pop(digests)
            self._modules = {key: each for key, each in self._modules.items() if each._weights is not weights}

    def _trials(
        self, request: wire.Request, problem: wire.Problem, positions: Sequence[int]
    ) -> tuple[Trials, list[Module]]:
        modules = [self._module(request, position) for position in positions]
        if any(len(module.kernels) != 1 for module in modules):
            raise ArgumentError("a module to measure must have exactly one kernel")
        (kernel,) = modules[0].kernels
        arrays = tuple(
            blob.digest for position, blob in enumerate(request.blobs) if position not in positions
        )
        key = problem.SerializeToString(), arrays, kernel.outputs, kernel.updates
        trials = self._problems.pop(key, None)
        if trials is None:
            while len(self._problems) >= PROBLEMS_KEPT:
                del self._problems[next(iter(self._problems))]
            trials = Trials(
                self._backend, problem, [self._blobs[blob.digest] for blob in request.blobs], kernel
            )
        self._problems[key] = trials
        return trials, modules


def _timings(results: Sequence[Measurement]) -> Answer:
    return wire.Reply(timings=map(write_timing, results)), []
