"""A connection to a tracker."""

from __future__ import annotations

import getpass
import itertools
import logging
import math
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Self, TypeVar

from ..transport.channels import Endpoint, details, is_refusal

# isort: split
import grpc
from grpc import StatusCode

from ...proto import tracker_pb2 as wire
from ...proto.tracker_pb2_grpc import TrackerStub
from ...runtime.errors import ArgumentError, AuthError, Error, LeaseError
from ..transport import limits
from ..transport.text import check_labels, check_name, printable
from .device import Device
from .session import Session, check_seconds
from .status import LabStatus, read_status

T = TypeVar("T")

_CALL_SECONDS = 15.0
_RETRY_SECONDS = 0.1
_client_numbers = itertools.count(1)


class TrackerAwayError(LeaseError):
    """The tracker did not answer."""


class TrackerTooOldError(LeaseError):
    """The tracker does not have the call."""


class WaitExpiredError(LeaseError):
    """A fitting device exists, but did not come free in time."""


def connect(
    tracker: str | None = None, *, credentials: str | os.PathLike[str] | None = None, outage: float = 600.0
) -> Client:
    """Connect to the tracker at HOST:PORT, or fail promptly if it is not there.

    `credentials` is a file from `kernelfarm lab` or `kernelfarm token`. By default they come from
    $KERNELFARM_CREDENTIALS, or from what `kernelfarm join` saved for this address. They name their tracker,
    so the address may be left out; with neither, it is the lab that was joined last. If the tracker goes
    away, later calls retry for up to `outage` seconds.
    """
    check_seconds("outage", outage)
    client = new_client(Endpoint.find(tracker, credentials), outage)
    try:
        client._call(lambda: client._stub.Greet(wire.Empty(), _CALL_SECONDS, client._metadata), patience=0)
    except BaseException:
        client.close()
        raise
    return client


def new_client(endpoint: Endpoint, outage: float) -> Client:
    """A client that has yet to find out whether its tracker is there."""
    holder = f"{_user()}@{socket.gethostname()}"[:100] + f":{os.getpid()}.{next(_client_numbers)}"
    return Client(endpoint, outage, holder, secrets.token_bytes())


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container may run under a number that has no name.
        return "user"


