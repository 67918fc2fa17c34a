"""`kernelfarm join`"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from .lab_options import Tracker


def command(
    file: Annotated[Path, typer.Argument(help="Credentials from the lab's owner.")], tracker: Tracker = None
) -> None:
    """Check credentials against their tracker, and save them for every later use of its address."""
    from ..rpc import connect
    from ..rpc.transport.credentials import Credentials, saved_path

    with connect(tracker, credentials=file) as client:
        path = saved_path(client.address)
        replace(Credentials.load(file), tracker=client.address).save(path)
    print(f"Joined: use --tracker {client.address}. The credentials are in {path}.")
