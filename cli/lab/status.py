"""`kernelfarm status`"""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from ...runtime.errors import Error
from ..lab_options import CredentialsFile, Tracker, connect_to_lab

if TYPE_CHECKING:
    from rich.console import RenderableType

    from ...rpc import Client, DeviceInfo, LabStatus

    # The error stands for a tracker that is away.
    Statuses = Iterator[LabStatus | Error]

_REFRESH_SECONDS = 1.0


def command(
    tracker: Tracker = None,
    credentials: CredentialsFile = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date until Ctrl-C.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a JSON object; with --watch, one a second.")
    ] = False,
) -> None:
    """Show a lab's devices, who is waiting for one, and its running tunes."""
    with connect_to_lab(tracker, credentials) as client:
        statuses = _each_second(client) if watch else iter([client.status()])
        if as_json:
            _print_json(statuses)
        else:
            _print_tables(statuses, watch)


def _each_second(client: Client) -> Statuses:
    from ...rpc import TrackerAwayError
    from ...rpc.client.watch import LabWatch

    watch = LabWatch(client).start()
    while True:
        view = watch.view
        if view.trouble and not isinstance(view.trouble, TrackerAwayError):
            raise view.trouble
        yield view.trouble or view.status()
        time.sleep(_REFRESH_SECONDS)


def _print_json(statuses: Statuses) -> None:
    for status in statuses:
        if isinstance(status, Error):
            raise status
        devices = [vars(each) | {"target": each.target and str(each.target)} for each in status.devices]
        others = {"queue": list(map(vars, status.queue)), "tunes": list(map(vars, status.tunes))}
        print(json.dumps({"devices": devices, **others}), flush=True)


def _print_tables(statuses: Statuses, watch: bool) -> None:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console = Console()
    if not console.is_terminal:
        console.width = 1000  # A line for each device, for grep.
    views = (Text(str(each)) if isinstance(each, Error) else _tables(each) for each in statuses)
    if not watch:
        console.print(next(views))
        return
    with Live(console=console, auto_refresh=False) as live:
        for view in views:
            if console.is_terminal:
                live.update(view, refresh=True)
            else:
                console.print(view, "")


def _tables(status: LabStatus) -> RenderableType:
    from rich.console import Group

    from ...tuner.units import duration

    waiters = [
        [str(each.id or ""), each.holder, each.wants, str(each.priority), _age(each.waited)]
        for each in status.queue
    ]
    tunes = [
        [each.name, each.key, each.holder, _age(each.age), str(each.trials), duration(each.best_seconds)]
        for each in status.tunes
    ]
    headings = ["name", "key", "state", "target", "holder", "held", "seen", "agent", "token", "last error"]
    devices = _table(headings, list(map(_row, status.devices)))
    return Group(
        devices if status.devices else "No devices. Start one with `kernelfarm device`.",
        "",
        _table(["request", "waiting", "for", "priority", "waited"], waiters)
        if waiters
        else "Nobody is waiting.",
        *(["", _table(["tuning", "key", "holder", "running", "trials", "best"], tunes)] if tunes else []),
    )


def _row(device: DeviceInfo) -> list[str]:
    key = " ".join([device.key, *(f"{name}={value}" for name, value in sorted(device.labels.items()))])
    state = device.state
    if device.draining:
        by = f" by {device.drained_by}" if device.drained_by else ""
        reason = f": {device.drain_reason}" if device.drain_reason else ""
        state += f" ({'draining' if state == 'leased' else 'drained'}){by}{reason}"
    elif device.set_aside and state in ("idle", "leased"):
        state += " (set aside)"
    seen = "now" if device.last_seen == 0 else device.last_seen and f"{_age(device.last_seen)} ago"
    held = None if device.lease_age is None else _age(device.lease_age)
    cells = (device.target, device.holder, held, seen, device.version, device.token, device.last_error)
    return [device.name, key, state, *(str(cell or "") for cell in cells)]


def _age(seconds: float) -> str:
    units = ((24 * 3600, "d"), (3600, "h"), (60, "min"))
    size, unit = next((pair for pair in units if seconds >= 2 * pair[0]), (1, "s"))
    return f"{seconds // size:.0f} {unit}"


def _table(headings: list[str], rows: list[list[str]]) -> RenderableType:
    from rich.table import Column, Table
    from rich.text import Text

    from ...rpc.transport.text import printable

    # A column with nothing in it would only take room from the others.
    shown = [column for column in range(len(headings)) if any(row[column] for row in rows)]
    table = Table(*(Column(headings[column], overflow="fold") for column in shown), box=None, pad_edge=False)
    for row in rows:
        # As Text, a name is never read as markup.
        table.add_row(*(Text(printable(row[column])) for column in shown))
    return table