class Client:
    """Leases devices from a tracker. `kf.connect` makes one, and any number of threads may share it.

    A pickled copy carries the credentials, and counts as the same holder.
    """

    def __init__(self, endpoint: Endpoint, outage: float, holder: str, cache_secret: bytes):
        self._endpoint, self._outage = endpoint, outage
        self._holder, self._cache_secret = holder, cache_secret
        self._metadata = endpoint.metadata
        self._channel = endpoint.open()
        self._stub = TrackerStub(self._channel)
        self._closed = threading.Event()

    @property
    def address(self) -> str:
        return self._endpoint.address

    def status(self) -> LabStatus:
        """The lab's devices, who is waiting for one, and its running tunes."""
        return read_status(self._status())

    def lease(
        self,
        key: str | None = None,
        *,
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
        priority: int = 0,
        wait: float | None = 60.0,
        hold: float | None = None,
    ) -> Device:
        """Get sole use of a device that fits all that are given of `key`, `name` and `labels`.

        `wait` is the seconds to queue, and None is for ever. `hold` is the seconds to keep the device, by
        default as long as the tracker allows. `priority` runs from -10 to 10.
        """
        for what, text in (("key", key), ("name", name)):
            if text is not None:
                check_name(what, text)
        check_labels(labels or {})
        if not isinstance(priority, int) or abs(priority) > limits.PRIORITY:
            raise ArgumentError(
                f"priority must be from -{limits.PRIORITY} to {limits.PRIORITY}, not {priority!r}"
            )
        request = wire.LeaseRequest(
            key=key or "",
            name=name or "",
            labels=labels,
            priority=priority,
            hold=None if hold is None else check_seconds("hold", hold),
            holder=self._holder,
            cache_secret=self._cache_secret,
        )
        patience = math.inf if wait is None else check_seconds("wait", wait)
        deadline = time.monotonic() + patience

        def ask() -> Session:
            request.wait = max(0.0, round(deadline - time.monotonic(), 1))
            return Session(self._stub, self._metadata, request)

        return Device(self._call(ask, patience))

    def drain(self, name: str, *, resume: bool = False, reason: str = "") -> None:
        """Stop granting a device once its present lease ends, or `resume`. It takes an admin's token."""
        check_name("name", name)
        request = wire.DrainRequest(
            name=name, draining=not resume, reason=_check_reason(reason), by=self._holder
        )
        self._call(lambda: self._stub.Drain(request, _CALL_SECONDS, self._metadata))
        for device in () if resume else self._status().devices:
            if device.name == name and (doubt := _doubt_about_drain(device)):
                logging.getLogger("kernelfarm").warning("%s is drained, but %s", name, doubt)

    def release(self, name: str, *, reason: str = "", request: int | None = None) -> str:
        """End a device's lease, and return its holder, who is told why. It takes an admin's token.

        With `request`, from `status`, a lease that has been granted since then is left alone.
        """
        check_name("name", name)
        number = 0 if request is None else _check_request(request)
        [holder] = self._intervene(self._stub.Release, reason, name, number)
        return holder

    def cancel(self, request: int, *, reason: str = "") -> str:
        """End a waiting request, and return its holder, who is told why. It takes an admin's token."""
        [holder] = self._intervene(self._stub.Cancel, reason, "", _check_request(request))
        return holder

    def forget(self, name: str, *, reason: str = "") -> None:
        """Drop a device that is gone, and the requests that wait for it alone. It takes an admin's token."""
        check_name("name", name)
        self._intervene(self._stub.Forget, reason, name, 0)

    def set_aside(self, name: str, cause: str | None) -> None:
        """Report that a device fails code which should pass, or with None withdraw that report.

        For an hour `status` shows the cause, and the device is granted only when no other idle one fits.
        """
        check_name("name", name)
        request = wire.SetAsideRequest(name=name, cause=printable(cause or ""), holder=self._holder)
        self._call(lambda: self._stub.SetAside(request, _CALL_SECONDS, self._metadata), patience=0)

    def close(self) -> None:
        """End this client's leases, and interrupt its calls in other threads."""
        self._closed.set()
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[type[Client], tuple[Endpoint, float, str, bytes]]:
        return Client, (self._endpoint, self._outage, self._holder, self._cache_secret)

    def __repr__(self) -> str:
        return f"<Client of {self.address}>"

    def _status(self) -> wire.LabStatus:
        return self._call(lambda: self._stub.Status(wire.Empty(), _CALL_SECONDS, self._metadata))

    def _intervene(
        self, method: Callable[..., wire.Affected], reason: str, name: str, number: int
    ) -> list[str]:
        request = wire.Intervention(name=name, request=number, reason=_check_reason(reason), by=self._holder)
        # After an outage it would be another lease or request, so this does not wait for the tracker.
        return list(self._call(lambda: method(request, _CALL_SECONDS, self._metadata), patience=0).holders)

    def _receive(self, start: Callable[[], Iterator[T]]) -> Iterator[T]:
        """A stream's messages. It waits for the tracker as a call does, and ends if the tracker goes away."""

        def begin() -> tuple[T, Iterator[T]]:
            stream = start()
            return next(stream), stream

        message, stream = self._call(begin)
        yield message
        try:
            yield from stream
        except grpc.RpcError as error:
            if not _is_outage(error):
                raise _refusal(error) from None

    def _call(self, attempt: Callable[[], T], patience: float = math.inf) -> T:
        """Try until the tracker answers, for `patience` seconds in all and no longer than one outage."""
        deadline = time.monotonic() + patience
        away_since = None
        while not self._closed.is_set():
            started = time.monotonic()
            try:
                return attempt()
            except ValueError:  # How gRPC says that the channel has been closed.
                if not self._closed.is_set():
                    raise
            except grpc.RpcError as error:
                if self._closed.is_set():
                    break
                if not _is_outage(error):
                    raise _refusal(error) from None
                now = time.monotonic()
                # An attempt that took this long was queueing at a live tracker, so this outage is a new one.
                if away_since is None or now - started > _CALL_SECONDS + 1:
                    away_since = now
                if now >= min(deadline, away_since + self._outage):
                    raise TrackerAwayError(self._endpoint.explain_absence(details(error))) from None
                self._closed.wait(_RETRY_SECONDS)
        raise LeaseError(f"the connection to {self.address} has been closed")


def _doubt_about_drain(device: wire.DeviceStatus) -> str | None:
    if not device.HasField("drain"):
        return "this tracker is too old to keep a reason, or the drain once the agent restarts. Upgrade it."
    if device.drain.unsaved:
        return f"the tracker could not store that, and will rely on the agent: {device.drain.unsaved}"
    return None


def _check_reason(reason: object) -> str:
    if not isinstance(reason, str):
        raise ArgumentError(f"a reason must be text, not {reason!r:.80}")
    return printable(reason.strip())


def _check_request(number: object) -> int:
    if not (isinstance(number, int) and 0 < number < 2**64):
        raise ArgumentError(f"a request is named by the number that `status` gives it, not {number!r:.80}")
    return number


def _is_outage(error: grpc.RpcError) -> bool:
    silence = (StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED, StatusCode.CANCELLED)
    return error.code() in silence and not is_refusal(error)


def _refusal(error: grpc.RpcError) -> Error:
    if is_refusal(error):
        return AuthError(details(error))
    if error.code() is StatusCode.UNIMPLEMENTED:
        return TrackerTooOldError(
            "the server at that address is not a kernelfarm tracker, or is too old for this call. "
            "If it is one, upgrade kernelfarm there."
        )
    kinds = {StatusCode.INVALID_ARGUMENT: ArgumentError, StatusCode.OUT_OF_RANGE: WaitExpiredError}
    return kinds.get(error.code(), LeaseError)(details(error))
