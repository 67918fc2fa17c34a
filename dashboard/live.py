"""The lab's page: a WebSocket that sends it what has changed, and a route for an admin's actions.

However many pages are open, the tracker has one watcher. Times are on this process's monotonic clock, and
each message says what that reads.
"""

import asyncio
import json
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

from ..rpc import Client, DeviceInfo, RunningTune, TrackerAwayError
from ..rpc.client.watch import Heard, LabView, LabWatch
from ..rpc.transport.tasks import first
from ..runtime.errors import ArgumentError, Error
from ..tuner.units import duration

Name = TypeVar("Name")
Value = TypeVar("Value")
Fields = dict[str, Any]

_REFRESH_SECONDS = 0.2
_ACTION_BYTES = 16 * 1024


class LivePage:
    def __init__(self, client: Client):
        self._client = client
        self._watch = LabWatch(client).start()
        # A tracker that is away may come back, but credentials that it refuses will not improve.
        if (trouble := self._watch.view.trouble) and not isinstance(trouble, TrackerAwayError):
            raise trouble

    def routes(self) -> list[BaseRoute]:
        return [WebSocketRoute("/changes", self._serve), Route("/actions", self._act, methods=["POST"])]

    async def _serve(self, page: WebSocket) -> None:
        await page.accept()
        with suppress(WebSocketDisconnect):
            await first(_until_closed(page), self._send_changes(page))

    async def _send_changes(self, page: WebSocket) -> None:
        sent = None
        while True:
            if (view := self._watch.view) is not sent:
                await page.send_json(changes(sent, view))
                sent = view
            await asyncio.sleep(_REFRESH_SECONDS)

    async def _act(self, request: Request) -> Response:
        try:
            done = await run_in_threadpool(self._carry_out, await _read_action(request))
        except Error as error:
            return JSONResponse({"message": str(error)}, 400)
        return JSONResponse({"message": done})

    def _carry_out(self, action: object) -> str:
        client = self._client
        match action:
            case {"verb": "drain", "name": name, "reason": reason}:
                client.drain(name, reason=reason)
                return f"{name} will get no more leases."
            case {"verb": "resume", "name": name, "reason": reason}:
                client.drain(name, resume=True, reason=reason)
                return f"{name} is back in service."
            case {"verb": "release", "name": name, "request": number, "reason": reason}:
                return f"Ended the lease of {client.release(name, reason=reason, request=number)} on {name}."
            case {"verb": "cancel", "request": number, "reason": reason}:
                return f"Cancelled the request of {client.cancel(number, reason=reason)}."
            case {"verb": "forget", "name": name, "reason": reason}:
                client.forget(name, reason=reason)
                return f"Forgot {name}."
        raise ArgumentError("that is not an action")


async def _until_closed(page: WebSocket) -> None:
    while (await page.receive())["type"] != "websocket.disconnect":
        pass


async def _read_action(request: Request) -> object:
    # No form can send this type, and another site's script would need a consent that is never given.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json":
        body = b""
        async for chunk in request.stream():
            if len(body := body + chunk) > _ACTION_BYTES:
                raise ArgumentError(f"an action may have at most {_ACTION_BYTES:,} bytes")
        with suppress(ValueError, RecursionError):
            return json.loads(body)
    raise ArgumentError("an action must be JSON")


def changes(sent: LabView | None, view: LabView) -> Fields:
    """What a page that shows `sent` needs in order to show `view`."""
    is_whole = sent is None or sent.generation != view.generation
    before = LabView() if sent is None or is_whole else sent
    new_leases = view.ended_leases - before.ended_leases
    message = {
        "now": time.monotonic(),
        "whole": is_whole,
        "trouble": view.trouble and str(view.trouble),
        "refused": bool(view.trouble) and not isinstance(view.trouble, TrackerAwayError),
        "is_admin": view.is_admin,
        "devices": _differences(before.devices, view.devices, _device),
        "tunes": _differences(before.tunes, view.tunes, _tune),
        "history": list(map(vars, view.history[-new_leases:] if new_leases else ())),
        "history_start": view.history_start,
    }
    if is_whole or view.queue is not before.queue:
        message["queue"] = [vars(each) | {"since": view.queue.at - each.waited} for each in view.queue.value]
    return message


def _differences(
    before: Mapping[Name, Heard[Value]],
    after: Mapping[Name, Heard[Value]],
    encode: Callable[[Value, float], Fields],
) -> list[tuple[Name, Fields | None]]:
    changed = [
        (name, encode(each.value, each.at)) for name, each in after.items() if each is not before.get(name)
    ]
    return [*changed, *((name, None) for name in before.keys() - after.keys())]


def _device(device: DeviceInfo, heard: float) -> Fields:
    return vars(device) | {
        "target": device.target and str(device.target),
        "leased_at": None if device.lease_age is None else heard - device.lease_age,
        "left_at": heard - device.last_seen if device.last_seen else None,
    }


def _tune(tune: RunningTune, heard: float) -> Fields:
    return vars(tune) | {"best": tune.best_seconds and duration(tune.best_seconds), "since": heard - tune.age}
