"""`kernelfarm dashboard`"""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from ..lab_options import CredentialsFile, Tracker, require_tracker


def command(
    tracker: Tracker = None,
    credentials: CredentialsFile = None,
    db: Annotated[Path | None, typer.Option(metavar="FILE", help="Tuning records to browse.")] = None,
    listen: Annotated[
        str, typer.Option(metavar="127.0.0.1:PORT", help="Only loopback. Port 0 picks one.")
    ] = "127.0.0.1:0",
) -> None:
    """Serve a live page of a lab, of tuning records, or of both. The URL that it prints is a secret."""
    from ...dashboard.server import serve
    from ...rpc.client.client import new_client
    from ...rpc.transport.channels import Endpoint
    from ...rpc.transport.credentials import find_credentials

    if db is None:
        require_tracker(tracker, credentials)
    has_lab = tracker is not None or find_credentials(None, credentials) is not None
    lab = new_client(Endpoint.find(tracker, credentials), outage=0) if has_lab else contextlib.nullcontext()
    with lab as client:
        serve(listen, client, db and db.expanduser(), lambda url: print(url, flush=True))
