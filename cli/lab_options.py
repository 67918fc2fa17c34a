"""Options and logging that the lab's commands share."""

import logging
from pathlib import Path
from typing import Annotated

import typer

Tracker = Annotated[
    str | None,
    typer.Option("--tracker", metavar="HOST:PORT", help="By default, the one that the credentials name."),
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


def require_tracker(tracker: str | None, credentials: Path | None) -> None:
    from ..rpc.transport.credentials import find_credentials

    if tracker is None and find_credentials(None, credentials) is None:
        raise typer.BadParameter("give --tracker HOST:PORT, or --credentials FILE")


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("kernelfarm")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
