"""Keeps the machine's other users, and other web sites, away from a page that holds its user's powers."""

import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from ..rpc.transport import address as addresses
from ..runtime.errors import ArgumentError

_HEADERS = {
    # Trusted types make the browser refuse any script that would turn text into markup.
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "referrer-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}


class Guard:
    """The secret is the first part of every path. A cookie would also go to every other port on loopback."""

    def __init__(self, app: ASGIApp, secret: str):
        self._app, self._secret = app, secret.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        app = self._app
        if refusal := self._refusal(scope):
            app = PlainTextResponse(refusal, 403) if scope["type"] == "http" else WebSocketClose()
        await app(scope, receive, send_with_headers)

    def _refusal(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        # Another site can point its own name at 127.0.0.1. The port may differ, as through `ssh -L`.
        if not _is_loopback(host):
            return "This page answers only to 127.0.0.1 and localhost."
        given = scope["path"].removeprefix("/").partition("/")[0]
        if not secrets.compare_digest(given.encode(errors="replace"), self._secret):
            return "Open the whole URL that `kernelfarm dashboard` printed. It is new at each start."
        # A browser names the site behind every request that can change something, and every WebSocket.
        if headers.get("origin", f"http://{host}") != f"http://{host}":
            return "Another site may not use this page."
        return None


def _is_loopback(host: str) -> bool:
    has_port = ":" in host.rpartition("]")[2]
    try:
        return addresses.is_local(addresses.join(*addresses.split(host if has_port else f"{host}:80")))
    except ArgumentError:
        return False
