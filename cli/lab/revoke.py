"""`kernelfarm revoke`"""

from typing import Annotated

import typer

from ...tracker.keyring import revoke
from ..lab_options import LabFolder


def command(name: Annotated[str, typer.Argument(help="The token's name.")], lab: LabFolder) -> None:
    """Revoke a token. A running tracker at once ends the leases and devices that use it."""
    revoke(lab, name)
    print(f"Revoked {name}.")
