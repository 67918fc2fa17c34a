"""What every call to the tracker has in common: its admission, its streams and its end."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn
from urllib.parse import unquote

import grpc
from google.protobuf.message import Message
from grpc import StatusCode

from ..rpc.transport.channels import PROTOCOL_HEADER, PROTOCOL_VERSION
from ..rpc.transport.tasks import first
from ..rpc.transport.text import check_name, printable
from ..runtime.errors import ArgumentError
from .entities import Reason
from .keyring import Keyring, Role, Token
from .ledger import Ledger
from .messages import M, parse

FIRST_MESSAGE_SECONDS = 10.0

Context = grpc.aio.ServicerContext[bytes, bytes]


class Refusal(Exception):
    """Ends a call with a gRPC status."""

    def __init__(self, code: StatusCode, message: str):
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class Caller:
    """Who makes a call. In a lab without credentials there is no token, and everyone may do everything."""

    token: Token | None

    @property
    def owner(self) -> str:
        return self.token.name if self.token else ""

    @property
    def keys(self) -> tuple[str, ...]:
        """The keys that it is limited to, if it is."""
        return self.token.keys if self.token else ()

    @property
    def is_admin(self) -> bool:
        return self.token is None or self.token.role is Role.ADMIN

    def may_use(self, key: str) -> bool:
        return not self.keys or key in self.keys

    def require(self, key: str) -> None:
        if not self.may_use(key):
            raise Refusal(
                StatusCode.PERMISSION_DENIED,
                f"the token {self.owner} is limited to {', '.join(self.keys)}, and may not use the key {key}",
            )

    def signed(self, holder: str) -> str:
        """What a client calls itself, after its token's name, which cannot be made up."""
        check_name("holder", holder)
        return f"{self.owner} ({holder})" if self.owner else holder


class Call:
    """One call in progress. Its messages are bytes, so that the relay need not decode them."""

    def __init__(self, context: Context, caller: Caller):
        self.caller = caller
        # What `end` was given, for the log.
        self.reason: Reason | None = None
        self._context = context
        self._first_write: asyncio.Task[None] | None = None
        self._ending: asyncio.Future[Refusal] = asyncio.get_running_loop().create_future()

    @property
    def ending(self) -> str:
        """The message that `end` gave the call, or none until then."""
        return str(self._ending.result()) if self._ending.done() else ""

    async def read(self) -> bytes | None:
        """The next message, or None at the end of the stream."""
        data = await self._context.read()
        return data if isinstance(data, bytes) else None

    async def read_first(self, kind: type[M]) -> M:
        try:
            async with asyncio.timeout(FIRST_MESSAGE_SECONDS):
                data = await self.read()
        except TimeoutError:
            data = None
        if data is None:
            raise Refusal(StatusCode.INVALID_ARGUMENT, f"the call did not begin with its {kind.__name__}")
        return parse(kind, data)

    async def write(self, data: bytes) -> None:
        """Returns once the peer has room for the message, which gives the relay its backpressure."""
        if self._first_write is None:
            self._first_write = asyncio.create_task(self._context.write(data))
            await asyncio.shield(self._first_write)
        else:
            await self._context.write(data)

    async def settle(self) -> None:
        """Let the first write finish. It carries the headers, and if it is cut short gRPC sends no status."""
        if self._first_write:
            with suppress(grpc.aio.BaseError, TimeoutError):
                await asyncio.wait_for(self._first_write, FIRST_MESSAGE_SECONDS)

    def end(self, code: StatusCode, message: str, reason: Reason | None = None) -> None:
        """End the call from outside its handler. The first reason given is the one that the peer hears."""
        if not self._ending.done():
            self.reason = reason
            self._ending.set_result(Refusal(code, message))

    async def ended(self) -> NoReturn:
        raise await asyncio.shield(self._ending)


