"""Options and logging that the lab's commands share."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from ..rpc import Client

Tracker = Annotated[
    str | None,
    typer.Option(
        "--tracker", metavar="HOST:PORT", help="By default the credentials' own, or the last one joined."
    ),
]
CredentialsFile = Annotated[
    Path | None,
    typer.Option(
        "--credentials",
        metavar="FILE",
        help="By default $KERNELFARM_CREDENTIALS, or what `kernelfarm join` saved for the tracker.",
    ),
]
LabFolder = Annotated[Path, typer.Option("--lab", metavar="FOLDER", help="What `kernelfarm lab` made.")]
DeviceName = Annotated[str, typer.Argument(metavar="DEVICE", help="The device's name.")]
Reason = Annotated[
    str, typer.Option("--reason", metavar="TEXT", help="Why, for the log and for whoever is affected.")
]


def connect_to_lab(tracker: str | None, credentials: Path | None) -> "Client":
    """For a command that makes a call or two, and so does not wait for a tracker that is away."""
    from ..rpc import connect

    require_tracker(tracker, credentials)
    return connect(tracker, credentials=credentials, outage=0)


def require_tracker(tracker: str | None, credentials: Path | None) -> None:
    from ..rpc.transport.credentials import find_credentials

    if tracker is None and find_credentials(None, credentials) is None:
        raise typer.BadParameter("give --tracker HOST:PORT or --credentials FILE, or run `kernelfarm join`")


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("kernelfarm")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
