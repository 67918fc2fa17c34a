"""The agent's side of one lease: passes requests to a worker, and replaces the worker when it dies."""

from __future__ import annotations

import asyncio
import hashlib
import math
import signal
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress

import grpc

from ...proto import session_pb2 as jobs
from ...proto import tracker_pb2 as wire
from ...rpc.transport import limits
from ...rpc.transport.pacing import Pace
from . import blobs
from .blobs import BlobCache, CachedBlob
from .pool import WorkerGone, WorkerHandle, WorkerPool, explain_death

Stream = grpc.aio.StreamStreamCall[wire.DeviceFrame, wire.ClientFrame]

# What a worker keeps beyond the blobs of its present request.
_KEPT_BLOBS, _KEPT_BYTES = 64, 256 * limits.MIB
# A worker enforces the time limit itself. If it fails to, the agent kills it this much later.
_BACKSTOP_SECONDS = 30.0


class DeviceFault(Exception):
    """The hardware cannot run kernels, through no fault of this one."""


class _Violation(Exception):
    """The client broke the session's rules."""


class _Inbox:
    """The client's frames, as requests and the bytes of their payloads."""

    def __init__(self, stream: Stream):
        self._stream = stream
        self._data = b""
        self._unread = 0

    async def next_request(self) -> jobs.Request:
        frame = await self._read()
        if self._data or not frame.HasField("request"):
            raise _Violation("data came where a request was due")
        request, self._data = frame.request, frame.data
        _check_limits(request)
        self._unread = request.payload_bytes + sum(blob.size for blob in request.blobs if blob.attached)
        return request

    async def take(self, size: int) -> AsyncIterator[bytes]:
        while size:
            if not self._data:
                frame = await self._read()
                if frame.HasField("request"):
                    raise _Violation("a request came where data was due")
                self._data = frame.data
            chunk, self._data = self._data[:size], self._data[size:]
            size, self._unread = size - len(chunk), self._unread - len(chunk)
            if chunk:
                yield chunk

    async def skip_payload(self) -> None:
        async for _ in self.take(self._unread):
            pass

    async def _read(self) -> wire.ClientFrame:
        frame = await self._stream.read()
        if frame is None:
            raise _Violation("a frame is malformed")
        if not isinstance(frame, wire.ClientFrame):
            raise EOFError
        return frame


def _check_limits(request: jobs.Request) -> None:
    if len(request.blobs) > limits.BLOBS_IN_REQUEST or len(request.race.modules) > limits.BLOBS_IN_REQUEST:
        raise _Violation(f"a request may name at most {limits.BLOBS_IN_REQUEST} blobs")
    if any(blob.size > limits.BLOB_BYTES for blob in request.blobs):
        raise _Violation(f"a blob may have at most {limits.BLOB_BYTES >> 20:,} MiB")
    if request.payload_bytes > limits.TENSOR_BYTES * max(1, len(request.call.inputs)):
        raise _Violation(f"a tensor may have at most {limits.TENSOR_BYTES >> 20:,} MiB")