class Gate:
    """Admits calls, and ends those whose token is later revoked or expires."""

    def __init__(self, keyring: Keyring | None, ledger: Ledger):
        self._keyring, self._ledger = keyring, ledger
        self._calls: set[Call] = set()

    def unary(
        self, roles: Collection[Role], handler: Callable[[Caller, bytes], Message]
    ) -> grpc.RpcMethodHandler[bytes, bytes]:
        async def handle(data: bytes, context: Context) -> bytes:
            try:
                return handler(self._admit(context, roles), data).SerializeToString()
            except (Refusal, ArgumentError) as error:
                await self._abort(context, error)

        return grpc.unary_unary_rpc_method_handler(handle)

    def streaming(
        self, roles: Collection[Role], handler: Callable[[Call], Coroutine[Any, Any, None]]
    ) -> grpc.RpcMethodHandler[bytes, bytes]:
        async def handle(_: Any, context: Context) -> None:
            try:
                call = Call(context, self._admit(context, roles))
                # In the same step as its admission, so that no revocation falls between the two.
                self._calls.add(call)
                try:
                    await first(call.ended(), handler(call))
                finally:
                    self._calls.remove(call)
                    await call.settle()
            except (Refusal, ArgumentError) as error:
                await self._abort(context, error)

        return grpc.stream_stream_rpc_method_handler(handle)

    def apply_revocations(self) -> None:
        if self._keyring and self._keyring.refresh():
            for call in self._calls:
                if (token := call.caller.token) and (lapse := _lapse(token, self._keyring)):
                    call.end(StatusCode.UNAUTHENTICATED, *lapse)

    def end_all(self) -> None:
        for call in self._calls:
            call.end(StatusCode.UNAVAILABLE, "the tracker is stopping", Reason.TRACKER_STOPPED)

    def _admit(self, context: Context, roles: Collection[Role]) -> Caller:
        if (version := _header(context, PROTOCOL_HEADER) or "none") != str(PROTOCOL_VERSION):
            raise Refusal(
                StatusCode.FAILED_PRECONDITION,
                f"the tracker speaks protocol version {PROTOCOL_VERSION}, and the caller version "
                f"{printable(version, 20)}. Install the same release of kernelfarm on both.",
            )
        if self._keyring is None:
            return Caller(None)
        self.apply_revocations()
        if (token := self._token(context)) is None:
            raise Refusal(StatusCode.UNAUTHENTICATED, "the token is missing, or is not one of this lab's")
        if lapse := _lapse(token, self._keyring):
            raise Refusal(StatusCode.UNAUTHENTICATED, lapse[0])
        if token.role not in roles:
            raise Refusal(
                StatusCode.PERMISSION_DENIED,
                f"this needs the role {' or '.join(roles)}, but the token named {token.name} has the role "
                f"{token.role}. Pass other credentials.",
            )
        return Caller(token)

    def _token(self, context: Context) -> Token | None:
        secret = _header(context, "authorization").removeprefix("Bearer ")
        return self._keyring.find(secret) if self._keyring else None

    async def _abort(self, context: Context, error: Refusal | ArgumentError) -> NoReturn:
        code = error.code if isinstance(error, Refusal) else StatusCode.INVALID_ARGUMENT
        message = printable(str(error))
        if code in (StatusCode.UNAUTHENTICATED, StatusCode.PERMISSION_DENIED):
            token = self._token(context)
            self._ledger.refusal(token.name if token else None, unquote(context.peer()), message)
        await context.abort(code, message)


def _header(context: Context, name: str) -> str:
    return next((str(value) for key, value in context.invocation_metadata() or () if key == name), "")


def _lapse(token: Token, keyring: Keyring) -> tuple[str, Reason] | None:
    """Why a token opens nothing any more, if that is so."""
    if token.revoked or not keyring.is_listed(token):
        return f"the token {token.name} has been revoked", Reason.REVOKED
    if token.has_expired:
        return f"the token {token.name} expired at {token.expiry}", Reason.EXPIRED
    return None
