"""`kernelfarm token`"""

from pathlib import Path
from typing import Annotated

import typer

from ..tracker.keyring import Lab, Role, issue
from .lab_options import LabFolder


def command(
    lab: LabFolder,
    name: Annotated[str | None, typer.Argument(help="Whose it is. The tracker's log shows this.")] = None,
    role: Annotated[Role, typer.Option(case_sensitive=False)] = Role.CLIENT,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="The credentials file to write.")
    ] = None,
) -> None:
    """Issue a token, which a running tracker accepts at once. With no name, list the lab's tokens."""
    if name is None and output is None:
        for token in Lab.load(lab).tokens:
            print(f"{token.role:8}{'revoked' if token.revoked else 'valid':9}{token.name}")
    elif name is None or output is None:
        raise typer.BadParameter("a new token needs both a name and --output")
    else:
        issue(lab, name, role, output)
        print(f"Wrote the {role} credentials of {name} to {output}.")
