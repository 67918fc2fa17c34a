"""`kernelfarm drain`"""

from typing import Annotated

import typer

from .lab_options import CredentialsFile, Tracker, require_tracker


def command(
    name: Annotated[str, typer.Argument(help="The device's name.")],
    tracker: Tracker = None,
    credentials: CredentialsFile = None,
    resume: Annotated[bool, typer.Option("--resume", help="Return the device to service.")] = False,
) -> None:
    """Take a device out of service once its present lease ends. This needs an admin's credentials."""
    from ..rpc import connect

    require_tracker(tracker, credentials)
    with connect(tracker, credentials=credentials, outage=0) as client:
        client.drain(name, resume=resume)
    print(f"{name} is back in service" if resume else f"{name} will get no more leases")
