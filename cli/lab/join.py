"""`kernelfarm join`"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ..lab_options import Tracker


def command(
    file: Annotated[Path, typer.Argument(help="Credentials from the lab's owner.")], tracker: Tracker = None
) -> None:
    """Check credentials against their tracker, save them, and make that lab the default."""
    from ...rpc import connect
    from ...rpc.transport.credentials import Credentials, save_as_default

    with connect(tracker, credentials=file) as client:
        path = save_as_default(replace(Credentials.load(file), tracker=client.address))
    print(f"Joined {client.address}, which commands now use by default. The credentials are in {path}.")
