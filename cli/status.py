"""`kernelfarm status`"""

from __future__ import annotations

import json
import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from .lab_options import CredentialsFile, Tracker, require_tracker

if TYPE_CHECKING:
    from rich.console import RenderableType

    from ..rpc import Client, DeviceInfo, LabStatus

_REFRESH_SECONDS = 1.0


def command(
    tracker: Tracker = None,
    credentials: CredentialsFile = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date until Ctrl-C.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a JSON object; with --watch, one a second.")
    ] = False,
) -> None:
    """Show a lab's devices, and who is waiting for one."""
    from ..rpc import connect

    require_tracker(tracker, credentials)
    with connect(tracker, credentials=credentials, outage=0) as client:
        if as_json:
            _print_json(client, watch)
        else:
            _print_tables(client, watch)


def _print_json(client: Client, watch: bool) -> None:
    while True:
        status = client.status()
        devices = [vars(each) | {"target": each.target and str(each.target)} for each in status.devices]
        print(json.dumps({"devices": devices, "queue": list(map(asdict, status.queue))}), flush=True)
        if not watch:
            return
        time.sleep(_REFRESH_SECONDS)


def _print_tables(client: Client, watch: bool) -> None:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    from ..rpc import TrackerAwayError

    console = Console()
    if not console.is_terminal:
        console.width = 1000  # A line for each device, for grep.
    if not watch:
        return console.print(_tables(client.status()))
    with Live(console=console, auto_refresh=False) as live:
        while True:
            try:
                view = _tables(client.status())
            except TrackerAwayError as error:
                view = Text(str(error))
            if console.is_terminal:
                live.update(view, refresh=True)
            else:
                console.print(view, "")
            time.sleep(_REFRESH_SECONDS)


def _tables(status: LabStatus) -> RenderableType:
    from rich.console import Group

    devices = _table(
        ["name", "key", "state", "target", "holder", "last error"], list(map(_row, status.devices))
    )
    waiters = [[each.holder, each.wants, str(each.priority), f"{each.waited:.0f} s"] for each in status.queue]
    return Group(
        devices if status.devices else "No devices. Start one with `kernelfarm device`.",
        "",
        _table(["waiting", "for", "priority", "waited"], waiters) if waiters else "Nobody is waiting.",
    )


def _row(device: DeviceInfo) -> list[str]:
    key = " ".join([device.key, *(f"{name}={value}" for name, value in sorted(device.labels.items()))])
    state = device.state
    if device.draining:
        state += " (draining)" if state == "leased" else " (drained)"
    elif device.set_aside and state in ("idle", "leased"):
        state += " (set aside)"
    return [device.name, key, state, str(device.target or ""), device.holder or "", device.last_error or ""]


def _table(headings: list[str], rows: list[list[str]]) -> RenderableType:
    from rich.table import Column, Table
    from rich.text import Text

    from ..rpc.transport.text import printable

    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    for row in rows:
        # As Text, a name is never read as markup.
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table
