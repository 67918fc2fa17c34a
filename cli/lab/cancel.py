"""`kernelfarm cancel`"""

from typing import Annotated

import typer

from ...runtime.text import escaped
from ..lab_options import CredentialsFile, Reason, Tracker, connect_to_lab


def command(
    request: Annotated[int, typer.Argument(metavar="REQUEST", help="Its number, from `kernelfarm status`.")],
    tracker: Tracker = None,
    credentials: CredentialsFile = None,
    reason: Reason = "",
) -> None:
    """End a request that is waiting for a device. This needs an admin's credentials."""
    with connect_to_lab(tracker, credentials) as client:
        holder = client.cancel(request, reason=reason)
    print(f"Cancelled request {request} of {escaped(holder)}.")
