"""`kernelfarm drain`"""

from typing import Annotated

import typer

from ..lab_options import CredentialsFile, DeviceName, Reason, Tracker, connect_to_lab


def command(
    name: DeviceName,
    tracker: Tracker = None,
    credentials: CredentialsFile = None,
    resume: Annotated[bool, typer.Option("--resume", help="Return the device to service.")] = False,
    reason: Reason = "",
) -> None:
    """Take a device out of service once its present lease ends. This needs an admin's credentials."""
    with connect_to_lab(tracker, credentials) as client:
        client.drain(name, resume=resume, reason=reason)
    print(f"{name} is back in service" if resume else f"{name} will get no more leases")
