"""What every call to the tracker has in common: its admission, its streams and its end."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Coroutine
from contextlib import suppress
from typing import Any, NoReturn

import grpc
from grpc import StatusCode

from ..rpc.transport.channels import PROTOCOL_HEADER, PROTOCOL_VERSION
from ..rpc.transport.tasks import first
from ..rpc.transport.text import printable
from ..runtime.errors import ArgumentError
from .keyring import Keyring, Role, Token
from .messages import M, parse

FIRST_MESSAGE_SECONDS = 10.0

Context = grpc.aio.ServicerContext[bytes, bytes]


class Refusal(Exception):
    """Ends a call with a gRPC status."""

    def __init__(self, code: StatusCode, message: str):
        super().__init__(message)
        self.code = code


class Call:
    """One call in progress. Its messages are bytes, so that the relay need not decode them."""

    def __init__(self, context: Context, token: Token | None):
        self.token = token
        self._context = context
        self._first_write: asyncio.Task[None] | None = None
        self._ending: asyncio.Future[Refusal] = asyncio.get_running_loop().create_future()

    @property
    def owner(self) -> str:
        return self.token.name if self.token else ""

    @property
    def end_code(self) -> StatusCode:
        """The status that `end` gave the call, or OK until then."""
        return self._ending.result().code if self._ending.done() else StatusCode.OK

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

    def end(self, code: StatusCode, message: str) -> None:
        """End the call from outside its handler. The first reason given is the one that the peer hears."""
        if not self._ending.done():
            self._ending.set_result(Refusal(code, message))

    async def ended(self) -> NoReturn:
        raise await asyncio.shield(self._ending)


class Gate:
    """Admits calls, and ends those whose token is later revoked."""

    def __init__(self, keyring: Keyring | None):
        self._keyring = keyring
        self._calls: set[Call] = set()

    def unary(
        self, roles: Collection[Role], handler: Callable[[bytes], bytes]
    ) -> grpc.RpcMethodHandler[bytes, bytes]:
        async def handle(data: bytes, context: Context) -> bytes:
            try:
                self._admit(context, roles)
                return handler(data)
            except (Refusal, ArgumentError) as error:
                await _abort(context, error)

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
                await _abort(context, error)

        return grpc.stream_stream_rpc_method_handler(handle)

    def apply_revocations(self) -> None:
        if self._keyring and self._keyring.refresh():
            for call in self._calls:
                if call.token and not self._keyring.is_valid(call.token):
                    call.end(StatusCode.UNAUTHENTICATED, f"the token {call.owner} has been revoked")

    def end_all(self) -> None:
        for call in self._calls:
            call.end(StatusCode.UNAVAILABLE, "the tracker is stopping")

    def _admit(self, context: Context, roles: Collection[Role]) -> Token | None:
        metadata = {key: str(value) for key, value in context.invocation_metadata() or ()}
        if (version := metadata.get(PROTOCOL_HEADER, "none")) != str(PROTOCOL_VERSION):
            raise Refusal(
                StatusCode.FAILED_PRECONDITION,
                f"the tracker speaks protocol version {PROTOCOL_VERSION}, and the caller version "
                f"{printable(version, 20)}. Install the same release of kernelfarm on both.",
            )
        if self._keyring is None:
            return None
        self.apply_revocations()
        token = self._keyring.find(metadata.get("authorization", "").removeprefix("Bearer "))
        if token is None:
            raise Refusal(StatusCode.UNAUTHENTICATED, "the token is missing, or is not one of this lab's")
        if token.revoked:
            raise Refusal(StatusCode.UNAUTHENTICATED, f"the token {token.name} has been revoked")
        if token.role not in roles:
            raise Refusal(
                StatusCode.PERMISSION_DENIED,
                f"this needs the role {' or '.join(roles)}, but the token named {token.name} has the role "
                f"{token.role}. Pass other credentials.",
            )
        return token


async def _abort(context: Context, error: Refusal | ArgumentError) -> NoReturn:
    code = error.code if isinstance(error, Refusal) else StatusCode.INVALID_ARGUMENT
    await context.abort(code, printable(str(error)))
