"""How agents and clients dial a tracker, and the gRPC settings that both ends must agree on."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass

# gRPC's own log reports every broken connection, which here is routine and is explained by our messages.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# gRPC's own resolver knows only DNS and /etc/hosts. The system's also finds lab.local, and a VPN's names.
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")

import grpc

from ...runtime.errors import ArgumentError
from . import address as addresses
from . import limits
from .credentials import Credentials, find_credentials
from .proxies import proxy_advice
from .text import printable

PROTOCOL_VERSION = 1
PROTOCOL_HEADER = "kernelfarm-protocol"

Options = list[tuple[str, int | str]]

# Keepalive drops a silent peer after the sum of these two. gRPC's own threads send and answer the pings,
# so a busy Python thread cannot starve them.
_PING_EVERY_MS, _PING_TIMEOUT_MS = 3000, 8000
_KEEPALIVE: Options = [
    ("grpc.keepalive_time_ms", _PING_EVERY_MS),
    ("grpc.keepalive_timeout_ms", _PING_TIMEOUT_MS),
    ("grpc.http2.ping_timeout_ms", _PING_TIMEOUT_MS),
    ("grpc.http2.max_pings_without_data", 0),
    # A ping waits behind the data in flight. Left to itself, gRPC allows megabytes of that, which on a slow
    # link outlast the time-out. pacing.py bounds the other part of it, the frames.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 128 * limits.KIB),
]

SERVER_OPTIONS: Options = [
    *_KEEPALIVE,
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", _PING_EVERY_MS // 3),
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
    ("grpc.server_handshake_timeout_ms", 10_000),
    # gRPC cancels calls at random once 1,000 await their handler, as when a large lab reconnects all at once.
    ("grpc.server.max_pending_requests", 30_000),
    ("grpc.server.max_pending_requests_hard_limit", 30_000),
    # Otherwise a second tracker on the same port would silently take half the connections.
    ("grpc.so_reuseport", 0),
]

_CHANNEL_OPTIONS: Options = [
    *_KEEPALIVE,
    ("grpc.max_receive_message_length", limits.STATUS_BYTES),
    # Channels to one address would otherwise share a connection, and its back-off.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Despite its name, this is how long one attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", 5000),
    # Retries keep a copy of what a stream sends.
    ("grpc.enable_retries", 0),
]


@dataclass(frozen=True)
class Endpoint:
    """A tracker, and how to be let in. A token only ever travels over TLS."""

    address: str
    credentials: Credentials | None = None

    @staticmethod
    def find(address: str | None, credentials_file: str | os.PathLike[str] | None = None) -> Endpoint:
        credentials = find_credentials(address, credentials_file)
        if address is None:
            if credentials is None:
                raise ArgumentError(
                    "name a tracker as HOST:PORT, give credentials that hold its address, "
                    "or run `kernelfarm join`"
                )
            address = credentials.tracker
        return Endpoint(addresses.normalise(address), credentials)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        version = (PROTOCOL_HEADER, str(PROTOCOL_VERSION))
        if self.credentials is None:
            return (version,)
        return version, ("authorization", f"Bearer {self.credentials.token}")

    def open(self) -> grpc.Channel:
        if tls := self._tls():
            return grpc.secure_channel(self.address, tls, self._options())
        return grpc.insecure_channel(self.address, self._options())

    def open_async(self) -> grpc.aio.Channel:
        if tls := self._tls():
            return grpc.aio.secure_channel(self.address, tls, self._options())
        return grpc.aio.insecure_channel(self.address, self._options())

    def explain_absence(self, cause: str) -> str:
        """A peer that expects TLS and one that does not see only a closed connection, so this hints at it."""
        advice = "Check the address, and that `kernelfarm tracker` runs there."
        if through_proxy := proxy_advice(self.address):
            advice = f"{through_proxy} {advice}"
        elif "refused" not in cause and not self.address.startswith(addresses.UNIX):
            advice += (
                " These credentials fit only a tracker started with their --lab."
                if self.credentials
                else " If it uses TLS, pass --credentials or run `kernelfarm join`."
            )
        return f"no tracker answers at {self.address} ({cause}). {advice}"

    def _tls(self) -> grpc.ChannelCredentials | None:
        if self.credentials is None:
            return None
        return grpc.ssl_channel_credentials(self.credentials.authority.encode() or None)

    def _options(self) -> Options:
        options = list(_CHANNEL_OPTIONS)
        if addresses.is_local(self.address):
            options.append(("grpc.enable_http_proxy", 0))
        if self.credentials and self.credentials.server_name:
            options.append(("grpc.ssl_target_name_override", self.credentials.server_name))
        return options


def details(error: grpc.RpcError) -> str:
    """The cause, without the wrapping that gRPC gives to a failure to connect."""
    cause = printable(error.details() or error.code().name)
    if is_out_of_date(error):
        return (
            f"the tracker's certificate is not valid at the time on this machine's clock, {time.ctime()} "
            f"({cause}). Set the clock, or have the certificate renewed"
        )
    if _is_distrust(error):
        return f"the tracker's certificate is not one that these credentials trust for its address ({cause})"
    if error.code() is grpc.StatusCode.UNAVAILABLE:
        return cause.rpartition("last error: ")[2].removeprefix("UNKNOWN: ")
    return cause


def is_refusal(error: grpc.RpcError) -> bool:
    """Whether the caller's credentials are at fault, so that trying again cannot help."""
    denied = error.code() in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)
    return denied or _is_distrust(error)


def is_out_of_date(error: grpc.RpcError) -> bool:
    """Whether a refusal is over the certificate's dates, and so may end when a clock is set."""
    return _is_distrust(error) and any(
        sign in (error.details() or "") for sign in ("not yet valid", "expired")
    )


def _is_distrust(error: grpc.RpcError) -> bool:
    # gRPC gives these the same code as an outage, so only their text tells them apart.
    signs = ("CERTIFICATE_VERIFY_FAILED", "Hostname Verification Check failed")
    return error.code() is grpc.StatusCode.UNAVAILABLE and any(
        sign in (error.details() or "") for sign in signs
    )