class Lease:
    def __init__(
        self,
        stream: Stream,
        offer: wire.Offer,
        pool: WorkerPool,
        cores: Sequence[int],
        cache: BlobCache,
        on_crash: Callable[[str], None],
    ):
        self._stream, self._offer, self._inbox = stream, offer, _Inbox(stream)
        self._pool, self._cores, self._cache, self._on_crash = pool, cores, cache, on_crash
        self._worker: WorkerHandle | None = None

    async def serve(self) -> None:
        """Answer the client until the stream ends. Raises DeviceFault. Call `clean` afterwards."""
        # Writing to a stream that has ended raises InvalidStateError.
        with suppress(EOFError, grpc.RpcError, asyncio.InvalidStateError):
            await self._stream.write(wire.DeviceFrame(accept=self._offer.lease))
            try:
                while True:
                    await self._answer(await self._inbox.next_request())
                    await self._inbox.skip_payload()
            except _Violation as violation:
                await self._stream.write(wire.DeviceFrame(violation=str(violation)))
                await self._stream.done_writing()
                await self._stream.code()

    async def clean(self) -> None:
        self._stream.cancel()
        await self._end_worker()

    async def _answer(self, request: jobs.Request) -> None:
        if refusal := self._refusal(request):
            return await self._reply(failure=jobs.Failure(cause=jobs.Failure.INVALID, message=refusal))
        contents = await self._gather_blobs(request)
        if missing := [
            position for position, blob in enumerate(request.blobs) if blob.digest not in contents
        ]:
            await self._inbox.skip_payload()
            return await self._stream.write(wire.DeviceFrame(reply=jobs.Reply(missing_blobs=missing)))
        worker = await self._live_worker()
        try:
            await self._forward_request(worker, request, contents)
            async with asyncio.timeout(_backstop(request)):
                reply = await worker.receive_reply()
            await self._forward_reply(worker, reply)
        except (WorkerGone, TimeoutError) as error:
            code = await self._end_worker()
            failure = explain_death(
                -signal.SIGALRM if isinstance(error, TimeoutError) else code, request.time_limit
            )
            self._on_crash(failure.message)
            await self._reply(failure)

    def _refusal(self, request: jobs.Request) -> str | None:
        """Why a well-formed request cannot be served here, if it cannot."""
        longest = limits.TIME_LIMIT_SECONDS
        if request.WhichOneof("job") in ("call", "measure", "race") and not 0 < request.time_limit <= longest:
            return f"a time limit must be above 0 and at most {longest:g} s"
        if not all(0 <= seconds <= longest for seconds in (request.call.seconds, request.race.seconds)):
            return f"a kernel can be timed for at most {longest:g} s"
        if (needed := blobs.cost(blob.size for blob in request.blobs)) > self._cache.capacity:
            return (
                f"the job's arrays and modules take {needed / limits.MIB:,.1f} MiB, and the device's "
                f"cache holds {self._cache.capacity >> 20:,} MiB. Start its agent with a larger --cache."
            )
        return None

    async def _gather_blobs(self, request: jobs.Request) -> dict[bytes, CachedBlob]:
        """Those of the request's blobs that are cached or attached, by digest."""
        scope = self._offer.cache_scope
        # Looking first marks them as used, so that the new ones do not push them out.
        found = {
            blob.digest: content for blob in request.blobs if (content := self._cache.get(scope, blob.digest))
        }
        for blob in request.blobs:
            if blob.attached:
                self._cache.make_room(blob.size)
                chunks, digest = [], hashlib.sha256()
                async for chunk in self._inbox.take(blob.size):
                    chunks.append(chunk)
                    digest.update(chunk)
                if digest.digest() != blob.digest:
                    raise _Violation("a blob does not match its digest. Was an array changed while in use?")
                found[blob.digest] = CachedBlob(blob.size, tuple(chunks))
                self._cache.put(scope, blob.digest, found[blob.digest])
        if any(blob.digest in found and found[blob.digest].size != blob.size for blob in request.blobs):
            raise _Violation("a blob does not have the size that was stated")
        return found

    async def _live_worker(self) -> WorkerHandle:
        # One that died between requests is not the next kernel's fault.
        if self._worker and not self._worker.is_waiting():
            await self._end_worker()
        try:
            self._worker = self._worker or await self._pool.take(self._cores)
        except OSError as error:
            raise DeviceFault(f"cannot start a worker: {error}") from None
        return self._worker

    async def _end_worker(self) -> int | None:
        worker, self._worker = self._worker, None
        return await self._pool.end(worker) if worker else None

    async def _forward_request(
        self, worker: WorkerHandle, request: jobs.Request, contents: dict[bytes, CachedBlob]
    ) -> None:
        held = worker.blobs
        for blob in request.blobs:
            blob.attached = held.pop(blob.digest, None) is None
            held[blob.digest] = blob.size
        del request.forget_blobs[:]
        others = [digest for digest in held if digest not in contents] if contents else []
        while len(others) > _KEPT_BLOBS or sum(held[digest] for digest in others) > _KEPT_BYTES:
            del held[others[0]]
            request.forget_blobs.append(others.pop(0))
        await worker.send_request(request)
        for blob in request.blobs:
            for chunk in contents[blob.digest].chunks if blob.attached else ():
                await worker.send(chunk)
        async for chunk in self._inbox.take(request.payload_bytes):
            await worker.send(chunk)

    async def _forward_reply(self, worker: WorkerHandle, reply: jobs.Reply) -> None:
        if reply.failure.cause == jobs.Failure.DEVICE_FAULT:
            raise DeviceFault(reply.failure.message)
        if reply.failure.cause == jobs.Failure.CRASH:
            self._on_crash(reply.failure.message)
        frame, unread = wire.DeviceFrame(reply=reply), reply.payload_bytes
        pace = Pace()
        while True:
            if unread:
                frame.data = data = await worker.receive(min(unread, pace.frame_bytes()))
                pace.advance(len(data))
                unread -= len(data)
            await self._stream.write(frame)
            if not unread:
                break
            frame = wire.DeviceFrame()
        if reply.retire:
            await self._end_worker()

    async def _reply(self, failure: jobs.Failure) -> None:
        # The client may be waiting to finish sending before it listens.
        await self._inbox.skip_payload()
        await self._stream.write(wire.DeviceFrame(reply=jobs.Reply(failure=failure)))


def _backstop(request: jobs.Request) -> float:
    """The longest that a worker which keeps to the time limit can take."""
    cases = len(request.measure.problem.cases) + len(request.race.problem.cases)
    runs = max(2, len(request.race.modules)) * (cases + 5)
    limit = request.time_limit if math.isfinite(request.time_limit) else 0
    return _BACKSTOP_SECONDS + runs * max(limit, 0) + 2 * (request.call.seconds + request.race.seconds)
