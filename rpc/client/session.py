"""The client's end of a lease's stream: requests and replies, with their blobs and payloads."""

from __future__ import annotations

import hashlib
import math
import numbers
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import grpc

from ...proto import session_pb2 as jobs
from ...proto import tracker_pb2 as wire
from ...proto.tracker_pb2_grpc import TrackerStub
from ...runtime.errors import ArgumentError, AuthError, DeviceLostError
from ..transport import limits
from ..transport.channels import details, is_refusal
from ..transport.pacing import Pace
from ..transport.text import printable

Metadata = tuple[tuple[str, str], ...]

# Below this size, sending a blob that the device may already have costs less than asking first.
_EAGER_BYTES = 256 * limits.KIB
_ANSWER_SECONDS = 15.0


def check_seconds(what: str, value: object) -> float:
    if not (isinstance(value, numbers.Real) and float(value) >= 0):
        raise ArgumentError(f"{what} must be a number of seconds, zero or more, not {value!r}")
    return float(value)


def check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise ArgumentError(f"{what} has {size:,} bytes, and the limit is {limit >> 20:,} MiB")


@dataclass(frozen=True)
class Blob:
    digest: bytes
    data: memoryview

    @staticmethod
    def of(data: bytes | memoryview) -> Blob:
        check_size("an array", len(data), limits.BLOB_BYTES)
        return Blob(hashlib.sha256(data).digest(), memoryview(data))


class _Outbox:
    """A lease's outgoing frames. gRPC pulls them as the peer has room, so no payload is copied whole.

    The tracker ends waits and leases on time. In case it hangs while still answering pings, this iterator
    also enforces a deadline. gRPC's own deadline cannot serve, since ours changes when the lease is granted.
    """

    def __init__(self, seconds: float):
        self.deadline = time.monotonic() + seconds
        self.stream: grpc.RpcContext | None = None
        self._queue: queue.SimpleQueue[Iterator[wire.ClientFrame] | None] = queue.SimpleQueue()
        self.put = self._queue.put

    def __iter__(self) -> Iterator[wire.ClientFrame]:
        while time.monotonic() < self.deadline + _ANSWER_SECONDS:
            with suppress(queue.Empty):
                if (frames := self._queue.get(timeout=1)) is None:
                    return
                yield from frames
        self.hang_up()

    def hang_up(self) -> None:
        if self.stream:
            self.stream.cancel()
        self.put(None)


class Session:
    """One lease's stream. The constructor queues for a device, and raises grpc.RpcError if it gets none."""

    def __init__(self, stub: TrackerStub, metadata: Metadata, request: wire.LeaseRequest):
        self._stub, self._metadata = stub, metadata
        self._outbox = _Outbox(request.wait if request.HasField("wait") else math.inf)
        self._outbox.put(iter([wire.ClientFrame(lease=request)]))
        self._stream = self._outbox.stream = stub.Lease(iter(self._outbox), metadata=metadata)
        self._finalizer = weakref.finalize(self, self._outbox.hang_up)
        self._turn = threading.Lock()
        self._sent: set[bytes] = set()
        self._lost: str | None = None
        # Handles of tensors that nobody refers to any more. They go with the next request.
        self.unused_tensors: deque[int] = deque()
        try:
            self.grant = next(self._stream).grant
        except BaseException:
            self.close()
            raise
        self.deadline = self._outbox.deadline = time.monotonic() + self.grant.hold

    def close(self, why: str = "the lease has been closed") -> None:
        self._lost = self._lost or why
        self._finalizer()

    def others_waiting(self) -> bool:
        request = wire.DemandRequest(lease=self.grant.lease)
        try:
            return self._stub.Demand(request, _ANSWER_SECONDS, self._metadata).others_waiting
        except (grpc.RpcError, ValueError) as error:
            raise self._fail(error) from None

    def ask(
        self,
        request: jobs.Request,
        blobs: Sequence[Blob] = (),
        payload: Sequence[memoryview] = (),
        into: Sequence[memoryview] = (),
    ) -> jobs.Reply:
        """Send a job and wait for its reply, whose payload fills `into`."""
        with self._turn:
            if self._lost:
                raise DeviceLostError(self._lost)
            while self.unused_tensors:
                request.free_tensors.append(self.unused_tensors.popleft())
            request.payload_bytes = sum(map(len, payload))
            # With a payload, attach all new blobs: if one were missing, the payload would be sent twice.
            attach = [
                blob.digest not in self._sent and (len(blob.data) <= _EAGER_BYTES or bool(payload))
                for blob in blobs
            ]
            try:
                reply = self._exchange(request, blobs, attach, payload, into)
                if reply.missing_blobs:
                    attach = [position in reply.missing_blobs for position in range(len(blobs))]
                    reply = self._exchange(request, blobs, attach, payload, into)
            except (grpc.RpcError, StopIteration, DeviceLostError) as error:
                raise self._fail(error) from None
            except BaseException:
                self.close("a call was interrupted, which ends the lease")
                raise
            self._sent.update(blob.digest for blob in blobs)
            return reply

    def _exchange(
        self,
        request: jobs.Request,
        blobs: Sequence[Blob],
        attach: Sequence[bool],
        payload: Sequence[memoryview],
        into: Sequence[memoryview],
    ) -> jobs.Reply:
        del request.blobs[:]
        parts = []
        for blob, attached in zip(blobs, attach, strict=True):
            request.blobs.add(digest=blob.digest, size=len(blob.data), attached=attached)
            parts += [blob.data] if attached else []
        self._outbox.put(_frames(request, [*parts, *payload]))
        frame = self._receive()
        reply = frame.reply
        if reply.HasField("failure") or reply.missing_blobs:
            return reply
        if reply.payload_bytes != sum(map(len, into)):
            raise DeviceLostError("the device answered with a payload of the wrong size")
        data = memoryview(frame.data)
        for space in into:
            while space:
                if not data:
                    frame = self._receive()
                    if frame.HasField("reply"):
                        return frame.reply
                    data = memoryview(frame.data)
                count = min(len(space), len(data))
                space[:count] = data[:count]
                space, data = space[count:], data[count:]
        return reply

    def _receive(self) -> wire.DeviceFrame:
        frame = next(self._stream)
        if frame.violation:
            raise DeviceLostError(f"the device ended the lease: {printable(frame.violation)}")
        return frame

    def _fail(self, error: Exception) -> DeviceLostError | AuthError:
        why = str(error) or "the lease has ended"
        if isinstance(error, grpc.RpcError):
            why = details(error)
            if is_refusal(error):
                self.close(why)
                return AuthError(why)
            if error.code() not in (grpc.StatusCode.ABORTED, grpc.StatusCode.OUT_OF_RANGE):
                why = f"the lease on {self.grant.device.name} ended with the connection to the tracker: {why}"
        self.close(why)
        return DeviceLostError(self._lost)


def _frames(request: jobs.Request, parts: Sequence[memoryview]) -> Iterator[wire.ClientFrame]:
    """The request and its payload. Small parts share a frame, so a small job is one message."""
    frame = wire.ClientFrame(request=request)
    pieces: list[memoryview] = []
    pace = Pace()
    room = pace.frame_bytes()
    for part in parts:
        while part:
            if not room:
                frame.data = b"".join(pieces)
                yield frame
                pace.advance(sum(map(len, pieces)))
                frame, pieces, room = wire.ClientFrame(), [], pace.frame_bytes()
            pieces.append(part[:room])
            part, room = part[room:], room - len(pieces[-1])
    frame.data = b"".join(pieces)
    yield frame
